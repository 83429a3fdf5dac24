//! Waits until published packets have reached hardware, for what must be ordered behind them.
//!
//! It polls, so that the drain and the submitter pay nothing for it.

use std::time::{Duration, Instant};

use super::{ShadowQueue, get_current_queue};
use crate::sync::atomic::Ordering;
use crate::sync::{CellGuard, sleep};

const MIN_POLL_INTERVAL: Duration = Duration::from_micros(20);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// How long a thread waits if the queue may be waiting for it: in a handler, or ROCr's async one.
const FORWARD_TIMEOUT: Duration = Duration::from_secs(5);

impl ShadowQueue {
    /// Returns once the hardware doorbell has been rung for every packet published so far, or the
    /// queue is closed. For one of its own handlers, that is what the chain has written.
    ///
    /// Returns false after [`FORWARD_TIMEOUT`] if the queue may be waiting for this thread.
    ///
    /// # Safety
    /// The queue is not destroyed meanwhile.
    pub unsafe fn wait_until_forwarded(&self) -> bool {
        if self.is_current_queue() {
            return self.poll_until(|| self.sink.try_refill());
        }
        let ring = self.queue_services.shadow_ring;
        let load_read_index = || ring.read_index().load(Ordering::Acquire);
        let (first, reserved) = (load_read_index(), ring.write_index().load(Ordering::Relaxed));
        // Slots at the end may be reserved for later, by this very thread.
        let last = (first..reserved)
            .rev()
            .take(ring.size() as usize)
            .find(|&id| ring.slot(id).is_published());
        let end = last.map_or(first, |last| last + 1);

        let mut index_when_all_read = None;
        self.poll_until(|| {
            // The drain takes more only when all before has gone to hardware. This ends the wait on
            // a queue that other threads keep busy.
            let read_index = load_read_index();
            read_index >= reserved && *index_when_all_read.get_or_insert(read_index) < read_index
                || self.is_forwarded_up_to(end)
        })
    }

    fn is_forwarded_up_to(&self, end: u64) -> bool {
        let Some(guard) = self.drain_lock.try_lock() else { return false };
        // SAFETY: this thread holds the drain lock.
        let is_processed = self.drain_state.with_mut(|drain| unsafe {
            (*drain).reader.is_empty() && (*drain).reader.next_index() >= end
        });
        let is_idle = is_processed && {
            // It may refill, and so run marker handlers.
            let _queue_guard = CellGuard::new(get_current_queue(), std::ptr::from_ref(self).cast());
            self.sink.try_refill()
        };
        self.drain_lock.force_unlock(guard);
        // For the doorbells that came meanwhile, and for packets that have had none.
        self.handle_doorbell();
        is_idle
    }

    fn poll_until(&self, mut is_done: impl FnMut() -> bool) -> bool {
        let deadline =
            (!get_current_queue().get().is_null()).then(|| Instant::now() + FORWARD_TIMEOUT);
        let mut interval = MIN_POLL_INTERVAL;
        while !self.drain_lock.is_closed() && !is_done() {
            if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                return false;
            }
            sleep(interval);
            interval = MAX_POLL_INTERVAL.min(interval * 2);
        }
        true
    }
}
