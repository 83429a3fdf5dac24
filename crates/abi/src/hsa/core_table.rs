//! The entries of `CoreApiTable`.

use super::*;

define_table_entries! {
    in Core;
    16 hsa_init() -> Status;
    24 hsa_shut_down() -> Status;
    32 hsa_system_get_info(u32, *mut c_void) -> Status;
    40 hsa_system_extension_supported(u16, u16, u16, *mut bool) -> Status;
    48 hsa_system_get_extension_table(u16, u16, u16, *mut c_void) -> Status;
    56 hsa_iterate_agents(Visitor<Agent>, *mut c_void) -> Status;
    64 hsa_agent_get_info(Agent, u32, *mut c_void) -> Status;
    72 hsa_queue_create(
        Agent, u32, u32, ErrorCallback, *mut c_void, u32, u32, *mut *mut HsaQueue
    ) -> Status;
    80 hsa_soft_queue_create(Region, u32, u32, u32, Signal, *mut *mut HsaQueue) -> Status;
    88 hsa_queue_destroy(*mut HsaQueue) -> Status;
    96 hsa_queue_inactivate(*mut HsaQueue) -> Status;
    104 hsa_queue_load_read_index_scacquire(*mut HsaQueue) -> u64;
    112 hsa_queue_load_read_index_relaxed(*mut HsaQueue) -> u64;
    120 hsa_queue_load_write_index_scacquire(*mut HsaQueue) -> u64;
    128 hsa_queue_load_write_index_relaxed(*mut HsaQueue) -> u64;
    136 hsa_queue_store_write_index_relaxed(*mut HsaQueue, u64);
    144 hsa_queue_store_write_index_screlease(*mut HsaQueue, u64);
    152 hsa_queue_cas_write_index_scacq_screl(*mut HsaQueue, u64, u64) -> u64;
    160 hsa_queue_cas_write_index_scacquire(*mut HsaQueue, u64, u64) -> u64;
    168 hsa_queue_cas_write_index_relaxed(*mut HsaQueue, u64, u64) -> u64;
    176 hsa_queue_cas_write_index_screlease(*mut HsaQueue, u64, u64) -> u64;
    184 hsa_queue_add_write_index_scacq_screl(*mut HsaQueue, u64) -> u64;
    192 hsa_queue_add_write_index_scacquire(*mut HsaQueue, u64) -> u64;
    200 hsa_queue_add_write_index_relaxed(*mut HsaQueue, u64) -> u64;
    208 hsa_queue_add_write_index_screlease(*mut HsaQueue, u64) -> u64;
    216 hsa_queue_store_read_index_relaxed(*mut HsaQueue, u64);
    224 hsa_queue_store_read_index_screlease(*mut HsaQueue, u64);
    232 hsa_agent_iterate_regions(Agent, Visitor<Region>, *mut c_void) -> Status;
    240 hsa_region_get_info(Region, u32, *mut c_void) -> Status;
    248 hsa_agent_get_exception_policies(Agent, u32, *mut u16) -> Status;
    256 hsa_agent_extension_supported(u16, Agent, u16, u16, *mut bool) -> Status;
    264 hsa_memory_register(*mut c_void, usize) -> Status;
    272 hsa_memory_deregister(*mut c_void, usize) -> Status;
    280 hsa_memory_allocate(Region, usize, *mut *mut c_void) -> Status;
    288 hsa_memory_free(*mut c_void) -> Status;
    296 hsa_memory_copy(*mut c_void, *const c_void, usize) -> Status;
    304 hsa_memory_assign_agent(*mut c_void, Agent, u32) -> Status;
    312 hsa_signal_create(i64, u32, *const Agent, *mut Signal) -> Status;
    320 hsa_signal_destroy(Signal) -> Status;
    328 hsa_signal_load_relaxed(Signal) -> i64;
    336 hsa_signal_load_scacquire(Signal) -> i64;
    344 hsa_signal_store_relaxed(Signal, i64);
    352 hsa_signal_store_screlease(Signal, i64);
    360 hsa_signal_wait_relaxed(Signal, Condition, i64, u64, u32) -> i64;
    368 hsa_signal_wait_scacquire(Signal, Condition, i64, u64, u32) -> i64;
    376 hsa_signal_and_relaxed(Signal, i64);
    384 hsa_signal_and_scacquire(Signal, i64);
    392 hsa_signal_and_screlease(Signal, i64);
    400 hsa_signal_and_scacq_screl(Signal, i64);
    408 hsa_signal_or_relaxed(Signal, i64);
    416 hsa_signal_or_scacquire(Signal, i64);
    424 hsa_signal_or_screlease(Signal, i64);
    432 hsa_signal_or_scacq_screl(Signal, i64);
    440 hsa_signal_xor_relaxed(Signal, i64);
    448 hsa_signal_xor_scacquire(Signal, i64);
    456 hsa_signal_xor_screlease(Signal, i64);
    464 hsa_signal_xor_scacq_screl(Signal, i64);
    472 hsa_signal_exchange_relaxed(Signal, i64) -> i64;
    480 hsa_signal_exchange_scacquire(Signal, i64) -> i64;
    488 hsa_signal_exchange_screlease(Signal, i64) -> i64;
    496 hsa_signal_exchange_scacq_screl(Signal, i64) -> i64;
    504 hsa_signal_add_relaxed(Signal, i64);
    512 hsa_signal_add_scacquire(Signal, i64);
    520 hsa_signal_add_screlease(Signal, i64);
    528 hsa_signal_add_scacq_screl(Signal, i64);
    536 hsa_signal_subtract_relaxed(Signal, i64);
    544 hsa_signal_subtract_scacquire(Signal, i64);
    552 hsa_signal_subtract_screlease(Signal, i64);
    560 hsa_signal_subtract_scacq_screl(Signal, i64);
    568 hsa_signal_cas_relaxed(Signal, i64, i64) -> i64;
    576 hsa_signal_cas_scacquire(Signal, i64, i64) -> i64;
    584 hsa_signal_cas_screlease(Signal, i64, i64) -> i64;
    592 hsa_signal_cas_scacq_screl(Signal, i64, i64) -> i64;
    600 hsa_isa_from_name(*const c_char, *mut Isa) -> Status;
    608 hsa_isa_get_info(Isa, u32, u32, *mut c_void) -> Status;
    616 hsa_isa_compatible(Isa, Isa, *mut bool) -> Status;
    624 hsa_code_object_serialize(
        CodeObject, SerializeAllocator, CallbackData, *const c_char, *mut *mut c_void, *mut usize
    ) -> Status;
    632 hsa_code_object_deserialize(*mut c_void, usize, *const c_char, *mut CodeObject) -> Status;
    640 hsa_code_object_destroy(CodeObject) -> Status;
    648 hsa_code_object_get_info(CodeObject, u32, *mut c_void) -> Status;
    656 hsa_code_object_get_symbol(CodeObject, *const c_char, *mut CodeSymbol) -> Status;
    664 hsa_code_symbol_get_info(CodeSymbol, u32, *mut c_void) -> Status;
    672 hsa_code_object_iterate_symbols(
        CodeObject, Visitor2<CodeObject, CodeSymbol>, *mut c_void
    ) -> Status;
    680 hsa_executable_create(u32, u32, *const c_char, *mut Executable) -> Status;
    688 hsa_executable_destroy(Executable) -> Status;
    696 hsa_executable_load_code_object(Executable, Agent, CodeObject, *const c_char) -> Status;
    704 hsa_executable_freeze(Executable, *const c_char) -> Status;
    712 hsa_executable_get_info(Executable, u32, *mut c_void) -> Status;
    720 hsa_executable_global_variable_define(Executable, *const c_char, *mut c_void) -> Status;
    728 hsa_executable_agent_global_variable_define(
        Executable, Agent, *const c_char, *mut c_void
    ) -> Status;
    736 hsa_executable_readonly_variable_define(
        Executable, Agent, *const c_char, *mut c_void
    ) -> Status;
    744 hsa_executable_validate(Executable, *mut u32) -> Status;
    752 hsa_executable_get_symbol(
        Executable, *const c_char, *const c_char, Agent, i32, *mut ExecutableSymbol
    ) -> Status;
    760 hsa_executable_symbol_get_info(ExecutableSymbol, u32, *mut c_void) -> Status;
    768 hsa_executable_iterate_symbols(
        Executable, Visitor2<Executable, ExecutableSymbol>, *mut c_void
    ) -> Status;
    776 hsa_status_string(Status, *mut *const c_char) -> Status;
    784 hsa_extension_get_name(u16, *mut *const c_char) -> Status;
    792 hsa_system_major_extension_supported(u16, u16, *mut u16, *mut bool) -> Status;
    800 hsa_system_get_major_extension_table(u16, u16, usize, *mut c_void) -> Status;
    808 hsa_agent_major_extension_supported(u16, Agent, u16, *mut u16, *mut bool) -> Status;
    816 hsa_cache_get_info(Cache, u32, *mut c_void) -> Status;
    824 hsa_agent_iterate_caches(Agent, Visitor<Cache>, *mut c_void) -> Status;
    832 hsa_signal_silent_store_relaxed(Signal, i64);
    840 hsa_signal_silent_store_screlease(Signal, i64);
    848 hsa_signal_group_create(u32, *const Signal, u32, *const Agent, *mut SignalGroup) -> Status;
    856 hsa_signal_group_destroy(SignalGroup) -> Status;
    864 hsa_signal_group_wait_any_scacquire(
        SignalGroup, *const Condition, *const i64, u32, *mut Signal, *mut i64
    ) -> Status;
    872 hsa_signal_group_wait_any_relaxed(
        SignalGroup, *const Condition, *const i64, u32, *mut Signal, *mut i64
    ) -> Status;
    880 hsa_agent_iterate_isas(Agent, Visitor<Isa>, *mut c_void) -> Status;
    888 hsa_isa_get_info_alt(Isa, u32, *mut c_void) -> Status;
    896 hsa_isa_get_exception_policies(Isa, u32, *mut u16) -> Status;
    904 hsa_isa_get_round_method(Isa, u32, u32, *mut u32) -> Status;
    912 hsa_wavefront_get_info(Wavefront, u32, *mut c_void) -> Status;
    920 hsa_isa_iterate_wavefronts(Isa, Visitor<Wavefront>, *mut c_void) -> Status;
    928 hsa_code_object_get_symbol_from_name(
        CodeObject, *const c_char, *const c_char, *mut CodeSymbol
    ) -> Status;
    936 hsa_code_object_reader_create_from_file(i32, *mut CodeObjectReader) -> Status;
    944 hsa_code_object_reader_create_from_memory(
        *const c_void, usize, *mut CodeObjectReader
    ) -> Status;
    952 hsa_code_object_reader_destroy(CodeObjectReader) -> Status;
    960 hsa_executable_create_alt(u32, u32, *const c_char, *mut Executable) -> Status;
    968 hsa_executable_load_program_code_object(
        Executable, CodeObjectReader, *const c_char, *mut LoadedCodeObject
    ) -> Status;
    976 hsa_executable_load_agent_code_object(
        Executable, Agent, CodeObjectReader, *const c_char, *mut LoadedCodeObject
    ) -> Status;
    984 hsa_executable_validate_alt(Executable, *const c_char, *mut u32) -> Status;
    992 hsa_executable_get_symbol_by_name(
        Executable, *const c_char, *const Agent, *mut ExecutableSymbol
    ) -> Status;
    1000 hsa_executable_iterate_agent_symbols(
        Executable, Agent, Visitor3<Executable, Agent, ExecutableSymbol>, *mut c_void
    ) -> Status;
    1008 hsa_executable_iterate_program_symbols(
        Executable, Visitor2<Executable, ExecutableSymbol>, *mut c_void
    ) -> Status;
}
