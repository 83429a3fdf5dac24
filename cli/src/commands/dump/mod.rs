//! `aqlhook dump`.

mod line_writer;
mod printer;

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use aqlhook_capture_format::Reader;

use self::printer::RecordPrinter;
use crate::capture_messages::{format_truncation_warning, prefix_error_with_path};
use crate::progress::ReadProgress;

const WRITE_BUFFER_BYTES: usize = 64 << 10;

#[derive(clap::Args)]
pub struct Arguments {
    /// A capture file, written by `aqlhook run -p capture`
    file: PathBuf,
    /// The output format
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    format: line_writer::DumpFormat,
}

pub fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    match dump_capture(&arguments.file, arguments.format) {
        Err(error)
            if error.downcast_ref().map(io::Error::kind) != Some(io::ErrorKind::BrokenPipe) =>
        {
            Err(error)
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn dump_capture(path: &Path, format: line_writer::DumpFormat) -> anyhow::Result<()> {
    let mut stdout = io::stdout().lock();
    // On a terminal the lines show progress themselves.
    let progress =
        ReadProgress::from_paths(&Vec::from_iter((!stdout.is_terminal()).then(|| path.into())));
    let mut reader =
        Reader::new(progress.open_file(path)?).map_err(prefix_error_with_path(path))?;
    let mut printer = RecordPrinter::new(format);
    let mut flush_lines = |lines: &mut String| {
        stdout.write_all(lines.as_bytes()).context("cannot print the records")?;
        lines.clear();
        anyhow::Ok(())
    };
    let result = loop {
        match reader.read() {
            Ok(Some(record)) => printer.print_record(record),
            result => break result.map(drop),
        }
        if printer.output_mut().len() >= WRITE_BUFFER_BYTES {
            flush_lines(printer.output_mut())?;
        }
    };
    flush_lines(printer.output_mut())?;
    if reader.is_cut_off() {
        progress.print_message(format_truncation_warning(path));
    }
    result.map_err(prefix_error_with_path(path))
}
