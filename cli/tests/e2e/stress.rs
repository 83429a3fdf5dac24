//! Loads under which tracers have been known to hang, crash or lose records, under `trace` and real
//! ROCr on an unruly GPU.

use std::process::Command;

use aqlhook_test_support::requires;

use crate::support::{AQLHOOK, Run, get_rocm_installations, lock_cpu};

/// Asserts that the trace has as many dispatches of `kernel` as `case` prints.
fn assert_traced_count(source: &str, case: &str, kernel: &str) {
    let _cpu_lock = lock_cpu();
    for rocm in get_rocm_installations() {
        let code = rocm.build_code_object("store_constant.cl", "gfx90a");
        let program = rocm.build_program(source);
        let trace = tempfile::NamedTempFile::new().unwrap();
        let run = Run::new(AQLHOOK, program).arguments([case]).gpu_options("gpus=8,unruly");
        let run = run.plugin(&format!("trace:out={}", trace.path().display()));
        let run =
            run.env("TEST_TOOL", rocm.build_library("api_table_tool.c")).env("CODE_OBJECT", code);
        let outcome = run.env("AQLHOOK", AQLHOOK).assert_success();

        // Without a record, `trace` leaves the file empty, which `report` rejects.
        if trace.path().metadata().unwrap().len() == 0 {
            assert_eq!(outcome.stdout, "0\n", "{outcome}");
            continue;
        }
        let mut report = Command::new(AQLHOOK);
        let report = report.args(["report", "--format=csv"]).arg(trace.path()).output().unwrap();
        assert!(report.status.success(), "{report:?}");
        let table = String::from_utf8(report.stdout).unwrap();
        let row = table.lines().find_map(|row| row.strip_prefix(kernel)?.split(',').nth(1));
        assert_eq!(row.unwrap_or("0"), outcome.stdout.trim(), "{table}{outcome}");
    }
}

fn assert_unnamed_traced_count(case: &str) {
    assert_traced_count("stress.cpp", case, "(unnamed)");
}

#[requires(rocm, clang)]
#[test]
fn interdependent_queues_of_eight_gpus_make_progress() {
    assert_unnamed_traced_count("queues_that_wait_for_each_other");
}

#[requires(rocm, clang)]
#[test]
fn interdependent_handlers_of_eight_gpus_each_get_thread() {
    assert_unnamed_traced_count("handlers_that_wait_for_each_other");
}

#[requires(rocm, clang)]
#[test]
fn tracing_starts_and_stops_while_full_queue_waits() {
    assert_unnamed_traced_count("switching_while_full_queue_waits");
}

#[requires(rocm, clang)]
#[test]
fn disabled_plugin_adds_no_packet_and_no_signal_to_graph() {
    assert_unnamed_traced_count("graph_passes_disabled_plugin_untouched");
}

#[requires(rocm, clang)]
#[test]
fn immediate_exit_records_every_dispatch() {
    assert_unnamed_traced_count("exit_as_soon_as_last_kernel_has_ended");
}

#[requires(rocm, clang)]
#[test]
fn destroying_queue_waits_for_another_threads_handler() {
    assert_unnamed_traced_count("destroy_while_another_thread_is_in_handler");
}

#[requires(rocm, clang)]
#[test]
fn kernel_names_resolve_during_concurrent_loads_and_unloads() {
    assert_traced_count("stress.cpp", "names_while_threads_load_and_unload", "store_constant");
}

#[requires(rocm, hipcc, clang)]
#[test]
fn each_replay_of_graph_of_4096_kernels_runs_in_order_and_is_recorded() {
    assert_traced_count("hip_graph.hip", "large_graph", "node");
}
