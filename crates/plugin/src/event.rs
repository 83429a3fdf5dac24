//! The events that a plugin receives.

use crate::abi::{self, RawEvent};
use crate::{Agent, CodeObject, OpenclEvent, Queue};

/// An event. Events are delivered in order and asynchronously, off the launching thread. For an
/// error, a fault or a reset, the runtime waits until the plugins have handled the event.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The application has created a queue.
    QueueCreated(&'a Queue),
    /// The application has destroyed a queue. No completion callback for it follows.
    QueueDestroyed(&'a Queue),
    /// The application has permanently stopped a queue with `hsa_queue_inactivate`.
    QueueInactivated(&'a Queue),
    /// ROCr has created a queue for its own copies and uploads. Plugins do not see its packets.
    RuntimeQueueCreated(&'a Queue),
    /// Hardware has stopped a queue. The process may abort next.
    QueueError {
        /// The queue.
        queue: &'a Queue,
        /// An `hsa_status_t`.
        status: u32,
    },
    /// A GPU faulted on an address. The process may abort next.
    MemoryFault {
        /// The GPU.
        agent: &'static Agent,
        /// The address.
        address: u64,
        /// `hsa_amd_memory_fault_reason_t` bits.
        reasons: u32,
    },
    /// The driver has reset a GPU, usually because it hung. No packet of its queues completes after
    /// this, and the process may abort next.
    GpuReset {
        /// The GPU.
        agent: &'static Agent,
        /// `hsa_amd_hw_exception_reset_cause_t` bits: 1 for a hang, 2 for an ECC error.
        causes: u32,
    },
    /// A code object has been loaded. Needs [`Needs::KERNELS`](crate::Needs::KERNELS).
    CodeObjectLoaded(&'a CodeObject),
    /// A code object has been unloaded. Needs [`Needs::KERNELS`](crate::Needs::KERNELS).
    CodeObjectUnloaded(&'a CodeObject),
    /// A change to a queue's scratch memory. ROCr reports these from 6.1 on.
    Scratch {
        /// The queue.
        queue: &'a Queue,
        /// The kind of change.
        step: ScratchStep,
        /// `hsa_amd_event_scratch_alloc_flag_t` bits.
        flags: u32,
    },
    /// The last `hsa_shut_down` is in progress. The program may start the runtime again.
    RuntimeShutDown,
    /// An OpenCL event. Needs [`Needs::OPENCL_CALLS`](crate::Needs::OPENCL_CALLS), `OPENCL_OBJECTS`
    /// or `OPENCL_EVENTS`.
    Opencl(OpenclEvent<'a>),
}

/// What an [`Event::Scratch`] reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScratchStep {
    /// A packet needs more scratch memory.
    AllocStart {
        /// The packet's id in the hardware queue.
        packet_id: u64,
    },
    /// ROCr has allocated the scratch memory.
    AllocEnd {
        /// The packet's id in the hardware queue.
        packet_id: u64,
        /// The allocated size.
        bytes: u64,
    },
    /// The memory is about to be freed.
    FreeStart,
    /// The memory has been freed.
    FreeEnd,
    /// ROCr is about to reclaim the memory.
    ReclaimStart,
    /// ROCr has reclaimed the memory.
    ReclaimEnd,
}

impl<'a> Event<'a> {
    /// `None` for a kind that is newer than this plugin.
    ///
    /// # Safety
    /// The pointers that `raw.kind` uses are valid for `'a`.
    pub(super) unsafe fn from_raw(raw: &'a RawEvent) -> Option<Self> {
        let RawEvent { code, packet_id, bytes, address, .. } = *raw;
        // SAFETY: each arm dereferences only the pointers that its kind uses, which are valid for
        // `'a`.
        unsafe {
            let queue = || Queue::from_raw(raw.queue);
            let scratch = |step| Self::Scratch { queue: queue(), step, flags: code };
            Some(match raw.kind {
                abi::EVENT_QUEUE_CREATED => Self::QueueCreated(queue()),
                abi::EVENT_QUEUE_DESTROYED => Self::QueueDestroyed(queue()),
                abi::EVENT_QUEUE_INACTIVATED => Self::QueueInactivated(queue()),
                abi::EVENT_RUNTIME_QUEUE_CREATED => Self::RuntimeQueueCreated(queue()),
                abi::EVENT_QUEUE_ERROR => Self::QueueError { queue: queue(), status: code },
                abi::EVENT_MEMORY_FAULT => {
                    Self::MemoryFault { agent: Agent::from_raw(raw.agent)?, address, reasons: code }
                }
                abi::EVENT_GPU_RESET => {
                    Self::GpuReset { agent: Agent::from_raw(raw.agent)?, causes: code }
                }
                abi::EVENT_CODE_OBJECT_LOADED => {
                    Self::CodeObjectLoaded(CodeObject::from_raw_ref(&raw.code_object))
                }
                abi::EVENT_CODE_OBJECT_UNLOADED => {
                    Self::CodeObjectUnloaded(CodeObject::from_raw_ref(&raw.code_object))
                }
                abi::EVENT_RUNTIME_SHUT_DOWN => Self::RuntimeShutDown,
                abi::EVENT_SCRATCH_ALLOC_START => scratch(ScratchStep::AllocStart { packet_id }),
                abi::EVENT_SCRATCH_ALLOC_END => scratch(ScratchStep::AllocEnd { packet_id, bytes }),
                abi::EVENT_SCRATCH_FREE_START => scratch(ScratchStep::FreeStart),
                abi::EVENT_SCRATCH_FREE_END => scratch(ScratchStep::FreeEnd),
                abi::EVENT_SCRATCH_RECLAIM_START => scratch(ScratchStep::ReclaimStart),
                abi::EVENT_SCRATCH_RECLAIM_END => scratch(ScratchStep::ReclaimEnd),
                _ => Self::Opencl(OpenclEvent::from_raw(raw)?),
            })
        }
    }
}
