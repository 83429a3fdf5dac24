//! `aqlhook doctor`.

pub mod self_test;
mod system_checks;

use std::io::{Read, Seek, Write};
use std::path::Path;
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use aqlhook_common::self_test::{
    BUG_REPORT_HINT, FAILURE_LABEL, PACKETS_CHECK_NAME, PLUGIN_NAME, print_check_result,
};

use crate::launcher::{inject, library, virtual_gpu};

#[derive(clap::Args)]
pub struct Arguments {
    /// Timeout of the self-test, in seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    time_limit: u32,
    #[command(flatten)]
    virtual_gpu: virtual_gpu::Arguments,
}

pub fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let mut child = Command::new(std::env::current_exe()?);
    arguments.virtual_gpu.configure_command(&mut child)?;
    let is_virtual = child.get_envs().next().is_some();
    // ROCr 6.1 locks a freed mutex at shutdown, and hangs if `calloc` has reused the memory.
    child.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=1000");
    let (rocr, library) = (
        system_checks::check_rocr(),
        library::get_tool_library_path().map_err(|error| format!("{error:#}")),
    );
    let format_path =
        |path: &Result<std::path::PathBuf, _>| path.clone().map(|path| path.display().to_string());

    let can_test = print_check_result("aqlhook", format_path(&library))
        & print_check_result("ROCr", format_path(&rocr))
        & print_check_result(
            "driver",
            if is_virtual { Ok("the virtual GPU".into()) } else { system_checks::check_driver() },
        );
    let mut has_passed =
        can_test & print_check_result("rocprofiler", Ok(system_checks::check_rocprofiler()));
    if let Some(plugins) = system_checks::check_plugins() {
        has_passed &= print_check_result("plugins", plugins);
    }
    if let (true, Ok(rocr), Ok(library)) = (can_test, rocr, library) {
        has_passed &= run_self_test(child, &rocr, &library, arguments.time_limit)?;
    }
    let summary = if has_passed { "All checks passed." } else { "At least one check failed." };
    let unchecked = if can_test { "" } else { " The self-test could not run." };
    writeln!(std::io::stdout(), "\n{summary}{unchecked}")?;
    Ok(if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Runs the self-test in a child process, so that a crash or a hang is reported as a failed check.
fn run_self_test(
    mut child: Command,
    rocr: &Path,
    library: &Path,
    timeout_seconds: u32,
) -> anyhow::Result<bool> {
    // Use a file, because a process that is stuck in the driver would keep a pipe open.
    let (mut output, mut bytes) = (tempfile::tempfile()?, Vec::new());
    let other_tools = std::env::var_os("HSA_TOOLS_LIB").unwrap_or_default();
    child.arg("self-test").arg(rocr).arg("--").arg(&other_tools);
    inject::inject_tool_library(&mut child, library);
    child.env("AQLHOOK_PLUGINS", PLUGIN_NAME).env_remove("AQLHOOK_PAUSED");
    child.stdin(Stdio::null()).stdout(output.try_clone()?);
    let status = run_with_timeout(&mut child, Duration::from_secs(timeout_seconds.into()))?;
    output.rewind()?;
    output.read_to_end(&mut bytes)?;

    let (text, mut step) = (String::from_utf8_lossy(&bytes), "starting");
    for line in text.lines() {
        match line.strip_prefix(self_test::STEP_PREFIX) {
            Some(next) => step = next,
            None => writeln!(std::io::stdout(), "{line}")?,
        }
    }
    let has_failed = text.lines().any(|line| line.starts_with(FAILURE_LABEL));
    let has_tested =
        text.lines().any(|line| line.split_whitespace().nth(1) == Some(PACKETS_CHECK_NAME));
    let advice = format!(
        "try with HSA_TOOLS_LIB unset, and see what `rocminfo` and `dmesg` say; if ROCm works \
         without aqlhook, {BUG_REPORT_HINT}"
    );
    let failure = match status {
        None => format!("the self-test hung for {timeout_seconds} s while {step}; {advice}"),
        Some(status) if !status.success() => {
            format!("the self-test ended ({status}) while {step}; {advice}")
        }
        Some(_) if has_failed || has_tested => return Ok(!has_failed),
        Some(_) => format!(
            "aqlhook saw no packet. If stderr has a cause, such as an unknown API table, \
             update aqlhook; otherwise, {BUG_REPORT_HINT}"
        ),
    };
    Ok(print_check_result(PLUGIN_NAME, Err(failure)))
}

/// Returns `None` if `command` was killed after `timeout`.
fn run_with_timeout(
    command: &mut Command,
    timeout: Duration,
) -> std::io::Result<Option<ExitStatus>> {
    let (mut child, deadline) = (command.spawn()?, Instant::now() + timeout);
    while Instant::now() < deadline {
        if let Some(status) = child.try_wait()? {
            return Ok(Some(status));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    child.kill().map(|()| None)
}
