//! Process state that `aqlhook run` preserves, with and without a supervisor.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdout, Command, Stdio};

use rustix::process::{Pid, WaitOptions, waitpid};

use crate::support::{AQLHOOK, Run, get_system_toolchain};

const MODES: [&str; 2] = ["--paused", "--error-exitcode=9"];

fn run_shell(script: &str) -> std::process::Output {
    Command::new("timeout").args(["60", "bash", "-c", script, AQLHOOK]).output().unwrap()
}

/// A launcher that leads a process group, as under a shell.
struct Job {
    launcher: Child,
    program: i32,
    lines: std::io::Lines<BufReader<ChildStdout>>,
}

impl Job {
    fn start(mode: &str) -> Self {
        let program = get_system_toolchain().build_host_program("signals.c");
        let mut launcher = Command::new(AQLHOOK);
        launcher.args(["run", mode]).arg(program).process_group(0);
        let mut launcher = launcher.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let lines = BufReader::new(launcher.stdout.take().unwrap()).lines();
        let mut job = Self { launcher, program: 0, lines };
        job.program = job.read_number();
        job
    }

    fn id(&self) -> i32 {
        self.launcher.id().cast_signed()
    }

    fn read_number(&mut self) -> i32 {
        self.lines.next().unwrap().unwrap().parse().unwrap()
    }

    /// Sends a sentinel signal, and returns the signals that the program received before the
    /// sentinel.
    fn drain_received_signals(&mut self) -> Vec<i32> {
        let sentinel = libc::SIGRTMIN() + 1;
        send_signal(self.id(), sentinel);
        std::iter::repeat_with(|| self.read_number())
            .take_while(|&signal| signal != sentinel)
            .collect()
    }

    fn wait_for_stop_signal(&self) -> Option<i32> {
        let change = waitpid(Pid::from_raw(self.id()), WaitOptions::UNTRACED).unwrap();
        change?.1.stopping_signal()
    }

    fn wait_until_program_is_stopped(&self) {
        let status = || std::fs::read_to_string(format!("/proc/{}/stat", self.program)).unwrap();
        while !status().contains(") T ") {
            std::thread::yield_now();
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.launcher.kill();
        let _ = self.launcher.wait();
    }
}

fn send_signal(target: i32, signal: i32) {
    // SAFETY: `kill` takes no pointers.
    assert_eq!(unsafe { libc::kill(target, signal) }, 0);
}

#[test]
fn signal_arrives_once_whether_sent_to_launcher_or_its_group() {
    for mode in MODES {
        let mut job = Job::start(mode);
        for signal in [libc::SIGINT, libc::SIGRTMIN()] {
            for target in [job.id(), -job.id(), -job.id(), job.id()] {
                send_signal(target, signal);
                assert_eq!(
                    (job.read_number(), job.drain_received_signals()),
                    (signal, vec![]),
                    "{mode}"
                );
            }
        }
        send_signal(job.id(), libc::SIGTERM);
        assert_eq!(job.launcher.wait().unwrap().signal(), Some(libc::SIGTERM));
    }
}

#[test]
fn launcher_and_program_stop_and_continue_together() {
    for mode in MODES {
        let mut job = Job::start(mode);
        let (launcher, group, program) = (job.id(), -job.id(), job.program);
        for (signal, stopped, continued) in [
            (libc::SIGTSTP, group, group),
            (libc::SIGTSTP, launcher, launcher),
            (libc::SIGSTOP, group, group),
            (libc::SIGSTOP, group, launcher),
            (libc::SIGSTOP, program, program),
        ] {
            send_signal(stopped, signal);
            assert_eq!(job.wait_for_stop_signal(), Some(signal), "{mode}");
            job.wait_until_program_is_stopped();
            send_signal(continued, libc::SIGCONT);
            assert_eq!(job.drain_received_signals(), [0; 0], "{mode}");
        }
    }
}

#[test]
fn launcher_adds_at_most_one_process() {
    let job = Job::start("--error-exitcode=9");
    let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", job.id()));
    assert_eq!(children.unwrap().trim(), job.program.to_string());
}

#[test]
fn killing_stopped_program_terminates_launcher() {
    for mode in MODES {
        let mut job = Job::start(mode);
        send_signal(job.program, libc::SIGSTOP);
        assert_eq!(job.wait_for_stop_signal(), Some(libc::SIGSTOP), "{mode}");
        send_signal(job.program, libc::SIGKILL);
        assert_eq!(job.launcher.wait().unwrap().signal(), Some(libc::SIGKILL), "{mode}");
    }
}

#[test]
fn killing_launcher_leaves_no_orphan() {
    for mode in MODES {
        let mut job = Job::start(mode);
        job.launcher.kill().unwrap();
        assert!(job.lines.next().is_none(), "{mode}");
    }
}

#[test]
fn signal_state_descriptors_and_children_are_preserved() {
    let probes = [
        "grep -E '^(Sig[BIP]|Shd)' /proc/self/status",
        "ls /proc/self/fd",
        "cat /proc/thread-self/children",
    ];
    for setting in [
        "",
        "env --ignore-signal=PIPE,CHLD,HUP --block-signal=USR1",
        "env --block-signal=CHLD <&- 2>&- 7</dev/null",
    ] {
        for probe in probes {
            let expected = run_shell(&format!("{setting} {probe}"));
            for mode in MODES {
                let actual = run_shell(&format!("{setting} \"$0\" run {mode} -- {probe}"));
                assert_eq!(
                    (actual.status, actual.stdout),
                    (expected.status, expected.stdout.clone()),
                    "{setting} {mode} {probe}"
                );
            }
        }
    }
}

#[test]
fn stdout_reaches_eof_when_program_closes_it() {
    for mode in MODES {
        let mut launcher = Command::new(AQLHOOK);
        launcher.args(["run", mode, "sh", "-c", "exec >&-; read -r _; exit 3"]);
        launcher.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut launcher = launcher.spawn().unwrap();
        assert_eq!(launcher.stdout.take().unwrap().read(&mut [0]).unwrap(), 0);
        assert_eq!(launcher.wait().unwrap().code(), Some(3));
    }
}

#[test]
fn program_that_never_loads_aqlhook_is_reported_unless_exec_failed() {
    for mode in MODES {
        for (program, status, expected) in
            [("false", 1, "no plugin had started"), ("/no/such", 127, "cannot run")]
        {
            let outcome = run_shell(&format!("\"$0\" run {mode} {program}"));
            let stderr = String::from_utf8(outcome.stderr).unwrap();
            assert_eq!(
                (outcome.status.code(), stderr.lines().count()),
                (Some(status), 1),
                "{stderr}"
            );
            assert!(stderr.contains(expected), "{stderr}");
        }
    }
}

#[test]
fn membarrier_is_registered_before_program_has_threads() {
    let program = get_system_toolchain().build_host_program("membarrier.c");
    let is_supported = Command::new(&program).output().unwrap().stdout == b"01";
    assert_eq!(
        Run::new(AQLHOOK, program).assert_success().stdout,
        if is_supported { "11" } else { "00" }
    );
}

#[test]
fn thread_can_be_cancelled_in_interposed_function() {
    Run::new(AQLHOOK, get_system_toolchain().build_host_program("cancellation.c")).assert_success();
}

#[aqlhook_test_support::requires(namespaces)]
#[test]
fn launcher_as_pid_1_reports_fatal_signal() {
    let output = run_shell("unshare -Urpf \"$0\" run -- sh -c 'kill -TERM $$'");
    assert_eq!(output.status.code(), Some(128 + libc::SIGTERM), "{output:?}");
}
