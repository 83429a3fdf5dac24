//! Converts a GPU's ticks to host times. The backend's conversion takes a lock, so it is called
//! only for the first and the last tick of a run of packets. It is linear in between, as the
//! interpolation is.

#[derive(Clone, Copy, Default)]
pub(super) struct TickInterpolator {
    first_tick: u64,
    end_tick: u64,
    first_time: u64,
    nanoseconds_per_tick: f64,
}

/// The end first, as ROCr does: converting it may synchronize the clocks.
fn convert_tick_pair([start, end]: [u64; 2], convert: impl Fn(&mut [u64])) -> [u64; 2] {
    let mut times = [end, start];
    convert(&mut times);
    [times[1], times[0]]
}

impl TickInterpolator {
    pub fn from_range(first: u64, last: u64, convert: impl Fn(&mut [u64])) -> Self {
        // A packet that got no times has ticks of 0.
        if first == 0 || first >= last {
            return Self::default();
        }
        let [first_time, last_time] = convert_tick_pair([first, last], convert);
        let nanoseconds_per_tick =
            last_time.saturating_sub(first_time) as f64 / (last - first) as f64;
        Self {
            first_tick: first,
            end_tick: last.saturating_add(1),
            first_time,
            nanoseconds_per_tick,
        }
    }

    #[inline]
    pub fn convert_ticks(&self, ticks: [u64; 2], convert: impl Fn(&mut [u64])) -> [u64; 2] {
        let time = |tick: u64| {
            let since = (tick - self.first_tick) as f64 * self.nanoseconds_per_tick;
            self.first_time.saturating_add((since + 0.5) as u64)
        };
        match ticks.iter().all(|tick| (self.first_tick..self.end_tick).contains(tick)) {
            true => ticks.map(time),
            false => convert_tick_pair(ticks, convert),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interpolation_is_within_one_nanosecond_inside_and_outside_the_range() {
        let exact = |tick: u64| (1 << 60) + (u128::from(tick) * 10_000_123 / 1_000_000) as u64;
        let convert = |ticks: &mut [u64]| ticks.iter_mut().for_each(|tick| *tick = exact(*tick));
        for (first, last) in [(1000, 9_000_000_000), (0, 5000), (5000, 1000), (1000, 1000)] {
            let interpolator = TickInterpolator::from_range(first, last, convert);
            for tick in [0, 999, 1000, 1001, 77_777, 8_999_999_999, 9_000_000_000] {
                let [start, end] = interpolator.convert_ticks([tick, tick + 1], convert);
                assert!(start.abs_diff(exact(tick)) <= 1 && end.abs_diff(exact(tick + 1)) <= 1);
            }
        }
    }
}
