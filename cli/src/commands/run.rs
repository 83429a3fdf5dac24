//! `aqlhook run`.

use std::ffi::OsString;
use std::process::{Command, ExitCode};

use crate::launcher::{self, inject, library, opencl, virtual_gpu};
use crate::plugin_list::resolve_plugins;

#[derive(clap::Args)]
pub struct Arguments {
    /// Load a plugin, by built-in name or library path; repeat to chain plugins in that order
    #[arg(short, long = "plugin", value_name = "NAME[:key=value,…]", env = "AQLHOOK_PLUGINS")]
    plugins: Vec<String>,
    /// Start with every plugin disabled, until `aqlhook ctl PID enable`
    #[arg(long)]
    paused: bool,
    /// Exit with status N if a plugin fails or reports a finding in any process of the run
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    error_exitcode: Option<u8>,
    #[command(flatten)]
    virtual_gpu: virtual_gpu::Arguments,
    /// The program to run, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Checks the plugins, then starts the program.
pub fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let plugins = resolve_plugins(&arguments.plugins)?;
    let (program, program_arguments) =
        arguments.command.split_first().expect("clap requires a program");
    let (mut command, library) = (Command::new(program), library::get_tool_library_path()?);
    inject::inject_tool_library(&mut command, &library);
    arguments.virtual_gpu.configure_command(&mut command)?;
    let outputs = plugins.iter().filter_map(|plugin| plugin.check_output().transpose());
    let mut outputs = outputs.collect::<Result<Vec<_>, _>>()?;
    outputs.push(aqlhook::host::describe_new_run());

    let specs: Vec<String> = plugins.iter().map(|plugin| plugin.spec().to_string()).collect();
    command
        .args(program_arguments)
        .env("CL_AGENT", opencl::build_agent_list(&library))
        .env("AQLHOOK_PLUGINS", specs.join(";"))
        .env("AQLHOOK_OUTPUTS", outputs.join(" "));
    if arguments.paused {
        command.env("AQLHOOK_PAUSED", "1");
    }
    launcher::start_program(command, arguments.error_exitcode)
}
