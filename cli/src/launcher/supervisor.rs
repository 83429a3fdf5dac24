//! The supervisor: stays as the program's parent, forwards signals to the program, and mirrors its
//! stops and its exit status.
//!
//! A signal does not say whether it was sent to a process or to its group. So the program keeps the
//! launcher's process group, and with it the terminal, and the supervisor moves to a new one. Every
//! signal that the supervisor then receives was sent to it alone. A session leader and a
//! container's first process cannot move, and skip the signals that the program also received,
//! where that can be detected.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::time::Duration;

use aqlhook::host::launcher_status::StatusListener;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{self, DumpableBehavior, Pid, Signal, WaitOptions, WaitStatus};

use super::child_process::{close_descriptors_except, fork_child};
use super::load_monitor;
use super::signals::{self, SignalReceiver, SignalSet, SignalTimer};
use crate::processes;

/// How often a supervisor that mirrors a SIGSTOP checks whether the program has been continued.
const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// The signals that a terminal sends to its whole foreground process group.
const TERMINAL_SIGNALS: [i32; 6] =
    [libc::SIGINT, libc::SIGQUIT, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU, libc::SIGWINCH];

struct Supervisor {
    program_pid: u32,
    /// The process group that the launcher started in; `None` if that is outside its PID namespace.
    job_group: Option<Pid>,
    signal_receiver: SignalReceiver,
}

/// Calls `exec_program` in a child process. That closure returns an exit status only if `exec` fails.
pub fn supervise_program(
    exec_program: impl FnOnce() -> u8,
    mut listener: StatusListener,
    error_exit_code: Option<u8>,
) -> io::Result<ExitCode> {
    SignalSet::all().set_as_mask();
    signals::set_ignored(libc::SIGCHLD, false);
    let (signal_receiver, launcher_pid) = (SignalReceiver::new()?, process::getpid());
    let (mut start_reader, start_writer) = io::pipe()?;
    let mut start_writer = Some(start_writer);
    let program_pid = fork_child(|| {
        start_writer = None;
        let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
        // Block until the supervisor has left the process group.
        let _ = start_reader.read(&mut [0]);
        if process::getppid() == Some(launcher_pid) { exec_program() } else { 1 }
    })?;
    let supervisor = Supervisor { program_pid, job_group: get_process_group(0), signal_receiver };
    supervisor.leave_job_group();
    // The child still blocks signals, so one sent to the whole group merges with its own copy.
    supervisor.forward_signals();
    drop((start_reader, start_writer));
    // SAFETY: the launcher uses and drops no other descriptor from here on.
    unsafe {
        close_descriptors_except(&[
            io::stderr().as_fd(),
            supervisor.signal_receiver.as_fd(),
            listener.as_fd(),
        ])
    };

    let status = loop {
        listener.receive_status();
        supervisor.forward_signals();
        let Some(status) = supervisor.take_status_change() else {
            let inputs = [supervisor.signal_receiver.as_fd(), listener.as_fd()];
            let _ = poll(
                &mut inputs.map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN)),
                None,
            );
            continue;
        };
        match status.stopping_signal() {
            Some(signal) => supervisor.mirror_stop(signal),
            None => break status,
        }
    };

    load_monitor::report_load_failures(&mut listener);
    if let Some(signal) = status.terminating_signal() {
        // A core file of the launcher would replace the program's.
        let _ = process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
        signals::raise_with_default_action(signal);
        // A container's first process cannot kill itself.
        return Ok(ExitCode::from(128 + signal as u8));
    }
    let program_status = status.exit_status().unwrap_or_default() as u8;
    Ok(error_exit_code
        .filter(|_| listener.receive_status().has_finding)
        .unwrap_or(program_status)
        .into())
}

/// Unlike rustix's function, it accepts a group outside this PID namespace, whose id reads as 0.
fn get_process_group(pid: u32) -> Option<Pid> {
    // SAFETY: the call takes no pointer.
    Pid::from_raw(unsafe { libc::getpgid(pid.cast_signed()) }.max(0))
}

impl Supervisor {
    /// A group's leader cannot create another group, so a child that exits at once creates it.
    fn leave_job_group(&self) {
        // A PID namespace's first process could never exit: the kernel waits until the namespace's
        // other ids are free, and the new group would still use one.
        if std::process::id() == 1 {
            return;
        }
        let Ok(child) = fork_child(|| 0) else { return };
        let child = Pid::from_raw(child.cast_signed());
        let _ = process::setpgid(child, child).and_then(|()| process::setpgid(None, child));
        let _ = process::waitpid(child, WaitOptions::empty());
    }

    fn forward_signals(&self) {
        while let Some(signal) = self.signal_receiver.try_receive() {
            let number = signal.ssi_signo.cast_signed();
            let is_for_supervisor = match number {
                libc::SIGCHLD => signal.ssi_code > 0,
                libc::SIGCONT => signal.ssi_code == libc::SI_TIMER,
                _ => false,
            };
            let is_from_job = signal.ssi_pid == self.program_pid
                || signal.ssi_code == libc::SI_KERNEL && TERMINAL_SIGNALS.contains(&number);
            let has_program_copy =
                is_from_job && get_process_group(self.program_pid) == get_process_group(0);
            if !(is_for_supervisor || has_program_copy) {
                signals::forward_signal(self.program_pid, &signal);
            }
        }
    }

    /// Stops for as long as the program is stopped, so that a shell sees the job stop.
    fn mirror_stop(&self, signal: i32) {
        // A shell continues the job's group.
        if self.job_group.is_some() {
            let _ = process::setpgid(None, self.job_group);
        }
        // Poll, because a debugger or a throttler continues only the program, not the supervisor.
        let timer = (signal == libc::SIGSTOP)
            .then(|| SignalTimer::start(libc::SIGCONT, STOP_CHECK_INTERVAL));
        let is_stopped =
            || processes::read_status(self.program_pid).is_some_and(|status| status.is_stopped);
        while is_stopped() {
            // Stopping would discard a pending SIGCONT.
            if SignalSet::from_signal(libc::SIGCONT)
                .take_pending()
                .is_some_and(|code| code != libc::SI_TIMER)
            {
                signals::send_signal(self.program_pid, libc::SIGCONT);
                break;
            }
            signals::raise_with_default_action(signal);
            // Nothing stops a container's first process, and only SIGSTOP stops an orphaned group.
            if !signals::is_pending(libc::SIGCONT) {
                break;
            }
        }
        drop(timer);
        if !is_stopped() {
            SignalSet::from_signal(libc::SIGCONT).take_pending();
        }
        self.leave_job_group();
    }

    /// Also reaps other children, as a container's first process must.
    fn take_status_change(&self) -> Option<WaitStatus> {
        let wait = || process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED).ok().flatten();
        let is_program = |child: &Pid| child.as_raw_pid().cast_unsigned() == self.program_pid;
        std::iter::from_fn(wait).find(|(child, _)| is_program(child)).map(|(_, status)| status)
    }
}
