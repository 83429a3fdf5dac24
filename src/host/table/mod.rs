//! Implements [`HostTable`](crate::abi::HostTable), the functions that a plugin calls.
//!
//! `context` has the per-plugin state, the table itself, and the entries for options, output and
//! ticks. `code_files`, `format` and `inspect` have the other entries.

mod code_files;
pub(super) mod context;
mod format;
mod inspect;
mod tick_clock;
