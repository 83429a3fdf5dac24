//! Agents, queues, and events.

use std::ffi::c_char;

use super::{RawCodeObject, RawOpenclEvent};
use crate::aql::HsaQueue;

/// A GPU. It stays valid for the life of the process.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RawAgent {
    /// The size of this struct in bytes. Later versions append to it.
    pub size: usize,
    /// The index among the GPUs that are visible to the process, from 0.
    pub index: u32,
    /// The driver's node id.
    pub node: u32,
    /// `hsa_agent_t`.
    pub handle: u64,
    /// The instruction set, such as "gfx90a".
    pub name: [c_char; 64],
    /// The product name.
    pub product: [c_char; 64],
    /// The number of compute units.
    pub compute_units: u32,
    /// Work-items in a wave.
    pub wavefront_size: u32,
    /// The maximum number of work-items in a workgroup.
    pub max_workgroup_size: u32,
    /// The maximum LDS size in bytes for a workgroup.
    pub max_group_segment_size: u32,
}

/// A queue.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RawQueue {
    /// The size of this struct in bytes. Later versions append to it.
    pub size: usize,
    /// `hsa_queue_t::id`.
    pub id: u64,
    /// The number of slots in its ring.
    pub slots: u32,
    /// The application's queue handle, which the application may already have destroyed.
    pub handle: *mut HsaQueue,
    /// The queue's GPU.
    pub agent: *const RawAgent,
}

impl RawQueue {
    #[doc(hidden)]
    pub fn new(
        handle: *mut HsaQueue,
        id: u64,
        slots: u32,
        agent: &'static RawAgent,
    ) -> std::sync::Arc<Self> {
        std::sync::Arc::new(Self { size: size_of::<Self>(), id, slots, handle, agent })
    }

    #[doc(hidden)]
    pub fn agent(&self) -> &'static RawAgent {
        // SAFETY: the host creates every queue with `new`, which takes a `&'static RawAgent`.
        unsafe { &*self.agent }
    }
}

// SAFETY: `agent` is immutable, and the framework never dereferences `handle`.
unsafe impl Send for RawQueue {}
// SAFETY: as for `Send`.
unsafe impl Sync for RawQueue {}

/// The application has created `queue`.
pub const EVENT_QUEUE_CREATED: u32 = 1;
/// The application has destroyed `queue`. No completion callback for it follows.
pub const EVENT_QUEUE_DESTROYED: u32 = 2;
/// ROCr has created `queue` for its own copies and uploads. Plugins do not see its packets.
pub const EVENT_RUNTIME_QUEUE_CREATED: u32 = 3;
/// Hardware has stopped `queue`; `code` is an `hsa_status_t`. The process may abort next.
pub const EVENT_QUEUE_ERROR: u32 = 4;
/// `agent` faulted on `address`; `code` holds `hsa_amd_memory_fault_reason_t` bits. The
/// process may abort next.
pub const EVENT_MEMORY_FAULT: u32 = 5;
/// `code_object` has been loaded. Needs `NEEDS_KERNELS`.
pub const EVENT_CODE_OBJECT_LOADED: u32 = 6;
/// `code_object` has been unloaded. Needs `NEEDS_KERNELS`.
pub const EVENT_CODE_OBJECT_UNLOADED: u32 = 7;
/// The last `hsa_shut_down` is in progress. The program may start the runtime again.
pub const EVENT_RUNTIME_SHUT_DOWN: u32 = 8;
/// The packet `packet_id` of `queue` needs more scratch memory. In all six scratch events, `code`
/// holds `hsa_amd_event_scratch_alloc_flag_t` bits.
pub const EVENT_SCRATCH_ALLOC_START: u32 = 9;
/// ROCr has allocated `bytes` of scratch memory for the packet `packet_id` of `queue`.
pub const EVENT_SCRATCH_ALLOC_END: u32 = 10;
/// The scratch memory of `queue` is about to be freed.
pub const EVENT_SCRATCH_FREE_START: u32 = 11;
/// The scratch memory of `queue` has been freed.
pub const EVENT_SCRATCH_FREE_END: u32 = 12;
/// ROCr is about to reclaim the scratch memory of `queue`.
pub const EVENT_SCRATCH_RECLAIM_START: u32 = 13;
/// ROCr has reclaimed the scratch memory of `queue`.
pub const EVENT_SCRATCH_RECLAIM_END: u32 = 14;
/// The application has permanently stopped `queue` with `hsa_queue_inactivate`.
pub const EVENT_QUEUE_INACTIVATED: u32 = 15;
/// The driver has reset `agent`; `code` holds `hsa_amd_hw_exception_reset_cause_t` bits. No packet
/// of its queues completes after this, and the process may abort next.
pub const EVENT_GPU_RESET: u32 = 16;
/// The OpenCL call `opencl->call` has returned `opencl->status`. Needs `NEEDS_OPENCL_CALLS`.
pub const EVENT_OPENCL_RETURNED: u32 = 32;
/// `opencl->object` has been created; a memory object has `bytes`. This and the next four need
/// `NEEDS_OPENCL_EVENTS` for a `cl_event`, and `NEEDS_OPENCL_OBJECTS` for any other object.
pub const EVENT_OPENCL_CREATED: u32 = 33;
/// The runtime has freed a context, a command queue or an event; or the application has released
/// its last reference to another object.
pub const EVENT_OPENCL_FREED: u32 = 34;
/// A `cl_event` reached `opencl->status` at `time`.
pub const EVENT_OPENCL_STATUS_CHANGED: u32 = 35;
/// A call that builds, compiles or links a program has returned `opencl->status`.
pub const EVENT_OPENCL_PROGRAM_BUILT: u32 = 36;
/// A kernel's `opencl->argument` has been set to `bytes` of `opencl->value`.
pub const EVENT_OPENCL_ARGUMENT_SET: u32 = 37;

/// An event. Valid during one call. Fields that its `kind` does not use are 0 or null.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RawEvent {
    /// The size of this struct in bytes. Later versions append to it.
    pub size: usize,
    /// One of the `EVENT_` constants. Ignore unknown values.
    pub kind: u32,
    /// A status, or flags.
    pub code: u32,
    /// The time of the event, in nanoseconds of the host's clock.
    pub time: u64,
    /// The queue.
    pub queue: *const RawQueue,
    /// The GPU.
    pub agent: *const RawAgent,
    /// The code object.
    pub code_object: *const RawCodeObject,
    /// An address on the GPU.
    pub address: u64,
    /// A packet's id in the hardware queue.
    pub packet_id: u64,
    /// A size in bytes.
    pub bytes: u64,
    /// The details of an `EVENT_OPENCL_` event.
    pub opencl: *const RawOpenclEvent,
}
