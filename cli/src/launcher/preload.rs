//! Adds a library to the `LD_PRELOAD` list of a program.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use anyhow::ensure;

pub fn check_preloadable(path: &Path) -> anyhow::Result<()> {
    let has_separator = path.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte));
    ensure!(
        !has_separator,
        "cannot add {path:?} to LD_PRELOAD: the path contains a space or a colon"
    );
    Ok(())
}

/// Appends `library` to `LD_PRELOAD`. A sanitizer's runtime library must stay first.
pub fn preload_library(program: &mut Command, library: &Path) {
    const ASAN_VARIABLE: &str = "ASAN_OPTIONS";
    const LINK_ORDER_OPTION: &str = "verify_asan_link_order=0";
    let list = join_with_colon(&get_effective_variable(program, "LD_PRELOAD"), library.as_os_str());
    program.env("LD_PRELOAD", list);
    // Otherwise a program that links AddressSanitizer's runtime refuses to start with a preload.
    let options = get_effective_variable(program, ASAN_VARIABLE);
    if !options.to_string_lossy().contains(LINK_ORDER_OPTION) {
        program.env(ASAN_VARIABLE, join_with_colon(LINK_ORDER_OPTION.as_ref(), &options));
    }
}

/// Returns the value that the environment variable `name` will have in `program`.
pub fn get_effective_variable(program: &Command, name: &str) -> OsString {
    let overridden = program.get_envs().find(|(other, _)| *other == name);
    overridden
        .map_or_else(|| env::var_os(name), |(_, value)| value.map(OsString::from))
        .unwrap_or_default()
}

pub fn join_with_colon(first: &OsStr, second: &OsStr) -> OsString {
    let parts: Vec<_> = [first, second].into_iter().filter(|part| !part.is_empty()).collect();
    parts.join(OsStr::new(":"))
}
