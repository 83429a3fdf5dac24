//! The hardware rings that exist, so that a plugin can ask for their indices at any time.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use super::CompletionCounter;
use crate::abi::{QueueIndices, RawQueue};
use crate::backend::HardwareQueue;
use crate::sync::Mutex;
use crate::sync::atomic::Ordering;

/// A ring is read only under the lock, and is removed before it is freed.
#[derive(Default)]
pub struct HardwareQueueRegistry(Mutex<HashMap<(u64, usize), HardwareQueueEntry>>);

struct HardwareQueueEntry {
    hardware: HardwareQueue,
    counter: Arc<OnceLock<CompletionCounter>>,
}

/// The shadows of a cooperative queue share its id, and a handle may be reused.
fn get_queue_key(queue: &RawQueue) -> (u64, usize) {
    (queue.id, queue.handle.addr())
}

impl HardwareQueueRegistry {
    /// # Safety
    /// The ring of `hardware` stays valid until [`Self::remove`] has returned.
    pub unsafe fn insert(
        &self,
        queue: &RawQueue,
        hardware: HardwareQueue,
        counter: Arc<OnceLock<CompletionCounter>>,
    ) {
        self.0.lock().insert(get_queue_key(queue), HardwareQueueEntry { hardware, counter });
    }

    pub fn remove(&self, queue: &RawQueue) {
        let Some(HardwareQueueEntry { hardware, counter }) =
            self.0.lock().remove(&get_queue_key(queue))
        else {
            return;
        };
        // A shared ring outlives the queue, and its packets may still decrement the signal.
        if hardware.is_shared && counter.get().is_some_and(|counter| counter.count_incomplete() > 0)
        {
            std::mem::forget(counter);
        }
    }

    pub fn count_incomplete(&self, queue: &RawQueue) -> Option<u64> {
        Some(self.0.lock().get(&get_queue_key(queue))?.counter.get()?.count_incomplete())
    }

    pub fn read_indices(&self, queue: &RawQueue) -> Option<QueueIndices> {
        self.0.lock().get(&get_queue_key(queue)).map(|entry| {
            let HardwareQueue { ring, is_shared, .. } = &entry.hardware;
            let read = ring.read_index().load(Ordering::Acquire);
            // Hardware may take a packet before the submitter has stored the write index.
            let write = ring.write_index().load(Ordering::Acquire).max(read);
            // Some GPUs move the read index only periodically, but clear each header as they go. In
            // a shared ring, a clear header may also be that of a packet still to come.
            let is_unread = |&id: &u64| *is_shared || ring.slot(id).is_published();
            QueueIndices { read: (read..write).find(is_unread).unwrap_or(write), write }
        })
    }
}
