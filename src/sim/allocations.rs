//! The simulator's GPU memory. Every access is bounds-checked, so a packet cannot reach other
//! memory.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ptr::NonNull;

/// The layout of each allocation, by start address.
#[derive(Default)]
pub(super) struct AllocationTable(BTreeMap<u64, Layout>);

impl AllocationTable {
    /// Allocates zeroed memory that is aligned to 64 bytes.
    pub fn allocate(&mut self, size: usize) -> Option<NonNull<u8>> {
        let layout = Layout::from_size_align(size.max(1), 64).ok()?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
        self.0.insert(start.as_ptr() as u64, layout);
        Some(start)
    }

    pub fn free(&mut self, start: NonNull<u8>) {
        if let Some(layout) = self.0.remove(&(start.as_ptr() as u64)) {
            // SAFETY: `start` was in the table, so `allocate` returned it for `layout` and it is
            // live.
            unsafe { alloc::dealloc(start.as_ptr(), layout) };
        }
    }

    pub fn contains_range(&self, address: u64, size: usize) -> bool {
        let preceding = self.0.range(..=address).next_back();
        preceding.is_some_and(|(start, layout)| {
            (address - start).saturating_add(size as u64) <= layout.size() as u64
        })
    }

    pub fn read(&self, address: u64, bytes: &mut [u8]) -> bool {
        let size = bytes.len();
        if !self.contains_range(address, size) {
            return false;
        }
        // SAFETY: `contains_range` found the source range inside a live allocation.
        unsafe { std::ptr::copy(address as *const u8, bytes.as_mut_ptr(), size) };
        true
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) -> bool {
        if !self.contains_range(address, bytes.len()) {
            return false;
        }
        // SAFETY: `contains_range` found the destination range inside a live allocation.
        unsafe { std::ptr::copy(bytes.as_ptr(), address as *mut u8, bytes.len()) };
        true
    }
}

impl Drop for AllocationTable {
    fn drop(&mut self) {
        while let Some(start) =
            self.0.keys().next().and_then(|&start| NonNull::new(start as *mut u8))
        {
            self.free(start);
        }
    }
}
