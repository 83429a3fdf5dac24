//! Output files, of many processes and when writing fails, under real ROCr on the virtual GPU.

use aqlhook_test_support::requires;

use crate::support::{AQLHOOK, Run, TestEnvironment, get_rocm_installations};

/// Returns a shell command that runs the program with `count` dispatches.
fn format_sender_command(count: usize) -> String {
    format!("$PROGRAM <<< \"init{}\"", "\nsend".repeat(count))
}

fn get_dispatch_counts(environment: &TestEnvironment<'_>) -> Vec<usize> {
    let mut counts: Vec<_> =
        environment.count_logged_dispatches().into_iter().map(|(_, count)| count).collect();
    counts.sort();
    counts
}

#[requires(rocm)]
#[test]
fn processes_of_one_launcher_keep_their_output_and_next_run_replaces_only_its_path() {
    let rocm = get_rocm_installations().pop().unwrap();
    let environment = TestEnvironment::new(&rocm);
    let run =
        |program: &str| environment.start(&format!("$RUN -p log:out=log.txt {program}")).finish("");
    let [one, two, three, four] = [1, 2, 3, 4].map(format_sender_command);
    assert_eq!(run(&format!("bash -c 'cd /; {one}; {two} & {three}; wait'")), Some(0));
    assert_eq!(get_dispatch_counts(&environment), [1, 2, 3]);
    assert_eq!((run("/no/such"), run("false")), (Some(127), Some(1)));
    assert_eq!(get_dispatch_counts(&environment), [1, 2, 3]);
    assert_eq!(run(&four), Some(0));
    assert!(environment.count_logged_dispatches().contains(&("log.txt".into(), 4)));
    assert_eq!(get_dispatch_counts(&environment), [2, 3, 4]);
}

#[requires(rocm)]
#[test]
fn each_rank_has_file_with_launcher_inside_or_outside_job() {
    let rocm = get_rocm_installations().pop().unwrap();
    let environment = TestEnvironment::new(&rocm);
    let launcher = "$RUN -p log:out=a -p log:out=b%r";
    let format_rank_loop =
        |command| format!("for r in 2 0 1; do SLURM_PROCID=0 PMI_RANK=$r {command}; done");
    let inside = format_rank_loop(format!("{launcher} {}", format_sender_command(1)));
    let outside = format!("{launcher} bash -c '{}'", format_rank_loop(format_sender_command(2)));
    for (script, count) in [(&inside, 1), (&outside, 2), (&inside, 1)] {
        assert_eq!(environment.start(script).finish(""), Some(0));
        assert_eq!(
            environment.count_logged_dispatches(),
            ["a", "a.rank1", "a.rank2", "b0", "b1", "b2"].map(|name| (name.into(), count))
        );
    }
}

#[requires(rocm)]
#[test]
fn program_survives_output_write_errors() {
    let rocm = get_rocm_installations().pop().unwrap();
    let (environment, program) = (TestEnvironment::new(&rocm), format_sender_command(1000));
    for script in [
        format!("$RUN -p log {program} 2>/dev/full"),
        format!("$RUN -p log {program} 2> >(head -c 200)"),
        format!("$RUN -p log:out=>(head -c 1) {program}"),
    ] {
        assert_eq!(
            environment.start(&format!("exec >/dev/null; {script}")).finish(""),
            Some(0),
            "{script}"
        );
    }
    let full = format!("$RUN -p trace:out=/dev/full -p capture:out=/dev/full {program} 2>&1");
    let messages = environment.start(&full).read_to_end();
    assert!(
        messages.matches("has stopped").count() == 2 && !messages.contains("wrote"),
        "{messages}"
    );
}

#[requires(rocm)]
#[test]
fn run_does_not_replace_file_of_active_runs_exited_process() {
    let rocm = get_rocm_installations().pop().unwrap();
    let (environment, launcher) = (TestEnvironment::new(&rocm), "$RUN -p log:out=log.txt");
    let mut active = environment.start(&format!(
        "{launcher} bash -c '{} >/dev/null; echo ready; read'",
        format_sender_command(1)
    ));
    assert_eq!(active.read_line(), "ready");
    assert_eq!(
        environment.start(&format!("{launcher} {}", format_sender_command(2))).finish(""),
        Some(0)
    );
    assert_eq!(get_dispatch_counts(&environment), [1, 2]);
    assert_eq!(active.finish(""), Some(0));
    assert_eq!(
        environment.start(&format!("{launcher} {}", format_sender_command(3))).finish(""),
        Some(0)
    );
    assert_eq!(get_dispatch_counts(&environment), [2, 3]);
}

#[requires(rocm)]
#[test]
fn process_without_records_changes_no_file_and_warns() {
    let rocm = get_rocm_installations().pop().unwrap();
    let environment = TestEnvironment::new(&rocm);
    std::fs::write(environment.directory.path().join("aqlhook.pftrace"), " dispatch ").unwrap();
    let script =
        format!("$RUN -p trace -p capture -p log:out=log.txt {} 2>&1", format_sender_command(0));
    let messages = environment.start(&script).read_to_end();
    assert_eq!(messages.matches("recorded nothing").count(), 3, "{messages}");
    assert_eq!(environment.count_logged_dispatches(), [("aqlhook.pftrace".into(), 1)]);
}

#[requires(rocm)]
#[test]
fn files_of_one_run_have_one_run_id() {
    let rocm = get_rocm_installations().pop().unwrap();
    let (environment, program) =
        (TestEnvironment::new(&rocm), format_sender_command(1) + " >/dev/null");
    let count_runs = |script: &str| {
        let report = "\"$AQLHOOK\" report --format json *.pftrace; rm *.pftrace";
        let json = environment.start(&format!("{script}; {report}")).read_to_end();
        let json: serde_json::Value = serde_json::from_str(&json).unwrap();
        assert_eq!(json["processes"], 2);
        json["runs"].as_array().unwrap().len()
    };
    assert_eq!(count_runs(&format!("$RUN -p trace bash -c '{program}; {program}'")), 1);
    assert_eq!(
        count_runs(&format!("for r in a b; do $RUN -p trace:out=$r.pftrace {program}; done")),
        2
    );
    for job in ["FLUX_JOB_ID=f2 FLUX_JOB_SIZE=2 FLUX_TASK_RANK", "PALS_APID=a PALS_RANKID"] {
        assert_eq!(
            count_runs(&format!("for r in 0 1; do {job}=$r $RUN -p trace {program}; done")),
            1
        );
    }
}

#[requires(rocm)]
#[test]
fn output_that_is_descriptor_of_program_overwrites_no_line() {
    let rocm = get_rocm_installations().pop().unwrap();
    let environment = TestEnvironment::new(&rocm);
    for (out, redirection) in [
        ("/dev/stdout", ">job"),
        ("/dev/stderr", "2>job >&2"),
        ("/dev/fd/7", "7>job >&7"),
        ("/proc/self/fd/7", "7>job >&7"),
        ("job", ">job"),
    ] {
        let script = format!(
            "{{ echo first; $RUN -p log:out={out} {}; echo last; }} {redirection}",
            format_sender_command(2)
        );
        assert_eq!(environment.start(&script).finish(""), Some(0));
        let text = std::fs::read_to_string(environment.directory.path().join("job")).unwrap();
        let count_lines = |prefix| text.lines().filter(|line| line.starts_with(prefix)).count();
        assert_eq!(
            ["first", "queue=", "ok", "last"].map(count_lines),
            [1, 2, 3, 1],
            "{out}: {text}"
        );
    }
}

#[requires(rocm)]
#[test]
fn file_that_reuses_descriptor_2_gets_no_message() {
    let rocm = get_rocm_installations().pop().unwrap();
    let environment = TestEnvironment::new(&rocm);
    for commands in ["init\nreuse_stderr\nsend", "reuse_stderr\ninit\nsend"] {
        let launcher =
            "AQLHOOK_LOG=debug $RUN -p log -p trace:out=/dev/null -p capture:out=/dev/null";
        let script = format!("exec 2>&1; {launcher} $PROGRAM <<< '{commands}'; true");
        let messages = environment.start(&script).read_to_end();
        assert_eq!(std::fs::read_to_string(environment.directory.path().join("data")).unwrap(), "");
        assert!(messages.contains("trace: wrote") && messages.contains(" dispatch "), "{messages}");
    }
}

#[requires(rocm)]
#[test]
fn truncated_output_is_reported_and_program_continues() {
    let rocm = get_rocm_installations().pop().unwrap();
    let environment = TestEnvironment::new(&rocm);
    let mut run = environment.start("$RUN --error-exitcode 9 -p log:out=log.txt $PROGRAM");
    run.send_commands("init send send");
    std::fs::File::create(environment.directory.path().join("log.txt")).unwrap();
    run.send_commands("send");
    assert_eq!((run.finish(""), get_dispatch_counts(&environment)), (Some(9), vec![1]));
}

#[requires(rocm, hipcc)]
#[test]
fn trace_of_gpu_fault_names_kernel() {
    let rocm = get_rocm_installations().pop().unwrap();
    let directory = tempfile::tempdir().unwrap();
    let trace = directory.path().join("trace");
    for fault in ["memory-fault=target_kernel", "queue-error=target_kernel"] {
        let outcome = Run::new(AQLHOOK, rocm.build_program("hip_diagnostics.hip"))
            .arguments(["target_among_other_kernels"])
            .env("TEST_TOOL", rocm.build_library("api_table_tool.c"))
            .gpu_options(fault)
            .plugin(&format!("trace:out={}", trace.display()))
            .execute();
        assert!(!outcome.status.success(), "{outcome}");
        let mut report = std::process::Command::new(AQLHOOK);
        let json = report.args(["report", "--format=json"]).arg(&trace).output().unwrap().stdout;
        let json: serde_json::Value = serde_json::from_slice(&json).unwrap();
        assert_eq!(json["incomplete"][0]["name"], "target_kernel(float*, int, float)", "{json}");
    }
}
