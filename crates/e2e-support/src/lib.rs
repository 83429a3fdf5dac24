//! Compiles the sources in `cli/tests/fixtures` against each ROCm installation, and runs them on the
//! virtual GPU.
//!
//! Cargo defines `CARGO_BIN_EXE_aqlhook` and `CARGO_TARGET_TMPDIR` only when it compiles the tests and
//! benchmarks of `aqlhook-cli`, so they pass both paths in.
#![allow(missing_docs, reason = "only tests and benchmarks use this crate")]

mod compile;
mod run;

pub use compile::{FIXTURE_DIRECTORY, Rocm};
pub use run::{LARGE_MALLOC_CACHE, Outcome, Run};
