//! Helpers that the test modules share.

mod cases;
mod interactive;
pub mod recording;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use aqlhook_e2e_support::{Outcome, Rocm, Run};
pub use cases::{Cases, list_cases};
pub use interactive::{InteractiveRun, TestEnvironment};

/// The path of the program under test.
pub const AQLHOOK: &str = env!("CARGO_BIN_EXE_aqlhook");

const BUILD_DIRECTORY: &str = env!("CARGO_TARGET_TMPDIR");

/// Returns the ROCm installations to test. There is at least one.
pub fn get_rocm_installations() -> Vec<Rocm> {
    Rocm::find_installations(BUILD_DIRECTORY)
}

/// Serializes the tests that saturate the CPU with those that depend on a short timeout or sample
/// memory and thread counts. The lock is not reentrant.
pub fn lock_cpu() -> MutexGuard<'static, ()> {
    static CPU_LOCK: Mutex<()> = Mutex::new(());
    CPU_LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the system's compilers, for fixtures that do not use ROCm.
pub fn get_system_toolchain() -> Rocm {
    Rocm::new("/usr", BUILD_DIRECTORY)
}
