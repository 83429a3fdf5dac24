//! Accessors of the [`Note`] that both a packet in a batch and a completed packet have.

use crate::Kernel;
use crate::abi::Note;

/// The thread and the time of a packet's launch. Both fields are 0 without
/// [`Needs::ORIGIN`](crate::Needs::ORIGIN).
///
/// If threads share a queue, one thread's doorbell can announce a packet that another has just
/// published. The packet then has its own thread and that doorbell's time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The Linux id of the thread that reserved the packet's slot. 0 if a GPU reserved it.
    pub thread: u32,
    /// The time of the doorbell, on the clock of [`Host::now`](crate::Host::now). It may be some
    /// tens of nanoseconds early.
    pub time: u64,
}

#[inline]
pub(super) fn get_origin(note: &Note) -> Origin {
    Origin { thread: note.thread, time: note.time }
}

/// # Safety
/// The host filled in `note`, for a dispatch, and keeps it valid.
#[inline]
#[track_caller]
pub(super) unsafe fn get_kernel(note: &Note) -> &Kernel {
    assert!(!note.kernel.is_null(), "`kernel()` requires `Needs::KERNELS` in the plugin's `Info`");
    // SAFETY: `note.kernel` is not null, and the host keeps it valid for as long as `note`.
    unsafe { Kernel::from_raw_ref(&note.kernel) }
}
