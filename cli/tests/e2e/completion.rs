//! Completions, buffers and events, under real ROCr and HIP on the virtual GPU.

use std::process::Command;

use aqlhook_test_support::requires;

use crate::support::{AQLHOOK, Cases, Outcome, Rocm, Run, get_rocm_installations};

/// Calls `test` for each runtime, with a factory for runs of `case`.
fn for_each_runtime_with_case(source: &str, case: &str, test: impl Fn(&dyn Fn() -> Run, &Rocm)) {
    for rocm in get_rocm_installations() {
        let program = rocm.build_program(source);
        test(&|| Run::new(AQLHOOK, &program).arguments([case]), &rocm);
    }
}

fn get_rewrite_plugin(action: &str) -> String {
    format!(
        "'{}':action={action}",
        aqlhook_test_support::artifacts::get_example_library("rewrite_fixture").display()
    )
}

fn get_csv_report(trace: &std::path::Path) -> String {
    let mut command = Command::new(AQLHOOK);
    let output = command.args(["report", "--format=csv"]).arg(trace).output().unwrap();
    String::from_utf8(output.stdout).unwrap()
}

fn get_stderr_lines<'a>(outcome: &'a Outcome, prefix: &str) -> Vec<&'a str> {
    outcome.stderr.lines().filter_map(|line| line.strip_prefix(prefix)).collect()
}

#[requires(rocm)]
#[test]
fn timing_adds_no_packet_with_reused_destroyed_or_shared_signals() {
    for rocm in get_rocm_installations() {
        let cases = Cases::new(&rocm, "timing.cpp");
        for case in ["reused_signal", "destroyed_signals", "shared_signal"] {
            let file = tempfile::NamedTempFile::new().unwrap();
            let plugin = format!("trace:out={}", file.path().display());
            cases
                .create_run(case)
                .gpu_options("unruly,kernel-time=50us")
                .plugin(&plugin)
                .assert_success();
            let report = get_csv_report(file.path());
            assert!(report.contains(",100,"), "{case}: {report}");
        }
    }
}

#[requires(rocm)]
#[test]
fn each_packet_has_thread_that_reserved_its_slot() {
    for rocm in get_rocm_installations() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let plugin = format!("capture:out={}", file.path().display());
        let outcome = Cases::new(&rocm, "timing.cpp")
            .create_run("producers")
            .plugin(&plugin)
            .assert_success();
        let dump = Command::new(AQLHOOK).arg("dump").arg(file.path()).output().unwrap();
        let dump = String::from_utf8(dump.stdout).unwrap();
        let packets = dump.lines().filter(|line| line.starts_with("packet "));
        let threads = packets
            .filter_map(|line| line.split(' ').find_map(|field| field.strip_prefix("thread=")));
        assert_eq!(Vec::from_iter(threads), Vec::from_iter(outcome.stdout.lines()));
    }
}

#[requires(rocm, hipcc)]
#[test]
fn timing_preserves_hip_event_times() {
    for_each_runtime_with_case("hip_timing.hip", "event_times", |run, _| {
        run().gpu_options("kernel-time=20ms").plugin("trace:out=/dev/null").assert_success();
    });
}

#[requires(rocm, hipcc)]
#[test]
fn callback_reads_device_memory_between_two_kernels() {
    for_each_runtime_with_case("hip_timing.hip", "digits", |run, _| {
        let outcome =
            run().gpu_options("unruly").plugin(&get_rewrite_plugin("read")).assert_success();
        assert_eq!(
            (get_stderr_lines(&outcome, "read "), outcome.stdout.as_str()),
            (vec!["1", "12", "123"], "123\n"),
            "{outcome}"
        );
    });
}

#[requires(rocm, hipcc)]
#[test]
fn kernel_gets_its_arguments_from_pooled_buffer() {
    for_each_runtime_with_case("hip_timing.hip", "digits", |run, _| {
        assert_eq!(run().plugin(&get_rewrite_plugin("add-one")).assert_success().stdout, "234\n")
    });
}

#[requires(rocm, hipcc)]
#[test]
fn plugin_panic_is_reported_and_every_kernel_runs_once() {
    for_each_runtime_with_case("hip_timing.hip", "digits", |run, _| {
        let outcome = run().plugin(&get_rewrite_plugin("panic")).assert_success();
        assert_eq!(
            get_stderr_lines(&outcome, "aqlhook: plugin "),
            ["rewrite_fixture was disabled after an error: it panicked: requested panic"]
        );
        assert_eq!(outcome.stdout, "123\n");
    });
}

#[requires(rocm, hipcc)]
#[test]
fn plugin_receives_queue_scratch_and_fault_events_before_exit() {
    for_each_runtime_with_case("hip_kernels.hip", "target_kernel", |run, rocm| {
        let assert_events = |gpu: &str, expected: &[&str]| {
            let outcome =
                run().gpu_options(gpu).plugin(&get_rewrite_plugin("log-events")).execute();
            for prefix in expected {
                assert!(
                    get_stderr_lines(&outcome, "event ")
                        .iter()
                        .any(|line| line.starts_with(prefix)),
                    "{prefix}: {outcome}"
                );
            }
        };
        let queue_created = "QueueCreated on gfx90a with 8 units (64, 1024, 65536)";
        assert_events(
            "memory-fault=demo::target_kernel",
            &[queue_created, "RuntimeQueueCreated", "MemoryFault at 0xdead0000"],
        );
        assert_events("queue-error=demo::target_kernel", &["QueueError 0x2a"]);
        if rocm.is_6_1_or_later() {
            assert_events(
                "scratch=demo::target_kernel",
                &["Scratch AllocStart", "Scratch AllocEnd"],
            );
        }
    });
}

#[requires(rocm, hipcc)]
#[test]
fn every_dispatch_of_many_threads_and_of_graph_is_traced_on_unruly_gpu() {
    for (case, calls) in
        [("threads_share_queues", "10500"), ("graph", "6"), ("cooperative_launch", "3")]
    {
        for_each_runtime_with_case("hip_kernels.hip", case, |run, _| {
            let file = tempfile::NamedTempFile::new().unwrap();
            run()
                .gpu_options("unruly=3")
                .plugin(&format!("trace:out={}", file.path().display()))
                .assert_success();
            let report = get_csv_report(file.path());
            assert!(report.contains(&format!("\nappend_digit,{calls},")), "{case}: {report}");
        });
    }
}
