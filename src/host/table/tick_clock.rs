//! A plugin's tick period, and the running time that is measured between its ticks.

use std::time::Duration;

use crate::backend::{Backend, exclude_stopped_time};

const MIN_PERIOD: Duration = Duration::from_millis(1);

/// Accumulates the time for which the process has run while ticks were enabled. Sample it whenever
/// a tick is scheduled or expires, so that a gap above `period` implies a stopped process.
#[derive(Default)]
pub(super) struct TickClock {
    /// `None` while ticks are disabled.
    period: Option<Duration>,
    /// The host clock at the last sample.
    last_sample_time: u64,
    running_time: Duration,
}

impl TickClock {
    pub fn get_period(&self) -> Option<Duration> {
        self.period
    }

    /// A zero `period` disables ticks.
    pub fn set_period(&mut self, backend: &dyn Backend, period: Duration) {
        self.update_running_time(backend);
        self.period = (!period.is_zero()).then(|| period.max(MIN_PERIOD));
    }

    pub fn update_running_time(&mut self, backend: &dyn Backend) -> Duration {
        let now = backend.now();
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.last_sample_time, now));
        let elapsed = Duration::from_nanos(elapsed);
        self.running_time += match self.period {
            None => Duration::ZERO,
            Some(period) if backend.may_have_been_stopped() => {
                exclude_stopped_time(elapsed, period)
            }
            Some(_) => elapsed,
        };
        self.running_time
    }
}
