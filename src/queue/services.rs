//! Starts the services that a queue's plugins need, each when the first one asks.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::submitter::SharedTracker;
use crate::abi::{NEEDS_COMPLETION, NEEDS_COMPLETION_COUNT, NEEDS_KERNELS, NEEDS_ORIGIN, RawQueue};
use crate::aql::Signal;
use crate::backend::{Job, RingView};
use crate::chain::Annotator;
use crate::completion::{BufferPool, CompletionCounter, CompletionTracker};
use crate::registry::{
    KernelCache, Origin, OriginTable, PluginKeepAliveList, PluginState, get_thread_id,
};
use crate::shared_state::SharedState;
use crate::sync::atomic::Ordering;
use crate::sync::{Mutex, ignore_poison};

pub(super) struct QueueServices {
    pub shared_state: Arc<SharedState>,
    pub raw_queue: Arc<RawQueue>,
    pub shadow_ring: RingView,
    /// See [`CompletionTracker::start`].
    pub wake_up_signal: Signal,
    pub max_tracked_packets: usize,
    pub tracker: SharedTracker,
    pub counter: Arc<OnceLock<CompletionCounter>>,
    pub origins: OnceLock<Arc<OriginTable>>,
    /// The plugins that need origins.
    pub origin_subscribers: OriginSubscribers,
    /// Held while the tracker is started.
    pub tracker_init_lock: Mutex<()>,
    pub plugins: PluginKeepAliveList,
}

impl QueueServices {
    /// `None` if the backend has no memory for them. `resume_job` drains the queue.
    pub fn start_for_plugin(
        &self,
        plugin: &Arc<PluginState>,
        resume_job: &Arc<Job>,
    ) -> Option<Annotator> {
        ignore_poison(self.plugins.lock()).push(Arc::clone(plugin));
        let needs = plugin.needs;
        let (mut annotator, backend) = (Annotator::default(), &self.shared_state.backend);
        if needs & NEEDS_KERNELS != 0 {
            annotator.kernels =
                Some((KernelCache::new(&self.shared_state.kernels), Arc::clone(backend)));
        }
        if needs & NEEDS_ORIGIN != 0 {
            self.origin_subscribers.add(plugin);
            annotator.origins = Some(Arc::clone(
                self.origins.get_or_init(|| Arc::new(OriginTable::new(self.shadow_ring.size()))),
            ));
        }
        if needs & NEEDS_COMPLETION != 0 {
            let _init_guard = self.tracker_init_lock.lock();
            if self.tracker.get().is_none() {
                let buffers = BufferPool::new(
                    Arc::clone(backend),
                    self.raw_queue.agent(),
                    Arc::clone(resume_job),
                );
                let queue = Arc::clone(&self.raw_queue);
                let _ = self.tracker.set(CompletionTracker::start(
                    &self.shared_state.executor,
                    (
                        Arc::clone(&self.shared_state.application_signals),
                        Arc::clone(&self.shared_state.kernels),
                    ),
                    queue,
                    buffers,
                    self.wake_up_signal,
                    self.max_tracked_packets,
                    Arc::clone(&self.plugins),
                )?);
            }
            annotator.buffers = self.tracker.get().map(|tracker| Arc::clone(&tracker.buffers));
        }
        if needs & NEEDS_COMPLETION_COUNT != 0 && self.counter.get().is_none() {
            let tracker = Arc::clone(&self.tracker);
            let _ = self.counter.set(CompletionCounter::new(backend, tracker)?);
        }
        Some(annotator)
    }

    /// Records the thread that has reserved `indices`, if an enabled plugin needs origins.
    #[inline(always)]
    pub fn record_reservation(&self, get_thread: impl FnOnce() -> u32, indices: Range<u64>) {
        if let Some(origins) =
            self.origins.get().filter(|_| self.origin_subscribers.is_any_active())
        {
            let read_index = self.shadow_ring.read_index().load(Ordering::Acquire);
            origins.record_reservation(read_index, indices, get_thread());
        }
    }

    /// Records the thread that rang for the packets up to `last`, if an enabled plugin needs
    /// origins.
    #[inline(always)]
    pub fn record_doorbell(&self, last: u64) {
        if let Some(origins) =
            self.origins.get().filter(|_| self.origin_subscribers.is_any_active())
        {
            self.record_origin_now(origins, last, get_thread_id());
        }
    }

    #[inline]
    pub fn record_origin(&self, origin: Origin, last: u64) {
        if let Some(origins) = self.origins.get() {
            origins.record_origin(
                self.shadow_ring.read_index().load(Ordering::Relaxed),
                last,
                origin,
            );
        }
    }

    /// A GPU has rung, for all published packets.
    pub fn record_device_doorbell(&self) {
        if let Some(origins) = self.origins.get() {
            self.record_origin_now(origins, u64::MAX, 0);
        }
    }

    #[inline(never)]
    fn record_origin_now(&self, origins: &OriginTable, last: u64, thread: u32) {
        let first = self.shadow_ring.read_index().load(Ordering::Relaxed);
        let end = self
            .shadow_ring
            .write_index()
            .load(Ordering::Relaxed)
            .min(first + self.shadow_ring.size());
        // The doorbell's value is only a hint; the drain does not rely on it.
        let last = last.min(end.saturating_sub(1));
        if thread != 0 || origins.find_origin(last).is_none() {
            origins.record_origin(
                first,
                last,
                Origin { thread, time: self.shared_state.backend.read_fast_clock() },
            );
        }
    }
}

/// A list that only grows, and that doorbells read with no lock.
#[derive(Default)]
pub(super) struct OriginSubscribers(OnceLock<Box<(Arc<PluginState>, Self)>>);

impl OriginSubscribers {
    fn add(&self, plugin: &Arc<PluginState>) {
        if self.0.set(Box::new((Arc::clone(plugin), Self::default()))).is_err() {
            self.0.wait().1.add(plugin);
        }
    }

    #[inline(always)]
    fn is_any_active(&self) -> bool {
        std::iter::successors(self.0.get(), |link| link.1.0.get()).any(|link| link.0.is_active())
    }
}
