//! The entries of `AmdExtTable`, with their offsets from ROCm 5.6 on.

use super::*;

/// The size of the newest table whose entries are all here, that of September 2026.
#[cfg_attr(aqlhook_loom, allow(dead_code))]
#[doc(hidden)]
pub const KNOWN_AMD_TABLE_SIZE: usize = 752;

define_table_entries! {
    in Amd;
    16 hsa_amd_coherency_get_type(Agent, *mut u32) -> Status;
    24 hsa_amd_coherency_set_type(Agent, u32) -> Status;
    32 hsa_amd_profiling_set_profiler_enabled(*mut HsaQueue, i32) -> Status;
    40 hsa_amd_profiling_async_copy_enable(bool) -> Status;
    48 hsa_amd_profiling_get_dispatch_time(Agent, Signal, *mut Times) -> Status;
    56 hsa_amd_profiling_get_async_copy_time(Signal, *mut Times) -> Status;
    64 hsa_amd_profiling_convert_tick_to_system_domain(Agent, u64, *mut u64) -> Status;
    72 hsa_amd_signal_async_handler(Signal, Condition, i64, SignalHandler, *mut c_void) -> Status;
    80 hsa_amd_async_function(AsyncFunction, *mut c_void) -> Status;
    88 hsa_amd_signal_wait_any(
        u32, *mut Signal, *mut Condition, *mut i64, u64, u32, *mut i64
    ) -> u32;
    96 hsa_amd_queue_cu_set_mask(*mut HsaQueue, u32, *const u32) -> Status;
    104 hsa_amd_memory_pool_get_info(MemoryPool, u32, *mut c_void) -> Status;
    112 hsa_amd_agent_iterate_memory_pools(Agent, Visitor<MemoryPool>, *mut c_void) -> Status;
    120 hsa_amd_memory_pool_allocate(MemoryPool, usize, u32, *mut *mut c_void) -> Status;
    128 hsa_amd_memory_pool_free(*mut c_void) -> Status;
    136 hsa_amd_memory_async_copy(
        *mut c_void, Agent, *const c_void, Agent, usize, u32, *const Signal, Signal
    ) -> Status;
    144 hsa_amd_memory_async_copy_on_engine(
        *mut c_void, Agent, *const c_void, Agent, usize, u32, *const Signal, Signal, u32, bool
    ) -> Status;
    152 hsa_amd_memory_copy_engine_status(Agent, Agent, *mut u32) -> Status;
    160 hsa_amd_agent_memory_pool_get_info(Agent, MemoryPool, u32, *mut c_void) -> Status;
    168 hsa_amd_agents_allow_access(u32, *const Agent, *const u32, *const c_void) -> Status;
    176 hsa_amd_memory_pool_can_migrate(MemoryPool, MemoryPool, *mut bool) -> Status;
    184 hsa_amd_memory_migrate(*const c_void, MemoryPool, u32) -> Status;
    192 hsa_amd_memory_lock(*mut c_void, usize, *mut Agent, i32, *mut *mut c_void) -> Status;
    200 hsa_amd_memory_unlock(*mut c_void) -> Status;
    208 hsa_amd_memory_fill(*mut c_void, u32, usize) -> Status;
    216 hsa_amd_interop_map_buffer(
        u32, *mut Agent, i32, u32, *mut usize, *mut *mut c_void, *mut usize, *mut *const c_void
    ) -> Status;
    224 hsa_amd_interop_unmap_buffer(*mut c_void) -> Status;
    232 hsa_amd_image_create(
        Agent, *const c_void, *const c_void, *const c_void, u32, *mut Image
    ) -> Status;
    240 hsa_amd_pointer_info(
        *const c_void, *mut c_void, Allocator, *mut u32, *mut *mut Agent
    ) -> Status;
    248 hsa_amd_pointer_info_set_userdata(*const c_void, *mut c_void) -> Status;
    256 hsa_amd_ipc_memory_create(*mut c_void, usize, *mut c_void) -> Status;
    264 hsa_amd_ipc_memory_attach(
        *const c_void, usize, u32, *const Agent, *mut *mut c_void
    ) -> Status;
    272 hsa_amd_ipc_memory_detach(*mut c_void) -> Status;
    280 hsa_amd_signal_create(i64, u32, *const Agent, u64, *mut Signal) -> Status;
    288 hsa_amd_ipc_signal_create(Signal, *mut c_void) -> Status;
    296 hsa_amd_ipc_signal_attach(*const c_void, *mut Signal) -> Status;
    304 hsa_amd_register_system_event_handler(SystemEventHandler, *mut c_void) -> Status;
    312 hsa_amd_queue_intercept_create(
        Agent, u32, u32, ErrorCallback, *mut c_void, u32, u32, *mut *mut HsaQueue
    ) -> Status;
    320 hsa_amd_queue_intercept_register(*mut HsaQueue, InterceptHandler, *mut c_void) -> Status;
    328 hsa_amd_queue_set_priority(*mut HsaQueue, u32) -> Status;
    336 hsa_amd_memory_async_copy_rect(
        *const c_void, *const c_void, *const c_void, *const c_void, *const c_void, Agent, u32, u32,
        *const Signal, Signal
    ) -> Status;
    344 hsa_amd_runtime_queue_create_register(RuntimeQueueNotifier, *mut c_void) -> Status;
    352 hsa_amd_memory_lock_to_pool(
        *mut c_void, usize, *mut Agent, i32, MemoryPool, u32, *mut *mut c_void
    ) -> Status;
    360 hsa_amd_register_deallocation_callback(
        *mut c_void, DeallocationCallback, *mut c_void
    ) -> Status;
    368 hsa_amd_deregister_deallocation_callback(*mut c_void, DeallocationCallback) -> Status;
    376 hsa_amd_signal_value_pointer(Signal, *mut *mut i64) -> Status;
    384 hsa_amd_svm_attributes_set(*mut c_void, usize, *mut c_void, usize) -> Status;
    392 hsa_amd_svm_attributes_get(*mut c_void, usize, *mut c_void, usize) -> Status;
    400 hsa_amd_svm_prefetch_async(*mut c_void, usize, Agent, u32, *const Signal, Signal) -> Status;
    408 hsa_amd_spm_acquire(Agent) -> Status;
    416 hsa_amd_spm_release(Agent) -> Status;
    424 hsa_amd_spm_set_dest_buffer(
        Agent, usize, *mut u32, *mut u32, *mut c_void, *mut bool
    ) -> Status;
    432 hsa_amd_queue_cu_get_mask(*mut HsaQueue, u32, *mut u32) -> Status;
    440 hsa_amd_portable_export_dmabuf(*const c_void, usize, *mut i32, *mut u64) -> Status;
    448 hsa_amd_portable_close_dmabuf(i32) -> Status;
    456 hsa_amd_vmem_address_reserve(*mut *mut c_void, usize, u64, u64) -> Status;
    464 hsa_amd_vmem_address_free(*mut c_void, usize) -> Status;
    472 hsa_amd_vmem_handle_create(MemoryPool, usize, u32, u64, *mut VmemHandle) -> Status;
    480 hsa_amd_vmem_handle_release(VmemHandle) -> Status;
    488 hsa_amd_vmem_map(*mut c_void, usize, usize, VmemHandle, u64) -> Status;
    496 hsa_amd_vmem_unmap(*mut c_void, usize) -> Status;
    504 hsa_amd_vmem_set_access(*mut c_void, usize, *const c_void, usize) -> Status;
    512 hsa_amd_vmem_get_access(*mut c_void, *mut u32, Agent) -> Status;
    520 hsa_amd_vmem_export_shareable_handle(*mut i32, VmemHandle, u64) -> Status;
    528 hsa_amd_vmem_import_shareable_handle(i32, *mut VmemHandle) -> Status;
    536 hsa_amd_vmem_retain_alloc_handle(*mut VmemHandle, *mut c_void) -> Status;
    544 hsa_amd_vmem_get_alloc_properties_from_handle(
        VmemHandle, *mut MemoryPool, *mut u32
    ) -> Status;
    552 hsa_amd_agent_set_async_scratch_limit(Agent, usize) -> Status;
    560 hsa_amd_queue_get_info(*mut HsaQueue, u32, *mut c_void) -> Status;
    568 hsa_amd_vmem_address_reserve_align(*mut *mut c_void, usize, u64, u64, u64) -> Status;
    576 hsa_amd_enable_logging(*mut u8, *mut c_void) -> Status;
    584 hsa_amd_signal_wait_all(
        u32, *mut Signal, *mut Condition, *mut i64, u64, u32, *mut i64
    ) -> u32;
    592 hsa_amd_memory_get_preferred_copy_engine(Agent, Agent, *mut u32) -> Status;
    600 hsa_amd_portable_export_dmabuf_v2(*const c_void, usize, *mut i32, *mut u64, u64) -> Status;
    608 hsa_amd_ais_file_write(AisFile, *mut c_void, u64, i64, *mut u64, *mut i32) -> Status;
    616 hsa_amd_ais_file_read(AisFile, *mut c_void, u64, i64, *mut u64, *mut i32) -> Status;
    624 hsa_amd_counted_queue_acquire(
        Agent, u32, u32, ErrorCallback, *mut c_void, u64, *mut *mut HsaQueue
    ) -> Status;
    632 hsa_amd_counted_queue_release(*mut HsaQueue) -> Status;
    640 hsa_amd_memory_async_batch_copy(*const c_void, u32, u32, *const Signal) -> Status;
    648 hsa_amd_agent_preload(Agent, u64) -> Status;
    656 hsa_amd_svm_discard_batch_async(
        *mut *mut c_void, *mut usize, u32, u32, *const Signal, Signal
    ) -> Status;
    664 hsa_amd_signal_get_event_id(Signal, *mut u32) -> Status;
    672 hsa_amd_external_semaphore_handle_open(
        Agent, *const c_void, *mut ExternalSemaphore
    ) -> Status;
    680 hsa_amd_external_semaphore_handle_close(ExternalSemaphore) -> Status;
    688 hsa_amd_vmem_export_fabric_handle(*mut FabricHandle, VmemHandle, u64) -> Status;
    696 hsa_amd_vmem_import_fabric_handle(FabricHandle, *mut VmemHandle) -> Status;
    704 hsa_amd_queue_create(Agent, *mut QueueDescriptor, u32) -> Status;
    712 hsa_amd_queue_signal_external_semaphore(*mut HsaQueue, ExternalSemaphore, u64) -> Status;
    720 hsa_amd_queue_wait_external_semaphore(*mut HsaQueue, ExternalSemaphore, u64) -> Status;
    728 hsa_amd_image_create_v2(
        Agent, *const c_void, *const c_void, *const c_void, u32, *mut Image
    ) -> Status;
    736 hsa_amd_interop_map_buffer_with_size(
        u32, *mut Agent, i32, u32, usize, *mut usize, *mut *mut c_void, *mut usize,
        *mut *const c_void
    ) -> Status;
    744 hsa_amd_svm_discard_and_prefetch_batch_async(
        *mut *mut c_void, *mut usize, u32, *const Agent, u32, u32, *const Signal, Signal
    ) -> Status;
}
