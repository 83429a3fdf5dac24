//! The file [`format`](mod@format) that the `capture` plugin writes, and its [`Reader`].
#![forbid(unsafe_code)]

pub mod format;
mod reader;

pub use reader::{Error, Reader, Record};
