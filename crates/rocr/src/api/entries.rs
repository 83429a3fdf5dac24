//! The API table entries that this crate calls or hooks. [`hsa`] defines their offsets and types.

use aqlhook::hsa;

use crate::api::tables::{ApiTableError, ApiTables, TableEntry};

macro_rules! declare_entries {
    ($($presence:ident $name:ident = $function:ident;)*) => {
        $(pub(crate) static $name: TableEntry<hsa::$function> = TableEntry::new(hsa::$function.offset);)*

        /// Saves each entry's current function. Modifies no table.
        ///
        /// # Errors
        /// If a required entry is missing.
        pub(crate) fn save_original_entries(tables: &ApiTables) -> Result<(), ApiTableError> {
            $(if !$name.save_original(tables) && stringify!($presence) == "required" {
                return Err(ApiTableError::MissingEntry { function: stringify!($function) });
            })*
            Ok(())
        }
    };
}

declare_entries! {
    required SHUT_DOWN = hsa_shut_down;
    required ITERATE_AGENTS = hsa_iterate_agents;
    required AGENT_GET_INFO = hsa_agent_get_info;
    required QUEUE_CREATE = hsa_queue_create;
    required SOFT_QUEUE_CREATE = hsa_soft_queue_create;
    required QUEUE_DESTROY = hsa_queue_destroy;
    required QUEUE_INACTIVATE = hsa_queue_inactivate;
    required LOAD_WRITE_INDEX = hsa_queue_load_write_index_relaxed;
    required STORE_WRITE_INDEX = hsa_queue_store_write_index_relaxed;
    required STORE_WRITE_INDEX_RELEASE = hsa_queue_store_write_index_screlease;
    required ADD_WRITE_INDEX = hsa_queue_add_write_index_relaxed;
    required ADD_WRITE_INDEX_ACQUIRE = hsa_queue_add_write_index_scacquire;
    required ADD_WRITE_INDEX_RELEASE = hsa_queue_add_write_index_screlease;
    required ADD_WRITE_INDEX_ACQ_REL = hsa_queue_add_write_index_scacq_screl;
    required CAS_WRITE_INDEX = hsa_queue_cas_write_index_relaxed;
    required CAS_WRITE_INDEX_ACQUIRE = hsa_queue_cas_write_index_scacquire;
    required CAS_WRITE_INDEX_RELEASE = hsa_queue_cas_write_index_screlease;
    required CAS_WRITE_INDEX_ACQ_REL = hsa_queue_cas_write_index_scacq_screl;
    required ITERATE_REGIONS = hsa_agent_iterate_regions;
    required REGION_GET_INFO = hsa_region_get_info;
    required MEMORY_ALLOCATE = hsa_memory_allocate;
    required MEMORY_FREE = hsa_memory_free;
    required MEMORY_COPY = hsa_memory_copy;
    required SIGNAL_CREATE = hsa_signal_create;
    required SIGNAL_DESTROY = hsa_signal_destroy;
    required STORE_RELAXED = hsa_signal_store_relaxed;
    required STORE_RELEASE = hsa_signal_store_screlease;
    required SUBTRACT_RELEASE = hsa_signal_subtract_screlease;
    required WAIT_RELAXED = hsa_signal_wait_relaxed;
    required WAIT_ACQUIRE = hsa_signal_wait_scacquire;
    required STATUS_STRING = hsa_status_string;
    required SILENT_STORE_RELAXED = hsa_signal_silent_store_relaxed;
    required SILENT_STORE_RELEASE = hsa_signal_silent_store_screlease;
    required GET_EXTENSION_TABLE = hsa_system_get_major_extension_table;
    required LOAD_AGENT_CODE_OBJECT = hsa_executable_load_agent_code_object;
    required LOAD_PROGRAM_CODE_OBJECT = hsa_executable_load_program_code_object;
    required LOAD_CODE_OBJECT = hsa_executable_load_code_object;
    required EXECUTABLE_CREATE = hsa_executable_create_alt;
    required DEFINE_VARIABLE = hsa_executable_agent_global_variable_define;
    required READER_CREATE = hsa_code_object_reader_create_from_memory;
    required READER_DESTROY = hsa_code_object_reader_destroy;
    required EXECUTABLE_FREEZE = hsa_executable_freeze;
    required EXECUTABLE_GET_INFO = hsa_executable_get_info;
    required EXECUTABLE_DESTROY = hsa_executable_destroy;

    required SET_PROFILER_ENABLED = hsa_amd_profiling_set_profiler_enabled;
    required GET_DISPATCH_TIME = hsa_amd_profiling_get_dispatch_time;
    required CONVERT_TICK = hsa_amd_profiling_convert_tick_to_system_domain;
    required ASYNC_FUNCTION = hsa_amd_async_function;
    required AMD_SIGNAL_CREATE = hsa_amd_signal_create;
    required SIGNAL_ASYNC_HANDLER = hsa_amd_signal_async_handler;
    required ITERATE_POOLS = hsa_amd_agent_iterate_memory_pools;
    required POOL_GET_INFO = hsa_amd_memory_pool_get_info;
    required POOL_ALLOCATE = hsa_amd_memory_pool_allocate;
    required ALLOW_ACCESS = hsa_amd_agents_allow_access;
    required CU_SET_MASK = hsa_amd_queue_cu_set_mask;
    required POINTER_INFO = hsa_amd_pointer_info;
    required REGISTER_SYSTEM_EVENT_HANDLER = hsa_amd_register_system_event_handler;
    required INTERCEPT_CREATE = hsa_amd_queue_intercept_create;
    required INTERCEPT_REGISTER = hsa_amd_queue_intercept_register;
    required SET_PRIORITY = hsa_amd_queue_set_priority;
    required RUNTIME_QUEUE_REGISTER = hsa_amd_runtime_queue_create_register;
    required CU_GET_MASK = hsa_amd_queue_cu_get_mask;
    optional QUEUE_GET_INFO = hsa_amd_queue_get_info;
    optional COUNTED_ACQUIRE = hsa_amd_counted_queue_acquire;
    optional COUNTED_RELEASE = hsa_amd_counted_queue_release;
    optional AMD_QUEUE_CREATE = hsa_amd_queue_create;
    optional SIGNAL_SEMAPHORE = hsa_amd_queue_signal_external_semaphore;
    optional WAIT_SEMAPHORE = hsa_amd_queue_wait_external_semaphore;
}
