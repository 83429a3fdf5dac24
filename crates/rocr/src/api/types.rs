//! The HSA constants that this crate uses, and the structs that [`hsa`](aqlhook::hsa) leaves
//! opaque.

use std::ffi::c_void;

use aqlhook::aql::HsaQueue;

pub use aqlhook::hsa::{Agent, ErrorCallback, Region, Status};

pub const REGION_INFO_SEGMENT: u32 = 0;
pub const REGION_INFO_GLOBAL_FLAGS: u32 = 1;
pub const REGION_SEGMENT_GLOBAL: u32 = 0;
pub const POOL_INFO_SEGMENT: u32 = 0;
pub const POOL_INFO_SIZE: u32 = 2;
pub const POOL_SEGMENT_GROUP: u32 = 3;
pub const AGENT_INFO_NAME: u32 = 0;
pub const AGENT_INFO_WAVEFRONT_SIZE: u32 = 6;
pub const AGENT_INFO_WORKGROUP_MAX_SIZE: u32 = 8;
pub const AGENT_INFO_NODE: u32 = 16;
pub const AGENT_INFO_DEVICE: u32 = 17;
pub const AGENT_INFO_COMPUTE_UNIT_COUNT: u32 = 0xA002;
pub const AGENT_INFO_PRODUCT_NAME: u32 = 0xA009;
pub const DEVICE_TYPE_GPU: u32 = 1;
pub const EVENT_TYPE_MEMORY_FAULT: u32 = 0;
pub const EVENT_TYPE_HW_EXCEPTION: u32 = 1;
pub const REGION_FLAG_KERNARG: u32 = 1;
pub const QUEUE_FEATURE_KERNEL_DISPATCH: u32 = 1;

/// The type of `hsa_amd_queue_intercept_create` too.
pub type QueueCreateFn = aqlhook::hsa::hsa_queue_create;

pub type QueueNotifierFn = unsafe extern "C-unwind" fn(*mut HsaQueue, Agent, *mut c_void);

/// The memory-fault variant of `hsa_amd_event_t`.
#[repr(C)]
pub struct MemoryFaultEvent {
    pub kind: u32,
    pub agent: Agent,
    pub address: u64,
    pub fault_reason_mask: u32,
}

/// The hardware-exception (GPU reset) variant of `hsa_amd_event_t`.
#[repr(C)]
pub struct HwExceptionEvent {
    pub kind: u32,
    pub agent: Agent,
    pub reset_type: u32,
    pub reset_cause: u32,
}

/// `hsa_amd_event_scratch_alloc_end_t`. The other scratch events are shorter.
#[repr(C)]
pub struct ScratchEvent {
    pub kind: u32,
    pub queue: *mut HsaQueue,
    pub flags: u32,
    pub dispatch_id: u64,
    pub bytes: u64,
}

/// `hsa_amd_pointer_info_t`.
#[derive(Default)]
#[repr(C)]
pub struct PointerInfo {
    pub size: u32,
    /// 0 if the memory is not ROCr's.
    pub kind: u32,
    pub agent_base: u64,
    pub host_base: u64,
    pub size_in_bytes: u64,
    pub user_data: u64,
    pub agent_owner: u64,
    pub global_flags: u32,
}
