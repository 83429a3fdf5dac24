//! The command line, with one module for each subcommand.

mod check;
mod completions;
mod ctl;
mod doctor;
mod dump;
mod examples;
mod lib_path;
mod man;
mod new;
mod plugins;
mod replay;
mod report;
mod run;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// Observe and rewrite the AQL packets that a ROCm program sends to an AMD GPU
///
/// An AQL packet is a 64-byte command in a GPU queue, such as a kernel dispatch or a barrier. aqlhook
/// passes each packet through a chain of plugins before the GPU receives it.
#[derive(Parser)]
#[command(name = "aqlhook", version, after_help = examples::PROGRAM)]
pub enum Command {
    /// Run a program with plugins; its exit status, signals and standard streams are unchanged
    #[command(after_help = examples::RUN)]
    Run(run::Arguments),
    /// Summarize traces: the call count and durations of each kernel, and GPU utilization
    #[command(after_help = examples::REPORT)]
    Report(report::Arguments),
    /// List, enable or disable the plugins of a running program, or send a command to one
    #[command(after_help = examples::CTL)]
    Ctl(ctl::Arguments),
    /// Print the records of a capture file, one per line
    #[command(after_help = examples::DUMP)]
    Dump(dump::Arguments),
    /// Replay a capture file through plugins on the simulator; needs no GPU or ROCm
    #[command(after_help = examples::REPLAY)]
    Replay(replay::Arguments),
    /// Test that a plugin follows the queue rules, with random workloads on the simulator
    #[command(after_help = examples::CHECK)]
    Check(check::Arguments),
    /// List the built-in plugins, or describe one plugin and its options
    #[command(after_help = examples::PLUGINS)]
    Plugins(plugins::Arguments),
    /// Create a plugin project in Rust or C
    #[command(after_help = examples::NEW)]
    New(new::Arguments),
    /// Print the absolute path of the tool library, for HSA_TOOLS_LIB
    #[command(after_help = examples::LIB_PATH)]
    LibPath,
    /// Check this machine's ROCm and GPU driver, and send test packets through a queue
    #[command(after_help = examples::DOCTOR)]
    Doctor(doctor::Arguments),
    #[command(hide = true)]
    SelfTest(doctor::self_test::Arguments),
    /// Print a shell completion script
    #[command(after_help = examples::COMPLETIONS)]
    Completions(completions::Arguments),
    /// Print the manual page, or write all manual pages to a directory
    #[command(after_help = examples::MAN)]
    Man(man::Arguments),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Run(arguments) => run::run(arguments),
            Self::Report(arguments) => report::run(arguments),
            Self::Ctl(arguments) => ctl::run(arguments),
            Self::Dump(arguments) => dump::run(arguments),
            Self::Replay(arguments) => replay::run(arguments),
            Self::Check(arguments) => check::run(arguments),
            Self::Plugins(arguments) => plugins::run(arguments),
            Self::New(arguments) => new::run(arguments),
            Self::LibPath => lib_path::run(),
            Self::Doctor(arguments) => doctor::run(arguments),
            Self::SelfTest(arguments) => doctor::self_test::run(arguments),
            Self::Completions(arguments) => completions::run(arguments, Self::command()),
            Self::Man(arguments) => man::run(arguments, Self::command()),
        }
    }
}
