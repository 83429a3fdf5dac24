//! File descriptors that aqlhook owns in the application's process. The application may close one
//! and reuse its number, so each use checks the inode. A forked child closes them all.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::Mutex;

use rustix::fs::{OFlags, Stat, fstat};

use crate::sync::ignore_poison;

static OPEN_DESCRIPTORS: Mutex<Vec<DescriptorIdentity>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, PartialEq, Eq)]
struct DescriptorIdentity {
    raw_fd: RawFd,
    device_and_inode: (u64, u64),
}

impl DescriptorIdentity {
    fn get_status(&self) -> Option<Stat> {
        let status = fstat(borrow_descriptor(self.raw_fd)).ok()?;
        ((status.st_dev, status.st_ino) == self.device_and_inode).then_some(status)
    }

    fn close(&self) {
        if self.get_status().is_some() {
            // SAFETY: `raw_fd` still refers to our inode, and `CheckedDescriptor` rechecks each use.
            unsafe { libc::close(self.raw_fd) };
        }
    }
}

pub(crate) struct CheckedDescriptor(DescriptorIdentity);

impl CheckedDescriptor {
    pub fn new(file: impl Into<OwnedFd>) -> io::Result<Self> {
        let mut file = file.into();
        // Avoid descriptors 0 to 2, to which the application would print.
        if file.as_raw_fd() <= libc::STDERR_FILENO {
            file = file.as_fd().try_clone_to_owned()?;
        }
        let status = fstat(&file)?;
        let identity = DescriptorIdentity {
            raw_fd: file.into_raw_fd(),
            device_and_inode: (status.st_dev, status.st_ino),
        };
        ignore_poison(OPEN_DESCRIPTORS.lock()).push(identity);
        Ok(Self(identity))
    }

    /// Occupies a descriptor number, with an inode that no descriptor of the program has.
    pub fn reserve() -> io::Result<Self> {
        Self::new(io::pipe()?.0)
    }

    /// Returns the descriptor and its status, or `None` if the application has closed it.
    pub fn get(&self) -> Option<(BorrowedFd<'_>, Stat)> {
        self.0.get_status().map(|status| (borrow_descriptor(self.0.raw_fd), status))
    }

    /// Replaces the descriptor with `file` if both have the same device and inode.
    pub fn replace_if_same_file(&mut self, file: OwnedFd) -> Option<()> {
        fstat(&file)
            .ok()
            .filter(|status| (status.st_dev, status.st_ino) == self.0.device_and_inode)?;
        let new = Self::new(file).ok()?;
        // Do not close the old number: the new descriptor may have reused it.
        std::mem::ManuallyDrop::new(std::mem::replace(self, new)).unregister();
        Some(())
    }

    fn unregister(&self) {
        let mut descriptors = ignore_poison(OPEN_DESCRIPTORS.lock());
        if let Some(index) = descriptors.iter().position(|identity| *identity == self.0) {
            descriptors.swap_remove(index);
        }
    }
}

impl Drop for CheckedDescriptor {
    fn drop(&mut self) {
        self.unregister();
        self.0.close();
    }
}

/// The caller checks with `fstat` which file `raw_fd` refers to before it writes there.
pub(super) fn borrow_descriptor(raw_fd: RawFd) -> BorrowedFd<'static> {
    assert!(raw_fd >= 0, "descriptor {raw_fd} is negative");
    // SAFETY: `raw_fd` is not -1, and a system call on a closed descriptor only fails with EBADF.
    unsafe { BorrowedFd::borrow_raw(raw_fd) }
}

pub(super) fn is_same_file(first: &Stat, second: &Stat) -> bool {
    (first.st_dev, first.st_ino) == (second.st_dev, second.st_ino)
}

/// Duplicates the application's descriptor for the file at `path`, if that is its stdout, its
/// stderr, or the number that `path` ends in, as in `/dev/fd/3`.
///
/// A duplicate shares the program's file offset. With a second `open`, each side would overwrite
/// what the other has written.
pub(super) fn duplicate_program_descriptor(path: &Path) -> Option<OwnedFd> {
    let target = rustix::fs::stat(path).ok()?;
    let named_descriptor = path.file_name()?.to_str().and_then(|name| name.parse::<u16>().ok());
    let numbers = named_descriptor.map(RawFd::from).into_iter();
    let is_writable_target = |file: &BorrowedFd<'_>| {
        fstat(file).is_ok_and(|status| is_same_file(&status, &target))
            && rustix::fs::fcntl_getfl(file)
                .is_ok_and(|flags| flags.intersects(OFlags::WRONLY | OFlags::RDWR))
    };
    let mut candidates =
        numbers.chain([libc::STDOUT_FILENO, libc::STDERR_FILENO]).map(borrow_descriptor);
    candidates.find(is_writable_target)?.try_clone_to_owned().ok()
}

/// Closes every `CheckedDescriptor` after `fork`, so that the child does not keep its parent's
/// files locked or its pipes open.
pub fn close_descriptors_in_child() {
    // `try_lock`, because a thread that held the lock does not exist in the child.
    if let Ok(mut descriptors) = OPEN_DESCRIPTORS.try_lock() {
        for identity in descriptors.drain(..) {
            identity.close();
        }
    }
}
