//! Locates the injected libraries, and builds the `HSA_TOOLS_LIB` list for ROCr.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

/// Stores a library that `build.rs` has embedded in the cache, and returns its path.
#[cfg(embeds_libraries)]
macro_rules! locate_library {
    ($name:literal, $variable:literal) => {{
        let (directories, bytes) =
            (super::cache::list_candidate_directories(), include_bytes!(env!($variable)));
        super::cache::store_file(&directories, env!("AQLHOOK_LIBRARIES_HASH"), $name, bytes)
    }};
}

/// Returns the path of a library in cargo's build directory.
#[cfg(not(embeds_libraries))]
macro_rules! locate_library {
    ($_name:literal, $variable:literal) => {{
        let path = PathBuf::from(env!($variable));
        anyhow::ensure!(
            path.is_file(),
            "{path:?} does not exist; only a release build embeds its libraries"
        );
        Ok(path)
    }};
}

/// Returns the path of the tool library.
pub fn get_tool_library_path() -> anyhow::Result<PathBuf> {
    locate_library!("libaqlhook.so", "AQLHOOK_TOOL_LIBRARY")
}

pub fn get_virtual_gpu_path() -> anyhow::Result<PathBuf> {
    locate_library!("libaqlhook_virtual_gpu.so", "AQLHOOK_VIRTUAL_GPU_LIBRARY")
}

/// Returns the path of the suppressions file for ThreadSanitizer.
pub fn get_tsan_suppressions_path() -> anyhow::Result<PathBuf> {
    #[cfg(embeds_libraries)]
    let path = {
        let (directories, bytes) =
            (super::cache::list_candidate_directories(), include_bytes!("tsan.supp"));
        super::cache::store_file(&directories, env!("AQLHOOK_LIBRARIES_HASH"), "tsan.supp", bytes)?
    };
    #[cfg(not(embeds_libraries))]
    let path =
        Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/src/launcher/tsan.supp")).canonicalize()?;
    Ok(path)
}

/// Returns the value of `HSA_TOOLS_LIB` with `library` first, because later tools wrap earlier
/// ones.
pub fn prepend_to_tool_list(library: &Path, other_tools: &OsStr) -> OsString {
    // ROCr splits the list at spaces, and a backslash escapes the next character.
    let escape = |&byte: &u8| b" \"\\".contains(&byte).then_some(b'\\').into_iter().chain([byte]);
    let mut list: Vec<u8> = library.as_os_str().as_bytes().iter().flat_map(escape).collect();
    let other_tools = other_tools.as_bytes().trim_ascii();
    if !other_tools.is_empty() {
        list.push(b' ');
        list.extend(other_tools);
    }
    OsString::from_vec(list)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn path_with_special_characters_is_escaped_as_one_entry() {
        let list = prepend_to_tool_list(
            Path::new(r#"/my "tools"\/libaqlhook.so"#),
            OsStr::new(" a.so \"b c.so\"\n"),
        );
        assert_eq!(list, r#"/my\ \"tools\"\\/libaqlhook.so a.so "b c.so""#);
    }
}
