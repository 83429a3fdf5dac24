//! Tracks the progress of one queue between ticks.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use aqlhook::{Host, Queue, QueueIndices};

use crate::history::{PooledHistory, is_unloaded};
use crate::snapshot::{OutstandingWork, QueueSnapshot};

pub struct QueueMonitor {
    pub queue: Queue,
    history: Arc<PooledHistory>,
    completed_ids: BTreeSet<u64>,
    /// The indices at the last tick, and the number of packets in flight if that tick took a
    /// snapshot.
    last_sample: Option<(QueueIndices, Option<usize>)>,
    outstanding: Option<OutstandingWork>,
    /// The running time at which the queue last advanced or was idle.
    pub last_progress_time: u64,
    /// The packet id and start time of the stall that has been reported.
    reported_stall: Option<(u64, u64)>,
    /// After an error, or `hsa_queue_inactivate`, no progress is expected.
    pub is_stopped: bool,
}

impl QueueMonitor {
    pub fn new(queue: &Queue, history: Arc<PooledHistory>) -> Self {
        Self {
            queue: queue.clone(),
            history,
            completed_ids: BTreeSet::new(),
            last_sample: None,
            outstanding: None,
            last_progress_time: 0,
            reported_stall: None,
            is_stopped: false,
        }
    }

    pub fn take_snapshot(
        &mut self,
        host: &Host,
        context_packet_count: usize,
    ) -> Option<QueueSnapshot> {
        QueueSnapshot::capture(
            host,
            &self.queue,
            &self.history,
            &mut self.completed_ids,
            context_packet_count,
        )
    }

    /// Drops the references to unloaded kernels. A kernel with an incomplete launch may be about to
    /// fault, so it is retained for its argument metadata until a later call.
    pub fn release_unloaded_kernels(&mut self, host: &Host) {
        let mut kernels = self.history.list_retained_kernels();
        kernels.retain(|kernel| is_unloaded(host, kernel));
        if !kernels.is_empty()
            && let Some(snapshot) = self.take_snapshot(host, 0)
        {
            kernels.retain(|kernel| !snapshot.has_incomplete_launch(kernel));
        }
        for kernel in &kernels {
            self.history.release_kernel(kernel);
        }
    }

    /// Returns how long a reported stall has lasted, if it has just ended.
    pub fn update_progress(&mut self, host: &Host, now: u64) -> Option<Duration> {
        let indices = host.queue_indices(&self.queue).filter(|_| !self.is_stopped)?;
        let (last_indices, last_pending_count) = self.last_sample.unzip();
        let has_advanced = last_indices.is_none_or(|last| last.read != indices.read);
        let was_idle = self.outstanding.is_none();
        // The two common cases need no snapshot, whose lock could block the launching thread.
        let is_progressing =
            has_advanced && indices.read < indices.write && self.reported_stall.is_none();
        let is_still_idle = was_idle && last_indices == Some(indices);

        let mut pending_count = None;
        if is_progressing {
            self.outstanding = Some(OutstandingWork { packet_id: indices.read, is_certain: true });
        } else if !is_still_idle {
            let snapshot = self.take_snapshot(host, 0)?;
            // Each completion lowers one of the two terms.
            let in_flight_count =
                snapshot.entries.iter().filter(|entry| entry.is_in_flight()).count();
            pending_count = Some(in_flight_count + snapshot.running_count);
            self.outstanding = snapshot.find_outstanding_work();
        }
        let has_completed = pending_count
            .zip(last_pending_count.flatten())
            .is_some_and(|(current, previous)| current < previous);
        if has_advanced || has_completed || was_idle {
            self.last_progress_time = now;
        }
        self.last_sample = Some((indices, pending_count));

        let blocking_id = self.outstanding.map(|outstanding| outstanding.packet_id);
        let (_, start_time) = self.reported_stall.take_if(|(id, _)| blocking_id != Some(*id))?;
        Some(Duration::from_nanos(now.saturating_sub(start_time)))
    }

    /// Whether the queue has made no progress for `timeout`, in a stall that has not been reported.
    pub fn has_timed_out(&self, now: u64, timeout: Duration) -> bool {
        let is_unreported =
            self.outstanding.is_some() && self.reported_stall.is_none() && !self.is_stopped;
        is_unreported
            && Duration::from_nanos(now.saturating_sub(self.last_progress_time)) >= timeout
    }

    pub fn is_still_stalled(&self, snapshot: &QueueSnapshot) -> bool {
        self.last_sample.is_some_and(|(indices, _)| indices.read == snapshot.indices.read)
            && snapshot.find_outstanding_work().is_some()
    }

    pub fn mark_reported(&mut self, snapshot: &QueueSnapshot) {
        self.reported_stall =
            snapshot.find_outstanding_work().map(|work| (work.packet_id, self.last_progress_time));
    }
}
