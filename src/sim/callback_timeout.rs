//! Simulates the callback timeout.

use super::Gpu;

impl Gpu {
    /// Disables each plugin that is currently in a callback on another thread, as the framework
    /// does when `AQLHOOK_PATIENCE` expires. The other plugins continue when the workers next run.
    pub fn give_up_on_callbacks(&self) {
        for plugin in self.plugins.plugins() {
            if let Some(call) = plugin.plugin_state.get_active_call() {
                self.plugins.shared_state.executor.abandon_timed_out_call(
                    &plugin.plugin_state,
                    call,
                    "a callback has not returned",
                );
            }
        }
    }
}
