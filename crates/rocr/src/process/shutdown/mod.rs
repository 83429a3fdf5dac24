//! Runs the plugins' `finish` before the process ends.
//!
//! The thread that ends the process may be in a signal handler or a plugin, and may hold any lock.
//! So it only sets a [`ShutdownLatch`] and polls it with a timeout, and the monitor thread finishes
//! the plugins and logs. The public functions are async-signal-safe and use little stack.

mod monitor;

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use aqlhook::backend::Stopwatch;
use aqlhook::executor::spawn_thread;
use aqlhook::host::STALL_BUDGET;
use aqlhook::host::shutdown_latch::{ExitKind, MAX_EXITING_THREADS, ShutdownLatch};
use aqlhook::registry::PthreadId;

use crate::process::ProcessContext;
use monitor::ShutdownMonitor;

/// The limit from a fatal signal to termination. Container runtimes send SIGKILL after 10 seconds.
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(8);
/// The signal handler returns after this long without progress, to release its thread's locks.
const HANDLER_TIMEOUT: Duration = Duration::from_millis(250);
/// Allows for the monitor being descheduled when its budget is nearly spent.
const SCHEDULING_MARGIN: Duration = Duration::from_millis(150);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(crate) struct ShutdownCoordinator {
    latch: ShutdownLatch,
    monitor_thread: OnceLock<Thread>,
    monitor_id: OnceLock<PthreadId>,
    signal_thread: OnceLock<Thread>,
    /// Increases for as long as the monitor is not blocked.
    heartbeat: AtomicU64,
    /// Increases while the plugins make progress.
    progress_count: AtomicU64,
    /// How much of [`STALL_BUDGET`] the monitor had spent at its last heartbeat, in milliseconds.
    used_budget_millis: AtomicU64,
    handles_early_exits: AtomicBool,
}

impl ShutdownCoordinator {
    pub fn start_threads(&'static self, process: &'static ProcessContext) -> io::Result<()> {
        let monitor = ShutdownMonitor::new(process);
        let monitor = spawn_thread("aqlhook-monitor", move || monitor.run())?;
        self.monitor_thread.get_or_init(|| monitor.thread().clone());
        // The monitor allocates and locks, so it may block. This thread does neither.
        let signal_thread = spawn_thread("aqlhook-signal", || {
            while self.latch.get_signal().is_none() {
                thread::park();
            }
            self.wait_for_monitor();
            self.terminate_if_signalled();
        })?;
        self.signal_thread.get_or_init(|| signal_thread.thread().clone());
        Ok(())
    }

    /// Must be called after the plugins have started, so that `request_and_wait` runs before the
    /// destructors of their globals.
    pub fn register_exit_handlers(&self, handles_early_exits: bool) {
        unsafe extern "C" {
            fn at_quick_exit(handler: extern "C" fn()) -> libc::c_int;
        }
        extern "C" fn handle_quick_exit() {
            if let Some(process) = ProcessContext::get_for_current_process() {
                process.shutdown.request_and_wait(ExitKind::Immediate);
            }
        }
        self.handles_early_exits.store(handles_early_exits, Ordering::Release);
        // SAFETY: the tool library is linked with `-z nodelete`, so the handlers stay mapped.
        unsafe { (libc::atexit(handle_exit), at_quick_exit(handle_quick_exit)) };
    }

    /// Whether the calling thread is running exit handlers, from which no debug event is logged.
    pub fn is_current_thread_exiting(&self) -> bool {
        self.latch.is_exiting(PthreadId::current().0)
    }

    /// Returns once the plugins have finished, unless a fatal signal is pending.
    fn request_and_wait(&self, kind: ExitKind) {
        let caller = PthreadId::current();
        self.latch.request_exit(kind, caller.0);
        if let Some(monitor) = self.monitor_thread.get()
            && self.monitor_id.get() != Some(&caller)
        {
            monitor.unpark();
            self.wait_for_monitor();
        }
        self.terminate_if_signalled();
    }

    fn wait_for_monitor(&self) {
        let mut time_since_signal = Duration::ZERO;
        self.poll_until_done(&self.heartbeat, |elapsed, unchanged_time| {
            if self.latch.get_signal().is_some() {
                time_since_signal += elapsed;
            }
            let used_budget =
                Duration::from_millis(self.used_budget_millis.load(Ordering::Relaxed));
            used_budget + unchanged_time >= STALL_BUDGET + SCHEDULING_MARGIN
                || time_since_signal >= SIGNAL_TIMEOUT
        });
    }

    /// `has_timed_out` receives the time since its last call, and the time since `counter` changed.
    fn poll_until_done(
        &self,
        counter: &AtomicU64,
        mut has_timed_out: impl FnMut(Duration, Duration) -> bool,
    ) {
        let (start, mut stopwatch) = (Instant::now(), Stopwatch::start());
        let (mut last_value, mut unchanged_time) = (0, Duration::ZERO);
        while !self.latch.is_done() {
            // Short at first, because most shutdowns take less than `POLL_INTERVAL`.
            let interval = (start.elapsed() / 8).clamp(POLL_INTERVAL / 32, POLL_INTERVAL);
            thread::sleep(interval);
            let (elapsed, value) =
                (stopwatch.measure_interval(interval), counter.load(Ordering::Relaxed));
            unchanged_time =
                if value == last_value { unchanged_time + elapsed } else { Duration::ZERO };
            last_value = value;
            if has_timed_out(elapsed, unchanged_time) {
                return;
            }
        }
    }

    fn terminate_if_signalled(&self) {
        if let Some(signal) = self.latch.get_signal() {
            terminate_with_signal(signal);
        }
    }

    /// `None` without plugins, in a child process, and with `AQLHOOK_ONLY_AT_EXIT`.
    fn get_active() -> Option<&'static Self> {
        let shutdown = &ProcessContext::get_for_current_process()?.shutdown;
        shutdown.handles_early_exits.load(Ordering::Acquire).then_some(shutdown)
    }
}

extern "C" fn handle_exit() {
    // A forked child has copies of its parent's results, and must not write them again.
    let Some(ProcessContext { shutdown, .. }) = ProcessContext::get_for_current_process() else {
        return;
    };
    if !shutdown.latch.is_requested() {
        // A handler runs once, and a second thread in `exit` would end the process meanwhile.
        for _ in 0..MAX_EXITING_THREADS {
            // SAFETY: the tool library is linked with `-z nodelete`, so the handler stays mapped.
            unsafe { libc::atexit(handle_exit) };
        }
    }
    shutdown.request_and_wait(ExitKind::Normal);
}

/// Whether this process has plugins that should finish at `_exit`, `exec` and fatal signals.
pub fn is_active() -> bool {
    ShutdownCoordinator::get_active().is_some()
}

/// Finishes the plugins before `_exit` or `exec`, without waiting for running kernels.
pub fn finish_immediately() {
    if let Some(shutdown) = ShutdownCoordinator::get_active() {
        shutdown.request_and_wait(ExitKind::Immediate);
    }
}

/// Replaces the default action of `signal`: the plugins finish, and `signal` ends the process.
///
/// While the plugins make progress this function does not return, so the interrupted code sees no
/// `EINTR`. Otherwise that code may hold a lock that the plugins need, so this function returns and
/// the signal thread terminates the process.
pub fn handle_fatal_signal(signal: i32) {
    let shutdown =
        ShutdownCoordinator::get_active().filter(|shutdown| shutdown.signal_thread.get().is_some());
    let Some(shutdown) = shutdown else { terminate_with_signal(signal) };
    shutdown.latch.request_termination(signal);
    for thread in [&shutdown.monitor_thread, &shutdown.signal_thread] {
        if let Some(thread) = thread.get() {
            thread.unpark();
        }
    }
    shutdown
        .poll_until_done(&shutdown.progress_count, |_, stall_time| stall_time >= HANDLER_TIMEOUT);
    if shutdown.latch.is_done() {
        shutdown.terminate_if_signalled();
    }
}

/// Uses system calls directly, because the `sigaction` interposer would reinstall the handler.
fn terminate_with_signal(signal: i32) -> ! {
    let (default_action, mask, null) = ([0_u64; 4], 1_u64 << (signal - 1), 0_usize);
    let mask_size = size_of_val(&mask);
    // Retry if the program installs a handler between two of the calls.
    loop {
        // SAFETY: the kernel's `sigaction` is four words, all zero for `SIG_DFL`, and its signal set
        // is one word. The calls only read them.
        unsafe {
            libc::syscall(
                libc::SYS_rt_sigaction,
                signal,
                &raw const default_action,
                null,
                mask_size,
            );
            libc::syscall(
                libc::SYS_rt_sigprocmask,
                libc::SIG_UNBLOCK,
                &raw const mask,
                null,
                mask_size,
            );
            libc::syscall(libc::SYS_tgkill, libc::getpid(), libc::gettid(), signal);
        }
        // The first process of a PID namespace ignores the default action.
        if std::process::id() == 1 {
            // SAFETY: the call takes no pointer.
            unsafe { libc::syscall(libc::SYS_exit_group, 128 + signal) };
        }
    }
}
