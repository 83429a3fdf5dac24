//! Registers the tool library as an agent of AMD's OpenCL runtime.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

/// The soname that the tool's `build.rs` sets. It resolves once ROCr has loaded the library.
const SONAME: &[u8] = b"libaqlhook.so";

/// Returns the value of `CL_AGENT` with `library` added.
pub fn build_agent_list(library: &Path) -> OsString {
    add_to_agent_list(library, &std::env::var_os("CL_AGENT").unwrap_or_default())
}

/// The runtime splits the list at commas, has no escape, and stops at the first entry that fails to
/// load. `library` therefore goes first. If its path contains a comma, [`SONAME`] goes last
/// instead, because that entry may fail to load.
fn add_to_agent_list(library: &Path, other_agents: &OsStr) -> OsString {
    let path = library.as_os_str().as_bytes();
    let mut list: Vec<_> =
        other_agents.as_bytes().split(|&byte| byte == b',').map(<[u8]>::trim_ascii).collect();
    list.retain(|&agent| !agent.is_empty() && agent != path);
    if path.contains(&b',') {
        list.push(SONAME);
    } else {
        list.insert(0, path);
    }
    OsString::from_vec(list.join(&b','))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agent_list_keeps_other_agents_and_puts_the_library_path_first() {
        for (library, other_agents, expected) in [
            ("/my tools/l.so", "", "/my tools/l.so"),
            ("/l.so", " a.so, /b c.so,,d.so,\n", "/l.so,a.so,/b c.so,d.so"),
            ("/l.so", "a.so,/l.so", "/l.so,a.so"),
            ("/a,b/l.so", "a.so,", "a.so,libaqlhook.so"),
        ] {
            assert_eq!(add_to_agent_list(Path::new(library), OsStr::new(other_agents)), expected);
        }
    }
}
