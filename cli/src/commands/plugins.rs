//! `aqlhook plugins`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::ensure;
use aqlhook::host::{Configuration, Definition, OptionInfo, Spec};
use aqlhook_common::builtin_plugins;

#[derive(clap::Args)]
pub struct Arguments {
    /// A built-in plugin's name or a library's path; omit it to list the built-in plugins
    #[arg(value_name = "NAME")]
    plugin: Option<String>,
}

pub fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let builtins = builtin_plugins::get_definitions();
    let text = match arguments.plugin {
        None => format_columns(
            builtins
                .iter()
                .map(|definition| (definition.name().into(), definition.about().into()))
                .collect(),
            "",
        ),
        Some(argument) => {
            describe_plugin(&Configuration::find(&parse_plugin_name(argument)?, &builtins)?.0)
        }
    };
    // A library's descriptions are untrusted, and may contain terminal control characters.
    let text = text.replace(|c: char| c.is_control() && c != '\n', " ");
    io::stdout().write_all(text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

/// Returns `argument` unchanged if it is a file's path, and otherwise parses it like `-p`.
fn parse_plugin_name(argument: String) -> anyhow::Result<String> {
    if std::path::Path::new(&argument).is_file() {
        return Ok(argument);
    }
    let mut specs = Spec::parse_list(&argument)?;
    ensure!(specs.len() == 1, "expected one plugin, found {}", specs.len());
    Ok(specs.remove(0).plugin)
}

fn describe_plugin(plugin: &Definition) -> String {
    let commands = plugin.commands().unwrap_or_default().lines().map(|line| format!("  {line}\n"));
    let needs = plugin.needs().join(", ");
    let sections = [
        ("Options", format_options(plugin.own_options())),
        ("Commands, for `aqlhook ctl`", commands.collect()),
        ("Needs", if needs.is_empty() { needs } else { format!("  {needs}\n") }),
        ("Filter, as for every plugin", format_options(plugin.filter_options())),
    ];
    let sections = sections.iter().filter(|(_, body)| !body.is_empty());
    let sections: String = sections.map(|(title, body)| format!("\n{title}:\n{body}")).collect();
    format!("{}: {}\n{sections}", plugin.name(), plugin.about())
}

fn format_options(options: &[OptionInfo]) -> String {
    let format_row = |option: &OptionInfo| {
        let default = option
            .default
            .as_ref()
            .filter(|value| !value.is_empty())
            .map(|value| format!(" (default: {value})"));
        let key = format!("{}={}", option.name, option.kind.placeholder());
        (key, format!("{}{}", option.about, default.unwrap_or_default()))
    };
    format_columns(options.iter().map(format_row).collect(), "  ")
}

fn format_columns(rows: Vec<(String, String)>, indent: &str) -> String {
    let width = rows.iter().map(|(left, _)| left.chars().count()).max().unwrap_or(0);
    rows.iter().map(|(left, right)| format!("{indent}{left:width$}  {right}\n")).collect()
}
