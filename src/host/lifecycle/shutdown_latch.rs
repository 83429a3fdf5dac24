//! The state that exiting threads and the monitor thread share. Every method is async-signal-safe.
//!
//! An exiting thread's stores precede its release of `is_requested`. The monitor releases `is_done`,
//! so a thread that sees that flag also sees all that the plugins wrote.

use crate::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering};

/// The capacity of `exiting_threads`. A callback on any further exiting thread is detected by its
/// timeout instead.
pub const MAX_EXITING_THREADS: usize = 8;

/// How a thread ends the process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExitKind {
    /// `exit`, which waits for running kernels.
    Normal,
    /// `_exit`, `quick_exit` or `exec`.
    Immediate,
}

/// A one-way shutdown request, with its cause, and the flag that reports its completion.
#[derive(Default)]
pub struct ShutdownLatch {
    is_requested: AtomicBool,
    is_immediate: AtomicBool,
    signal: AtomicI32,
    /// Each is 0, or a thread that never returns from the callback that it may be in.
    exiting_threads: [AtomicUsize; MAX_EXITING_THREADS],
    is_done: AtomicBool,
}

impl ShutdownLatch {
    pub fn request_exit(&self, kind: ExitKind, thread: usize) {
        let order = Ordering::Relaxed;
        self.is_immediate.fetch_or(kind == ExitKind::Immediate, order);
        let try_claim = |slot: &AtomicUsize| slot.compare_exchange(0, thread, order, order).is_ok();
        for slot in &self.exiting_threads {
            if try_claim(slot) {
                break;
            }
        }
        self.is_requested.store(true, Ordering::Release);
    }

    /// Only the first `signal` is kept, because it would have ended the process.
    pub fn request_termination(&self, signal: i32) {
        let _ = self.signal.compare_exchange(0, signal, Ordering::Relaxed, Ordering::Relaxed);
        self.is_immediate.store(true, Ordering::Relaxed);
        self.is_requested.store(true, Ordering::Release);
    }

    pub fn is_requested(&self) -> bool {
        self.is_requested.load(Ordering::Acquire)
    }

    /// Whether the process ends without waiting for running kernels.
    pub fn is_immediate(&self) -> bool {
        self.is_immediate.load(Ordering::Relaxed)
    }

    /// The signal that must terminate the process, even if a thread has also called `exit`.
    pub fn get_signal(&self) -> Option<i32> {
        Some(self.signal.load(Ordering::Relaxed)).filter(|&signal| signal != 0)
    }

    pub fn is_exiting(&self, thread: usize) -> bool {
        self.exiting_threads.iter().any(|slot| slot.load(Ordering::Relaxed) == thread)
    }

    pub fn set_done(&self) {
        self.is_done.store(true, Ordering::Release);
    }

    pub fn is_done(&self) -> bool {
        self.is_done.load(Ordering::Acquire)
    }
}
