//! Executes control requests on a process's plugins.

use std::sync::mpsc;
use std::time::Duration;

use crate::host::PluginInstance;

/// One of the plugins that the user named.
pub struct PluginEntry {
    pub name: String,
    /// The instance, or the error with which it failed to start.
    pub plugin: Result<PluginInstance, String>,
}

impl PluginEntry {
    /// Returns the running plugin, or a description of its terminal state.
    fn get_running_instance(&self) -> Result<&PluginInstance, String> {
        let plugin = self.plugin.as_ref().map_err(|cause| format!("failed: {cause}"))?;
        match plugin.plugin_state.failure() {
            Some(cause) => Err(format!("failed: {cause}")),
            None if plugin.plugin_state.is_removed() || plugin.plugin_state.has_ended() => {
                Err("finished".into())
            }
            None => Ok(plugin),
        }
    }

    fn describe_state(&self) -> String {
        let state = |plugin: &PluginInstance| {
            let state = if plugin.plugin_state.is_active() { "enabled" } else { "disabled" };
            match plugin.plugin_state.finding_count() {
                0 => state.into(),
                findings => format!("{state}, findings: {findings}"),
            }
        };
        self.get_running_instance().map_or_else(|state| state.replace(char::is_control, " "), state)
    }
}

pub(super) fn handle_request(
    entries: &[PluginEntry],
    arguments: &[&str],
    timeout: Duration,
) -> Result<String, String> {
    let (first, rest) = arguments.split_first().ok_or("the request is empty")?;
    match first.trim().to_lowercase().as_str() {
        "list" if rest.is_empty() => Ok(list_plugins(entries)),
        "list" => Err("`list` takes no arguments".into()),
        "enable" => set_plugins_enabled(entries, rest, true),
        "disable" => set_plugins_enabled(entries, rest, false),
        _ => send_plugin_command(entries, first, rest, timeout),
    }
}

fn list_plugins(entries: &[PluginEntry]) -> String {
    let width = entries.iter().map(|entry| entry.name.chars().count()).max().unwrap_or(0);
    let format_line = |(entry, position): (&PluginEntry, usize)| {
        format!("{position}  {:width$}  {}\n", entry.name, entry.describe_state())
    };
    entries.iter().zip(1..).map(format_line).collect()
}

/// Returns the plugins whose name or 1-based position is `selector`, each with its position.
fn find_plugins<'a>(
    entries: &'a [PluginEntry],
    selector: &str,
) -> Result<Vec<(&'a PluginEntry, usize)>, String> {
    let selector = selector.trim();
    let is_selected = |(entry, position): &(&PluginEntry, usize)| {
        selector.parse() == Ok(*position) || entry.name.to_lowercase() == selector.to_lowercase()
    };
    let found: Vec<_> = entries.iter().zip(1..).filter(is_selected).collect();
    if found.is_empty() {
        let names =
            entries.iter().zip(1..).map(|(entry, position)| format!("{} ({position})", entry.name));
        let names = names.collect::<Vec<_>>().join(", ");
        return Err(format!("there is no plugin {selector:?}; the choices are: {names}"));
    }
    Ok(found)
}

/// Enables or disables all plugins in `names` (every plugin if it is empty), or none on an error.
fn set_plugins_enabled(
    entries: &[PluginEntry],
    names: &[&str],
    enabled: bool,
) -> Result<String, String> {
    let mut plugins = Vec::new();
    for name in names.iter().flat_map(|names| names.trim_end_matches(',').split(',')) {
        for (entry, _) in find_plugins(entries, name)? {
            match entry.get_running_instance() {
                Ok(plugin) => plugins.push(plugin),
                Err(state) if enabled => return Err(format!("plugin {} has {state}", entry.name)),
                Err(_) => {}
            }
        }
    }
    if names.is_empty() {
        plugins.extend(entries.iter().flat_map(PluginEntry::get_running_instance));
        if plugins.is_empty() && enabled {
            return Err(format!("no plugin can run:\n{}", list_plugins(entries)));
        }
    }
    for plugin in plugins {
        plugin.set_enabled(enabled);
    }
    Ok(list_plugins(entries))
}

fn send_plugin_command(
    entries: &[PluginEntry],
    name: &str,
    arguments: &[&str],
    timeout: Duration,
) -> Result<String, String> {
    let found =
        find_plugins(entries, name).map_err(|cause| format!("{cause}, list, enable, disable"))?;
    let [(entry, _)] = found[..] else {
        let positions: Vec<_> = found.iter().map(|(_, position)| position.to_string()).collect();
        return Err(format!(
            "{name:?} may be plugin {}; give its position",
            positions.join(" or ")
        ));
    };
    let name = &entry.name;
    let plugin =
        entry.get_running_instance().map_err(|state| format!("plugin {name} has {state}"))?;
    if arguments.is_empty() {
        let help = plugin.definition().commands();
        return help.map(String::from).ok_or(format!("plugin {name} lists no commands"));
    }
    let (sender, receiver) = mpsc::channel();
    plugin.post_command(
        arguments.iter().map(|&argument| argument.into()).collect(),
        move |response| _ = sender.send(response),
    );
    receiver.recv_timeout(timeout).map_err(|_| {
        format!(
            "plugin {name} has not responded in {timeout:?}; a plugin callback is still running"
        )
    })?
}
