//! Estimates when a full ring will be half empty. A refill at that time keeps the GPU busy; the
//! wake-up barrier, which rule 2 relies on, completes only when the ring is empty.

use std::time::Duration;

/// If a ring takes longer than this to drain, letting it empty costs almost nothing.
const MAX_REFILL_DELAY: Duration = Duration::from_millis(50);

/// The last reading of a hardware ring's read index.
#[derive(Default)]
pub(super) struct DrainRateEstimator {
    read_index: u64,
    time: u64,
}

impl DrainRateEstimator {
    /// `None` unless hardware has consumed enough packets for an estimate, so a stalled queue is
    /// not polled.
    pub fn estimate_half_drain_time(
        &mut self,
        read_index: u64,
        slot_count: u64,
        now: impl Fn() -> u64,
    ) -> Option<Duration> {
        let consumed_count = Some(read_index.saturating_sub(self.read_index))
            .filter(|&count| count > slot_count / 4)?;
        let (time, previous_time) = (now(), self.time);
        *self = Self { read_index, time };
        let nanoseconds =
            time.saturating_sub(previous_time).saturating_mul(slot_count / 2) / consumed_count;
        Some(Duration::from_nanos(nanoseconds))
            .filter(|&delay| !delay.is_zero() && delay <= MAX_REFILL_DELAY)
    }
}
