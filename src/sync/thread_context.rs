//! The hot path's per-thread state, accessed without a function call.
//!
//! In a loaded library each use of a thread-local is a call into the dynamic linker, and a handler
//! costs little more than that. So a thread claims a slot in a table, by its thread pointer. One
//! whose slot is occupied falls back to a thread-local. Only its own thread reads a slot's cells,
//! so the claim and the release order all that needs it, and no loom model is needed.

use std::cell::Cell;
use std::ptr;

/// The cells of the running thread.
pub struct ThreadContext {
    /// The queue whose handlers it may be in.
    pub current_queue: Cell<*const ()>,
    /// The handler call that the thread is in.
    pub handler_call: Cell<*const ()>,
}

impl ThreadContext {
    const fn new() -> Self {
        Self { current_queue: Cell::new(ptr::null()), handler_call: Cell::new(ptr::null()) }
    }
}

#[cfg(aqlhook_loom)]
pub fn get_thread_context() -> &'static ThreadContext {
    loom::thread_local!(static THREAD_CONTEXT: ThreadContext = ThreadContext::new());
    // SAFETY: the cells live as long as their thread, and a reference to them cannot leave that.
    unsafe { &*THREAD_CONTEXT.with(ptr::from_ref) }
}

#[cfg(aqlhook_loom)]
pub fn try_get_thread_context() -> Option<&'static ThreadContext> {
    Some(get_thread_context())
}

#[cfg(not(aqlhook_loom))]
pub use table::release_other_thread_slots;
#[cfg(not(aqlhook_loom))]
pub(crate) use table::{get_thread_context, try_get_thread_context};

#[cfg(not(aqlhook_loom))]
mod table {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    const THREAD_SLOT_COUNT: usize = 1024;

    #[repr(align(64))]
    struct ThreadSlot {
        /// The thread pointer of the slot's owner, or 0.
        thread_pointer: AtomicUsize,
        context: ThreadContext,
    }

    // SAFETY: only a slot's owner uses its cells.
    unsafe impl Sync for ThreadSlot {}

    static THREAD_SLOTS: [ThreadSlot; THREAD_SLOT_COUNT] = [const {
        ThreadSlot { thread_pointer: AtomicUsize::new(0), context: ThreadContext::new() }
    }; THREAD_SLOT_COUNT];

    /// Releases the slot when its thread ends.
    struct ThreadSlotGuard(Option<&'static ThreadSlot>);

    impl Drop for ThreadSlotGuard {
        fn drop(&mut self) {
            if let Some(ThreadSlot { thread_pointer, context }) = self.0 {
                FALLBACK_CONTEXT
                    .with(|fallback| fallback.current_queue.set(context.current_queue.take()));
                FALLBACK_CONTEXT
                    .with(|fallback| fallback.handler_call.set(context.handler_call.take()));
                thread_pointer.store(0, Ordering::Release);
            }
        }
    }

    thread_local! {
        static FALLBACK_CONTEXT: ThreadContext = const { ThreadContext::new() };
        static SLOT_GUARD: ThreadSlotGuard = {
            let (pointer, slot) = locate_thread_slot();
            let claim = slot.thread_pointer.compare_exchange(0, pointer, Ordering::Acquire, Ordering::Relaxed);
            ThreadSlotGuard(claim.is_ok().then_some(slot))
        };
    }

    #[inline(always)]
    fn locate_thread_slot() -> (usize, &'static ThreadSlot) {
        let pointer: usize;
        // SAFETY: the ABI has each thread's pointer there, and it never changes.
        unsafe {
            std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(pure, nomem, nostack, preserves_flags));
        }
        // Stacks are a power of two and a guard page apart.
        (pointer, &THREAD_SLOTS[(pointer >> 12) % THREAD_SLOT_COUNT])
    }

    /// Call it in a forked child. Its new threads reuse the stacks, and so the thread pointers, of
    /// the parent's other threads.
    pub fn release_other_thread_slots() {
        let (pointer, _) = locate_thread_slot();
        for ThreadSlot { thread_pointer, context } in &THREAD_SLOTS {
            if ![0, pointer].contains(&thread_pointer.load(Ordering::Relaxed)) {
                context.current_queue.take();
                context.handler_call.take();
                thread_pointer.store(0, Ordering::Relaxed);
            }
        }
    }

    /// Makes no function call. `None` for a thread that has no slot.
    #[inline(always)]
    pub fn try_get_thread_context() -> Option<&'static ThreadContext> {
        let (pointer, slot) = locate_thread_slot();
        (slot.thread_pointer.load(Ordering::Relaxed) == pointer).then_some(&slot.context)
    }

    #[inline(always)]
    pub fn get_thread_context() -> &'static ThreadContext {
        try_get_thread_context().unwrap_or_else(claim_slot_or_get_fallback)
    }

    #[cold]
    #[inline(never)]
    fn claim_slot_or_get_fallback() -> &'static ThreadContext {
        match SLOT_GUARD.try_with(|claim| claim.0) {
            Ok(Some(slot)) => &slot.context,
            // SAFETY: the cells live as long as their thread, and a reference cannot leave that.
            _ => unsafe { &*FALLBACK_CONTEXT.with(ptr::from_ref) },
        }
    }
}
