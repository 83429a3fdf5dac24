//! A plugin's descriptions of queues and GPUs.

use std::ffi::{CStr, c_char};
use std::fmt;

use crate::abi::{RawAgent, RawQueue};
use crate::aql::HsaQueue;

/// One of the application's queues.
#[derive(Clone, Debug)]
#[repr(transparent)]
pub struct Queue(RawQueue);

impl Queue {
    /// # Safety
    /// `raw` is valid for `'a`.
    pub(super) unsafe fn from_raw<'a>(raw: *const RawQueue) -> &'a Self {
        // SAFETY: `raw` is valid for `'a`, and `Self` is a transparent wrapper.
        unsafe { &*raw.cast() }
    }

    pub(super) fn raw(&self) -> *const RawQueue {
        &self.0
    }

    /// `hsa_queue_t::id`, which is unique in the process.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// The number of slots in its ring.
    pub fn slots(&self) -> u32 {
        self.0.slots
    }

    /// The queue's GPU.
    pub fn agent(&self) -> &'static Agent {
        // SAFETY: `agent` points to an agent of the host.
        unsafe { Agent::from_raw(self.0.agent) }.expect("every queue has an agent")
    }

    /// The application's queue handle, for calls to HSA. The queue may already have been destroyed.
    pub fn handle(&self) -> *mut HsaQueue {
        self.0.handle
    }
}

/// A GPU.
#[repr(transparent)]
pub struct Agent(RawAgent);

impl Agent {
    /// # Safety
    /// `raw` is null or an agent of the host.
    pub(super) unsafe fn from_raw(raw: *const RawAgent) -> Option<&'static Self> {
        // SAFETY: agents are valid for the life of the process, and `Self` is a transparent
        // wrapper.
        unsafe { raw.cast::<Self>().as_ref() }
    }

    pub(super) fn raw(&self) -> *const RawAgent {
        &self.0
    }

    /// The index among the GPUs that are visible to the process, as in the option `agent=N`.
    pub fn index(&self) -> u32 {
        self.0.index
    }

    /// The driver's node id.
    pub fn node(&self) -> u32 {
        self.0.node
    }

    /// `hsa_agent_t`, for calls to HSA.
    pub fn handle(&self) -> u64 {
        self.0.handle
    }

    /// The instruction set, such as `gfx90a`.
    pub fn name(&self) -> &str {
        read_c_string_field(&self.0.name)
    }

    /// The product name.
    pub fn product(&self) -> &str {
        read_c_string_field(&self.0.product)
    }

    /// The number of compute units.
    pub fn compute_units(&self) -> u32 {
        self.0.compute_units
    }

    /// Work-items in a wave.
    pub fn wavefront_size(&self) -> u32 {
        self.0.wavefront_size
    }

    /// The maximum number of work-items in a workgroup.
    pub fn max_workgroup_size(&self) -> u32 {
        self.0.max_workgroup_size
    }

    /// The maximum LDS size in bytes for a workgroup.
    pub fn max_group_segment_size(&self) -> u32 {
        self.0.max_group_segment_size
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Agent({}: {})", self.index(), self.name())
    }
}

fn read_c_string_field(field: &[c_char]) -> &str {
    CStr::from_bytes_until_nul(bytemuck::cast_slice(field))
        .ok()
        .and_then(|text| text.to_str().ok())
        .unwrap_or_default()
}
