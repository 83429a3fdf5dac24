//! Disables a plugin whose callback does not return, or that delays a terminating process.

use std::sync::LazyLock;
use std::time::Duration;

use crate::host::PluginSet;
use crate::registry::{PluginCall, PthreadId};

const TIMEOUT_VARIABLE: &str = "AQLHOOK_PATIENCE";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// The total time that a terminating process waits while no plugin makes progress.
pub const STALL_BUDGET: Duration = Duration::from_millis(1750);
const MIN_STALL_TIMEOUT: Duration = Duration::from_millis(50);

static CONFIGURED_TIMEOUT: LazyLock<Option<Duration>> = LazyLock::new(|| {
    let value = std::env::var_os(TIMEOUT_VARIABLE).unwrap_or_default();
    let value = value.to_string_lossy().trim().to_lowercase();
    let limit = humantime::parse_duration(&value).ok().filter(|limit| !limit.is_zero());
    if limit.is_none() && !value.is_empty() {
        tracing::error!(
            "{TIMEOUT_VARIABLE} is {value:?}; expected a time above 0, such as 10min. Using {DEFAULT_TIMEOUT:?}"
        );
    }
    limit
});

pub struct CallbackTimeout {
    pub limit: Duration,
    /// Whether `limit` applies to all callbacks together, and to their waits for an output's reader.
    is_total_limit: bool,
    /// The previous sample of each plugin, in chain order.
    samples: Vec<CallbackSample>,
}

#[derive(Clone, Copy, Default)]
struct CallbackSample {
    call: Option<PluginCall>,
    call_time: Duration,
    write_sequence: Option<u64>,
    /// The time in all calls since [`CallbackTimeout::set_total_limit`].
    total_time: Duration,
}

impl CallbackTimeout {
    pub fn from_environment() -> Self {
        let limit = CONFIGURED_TIMEOUT.unwrap_or(DEFAULT_TIMEOUT);
        Self { limit, is_total_limit: false, samples: Vec::new() }
    }

    /// Returns how long the application waits for blocked callbacks after `spent` of
    /// [`STALL_BUDGET`] is used. A quarter of the remainder is reserved for later plugins.
    pub fn get_stall_timeout(spent: Duration) -> Duration {
        CONFIGURED_TIMEOUT
            .unwrap_or((STALL_BUDGET.saturating_sub(spent) * 3 / 4).max(MIN_STALL_TIMEOUT))
    }

    /// Limits the total time of all callbacks from now on. When it exceeds `limit`, the plugin with
    /// the largest share is disabled, and its time is no longer counted.
    pub fn set_total_limit(&mut self, limit: Duration) {
        (self.limit, self.is_total_limit) = (self.limit.min(limit), true);
    }

    /// Checks each plugin, `elapsed` after the last check. `is_exiting` is true for a thread that
    /// never returns from its callback.
    pub fn check_plugins(
        &mut self,
        plugin_set: &PluginSet,
        elapsed: Duration,
        is_exiting: impl Fn(PthreadId) -> bool,
    ) {
        let (plugins, limit) = (plugin_set.plugins(), self.limit);
        self.samples.resize(plugins.len(), CallbackSample::default());
        let totals = self.samples.iter().map(|sample| sample.total_time);
        let largest_total = totals.clone().max().filter(|_| totals.sum::<Duration>() >= limit);
        for (plugin, sample) in plugins.iter().zip(&mut self.samples) {
            let (call, write_sequence) =
                (plugin.plugin_state.get_active_call(), plugin.get_write_in_progress());
            let is_waiting_for_reader = !self.is_total_limit
                && write_sequence.is_some()
                && write_sequence == sample.write_sequence;
            let elapsed = if is_waiting_for_reader { Duration::ZERO } else { elapsed };
            let call_time =
                if call == sample.call { sample.call_time + elapsed } else { Duration::ZERO };
            // Its current callback still returns, so the callback thread need not be replaced.
            if largest_total == Some(sample.total_time) && !plugin.plugin_state.has_ended() {
                plugin.plugin_state.disable_with_error(&format!(
                    "its callbacks are still pending after {limit:?}, and the process must end"
                ));
            }
            let total_time = match call {
                _ if !self.is_total_limit || plugin.plugin_state.has_ended() => Duration::ZERO,
                Some(_) => sample.total_time + elapsed,
                None => sample.total_time,
            };
            *sample = CallbackSample { call, call_time, write_sequence, total_time };
            let Some(call) = call else { continue };
            let cause = if is_exiting(call.thread) {
                "the process ends inside one of its callbacks, so it cannot finish".into()
            } else if call_time < limit {
                continue;
            } else if self.is_total_limit {
                format!("a callback has not returned in {limit:?}, and the process must end")
            } else {
                format!(
                    "a callback has not returned in {limit:?}; {TIMEOUT_VARIABLE} sets that limit"
                )
            };
            plugin_set.shared_state.executor.abandon_timed_out_call(
                &plugin.plugin_state,
                call,
                &cause,
            );
        }
    }
}
