//! Loading beside other tools: after them, preloaded, twice, and with rocprofiler-sdk.

use std::process::Command;

use aqlhook_test_support::requires;

use crate::support::{AQLHOOK, Cases, Outcome, Rocm, Run, get_rocm_installations};

const LOG: &str = "log:out=/dev/stderr";
const EARLIER_TOOL_WARNING: &str = "a tool was loaded before aqlhook";

fn for_each_runtime(test: impl Fn(&Cases, &Rocm)) {
    for rocm in &get_rocm_installations() {
        test(&Cases::new(rocm, "tool_coexistence.cpp"), rocm);
    }
}

fn get_tool_library_path() -> String {
    let path = Command::new(AQLHOOK).arg("lib-path").output().unwrap().stdout;
    String::from_utf8(path).unwrap().trim_end().into()
}

#[track_caller]
fn assert_line_count(outcome: &Outcome, text: &str, count: usize) {
    assert_eq!(
        outcome.stderr.lines().filter(|line| line.contains(text)).count(),
        count,
        "{outcome}"
    );
}

/// Plugins receive the tracer's labels only if the tracer's intercept queue is a shadow queue.
#[track_caller]
fn assert_plugins_run_after_tracer(run: Run) {
    let outcome = run.plugin(LOG).assert_success();
    assert_line_count(&outcome, "dispatch", 300);
    assert_line_count(&outcome, &format!("{:#x}", 1100), 1);
    assert_line_count(&outcome, EARLIER_TOOL_WARNING, 0);
}

#[requires(rocm)]
#[test]
fn shadow_queue_bypasses_earlier_tracer() {
    for_each_runtime(|cases, rocm| {
        if rocm.is_6_1_or_later() {
            assert_line_count(
                &cases.create_run("shadow_queue_after_tracer").assert_success(),
                EARLIER_TOOL_WARNING,
                0,
            );
        }
    });
}

#[requires(rocm)]
#[test]
fn cooperative_queues_work_with_earlier_tracer() {
    for_each_runtime(|cases, rocm| {
        let outcome = cases.create_run("cooperative_queues_after_tracer").assert_success();
        assert_line_count(&outcome, EARLIER_TOOL_WARNING, usize::from(!rocm.is_6_1_or_later()));
    });
}

#[requires(rocm)]
#[test]
fn earlier_tracer_and_trace_plugin_both_record_every_kernel() {
    for_each_runtime(|cases, _| {
        let (outcome, calls) =
            cases.create_run("plugins_after_tracer_that_swaps_signals").run_traced();
        assert_line_count(&outcome, EARLIER_TOOL_WARNING, 1);
        assert_eq!(calls, 100, "{outcome}");
    });
}

#[requires(rocm)]
#[test]
fn packets_run_while_another_tool_virtualizes_write_index() {
    for_each_runtime(|cases, _| {
        for case in
            ["write_indices_virtualized_by_earlier_tool", "write_indices_virtualized_by_later_tool"]
        {
            let outcome = cases.create_run(case).plugin(LOG).assert_success();
            assert_line_count(&outcome, "dispatch", 400);
            assert_line_count(&outcome, "ROCPROFILER_QUEUE_INTERPOSITION=0", 1);
        }
    });
}

#[requires(rocm)]
#[test]
fn rocprofiler_sdk_uses_shadow_queue_and_plugins_still_run() {
    for_each_runtime(|cases, rocm| {
        // A runtime with the real rocprofiler-register needs no mock, and would register twice.
        if !rocm.prefix.join("lib/librocprofiler-register.so").exists() {
            let run = cases
                .create_run("rocprofiler_sdk")
                .env("TEST_REGISTER", rocm.build_library("rocprofiler_register_mock.c"));
            assert_plugins_run_after_tracer(run);
        }
    });
}

#[requires(rocm)]
#[test]
fn preloaded_library_precedes_listed_tools() {
    for_each_runtime(|cases, _| {
        let script = r#"HSA_TOOLS_LIB=$TEST_TOOL exec "$@""#;
        let run = cases.create_run("tracer_in_environment_order");
        assert_plugins_run_after_tracer(run.wrap_with(["sh", "-c", script, "sh"]));
    });
}

#[requires(rocm)]
#[test]
fn preloaded_library_is_found_by_priority_with_empty_tool_list() {
    for_each_runtime(|cases, rocm| {
        if rocm.is_6_1_or_later() {
            let run = cases.create_run("plain_queue_with_custom_tool_list").env("TEST_LIST", "");
            assert_line_count(&run.plugin(LOG).assert_success(), "dispatch", 100);
        }
    });
}

#[requires(rocm)]
#[test]
fn duplicate_library_entries_intercept_once() {
    let (library, directory) =
        (get_tool_library_path(), tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    let copy = directory.path().join("copy.so").display().to_string();
    std::fs::copy(&library, &copy).unwrap();
    for_each_runtime(|cases, _| {
        for (first, second) in [(&library, &library), (&library, &copy), (&copy, &library)] {
            let run = cases.create_run("plain_queue_with_custom_tool_list").plugin(LOG);
            let outcome = run.env("TEST_LIST", format!("{first:?} {second:?}")).assert_success();
            assert_line_count(&outcome, "dispatch", 100);
            assert_line_count(&outcome, "two copies", usize::from(first != second));
        }
    });
}

#[requires(rocm)]
#[test]
fn programs_built_with_sanitizer_run_under_plugins() {
    // Under `tests/asan`, another sanitizer runtime is already preloaded.
    let is_asan_preloaded = std::env::var_os("ASAN_OPTIONS").is_some();
    for rocm in get_rocm_installations().iter().filter(|_| !is_asan_preloaded) {
        for sanitizer in ["address", "leak", "thread"] {
            // ThreadSanitizer finds a use after free in ROCr 6.1's own `hsa_shut_down`.
            if sanitizer == "thread" && rocm.is_6_1_or_later() && !rocm.is_6_3_or_later() {
                continue;
            }
            let flag = format!("-fsanitize={sanitizer}");
            let program = rocm.build_program_with_flags("dispatches.c", &[&flag]);
            let (outcome, dispatch_count) =
                Run::new(AQLHOOK, program).arguments(["0"]).run_traced();
            assert_eq!(dispatch_count, 200, "{outcome}");
        }
    }
}
