//! Synchronization primitives: the drain lock, ring slots, fences and SPSC channels. The engine
//! takes its atomics and locks from here, and `--cfg aqlhook_loom` replaces them with loom's.
//!
//! `Arc` is always std's, which loom does not see; no protocol relies on its ordering.

mod drain_lock;
mod fence;
mod ring_slot;
mod spsc;
mod thread_context;

pub(crate) use drain_lock::{DrainGuard, DrainLock, ThreadToken};
pub use fence::register_membarrier;
pub(crate) use fence::{heavy_fence, light_fence, needs_membarrier_registration};
use fence::{is_membarrier_registered, light_fence_unchecked};
pub(crate) use ring_slot::{RingSlot, prefetch_for_writing, store_fence};
pub(crate) use spsc::{DuplexEndpoint, create_duplex_channel};
#[cfg(not(aqlhook_loom))]
pub use thread_context::release_other_thread_slots;
pub(crate) use thread_context::{ThreadContext, get_thread_context, try_get_thread_context};

#[cfg(aqlhook_loom)]
pub(crate) use loom::{cell::UnsafeCell, sync as primitives, thread::yield_now};
#[cfg(not(aqlhook_loom))]
use std::{sync as primitives, thread::yield_now};

pub use primitives::atomic;
pub(crate) use primitives::{Condvar, MutexGuard, RwLock};

/// A mutex without poisoning: every lock here guards state that stays consistent across a panic.
#[derive(Debug, Default)]
pub struct Mutex<T>(primitives::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(primitives::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        ignore_poison(self.0.lock())
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(std::sync::TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(std::sync::TryLockError::WouldBlock) => None,
        }
    }
}

pub fn ignore_poison<T>(result: std::sync::LockResult<T>) -> T {
    result.unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// std's cell with loom's interface.
#[cfg(not(aqlhook_loom))]
#[derive(Debug)]
#[repr(transparent)]
pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

#[cfg(not(aqlhook_loom))]
impl<T> UnsafeCell<T> {
    pub fn new(value: T) -> Self {
        Self(std::cell::UnsafeCell::new(value))
    }

    #[inline(always)]
    pub fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
        access(self.0.get())
    }
}

/// Declares a function that returns this thread's `Cell`, or that of loom's current thread.
#[doc(hidden)]
#[macro_export]
macro_rules! thread_cell {
    ($(#[$doc:meta])* fn $name:ident() -> $type:ty = $value:expr;) => {
        $(#[$doc])*
        #[inline(always)]
        fn $name() -> &'static std::cell::Cell<$type> {
            #[cfg(not(aqlhook_loom))]
            std::thread_local!(static CELL: std::cell::Cell<$type> = const { std::cell::Cell::new($value) });
            #[cfg(aqlhook_loom)]
            loom::thread_local!(static CELL: std::cell::Cell<$type> = std::cell::Cell::new($value));
            // SAFETY: the cell lives as long as its thread, and a reference to it cannot leave
            // that.
            unsafe { &*CELL.with(std::ptr::from_ref) }
        }
    };
}
pub use crate::thread_cell;

/// Sets a cell for a scope. The previous value is restored even if a handler throws.
pub struct CellGuard<'a, T: Copy> {
    cell: &'a std::cell::Cell<T>,
    previous: T,
}

impl<'a, T: Copy> CellGuard<'a, T> {
    #[inline(always)]
    pub fn new(cell: &'a std::cell::Cell<T>, value: T) -> Self {
        Self { cell, previous: cell.replace(value) }
    }
}

impl<T: Copy> Drop for CellGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.cell.set(self.previous);
    }
}

/// Loom has no time, so there this only lets other threads run.
pub fn sleep(duration: std::time::Duration) {
    if cfg!(aqlhook_loom) { yield_now() } else { std::thread::sleep(duration) }
}
