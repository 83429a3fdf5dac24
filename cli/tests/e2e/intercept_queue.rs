//! The shadow queue through the intercept API of C++ tools, under real ROCr on the virtual GPU.

use aqlhook_test_support::requires;

use crate::case_filter::is_case_selected;
use crate::support::{Cases, get_rocm_installations};

/// Runs each case of `source` in its own process: once without plugins, and once with a plugin and
/// the virtual GPU's `unruly` option.
fn run_all_cases(source: &str) {
    let mut failures = String::new();
    for rocm in get_rocm_installations() {
        let cases = Cases::new(&rocm, source);
        for (seed, case) in cases.get_names().iter().enumerate() {
            if !is_case_selected(case) {
                continue;
            }
            let plain = || cases.create_run(case);
            let unruly = plain().gpu_options(&format!("unruly={seed}")).plugin("log:out=/dev/null");
            for outcome in [plain().execute(), unruly.execute()] {
                if !outcome.status.success() {
                    failures += &format!("\n{rocm:?}: {outcome}");
                }
            }
        }
    }
    assert!(failures.is_empty(), "{failures}");
}

#[requires(rocm)]
#[test]
fn handlers() {
    run_all_cases("handlers.cpp");
}

#[requires(rocm)]
#[test]
fn markers() {
    run_all_cases("markers.cpp");
}

#[requires(rocm)]
#[test]
fn backlog() {
    run_all_cases("backlog.cpp");
}

#[requires(rocm)]
#[test]
fn ring_wraparound() {
    run_all_cases("ring_wraparound.cpp");
}

#[requires(rocm)]
#[test]
fn doorbells() {
    run_all_cases("doorbells.cpp");
}

#[requires(rocm)]
#[test]
fn queue_lifetime() {
    run_all_cases("queue_lifetime.cpp");
}

#[requires(rocm)]
#[test]
fn other_tools() {
    run_all_cases("other_tools.cpp");
}
