//! When to poll for completions, which raise no interrupt.

use std::time::Duration;

pub const MIN_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// Bounds the completions that a crash loses.
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(4);
pub const STALLED_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Polling continues for this long with nothing awaited, so that the next launch need not wake a
/// thread. Under loom it does not, so that the models reach the end of polling.
const IDLE_TIMEOUT: Duration = Duration::from_millis(if cfg!(aqlhook_loom) { 0 } else { 128 });
const STALL_TIMEOUT: Duration = Duration::from_secs(1);

pub const MIN_FORWARD_INTERVAL: Duration = Duration::from_micros(200);
const MAX_FORWARD_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextPoll {
    After(Duration),
    /// Completions are awaited, and there has been no activity for [`STALL_TIMEOUT`].
    Stalled,
    /// Nothing is awaited.
    Stopped,
}

/// Counts the intervals that it returns, so it reads no clock.
#[derive(Default)]
pub struct PollSchedule {
    inactive_time: Duration,
}

impl PollSchedule {
    /// Call it after a launch or a completion.
    pub fn reset(&mut self) {
        self.inactive_time = Duration::ZERO;
    }

    pub fn schedule_completion_poll(&mut self, is_awaiting: bool) -> NextPoll {
        match is_awaiting {
            true if self.inactive_time > STALL_TIMEOUT => NextPoll::Stalled,
            false if self.inactive_time > IDLE_TIMEOUT => NextPoll::Stopped,
            _ => {
                let interval = self.inactive_time.clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL);
                self.inactive_time += interval;
                NextPoll::After(interval)
            }
        }
    }

    /// The application waits for deferred decrements, so these polls delay one by an eighth of the
    /// inactive time before it. `None` if polling stops.
    pub fn schedule_forward_poll(&mut self, has_deferred: bool) -> Option<Duration> {
        if !has_deferred && self.inactive_time >= IDLE_TIMEOUT / 16 {
            self.reset();
            return None;
        }
        let interval = (self.inactive_time / 8).clamp(MIN_FORWARD_INTERVAL, MAX_FORWARD_INTERVAL);
        self.inactive_time += interval;
        Some(interval)
    }
}

#[cfg(all(test, not(aqlhook_loom)))]
mod tests {
    use super::*;

    /// The intervals up to the first result that is none, and that result.
    fn collect_intervals(schedule: &mut PollSchedule, is_awaiting: bool) -> (Vec<u128>, NextPoll) {
        let mut intervals = Vec::new();
        loop {
            match schedule.schedule_completion_poll(is_awaiting) {
                NextPoll::After(interval) => intervals.push(interval.as_millis()),
                last => return (intervals, last),
            }
        }
    }

    #[test]
    fn intervals_stay_within_4_ms_until_the_timeout_and_restart_after_a_reset() {
        let mut schedule = PollSchedule::default();
        for (is_awaiting, expected_total, expected_last) in
            [(true, 1004, NextPoll::Stalled), (false, 132, NextPoll::Stopped)]
        {
            let (intervals, last) = collect_intervals(&mut schedule, is_awaiting);
            assert_eq!(intervals[..5], [1, 1, 2, 4, 4]);
            assert_eq!(intervals.iter().max(), Some(&4));
            assert_eq!((intervals.iter().sum::<u128>(), last), (expected_total, expected_last));
            schedule.reset();
        }
    }
}
