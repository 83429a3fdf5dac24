//! Private copies of memory that the application or a GPU may change or free, so that safe code can
//! borrow it as a slice.

use std::cell::RefCell;
use std::panic::RefUnwindSafe;

use zerocopy::{FromBytes, FromZeros, IntoBytes};

/// One copy for each index, made on first use. Allocations are reused after [`Self::clear`].
#[derive(Default)]
pub(super) struct Snapshots {
    generation: u64,
    slots: RefCell<Vec<SnapshotSlot>>,
}

// A slot is valid only once it is completely filled.
impl RefUnwindSafe for Snapshots {}

#[derive(Default)]
struct SnapshotSlot {
    /// The generation in which the slot was filled.
    generation: Option<u64>,
    size: usize,
    storage: Vec<CacheLine>,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

impl Snapshots {
    #[inline(always)]
    pub fn clear(&mut self) {
        self.generation += 1;
    }

    /// Returns the copy at `index`, aligned to 64. The first call passes its `size` bytes to
    /// `fill`; if `fill` returns false, the copy is empty.
    pub fn get_or_fill(
        &self,
        index: usize,
        size: usize,
        fill: impl FnOnce(&mut [u8]) -> bool,
    ) -> &[u8] {
        let mut slots = self.slots.borrow_mut();
        if slots.len() <= index {
            slots.resize_with(index + 1, SnapshotSlot::default);
        }
        let slot = &mut slots[index];
        if slot.generation != Some(self.generation) {
            slot.storage.resize_with(size.div_ceil(size_of::<CacheLine>()), CacheLine::new_zeroed);
            slot.size = if fill(&mut slot.storage.as_mut_bytes()[..size]) { size } else { 0 };
            slot.generation = Some(self.generation);
        }
        // SAFETY: the heap block of `storage` holds `size` bytes. It is neither written nor freed
        // until `generation` changes or `self` is dropped, and both need exclusive access.
        unsafe { std::slice::from_raw_parts(slot.storage.as_ptr().cast(), slot.size) }
    }
}
