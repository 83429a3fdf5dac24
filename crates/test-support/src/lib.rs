//! Compilers, fixtures and assertions that the workspace's tests share.
#![allow(missing_docs, reason = "only tests use this crate")]

pub mod allocator;
pub mod artifacts;
pub mod c_plugins;
#[cfg(feature = "capture")]
pub mod capture;
pub mod clang;
pub mod headers;
#[cfg(aqlhook_loom)]
pub mod loom_models;
pub mod packets;
pub mod reference_model;
pub mod unloading;

use std::path::{Path, PathBuf};

pub use aqlhook_test_macros::requires;

/// The workspace's root directory.
pub fn get_workspace_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

/// The prefixes in `AQLHOOK_TEST_ROCM`, or else the standard ones. Panics if none has ROCm.
pub fn get_rocm_prefixes() -> Vec<PathBuf> {
    let prefixes = aqlhook_test_macros::rocm_prefixes!().split_terminator(':');
    let prefixes: Vec<PathBuf> = prefixes.map(PathBuf::from).collect();
    assert!(!prefixes.is_empty(), "ROCm is not installed; the test needs #[requires(rocm)]");
    prefixes
}
