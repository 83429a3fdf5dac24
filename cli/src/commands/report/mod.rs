//! `aqlhook report`.

mod aggregate;
mod print;

use std::io::{self, BufWriter};
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use aqlhook_trace::Reader;
use atomic_write_file::AtomicWriteFile;
use atomic_write_file::unix::OpenOptionsExt as _;

#[derive(clap::Args)]
pub struct Arguments {
    /// Trace files, written by `aqlhook run -p trace`, from any processes and machines
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The output format
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    format: print::ReportFormat,
    /// Also merge the traces into the file OUT, as one timeline for Perfetto
    #[arg(long, value_name = "OUT")]
    merge: Option<PathBuf>,
}

pub fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let report = match &arguments.merge {
        Some(path) => aggregate_and_merge(&arguments.files, path)?,
        None => aggregate::aggregate_traces(&arguments.files, None)?,
    };
    match print::print_report(&report, arguments.format, &mut BufWriter::new(io::stdout().lock())) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(error).context("cannot print the report")
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}

/// The merged file replaces `path` atomically, so `path` may be one of the inputs, and a failure
/// leaves an existing file unchanged.
fn aggregate_and_merge(files: &[PathBuf], path: &Path) -> anyhow::Result<aggregate::TraceReport> {
    let describe_write_error = || format!("cannot write {path:?}");
    if path.metadata().is_ok_and(|file| !file.is_file()) {
        return aggregate::aggregate_traces(
            files,
            Some(&aqlhook::host::open_trusted_path(path).with_context(describe_write_error)?),
        );
    }
    ensure!(
        is_safe_to_replace(path, files),
        "{path:?} exists and is not an earlier merge; give --merge a new name, or remove that file"
    );
    let resolved_path =
        aqlhook::host::resolve_trusted_path(path).with_context(describe_write_error)?;
    // Owner-only, like the traces. The file is unnamed until `commit`, so a signal leaves no file.
    let merged = AtomicWriteFile::options().preserve_mode(false).mode(0o600).open(resolved_path);
    let merged = merged.with_context(describe_write_error)?;
    let report = aggregate::aggregate_traces(files, Some(merged.as_file()))?;
    merged.commit().with_context(describe_write_error)?;
    Ok(report)
}

/// `--merge *.pftrace`, with the output forgotten, must not destroy the first trace.
fn is_safe_to_replace(path: &Path, inputs: &[PathBuf]) -> bool {
    let Ok(target) = path.canonicalize() else { return true };
    let is_merge = |file| Reader::new(file).is_ok_and(|reader| reader.is_merge());
    inputs.iter().any(|input| input.canonicalize().is_ok_and(|input| input == target))
        || target.metadata().is_ok_and(|file| file.len() == 0)
        || std::fs::File::open(target).is_ok_and(is_merge)
}
