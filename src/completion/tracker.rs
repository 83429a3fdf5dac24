//! The submitter's side of completions: gives a packet its pooled signal, and its trailing
//! barriers.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use crossbeam_utils::CachePadded;
use smallvec::SmallVec;

use super::application_signals::{ApplicationSignals, DeferredDecrement};
use super::record_pool::{PREFETCH_DISTANCE, RecordHandle, RecordPool, SignalMode};
use super::{BufferPool, CompletionExecutor, CompletionHook, CompletionPoller};
use crate::abi::{Note, RawAgent, RawQueue};
use crate::aql::{Barrier, FenceScope, Header, Kind, Packet, Signal};
use crate::backend::{Backend, SignalCell};
use crate::registry::{KernelRegistry, PluginKeepAliveList};
use crate::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use crate::sync::{DuplexEndpoint, Mutex, create_duplex_channel, ignore_poison};

/// The submitter's records.
#[derive(Default)]
pub struct RecordCache {
    /// The front record is for the next packet.
    ready: VecDeque<RecordHandle>,
    /// Taken from the tracker at the first use.
    channel: Option<DuplexEndpoint<RecordHandle>>,
    /// The process's count of unloads at the last [`Self::release_unloaded_kernels`].
    unload_count: u64,
    /// Whether a decrement has been deferred since the last packet with the barrier bit.
    pub has_deferred: bool,
}

impl RecordCache {
    /// Attaches `hook` to the next packet. The caller has called
    /// [`CompletionTracker::refill_record_cache`].
    ///
    /// # Safety
    /// After this call, the source is only dropped.
    #[inline(always)]
    pub unsafe fn add_hook(&mut self, hook: &mut CompletionHook) {
        // SAFETY: the caller only drops `hook` after this call.
        unsafe {
            self.ready.front_mut().expect("the record cache has been refilled").add_hook(hook)
        };
    }

    /// A free record keeps its last code object. It may not be used for thousands of packets, so
    /// without this each could keep a different unloaded one.
    #[inline(never)]
    fn release_unloaded_kernels(&mut self, kernels: &KernelRegistry) {
        let unload_count = kernels.count_unloads();
        if std::mem::replace(&mut self.unload_count, unload_count) != unload_count {
            self.ready.extend(std::iter::from_fn(|| self.channel.as_mut()?.receive()));
            self.ready.iter_mut().for_each(|record| record.release_unloaded_kernel());
        }
    }

    /// Has the next packet's completion added to [`CompletionTracker::counted_completions`].
    #[inline(always)]
    pub fn count_next_completion(&mut self) {
        self.ready.front_mut().expect("the record cache has been refilled").is_counted = true;
    }
}

/// The barriers that must follow a tracked packet.
pub type TrailingBarriers = SmallVec<Packet, 3>;

static NEXT_TRACKER_ID: AtomicUsize = AtomicUsize::new(0);

pub struct CompletionTracker {
    pub(super) id: usize,
    pub(super) pool: RecordPool,
    submitter_endpoint: Mutex<Option<DuplexEndpoint<RecordHandle>>>,
    pub(super) queue: Arc<RawQueue>,
    pub(super) agent: &'static RawAgent,
    pub buffers: Arc<BufferPool>,
    pub(super) backend: Arc<dyn Backend>,
    pub application_signals: Arc<ApplicationSignals>,
    kernels: Arc<KernelRegistry>,
    /// The packets of [`Self::defer_without_record`] whose pooled signals have not been reused,
    /// oldest first.
    recordless_packets: std::sync::Mutex<VecDeque<DeferredDecrement>>,
    /// Wakes the poller through an interrupt. A shared ring, which outlives the queue, gets none.
    pub(super) wake_up_signal: Signal,
    pub(super) is_closed: AtomicBool,
    /// For the queue's [`CompletionCounter`](crate::completion::CompletionCounter).
    pub counted_completions: CachePadded<AtomicU64>,
    /// Last, so that they outlive the callbacks in the pool.
    _plugins: PluginKeepAliveList,
}

impl CompletionTracker {
    /// Tracks up to `capacity` packets at a time. `None` if the backend has no memory for that.
    pub fn start(
        executor: &CompletionExecutor,
        (application_signals, kernels): (Arc<ApplicationSignals>, Arc<KernelRegistry>),
        queue: Arc<RawQueue>,
        buffers: Arc<BufferPool>,
        wake_up_signal: Signal,
        capacity: usize,
        plugins: PluginKeepAliveList,
    ) -> Option<Arc<Self>> {
        let agent = queue.agent();
        let pool = RecordPool::new(executor.backend(), capacity)?;
        let [submitter_endpoint, poller_endpoint] = create_duplex_channel(capacity);
        let tracker = Arc::new(Self {
            id: NEXT_TRACKER_ID.fetch_add(1, Ordering::Relaxed),
            pool,
            submitter_endpoint: Mutex::new(Some(submitter_endpoint)),
            queue,
            agent,
            buffers,
            backend: Arc::clone(executor.backend()),
            application_signals,
            kernels,
            recordless_packets: Default::default(),
            wake_up_signal,
            is_closed: AtomicBool::new(false),
            counted_completions: AtomicU64::new(0).into(),
            _plugins: plugins,
        });
        executor.register_poller(CompletionPoller::new(Arc::clone(&tracker), poller_endpoint));
        Some(tracker)
    }

    /// Adds free records to `record handles`. Returns false if it stays empty, because callbacks
    /// are behind (rule 8).
    ///
    /// # Safety
    /// The caller keeps the tracker alive for as long as it has record handles.
    #[inline(always)]
    pub unsafe fn refill_record_cache(&self, record_cache: &mut RecordCache) -> bool {
        let channel = record_cache.channel.get_or_insert_with(|| self.take_submitter_endpoint());
        while record_cache.ready.len() < PREFETCH_DISTANCE {
            // SAFETY: the caller keeps the tracker alive, and only the owner of the submitter's
            // endpoint gets here.
            let Some(record) = channel.receive().or_else(|| unsafe { self.pool.allocate_record() })
            else {
                return !record_cache.ready.is_empty();
            };
            record.prefetch();
            record_cache.ready.push_back(record);
        }
        true
    }

    #[cold]
    fn take_submitter_endpoint(&self) -> DuplexEndpoint<RecordHandle> {
        self.submitter_endpoint.lock().take().expect("a tracker serves one submitter")
    }

    /// Sends the next record to the poller. Returns the header and the signal that the packet is to
    /// have, and adds to `trailing_barriers`.
    ///
    /// # Safety
    /// The note's kernel is null or valid.
    #[inline(always)]
    pub unsafe fn track_packet(
        &self,
        executor: &CompletionExecutor,
        record_cache: &mut RecordCache,
        (packet, note): (&Packet, &Note),
        packet_id: u64,
        trailing_barriers: &mut TrailingBarriers,
    ) -> (Header, Signal) {
        let (mut record, channel) = record_cache
            .ready
            .pop_front()
            .zip(record_cache.channel.as_mut())
            .expect("the record cache has been refilled");
        // SAFETY: `note.kernel` is null or valid.
        let has_new_code_object = unsafe { record.set_packet(packet, note, packet_id) };
        let (header, application_signal) =
            (packet.header(), packet.completion_signal().unwrap_or_default());
        let mut signal = record.signal().handle();
        record.signal().end_ticks.store(0, Ordering::Relaxed);
        record.signal().value.store(1 + i64::from(record.blocks_queue), Ordering::Relaxed);

        // The host is about to read what the packet wrote, and has written what it reads.
        let mut fenced = header;
        if record.blocks_queue || record.has_buffers {
            fenced.set_release(FenceScope::System);
        }
        if record.has_buffers {
            fenced.set_acquire(FenceScope::System);
        }
        if record.blocks_queue {
            self.add_blocking_barriers(packet, signal, trailing_barriers);
        }
        if application_signal.is_some() {
            record.signal_mode = self.attach_signal(&record, trailing_barriers);
            record_cache.has_deferred |= record.signal_mode == SignalMode::Deferred;
            if record.signal_mode == SignalMode::InPlace {
                signal = application_signal;
            }
        }

        channel.send(record);
        executor.ensure_polling();
        if packet_id.is_multiple_of(256) && channel.outgoing_count() > self.pool.capacity() / 4 {
            executor.wake();
        }
        if has_new_code_object {
            record_cache.release_unloaded_kernels(&self.kernels);
        }
        (fenced, signal)
    }

    #[inline(never)]
    fn add_blocking_barriers(
        &self,
        packet: &Packet,
        pooled: Signal,
        trailing_barriers: &mut TrailingBarriers,
    ) {
        let mut wake_up =
            Barrier { completion_signal: self.wake_up_signal, ..Barrier::after_earlier_packets() };
        // A barrier packet already delays the next packet. The barrier bit would add a wait for
        // earlier kernels, which may be waiting for later ones.
        if matches!(packet.kind(), Kind::BarrierAnd(_)) {
            wake_up.header.set_barrier(packet.header().barrier());
        }
        let completion_signal = self.pool.get_barrier_counter().handle();
        let wait = Barrier { completion_signal, ..Barrier::all([pooled]) };
        let wait = Barrier { header: wait.header.with_acquire(FenceScope::System), ..wait };
        trailing_barriers.extend([wake_up, wait].map(Packet::from));
    }

    /// Arranges for the completion of the signal that the record's packet came with.
    #[inline(never)]
    fn attach_signal(
        &self,
        record: &RecordHandle,
        trailing_barriers: &mut TrailingBarriers,
    ) -> SignalMode {
        let (signal, pooled) = (record.get_application_signal(), record.signal().handle());
        let decrement =
            DeferredDecrement { signal, pooled, release: record.packet.header().release() };
        // The host never accesses an invalid handle. Hardware faults on the barrier that has it.
        let is_valid = self.backend.is_user_signal(signal);
        // SAFETY: `signal` is accessed only if it is live, and its destruction calls `remove`. The
        // poller forwards and detaches `pooled` before it recycles the record.
        unsafe {
            // Ticks may be written before the release fence that makes buffers readable.
            if is_valid
                && !record.blocks_queue
                && !record.has_buffers
                && self.application_signals.try_attach_in_place(signal, pooled)
            {
                return SignalMode::InPlace;
            }
            // A barrier would overwrite the ticks of an in-place packet. The host's decrement
            // writes none.
            let has_conflict = self.application_signals.redirect_ticks(signal, pooled);
            if !is_valid || (record.blocks_queue && !has_conflict) {
                if is_valid {
                    self.application_signals.record_barrier(signal);
                }
                trailing_barriers.push(decrement.to_barrier());
                return SignalMode::Pooled;
            }
            self.application_signals.defer_decrement(self.id, decrement);
        }
        SignalMode::Deferred
    }

    /// Defers the decrement of an untracked `packet` while no record is free, so that the packet
    /// neither waits nor overwrites the ticks of an in-place packet. Returns the signal that
    /// replaces the packet's own, or `None` if the backend has no memory for one.
    ///
    /// # Safety
    /// The completion signal of `packet` is live.
    #[cold]
    pub unsafe fn defer_without_record(
        &self,
        record_cache: &mut RecordCache,
        packet: &Packet,
    ) -> Option<Signal> {
        let signal = packet.completion_signal()?;
        let pooled =
            self.take_completed_recordless_signal().or_else(|| self.pool.create_signal())?;
        pooled.end_ticks.store(0, Ordering::Relaxed);
        pooled.value.store(1, Ordering::Relaxed);
        let decrement = DeferredDecrement {
            signal,
            pooled: pooled.handle(),
            release: packet.header().release(),
        };
        // SAFETY: the destruction of `signal` calls `remove`. `pooled` lives as long as the pool,
        // and is forwarded and detached before its reuse.
        unsafe {
            self.application_signals.redirect_ticks(signal, decrement.pooled);
            self.application_signals.defer_decrement(self.id, decrement);
        }
        ignore_poison(self.recordless_packets.lock()).push_back(decrement);
        record_cache.has_deferred = true;
        Some(decrement.pooled)
    }

    fn take_completed_recordless_signal(&self) -> Option<&SignalCell> {
        let oldest = *ignore_poison(self.recordless_packets.lock()).front()?;
        // SAFETY: the pool owns the signal.
        let pooled = unsafe { SignalCell::from_handle(oldest.pooled) };
        if pooled.value.load(Ordering::Acquire) > 0 {
            return None;
        }
        ignore_poison(self.recordless_packets.lock()).pop_front();
        self.application_signals.forward_decrements();
        self.application_signals.detach_pooled_signal(oldest.signal, pooled);
        Some(pooled)
    }

    /// Call it before the pool is dropped.
    pub(super) fn detach_recordless_signals(&self) {
        let packets = std::mem::take(&mut *ignore_poison(self.recordless_packets.lock()));
        if !packets.is_empty() {
            self.application_signals.forward_decrements();
        }
        for DeferredDecrement { signal, pooled, .. } in packets {
            // SAFETY: the pool owns `pooled`.
            self.application_signals
                .detach_pooled_signal(signal, unsafe { SignalCell::from_handle(pooled) });
        }
    }

    /// Whether a packet of [`Self::defer_without_record`] may still write its pooled signal.
    pub(super) fn has_recordless_packets(&self) -> bool {
        !ignore_poison(self.recordless_packets.lock()).is_empty()
    }

    /// Adds a barrier to `trailing_barriers` for each deferred decrement. Call it ahead of a packet
    /// with the barrier bit, which waits for the same packets. False if that packet must wait on
    /// the host.
    pub fn flush_deferred(
        &self,
        record_cache: &mut RecordCache,
        trailing_barriers: &mut TrailingBarriers,
    ) -> bool {
        record_cache.has_deferred =
            !self.application_signals.take_deferred(self.id, trailing_barriers);
        !record_cache.has_deferred
    }

    /// No packet is tracked after this. Those that have completed still get their callbacks.
    pub fn close(&self, executor: &CompletionExecutor) {
        self.is_closed.store(true, Ordering::Release);
        executor.wake();
    }
}
