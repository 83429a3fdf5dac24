//! Memory that the host and a GPU share.

use std::ptr::NonNull;
use std::sync::Arc;

use super::Backend;
use crate::abi::RawAgent;

#[derive(Clone, Copy)]
pub struct GpuAllocation {
    pub start: NonNull<u8>,
    /// The initialization of the runtime that made the allocation. The matching shutdown frees it.
    pub generation: u64,
}

/// Owns a [`GpuAllocation`].
pub struct GpuMemory {
    allocation: GpuAllocation,
    backend: Arc<dyn Backend>,
}

// SAFETY: `GpuMemory` owns plain memory, and exposes only a raw pointer.
unsafe impl Send for GpuMemory {}
// SAFETY: as for `Send`.
unsafe impl Sync for GpuMemory {}

impl GpuMemory {
    /// The bytes are not initialised.
    pub fn new(backend: &Arc<dyn Backend>, agent: &RawAgent, size: usize) -> Option<Self> {
        Some(Self { allocation: backend.allocate(agent, size)?, backend: Arc::clone(backend) })
    }

    pub fn start(&self) -> NonNull<u8> {
        self.allocation.start
    }
}

impl Drop for GpuMemory {
    fn drop(&mut self) {
        // SAFETY: `self` is the only owner of the allocation, which came from this backend.
        unsafe { self.backend.free(self.allocation) };
    }
}
