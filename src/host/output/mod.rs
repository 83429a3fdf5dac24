//! Writes plugin output inside another program's process.
//!
//! `name` expands the `out=` template, `path` rejects a path that another user controls, `claim`
//! and `owners` select a file that no active run has written, and `file` buffers the writes.
//! `descriptor`, `stderr` and `write_signals` isolate this I/O from the application's.

pub(super) mod claim;
pub(super) mod descriptor;
pub(super) mod file;
pub(super) mod name;
mod owners;
pub(super) mod path;
pub(super) mod stderr;
mod write_signals;
