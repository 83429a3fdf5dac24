//! `aqlhook completions`. The program generates the script because `cargo install` installs none.

use std::io::{self, Write};
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Arguments {
    /// The shell to generate the script for
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

pub fn run(Arguments { shell }: Arguments, program: clap::Command) -> anyhow::Result<ExitCode> {
    // `clap_complete` would also complete hidden subcommands.
    let subcommands = program.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut visible_program =
        clap::Command::new("aqlhook").version(env!("CARGO_PKG_VERSION")).subcommands(subcommands);
    // `generate` panics if it writes to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut visible_program, "aqlhook", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
