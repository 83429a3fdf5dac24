//! The program continues after resource exhaustion, I/O errors, and failures of tools and plugins.

use std::os::unix::process::ExitStatusExt;

use crate::support::recording::*;
use aqlhook_test_support::requires;

use crate::support::{AQLHOOK, Run};

/// The dispatch count after `run_workload` and `run_large_workload` of `fault_injection.cpp`.
const TOTAL_DISPATCH_COUNT: usize = DISPATCH_COUNT + 6000;

fn build_programs() -> impl Iterator<Item = Program> {
    Program::build_for_each_runtime("fault_injection.cpp")
}

fn get_detour_plugin(options: &str) -> String {
    let library = aqlhook_test_support::artifacts::get_example_library("detour_fixture");
    format!("{}:{options}", library.display())
}

#[requires(rocm)]
#[test]
fn oversized_or_deleted_output_stops_with_error() {
    for program in build_programs() {
        for (case, cause) in
            [("file_size_limit", "File too large"), ("deleted_directory", "it has been deleted")]
        {
            let outputs = Outputs::new();
            let outcome = outputs.add_plugins(program.create_run(case)).assert_success();
            let stop_count = outcome.stderr.matches(&format!("has stopped: {cause}")).count();
            assert!(stop_count == 2 && !outcome.stderr.contains("wrote"), "{outcome}");
            assert!(case == "deleted_directory" || !outputs.read_counts()[0].is_complete);
        }
    }
}

#[requires(rocm)]
#[test]
fn plugins_finish_after_thread_or_descriptor_exhaustion() {
    for program in build_programs() {
        for case in ["no_threads_later", "no_descriptors_later"] {
            let outputs = Outputs::new();
            let outcome = outputs.add_plugins(program.create_run(case)).execute();
            assert_eq!(outcome.status.signal(), Some(libc::SIGTERM), "{outcome}");
            assert_eq!(
                outputs.read_counts(),
                [create_complete_counts(TOTAL_DISPATCH_COUNT)],
                "{outcome}"
            );
        }
    }
}

#[requires(rocm)]
#[test]
fn program_runs_without_plugins_if_no_thread_can_start() {
    for program in build_programs() {
        let outcome = program.create_run("no_threads_at_all").plugin("log").assert_success();
        assert!(outcome.stderr.contains("log did not start: no thread"), "{outcome}");
    }
}

#[requires(rocm)]
#[test]
fn diagnostic_raises_no_sigpipe() {
    for program in build_programs() {
        Outputs::new()
            .add_plugins(program.create_run("diagnostic_into_closed_pipe"))
            .assert_success();
    }
}

#[requires(rocm)]
#[test]
fn slow_pipe_reader_loses_no_record_and_disables_no_plugin() {
    for program in build_programs() {
        let cases = [
            ("log", " dispatch ", TOTAL_DISPATCH_COUNT),
            ("trace:out=/dev/stderr", "dispatches: 6100,", 1),
        ];
        run_in_parallel(&cases, |(plugin, pattern, lines)| {
            let run = program.create_run("slow_reader_of_nonblocking_pipe").plugin(plugin);
            let outcome =
                run.env("GREP_PATTERN", pattern).env("AQLHOOK_PATIENCE", "2s").assert_success();
            assert_eq!(outcome.stdout, format!("{lines}\n"));
        });
    }
}

#[requires(rocm)]
#[test]
fn panic_in_guarded_detour_disables_its_plugin() {
    for program in build_programs() {
        let outputs = Outputs::new();
        let outcome = outputs
            .add_plugins(
                program.create_run("detour_that_panics").plugin(&get_detour_plugin("digit=1")),
            )
            .assert_success();
        assert!(
            outcome.stderr.contains("detour_fixture was disabled after an error: it panicked"),
            "{outcome}"
        );
        assert_eq!(outputs.read_counts(), [create_complete_counts(DISPATCH_COUNT)]);
    }
}

#[requires(rocm)]
#[test]
fn writer_rejects_packets_after_its_call_or_on_another_thread() {
    for program in build_programs() {
        let outcome =
            program.create_run("writer_used_after_call_or_on_another_thread").assert_success();
        assert_eq!(outcome.stderr.matches("outside its handler's call").count(), 3, "{outcome}");
    }
}

#[requires(rocm, clang)]
#[test]
fn dispatches_in_flight_keep_their_name_after_unload() {
    for program in build_programs() {
        let code = program.rocm.build_code_object("store_constant.cl", "gfx90a");
        let run = program.create_run("executable_unloaded_with_dispatches_in_flight");
        let outputs = Outputs::new();
        let outcome = outputs.add_plugins(run).env("CODE_OBJECT", code).assert_success();
        assert_eq!(outputs.read_counts(), [create_complete_counts(100)]);
        assert!(
            outcome.stderr.contains("kernels: 1,") && outcome.stderr.contains(" store_constant\n"),
            "{outcome}"
        );
    }
}

#[requires(rocm)]
#[test]
fn launcher_names_plugin_that_did_not_start() {
    for program in Program::build_for_each_runtime("forks.cpp") {
        let run = Run::new(AQLHOOK, "sh")
            .arguments(["-c", "exec $0 work 2>/dev/null"])
            .arguments([&program.path]);
        let run = run
            .env("TEST_TOOL", program.rocm.build_library("api_table_tool.c"))
            .plugin(&get_detour_plugin("fails"));
        let outcome = run.assert_success();
        assert!(outcome.stderr.contains("ran without plugin \"detour_fixture\""), "{outcome}");
    }
}
