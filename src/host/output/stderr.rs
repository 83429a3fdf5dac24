//! The stream for all of aqlhook's messages.
//!
//! Descriptor 2 is not always stderr: once it is closed, the program's next file gets that number.

use std::io::{self, IsTerminal, Write};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::OnceLock;

use rustix::fs::{FileType, OFlags, Stat, fstat};

use super::descriptor::{CheckedDescriptor, borrow_descriptor, is_same_file};
use super::write_signals::write_blocking;

/// The status of descriptor 2 when this library was loaded, which is before `main` if preloaded.
static INITIAL_STATUS: OnceLock<Stat> = OnceLock::new();
static DUPLICATE: OnceLock<CheckedDescriptor> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = record_initial_status;

extern "C" fn record_initial_status() {
    if let Ok(status) = fstat(borrow_descriptor(libc::STDERR_FILENO)) {
        let _ = INITIAL_STATUS.set(status);
    }
}

/// The program's stderr. A write never reaches a data file that has reused descriptor 2, and a
/// failed write raises no signal.
pub struct Stderr;

impl Stderr {
    /// Duplicates the current stderr for all later writes, even if the program replaces descriptor
    /// 2.
    pub fn retain() {
        if DUPLICATE.get().is_none()
            && let Some(file) = duplicate_stderr()
            && let Ok(descriptor) = CheckedDescriptor::new(file)
        {
            let _ = DUPLICATE.set(descriptor);
        }
    }
}

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let duplicate = DUPLICATE.get().and_then(CheckedDescriptor::get).map(|(file, _)| file);
        match duplicate.or_else(get_stderr).map(|file| write_blocking(file, None, bytes)) {
            // As for any Rust program, a closed stderr discards everything.
            None => Ok(bytes.len()),
            Some(Err(error)) if error.raw_os_error() == Some(libc::EBADF) => Ok(bytes.len()),
            Some(outcome) => outcome,
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Returns descriptor 2, unless it may be a data file or a socket that has reused the number.
fn get_stderr() -> Option<BorrowedFd<'static>> {
    let file = borrow_descriptor(libc::STDERR_FILENO);
    let status = fstat(file).ok()?;
    let is_redirected = || {
        // Python and Rust set close-on-exec on each file that they open; `dup2` clears it.
        rustix::io::fcntl_getfd(file).is_ok_and(|flags| flags.is_empty())
            && (FileType::from_raw_mode(status.st_mode).is_fifo()
                || file.is_terminal()
                || fstat(borrow_descriptor(libc::STDOUT_FILENO))
                    .is_ok_and(|out| is_same_file(&out, &status)))
    };
    (is_initial_stderr(&status) || is_redirected()).then_some(file)
}

fn is_initial_stderr(status: &Stat) -> bool {
    INITIAL_STATUS.get().is_some_and(|initial| is_same_file(initial, status))
}

fn duplicate_stderr() -> Option<OwnedFd> {
    if let Some(file) = get_stderr() {
        return file.try_clone_to_owned().ok();
    }
    // The program has replaced descriptor 2. Its parent usually still has the original.
    let path = format!("/proc/{}/fd/2", std::os::unix::process::parent_id());
    rustix::fs::stat(&path).ok().filter(is_initial_stderr)?;
    let flags =
        OFlags::WRONLY | OFlags::APPEND | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    rustix::fs::open(&path, flags, rustix::fs::Mode::empty()).ok()
}
