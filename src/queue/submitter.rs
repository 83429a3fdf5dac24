//! Turns what the chain wrote into packets on hardware: fires markers, and tracks completions.

use std::sync::{Arc, OnceLock};

use aqlhook_abi::KernelRef;

use super::ring_writer::RingWriter;
use crate::abi::{NEEDS_COMPLETION_COUNT, Note};
use crate::aql::{Marker, Packet, Signal};
use crate::chain::{BatchHooks, MarkerHook};
use crate::completion::{
    CompletionCounter, CompletionExecutor, CompletionHook, CompletionTracker, RecordCache,
    TrailingBarriers,
};

/// One entry of the backlog. A packet's hooks come before it, completions first.
pub(super) enum BacklogItem {
    Packet(Packet),
    Marker(MarkerHook),
    /// A marker whose packet has not been published.
    LoneMarker(Marker),
    Completion(CompletionHook),
    /// With what keeps the note's kernel valid.
    Tracked(Packet, Note, Option<KernelRef>),
}

impl BacklogItem {
    /// # Safety
    /// The note's kernel is null or valid.
    pub unsafe fn from_packet(packet: &Packet, note: &Note) -> Self {
        // SAFETY: `note.kernel` is not null, so it is valid.
        let kernel = || (!note.kernel.is_null()).then(|| unsafe { KernelRef::retain(note.kernel) });
        if note.completions == 0 {
            Self::Packet(*packet)
        } else {
            Self::Tracked(*packet, *note, kernel())
        }
    }

    /// `None` for a hook or a marker.
    pub fn get_packet(&self) -> Option<&Packet> {
        match self {
            Self::Packet(packet) if packet.marker().is_none() => Some(packet),
            Self::Tracked(packet, ..) => Some(packet),
            _ => None,
        }
    }
}

/// Set once a plugin of the queue needs completions.
pub(super) type SharedTracker = Arc<OnceLock<Arc<CompletionTracker>>>;

/// What keeps the next item from being written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StallReason {
    RingFull,
    SignalPoolExhausted,
}

pub(super) struct PacketSubmitter {
    pub writer: RingWriter,
    /// Barriers behind a tracked packet that have found no slot yet. They go before all else.
    pub trailing_barriers: TrailingBarriers,
    record_cache: RecordCache,
    pub tracker: SharedTracker,
    counter: Arc<OnceLock<CompletionCounter>>,
    /// Whether a marker of the next packet belongs to a plugin with `NEEDS_COMPLETION_COUNT`.
    is_count_requested: bool,
    executor: Arc<CompletionExecutor>,
}

impl PacketSubmitter {
    pub fn new(
        writer: RingWriter,
        tracker: SharedTracker,
        counter: Arc<OnceLock<CompletionCounter>>,
        executor: Arc<CompletionExecutor>,
    ) -> Self {
        Self {
            writer,
            trailing_barriers: TrailingBarriers::new(),
            record_cache: RecordCache::default(),
            tracker,
            counter,
            is_count_requested: false,
            executor,
        }
    }

    /// Reserves everything that the next packet needs, so that its markers may fire.
    #[inline(always)]
    pub fn reserve_resources(
        &mut self,
        is_tracked: bool,
        has_barrier_bit: impl FnOnce() -> bool,
    ) -> Result<(), StallReason> {
        if self.record_cache.has_deferred && has_barrier_bit() {
            self.write_deferred_decrements()?;
        }
        if is_tracked
            // SAFETY: `self` keeps the tracker alive for as long as `record_cache`.
            && !unsafe { expect_tracker(&self.tracker).refill_record_cache(&mut self.record_cache) }
        {
            return Err(StallReason::SignalPoolExhausted);
        }
        if self.writer.has_slot() { Ok(()) } else { Err(StallReason::RingFull) }
    }

    #[inline(never)]
    fn write_deferred_decrements(&mut self) -> Result<(), StallReason> {
        expect_tracker(&self.tracker)
            .flush_deferred(&mut self.record_cache, &mut self.trailing_barriers)
            .ok_or(StallReason::SignalPoolExhausted)?;
        self.write_trailing_barriers().ok_or(StallReason::RingFull)
    }

    /// Writes a packet with its hooks. The caller has called [`Self::reserve_resources`].
    #[inline(always)]
    pub fn write_annotated(&mut self, packet: &Packet, note: &Note, hooks: &mut BatchHooks) {
        // SAFETY: a list gives each hook once, and a note's kernel is valid while its batch is in
        // the chain.
        unsafe {
            hooks.markers.drain_list(note.markers, |hook| self.fire_marker(hook));
            if note.completions == 0 {
                self.write_untracked(packet);
            } else {
                hooks
                    .completions
                    .drain_list(note.completions, |hook| self.record_cache.add_hook(hook));
                self.write_tracked(packet, note);
            }
        }
    }

    /// The caller has called [`Self::reserve_resources`].
    pub fn write_item(&mut self, item: BacklogItem) {
        // SAFETY: the item is dropped next, and keeps its kernel valid until then.
        unsafe {
            match item {
                BacklogItem::Packet(packet) => self.write_untracked(&packet),
                BacklogItem::Marker(mut hook) => self.fire_marker(&mut hook),
                BacklogItem::LoneMarker(marker) => self.writer.fire_lone_marker(&marker),
                BacklogItem::Completion(mut hook) => self.record_cache.add_hook(&mut hook),
                BacklogItem::Tracked(packet, note, _kernel) => self.write_tracked(&packet, &note),
            }
        }
    }

    /// # Safety
    /// `hook` is only dropped after this.
    #[inline(always)]
    unsafe fn fire_marker(&mut self, hook: &mut MarkerHook) {
        if let MarkerHook::Plugin(callback) = hook {
            self.is_count_requested |= callback.plugin().needs & NEEDS_COMPLETION_COUNT != 0;
        }
        // SAFETY: `hook` is not called again.
        unsafe { self.writer.fire_marker_hook(hook) };
    }

    /// Counts `packet` if its markers have requested that and it has no signal of its own. Returns
    /// the counting signal if so.
    #[inline(always)]
    fn count_packet(&mut self, packet: &Packet) -> Option<Signal> {
        let is_counted = std::mem::take(&mut self.is_count_requested)
            && packet.completion_signal() == Some(Signal::NONE);
        if is_counted { self.counter.get().map(CompletionCounter::count_packet) } else { None }
    }

    #[inline(always)]
    fn write_untracked(&mut self, packet: &Packet) {
        if let Some(signal) = self.count_packet(packet) {
            // SAFETY: a marker has just fired, which happens only when its packet has a slot.
            return unsafe {
                self.writer.publish_with_overrides(packet, Some((packet.header(), signal)))
            };
        }
        if self.tracker.get().is_some()
            && packet.completion_signal().is_some_and(|signal| signal.is_some())
        {
            return self.write_untracked_with_signal(packet);
        }
        self.writer.try_write_packet(packet);
    }

    /// A packet that shares the signal of a running in-place packet is tracked with no callback, so
    /// that it does not overwrite that packet's ticks.
    #[inline(never)]
    fn write_untracked_with_signal(&mut self, packet: &Packet) {
        let signal = packet.completion_signal().unwrap_or_default();
        let tracker = expect_tracker(&self.tracker);
        if tracker.application_signals.prepare_untracked(signal) {
            // SAFETY: `self` keeps the tracker alive, the note has no kernel, `prepare_untracked`
            // has found `signal` live, and the caller has reserved a slot.
            unsafe {
                if tracker.refill_record_cache(&mut self.record_cache) {
                    return self.write_tracked(packet, &Note::EMPTY);
                }
                if let Some(pooled) = tracker.defer_without_record(&mut self.record_cache, packet) {
                    return self
                        .writer
                        .publish_with_overrides(packet, Some((packet.header(), pooled)));
                }
            }
        }
        self.writer.try_write_packet(packet);
    }

    /// # Safety
    /// The note's kernel is null or valid, and the caller has called [`Self::reserve_resources`].
    #[inline(always)]
    unsafe fn write_tracked(&mut self, packet: &Packet, note: &Note) {
        if self.count_packet(packet).is_some() {
            self.record_cache.count_next_completion();
        }
        let (tracker, id) = (expect_tracker(&self.tracker), self.writer.next_id());
        // SAFETY: `note.kernel` is null or valid.
        let overrides = unsafe {
            tracker.track_packet(
                &self.executor,
                &mut self.record_cache,
                (packet, note),
                id,
                &mut self.trailing_barriers,
            )
        };
        // SAFETY: the caller has reserved a slot.
        unsafe { self.writer.publish_with_overrides(packet, Some(overrides)) };
        if !self.trailing_barriers.is_empty() {
            self.write_trailing_barriers();
        }
    }

    /// True once there are none left.
    #[inline(never)]
    pub fn write_trailing_barriers(&mut self) -> bool {
        let written = self
            .trailing_barriers
            .iter()
            .take_while(|packet| self.writer.try_write_packet(packet))
            .count();
        self.trailing_barriers.drain(..written);
        self.trailing_barriers.is_empty()
    }
}

#[inline]
fn expect_tracker(shared: &SharedTracker) -> &CompletionTracker {
    shared.get().expect("only a plugin that needs completions can ask for one")
}
