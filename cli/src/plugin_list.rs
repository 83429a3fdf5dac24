//! Resolves the `-p` options of `run` and `replay`.

use aqlhook::host::{Configuration, Spec};
use aqlhook_common::builtin_plugins;

/// Resolves the plugins in `lists`, which are the values of `-p`, and validates their options.
pub fn resolve_plugins(lists: &[String]) -> anyhow::Result<Vec<Configuration>> {
    let (builtins, mut plugins) = (builtin_plugins::get_definitions(), Vec::new());
    for list in lists {
        for spec in Spec::parse_list(list)? {
            let plugin = Configuration::resolve(&spec, &builtins)?;
            // Only built-in plugins are started here, because a library may need ROCr or have side
            // effects.
            if builtins.iter().any(|definition| definition.name() == plugin.spec().plugin) {
                aqlhook::sim::check_start(&plugin)?;
            }
            plugins.push(plugin);
        }
    }
    Ok(plugins)
}
