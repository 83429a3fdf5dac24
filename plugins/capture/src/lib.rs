//! The `capture` plugin, which records a program's packets in a file.
//!
//! This crate re-exports the file's [`format`](mod@format) and [`Reader`]. With the default feature
//! `replay`, it also re-exports `Replay`, which runs a capture on the simulator:
//!
//! ```no_run
//! # #[cfg(feature = "replay")]
//! # fn replay() -> aqlhook::Result {
//! use std::fs::File;
//!
//! let replay = aqlhook_capture::Replay::prepare(File::open("aqlhook.aqlcap")?)?;
//! replay.play(File::open("aqlhook.aqlcap")?)?.finish();
//! # Ok(()) }
//! ```
#![forbid(unsafe_code)]

mod journal;
mod plugin;

pub use aqlhook_capture_format::{Error, Reader, Record, format};
#[cfg(feature = "replay")]
pub use aqlhook_replay::{Outcome, Played, Replay};
pub use plugin::Capture;
