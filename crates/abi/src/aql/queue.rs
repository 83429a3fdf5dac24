//! The structs that describe a queue to the application and to the GPU.

use bitfield_struct::bitfield;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Signal, open_enum};

open_enum! {
    /// `hsa_queue_type_t`.
    QueueType(u32) {
        /// Any number of producers.
        MULTI = 0,
        /// One producer.
        SINGLE = 1,
        /// The agent's one queue for cooperative launches, which every creator shares.
        COOPERATIVE = 2,
    }
}

/// `hsa_queue_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct HsaQueue {
    /// Whether the queue allows several producers.
    pub queue_type: QueueType,
    /// Bit 0: supports kernel dispatches. Bit 1: supports agent dispatches.
    pub features: u32,
    /// The address of the ring's first slot.
    pub base_address: u64,
    /// A producer stores a packet's id here once the packet is published.
    pub doorbell_signal: Signal,
    /// The number of slots, a power of two.
    pub size: u32,
    /// Must be zero.
    pub reserved1: u32,
    /// Unique in the process. A shadow queue has the id of its hardware queue.
    pub id: u64,
}

/// `amd_queue_properties_t`.
#[bitfield(u32)]
#[derive(PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct QueueProperties {
    /// Kernels may trap.
    pub enable_trap_handler: bool,
    /// Addresses have 64 bits.
    pub is_ptr64: bool,
    /// Registers are reserved for a debugger's trap handler.
    pub enable_trap_handler_debug_sgprs: bool,
    /// The packet processor writes start and end times into completion signals.
    pub enable_profiling: bool,
    /// The queue's scratch memory is released after one dispatch.
    pub use_scratch_once: bool,
    #[bits(27)]
    __: u32,
}

/// `amd_queue_t`, to which every `hsa_queue_t` of ROCr belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, align(64))]
pub struct AmdQueue {
    /// The part that HSA defines.
    pub hsa_queue: HsaQueue,
    /// The firmware's capability bits.
    pub caps: u32,
    /// Unused.
    pub reserved1: [u32; 3],
    /// The write index: the id that the next reserved packet gets.
    pub write_dispatch_id: u64,
    /// The high half of the LDS aperture's address.
    pub group_segment_aperture_base_hi: u32,
    /// The high half of the scratch aperture's address.
    pub private_segment_aperture_base_hi: u32,
    /// The number of compute units minus 1.
    pub max_cu_id: u32,
    /// The number of waves on a compute unit minus 1.
    pub max_wave_id: u32,
    /// The highest doorbell so far, on GPUs older than gfx9.
    pub max_legacy_doorbell_dispatch_id_plus_1: u64,
    /// The lock for `max_legacy_doorbell_dispatch_id_plus_1`.
    pub legacy_doorbell_lock: u32,
    /// Unused.
    pub reserved2: [u32; 9],
    /// The read index: slots of lower ids may be used again.
    pub read_dispatch_id: u64,
    /// The offset of `read_dispatch_id`, for the firmware.
    pub read_dispatch_id_field_base_byte_offset: u32,
    /// The scratch size register.
    pub compute_tmpring_size: u32,
    /// The buffer descriptor of scratch memory.
    pub scratch_resource_descriptor: [u32; 4],
    /// The base address of scratch memory.
    pub scratch_backing_memory_location: u64,
    /// The size of scratch memory.
    pub scratch_backing_memory_byte_size: u64,
    /// The scratch bytes of one lane.
    pub scratch_wave64_lane_byte_size: u32,
    /// Profiling and other flags.
    pub queue_properties: QueueProperties,
    /// The last packet that used scratch memory.
    pub scratch_last_used_index: u64,
    /// The packet processor reports errors and scratch requests here.
    pub queue_inactive_signal: Signal,
    /// State of the alternate scratch memory. Its layout differs between releases.
    pub alternate_scratch: [u32; 14],
}
