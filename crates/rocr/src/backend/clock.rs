//! Estimates `CLOCK_BOOTTIME` from the processor's time-stamp counter (TSC).

use aqlhook::backend::read_boot_time;
use aqlhook::sync::thread_cell;

/// Like [`read_boot_time`] at half the cost, and within some tens of nanoseconds of it.
#[inline]
pub(super) fn estimate_boot_time() -> u64 {
    thread_cell! {
        fn thread_calibration() -> TscCalibration = TscCalibration::NONE;
    }
    // SAFETY: every x86-64 processor has the instruction.
    let read_counter = || unsafe { std::arch::x86_64::_rdtsc() };
    let (calibration, counter) = (thread_calibration(), read_counter());
    calibration.get().extrapolate_time(counter).unwrap_or_else(|| {
        std::hint::cold_path();
        let time = read_boot_time();
        calibration.set(calibration.get().with_sample(counter..read_counter(), time));
        time
    })
}

/// The longest extrapolation from a sample: about 0.2 ms.
const MAX_EXTRAPOLATION_TICKS: u64 = 1 << 19;
/// A sample that took more ticks than this was interrupted, and is discarded.
const MAX_SAMPLE_TICKS: u64 = 512;

/// One thread's last sample of both clocks. A TSC that jumps, stops or differs between processors
/// either exceeds `valid_ticks` or changes `rate`, and then every call reads the system clock.
#[derive(Clone, Copy)]
struct TscCalibration {
    counter: u64,
    time: u64,
    /// Nanoseconds per 2³² ticks, measured since the previous sample.
    rate: u64,
    /// 0 unless the last two rates agree.
    valid_ticks: u64,
}

impl TscCalibration {
    const NONE: Self = Self { counter: 0, time: 0, rate: 0, valid_ticks: 0 };

    #[inline(always)]
    fn extrapolate_time(self, counter: u64) -> Option<u64> {
        let elapsed_ticks = counter.wrapping_sub(self.counter);
        // Underestimate the rate, so that an estimate never exceeds the next sample.
        (elapsed_ticks < self.valid_ticks)
            .then(|| self.time + ((elapsed_ticks * (self.rate - self.rate / 4096)) >> 32))
    }

    fn with_sample(self, counters: std::ops::Range<u64>, time: u64) -> Self {
        let elapsed_ticks = counters.end.wrapping_sub(self.counter);
        if elapsed_ticks < MAX_EXTRAPOLATION_TICKS
            || counters.end.wrapping_sub(counters.start) > MAX_SAMPLE_TICKS
        {
            return self;
        }
        let rate = (u128::from(time.saturating_sub(self.time)) << 32) / u128::from(elapsed_ticks);
        let rate = rate.min(1 << 40) as u64;
        let valid_ticks =
            if rate.abs_diff(self.rate) < rate / 4096 { MAX_EXTRAPOLATION_TICKS } else { 0 };
        Self { counter: counters.end, time, rate, valid_ticks }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Calibrates a 2.5 GHz counter from one sample at each of `times`.
    fn calibrate_at_times(times: &[u64]) -> TscCalibration {
        let read = |calibration: TscCalibration, &time: &u64| {
            calibration.with_sample(time * 5 / 2 - 50..time * 5 / 2, time)
        };
        times.iter().fold(TscCalibration { time: 7_000_000, ..TscCalibration::NONE }, read)
    }

    #[test]
    fn steady_counter_is_underestimated_within_valid_ticks() {
        let calibration = calibrate_at_times(&[10_000_000, 11_000_000, 12_000_000]);
        assert!(
            (12_199_950..=12_200_000).contains(&calibration.extrapolate_time(30_500_000).unwrap())
        );
        assert_eq!(
            (
                calibration.extrapolate_time(30_000_000 + MAX_EXTRAPOLATION_TICKS),
                calibration.extrapolate_time(29_999_999)
            ),
            (None, None)
        );
    }

    #[test]
    fn stopped_counter_or_interrupted_sample_disables_extrapolation() {
        let calibration = calibrate_at_times(&[10_000_000, 11_000_000, 12_000_000]);
        assert_eq!(
            calibration
                .with_sample(32_499_950..32_500_000, 99_000_000)
                .extrapolate_time(32_500_001),
            None
        );
        assert_eq!(
            calibration
                .with_sample(32_000_000..32_500_000, 13_000_000)
                .extrapolate_time(32_500_001),
            None
        );
    }
}
