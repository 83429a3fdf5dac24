//! The serial executor that runs plugin callbacks.
//!
//! Pooled signals raise no interrupt, so completions are polled on a [`PollSchedule`]. While
//! polling is stopped or stalled, `is_polling` is false, and the next launch restarts it.
//!
//! The submitter sends a record and then reads `is_polling`; the executor clears `is_polling` and
//! then checks for records. Each has a fence between its two steps, so one side sees the other.
//!
//! A callback may never return. The executor thread therefore keeps all of its state, including its
//! [`DrainGuard`], in [`ExecutorState`], and unlocks that mutex around each callback. On a timeout,
//! another thread increments `generation` and continues from that state. If the timed-out callback
//! returns, its thread sees that `generation` has changed and exits.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};

use crossbeam_utils::CachePadded;

use super::poll_schedule::{MIN_POLL_INTERVAL, NextPoll, PollSchedule, STALLED_POLL_INTERVAL};
use crate::backend::{Backend, Job, JobTiming};
use crate::registry::{PluginCall, PluginState, PthreadId};
use crate::sync::atomic::{AtomicBool, Ordering};
use crate::sync::{DrainGuard, DrainLock, Mutex, MutexGuard, heavy_fence, light_fence};

/// One queue's source of completion callbacks. A delivery is the callbacks of one packet.
pub trait Poller: Sized + Send + 'static {
    /// One callback. It runs without access to the poller, because it may never return.
    type Callback;
    /// Keeps the memory that callbacks point to allocated, even if the poller is dropped.
    type KeepAlive;

    fn clone_keep_alive(&self) -> Self::KeepAlive;

    /// Whether no completion is awaited.
    fn is_idle(&self) -> bool;

    /// Whether a packet has been submitted since the last [`Self::collect_completed`].
    fn has_new_packets(&self) -> bool;

    /// Whether the queue has been destroyed.
    fn is_closed(&self) -> bool;

    /// Queues completed packets for delivery, in queue order. Returns true if any packet has been
    /// submitted or has completed since the last call.
    fn collect_completed(&mut self) -> bool;

    /// Starts the next delivery, unless one is in progress. Returns false if there is none.
    fn begin_delivery(&mut self) -> bool;

    /// Returns the next callback of the current delivery.
    fn take_next_callback(
        &mut self,
        executor: &Arc<CallbackExecutor<Self>>,
    ) -> Option<Self::Callback>;

    /// # Safety
    /// The caller has the poller's [`Self::KeepAlive`], and the delivery of `callback` does not end
    /// before this returns unless [`Self::mark_timed_out`] has been called.
    unsafe fn run_callback(callback: Self::Callback);

    fn end_delivery(&mut self);

    /// Records that the running callback, if it belongs to this poller, may never return.
    fn mark_timed_out(&mut self);

    /// Resumes the queue behind each blocking packet whose gates are open.
    fn unblock_queue(&mut self);

    /// Discards the callbacks of packets that never completed.
    fn discard_incomplete(&mut self);
}

pub struct CallbackExecutor<P> {
    backend: Arc<dyn Backend>,
    drain_lock: DrainLock,
    pending_work: Mutex<PendingWork<P>>,
    state: Mutex<ExecutorState<P>>,
    /// How often a timeout has replaced the executor thread. It changes with `state` locked.
    generation: AtomicU64,
    /// In its own cache line, because every tracked packet reads it.
    is_polling: CachePadded<AtomicBool>,
    /// Whether completions are awaited and polled at [`STALLED_POLL_INTERVAL`].
    is_stalled: std::sync::atomic::AtomicBool,
    wake_job: Arc<Job>,
    poll_job: Arc<Job>,
    stalled_poll_job: Arc<Job>,
    // Progress counters, for timeouts that restart whenever there is progress.
    delivered_count: AtomicU64,
    step_count: AtomicU64,
}

/// When a task runs, relative to the callbacks of packets that had completed when it was posted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TaskOrder {
    BeforeCompletions,
    AfterCompletions,
}

/// The argument is true if completions are still awaited.
type ExecutorTask = Box<dyn FnOnce(bool) + Send>;

/// Work that other threads have added since the executor's last iteration.
struct PendingWork<P> {
    pollers: Vec<P>,
    tasks: Vec<(TaskOrder, ExecutorTask)>,
}

struct ExecutorState<P> {
    pollers: Vec<P>,
    tasks: VecDeque<(TaskOrder, ExecutorTask)>,
    poll_schedule: PollSchedule,
    drain_guard: Option<DrainGuard>,
    /// The executor thread, while it is in a callback.
    callback_thread: Option<PthreadId>,
}

/// The state, locked by the executor thread.
type ExecutorGuard<'a, P> = MutexGuard<'a, ExecutorState<P>>;

impl<P: Poller> CallbackExecutor<P> {
    pub(crate) fn new(backend: Arc<dyn Backend>) -> Arc<Self> {
        Arc::new_cyclic(|executor: &Weak<Self>| {
            let create_job = || Job::from_weak(executor.clone(), Self::try_run);
            Self {
                backend,
                drain_lock: DrainLock::default(),
                pending_work: Mutex::new(PendingWork { pollers: Vec::new(), tasks: Vec::new() }),
                state: Mutex::new(ExecutorState {
                    pollers: Vec::new(),
                    tasks: VecDeque::new(),
                    poll_schedule: PollSchedule::default(),
                    drain_guard: None,
                    callback_thread: None,
                }),
                generation: AtomicU64::new(0),
                is_polling: AtomicBool::new(false).into(),
                is_stalled: false.into(),
                wake_job: create_job(),
                poll_job: create_job(),
                stalled_poll_job: create_job(),
                delivered_count: AtomicU64::new(0),
                step_count: AtomicU64::new(0),
            }
        })
    }

    pub(crate) fn backend(&self) -> &Arc<dyn Backend> {
        &self.backend
    }

    /// Runs `tasks` on the executor after all earlier tasks, with no other task between them.
    pub(crate) fn enqueue_tasks<T: FnOnce(bool) + Send + 'static>(
        &self,
        order: TaskOrder,
        tasks: impl IntoIterator<Item = T>,
    ) {
        let tasks = tasks.into_iter().map(|task| (order, Box::new(task) as ExecutorTask));
        self.pending_work.lock().tasks.extend(tasks);
        self.wake();
    }

    /// From a callback on the executor thread, adds `task` to the end of the current iteration,
    /// which wakes no other thread. Returns false, and drops `task`, on any other thread.
    pub(crate) fn try_append_task(&self, task: impl FnOnce() + Send + 'static) -> bool {
        let mut state = self.state.lock();
        let is_executor_thread = state.callback_thread == Some(PthreadId::current());
        if is_executor_thread {
            state.tasks.push_back((TaskOrder::BeforeCompletions, Box::new(|_| task())));
        }
        is_executor_thread
    }

    pub(crate) fn register_poller(&self, poller: P) {
        self.pending_work.lock().pollers.push(poller);
        self.wake();
    }

    /// Schedules an immediate poll for completions.
    pub fn wake(&self) {
        self.wake_job.schedule(&*self.backend, JobTiming::Immediate);
    }

    #[inline]
    pub(crate) fn ensure_polling(&self) {
        light_fence();
        if !self.is_polling.load(Ordering::Relaxed) && !self.is_polling.swap(true, Ordering::SeqCst)
        {
            self.poll_job.schedule(&*self.backend, JobTiming::Poll(MIN_POLL_INTERVAL));
        }
    }

    /// Call it when the application has waited for a signal. A long kernel may have completed.
    #[inline]
    pub fn resume_stalled_polling(&self) {
        if self.is_stalled.load(Ordering::Relaxed) {
            self.ensure_polling();
        }
    }

    /// The number of packets whose callbacks have run.
    pub fn delivered_count(&self) -> u64 {
        self.delivered_count.load(Ordering::Relaxed)
    }

    /// Increases with each delivery, each task and each [`Self::record_progress`].
    pub fn get_progress_count(&self) -> u64 {
        self.delivered_count() + self.step_count.load(Ordering::Relaxed)
    }

    /// Restarts the stall timeout during a task that runs many callbacks.
    pub fn record_progress(&self) {
        self.step_count.fetch_add(1, Ordering::Relaxed);
    }

    /// Disables `plugin` if it is still in `call`. If `call` blocks the executor thread, another
    /// thread replaces that thread.
    pub fn abandon_timed_out_call(
        self: &Arc<Self>,
        plugin: &PluginState,
        call: PluginCall,
        cause: &str,
    ) {
        let mut state = self.state.lock();
        if plugin.get_active_call() != Some(call) {
            return;
        }
        let blocks_executor =
            state.callback_thread.take_if(|thread| *thread == call.thread).is_some();
        if blocks_executor {
            self.generation.fetch_add(1, Ordering::Relaxed);
            state.pollers.iter_mut().for_each(P::mark_timed_out);
        }
        plugin.mark_ended();
        drop(state);
        if blocks_executor {
            let resume = |executor: &Arc<Self>| _ = executor.run_loop(executor.state.lock());
            Job::from_weak(Arc::downgrade(self), resume)
                .schedule(&*self.backend, JobTiming::Immediate);
        }
        plugin.disable_with_error(cause);
    }

    /// Drops no poller and runs none again. Call it if the backend is about to free their signals
    /// while the executor thread is still in a callback.
    pub fn leak_pollers(&self) {
        let mut state = self.state.lock();
        state.pollers.append(&mut self.pending_work.lock().pollers);
        std::mem::forget(std::mem::take(&mut state.pollers));
    }

    fn try_run(self: &Arc<Self>) {
        if let Some(guard) = self.drain_lock.try_lock() {
            let mut state = self.state.lock();
            state.drain_guard = Some(guard);
            self.run_loop(state);
        }
    }

    /// Iterates until `drain_lock` has no pending request. This function and the following ones
    /// return `None` if `generation` has changed.
    fn run_loop<'a>(self: &'a Arc<Self>, mut state: ExecutorGuard<'a, P>) -> Option<()> {
        while state.drain_guard.is_some() {
            state = self.run_iteration(state)?;
            state.drain_guard =
                state.drain_guard.take().and_then(|guard| self.drain_lock.try_unlock(guard));
        }
        Some(())
    }

    #[inline]
    fn run_callback_unlocked<'a>(
        &'a self,
        mut state: ExecutorGuard<'a, P>,
        callback: impl FnOnce(),
    ) -> Option<ExecutorGuard<'a, P>> {
        let generation = self.generation.load(Ordering::Relaxed);
        state.callback_thread = Some(PthreadId::current());
        drop(state);
        callback();
        // Lock first: `generation` changes only under the lock.
        let mut state = self.state.lock();
        if self.generation.load(Ordering::Relaxed) != generation {
            return None;
        }
        state.callback_thread = None;
        Some(state)
    }

    fn run_iteration<'a>(
        self: &'a Arc<Self>,
        mut state: ExecutorGuard<'a, P>,
    ) -> Option<ExecutorGuard<'a, P>> {
        let mut pending_work = self.pending_work.lock();
        state.pollers.append(&mut pending_work.pollers);
        state.tasks.extend(std::mem::take(&mut pending_work.tasks));
        drop(pending_work);

        let mut has_polled = false;
        loop {
            let next_order = state.tasks.front().map(|(order, _)| *order);
            if !has_polled && next_order != Some(TaskOrder::BeforeCompletions) {
                state = self.deliver_completions(state)?;
                has_polled = true;
            }
            let Some((_, task)) = state.tasks.pop_front() else { break };
            let is_awaiting = !state.is_idle();
            state = self.run_callback_unlocked(state, || task(is_awaiting))?;
            self.record_progress();
        }

        self.schedule_next_poll(&mut state);
        Some(state)
    }

    fn schedule_next_poll(&self, state: &mut ExecutorState<P>) {
        let (is_awaiting, is_polling) = (!state.is_idle(), self.is_polling.load(Ordering::Relaxed));
        if is_polling && self.is_stalled.load(Ordering::Relaxed) {
            state.poll_schedule.reset();
        }
        let next_poll = match is_awaiting || is_polling {
            true => state.poll_schedule.schedule_completion_poll(is_awaiting),
            false => NextPoll::Stopped,
        };
        self.is_stalled.store(next_poll == NextPoll::Stalled, Ordering::Relaxed);
        match next_poll {
            NextPoll::After(interval) => {
                return self.poll_job.schedule(&*self.backend, JobTiming::Poll(interval));
            }
            NextPoll::Stalled => {
                self.stalled_poll_job
                    .schedule(&*self.backend, JobTiming::Poll(STALLED_POLL_INTERVAL));
            }
            NextPoll::Stopped => {}
        }
        if self.is_polling.swap(false, Ordering::SeqCst) {
            heavy_fence();
        }
        if state.pollers.iter().any(P::has_new_packets)
            || !self.pending_work.lock().pollers.is_empty()
        {
            self.ensure_polling();
        }
    }

    /// Runs the callbacks of completed packets.
    fn deliver_completions<'a>(
        self: &'a Arc<Self>,
        mut state: ExecutorGuard<'a, P>,
    ) -> Option<ExecutorGuard<'a, P>> {
        let mut index = 0;
        while let Some(poller) = state.pollers.get_mut(index) {
            let (was_closed, _keep_alive) = (poller.is_closed(), poller.clone_keep_alive());
            if poller.collect_completed() {
                state.poll_schedule.reset();
            }
            while state.pollers[index].begin_delivery() {
                while let Some(callback) = state.pollers[index].take_next_callback(self) {
                    // SAFETY: `_keep_alive` is in scope, and another thread ends the delivery only
                    // after `abandon_timed_out_call` has marked it as timed out.
                    let run_callback = || unsafe { P::run_callback(callback) };
                    state = self.run_callback_unlocked(state, run_callback)?;
                    if state.pollers.is_empty() {
                        // `leak_pollers` ran during the callback.
                        return Some(state);
                    }
                }
                state.pollers[index].end_delivery();
                self.delivered_count.store(self.delivered_count() + 1, Ordering::Relaxed);
            }
            state.pollers[index].unblock_queue();
            match was_closed {
                true => state.pollers.remove(index).discard_incomplete(),
                false => index += 1,
            }
        }
        Some(state)
    }
}

impl<P: Poller> ExecutorState<P> {
    fn is_idle(&self) -> bool {
        self.pollers.iter().all(P::is_idle)
    }
}
