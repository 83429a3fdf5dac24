//! The application's completion signals on tracked packets. Tracking adds no ordering.
//!
//! | Mode | Used when | The packet has | The application's signal is decremented by |
//! |---|---|---|---|
//! | in place | the signal is 1 and no other packet has it | that signal | the packet |
//! | deferred | the signal is shared, or the packet has buffers | a pooled signal | the host, or a barrier ahead of the next packet with the barrier bit, whichever is first |
//! | blocking | the packet blocks its queue | a pooled signal | a trailing barrier; or as if deferred, while an in-place packet has the signal |
//!
//! An in-place packet's ticks are copied to its pooled signal, which is then set to 0, so the
//! poller treats all modes alike. The copy is made when the poller polls, or just before the signal
//! is stored to, destroyed, or put on another packet. A changed `end_ticks` also proves completion,
//! so a reset by a kernel or by a read-modify-write needs no hook.
//!
//! In the other modes the application's signal does not get the packet's ticks, so
//! `hsa_amd_profiling_get_dispatch_time` takes them from here.
//!
//! A signal stays in place only if no earlier decrement is known to be outstanding, because that
//! decrement would be mistaken for the packet's completion.
//!
//! Every access to either signal is made under the lock. An application's signal leaves the table
//! before it is destroyed, and a pooled signal before its record is recycled.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use super::CompletionExecutor;
use super::poller::MAX_CONCURRENT_PACKETS;
use crate::aql::{Barrier, FenceScope, Packet, Signal};
use crate::backend::{Backend, Job, JobTiming, SignalCell};
use crate::executor::{MIN_FORWARD_INTERVAL, PollSchedule};
use crate::sync::Mutex;
use crate::sync::atomic::Ordering;

pub struct ApplicationSignals {
    state: Mutex<SignalTableState>,
    /// How many entries have an in-place packet. While it is 0, a signal store takes no lock.
    in_place_count: AtomicUsize,
    backend: Arc<dyn Backend>,
    /// Runs outside the callback executor, so that the application does not wait for callbacks.
    forward_job: Arc<Job>,
    forward_schedule: Mutex<PollSchedule>,
}

#[derive(Default)]
struct SignalTableState {
    entries: FxHashMap<Signal, SignalEntry>,
    /// By tracker id, in queue order.
    deferred: FxHashMap<usize, VecDeque<DeferredDecrement>>,
}

#[derive(Default)]
struct SignalEntry {
    in_place: Option<InPlacePacket>,
    /// The ticks of the signal's last packet, unless hardware writes them to the signal itself.
    ticks: Option<TimestampSource>,
    /// Two packets have had the signal at once, so it is not left in place again.
    is_shared: bool,
    /// How many deferred decrements of the signal are in the table.
    deferred_count: usize,
    untracked_packets: UntrackedPackets,
}

/// The earlier packets that have the signal on hardware, and whose completion is not polled.
#[derive(Clone, Copy, Default)]
enum UntrackedPackets {
    #[default]
    None,
    /// It has completed once `end_ticks` has changed.
    One { previous_end_ticks: u64 },
    /// The ticks cannot show that all of them have completed.
    Several,
}

impl UntrackedPackets {
    fn may_be_running(self, signal: &SignalCell) -> bool {
        match self {
            Self::None => false,
            Self::One { previous_end_ticks } => {
                [0, previous_end_ticks].contains(&signal.end_ticks.load(Ordering::Relaxed))
            }
            Self::Several => true,
        }
    }

    fn add_packet(&mut self, signal: &SignalCell) {
        *self = match self.may_be_running(signal) {
            true => Self::Several,
            false => Self::One { previous_end_ticks: signal.end_ticks.load(Ordering::Relaxed) },
        };
    }
}

struct InPlacePacket {
    pooled: Signal,
    previous_end_ticks: u64,
    /// The host has stored to the signal while the packet ran, so its value proves nothing.
    is_value_overwritten: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum TimestampSource {
    /// In this pooled signal, which is not recycled before
    /// [`ApplicationSignals::detach_pooled_signal`].
    InPooledSignal(Signal),
    Copied([u64; 2]),
}

/// `signal` is to be decremented once `pooled` has completed.
#[derive(Clone, Copy)]
pub(super) struct DeferredDecrement {
    pub signal: Signal,
    pub pooled: Signal,
    /// The packet's release fence.
    pub release: FenceScope,
}

impl DeferredDecrement {
    /// A barrier that makes the decrement after all earlier packets.
    pub fn to_barrier(self) -> Packet {
        let barrier =
            Barrier { completion_signal: self.signal, ..Barrier::after_earlier_packets() };
        Barrier { header: barrier.header.with_release(self.release), ..barrier }.into()
    }
}

pub(super) fn read_ticks(signal: &SignalCell) -> [u64; 2] {
    let end = signal.end_ticks.load(Ordering::Acquire);
    [signal.start_ticks.load(Ordering::Relaxed), end]
}

fn write_ticks(signal: &SignalCell, [start, end]: [u64; 2]) {
    signal.start_ticks.store(start, Ordering::Relaxed);
    signal.end_ticks.store(end, Ordering::Relaxed);
}

impl ApplicationSignals {
    pub fn new(executor: &Arc<CompletionExecutor>) -> Arc<Self> {
        Arc::new_cyclic(|signals: &Weak<Self>| {
            let (signals, weak_executor) = (signals.clone(), Arc::downgrade(executor));
            let forward_job = Job::new(move || {
                // The executor's pollers own the pooled signals that forwarding reads.
                if let (Some(signals), Some(_executor)) =
                    (signals.upgrade(), weak_executor.upgrade())
                {
                    signals.poll_deferred();
                }
            });
            Self {
                state: Mutex::default(),
                in_place_count: AtomicUsize::new(0),
                backend: Arc::clone(executor.backend()),
                forward_job,
                forward_schedule: Mutex::default(),
            }
        })
    }
}

/// Called by the submitter.
impl ApplicationSignals {
    /// Leaves `signal` on the packet whose record has `pooled`. False if the signal is shared.
    ///
    /// # Safety
    /// `signal` is live until [`Self::remove`], and `pooled` until [`Self::detach_pooled_signal`].
    pub(super) unsafe fn try_attach_in_place(&self, signal: Signal, pooled: Signal) -> bool {
        let mut state = self.state.lock();
        let entry = state.entries.entry(signal).or_default();
        entry.is_shared |= self.poll_entry(signal, entry);
        // SAFETY: the caller guarantees that `signal` is live.
        let cell = unsafe { SignalCell::from_handle(signal) };
        // Reset here, so that a signal whose ticks are never written can return to this mode.
        let has_earlier_packet = std::mem::take(&mut entry.untracked_packets).may_be_running(cell)
            || entry.deferred_count > 0;
        if entry.is_shared || has_earlier_packet || cell.value.load(Ordering::Acquire) != 1 {
            return false;
        }
        let previous_end_ticks = cell.end_ticks.load(Ordering::Relaxed);
        entry.in_place =
            Some(InPlacePacket { pooled, previous_end_ticks, is_value_overwritten: false });
        entry.ticks = None;
        self.in_place_count.fetch_add(1, Ordering::Relaxed);
        true
    }

    /// Records that the packet has `pooled` instead of `signal`. Returns true if an in-place packet
    /// with `signal` is still running.
    ///
    /// # Safety
    /// `pooled` is live until [`Self::detach_pooled_signal`].
    pub(super) unsafe fn redirect_ticks(&self, signal: Signal, pooled: Signal) -> bool {
        let mut state = self.state.lock();
        let entry = state.entries.entry(signal).or_default();
        entry.ticks = Some(TimestampSource::InPooledSignal(pooled));
        self.poll_entry(signal, entry)
    }

    /// Records that a trailing barrier has `signal`.
    ///
    /// # Safety
    /// `signal` is live.
    pub(super) unsafe fn record_barrier(&self, signal: Signal) {
        // SAFETY: the caller guarantees that `signal` is live.
        let cell = unsafe { SignalCell::from_handle(signal) };
        self.state.lock().entries.entry(signal).or_default().untracked_packets.add_packet(cell);
    }

    /// # Safety
    /// `decrement.signal` is live until [`Self::remove`], and `decrement.pooled` until the
    /// decrement has been forwarded, taken or discarded.
    pub(super) unsafe fn defer_decrement(&self, tracker_id: usize, decrement: DeferredDecrement) {
        let mut state = self.state.lock();
        state.entries.entry(decrement.signal).or_default().deferred_count += 1;
        state.deferred.entry(tracker_id).or_default().push_back(decrement);
        drop(state);
        self.forward_job.schedule(&*self.backend, JobTiming::Poll(MIN_FORWARD_INTERVAL));
    }

    /// Turns a queue's deferred decrements into `barriers`. Returns false, and takes none, if a
    /// barrier would overwrite the ticks of an in-place packet that is still running.
    pub(super) fn take_deferred(
        &self,
        tracker_id: usize,
        barriers: &mut impl Extend<Packet>,
    ) -> bool {
        let SignalTableState { entries, deferred } = &mut *self.state.lock();
        let Some(decrements) = deferred.get_mut(&tracker_id) else { return true };
        let has_conflict = decrements.iter().any(|&DeferredDecrement { signal, .. }| {
            entries.get_mut(&signal).is_some_and(|entry| self.poll_entry(signal, entry))
        });
        if !has_conflict {
            for &DeferredDecrement { signal, .. } in &*decrements {
                let entry = entries.entry(signal).or_default();
                entry.deferred_count -= 1;
                // SAFETY: the signal of a deferred decrement is live while it is in the table.
                entry.untracked_packets.add_packet(unsafe { SignalCell::from_handle(signal) });
            }
            barriers.extend(decrements.drain(..).map(DeferredDecrement::to_barrier));
        }
        !has_conflict
    }

    /// `signal` is on a packet that is not tracked. True if that packet would overwrite the ticks
    /// of an in-place packet that is still running.
    pub fn prepare_untracked(&self, signal: Signal) -> bool {
        if !self.backend.is_user_signal(signal) {
            return false;
        }
        let mut state = self.state.lock();
        let entry = state.entries.entry(signal).or_default();
        entry.ticks = None;
        let has_conflict = self.poll_entry(signal, entry);
        if !has_conflict {
            // SAFETY: `is_user_signal` has accepted `signal`, and a packet's signal stays live
            // until the packet completes.
            entry.untracked_packets.add_packet(unsafe { SignalCell::from_handle(signal) });
        }
        has_conflict
    }
}

/// Called on worker threads.
impl ApplicationSignals {
    /// Completes the pooled signal of the in-place packet of `signal`, if that packet has
    /// completed.
    pub(super) fn poll_signal(&self, signal: Signal) {
        if let Some(entry) = self.state.lock().entries.get_mut(&signal) {
            self.poll_entry(signal, entry);
        }
    }

    /// True if the entry's in-place packet is still running.
    fn poll_entry(&self, signal: Signal, entry: &mut SignalEntry) -> bool {
        let Some(packet) = &entry.in_place else { return false };
        // SAFETY: both signals of an in-place packet are live while it is in the table.
        let (cell, pooled) =
            unsafe { (SignalCell::from_handle(signal), SignalCell::from_handle(packet.pooled)) };
        let is_decremented = cell.value.load(Ordering::Acquire) <= 0;
        let ticks = read_ticks(cell);
        if ticks[1] != packet.previous_end_ticks && ticks[1] != 0 {
            write_ticks(pooled, ticks);
        } else if !is_decremented || packet.is_value_overwritten {
            return true;
        }
        self.clear_in_place(entry);
        pooled.value.store(0, Ordering::Release);
        false
    }

    fn clear_in_place(&self, entry: &mut SignalEntry) {
        if entry.in_place.take().is_some() {
            self.in_place_count.fetch_sub(1, Ordering::Relaxed);
        }
    }

    /// Makes the deferred decrements of completed packets, and returns how many.
    pub(super) fn forward_decrements(&self) -> usize {
        let mut forwarded_count = 0;
        let SignalTableState { entries, deferred } = &mut *self.state.lock();
        for decrements in deferred.values_mut() {
            let mut index = 0;
            while let Some(&DeferredDecrement { signal, pooled, .. }) = decrements.get(index)
                && index <= MAX_CONCURRENT_PACKETS
            {
                // SAFETY: both signals of a deferred decrement are live while it is in the table.
                unsafe {
                    if SignalCell::from_handle(pooled).value.load(Ordering::Acquire) > 0 {
                        index += 1;
                        continue;
                    }
                    self.backend.decrement_signal(signal);
                }
                decrements.remove(index);
                entries.entry(signal).or_default().deferred_count -= 1;
                forwarded_count += 1;
            }
        }
        forwarded_count
    }

    fn poll_deferred(&self) {
        let mut schedule = self.forward_schedule.lock();
        if self.forward_decrements() > 0 {
            schedule.reset();
        }
        if let Some(interval) = schedule.schedule_forward_poll(self.has_deferred()) {
            self.forward_job.schedule(&*self.backend, JobTiming::Poll(interval));
        }
    }

    fn has_deferred(&self) -> bool {
        self.state.lock().deferred.values().any(|decrements| !decrements.is_empty())
    }

    pub(super) fn discard_deferred(&self, tracker_id: usize) {
        let SignalTableState { entries, deferred } = &mut *self.state.lock();
        for decrement in deferred.remove(&tracker_id).unwrap_or_default() {
            entries.entry(decrement.signal).or_default().deferred_count -= 1;
        }
    }

    /// Removes the references of the entry of `signal` to `pooled`.
    #[inline]
    pub(super) fn detach_pooled_signal(&self, signal: Signal, pooled: &SignalCell) {
        if signal.is_some()
            && let Some(entry) = self.state.lock().entries.get_mut(&signal)
        {
            if entry.ticks == Some(TimestampSource::InPooledSignal(pooled.handle())) {
                entry.ticks = Some(TimestampSource::Copied(read_ticks(pooled)));
            }
            if entry.in_place.as_ref().is_some_and(|packet| packet.pooled == pooled.handle()) {
                self.clear_in_place(entry);
            }
        }
    }
}

/// Called from the application's HSA calls.
impl ApplicationSignals {
    /// Call it before the host stores `value` to `signal`.
    #[inline]
    pub fn prepare_store(&self, signal: Signal, value: i64) {
        if self.in_place_count.load(Ordering::Relaxed) > 0
            && let Some(entry) = self.state.lock().entries.get_mut(&signal)
        {
            self.poll_entry(signal, entry);
            if let Some(packet) = &mut entry.in_place {
                packet.is_value_overwritten = value <= 0;
            }
        }
    }

    /// Call it before `signal` is destroyed.
    pub fn remove(&self, signal: Signal) {
        let SignalTableState { entries, deferred } = &mut *self.state.lock();
        let Some(mut entry) = entries.remove(&signal) else { return };
        self.poll_entry(signal, &mut entry);
        self.clear_in_place(&mut entry);
        if entry.deferred_count > 0 {
            for decrements in deferred.values_mut() {
                decrements.retain(|decrement| decrement.signal != signal);
            }
        }
    }

    /// Call it before the runtime frees all signals.
    pub fn clear(&self) {
        let mut state = self.state.lock();
        *state = SignalTableState::default();
        self.in_place_count.store(0, Ordering::Relaxed);
    }

    /// Writes the ticks of its last packet to `signal`, if that packet had a pooled signal.
    ///
    /// # Safety
    /// `signal` is live.
    pub unsafe fn restore_ticks(&self, signal: Signal) {
        let mut state = self.state.lock();
        let Some(entry) = state.entries.get_mut(&signal) else { return };
        if let Some(ticks) = entry.ticks
            && !self.poll_entry(signal, entry)
        {
            let ticks = match ticks {
                TimestampSource::InPooledSignal(pooled) => {
                    // SAFETY: the lock excludes `detach_pooled_signal`, so `pooled` is live.
                    read_ticks(unsafe { SignalCell::from_handle(pooled) })
                }
                TimestampSource::Copied(ticks) => ticks,
            };
            // SAFETY: the caller guarantees that `signal` is live.
            write_ticks(unsafe { SignalCell::from_handle(signal) }, ticks);
        }
    }
}
