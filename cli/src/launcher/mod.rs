//! Starts a program under the tool library, with its exit status, signals and file descriptors
//! unchanged.
//!
//! The launcher normally calls `exec`, which preserves all three. If it must change the exit
//! status, or is PID 1, it stays as the parent process instead: see [`supervisor`].
//!
//! [`inject`], [`opencl`] and [`virtual_gpu`] set up the program's environment. [`library`] locates
//! the injected libraries, and [`rocm`] locates ROCr.

#[cfg(any(embeds_libraries, test))]
mod cache;
mod child_process;
mod inherited_state;
pub mod inject;
pub mod library;
mod load_monitor;
pub mod opencl;
mod preload;
pub mod rocm;
mod signals;
mod supervisor;
pub mod virtual_gpu;

use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::Context;
use aqlhook::host::launcher_status::{self, StatusListener};

/// Starts `program`. After a finding in any process, the exit status is `error_exit_code`, if set.
pub fn start_program(
    mut program: Command,
    error_exit_code: Option<u8>,
) -> anyhow::Result<ExitCode> {
    let listener = StatusListener::new().context("cannot open a socket")?;
    let (address, outer_addresses) = (
        listener.address(),
        std::env::var(launcher_status::ADDRESSES_VARIABLE).unwrap_or_default(),
    );
    program.env(
        launcher_status::ADDRESSES_VARIABLE,
        format!("{address} {outer_addresses}").trim_end(),
    );
    inherited_state::restore_before_exec(&mut program);
    let mut exec_program = move || {
        let error = program.exec();
        launcher_status::send_loaded_status(&address);
        crate::diagnostic::print_message(format_args!(
            "cannot run {:?}: {error}",
            program.get_program()
        ));
        // A shell uses the same exit statuses.
        if error.kind() == ErrorKind::NotFound { 127 } else { 126 }
    };
    // The kernel kills a container's processes when PID 1 exits, including a load monitor.
    if error_exit_code.is_some() || std::process::id() == 1 {
        return Ok(supervisor::supervise_program(exec_program, listener, error_exit_code)?);
    }
    // The load monitor only prints warnings, so the program runs even if this fails.
    let _ = load_monitor::spawn_monitor(listener);
    Ok(exec_program().into())
}
