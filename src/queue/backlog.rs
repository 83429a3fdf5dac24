//! The one FIFO from the chain to hardware: straight to the ring, or through the backlog.
//!
//! `is_backlogged` says who may use the submitter. While it is false, that is the holder of the
//! drain lock, with no lock. While it is true, it is the holder of the backlog's lock. Only the
//! drain sets it, under that lock, and whoever empties the backlog clears it with a release store.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use super::drain_rate::DrainRateEstimator;
use super::submitter::{BacklogItem, PacketSubmitter, SharedTracker, StallReason};
use crate::abi::Note;
use crate::aql::{Packet, Signal};
use crate::backend::{Job, JobTiming};
use crate::chain::{AnnotatedPackets, BatchHooks, MarkerHook, PacketSink};
use crate::shared_state::SharedState;
use crate::sync::atomic::{AtomicBool, Ordering};
use crate::sync::{Mutex, MutexGuard, UnsafeCell};

const MIN_POLL_INTERVAL: Duration = Duration::from_micros(50);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long a backlog waits for its wake-up barrier. The thread that reports the barrier's
/// completion may be blocked.
const WAKE_UP_TIMEOUT: Duration = Duration::from_millis(250);

pub(super) struct HardwareSink {
    queue_id: u64,
    submitter: UnsafeCell<PacketSubmitter>,
    is_backlogged: AtomicBool,
    backlog: Mutex<Backlog>,
    /// Only the holder of the drain lock uses it.
    skipped_refill_count: AtomicU64,
    refill_period: u64,
    tracker: SharedTracker,
    wake_up_signal: Signal,
    shared_state: Arc<SharedState>,
    poll_job: Arc<Job>,
    wake_up_timeout_job: Arc<Job>,
    half_drain_job: Arc<Job>,
}

#[derive(Default)]
struct Backlog {
    items: VecDeque<BacklogItem>,
    /// Whether a barrier on hardware will complete `wake_up_signal`.
    is_wake_up_pending: bool,
    poll_interval: Duration,
    drain_rate: DrainRateEstimator,
    is_stopped: bool,
    /// Why the current stall began. `None` while packets pass through without waiting.
    stall_reason: Option<StallReason>,
}

impl HardwareSink {
    /// The runtime watches `wake_up_signal`. The jobs call [`Self::refill`].
    pub fn new(
        queue_id: u64,
        submitter: PacketSubmitter,
        wake_up_signal: Signal,
        shared_state: Arc<SharedState>,
        [poll_job, wake_up_timeout_job, half_drain_job]: [Arc<Job>; 3],
    ) -> Self {
        let tracker = Arc::clone(&submitter.tracker);
        let refill_period = (submitter.writer.get_read_index_and_size().1 / 64).max(1);
        let (submitter, is_backlogged) = (UnsafeCell::new(submitter), AtomicBool::new(false));
        Self {
            queue_id,
            submitter,
            is_backlogged,
            backlog: Mutex::default(),
            skipped_refill_count: AtomicU64::new(0),
            refill_period,
            tracker,
            wake_up_signal,
            shared_state,
            poll_job,
            wake_up_timeout_job,
            half_drain_job,
        }
    }

    #[inline(always)]
    pub fn is_backlogged(&self) -> bool {
        self.is_backlogged.load(Ordering::Acquire)
    }

    /// Whether the drain may take more (rule 8). It may refill first.
    #[inline(always)]
    pub fn poll_ready(&self) -> bool {
        !self.is_backlogged() || self.try_refill_throttled()
    }

    /// Refilling one slot at a time costs many times more, and a refill is already scheduled.
    #[cold]
    fn try_refill_throttled(&self) -> bool {
        let skipped = (self.skipped_refill_count.load(Ordering::Relaxed) + 1) % self.refill_period;
        self.skipped_refill_count.store(skipped, Ordering::Relaxed);
        skipped == 0 && self.try_refill()
    }

    /// Like [`Self::refill`], unless another thread is refilling.
    pub fn try_refill(&self) -> bool {
        self.backlog.try_lock().is_some_and(|mut backlog| self.write_backlog(&mut backlog))
    }

    /// Moves what fits from the backlog to hardware. Any thread may call it, whichever holds the
    /// drain lock. True if the backlog is empty now, so that the drain can continue.
    pub fn refill(&self, woken_by_barrier: bool) -> bool {
        let mut backlog = self.backlog.lock();
        backlog.is_wake_up_pending &= !woken_by_barrier;
        self.write_backlog(&mut backlog)
    }

    /// Discards the backlog. After this, no refill touches the hardware queue.
    pub fn stop(&self) {
        let mut backlog = self.backlog.lock();
        backlog.is_stopped = true;
        let items = std::mem::take(&mut backlog.items);
        drop(backlog);
        drop(items);
    }

    #[cold]
    fn write_backlog(&self, backlog: &mut Backlog) -> bool {
        if backlog.is_stopped {
            return false;
        }
        if !self.is_backlogged.load(Ordering::Relaxed) {
            return true;
        }
        let is_empty = self.submitter.with_mut(|submitter| {
            // SAFETY: the flag is set and the caller holds the lock.
            let submitter = unsafe { &mut *submitter };
            let outcome = backlog.write_to(submitter);
            self.log_transition(backlog, outcome);
            if let Err(reason) = outcome {
                self.schedule_refill(backlog, submitter, reason);
            }
            submitter.writer.flush();
            outcome.is_ok()
        });
        self.is_backlogged.store(!is_empty, Ordering::Release);
        is_empty
    }

    fn log_transition(&self, backlog: &mut Backlog, outcome: Result<(), StallReason>) {
        let queue_id = self.queue_id;
        match (backlog.stall_reason, outcome) {
            (None, Err(reason)) => {
                backlog.stall_reason = Some(reason);
                tracing::debug!(
                    queue_id,
                    ?reason,
                    item_count = backlog.items.len(),
                    "backlog entered"
                );
            }
            (Some(reason), Ok(())) => {
                backlog.stall_reason = None;
                tracing::debug!(queue_id, ?reason, "backlog drained");
            }
            _ => {}
        }
    }

    /// Rule 2. A barrier signals that the ring has free slots. No event signals that callbacks have
    /// freed a signal, or that a read index which lags behind that barrier has moved, so those
    /// cases are polled.
    fn schedule_refill(
        &self,
        backlog: &mut Backlog,
        submitter: &mut PacketSubmitter,
        reason: StallReason,
    ) {
        match reason {
            StallReason::RingFull => {
                backlog.is_wake_up_pending = backlog.is_wake_up_pending
                    || submitter.writer.write_wake_up_barrier(self.wake_up_signal);
                if backlog.is_wake_up_pending {
                    let backend = &*self.shared_state.backend;
                    let (read_index, slot_count) = submitter.writer.get_read_index_and_size();
                    if let Some(delay) =
                        backlog
                            .drain_rate
                            .estimate_half_drain_time(read_index, slot_count, || backend.now())
                    {
                        self.half_drain_job.schedule(backend, JobTiming::Delayed(delay));
                    }
                    return self
                        .wake_up_timeout_job
                        .schedule(backend, JobTiming::Delayed(WAKE_UP_TIMEOUT));
                }
            }
            StallReason::SignalPoolExhausted => self.shared_state.executor.wake(),
        }
        backlog.poll_interval =
            (backlog.poll_interval * 2).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL);
        self.poll_job.schedule(&*self.shared_state.backend, JobTiming::Poll(backlog.poll_interval));
    }

    /// Lets `write` use the submitter, unless there is a backlog. If anything is left over, the
    /// error says how many packets were written.
    #[inline(always)]
    fn write_directly(
        &self,
        write: impl FnOnce(&mut PacketSubmitter) -> Result<(), usize>,
    ) -> Result<(), usize> {
        if self.is_backlogged() {
            return Err(0);
        }
        self.submitter.with_mut(
            #[inline(always)]
            |submitter| {
                // SAFETY: the flag is clear, and only the holder of the drain lock has this sink.
                let submitter = unsafe { &mut *submitter };
                write(submitter)?;
                submitter.writer.flush();
                Ok(())
            },
        )
    }

    /// Takes the backlog's lock, and with it the submitter.
    #[cold]
    fn lock_and_activate_backlog(&self) -> MutexGuard<'_, Backlog> {
        let backlog = self.backlog.lock();
        self.is_backlogged.store(true, Ordering::Relaxed);
        backlog
    }

    #[cold]
    fn defer_packets(&self, packets: &[Packet]) {
        let mut backlog = self.lock_and_activate_backlog();
        backlog.items.extend(packets.iter().copied().map(BacklogItem::Packet));
        self.write_backlog(&mut backlog);
    }

    #[cold]
    fn defer_annotated(&self, packets: AnnotatedPackets<'_>, hooks: &mut BatchHooks) {
        let mut backlog = self.lock_and_activate_backlog();
        for (packet, note) in packets.iter() {
            let items = &mut backlog.items;
            // SAFETY: a list gives each hook once, and a note's kernel is valid while its batch is
            // in the chain.
            unsafe {
                hooks.completions.drain_list(note.completions, |hook| {
                    items.push_back(BacklogItem::Completion(hook.take()));
                });
                hooks.markers.drain_list(note.markers, |hook| {
                    items.push_back(BacklogItem::Marker(hook.take()))
                });
                items.push_back(BacklogItem::from_packet(packet, note));
            }
        }
        self.write_backlog(&mut backlog);
    }
}

impl Backlog {
    fn write_to(&mut self, submitter: &mut PacketSubmitter) -> Result<(), StallReason> {
        while submitter.write_trailing_barriers() {
            let Some(next) = self.items.front() else { return Ok(()) };
            let has_barrier_bit = || {
                let packet = self.items.iter().find_map(BacklogItem::get_packet);
                packet.is_some_and(|packet| packet.header().barrier())
            };
            submitter
                .reserve_resources(matches!(next, BacklogItem::Completion(_)), has_barrier_bit)?;
            if matches!(next, BacklogItem::Marker(MarkerHook::ReservedId)) {
                submitter.writer.pad_to_reserved_id().ok_or(StallReason::RingFull)?;
            }
            if let Some(item) = self.items.pop_front() {
                submitter.write_item(item);
            }
            self.poll_interval = Duration::ZERO;
        }
        Err(StallReason::RingFull)
    }
}

impl PacketSink for HardwareSink {
    #[inline(always)]
    fn as_dyn(&self) -> &dyn PacketSink {
        self
    }

    #[inline(always)]
    fn write_packets(&self, packets: &[Packet]) {
        let outcome = self.write_directly(
            #[inline(always)]
            |submitter| submitter.writer.try_write_packets(packets),
        );
        if let Err(written) = outcome {
            self.defer_packets(&packets[written..]);
        }
    }

    fn write_lone_markers(&self, markers: &[Packet]) {
        let mut backlog = self.lock_and_activate_backlog();
        let markers = markers.iter().filter_map(Packet::marker).copied();
        backlog.items.extend(markers.map(BacklogItem::LoneMarker));
        self.write_backlog(&mut backlog);
    }

    #[inline(always)]
    fn can_write_fast(&self, packet: &Packet) -> bool {
        // SAFETY: as in `write_directly`.
        let has_capacity = |submitter: *mut PacketSubmitter| unsafe {
            (*submitter).writer.has_fast_path_capacity(1)
        };
        packet.marker().is_none() && !self.is_backlogged() && self.submitter.with_mut(has_capacity)
    }

    #[inline(always)]
    unsafe fn write_fast(&self, packet: &Packet) {
        // SAFETY: `can_write_fast` returned true, so `is_backlogged` is false and the next slot is
        // free.
        self.submitter.with_mut(|submitter| unsafe { (*submitter).writer.write_fast(packet) });
    }

    #[inline(always)]
    fn write_annotated(&self, packets: AnnotatedPackets<'_>, hooks: &mut BatchHooks) {
        match hooks.is_empty() && self.tracker.get().is_none() {
            true => self.write_packets(packets.packets),
            false => self.write_with_hooks(packets.packets, packets.notes, hooks),
        }
    }
}

impl HardwareSink {
    #[inline(never)]
    fn write_with_hooks(&self, packets: &[Packet], notes: &[Note], hooks: &mut BatchHooks) {
        let packets = AnnotatedPackets { packets, notes };
        let outcome = self.write_directly(|submitter| {
            // Only the backlog pads.
            if submitter.writer.has_reserved_id() {
                return Err(0);
            }
            for (written, (packet, note)) in packets.iter().enumerate() {
                let has_barrier_bit = || packet.header().barrier();
                submitter
                    .reserve_resources(note.completions != 0, has_barrier_bit)
                    .map_err(|_| written)?;
                submitter.write_annotated(packet, note, hooks);
                if !submitter.trailing_barriers.is_empty() {
                    return Err(written + 1);
                }
            }
            Ok(())
        });
        if let Err(written) = outcome {
            self.defer_annotated(packets.slice(written, packets.packets.len()), hooks);
        }
    }
}
