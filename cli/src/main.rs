//! The `aqlhook` program.
//!
//! [`commands`] has one module for each subcommand. [`launcher`] starts a program with the tool
//! library injected. The other modules are shared by several subcommands.
#![deny(clippy::print_stderr)]

mod capture_messages;
mod commands;
mod diagnostic;
mod launcher;
mod plugin_list;
mod processes;
mod progress;

use std::io;
use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    commands::Command::parse().run().unwrap_or_else(|error| {
        // An `io::Error` without context comes from stdout, whose reader may have exited (`head`).
        let io_error = error.chain().next().and_then(|error| error.downcast_ref::<io::Error>());
        if io_error.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        diagnostic::print_message(format_args!("{error:#}"));
        ExitCode::from(2)
    })
}
