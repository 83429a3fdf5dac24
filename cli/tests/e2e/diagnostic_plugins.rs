//! `watchdog`, `validate` and `serialize`, under real ROCr and HIP on the virtual GPU.

use aqlhook_test_support::requires;

use crate::support::{AQLHOOK, Outcome, Rocm, Run, get_rocm_installations, lock_cpu};

/// Calls `test` for each runtime, with a factory for runs of `case`.
fn for_each_runtime_with_case(source: &str, case: &str, test: impl Fn(&Rocm, &dyn Fn() -> Run)) {
    for rocm in get_rocm_installations() {
        let program = rocm.build_program(source);
        let tool = rocm.build_library("api_table_tool.c");
        test(&rocm, &|| Run::new(AQLHOOK, &program).arguments([case]).env("TEST_TOOL", &tool));
    }
}

/// Runs a program that waits for the watchdog's report, and returns the report too.
fn run_until_stall_report(run: Run) -> (Outcome, String) {
    let _cpu_lock = lock_cpu();
    let report = tempfile::NamedTempFile::new().unwrap();
    let plugin = format!("watchdog:timeout=1s,out={}", report.path().display());
    let outcome = run.plugin(&plugin).env("REPORT", report.path()).assert_success();
    (outcome, std::fs::read_to_string(report).unwrap())
}

/// Asserts that `target_kernel` is listed first under "may be running", and returns the number of
/// packets in that list.
#[track_caller]
fn count_running_candidates(report: &str) -> usize {
    let from_heading = report.lines().skip_while(|line| *line != "  may be running:").skip(1);
    let running = Vec::from_iter(from_heading.take_while(|line| line.starts_with("    ")));
    assert_eq!(report.matches("may be running").count(), 1, "{report}");
    assert!(running[0].ends_with(": target_kernel(float*, int, float)"), "{report}");
    assert_eq!(running[3], "      arguments: 0xdeac0000, -12345, 2.5", "{report}");
    running.iter().filter(|line| line.starts_with("    packet ")).count()
}

#[requires(rocm, hipcc)]
#[test]
fn watchdog_names_kernel_that_hangs() {
    for_each_runtime_with_case("hip_diagnostics.hip", "target_among_other_kernels", |_, run| {
        assert_eq!(
            count_running_candidates(
                &run_until_stall_report(run().gpu_options("hang=target_kernel")).1
            ),
            1
        );
        // The read index passes the kernel, and only the count shows that it is running.
        assert_eq!(
            count_running_candidates(
                &run_until_stall_report(run().gpu_options("hang=target_kernel,unruly=3")).1
            ),
            1
        );
        // `serialize` inserts packets, so the hardware's packet ids differ from the program's.
        assert_eq!(
            count_running_candidates(
                &run_until_stall_report(
                    run().gpu_options("hang=target_kernel").plugin("serialize")
                )
                .1
            ),
            1
        );
    });
}

#[requires(rocm, hipcc)]
#[test]
fn watchdog_names_hung_last_kernel_alone_and_beside_trace() {
    let _cpu_lock = lock_cpu();
    const TRACE: &str = "trace:out=/dev/null,top=0";
    for_each_runtime_with_case("hip_diagnostics.hip", "target_is_last", |rocm, run| {
        for (before, after) in [("", ""), (TRACE, ""), ("", TRACE)] {
            let file = tempfile::NamedTempFile::new().unwrap();
            let plugins =
                format!("{before};watchdog:timeout=1s,out={};{after}", file.path().display());
            let run = run().gpu_options("hang=target_kernel,unruly=1").env("REPORT", file.path());
            run.plugin(plugins.trim_matches(';')).assert_success();
            let report = std::fs::read_to_string(file).unwrap();
            // Older HIP releases may give the kernel a signal, which the report then describes.
            let expected = if rocm.is_6_3_or_later() {
                "launched, and it has not ended"
            } else {
                "it has not ended"
            };
            assert!(report.contains(expected), "{plugins}: {report}");
            assert_eq!(count_running_candidates(&report), 1);
        }
    });
}

#[requires(rocm, hipcc)]
#[test]
fn watchdog_names_kernel_that_faults() {
    for_each_runtime_with_case("hip_diagnostics.hip", "target_among_other_kernels", |_, run| {
        let fault = run().gpu_options("memory-fault=target_kernel").plugin("watchdog");
        let outcome =
            fault.assert_failure("watchdog: memory fault on GPU 0 at 0xdead0000: page not");
        assert_eq!(count_running_candidates(&outcome.stderr), 1);
        assert!(outcome.stderr.contains("0x10000 bytes past where argument 1 points"), "{outcome}");

        let error = run().gpu_options("queue-error=target_kernel").plugin("watchdog");
        assert_eq!(
            count_running_candidates(
                &error.assert_failure("a kernel executed an illegal instruction").stderr
            ),
            1
        );
    });
}

#[requires(rocm, hipcc)]
#[test]
fn watchdog_reports_reset_and_preserves_exit_status() {
    for_each_runtime_with_case("hip_diagnostics.hip", "target_among_other_kernels", |rocm, run| {
        let run = || run().gpu_options("reset=target_kernel");
        if !rocm.is_6_1_or_later() {
            let (outcome, report) = run_until_stall_report(run());
            assert!(outcome.stderr.contains("this ROCr has no event for that"), "{outcome}");
            return assert_eq!(count_running_candidates(&report), 1);
        }
        let unwatched = run().assert_failure("GPU Hang");
        let watched = run().plugin("watchdog").assert_failure("GPU Hang");
        assert!(watched.stderr.contains("the driver has reset GPU 0: GPU hang"), "{watched}");
        assert_eq!(
            (count_running_candidates(&watched.stderr), watched.status),
            (1, unwatched.status)
        );
    });
}

#[requires(rocm)]
#[test]
fn watchdog_names_signal_that_barrier_waits_for() {
    for_each_runtime_with_case("invalid_packets.cpp", "unsatisfied_barrier", |_, run| {
        let (outcome, report) = run_until_stall_report(run());
        let line = format!("waits for signal {}, which is 5; no packet", outcome.stdout.trim());
        assert!(report.contains(&line), "{report}");
    });
}

#[requires(rocm, hipcc)]
#[test]
fn correct_hip_programs_produce_no_diagnostics() {
    let kernels =
        ["host_functions", "graph", "cooperative_launch"].map(|case| ("hip_kernels.hip", case));
    let memory =
        ["copies", "fills", "rectangles", "stream_values"].map(|case| ("hip_memory.cpp", case));
    for (source, case) in
        kernels.into_iter().chain(memory).chain([("hip_diagnostics.hip", "overlaps")])
    {
        for_each_runtime_with_case(source, case, |_, run| {
            let run = run().gpu_options("unruly").plugin("validate").plugin("serialize");
            let run = run.plugin("watchdog:timeout=100s").plugin("validate");
            // `MALLOC_PERTURB_` makes the fields that HIP leaves uninitialized nonzero.
            let outcome =
                run.env("MALLOC_PERTURB_", "90").env("HSA_ENABLE_SDMA", "0").assert_success();
            let is_virtual_gpu_message = |line: &str| line.starts_with("aqlhook: virtual GPU: ");
            assert!(outcome.stderr.lines().all(is_virtual_gpu_message), "{outcome}");
        });
    }
}

fn get_findings(outcome: &Outcome) -> Vec<&str> {
    outcome.stderr.lines().filter_map(|line| line.strip_prefix("validate: ")).collect()
}

#[requires(rocm)]
#[test]
fn validate_reports_invalid_signal_handles() {
    for_each_runtime_with_case("invalid_packets.cpp", "invalid_signals", |_, run| {
        let outcome = run().plugin("validate").assert_success();
        assert_eq!(
            get_findings(&outcome).last(),
            Some(&"6 findings of [signal], 2 shown"),
            "{outcome}"
        );
        assert!(outcome.stderr.contains("packet 2 of queue"), "{outcome}");
    });
}

#[requires(rocm, clang)]
#[test]
fn validate_checks_dispatch_against_kernel_requirements() {
    for_each_runtime_with_case(
        "invalid_packets.cpp",
        "insufficient_kernel_resources",
        |rocm, run| {
            let code = rocm.build_code_object("resource_kernel.cl", "gfx90a");
            let outcome = run().plugin("validate").env("CODE_OBJECT", code).assert_success();
            let expected = [
                "[segment-size] the LDS size is 0; the kernel needs 1024",
                "[segment-size] the scratch size is 0; the kernel needs ",
                "[kernarg] the kernarg address is null",
                "[workgroup-size] the workgroup has 128 work-items; the kernel allows 64",
                "[workgroup-size] each workgroup must be 64x1x1 for this kernel",
                "[kernel] the kernel object 0x",
            ];
            let findings = get_findings(&outcome);
            let mut pairs = findings.iter().zip(expected);
            assert!(
                findings.len() > 6 && pairs.all(|(finding, prefix)| finding.starts_with(prefix)),
                "{outcome}"
            );
        },
    );
}

#[requires(rocm)]
#[test]
fn validate_reports_before_hardware_aborts_process() {
    for_each_runtime_with_case("invalid_packets.cpp", "fatal_packet", |_, run| {
        let outcome = run().plugin("validate").assert_failure("has stopped");
        let (before, _) = outcome.stderr.split_once("stopped at packet 0").unwrap();
        assert!(before.contains("validate: [kernel] the kernel object is null"), "{outcome}");
    });
}

#[requires(rocm, hipcc)]
#[test]
fn serialize_prevents_kernel_overlap() {
    for_each_runtime_with_case("hip_diagnostics.hip", "overlaps", |_, run| {
        let run = || run().gpu_options("kernel-time=10ms");
        assert_eq!(run().plugin("serialize").assert_success().stdout, "0\n");
        assert_ne!(run().plugin("serialize:except=other_kernel").assert_success().stdout, "0\n");
    });
}

#[requires(rocm, hipcc)]
#[test]
fn serialize_reports_blocking_kernel_and_prevents_overlap() {
    for_each_runtime_with_case("hip_diagnostics.hip", "target_blocks_another_stream", |_, run| {
        let file = tempfile::NamedTempFile::new().unwrap();
        let run =
            run().gpu_options("hang=target_kernel").plugin("serialize").env("REPORT", file.path());
        let outcome = run.wrap_with(["sh", "-c", r#"exec "$0" "$@" 2>"$REPORT""#]).assert_success();
        let stderr = std::fs::read_to_string(file).unwrap();
        assert!(
            stderr.contains("serialize: target_kernel(float*, int, float) on queue "),
            "{stderr}"
        );
        assert!(stderr.contains("has blocked other kernels for 10s"), "{stderr}");
        assert_eq!(outcome.stdout, "0\n");
    });
}

#[requires(rocm)]
#[test]
fn serialize_continues_after_active_queue_is_inactivated() {
    for_each_runtime_with_case("invalid_packets.cpp", "active_queue_is_inactivated", |_, run| {
        run().plugin("serialize").assert_success();
    });
}
