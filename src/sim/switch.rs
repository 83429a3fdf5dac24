//! The handle through which a test controls a running plugin.

use std::sync::{Arc, mpsc};

use super::Gpu;
use crate::host::PluginInstance;
use crate::registry::PluginState;

/// Controls a plugin or a single rewriter while packets flow (rule 5).
///
/// A change applies to every packet that is published after the call.
#[derive(Clone)]
pub struct Switch {
    gpu: Gpu,
    plugin_state: Arc<PluginState>,
    plugin: Option<PluginInstance>,
}

impl Switch {
    pub(super) fn from_plugin(gpu: &Gpu, plugin: PluginInstance) -> Self {
        Self {
            gpu: gpu.clone(),
            plugin_state: Arc::clone(&plugin.plugin_state),
            plugin: Some(plugin),
        }
    }

    pub(super) fn from_rewriter(gpu: &Gpu, plugin_state: Arc<PluginState>) -> Self {
        Self { gpu: gpu.clone(), plugin_state, plugin: None }
    }

    /// Pauses the plugin, or resumes it at the same position in the chain.
    pub fn set_enabled(&self, enabled: bool) {
        match &self.plugin {
            Some(plugin) => plugin.set_enabled(enabled),
            None => self.plugin_state.set_enabled(enabled),
        }
    }

    /// Removes the plugin permanently, and drops its rewriters.
    pub fn remove(&self) {
        self.plugin_state.mark_removed();
        self.gpu.backend.prune_stages();
    }

    /// Sends the plugin a command, as `aqlhook ctl` does, and returns its response or its error.
    pub fn command(&self, line: &str) -> Result<String, String> {
        let (sender, receiver) = mpsc::channel();
        let words = line.split_whitespace().map(String::from).collect();
        self.plugin
            .as_ref()
            .ok_or("a rewriter takes no commands")?
            .post_command(words, move |response| _ = sender.send(response));
        self.gpu.run_workers();
        receiver.try_recv().map_err(|_| "another thread is running the plugin's callbacks")?
    }

    /// The error after which the plugin was disabled, if any (rule 11).
    pub fn failure(&self) -> Option<&str> {
        self.plugin_state.failure()
    }

    /// The number of the plugin's calls to [`Host::count_finding`](crate::Host::count_finding).
    pub fn findings(&self) -> usize {
        self.plugin_state.finding_count()
    }
}
