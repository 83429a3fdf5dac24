//! Counts a queue's incomplete packets, with one signal and no added packet.
//!
//! The submitter gives the signal to a counted packet at the last moment, and only if no plugin
//! awaits it, so no plugin reads the shared timestamps. An awaited packet has a pooled signal
//! instead, and the tracker counts its completion.

use std::sync::{Arc, OnceLock};

use super::CompletionTracker;
use crate::aql::Signal;
use crate::backend::{Backend, PooledSignal};
use crate::sync::atomic::{AtomicU64, Ordering};

pub struct CompletionCounter {
    /// Hardware decrements it from 0.
    signal: PooledSignal,
    /// Only the submitter writes it, before it publishes the packet.
    submitted_count: AtomicU64,
    tracker: Arc<OnceLock<Arc<CompletionTracker>>>,
}

impl CompletionCounter {
    /// `None` if the backend has no memory for the signal.
    pub fn new(
        backend: &Arc<dyn Backend>,
        tracker: Arc<OnceLock<Arc<CompletionTracker>>>,
    ) -> Option<Self> {
        Some(Self {
            signal: PooledSignal::new(backend)?,
            submitted_count: AtomicU64::new(0),
            tracker,
        })
    }

    /// Counts the packet that the submitter publishes next, and returns the signal for it.
    #[inline(always)]
    pub fn count_packet(&self) -> Signal {
        let count = self.submitted_count.load(Ordering::Relaxed);
        self.submitted_count.store(count + 1, Ordering::Relaxed);
        self.signal.get_cell().handle()
    }

    pub fn count_incomplete(&self) -> u64 {
        // Completions first: each one acquires the `submitted_count` that includes its packet.
        let signalled_count = self.signal.get_cell().value.load(Ordering::Acquire).unsigned_abs();
        let tracked_count = (self.tracker.get())
            .map_or(0, |tracker| tracker.counted_completions.load(Ordering::Acquire));
        self.submitted_count.load(Ordering::Relaxed).saturating_sub(signalled_count + tracked_count)
    }
}
