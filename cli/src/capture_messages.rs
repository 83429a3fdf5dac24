//! The messages about a capture file that `dump` and `replay` share.

use std::path::Path;

use anyhow::anyhow;

pub fn prefix_error_with_path(
    path: &Path,
) -> impl Fn(aqlhook_capture_format::Error) -> anyhow::Error {
    move |error| anyhow!("{path:?} {error}")
}

pub fn format_truncation_warning(path: &Path) -> String {
    format!("{path:?} is truncated; it is read up to its last complete record")
}
