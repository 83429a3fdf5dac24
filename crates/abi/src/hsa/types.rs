//! The parameter and return types of the API table entries.

use std::ffi::c_void;

use crate::aql::{HsaQueue, Packet};

/// `hsa_status_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub struct Status(pub u32);

macro_rules! define_statuses {
    ($($name:ident = $value:literal, $c_name:literal;)*) => {
        impl Status {
            $(#[doc = concat!("`", $c_name, "`.")]
            pub const $name: Self = Self($value);)*

            #[cfg(feature = "cpp-signatures")]
            #[doc(hidden)]
            pub const ALL: &[(&str, Self)] = &[$(($c_name, Self::$name)),*];
        }
    };
}
define_statuses! {
    SUCCESS = 0, "HSA_STATUS_SUCCESS";
    INFO_BREAK = 1, "HSA_STATUS_INFO_BREAK";
    ERROR = 0x1000, "HSA_STATUS_ERROR";
    INVALID_ARGUMENT = 0x1001, "HSA_STATUS_ERROR_INVALID_ARGUMENT";
    INVALID_AGENT = 0x1004, "HSA_STATUS_ERROR_INVALID_AGENT";
    INVALID_QUEUE = 0x1007, "HSA_STATUS_ERROR_INVALID_QUEUE";
    OUT_OF_RESOURCES = 0x1008, "HSA_STATUS_ERROR_OUT_OF_RESOURCES";
    NOT_INITIALIZED = 0x100B, "HSA_STATUS_ERROR_NOT_INITIALIZED";
}

impl Status {
    /// Returns `Err(self)` unless the status is [`SUCCESS`](Self::SUCCESS).
    pub fn ok(self) -> Result<(), Self> {
        if self == Self::SUCCESS { Ok(()) } else { Err(self) }
    }
}

impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "HSA status {:#x}", self.0)
    }
}

impl std::error::Error for Status {}

macro_rules! define_handles {
    ($($name:ident = $c_name:literal,)*) => {
        $(#[doc = concat!("`", $c_name, "`.")]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $name(pub u64);

        #[cfg(feature = "cpp-signatures")]
        impl super::cpp_signatures::CppType for $name {
            fn get_cpp_type_name() -> String {
                $c_name.into()
            }
        })*
    };
}
define_handles! {
    Agent = "hsa_agent_t",
    Region = "hsa_region_t",
    MemoryPool = "hsa_amd_memory_pool_t",
    Cache = "hsa_cache_t",
    Isa = "hsa_isa_t",
    Wavefront = "hsa_wavefront_t",
    SignalGroup = "hsa_signal_group_t",
    CodeObject = "hsa_code_object_t",
    CodeSymbol = "hsa_code_symbol_t",
    CodeObjectReader = "hsa_code_object_reader_t",
    LoadedCodeObject = "hsa_loaded_code_object_t",
    Executable = "hsa_executable_t",
    ExecutableSymbol = "hsa_executable_symbol_t",
    CallbackData = "hsa_callback_data_t",
    VmemHandle = "hsa_amd_vmem_alloc_handle_t",
    Image = "hsa_ext_image_t",
    AisFile = "hsa_amd_ais_file_handle_t",
    ExternalSemaphore = "hsa_amd_external_semaphore_t",
}

/// `hsa_fabric_handle_t`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct FabricHandle(pub [u8; 16]);

/// `hsa_amd_queue_create_desc_t`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct QueueDescriptor {
    /// The other fields have this layout only if `version` is [`VERSION`](Self::VERSION).
    pub version: u16,
    /// Bit 0 allocates the ring in device memory, and bit 1 the queue's struct.
    pub flags: u16,
    /// [`COMPUTE`](Self::COMPUTE), or 1 for a copy engine, whose packets are not AQL.
    pub engine_type: u8,
    /// Must be zero.
    pub reserved_header: [u8; 3],
    /// The size of the ring, a power of two.
    pub queue_size_bytes: u32,
    /// `hsa_amd_queue_priority_t`.
    pub priority: u32,
    /// Called on a queue error.
    pub callback: ErrorCallback,
    /// The last argument of `callback`.
    pub callback_data: *mut c_void,
    /// The result; null if this descriptor failed.
    pub queue: *mut HsaQueue,
    /// The engine's own parameters, such as the CU mask.
    pub engine: [u64; 4],
    /// Must be zero.
    pub traffic_class: u32,
    /// Must be zero.
    pub reserved: [u8; 20],
}

impl QueueDescriptor {
    /// `HSA_AMD_QUEUE_CREATE_DESC_VERSION`.
    pub const VERSION: u16 = 1;
    /// `HSA_AMD_QUEUE_ENGINE_COMPUTE`.
    pub const COMPUTE: u8 = 0;
}

/// `hsa_amd_profiling_dispatch_time_t` and `hsa_amd_profiling_async_copy_time_t`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Times {
    /// The start time, in ticks of the system clock.
    pub start: u64,
    /// The end time, in ticks of the system clock.
    pub end: u64,
}

/// Called with each item of an iteration, and the caller's data.
pub type Visitor<A> = Option<unsafe extern "C-unwind" fn(A, *mut c_void) -> Status>;
/// A [`Visitor`] whose first parameter is the item's owner.
pub type Visitor2<A, B> = Option<unsafe extern "C-unwind" fn(A, B, *mut c_void) -> Status>;
/// A [`Visitor`] whose first two parameters are the item's owners.
pub type Visitor3<A, B, C> = Option<unsafe extern "C-unwind" fn(A, B, C, *mut c_void) -> Status>;
/// Called on a queue error.
pub type ErrorCallback = Option<unsafe extern "C-unwind" fn(Status, *mut HsaQueue, *mut c_void)>;
/// Runs on the runtime's async thread.
pub type AsyncFunction = Option<unsafe extern "C-unwind" fn(*mut c_void)>;
/// Allocates as `malloc` does.
pub type Allocator = Option<unsafe extern "C-unwind" fn(usize) -> *mut c_void>;
/// Allocates for `hsa_code_object_serialize`.
pub type SerializeAllocator =
    Option<unsafe extern "C-unwind" fn(usize, CallbackData, *mut *mut c_void) -> Status>;
/// `hsa_amd_signal_handler`.
pub type SignalHandler = Option<unsafe extern "C-unwind" fn(i64, *mut c_void) -> bool>;
/// `hsa_amd_system_event_callback_t`.
pub type SystemEventHandler = Visitor<*const c_void>;
/// `hsa_amd_deallocation_callback_t`.
pub type DeallocationCallback = Option<unsafe extern "C-unwind" fn(*mut c_void, *mut c_void)>;
/// `hsa_amd_queue_intercept_handler`.
pub type InterceptHandler = Option<HandlerFn>;
/// `hsa_amd_runtime_queue_notifier`.
pub type RuntimeQueueNotifier =
    Option<unsafe extern "C-unwind" fn(*mut HsaQueue, Agent, *mut c_void)>;

/// `hsa_amd_queue_intercept_packet_writer`.
#[doc(hidden)]
pub type WriterFn = unsafe extern "C-unwind" fn(*const Packet, u64);
/// `hsa_amd_queue_intercept_handler`.
#[doc(hidden)]
pub type HandlerFn = unsafe extern "C-unwind" fn(*const Packet, u64, u64, *mut c_void, WriterFn);
