//! `aqlhook man`. The program generates its manual pages because `cargo install` installs none.

use std::path::PathBuf;
use std::process::ExitCode;
use std::{fs, io};

use anyhow::Context;

#[derive(clap::Args)]
pub struct Arguments {
    /// Write one page per command to this directory, instead of the main page to stdout
    directory: Option<PathBuf>,
}

pub fn run(Arguments { directory }: Arguments, program: clap::Command) -> anyhow::Result<ExitCode> {
    match directory {
        None => clap_mangen::Man::new(program).render(&mut io::stdout())?,
        Some(directory) => fs::create_dir_all(&directory)
            .and_then(|()| clap_mangen::generate_to(program, &directory))
            .with_context(|| format!("cannot write to {directory:?}"))?,
    }
    Ok(ExitCode::SUCCESS)
}
