//! `aqlhook ctl`, `--paused` and `--error-exitcode`, under real ROCr on the virtual GPU.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use aqlhook_test_support::requires;

use crate::support::{InteractiveRun, Rocm, TestEnvironment, get_rocm_installations};

fn get_command_plugin_option(rocm: &Rocm) -> String {
    format!("-p '{}'", rocm.build_library("command_plugin.c").display())
}

#[track_caller]
fn assert_ctl_error(run: &InteractiveRun, arguments: &[&str], cause: &str) {
    let error = run.run_ctl(arguments).unwrap_err();
    assert!(error.contains(cause), "{error}");
}

fn list_proc_entries(run: &InteractiveRun, directory: &str) -> impl Iterator<Item = PathBuf> {
    std::fs::read_dir(format!("/proc/{}/{directory}", run.id()))
        .unwrap()
        .map(|entry| entry.unwrap().path())
}

fn find_control_socket(run: &InteractiveRun) -> Option<PathBuf> {
    let is_control_socket = |target: PathBuf| target.ends_with("aqlhook-control (deleted)");
    list_proc_entries(run, "fd")
        .find(|descriptor| descriptor.read_link().is_ok_and(is_control_socket))
}

#[requires(rocm)]
#[test]
fn plugins_receive_packets_only_while_enabled() {
    for rocm in get_rocm_installations() {
        let environment = TestEnvironment::new(&rocm);
        let mut run = environment.start("exec $RUN --paused -p log:out=a -p log:out=b $PROGRAM");
        run.send_commands("init send");
        assert_eq!(run.run_ctl(&["enable", "2"]).unwrap(), "1  log  disabled\n2  log  enabled\n");
        run.send_commands("send");
        assert_ctl_error(&run, &["enable", "1", "3"], "no plugin \"3\"; the choices are: log (1)");
        run.send_commands("send");
        assert_ctl_error(&run, &["enable", ""], "no plugin \"\"");
        run.run_ctl(&["Enable", "LOG"]).unwrap();
        run.send_commands("send");
        run.run_ctl(&["disable"]).unwrap();
        run.send_commands("send");
        assert_ctl_error(&run, &["log", "x"], "may be plugin 1 or 2");
        // Kills the process, so that any leftover file stays in the directory.
        drop(run);
        assert_eq!(environment.count_logged_dispatches(), [("a".into(), 1), ("b".into(), 3)]);
    }
}

#[requires(rocm)]
#[test]
fn toggling_plugins_on_busy_queue_loses_no_packet() {
    for rocm in get_rocm_installations() {
        let environment = TestEnvironment::new(&rocm);
        let mut run = environment.start(
            "exec $RUN --virtual-gpu=unruly=3 -p log:out=/dev/null -p trace:out=/dev/null $PROGRAM",
        );
        run.send_commands("init start_submitting");
        for _ in 0..8 {
            for arguments in [["disable", "1,2"], ["enable", "trace"], ["enable", "log"]] {
                run.run_ctl(&arguments).unwrap();
            }
        }
        run.send_commands("stop_submitting");
        assert_eq!(run.finish(""), Some(0));
    }
}

#[requires(rocm)]
#[test]
fn plugin_handles_commands_and_its_failure_is_listed() {
    let rocm = get_rocm_installations().pop().unwrap();
    let environment = TestEnvironment::new(&rocm);
    let script = format!(
        "exec $RUN {} sh -c 'AQLHOOK_PLUGINS=\"lgo;$AQLHOOK_PLUGINS\" exec $PROGRAM'",
        get_command_plugin_option(&rocm)
    );
    let mut run = environment.start(&script);
    run.send_commands("init");
    assert_eq!(
        run.run_ctl(&["Command", "a b", "", "--c", "\x1b"]).unwrap(),
        "a b||--c|\u{FFFD}|\n"
    );
    assert_eq!(run.run_ctl(&["2"]).unwrap(), "find, fail, hang\n");
    assert_ctl_error(&run, &["command", "fail"], "requested failure");
    assert_ctl_error(&run, &["enable", "command"], "has failed: requested failure");
    let list = run.run_ctl(&["list"]).unwrap();
    assert!(list.starts_with("1  lgo      failed: there is no plugin"), "{list}");
    assert!(list.ends_with("2  command  failed: requested failure\n"), "{list}");
}

#[requires(rocm)]
#[test]
fn blocked_client_or_plugin_does_not_block_other_requests() {
    let rocm = get_rocm_installations().pop().unwrap();
    let environment = TestEnvironment::new(&rocm);
    let mut run =
        environment.start(&format!("exec $RUN {} $PROGRAM", get_command_plugin_option(&rocm)));
    run.send_commands("init");
    let _idle_client = UnixStream::connect(find_control_socket(&run).unwrap()).unwrap();
    let mut blocked_client = run.create_ctl_command(&["command", "hang"]).spawn().unwrap();
    assert_eq!(run.read_line(), "hanging");
    assert_eq!(run.run_ctl(&["disable"]).unwrap(), "1  command  disabled\n");
    drop(run);
    assert_eq!(blocked_client.wait().unwrap().code(), Some(1));
}

#[requires(rocm)]
#[test]
fn each_descendant_process_receives_request_once() {
    let rocm = get_rocm_installations().pop().unwrap();
    let environment = TestEnvironment::new(&rocm);
    let rank = "(echo init; echo fork; cat) | $PROGRAM";
    let mut run = environment
        .start(&format!("$RUN --error-exitcode 3 -p log bash -c '{rank} & {rank}; wait'; true"));
    for _ in 0..4 {
        assert_eq!(run.read_line(), "ok");
    }
    let response = run.run_ctl(&["disable"]).unwrap();
    assert_eq!(response.matches("):\n1  log  disabled\n").count(), 2, "{response}");
    assert_eq!(run.finish(""), Some(0));
}

#[requires(rocm)]
#[test]
fn ctl_reports_why_process_is_unreachable() {
    let rocm = get_rocm_installations().pop().unwrap();
    let environment = TestEnvironment::new(&rocm);
    let mut uninitialized = environment.start("exec $RUN -p log $PROGRAM");
    uninitialized.send_commands("wait");
    assert_ctl_error(&uninitialized, &["list"], "has not called hsa_init yet");
    uninitialized.finish("");
    assert_ctl_error(&uninitialized, &["list"], "there is no process");
    assert_ctl_error(&environment.start("exec cat"), &["list"], "does not run under aqlhook");

    let mut without_plugins = environment.start("exec $RUN $PROGRAM");
    without_plugins.send_commands("init send");
    assert_ctl_error(&without_plugins, &["list"], "has no plugins");
    let name = |thread: PathBuf| std::fs::read_to_string(thread.join("comm")).unwrap();
    assert!(
        find_control_socket(&without_plugins).is_none()
            && list_proc_entries(&without_plugins, "task")
                .map(name)
                .all(|name| name != "aqlhook-control\n")
    );
}

#[requires(rocm)]
#[test]
fn finding_or_failure_in_any_process_sets_exit_status() {
    for rocm in get_rocm_installations() {
        let environment = TestEnvironment::new(&rocm);
        for (option, command, last_command, status) in [
            ("--error-exitcode 9", "echo", "", 4),
            ("--error-exitcode 9", "find", "_exit", 9),
            ("--error-exitcode 9", "fail", "", 9),
            ("--error-exitcode 9 -- $RUN", "find", "", 9),
            ("", "find", "", 4),
        ] {
            let mut run = environment.start(&format!(
                "exec $RUN {option} {} sh -c '$PROGRAM; exit 4' 2>&1",
                get_command_plugin_option(&rocm)
            ));
            for _ in 0..=option.matches("$RUN").count() {
                assert!(run.read_line().contains("no GPU code"));
            }
            run.send_commands("init");
            assert_eq!(run.run_ctl(&["command", command]).is_ok(), command != "fail");
            assert_eq!(run.finish(last_command), Some(status), "{option} {command}");
            assert!(!run.read_to_end().contains("no plugin had started"));
        }
    }
}
