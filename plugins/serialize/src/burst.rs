//! A burst: consecutive launches of one kernel on a queue, which share one acquisition of the GPU.

use std::sync::Arc;
#[cfg(not(aqlhook_loom))]
use std::sync::atomic::{AtomicU32, Ordering};

use aqlhook::Dispatch;
#[cfg(aqlhook_loom)]
use aqlhook::loom::sync::atomic::{AtomicU32, Ordering};

/// The number of incomplete launches in a burst. At 0 the burst has ended and no launch can join
/// it. Increments and decrements are atomic, so exactly one completion observes the transition to
/// 0.
#[derive(Clone)]
pub struct PendingLaunchCount(Arc<AtomicU32>);

impl PendingLaunchCount {
    /// Returns true for the last launch of the burst.
    pub fn decrement(&self) -> bool {
        self.0.fetch_sub(1, Ordering::Relaxed) == 1
    }
}

pub struct Burst {
    pub pending_launches: PendingLaunchCount,
    kernel_object: u64,
    first_index: u64,
    launch_count: u64,
}

impl Burst {
    pub fn new(first: &Dispatch<'_>) -> Self {
        Self {
            pending_launches: PendingLaunchCount(Arc::new(AtomicU32::new(1))),
            kernel_object: first.kernel_object(),
            first_index: first.index(),
            launch_count: 1,
        }
    }

    /// Adds `next` if it launches the same kernel, has no dependency, and the burst is still
    /// running and shorter than `max_length`.
    pub fn try_add_launch(&mut self, next: &Dispatch<'_>, max_length: u32) -> bool {
        let increment = |pending_count| (pending_count > 0).then_some(pending_count + 1);
        let is_admitted = self.launch_count < max_length.into()
            // Compare indices, because a filter or a pause may hide a barrier between the launches.
            && next.index() == self.first_index + self.launch_count
            && next.kernel_object() == self.kernel_object
            && !next.dependency_signal().is_some()
            && self.pending_launches.0.try_update(Ordering::Relaxed, Ordering::Relaxed, increment).is_ok();
        self.launch_count += u64::from(is_admitted);
        is_admitted
    }
}
