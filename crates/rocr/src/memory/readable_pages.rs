//! A cache of the pages from which kernel arguments have been read.
//!
//! A packet may contain any address: an invalid one from the program or a plugin, or device memory
//! that the host has not mapped. So each page is probed once with a system call. Programs allocate
//! arguments from pools, so nearly all lookups hit. The result determines the `kernarg_size` of an
//! `aqlhook_note`, within which C plugins read directly. aqlhook's own reads go through
//! [`allocations`](crate::memory::allocations), and cannot fault.
//!
//! Slots are independent and hold only pages that were readable, so a race cannot change a result.

use std::sync::atomic::{AtomicU64, Ordering};

const PAGE_BYTES: u64 = 4096;
/// Covers 256 MiB of pools. Only the slots in use consume physical memory.
const SLOT_COUNT: usize = 1 << 16;

/// Each slot holds a page number plus 1, or 0 if empty.
static READABLE_PAGES: [AtomicU64; SLOT_COUNT] = [const { AtomicU64::new(0) }; SLOT_COUNT];

/// Must be called before the allocation of `size` bytes at `address` is freed.
pub(crate) fn invalidate_range(address: u64, size: u64) {
    let pages = address / PAGE_BYTES..(address + size).div_ceil(PAGE_BYTES);
    for page in pages.clone().take(SLOT_COUNT) {
        let slot = &READABLE_PAGES[page as usize % SLOT_COUNT];
        if pages.contains(&slot.load(Ordering::Relaxed).wrapping_sub(1)) {
            slot.store(0, Ordering::Relaxed);
        }
    }
}

/// Whether `size` bytes at `address` are readable. On a cache miss, `can_read` probes one byte.
#[inline]
pub(crate) fn is_range_readable(address: u64, size: usize, can_read: impl Fn(u64) -> bool) -> bool {
    let Some(end) = address.checked_add(size as u64) else { return false };
    (address / PAGE_BYTES..end.div_ceil(PAGE_BYTES)).all(|page| {
        let slot = &READABLE_PAGES[page as usize % SLOT_COUNT];
        if slot.load(Ordering::Relaxed) == page + 1 {
            return true;
        }
        let is_readable = can_read(page * PAGE_BYTES);
        if is_readable {
            slot.store(page + 1, Ordering::Relaxed);
        }
        is_readable
    })
}
