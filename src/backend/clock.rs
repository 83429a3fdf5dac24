//! The host's clock.

use std::time::{Duration, Instant};

/// `CLOCK_BOOTTIME` in nanoseconds, which the driver gives ROCr too.
pub fn read_boot_time() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_BOOTTIME, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Returns the part of `elapsed` that counts toward a timeout, for a thread that slept for up to
/// `interval` of it. A process cannot see that it was stopped, but its timers expire late.
pub fn exclude_stopped_time(elapsed: Duration, interval: Duration) -> Duration {
    /// An elapsed time that exceeds its interval by more than this includes a stop.
    const MAX_DELAY: Duration = Duration::from_millis(100);
    /// What such an elapsed time counts as, so that a timeout also expires where every timer is
    /// late.
    const LATE_INTERVAL_DURATION: Duration = Duration::from_millis(10);
    if elapsed <= interval.saturating_add(MAX_DELAY) { elapsed } else { LATE_INTERVAL_DURATION }
}

/// Measures the iterations of a polling loop, less the time for which the process was stopped.
pub struct Stopwatch(Instant);

impl Stopwatch {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    /// Returns the time since the last call, during which the thread slept for up to `interval`.
    pub fn measure_interval(&mut self, interval: Duration) -> Duration {
        let start = std::mem::replace(&mut self.0, Instant::now());
        exclude_stopped_time(self.0 - start, interval)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delayed_interval_counts_and_process_stop_does_not() {
        let count_millis =
            |elapsed| exclude_stopped_time(Duration::from_millis(elapsed), Duration::from_secs(1));
        assert_eq!(
            [400, 1100, 1101, 60_000].map(|elapsed| count_millis(elapsed).as_millis()),
            [400, 1100, 10, 10]
        );
    }
}
