//! The API table entries added after ROCm 6.3, and the table layout of every release. See
//! `newer_rocr.h`.

use aqlhook_test_support::requires;

use crate::case_filter::is_case_selected;
use crate::support::{Cases, get_rocm_installations};

const LOG: &str = "log:out=/dev/stderr";

fn build_for_rocm_6_3(source: &str) -> Vec<Cases> {
    let usable = get_rocm_installations().into_iter().filter(|rocm| rocm.is_6_3_or_later());
    usable.map(|rocm| Cases::new(&rocm, source)).collect()
}

fn run_all_cases(source: &str) {
    for cases in build_for_rocm_6_3(source) {
        for (seed, case) in cases.get_names().iter().enumerate() {
            if !is_case_selected(case) {
                continue;
            }
            let run = cases.create_run(case).gpu_options(&format!("unruly={seed}"));
            let outcome = run.plugin("log:out=/dev/null").assert_success();
            assert!(!outcome.stderr.contains("plugins"), "{outcome}");
        }
    }
}

#[requires(rocm_6_3)]
#[test]
fn descriptor_and_counted_queues() {
    run_all_cases("newer_queues.cpp");
}

#[requires(rocm_6_3)]
#[test]
fn replacement_queue_keeps_its_descriptor_without_plugins() {
    for cases in build_for_rocm_6_3("newer_queues.cpp") {
        cases.create_run("replacement_intercept_queue_keeps_descriptor").assert_success();
        cases.create_run("unrelated_intercept_queue_inherits_no_descriptor").assert_success();
    }
}

#[requires(rocm_6_3)]
#[test]
fn external_semaphores() {
    run_all_cases("semaphores.cpp");
}

#[requires(rocm_6_3)]
#[test]
fn every_queue_is_intercepted_with_each_table_size() {
    for cases in build_for_rocm_6_3("newer_tables.cpp") {
        for size in [400, 424, 456, 552, 560, 576, 584, 608, 624, 640, 648, 744, 752, 760, 2048] {
            let run = cases.create_run("every_queue_creation_entry_is_intercepted");
            let outcome = run.env("TEST_TABLE_SIZE", size.to_string()).plugin(LOG).assert_success();
            let dispatch_count =
                outcome.stderr.lines().filter(|line| line.contains("dispatch")).count();
            assert_eq!(dispatch_count.to_string(), outcome.stdout.trim(), "{outcome}");
            assert!(!outcome.stderr.contains("plugins"), "{outcome}");
        }
    }
}

#[requires(rocm_6_3)]
#[test]
fn extended_dispatch_on_descriptor_queue_is_traced() {
    for cases in build_for_rocm_6_3("newer_tables.cpp") {
        let (outcome, calls) =
            cases.create_run("extended_dispatches_on_queue_from_descriptor").run_traced();
        assert_eq!(calls, 5, "{outcome}");
    }
}

#[requires(rocm_6_3)]
#[test]
fn last_kernel_before_shutdown_has_timestamps() {
    for cases in build_for_rocm_6_3("newer_tables.cpp") {
        let run = cases.create_run("kernel_just_before_shutdown").gpu_options("kernel-time=200ms");
        let (outcome, calls) = run.run_traced();
        assert!(calls == 1 && !outcome.stderr.contains("GPU time: 0 ns"), "{outcome}");
    }
}

#[requires(rocm_6_3)]
#[test]
fn unintercepted_queue_is_reported_once() {
    for cases in build_for_rocm_6_3("newer_tables.cpp") {
        let outcome = cases.create_run("queue_from_unknown_entry").plugin(LOG).assert_success();
        assert_eq!(outcome.stderr.matches("plugins do not see queue").count(), 1, "{outcome}");
    }
}

#[requires(rocm_6_3)]
#[test]
fn semaphore_call_from_handler_fails_instead_of_deadlocking() {
    for cases in build_for_rocm_6_3("newer_tables.cpp") {
        let outcome =
            cases.create_run("semaphore_from_handler_on_stalled_hardware").assert_success();
        assert!(outcome.stderr.contains("refused an external semaphore"), "{outcome}");
    }
}

#[requires(rocm_6_3)]
#[test]
fn ring_in_device_memory_is_detected() {
    for cases in build_for_rocm_6_3("newer_queues.cpp") {
        for (setting, memory) in [("0", "ring_memory=\"host\""), ("1", "ring_memory=\"device\"")] {
            let run = cases.create_run("inserted_packets_have_no_stale_metadata");
            let run = run.env("HSA_ALLOCATE_QUEUE_DEV_MEM", setting).env("AQLHOOK_LOG", "debug");
            let outcome = run.assert_success();
            assert!(outcome.stderr.contains(memory), "{outcome}");
        }
    }
}
