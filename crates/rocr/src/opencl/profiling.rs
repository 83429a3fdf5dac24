//! Records the events that the runtime profiles only because of the agent's event callbacks.
//!
//! `clGetEventProfilingInfo` must fail for those events, as it does without aqlhook. An event can
//! outlive its command queue, so the queue's properties are read when the command is enqueued.

use std::sync::atomic::{AtomicBool, Ordering};

use aqlhook::sync::Mutex;
use rustc_hash::FxHashMap;

/// Maps each such event to its command queue.
///
/// Once the agent has given up its event callbacks, it no longer sees events being freed. An entry
/// is then stale if its handle has been reused, which a different queue reveals.
#[derive(Default)]
pub(super) struct ForcedProfiling {
    events: Mutex<FxHashMap<usize, usize>>,
    /// Written under the lock. An insertion happens before every later use of its event, so a
    /// relaxed load never reads false while that event is in the map.
    has_events: AtomicBool,
}

impl ForcedProfiling {
    /// Records that profiling is forced for `event` of `queue`, or with `None` that it is not.
    #[inline]
    pub fn set_forced(&self, event: usize, queue: Option<usize>) {
        if queue.is_some() || self.has_events.load(Ordering::Relaxed) {
            let mut events = self.events.lock();
            match queue {
                Some(queue) => events.insert(event, queue),
                None => events.remove(&event),
            };
            self.has_events.store(!events.is_empty(), Ordering::Relaxed);
        }
    }

    /// Removes the entries that would match a new queue with the handle `queue`.
    pub fn remove_queue(&self, queue: usize) {
        self.events.lock().retain(|_, event_queue| *event_queue != queue);
    }

    /// Returns the queue that was recorded for `event`.
    pub fn find_queue(&self, event: usize) -> Option<usize> {
        self.has_events.load(Ordering::Relaxed).then(|| self.events.lock().get(&event).copied())?
    }
}
