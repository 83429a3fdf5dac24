//! Forks the helper processes of the launcher.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

/// Runs `child_main` in a child process, which exits with the result. Returns the child's pid.
pub fn fork_child(child_main: impl FnOnce() -> u8) -> io::Result<u32> {
    // SAFETY: the launcher is single-threaded, and the child runs no exit handler.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: `_exit` has no precondition.
        0 => unsafe { libc::_exit(child_main().into()) },
        child => Ok(child.cast_unsigned()),
    }
}

/// Closes all descriptors but `retained`, so that a pipe reaches EOF when the program closes it.
///
/// # Safety
/// The caller must not use or drop any other descriptor afterwards.
pub unsafe fn close_descriptors_except(retained: &[BorrowedFd<'_>]) {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open_descriptors: Vec<i32> =
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open_descriptors {
        if retained.iter().all(|retained| retained.as_raw_fd() != descriptor) {
            // SAFETY: `descriptor` is not in `retained`, so it is never used or dropped again.
            unsafe { libc::close(descriptor) };
        }
    }
}
