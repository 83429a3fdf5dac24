//! Prevents a failed output write from killing the application with SIGPIPE or SIGXFSZ.

use std::os::fd::BorrowedFd;
use std::{io, mem, ptr};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FileType, Stat};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

/// Writes without raising a signal, and waits for a pipe even if it is in non-blocking mode.
pub(super) fn write_blocking(
    file: BorrowedFd<'_>,
    status: Option<&Stat>,
    bytes: &[u8],
) -> io::Result<usize> {
    let write = || loop {
        match rustix::io::write(file, bytes) {
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&file, PollFlags::OUT)], None),
            outcome => return Ok(outcome?),
        }
    };
    if status.is_none_or(may_raise_signal) {
        with_write_signals_blocked(write, |written| written.as_ref().ok() != Some(&bytes.len()))
    } else {
        write()
    }
}

/// False for a regular file without `RLIMIT_FSIZE`, which skips [`with_write_signals_blocked`].
fn may_raise_signal(file: &Stat) -> bool {
    !FileType::from_raw_mode(file.st_mode).is_file() || getrlimit(Resource::Fsize).current.is_some()
}

/// Runs `write` with both signals blocked, and discards the pending signal if `has_failed`.
pub(super) fn with_write_signals_blocked<T>(
    write: impl FnOnce() -> T,
    has_failed: impl FnOnce(&T) -> bool,
) -> T {
    // SAFETY: a zeroed `sigset_t` and `timespec` are valid, and only this thread's mask changes.
    unsafe {
        let (mut signals, mut previous) = (mem::zeroed(), mem::zeroed());
        libc::sigaddset(&mut signals, libc::SIGPIPE);
        libc::sigaddset(&mut signals, libc::SIGXFSZ);
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, &mut previous);
        let outcome = write();
        if has_failed(&outcome) {
            libc::sigtimedwait(&signals, ptr::null_mut(), &mem::zeroed());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &previous, ptr::null_mut());
        outcome
    }
}
