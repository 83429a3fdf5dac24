//! The protocol by which a queue requests scratch memory from ROCr. No kernel accesses the memory.

use std::ptr;
use std::sync::atomic::Ordering;

use aqlhook::aql::{KernelDispatch, Launch};

use super::compute::AmdQueueHandle;

// The request codes that ROCr reads from `queue_inactive_signal`.
const SCRATCH_REQUEST_CODE: i64 = 1;
const SCRATCH_RECLAIM_CODE: i64 = 512;

/// The bytes per work-item that `KernelFault::Scratch` requests for a kernel without scratch.
const FORCED_SCRATCH_BYTES: u32 = 256;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum ScratchState {
    #[default]
    Idle,
    Requested,
    /// ROCr granted a large allocation only to the packet with this id.
    UseOnce(u64),
    NeedsReclaim,
    ReclaimRequested,
}

impl ScratchState {
    /// Returns whether `launch` may start. Requests more scratch if the queue has too little.
    pub fn try_acquire(
        &mut self,
        amd_queue: &AmdQueueHandle,
        packet_id: u64,
        launch: &Launch,
        force_request: bool,
    ) -> bool {
        let required_bytes = launch.private_segment_size();
        let is_single_use = || amd_queue.load_properties().use_scratch_once();
        match *self {
            Self::Idle if required_bytes == 0 && !force_request => true,
            Self::Idle => {
                let queue_pointer = amd_queue.as_ptr();
                // SAFETY: the `AmdQueue` outlives the engine.
                let allocated_bytes = unsafe {
                    ptr::read_volatile(&raw const (*queue_pointer).scratch_wave64_lane_byte_size)
                };
                let is_sufficient = required_bytes <= allocated_bytes && !force_request;
                // ROCr reads the size from the packet at the read index.
                if !is_sufficient
                    && amd_queue.ring.read_index().load(Ordering::Relaxed) == packet_id
                {
                    if required_bytes == 0 {
                        let slot =
                            ptr::from_ref(amd_queue.ring.slot(packet_id)).cast::<KernelDispatch>();
                        // SAFETY: the packet processor owns a published slot, whose body is in a
                        // cell.
                        unsafe { (*slot.cast_mut()).private_segment_size = FORCED_SCRATCH_BYTES };
                    }
                    if amd_queue.try_notify_runtime(SCRATCH_REQUEST_CODE) {
                        *self = Self::Requested;
                    }
                }
                is_sufficient
            }
            Self::Requested if amd_queue.is_acknowledged() => {
                *self = if is_single_use() { Self::UseOnce(packet_id) } else { Self::Idle };
                true
            }
            Self::ReclaimRequested if amd_queue.is_acknowledged() && !is_single_use() => {
                *self = Self::Idle;
                self.try_acquire(amd_queue, packet_id, launch, force_request)
            }
            _ => false,
        }
    }

    /// Marks single-use scratch for reclaim if `packet_id` was its user.
    pub fn finish_packet(&mut self, packet_id: u64) {
        if *self == Self::UseOnce(packet_id) {
            *self = Self::NeedsReclaim;
        }
    }

    pub fn request_reclaim(&mut self, amd_queue: &AmdQueueHandle) {
        if *self == Self::NeedsReclaim && amd_queue.try_notify_runtime(SCRATCH_RECLAIM_CODE) {
            *self = Self::ReclaimRequested;
        }
    }
}
