//! An allocator that counts each thread's allocations and bytes.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// A test binary installs this as its `#[global_allocator]`. The counters are thread-local, so tests
/// that run in parallel do not affect each other.
pub struct CountingAllocator;

thread_local! {
    static ALLOCATION_COUNT: Cell<u64> = const { Cell::new(0) };
    static LIVE_BYTES: Cell<isize> = const { Cell::new(0) };
    static PEAK_BYTES: Cell<isize> = const { Cell::new(0) };
}

// SAFETY: every call is forwarded unchanged to `System`.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATION_COUNT.set(ALLOCATION_COUNT.get() + 1);
        LIVE_BYTES.set(LIVE_BYTES.get() + layout.size() as isize);
        PEAK_BYTES.set(PEAK_BYTES.get().max(LIVE_BYTES.get()));
        // SAFETY: `GlobalAlloc::alloc` requires that `layout` has a nonzero size.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.set(LIVE_BYTES.get() - layout.size() as isize);
        // SAFETY: `alloc` obtained `pointer` from `System` with this `layout`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Returns the number of allocations by this thread.
pub fn get_allocation_count() -> u64 {
    ALLOCATION_COUNT.get()
}

/// Returns the peak of the bytes that `work` has allocated and not freed on this thread.
pub fn measure_peak_bytes(work: impl FnOnce()) -> isize {
    LIVE_BYTES.set(0);
    PEAK_BYTES.set(0);
    work();
    assert!(PEAK_BYTES.get() > 0, "CountingAllocator is not the global allocator");
    PEAK_BYTES.get()
}
