//! `aqlhook check`.

use std::process::ExitCode;

use anyhow::ensure;
use aqlhook::host::{Configuration, Spec};
use aqlhook::sim::{CHECK_SEEDS, check_seed};
use aqlhook_common::builtin_plugins;

use crate::diagnostic::print_message;

#[derive(clap::Args)]
pub struct Arguments {
    /// A built-in plugin's name or a library's path, with the plugin's options
    #[arg(value_name = "PLUGIN[:key=value,…]")]
    plugin: String,
    /// Run only this random seed, to reproduce a failure
    #[arg(long)]
    seed: Option<u64>,
}

pub fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let specs = Spec::parse_list(&arguments.plugin)?;
    ensure!(specs.len() == 1, "expected one plugin, found {}", specs.len());
    let plugin = Configuration::resolve(&specs[0], &builtin_plugins::get_definitions())?;
    let seeds = arguments.seed.map_or(CHECK_SEEDS.collect(), |seed| vec![seed]);
    let name = plugin.definition().name().escape_debug();
    if plugin.definition().needs().iter().any(|need| need.starts_with("OpenCL")) {
        print_message(format_args!(
            "the workload has no OpenCL calls, so the OpenCL code of plugin {name} is not tested"
        ));
    }
    Ok(match seeds.iter().try_for_each(|&seed| check_seed(&plugin, seed)) {
        Ok(()) => {
            println!("plugin {name} follows the queue rules (seeds tried: {})", seeds.len());
            ExitCode::SUCCESS
        }
        Err(violation) => {
            print_message(format_args!("plugin {name}: {violation}"));
            ExitCode::FAILURE
        }
    })
}
