//! A view of an AQL ring and its two indices, wherever they live.

use crate::sync::RingSlot;
use crate::sync::atomic::AtomicU64;

#[derive(Clone, Copy)]
pub struct RingView {
    slots: *const RingSlot,
    mask: u64,
    write_index: *const AtomicU64,
    read_index: *const AtomicU64,
}

// SAFETY: a ring is a set of shared references to `Sync` data.
unsafe impl Send for RingView {}
// SAFETY: as for `Send`.
unsafe impl Sync for RingView {}

impl RingView {
    /// # Safety
    /// `slots` points at `size` slots, and `size` is a power of two. The slots and both indices
    /// stay valid for as long as this view or a copy of it is used.
    pub unsafe fn new(
        slots: *const RingSlot,
        size: u32,
        write_index: *const AtomicU64,
        read_index: *const AtomicU64,
    ) -> Self {
        Self { slots, mask: u64::from(size) - 1, write_index, read_index }
    }

    #[inline(always)]
    pub fn size(&self) -> u64 {
        self.mask + 1
    }

    /// The slot of the packet with this id.
    #[inline(always)]
    pub fn slot(&self, id: u64) -> &RingSlot {
        // SAFETY: the mask keeps the offset inside the slots that were passed to `new`.
        unsafe { &*self.slots.add((id & self.mask) as usize) }
    }

    #[inline(always)]
    pub fn write_index(&self) -> &AtomicU64 {
        // SAFETY: `new` requires the index to stay valid while the view is used.
        unsafe { &*self.write_index }
    }

    #[inline(always)]
    pub fn read_index(&self) -> &AtomicU64 {
        // SAFETY: `new` requires the index to stay valid while the view is used.
        unsafe { &*self.read_index }
    }
}
