//! `aqlhook lib-path`.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use crate::launcher::library;

pub fn run() -> anyhow::Result<ExitCode> {
    let path = library::get_tool_library_path()?;
    io::stdout().write_all(&[path.as_os_str().as_bytes(), b"\n"].concat())?;
    Ok(ExitCode::SUCCESS)
}
