//! A progress bar for commands that read large files. It shows only on a terminal.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Smaller inputs are read too quickly for a progress bar to be useful.
const MIN_BYTES_FOR_PROGRESS_BAR: u64 = 16 << 20;

/// A progress bar over the bytes of the input files, which is cleared on drop.
pub struct ReadProgress(ProgressBar);

impl ReadProgress {
    pub fn from_paths(paths: &[PathBuf]) -> Self {
        let bytes: u64 =
            paths.iter().filter_map(|path| path.metadata().ok()).map(|file| file.len()).sum();
        let bar = if bytes < MIN_BYTES_FOR_PROGRESS_BAR {
            ProgressBar::hidden()
        } else {
            ProgressBar::new(bytes)
        };
        let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {eta} left");
        Self(
            bar.with_style(style.expect("the template is valid"))
                .with_finish(ProgressFinish::AndClear),
        )
    }

    /// Opens `path` without buffering. Reads advance the progress bar.
    pub fn open_file(&self, path: &Path) -> anyhow::Result<impl Read + use<>> {
        ensure!(!path.is_dir(), "{path:?} is a directory, not a file");
        Ok(self.0.wrap_read(File::open(path).with_context(|| format!("cannot read {path:?}"))?))
    }

    /// Prints a line on stderr, above the bar.
    pub fn print_message(&self, text: impl std::fmt::Display) {
        self.0.suspend(|| crate::diagnostic::print_message(text));
    }
}
