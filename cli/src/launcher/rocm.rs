//! Finds ROCr.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

const ROCR_SONAME: &str = "libhsa-runtime64.so.1";

pub const INSTALL_HINT: &str = "install libhsa-runtime64-1 and libamdhip64-5 (Debian) or \
                                  rocr-runtime and hip-runtime-amd (conda-forge), or set ROCM_PATH";

/// Searches `ROCM_PATH`, `LD_LIBRARY_PATH`, `CONDA_PREFIX`, `/opt/rocm` and the system prefixes, in
/// that order.
pub fn find_rocr() -> Option<PathBuf> {
    let find_in_variable = |name| find_rocr_in_prefix(Path::new(&get_nonempty_variable(name)?));
    let find_in_library_path = || {
        let directories = get_nonempty_variable("LD_LIBRARY_PATH")?;
        env::split_paths(&directories)
            .map(|directory| directory.join(ROCR_SONAME))
            .find(|path| path.exists())
    };
    let find_in_default_prefixes = || {
        ["/opt/rocm", "/usr", "/usr/local"].map(Path::new).into_iter().find_map(find_rocr_in_prefix)
    };
    find_in_variable("ROCM_PATH")
        .or_else(find_in_library_path)
        .or_else(|| find_in_variable("CONDA_PREFIX"))
        .or_else(find_in_default_prefixes)
}

pub fn find_rocr_in_prefix(prefix: &Path) -> Option<PathBuf> {
    let directories = ["lib", "lib64", "lib/x86_64-linux-gnu"];
    directories
        .into_iter()
        .map(|directory| prefix.join(directory).join(ROCR_SONAME))
        .find(|path| path.exists())
}

/// Returns the value of the environment variable, unless it is unset or empty.
pub fn get_nonempty_variable(variable: &str) -> Option<OsString> {
    env::var_os(variable).filter(|value| !value.is_empty())
}
