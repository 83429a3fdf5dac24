//! The signals of a replay.
//!
//! A capture records the signal handles in packets, but not the host's stores to those signals.
//! Each handle's history is therefore split into epochs. An epoch has producers (packets that
//! complete the handle), waiters (packets that wait for those producers) and its own simulator
//! signal. An epoch without producers was signaled by the host, and is satisfied when the capture
//! records the end of the wait.

use aqlhook::aql::{BarrierValue, Signal};
use aqlhook::sim::Gpu;
use rustc_hash::FxHashMap;

/// Above this handle count, the handles that no in-flight packet uses are evicted.
const MIN_EVICTION_THRESHOLD: usize = 1 << 16;

/// A packet's counted reference to a [`SignalEpoch`].
#[derive(Clone, Copy)]
pub(crate) struct EpochRef(usize);

struct SignalEpoch {
    signal: Signal,
    /// The signal value that satisfies the waiters.
    satisfying_value: i64,
    /// One for each in-flight packet, and one for the entry in `current_epochs`.
    reference_count: u32,
    /// The launch time of the last producer.
    last_producer_time: Option<u64>,
    /// The queue of a waiter that preceded all producers.
    early_waiter_queue: Option<u32>,
    /// Whether the epoch accepts no more producers.
    is_sealed: bool,
}

pub(crate) struct SignalEpochTable {
    gpu: Gpu,
    epochs: Vec<SignalEpoch>,
    free_indices: Vec<usize>,
    current_epochs: FxHashMap<Signal, usize>,
    eviction_threshold: usize,
}

impl SignalEpochTable {
    pub fn new(gpu: Gpu) -> Self {
        Self {
            gpu,
            epochs: Vec::new(),
            free_indices: Vec::new(),
            current_epochs: FxHashMap::default(),
            eviction_threshold: MIN_EVICTION_THRESHOLD,
        }
    }

    pub fn get_signal(&self, epoch_ref: EpochRef) -> Signal {
        self.epochs[epoch_ref.0].signal
    }

    /// Registers a packet whose completion signal is `handle`.
    pub fn add_producer(&mut self, handle: Signal, queue: u32, launch_time: u64) -> EpochRef {
        // A waiter cannot depend on a later packet in its own queue.
        let may_join =
            |epoch: &SignalEpoch| !epoch.is_sealed && epoch.early_waiter_queue != Some(queue);
        let joinable_index = self.find_current_epoch(handle, may_join);
        let index = joinable_index.unwrap_or_else(|| self.begin_epoch_for_handle(handle));
        let epoch = &mut self.epochs[index];
        let producer_count = epoch
            .last_producer_time
            .replace(launch_time)
            .map_or(0, |_| self.gpu.value(epoch.signal));
        self.gpu.store(epoch.signal, producer_count.max(0) + 1);
        self.retain_epoch(index)
    }

    /// Returns the index of the current epoch of `handle`, if `may_join` accepts that epoch.
    fn find_current_epoch(
        &self,
        handle: Signal,
        may_join: impl Fn(&SignalEpoch) -> bool,
    ) -> Option<usize> {
        self.current_epochs.get(&handle).copied().filter(|&index| may_join(&self.epochs[index]))
    }

    /// Registers a packet that waits until `handle` is zero.
    pub fn add_waiter(&mut self, handle: Signal, queue: u32) -> EpochRef {
        let may_join = |epoch: &SignalEpoch| !epoch.is_sealed || self.gpu.value(epoch.signal) > 0;
        let joinable_index = self.find_current_epoch(handle, may_join);
        let index = joinable_index.unwrap_or_else(|| self.begin_epoch_for_handle(handle));
        let epoch = &mut self.epochs[index];
        match epoch.last_producer_time {
            Some(_) => epoch.is_sealed = true,
            None => epoch.early_waiter_queue = Some(queue),
        }
        self.retain_epoch(index)
    }

    /// Registers a barrier-value packet. Returns `None` if no value satisfies its condition.
    pub fn add_value_waiter(&mut self, wait: &BarrierValue, queue: u32) -> Option<EpochRef> {
        let is_satisfied =
            |value: &i64| wait.condition.holds(value & wait.mask, wait.value) == Some(true);
        if is_satisfied(&0) && !is_satisfied(&1) {
            return Some(self.add_waiter(wait.signal, queue));
        }
        let values = [wait.value, !wait.value, 0, i64::MIN, i64::MAX];
        let satisfying_value = values.into_iter().find(is_satisfied)?;
        let index = self.allocate_epoch(
            values.into_iter().find(|value| !is_satisfied(value)).unwrap_or(satisfying_value),
            satisfying_value,
        );
        Some(self.retain_epoch(index))
    }

    /// Records that a wait on `epoch_ref` ended at `time`, according to the capture.
    pub fn record_wait_end(&mut self, epoch_ref: EpochRef, time: u64) {
        let epoch = &mut self.epochs[epoch_ref.0];
        epoch.is_sealed = true;
        // A producer launched after `time` belongs to the handle's next use.
        let is_later_use = |launch_time| epoch.early_waiter_queue.is_some() && launch_time > time;
        if epoch.last_producer_time.is_none_or(is_later_use) || self.gpu.value(epoch.signal) < 0 {
            self.satisfy_waiters(epoch_ref);
        }
    }

    pub fn is_host_signaled(&self, epoch_ref: EpochRef) -> bool {
        self.epochs[epoch_ref.0].last_producer_time.is_none()
    }

    pub fn satisfy_waiters(&mut self, epoch_ref: EpochRef) {
        let epoch = &mut self.epochs[epoch_ref.0];
        epoch.is_sealed = true;
        self.gpu.store(epoch.signal, epoch.satisfying_value);
    }

    pub fn release_epoch(&mut self, epoch_ref: EpochRef) {
        self.epochs[epoch_ref.0].reference_count -= 1;
        if self.epochs[epoch_ref.0].reference_count == 0 {
            self.free_indices.push(epoch_ref.0);
        }
    }

    fn retain_epoch(&mut self, index: usize) -> EpochRef {
        self.epochs[index].reference_count += 1;
        EpochRef(index)
    }

    /// `handle` keeps its simulator signal across epochs, unless in-flight packets still use it.
    fn begin_epoch_for_handle(&mut self, handle: Signal) -> usize {
        if self.current_epochs.len() >= self.eviction_threshold {
            let unused =
                self.current_epochs.extract_if(|_, index| self.epochs[*index].reference_count == 1);
            for (_, index) in Vec::from_iter(unused) {
                self.release_epoch(EpochRef(index));
            }
            self.eviction_threshold = MIN_EVICTION_THRESHOLD.max(2 * self.current_epochs.len());
        }
        if let Some(index) = self.current_epochs.remove(&handle) {
            self.release_epoch(EpochRef(index));
        }
        let index = self.allocate_epoch(1, 0);
        self.current_epochs.insert(handle, index);
        self.retain_epoch(index).0
    }

    fn allocate_epoch(&mut self, initial_value: i64, satisfying_value: i64) -> usize {
        let reused_index = self.free_indices.pop();
        let signal = reused_index
            .map_or_else(|| self.gpu.signal(initial_value), |index| self.epochs[index].signal);
        self.gpu.store(signal, initial_value);
        let epoch = SignalEpoch {
            signal,
            satisfying_value,
            reference_count: 0,
            last_producer_time: None,
            early_waiter_queue: None,
            is_sealed: false,
        };
        match reused_index {
            Some(index) => self.epochs[index] = epoch,
            None => self.epochs.push(epoch),
        }
        reused_index.unwrap_or(self.epochs.len() - 1)
    }
}
