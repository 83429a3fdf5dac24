//! Identifies the run that a process belongs to, and reports to its launcher.
//!
//! A run is the set of processes that one `aqlhook run` or one parallel job starts. Its leader is
//! the process whose exit ends the run on this host.

pub(super) mod job_launcher;
pub mod launcher_status;
pub(super) mod process;
pub(super) mod run_id;
