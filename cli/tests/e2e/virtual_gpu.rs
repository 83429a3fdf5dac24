//! The virtual GPU's features, through ROCr and HIP programs.

use aqlhook_test_support::requires;

use crate::support::{AQLHOOK, Outcome, Run, get_rocm_installations};

/// Calls `test` for each runtime, with a factory for runs of `case`.
fn for_each_runtime_with_case(source: &str, case: &str, test: impl Fn(&dyn Fn() -> Run)) {
    for rocm in get_rocm_installations() {
        let program = rocm.build_program(source);
        let tool = rocm.build_library("api_table_tool.c");
        test(&|| Run::new(AQLHOOK, &program).arguments([case]).env("TEST_TOOL", &tool));
    }
}

fn assert_case_passes(source: &str, case: &str, options: &str) {
    for_each_runtime_with_case(source, case, |run| _ = run().gpu_options(options).assert_success());
}

fn get_virtual_gpu_messages(outcome: &Outcome) -> Vec<&str> {
    outcome.stderr.lines().filter_map(|line| line.strip_prefix("aqlhook: virtual GPU: ")).collect()
}

#[requires(rocm)]
#[test]
fn notice_is_printed_once_children_inherit_gpu_and_no_file_remains() {
    for rocm in get_rocm_installations() {
        let (program, directory) = (rocm.build_program("agents.c"), tempfile::tempdir().unwrap());
        let shell =
            Run::new(AQLHOOK, "sh").arguments(["-c", r#""$0" && "$0""#]).arguments([&program]);
        let outcome =
            shell.env("TMPDIR", directory.path()).env("ROCM_PATH", &rocm.prefix).assert_success();
        assert_eq!(outcome.stdout, "gfx90a\n".repeat(2));
        assert_eq!(
            get_virtual_gpu_messages(&outcome),
            ["no GPU code runs, so kernels do not write their output"]
        );
        assert_eq!(directory.path().read_dir().unwrap().count(), 0);
    }
}

#[requires(rocm)]
#[test]
fn forked_child_gets_gpu_of_its_own() {
    assert_case_passes("virtual_gpu.cpp", "forks", "");
}

#[requires(rocm)]
#[test]
fn gpu_count_and_architecture_are_configurable() {
    for rocm in get_rocm_installations() {
        let architecture = if rocm.is_6_1_or_later() { "gfx942" } else { "gfx90a" };
        let run = Run::new(AQLHOOK, rocm.build_program("agents.c"));
        let outcome = run
            .gpu_options(" GPUs = 16 ")
            .gpu_options(&format!("arch={architecture}"))
            .assert_success();
        assert_eq!(outcome.stdout, format!("{architecture}\n").repeat(16));
    }
}

#[requires(rocm)]
#[test]
fn startup_error_is_reported_once() {
    for rocm in get_rocm_installations() {
        let run = || Run::new(AQLHOOK, rocm.build_program("agents.c"));
        let limited = run().wrap_with(["sh", "-c", r#"ulimit -f 1000; exec "$0""#]);
        let mut runs = vec![(limited, "ulimit -f unlimited")];
        runs.extend(
            (!rocm.is_6_1_or_later()).then(|| (run().gpu_options("arch=gfx942"), "too old")),
        );
        for (run, cause) in runs {
            let outcome = run.execute();
            let message_count = outcome.stderr.matches(cause).count();
            assert_eq!((outcome.status.code(), message_count), (Some(1), 1), "{outcome}");
        }
    }
}

#[test]
fn invalid_options_fail_before_program_starts() {
    let outcome = Run::new(AQLHOOK, "echo")
        .gpu_options("gpus=0")
        .assert_failure("--virtual-gpu: gpus must be from 1");
    assert_eq!((outcome.status.code(), outcome.stdout.as_str()), (Some(2), ""));
    Run::new(AQLHOOK, "gpus=2").assert_failure(r#"write --virtual-gpu="gpus=2""#);
}

#[requires(rocm)]
#[test]
fn paused_queue_can_be_stepped() {
    assert_case_passes("virtual_gpu.cpp", "steps", "");
    assert_case_passes("virtual_gpu.cpp", "steps", "unruly");
}

#[requires(rocm)]
#[test]
fn timestamps_span_kernel_time() {
    assert_case_passes("virtual_gpu.cpp", "kernels_take_3ms", "kernel-time=3ms");
}

#[requires(rocm)]
#[test]
fn unruly_gpu_reorders_completions_and_moves_read_index_early_and_late() {
    for_each_runtime_with_case("virtual_gpu.cpp", "unruly_ordering", |run| {
        assert_eq!(run().assert_success().stdout, "");
        assert_eq!(
            run().gpu_options("unruly=5").assert_success().stdout,
            "reordered\nearly\nlate\n"
        );
    });
}

#[requires(rocm)]
#[test]
fn out_of_order_doorbells_lose_no_packet() {
    assert_case_passes("virtual_gpu.cpp", "lower_doorbell_replaces_higher_one", "");
}

#[requires(rocm)]
#[test]
fn kernels_get_scratch_memory() {
    assert_case_passes("virtual_gpu.cpp", "scratch_grows_and_large_scratch_is_freed", "");
    assert_case_passes("virtual_gpu.cpp", "scratch_grows_and_large_scratch_is_freed", "unruly");
}

#[requires(rocm)]
#[test]
fn malformed_packets_get_their_status() {
    assert_case_passes("virtual_gpu.cpp", "malformed_packets", "");
}

#[requires(rocm)]
#[test]
fn copy_from_unmapped_address_is_memory_fault() {
    for_each_runtime_with_case("virtual_gpu.cpp", "copy_from_unmapped_address", |run| {
        run().assert_failure("on address 0x7000");
        run().env("HSA_ENABLE_SDMA", "0").assert_failure("on address 0x7000");
    });
}

#[requires(rocm)]
#[test]
fn unimplemented_call_fails_and_is_reported_once() {
    for_each_runtime_with_case("virtual_gpu.cpp", "shares_memory_twice", |run| {
        let outcome = run().assert_success();
        let reports =
            get_virtual_gpu_messages(&outcome).into_iter().filter(|line| line.contains("EXPORT"));
        assert_eq!(reports.count(), 1, "{outcome}");
    });
}

#[requires(rocm)]
#[test]
fn hip_copies_and_fills_move_bytes() {
    for case in ["copies", "fills", "rectangles", "stream_values"] {
        for_each_runtime_with_case("hip_memory.cpp", case, |run| {
            run().assert_success();
            run()
                .gpu_options("unruly")
                .plugin("log:out=/dev/null")
                .env("HSA_ENABLE_SDMA", "0")
                .assert_success();
        });
    }
    assert_case_passes("hip_memory.cpp", "copies_between_gpus", "gpus=3");
}

#[requires(rocm, clang)]
#[test]
fn code_objects_load_for_each_architecture() {
    for rocm in get_rocm_installations() {
        for architecture in
            ["gfx90a", "gfx942"].into_iter().take(1 + usize::from(rocm.is_6_1_or_later()))
        {
            let (program, code) = (
                rocm.build_program("hip_memory.cpp"),
                rocm.build_code_object("store_constant.cl", architecture),
            );
            for case in ["module", "copies", "fills"] {
                let run =
                    Run::new(AQLHOOK, &program).arguments([case]).env("TEST_CODE_OBJECT", &code);
                run.gpu_options(&format!("arch={architecture}")).assert_success();
            }
        }
    }
}

#[requires(rocm, hipcc)]
#[test]
fn host_functions_replace_kernels() {
    for case in ["host_functions", "threads_share_queues", "graph", "cooperative_launch"] {
        for_each_runtime_with_case("hip_kernels.hip", case, |run| {
            run().assert_success();
            run().gpu_options("unruly=3").plugin("log:out=/dev/null").assert_success();
        });
    }
}

#[requires(rocm, hipcc)]
#[test]
fn named_kernel_hangs() {
    assert_case_passes("hip_kernels.hip", "target_never_completes", "hang=demo::target_kernel");
}

#[requires(rocm, hipcc)]
#[test]
fn named_kernel_faults() {
    for_each_runtime_with_case("hip_kernels.hip", "target_kernel", |run| {
        for (options, message) in [
            ("memory-fault=demo::target_kernel", "Memory access fault by GPU node-1"),
            ("queue-error=demo::target_kernel<int>", "ILLEGAL_INSTRUCTION"),
        ] {
            let outcome =
                run().gpu_options(options).env("AMD_LOG_LEVEL", "1").assert_failure(message);
            assert_eq!(outcome.stdout, "other_kernel ran\n");
        }
    });
}

#[requires(rocm, hipcc)]
#[test]
fn named_kernel_requests_scratch() {
    for_each_runtime_with_case("hip_kernels.hip", "target_kernel", |run| {
        assert_eq!(
            run().assert_success().stdout,
            "other_kernel ran\ntarget_kernel ran without scratch\n"
        );
        let outcome = run().gpu_options("scratch=demo::target_kernel").assert_success();
        assert_eq!(outcome.stdout, "other_kernel ran\ntarget_kernel ran with scratch\n");
    });
}

#[requires(rocm, hipcc)]
#[test]
fn fault_that_matched_no_kernel_is_reported() {
    for_each_runtime_with_case("hip_kernels.hip", "target_kernel", |run| {
        let outcome = run().gpu_options("hang=missing_kernel").assert_success();
        assert!(outcome.stderr.contains(r#"launched no kernel "missing_kernel""#), "{outcome}");
    });
}
