//! The FIFO queue of kernels that request exclusive use of a GPU or of the process.

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

use aqlhook::{Gate, Kernel};

/// A kernel that is ready to start, or has started.
pub struct WaitQueueEntry {
    pub queue_id: u64,
    pub gpu_index: u32,
    pub kernel: Kernel,
    /// `None` once the kernel may start. Dropping the `Gate` opens it.
    pub gate: Option<Gate>,
}

/// The first element of `requests` is the holder, whose kernel is running.
///
/// A pause opens the gates without notifying the plugin. Their requests remain until their kernels
/// complete, so requests enqueued after the pause still wait for them.
#[derive(Default)]
pub struct WaitQueue {
    requests: VecDeque<WaitQueueEntry>,
    /// The running time since which the holder has blocked another request.
    contended_since: u64,
    /// The `contended_since` of the last wait that [`WaitQueue::take_unreported_blocker`] has returned.
    reported_wait: Option<u64>,
}

impl WaitQueue {
    pub fn has_waiters(&self) -> bool {
        self.requests.len() > 1
    }

    pub fn enqueue_request(&mut self, request: WaitQueueEntry, now: u64) {
        if !self.has_waiters() {
            self.contended_since = now;
        }
        // The shadow queues of a cooperative queue share one ring, so this gate may lie between an
        // earlier gate and its kernel. The ring orders them; keeping this gate closed would
        // deadlock.
        let shares_ring = self.requests.iter().any(|earlier| earlier.queue_id == request.queue_id);
        let gate = request.gate.filter(|_| !shares_ring && !self.requests.is_empty());
        self.requests.push_back(WaitQueueEntry { gate, ..request });
    }

    /// Records that a launch of `queue_id` has completed, and that its burst has more launches.
    pub fn record_progress(&mut self, queue_id: u64, now: u64) {
        if self.requests.front().is_some_and(|holder| holder.queue_id == queue_id) {
            self.contended_since = now;
        }
    }

    /// Removes the request of `queue_id` at the end of its burst, unless it has already been
    /// removed.
    pub fn complete_request(&mut self, queue_id: u64, now: u64) {
        if let Some(index) = self.requests.iter().position(|request| request.queue_id == queue_id) {
            self.remove_request(index, now);
        }
    }

    /// Removes the requests that match `should_cancel`, whose kernels may never complete.
    pub fn cancel_requests(&mut self, should_cancel: impl Fn(&WaitQueueEntry) -> bool, now: u64) {
        while let Some(index) = self.requests.iter().rposition(&should_cancel) {
            self.remove_request(index, now);
        }
    }

    /// Removes the holder if it has blocked other requests for `timeout`, and returns its kernel.
    pub fn evict_timed_out_holder(&mut self, now: u64, timeout: Duration) -> Option<Kernel> {
        self.has_blocked_for(now, timeout).then(|| self.remove_request(0, now))?
    }

    /// Returns the holder if it has blocked other requests for `timeout`, once per contention
    /// period.
    pub fn take_unreported_blocker(
        &mut self,
        now: u64,
        timeout: Duration,
    ) -> Option<&WaitQueueEntry> {
        let wait_start = Some(self.contended_since);
        if self.reported_wait == wait_start || !self.has_blocked_for(now, timeout) {
            return None;
        }
        self.reported_wait = wait_start;
        self.requests.front()
    }

    fn has_blocked_for(&self, now: u64, timeout: Duration) -> bool {
        let wait_time = Duration::from_nanos(now.saturating_sub(self.contended_since));
        self.has_waiters() && wait_time >= timeout
    }

    fn remove_request(&mut self, index: usize, now: u64) -> Option<Kernel> {
        let removed = self.requests.remove(index)?;
        if let (0, Some(next)) = (index, self.requests.front_mut()) {
            (next.gate, self.contended_since) = (None, now);
        }
        Some(removed.kernel)
    }
}

impl fmt::Display for WaitQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.requests.iter().try_for_each(|WaitQueueEntry { queue_id, gpu_index, kernel, gate }| {
            let state = if gate.is_some() { "waits" } else { "runs" };
            writeln!(f, "queue {queue_id} on GPU {gpu_index} {state}: {kernel}")
        })
    }
}
