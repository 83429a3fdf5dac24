//! Distinguishes plugins that are slow from plugins that are blocked, while the program waits.

use std::time::Duration;

use crate::host::PluginSet;
use crate::sync::ignore_poison;

/// A callback that uses this much CPU time is computing. One that only polls uses much less.
const MIN_CPU_TIME: Duration = Duration::from_millis(20);

/// The plugins' state at their last progress.
#[derive(Default)]
pub(super) struct StallDetector {
    step_count: u64,
    cpu_time: Duration,
    stall_time: Duration,
}

impl PluginSet {
    /// Adds `elapsed` to the time waited since the last progress, and returns the sum.
    ///
    /// Progress is a callback that returns or uses CPU time. With `waits_for_readers`, a pending
    /// output write also counts, because the application's own write to a pipe would block too.
    pub fn measure_stall(&self, elapsed: Duration, waits_for_readers: bool) -> Duration {
        let (plugins, step_count) =
            (self.plugins(), self.shared_state.executor.get_progress_count());
        let cpu_time: Duration =
            plugins.iter().flat_map(|plugin| plugin.plugin_state.get_caller_cpu_time()).sum();
        let is_writing = plugins.iter().any(|plugin| plugin.get_write_in_progress().is_some());
        let mut detector = ignore_poison(self.stall_detector.lock());
        if step_count != detector.step_count
            || cpu_time.abs_diff(detector.cpu_time) >= MIN_CPU_TIME
            || is_writing && waits_for_readers
        {
            *detector = StallDetector { step_count, cpu_time, stall_time: Duration::ZERO };
        } else {
            detector.stall_time += elapsed;
        }
        detector.stall_time
    }

    /// Disables the plugins that are in a callback. Returns false if there is none.
    pub fn disable_blocked_plugins(&self) -> bool {
        let stall_time = std::mem::take(&mut ignore_poison(self.stall_detector.lock()).stall_time);
        // Collected first: once one call is abandoned, the executor starts calls that are not blocked.
        let mut blocked_calls = Vec::new();
        for plugin in self.plugins() {
            if let Some(call) = plugin.plugin_state.get_active_call()
                && !plugin.plugin_state.has_ended()
            {
                blocked_calls.push((plugin, call));
            }
        }
        let cause = format!(
            "a callback has been blocked for {stall_time:.1?} during shutdown; AQLHOOK_PATIENCE sets a longer limit"
        );
        for (plugin, call) in &blocked_calls {
            self.shared_state.executor.abandon_timed_out_call(&plugin.plugin_state, *call, &cause);
        }
        !blocked_calls.is_empty()
    }
}
