//! ROCr's allocations that are known to be mapped for the host. Copying from one needs no system
//! call and cannot fault, because a free first removes it under the same lock.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::RwLock;

use aqlhook::hsa::{self, Status};
use aqlhook::sync::ignore_poison;

use crate::api::entries::MEMORY_FREE;
use crate::api::tables::{ApiTables, TableEntry};
use crate::memory::{get_pointer_info, readable_pages};

/// `HSA_EXT_POINTER_TYPE_HSA`: memory that only the two hooked entries unmap.
const POINTER_TYPE_HSA: u32 = 1;

static POOL_FREE: TableEntry<hsa::hsa_amd_memory_pool_free> =
    TableEntry::new(hsa::hsa_amd_memory_pool_free.offset);

static MAPPED_ALLOCATIONS: RwLock<MappedAllocations> = RwLock::new(MappedAllocations {
    ranges: BTreeMap::new(),
    started_free_count: 0,
    finished_free_count: 0,
});

struct MappedAllocations {
    /// Maps the start address of each allocation to its end address.
    ranges: BTreeMap<u64, u64>,
    started_free_count: u64,
    finished_free_count: u64,
}

/// Must be called in each `OnLoad`, if a plugin needs kernels.
pub(crate) fn install_hooks(tables: &ApiTables) {
    POOL_FREE.save_original(tables);
    POOL_FREE.install_hook(tables, free_pool_memory);
    MEMORY_FREE.install_hook(tables, free_memory);
}

/// Must be called before ROCr shuts down.
pub(crate) fn clear_allocations() {
    ignore_poison(MAPPED_ALLOCATIONS.write()).ranges.clear();
}

/// Copies from `address` into `bytes`. Returns false if no registered allocation contains the
/// range.
#[inline]
pub(crate) fn copy_if_registered(address: u64, bytes: &mut [u8]) -> bool {
    let state = ignore_poison(MAPPED_ALLOCATIONS.read());
    let preceding = state.ranges.range(..=address).next_back();
    let is_inside =
        preceding.is_some_and(|(_, &end)| address.saturating_add(bytes.len() as u64) <= end);
    if is_inside {
        // SAFETY: the range is inside a host-mapped allocation, and the lock delays its free.
        unsafe { bytes.as_mut_ptr().copy_from(address as *const u8, bytes.len()) };
    }
    is_inside
}

/// Returns the result of `is_readable`. If that is true and ROCr allocated `address`, registers the
/// allocation. ROCr must be initialized.
#[cold]
pub(crate) fn register_if_readable(address: u64, is_readable: impl FnOnce() -> bool) -> bool {
    let finished_free_count = ignore_poison(MAPPED_ALLOCATIONS.read()).finished_free_count;
    if !is_readable() {
        return false;
    }
    if let Some(info) = get_pointer_info(address).filter(|info| info.kind == POINTER_TYPE_HSA) {
        let mut state = ignore_poison(MAPPED_ALLOCATIONS.write());
        // A free that overlapped the two queries may have outdated their results.
        if state.started_free_count == finished_free_count {
            state.ranges.insert(info.agent_base, info.agent_base + info.size_in_bytes);
        }
    }
    true
}

unsafe extern "C-unwind" fn free_pool_memory(start: *mut c_void) -> Status {
    // SAFETY: the hook has the entry's contract, and forwards `start` unchanged.
    unregister_and_free(start, || unsafe { POOL_FREE.next()(start) })
}

/// The hook of `hsa_memory_free`, which the backend also calls for its own allocations.
pub(crate) unsafe extern "C-unwind" fn free_memory(start: *mut c_void) -> Status {
    // SAFETY: the hook has the entry's contract, and forwards `start` unchanged.
    unregister_and_free(start, || unsafe { MEMORY_FREE.next()(start) })
}

fn unregister_and_free(start: *mut c_void, free: impl FnOnce() -> Status) -> Status {
    if let Some(info) = get_pointer_info(start as u64) {
        readable_pages::invalidate_range(info.agent_base, info.size_in_bytes);
    }
    let mut state = ignore_poison(MAPPED_ALLOCATIONS.write());
    state.started_free_count += 1;
    // ROCr may have reported a larger block that contains this allocation.
    let preceding = state.ranges.range(..=start as u64).next_back();
    if let Some((&base, _)) = preceding.filter(|(_, end)| (start as u64) < **end) {
        state.ranges.remove(&base);
    }
    drop(state);
    let _count_on_return = std::mem::DropGuard::new((), |()| {
        ignore_poison(MAPPED_ALLOCATIONS.write()).finished_free_count += 1
    });
    free()
}
