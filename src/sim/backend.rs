//! The simulator's [`Backend`]: the signals, memory, clock and worker jobs that its queues share.
//!
//! The mutex is std's, so under loom it adds no ordering and hides no race. Loom may switch threads
//! at any loom operation, so none runs while the mutex is locked.

use std::collections::VecDeque;
use std::ffi::CString;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use aqlhook_code_object::{LoadInfo, SharedBytes};
use rustc_hash::{FxHashMap, FxHashSet};

use super::allocations::AllocationTable;
use super::hardware_queue::SimulatedHardwareQueue;
use super::kernel::SimulatorLoader;
use crate::abi::RawAgent;
use crate::aql::Signal;
use crate::backend::{Backend, GpuAllocation, Job, JobTiming, SignalCell};
use crate::queue::ShadowQueue;
use crate::sync::atomic::Ordering;
use crate::sync::ignore_poison;

#[derive(Default)]
pub(super) struct SimulatorBackend {
    state: Mutex<SimulatorState>,
    /// The timestamp clock. Kernels and `advance_clock` advance it; timers use `timer_clock`.
    pub gpu_nanos: AtomicU64,
    /// Set while the clock moves over a simulated stop of the process.
    pub is_process_stopped: AtomicBool,
    pub loader: SimulatorLoader,
    /// Replaces the two default agents.
    pub custom_agents: Option<&'static [RawAgent]>,
}

#[derive(Default)]
struct SimulatorState {
    signals: FxHashMap<Signal, Arc<SignalCell>>,
    signal_watchers: FxHashMap<Signal, Arc<Job>>,
    destroyed_signals: FxHashSet<Signal>,
    queues: Vec<(Weak<SimulatedHardwareQueue>, Weak<ShadowQueue>)>,
    created_queue_count: u64,
    allocations: AllocationTable,
    timer_clock: Duration,
    ready_jobs: VecDeque<Arc<Job>>,
    poll_jobs: Vec<Arc<Job>>,
    timers: Vec<(Duration, Arc<Job>)>,
}

impl Backend for SimulatorBackend {
    fn enqueue_job(&self, job: Arc<Job>, timing: JobTiming) {
        let state = &mut *self.lock_state();
        match timing {
            JobTiming::Immediate => state.ready_jobs.push_back(job),
            JobTiming::Poll(_) => state.poll_jobs.push(job),
            JobTiming::Delayed(delay) => state.timers.push((state.timer_clock + delay, job)),
        }
    }

    fn now(&self) -> u64 {
        self.gpu_nanos.load(Ordering::Relaxed)
    }

    fn may_have_been_stopped(&self) -> bool {
        self.is_process_stopped.load(Ordering::Relaxed)
    }

    fn agents(&self) -> &'static [RawAgent] {
        self.custom_agents.unwrap_or_else(|| &super::agents::DEFAULT_AGENTS)
    }

    fn load_code_object(
        &self,
        agent: &RawAgent,
        bytes: &SharedBytes,
        _: &[(CString, u64)],
    ) -> Result<LoadInfo, String> {
        Ok(self.loader.load_plugin_code_object(agent.handle, bytes))
    }

    fn unload_code_object(&self, executable: u64) {
        self.loader.unload_executable(executable);
    }

    fn convert_ticks(&self, _: &RawAgent, _: &mut [u64]) {}

    fn allocate(&self, _: &RawAgent, size: usize) -> Option<GpuAllocation> {
        Some(GpuAllocation { start: self.lock_state().allocations.allocate(size)?, generation: 0 })
    }

    unsafe fn free(&self, allocation: GpuAllocation) {
        self.lock_state().allocations.free(allocation.start);
    }

    fn create_signal(&self) -> Option<GpuAllocation> {
        let start = self.lock_state().allocations.allocate(size_of::<SignalCell>())?;
        // SAFETY: the allocation is new, and has the size and the alignment of a signal.
        unsafe { start.cast().write(SignalCell::new(0)) };
        Some(GpuAllocation { start, generation: 0 })
    }

    unsafe fn destroy_signal(&self, signal: GpuAllocation) {
        self.lock_state().allocations.free(signal.start);
    }

    fn is_user_signal(&self, signal: Signal) -> bool {
        self.find_signal(signal).is_some_and(SignalCell::is_user_signal)
    }

    unsafe fn decrement_signal(&self, signal: Signal) {
        self.expect_signal(signal).value.fetch_sub(1, Ordering::Release);
    }

    fn are_kernargs_readable(&self, address: u64, size: usize) -> bool {
        self.lock_state().allocations.contains_range(address, size)
    }

    fn read_memory(&self, address: u64, bytes: &mut [u8]) -> bool {
        self.lock_state().allocations.read(address, bytes)
    }

    fn read_signal_value(&self, signal: Signal) -> Option<i64> {
        let is_live = !self.lock_state().destroyed_signals.contains(&signal);
        let cell = self.find_signal(signal).filter(|cell| is_live && cell.is_user_signal())?;
        Some(cell.value.load(Ordering::Acquire))
    }
}

impl SimulatorBackend {
    fn lock_state(&self) -> MutexGuard<'_, SimulatorState> {
        ignore_poison(self.state.lock())
    }

    pub fn create_signal(&self, value: i64) -> Signal {
        let cell = Arc::new(SignalCell::new(value));
        let signal = cell.handle();
        self.lock_state().signals.insert(signal, cell);
        signal
    }

    pub fn mark_signal_destroyed(&self, signal: Signal) {
        self.lock_state().destroyed_signals.insert(signal);
    }

    pub fn find_signal(&self, signal: Signal) -> Option<&SignalCell> {
        let state = self.lock_state();
        let is_pooled = || {
            signal.0.is_multiple_of(64)
                && state.allocations.contains_range(signal.0, size_of::<SignalCell>())
        };
        // SAFETY: `signals` keeps each cell until the backend is dropped, and a pooled signal stays
        // allocated until its queue is destroyed.
        (state.signals.contains_key(&signal) || is_pooled())
            .then(|| unsafe { SignalCell::from_handle(signal) })
    }

    pub fn read<T: bytemuck::Pod>(&self, address: u64, count: usize) -> Vec<T> {
        let mut values = vec![T::zeroed(); count];
        let is_read = self.read_memory(address, bytemuck::cast_slice_mut(&mut values));
        assert!(is_read, "no GPU memory at {address:#x}");
        values
    }

    pub fn write<T: bytemuck::Pod>(&self, address: u64, values: &[T]) {
        let is_written = self.lock_state().allocations.write(address, bytemuck::cast_slice(values));
        assert!(is_written, "no GPU memory at {address:#x}");
    }

    pub fn expect_signal(&self, signal: Signal) -> &SignalCell {
        self.find_signal(signal).unwrap_or_else(|| panic!("{signal} is not a signal of this GPU"))
    }

    pub fn watch_signal(&self, signal: Signal, job: Arc<Job>) {
        self.lock_state().signal_watchers.insert(signal, job);
    }

    pub fn unwatch_signal(&self, signal: Signal) {
        self.lock_state().signal_watchers.remove(&signal);
    }

    pub fn raise_interrupt(&self, signal: Signal) {
        let job = self.lock_state().signal_watchers.get(&signal).cloned();
        if let Some(job) = job {
            self.expect_signal(signal).reset_to_idle();
            job.schedule(self, JobTiming::Immediate);
        }
    }

    pub fn allocate_queue_id(&self) -> u64 {
        let mut state = self.lock_state();
        state.created_queue_count += 1;
        state.created_queue_count
    }

    pub fn add_queue(&self, hardware: &Arc<SimulatedHardwareQueue>, shadow: &Arc<ShadowQueue>) {
        let queues = &mut self.lock_state().queues;
        queues.retain(|(hardware, _)| hardware.strong_count() > 0);
        queues.push((Arc::downgrade(hardware), Arc::downgrade(shadow)));
    }

    pub fn prune_stages(&self) {
        let shadows: Vec<_> =
            self.lock_state().queues.iter().filter_map(|(_, shadow)| shadow.upgrade()).collect();
        for shadow in &shadows {
            shadow.prune_stages();
        }
    }

    pub fn run_until_idle(&self) {
        // One poll job may unblock another, so only two idle rounds show that no progress is
        // possible.
        let mut idle_rounds = 0;
        self.run_packets_and_ready_jobs();
        while idle_rounds < 2 {
            let poll_jobs = std::mem::take(&mut self.lock_state().poll_jobs);
            for job in &poll_jobs {
                job.run();
            }
            idle_rounds = if self.run_packets_and_ready_jobs() {
                0
            } else {
                idle_rounds + 1 + u8::from(poll_jobs.is_empty())
            };
        }
    }

    /// Runs until only poll jobs and timers remain. Returns whether any packet advanced.
    fn run_packets_and_ready_jobs(&self) -> bool {
        let mut has_advanced = false;
        loop {
            let has_packets = self.step_queues(u64::MAX);
            has_advanced |= has_packets;
            if !self.run_ready_jobs() && !has_packets {
                return has_advanced;
            }
        }
    }

    /// Runs up to `limit` packets on each queue.
    pub fn step_queues(&self, limit: u64) -> bool {
        let queues: Vec<_> = self
            .lock_state()
            .queues
            .iter()
            .filter_map(|(hardware, _)| hardware.upgrade())
            .collect();
        queues.iter().filter_map(|queue| queue.run_packets(self, limit, false, None)).count() > 0
    }

    pub fn run_ready_jobs(&self) -> bool {
        let next = || self.lock_state().ready_jobs.pop_front();
        std::iter::from_fn(next).map(|job| job.run()).count() > 0
    }

    pub fn advance_clock(&self, time: Duration) {
        let state = &mut *self.lock_state();
        state.timer_clock += time;
        self.gpu_nanos.fetch_add(time.as_nanos() as u64, Ordering::Relaxed);
        state.timers.sort_by_key(|(deadline, _)| *deadline);
        state.ready_jobs.extend(
            state
                .timers
                .extract_if(.., |(deadline, _)| *deadline <= state.timer_clock)
                .map(|(_, job)| job),
        );
    }
}
