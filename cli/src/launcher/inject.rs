//! Injects the tool library into a program, ahead of every other tool.

use std::env;
use std::path::Path;
use std::process::Command;

use aqlhook_common::rocprofiler;

use super::library;
use super::preload::{check_preloadable, get_effective_variable, join_with_colon, preload_library};

pub fn inject_tool_library(program: &mut Command, library: &Path) {
    let other_tools = env::var_os("HSA_TOOLS_LIB").unwrap_or_default();
    program.env("HSA_TOOLS_LIB", library::prepend_to_tool_list(library, &other_tools));
    program.env(rocprofiler::V1_TOOLS_VARIABLE, "1");
    if env::var_os(rocprofiler::QUEUE_INTERPOSITION_VARIABLE).is_none() {
        program.env(rocprofiler::QUEUE_INTERPOSITION_VARIABLE, "0");
    }
    add_tsan_suppressions(program);
    // Only a preloaded library precedes rocprofiler-sdk. Otherwise it is loaded afterwards.
    if check_preloadable(library).is_ok() {
        preload_library(program, library);
    }
}

/// Keeps ThreadSanitizer from reporting false races in our uninstrumented libraries. The option goes
/// first, so that a `suppressions` option of the user overrides it.
fn add_tsan_suppressions(program: &mut Command) {
    const VARIABLE: &str = "TSAN_OPTIONS";
    let path = library::get_tsan_suppressions_path().ok();
    // The sanitizer's option syntax cannot escape a quote.
    if let Some(path) = path.as_deref().and_then(Path::to_str).filter(|path| !path.contains('"')) {
        let option = format!("suppressions=\"{path}\"");
        program.env(
            VARIABLE,
            join_with_colon(option.as_ref(), &get_effective_variable(program, VARIABLE)),
        );
    }
}
