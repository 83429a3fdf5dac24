//! Process termination and `fork`, under real ROCr on the virtual GPU: the outputs are complete,
//! and the process behaves as without plugins.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use crate::support::recording::*;
use aqlhook_test_support::requires;

use crate::case_filter::is_case_selected;
use crate::support::{AQLHOOK, Run, list_cases, lock_cpu};

#[requires(rocm)]
#[test]
fn every_termination_finishes_plugins_and_preserves_exit_status() {
    for program in Program::build_for_each_runtime("termination.cpp") {
        let mut cases = list_cases(&program.path);
        cases.retain(|case| is_case_selected(case));
        run_in_parallel(&cases, |case| {
            let run = || {
                let run = program
                    .create_run(case)
                    .env("LATE_LIBRARY", program.rocm.build_library("late_library.c"));
                // All threads then share one lock in `malloc`.
                run.env("MALLOC_ARENA_MAX", "1")
            };
            let outputs = Outputs::new();
            let baseline = run().env("OUTPUT_DIRECTORY", outputs.0.path()).execute();
            let traced = outputs.add_plugins(run()).execute();
            assert!(
                baseline.status.code() != Some(1) && baseline.status.signal() != Some(9),
                "{baseline}"
            );
            assert_eq!(
                (traced.status, &traced.stdout),
                (baseline.status, &baseline.stdout),
                "{traced}"
            );
            if !case.starts_with("blocked_") {
                outputs.assert_complete(&traced);
            }
            assert!(!traced.stderr.contains("for an `exec` that then failed"), "{traced}");
        });
    }
}

#[requires(rocm)]
#[test]
fn only_at_exit_disables_interposers() {
    for program in Program::build_for_each_runtime("termination.cpp") {
        for (case, is_complete) in [("underscore_exit", false), ("exit_without_shut_down", true)] {
            let outputs = Outputs::new();
            outputs
                .add_plugins(program.create_run(case))
                .env("AQLHOOK_ONLY_AT_EXIT", "1")
                .execute();
            // `_exit` may come before the first record, which leaves a file empty or missing.
            let path = |name| outputs.0.path().join(name);
            let counts = count_records(&path("trace"), &path("capture"));
            assert_eq!(counts.is_ok_and(|counts| counts.is_complete), is_complete, "{case}");
        }
    }
}

const EXECUTOR_CALLBACKS: [&str; 6] =
    ["gate", "before_resume", "completion", "event", "tick", "finish"];
const APPLICATION_THREAD_CALLBACKS: [&str; 3] = ["rewriter", "rewrite", "marker"];

#[requires(rocm)]
#[test]
fn callback_may_exit_process() {
    for program in Program::build_for_each_runtime("callbacks.cpp") {
        for case in ["exit", "underscore_exit"] {
            run_in_parallel(
                &[&EXECUTOR_CALLBACKS[..5], &APPLICATION_THREAD_CALLBACKS].concat(),
                |callback| {
                    let (outcome, _) = program.run_with_callback_plugin(case, callback, "");
                    assert_eq!(outcome.status.code(), Some(3), "{outcome}");
                },
            );
        }
    }
}

#[requires(rocm)]
#[test]
fn callback_may_destroy_queue_with_work_pending() {
    for program in Program::build_for_each_runtime("callbacks.cpp") {
        run_in_parallel(
            &[&EXECUTOR_CALLBACKS[..], &APPLICATION_THREAD_CALLBACKS].concat(),
            |callback| {
                let (outcome, _) = program.run_with_callback_plugin("destroy", callback, "");
                assert!(outcome.status.success(), "{outcome}");
                assert!(outcome.stderr.contains("callback_plugin has finished"), "{outcome}");
            },
        );
    }
}

#[requires(rocm)]
#[test]
fn callback_timeout_disables_only_its_plugin() {
    for program in Program::build_for_each_runtime("callbacks.cpp") {
        run_in_parallel(&EXECUTOR_CALLBACKS, |callback| {
            let (outcome, outputs) = program.run_with_callback_plugin("hang", callback, "");
            let message =
                "callback_plugin was disabled after an error: a callback has not returned in 2s";
            assert!(outcome.status.success() && outcome.stderr.contains(message), "{outcome}");
            assert!(
                *callback == "finish" || outputs.read_counts()[0].traced >= DISPATCH_COUNT + 5000,
                "{outcome}"
            );
        });
    }
}

#[requires(rocm)]
#[test]
fn blocked_plugin_blocks_neither_signal_nor_other_plugins() {
    for program in Program::build_for_each_runtime("callbacks.cpp") {
        run_in_parallel(&["completion", "finish", "rewrite"], |callback| {
            let (outcome, _) =
                program.run_with_callback_plugin("hang_and_receive_sigterm", callback, "");
            assert_eq!(outcome.status.signal(), Some(libc::SIGTERM), "{outcome}");
        });
    }
}

#[requires(rocm)]
#[test]
fn callback_backlog_at_signal_does_not_affect_other_plugins() {
    run_in_parallel(&Vec::from_iter(Program::build_for_each_runtime("callbacks.cpp")), |program| {
        let (outcome, outputs) =
            program.run_with_callback_plugin("sigterm_with_callback_backlog", "", "");
        assert_eq!(outcome.status.signal(), Some(libc::SIGTERM), "{outcome}");
        assert!(
            outcome.stderr.contains("callback_plugin was disabled after an error: its callbacks"),
            "{outcome}"
        );
        assert_eq!(
            outputs.read_counts(),
            [create_complete_counts(DISPATCH_COUNT + 3000)],
            "{outcome}"
        );
    });
}

#[requires(rocm)]
#[test]
fn slow_callbacks_lose_no_record() {
    let _cpu_lock = lock_cpu();
    for program in Program::build_for_each_runtime("callbacks.cpp") {
        let (outcome, outputs) = program.run_with_callback_plugin("slow_callbacks", "", "");
        assert!(
            outcome.status.success() && !outcome.stderr.contains("was disabled after an error"),
            "{outcome}"
        );
        assert_eq!(outputs.read_counts(), [create_complete_counts(DISPATCH_COUNT)]);
    }
}

#[requires(rocm)]
#[test]
fn fatal_signal_waits_for_rewriter_and_for_earlier_signal() {
    for program in Program::build_for_each_runtime("callbacks.cpp") {
        for (case, options, status) in [
            ("sigterm_in_rewriter_with_default_action", "alarm", libc::SIGTERM),
            ("terminate_while_finishing", "", libc::SIGTERM),
        ] {
            let (outcome, _) = program.run_with_callback_plugin(case, "", options);
            assert_eq!(outcome.status.into_raw(), status, "{outcome}");
            assert!(outcome.stderr.contains("callback_plugin has finished"), "{outcome}");
        }
    }
}

#[requires(rocm)]
#[test]
fn blocked_plugins_are_disabled_at_exit_and_others_finish() {
    for program in Program::build_for_each_runtime("callbacks.cpp") {
        let cases = [
            ("block_in_finish_and_exit", "", 3),
            ("block_in_finish_and_underscore_exit", "", 3),
            ("block_in_completion_and_shut_down", "", 0),
            // The handler interrupts the rewriter, which holds a lock that `finish` needs.
            ("sigterm_in_rewriter_with_underscore_exit_handler", "alarm", 3),
        ];
        run_in_parallel(&cases, |&(case, options, status)| {
            let (outcome, _) = program.run_with_callback_timeout(case, "", options, "");
            assert_eq!(outcome.status.code(), Some(status), "{outcome}");
            assert!(outcome.stderr.contains("during shutdown"), "{outcome}");
        });
    }
}

#[requires(rocm)]
#[test]
fn callback_may_shut_runtime_down_with_completions_pending() {
    for program in Program::build_for_each_runtime("callbacks.cpp") {
        let (outcome, _) = program.run_with_callback_timeout("shut_down_in_completion", "", "", "");
        assert!(outcome.status.success(), "{outcome}");
        assert!(outcome.stderr.contains("callback_plugin has finished"), "{outcome}");
    }
}

#[requires(rocm)]
#[test]
fn long_finish_completes_if_it_computes_or_timeout_is_raised() {
    for program in Program::build_for_each_runtime("callbacks.cpp") {
        run_in_parallel(
            &[("compute_in_finish", ""), ("sleep_in_finish", "1h")],
            |&(case, timeout)| {
                let (outcome, _) = program.run_with_callback_timeout(case, "", "", timeout);
                assert!(outcome.stderr.contains("callback_plugin has finished"), "{outcome}");
            },
        );
    }
}

#[requires(rocm)]
#[test]
fn constructors_and_destructors_of_loaded_library_may_use_runtime() {
    for program in Program::build_for_each_runtime("loader_lock.cpp") {
        let library = program.rocm.build_library("constructor_library.c");
        let mut cases = list_cases(&program.path);
        cases.retain(|case| is_case_selected(case));
        run_in_parallel(&cases, |case| {
            let (outputs, run) =
                (Outputs::new(), || program.create_run(case).env("LIBRARY", &library));
            let expected = run().execute();
            assert_eq!(expected.stdout, "done\n", "{expected}");
            let plugins = "log:out=/dev/null; watchdog; validate; serialize";
            let outcome = outputs.add_plugins(run()).plugin(plugins).execute();
            assert_eq!(
                (outcome.status, &*outcome.stdout),
                (expected.status, "done\n"),
                "{outcome}"
            );
            outputs.assert_complete(&outcome);
        });
    }
}

#[requires(rocm)]
#[test]
fn without_preload_plugins_finish_at_exit_and_on_fatal_signals() {
    for program in Program::build_for_each_runtime("termination.cpp") {
        let cases = ["exit_without_shut_down", "quick_exit", "default_action_in_sleep"];
        run_in_parallel(&cases, |case| {
            let wrapper = [
                "sh",
                "-c",
                "LD_PRELOAD=$(echo $LD_PRELOAD | sed 's|[^:]*libaqlhook_tool.so:||') exec \"$0\" \"$@\"",
            ];
            let outputs = Outputs::new();
            outputs.assert_complete(
                &outputs.add_plugins(program.create_run(case).wrap_with(wrapper)).execute(),
            );
        });
    }
}

#[requires(rocm)]
#[test]
fn forked_child_has_its_own_thread_state() {
    for program in Program::build_for_each_runtime("forks.cpp") {
        let directory = tempfile::tempdir().unwrap();
        let capture = format!("capture:out={}/capture%p", directory.path().display());
        let child_id =
            program.create_run("threads_of_child").plugin(&capture).assert_success().stdout;
        let capture = directory.path().join(format!("capture{}", child_id.trim()));
        let dump = std::process::Command::new(AQLHOOK).arg("dump").arg(capture).output();
        let dump = String::from_utf8(dump.unwrap().stdout).unwrap();
        assert!(
            dump.matches(&format!(" thread={} ", child_id.trim())).count() >= DISPATCH_COUNT,
            "{dump}"
        );
    }
}

#[requires(rocm)]
#[test]
fn sandbox_that_denies_membarrier_later_loses_no_packet() {
    for program in Program::build_for_each_runtime("sandbox.cpp") {
        for case in ["deny_membarrier", "deny_membarrier_and_affinity"] {
            let outputs = Outputs::new();
            outputs.add_plugins(program.create_run(case)).assert_success();
            assert_eq!(outputs.read_counts(), [create_complete_counts(DISPATCH_COUNT + 20_001)]);
        }
    }
}

#[requires(rocm)]
#[test]
fn forked_children_neither_hang_nor_inherit_output_files() {
    for program in Program::build_for_each_runtime("forks.cpp") {
        let outputs = Outputs::new();
        let outcome = outputs.add_plugins(program.create_run("children_of_busy_parent")).execute();
        assert_eq!(outcome.status.signal(), Some(libc::SIGTERM), "{outcome}");
        assert_eq!(
            outputs.read_counts(),
            [create_complete_counts(outcome.stdout.trim().parse().unwrap())]
        );
    }
}

#[requires(rocm)]
#[test]
fn workers_ending_by_sigterm_or_underscore_exit_write_complete_traces() {
    for program in Program::build_for_each_runtime("forks.cpp") {
        let cases = [
            ("workers_forked_before_runtime", 4),
            ("workers_forked_after_shutdown", 4),
            ("work_before_and_after_exec", 2),
        ];
        run_in_parallel(&cases, |&(case, processes)| {
            // Without `AQLHOOK_OUTPUTS`, the process behaves as if only `HSA_TOOLS_LIB` had loaded
            // aqlhook.
            for unset_variable in ["NOTHING", "AQLHOOK_OUTPUTS"] {
                let run = Run::new(AQLHOOK, "env")
                    .arguments(["-u", unset_variable])
                    .arguments([&program.path]);
                let run = run
                    .arguments([case])
                    .env("TEST_TOOL", program.rocm.build_library("api_table_tool.c"));
                let outputs = Outputs::new();
                let outcome = outputs.add_plugins(run).assert_success();
                assert_eq!(
                    outputs.read_counts(),
                    Vec::from_iter((0..processes).map(|_| create_complete_counts(DISPATCH_COUNT))),
                    "{outcome}"
                );
            }
        });
    }
}

#[requires(rocm)]
#[test]
fn restarting_runtime_leaks_no_thread_descriptor_or_memory() {
    let _cpu_lock = lock_cpu();
    for program in Program::build_for_each_runtime("forks.cpp") {
        // The cache that older runtimes need counts as memory in use.
        let counts_bytes = program.rocm.is_6_3_or_later();
        let measure_growth = |run: Run| {
            let run = if counts_bytes { run.env("GLIBC_TUNABLES", "") } else { run };
            let numbers = run.assert_success().stdout;
            Vec::from_iter(numbers.split_whitespace().map(|number| number.parse::<i64>().unwrap()))
        };
        let outputs = Outputs::new();
        let baseline = measure_growth(program.create_run("restarts"));
        let traced = measure_growth(outputs.add_plugins(program.create_run("restarts")));
        // Each restart retains about 4 KiB, and the runtime itself retains 14 KiB.
        let is_flat = !counts_bytes || traced[1] - baseline[1] < 50 * 8192;
        assert!(traced[0] <= baseline[0] && is_flat, "{baseline:?} {traced:?}");
        assert_eq!(outputs.read_counts(), [create_complete_counts(60 * DISPATCH_COUNT)]);
    }
}

#[requires(rocm)]
#[test]
fn reused_output_descriptors_corrupt_no_file() {
    for program in Program::build_for_each_runtime("forks.cpp") {
        let outputs = Outputs::new();
        outputs.add_plugins(program.create_run("descriptors_are_closed")).assert_success();
        assert_eq!(outputs.read_counts(), [create_complete_counts(2 * DISPATCH_COUNT)]);
    }
}

#[requires(rocm)]
#[test]
fn worker_threads_do_not_keep_process_alive() {
    for program in Program::build_for_each_runtime("forks.cpp") {
        let outputs = Outputs::new();
        outputs.add_plugins(program.create_run("main_thread_exits")).assert_success();
        assert_eq!(outputs.read_counts(), [create_complete_counts(DISPATCH_COUNT)]);
    }
}

#[requires(rocm)]
#[test]
fn records_are_flushed_before_sigkill_or_abort() {
    for program in Program::build_for_each_runtime("forks.cpp") {
        for signal in [libc::SIGKILL, libc::SIGABRT] {
            let (outputs, signal_file) = (Outputs::new(), tempfile::NamedTempFile::new().unwrap());
            let run = outputs
                .add_plugins(program.create_run("run_and_wait_for_signal"))
                .env("SIGNAL_FILE", signal_file.path());
            let runner_thread = std::thread::spawn(|| run.execute());
            let (path, expected) = (
                |name| outputs.0.path().join(name),
                RecordCounts { is_complete: false, ..create_complete_counts(DISPATCH_COUNT) },
            );
            // Only the periodic flush writes the records.
            while !runner_thread.is_finished()
                && !count_records(&path("trace"), &path("capture"))
                    .is_ok_and(|counts| counts == expected)
            {
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
            fs::write(&signal_file, [signal as u8]).unwrap();
            let outcome = runner_thread.join().unwrap();
            assert_eq!(
                (outcome.status.signal(), outputs.read_counts()),
                (Some(signal), vec![expected])
            );
        }
    }
}
