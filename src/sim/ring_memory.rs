//! The slots and indices of a ring, on the heap.

use zerocopy::FromZeros;

use crate::aql::HsaQueue;
use crate::backend::RingView;
use crate::sync::RingSlot;
use crate::sync::atomic::AtomicU64;

pub(super) struct RingMemory {
    slots: Vec<RingSlot>,
    /// In a vector, so that views stay valid when this struct moves.
    indices: Vec<AtomicU64>,
}

impl RingMemory {
    pub fn new(slots: u32) -> Self {
        assert!(
            slots.is_power_of_two() && (2..=1 << 17).contains(&slots),
            "a ring cannot have {slots} slots"
        );
        Self {
            slots: (0..slots).map(|_| RingSlot::empty()).collect(),
            indices: vec![AtomicU64::new(0), AtomicU64::new(0)],
        }
    }

    /// # Safety
    /// The view is not used after this memory is dropped.
    pub unsafe fn as_ring(&self) -> RingView {
        // SAFETY: the view does not outlive `self`, and `new` checked that the size is a power of
        // two.
        unsafe {
            RingView::new(
                self.slots.as_ptr(),
                self.slots.len() as u32,
                &self.indices[0],
                &self.indices[1],
            )
        }
    }

    pub fn to_hsa_queue(&self, id: u64) -> HsaQueue {
        let (base_address, size) = (self.slots.as_ptr() as u64, self.slots.len() as u32);
        HsaQueue { features: 1, base_address, size, id, ..HsaQueue::new_zeroed() }
    }
}
