//! The thread that disables plugins whose callbacks time out, and finishes the others at shutdown.

use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{fs, thread};

use aqlhook::backend::Stopwatch;
use aqlhook::executor::TaskOrder;
use aqlhook::host::shutdown_latch::ExitKind;
use aqlhook::host::{CallbackTimeout, PluginSet, STALL_BUDGET};
use aqlhook::queue::disable_inline_drain;
use aqlhook::registry::PthreadId;

use super::{POLL_INTERVAL, SIGNAL_TIMEOUT, ShutdownCoordinator};
use crate::process::{ProcessContext, SessionQueries};

/// How long shutdown waits for rewriters to return and for the next running kernel to complete.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// The limit on all callbacks together after a fatal signal, so that every plugin can finish.
const CALLBACK_TIMEOUT_AFTER_SIGNAL: Duration = Duration::from_secs(3);
/// The signal thread cannot log, so the monitor reports its timeout shortly before.
const SIGNAL_WARNING_TIME: Duration = SIGNAL_TIMEOUT.saturating_sub(Duration::from_millis(500));
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct ShutdownMonitor {
    plugins: &'static PluginSet,
    shutdown: &'static ShutdownCoordinator,
    session: SessionQueries,
    timeout: CallbackTimeout,
    stopwatch: Stopwatch,
    time_since_signal: Option<Duration>,
    /// The part of [`STALL_BUDGET`] that expired timeouts have used.
    used_budget: Duration,
    /// How long [`Self::drain_queues`] has waited since the last completion.
    drain_time: Duration,
}

impl ShutdownMonitor {
    pub fn new(process: &'static ProcessContext) -> Self {
        Self {
            plugins: &process.plugins,
            shutdown: &process.shutdown,
            session: process.session,
            timeout: CallbackTimeout::from_environment(),
            stopwatch: Stopwatch::start(),
            time_since_signal: None,
            used_budget: Duration::ZERO,
            drain_time: Duration::ZERO,
        }
    }

    pub fn run(mut self) {
        self.shutdown.monitor_id.get_or_init(PthreadId::current);
        disable_inline_drain();
        let mut is_last_thread = false;
        while !self.shutdown.latch.is_requested() && !is_last_thread {
            let interval = (self.timeout.limit / 4).clamp(POLL_INTERVAL, MAX_CHECK_INTERVAL);
            thread::park_timeout(interval);
            self.check_timeouts(interval);
            is_last_thread = !(self.session.is_open)() && have_program_threads_exited();
        }
        if is_last_thread {
            self.shutdown.request_and_wait(ExitKind::Normal);
        }
        self.log_cause(is_last_thread);
        if self.drain_queues().and_then(|()| self.finish_plugins()).is_none() {
            tracing::error!(
                "the callback thread is blocked; the program ends before the plugins finish"
            );
        }
        self.shutdown.latch.set_done();
        if is_last_thread {
            // glibc calls `exit(0)` when the last thread exits, which aqlhook's threads prevented.
            std::process::exit(0);
        }
    }

    fn log_cause(&self, is_last_thread: bool) {
        let latch = &self.shutdown.latch;
        let cause = match latch.get_signal() {
            Some(_) => "signal",
            None if is_last_thread => "last_thread_exited",
            None if latch.is_immediate() => "immediate_exit",
            None => "exit",
        };
        tracing::debug!(cause, signal = latch.get_signal(), "shutdown started");
    }

    /// `interval` is the requested sleep time. Returns the time since the last call.
    fn check_timeouts(&mut self, interval: Duration) -> Duration {
        let (latch, elapsed) = (&self.shutdown.latch, self.stopwatch.measure_interval(interval));
        self.timeout.check_plugins(self.plugins, elapsed, |caller| latch.is_exiting(caller.0));
        if let Some(previous_time) = self.time_since_signal {
            self.time_since_signal = Some(previous_time + elapsed);
            if previous_time < SIGNAL_WARNING_TIME && previous_time + elapsed >= SIGNAL_WARNING_TIME
            {
                tracing::error!("the signal ends the program before every plugin has finished");
            }
        } else if latch.get_signal().is_some() {
            // After the check, because `elapsed` is from before the signal.
            self.timeout.set_total_limit(CALLBACK_TIMEOUT_AFTER_SIGNAL);
            self.time_since_signal = Some(Duration::ZERO);
        }
        elapsed
    }

    /// Publishes the used budget, which bounds the wait of exiting threads if this thread blocks.
    fn send_heartbeat(&self, stall_time: Duration) {
        let used_budget = (self.used_budget + self.drain_time + stall_time).min(STALL_BUDGET);
        self.shutdown.used_budget_millis.store(used_budget.as_millis() as u64, Ordering::Relaxed);
        self.shutdown.heartbeat.fetch_add(1, Ordering::Relaxed);
    }

    /// Removes the rewriters, and waits for running kernels. `None` if the callback thread is blocked.
    fn drain_queues(&mut self) -> Option<()> {
        let (plugins, shared_state) = (self.plugins.plugins(), &self.plugins.shared_state);
        for plugin in plugins.iter() {
            plugin.plugin_state.mark_removed();
        }
        let queues = (self.session.list_shadow_queues)();
        for queue in &queues {
            queue.prune_stages();
        }

        let mut delivered_count = shared_state.executor.delivered_count();
        while self.drain_time < DRAIN_TIMEOUT {
            let has_rewriters = plugins
                .iter()
                .any(|plugin| plugin.plugin_state.stage_count.load(Ordering::Acquire) > 0);
            if !has_rewriters
                && (self.shutdown.latch.is_immediate() || !self.has_running_kernels()?)
            {
                break;
            }
            thread::sleep(POLL_INTERVAL);
            let elapsed = self.check_timeouts(POLL_INTERVAL);
            self.drain_time += elapsed;
            let previous_count =
                std::mem::replace(&mut delivered_count, shared_state.executor.delivered_count());
            if delivered_count != previous_count && !has_rewriters {
                self.drain_time = Duration::ZERO;
            }
            self.send_heartbeat(Duration::ZERO);
        }
        tracing::debug!(
            queue_count = queues.len(),
            waited_for_kernels = !self.shutdown.latch.is_immediate(),
            timed_out = self.drain_time >= DRAIN_TIMEOUT,
            "shutdown drained the queues"
        );
        self.used_budget += std::mem::take(&mut self.drain_time);
        Some(())
    }

    fn has_running_kernels(&mut self) -> Option<bool> {
        let (sender, receiver) = mpsc::channel();
        let task = move |is_awaiting| _ = sender.send(is_awaiting);
        self.plugins.shared_state.post_task(TaskOrder::AfterCompletions, task);
        self.wait_for_task(receiver)
    }

    fn finish_plugins(&mut self) -> Option<()> {
        let (sender, receiver) = mpsc::channel();
        self.plugins.finish_plugins(move || _ = sender.send(()));
        self.wait_for_task(receiver)?;
        tracing::debug!(used_budget = ?self.used_budget, "shutdown finished the plugins");
        Some(())
    }

    /// Waits for a task on the callback thread, and disables each plugin that blocks that thread.
    /// `None` if the thread is blocked outside a plugin.
    fn wait_for_task<T>(&mut self, receiver: Receiver<T>) -> Option<T> {
        loop {
            match receiver.recv_timeout(POLL_INTERVAL) {
                Err(RecvTimeoutError::Timeout) => {}
                result => return result.ok(),
            }
            let elapsed = self.check_timeouts(POLL_INTERVAL);
            let stall_time = self.plugins.measure_stall(elapsed, self.time_since_signal.is_none());
            if stall_time.is_zero() {
                self.shutdown.progress_count.fetch_add(1, Ordering::Relaxed);
            }
            self.send_heartbeat(stall_time);
            if stall_time >= CallbackTimeout::get_stall_timeout(self.used_budget + self.drain_time)
            {
                tracing::debug!(?stall_time, "shutdown timed out waiting for a callback");
                self.used_budget += stall_time;
                self.plugins.disable_blocked_plugins().then_some(())?;
            }
        }
    }
}

/// Whether `status` has called `pthread_exit`, and the program's other threads have exited too.
fn have_program_threads_exited() -> bool {
    let is_running = |status: &str| !status.contains("\nState:\tZ");
    let is_program_thread = |thread: fs::DirEntry| {
        let status = fs::read_to_string(thread.path().join("status"));
        !status.is_ok_and(|status| status.starts_with("Name:\taqlhook-") || !is_running(&status))
    };
    fs::read_to_string("/proc/self/status").is_ok_and(|status| !is_running(&status))
        && fs::read_dir("/proc/self/task")
            .is_ok_and(|threads| !threads.flatten().any(is_program_thread))
}
