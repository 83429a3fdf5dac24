//! Allocates host memory from which a GPU can read kernel arguments.

use std::ptr::{self, NonNull};

use aqlhook::abi::RawAgent;
use aqlhook::hsa::{Agent, MemoryPool, Region, Status};

use crate::api::entries::{ALLOW_ACCESS, MEMORY_ALLOCATE, MEMORY_FREE, POOL_ALLOCATE};

/// `HSA_AMD_MEMORY_POOL_EXECUTABLE_FLAG`. The packet processors of newer GPUs fault on arguments
/// that they preload from memory without it.
const POOL_EXECUTABLE_FLAG: u32 = 1 << 2;

/// Allocates `size` bytes that all of `agents` can access.
///
/// # Safety
/// ROCr is initialized, and `region` is its kernarg region.
pub(crate) unsafe fn allocate_memory(
    region: Region,
    agents: &[RawAgent],
    size: usize,
) -> Option<NonNull<u8>> {
    let agents = Vec::from_iter(agents.iter().map(|agent| Agent(agent.handle)));
    let mut start = ptr::null_mut();
    // SAFETY: ROCr is initialized, and a region and its memory pool have the same handle.
    unsafe {
        match POOL_ALLOCATE.next()(MemoryPool(region.0), size, POOL_EXECUTABLE_FLAG, &mut start) {
            Status::SUCCESS => {
                let access_status =
                    ALLOW_ACCESS.next()(agents.len() as u32, agents.as_ptr(), ptr::null(), start);
                access_status.ok().inspect_err(|_| _ = MEMORY_FREE.next()(start))
            }
            // Runtimes that reject the flag make all memory executable.
            Status::INVALID_ARGUMENT => MEMORY_ALLOCATE.next()(region, size, &mut start).ok(),
            status => Err(status),
        }
        .ok()?;
    }
    NonNull::new(start.cast())
}
