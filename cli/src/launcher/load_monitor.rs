//! The load monitor: a process that outlives the launcher's `exec`, and warns if the program exits
//! without having loaded the tool library or started a plugin. It exits with the program, or as
//! soon as every plugin has started.

use std::io::{self, Write};
use std::os::fd::AsFd;

use aqlhook::host::launcher_status::StatusListener;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, WaitOptions, getpid, pidfd_open, setsid, waitpid};

use super::child_process::{close_descriptors_except, fork_child};
use super::signals::SignalSet;

const NEVER_LOADED_MESSAGE: &str = "\
aqlhook: no plugin had started when the program ended. Likely causes: it did not start HSA or HIP, or \
left that to a child in the background; or it changes its user, clears its environment or runs on another host. `aqlhook doctor` checks this machine.\n";

/// Spawns the monitor, and leaves every signal blocked in the calling process.
pub fn spawn_monitor(mut listener: StatusListener) -> io::Result<()> {
    let program_pidfd = pidfd_open(getpid(), PidfdFlags::empty())?;
    let mut monitor = move || {
        // SAFETY: the monitor uses only these descriptors, and `_exit` drops nothing.
        unsafe {
            close_descriptors_except(&[
                io::stderr().as_fd(),
                program_pidfd.as_fd(),
                listener.as_fd(),
            ])
        };
        let mut has_exited = false;
        while !(listener.receive_status().is_loaded
            && listener.failed_plugins().is_some_and(|names| names.is_empty()))
        {
            if has_exited {
                return report_load_failures(&mut listener);
            }
            let mut poll_descriptors = [program_pidfd.as_fd(), listener.as_fd()]
                .map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN));
            has_exited = poll(&mut poll_descriptors, None).is_ok()
                && !poll_descriptors[0].revents().is_empty();
        }
    };
    SignalSet::all().set_as_mask();
    // Fork twice, so that the monitor is neither the program's child nor in its process group.
    let intermediate_pid = fork_child(|| {
        let _ = setsid();
        fork_child(|| {
            monitor();
            0
        })
        .is_err()
        .into()
    })?;
    let _ = waitpid(Pid::from_raw(intermediate_pid.cast_signed()), WaitOptions::empty());
    SignalSet::from_signal(libc::SIGCHLD).take_pending();
    Ok(())
}

/// Repeats load failures at exit, because the program's stderr may be long or redirected.
pub fn report_load_failures(listener: &mut StatusListener) {
    if !listener.receive_status().is_loaded {
        let _ = io::stderr().write_all(NEVER_LOADED_MESSAGE.as_bytes());
    }
    for name in listener.failed_plugins().into_iter().flatten() {
        let line = format!(
            "aqlhook: the program ran without plugin {name:?}, which did not start; its stderr has \
             the cause\n"
        );
        let _ = io::stderr().write_all(line.as_bytes());
    }
}
