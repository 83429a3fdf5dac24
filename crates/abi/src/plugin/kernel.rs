//! Kernels, their arguments, and the code objects that contain them.

use std::ffi::{c_char, c_void};

/// An argument of a kind that is unknown to this version.
pub const ARGUMENT_OTHER: u32 = 0;
/// A number or a struct, copied into the arguments.
pub const ARGUMENT_BY_VALUE: u32 = 1;
/// A pointer to global memory.
pub const ARGUMENT_GLOBAL_BUFFER: u32 = 2;
/// An offset into the LDS that the launch adds.
pub const ARGUMENT_DYNAMIC_SHARED_POINTER: u32 = 3;
/// A pointer to a sampler.
pub const ARGUMENT_SAMPLER: u32 = 4;
/// A pointer to an image.
pub const ARGUMENT_IMAGE: u32 = 5;
/// A pointer to an OpenCL pipe.
pub const ARGUMENT_PIPE: u32 = 6;
/// A pointer to an OpenCL device queue.
pub const ARGUMENT_QUEUE: u32 = 7;
/// An argument that the compiler added and the runtime fills in.
pub const ARGUMENT_HIDDEN: u32 = 8;

/// The argument is not a pointer, or the metadata has no address space for it.
pub const ADDRESS_SPACE_NONE: u32 = 0;
/// A work-item's scratch memory.
pub const ADDRESS_SPACE_PRIVATE: u32 = 1;
/// Global memory.
pub const ADDRESS_SPACE_GLOBAL: u32 = 2;
/// Global memory that the kernel only reads.
pub const ADDRESS_SPACE_CONSTANT: u32 = 3;
/// A workgroup's LDS.
pub const ADDRESS_SPACE_LOCAL: u32 = 4;
/// A flat address.
pub const ADDRESS_SPACE_GENERIC: u32 = 5;
/// GDS.
pub const ADDRESS_SPACE_REGION: u32 = 6;

/// A kernel. It and all that it points to stay valid while it is retained, even once unloaded.
///
/// A dispatch of an address that no readable code object covers has the unnamed kernel.
#[derive(Debug)]
#[repr(C)]
pub struct RawKernel {
    /// The size of this struct in bytes. Later versions append to it.
    pub size: usize,
    /// The functions to call with this kernel.
    pub table: *const KernelTable,
    /// Unique in the process, and never reused. 0 for the unnamed kernel.
    pub id: u64,
    /// The demangled name, in UTF-8, or `(unnamed)`. It may contain control characters.
    pub name: *const c_char,
    /// The length of `name` in bytes, without the terminator.
    pub name_length: usize,
    /// The symbol's name without `.kd`, in UTF-8. Empty for the unnamed kernel.
    pub mangled_name: *const c_char,
    /// The length of `mangled_name` in bytes, without the terminator.
    pub mangled_name_length: usize,
    /// The `kernel_object` of its dispatches. 0 for the unnamed kernel.
    pub object: u64,
    /// A host copy of its 64-byte descriptor, aligned to 8. Null for the unnamed kernel.
    pub descriptor: *const c_void,
    /// The code object that contains the kernel. Null for the unnamed kernel.
    pub code_object: *const RawCodeObject,
    /// The size of the arguments in bytes, hidden ones included. 0 for the unnamed kernel.
    pub kernarg_size: u32,
}

/// A kernel's functions. Any thread may call them.
#[derive(Debug)]
#[repr(C)]
pub struct KernelTable {
    /// The size of this table in bytes. Later versions append to it.
    pub size: usize,
    /// Keeps the kernel and its code object valid until the matching `release`.
    pub retain: unsafe extern "C" fn(kernel: *const RawKernel),
    /// Releases the reference that one `retain` added.
    pub release: unsafe extern "C" fn(kernel: *const RawKernel),
    /// The kernel's metadata, which the first call parses. Null if it is missing or corrupt.
    pub metadata: unsafe extern "C" fn(kernel: *const RawKernel) -> *const RawKernelMetadata,
    /// The name with control characters escaped. Valid for as long as the kernel is.
    pub printable_name: unsafe extern "C" fn(kernel: *const RawKernel) -> *const c_char,
    /// The kernel's entry of `amdhsa.kernels`, in MessagePack. Sets `size`, to 0 if there is none.
    pub metadata_bytes:
        unsafe extern "C" fn(kernel: *const RawKernel, size: *mut usize) -> *const u8,
}

/// The compiler's metadata for a kernel. A numeric field that the compiler omitted is 0.
#[derive(Debug)]
#[repr(C)]
pub struct RawKernelMetadata {
    /// The size of this struct in bytes. Later versions append to it.
    pub size: usize,
    /// The arguments in order, hidden ones included. Each lies within `kernarg_size`.
    pub arguments: *const RawArgument,
    /// The length of `arguments`.
    pub argument_count: usize,
    /// The required alignment of the argument block.
    pub kernarg_alignment: u32,
    /// The maximum number of work-items in a workgroup.
    pub max_workgroup_size: u32,
    /// The required workgroup size, or zeros if any size is allowed.
    pub required_workgroup_size: [u32; 3],
    /// Lanes in a wave.
    pub wavefront_size: u32,
    /// Scalar registers for each wave.
    pub sgpr_count: u32,
    /// Vector registers for each work-item.
    pub vgpr_count: u32,
    /// Accumulation registers for each work-item.
    pub agpr_count: u32,
    /// The number of scalar register spills.
    pub sgpr_spill_count: u32,
    /// The number of vector register spills.
    pub vgpr_spill_count: u32,
}

/// One argument of a kernel. Its strings are UTF-8, never null, and empty where unknown.
#[derive(Debug)]
#[repr(C)]
pub struct RawArgument {
    /// The argument's name in the source.
    pub name: *const c_char,
    /// The argument's type in the source.
    pub type_name: *const c_char,
    /// The `.value_kind` in the metadata, such as `by_value` or `hidden_block_count_x`.
    pub value_kind: *const c_char,
    /// The offset in bytes from `kernarg_address`.
    pub offset: u32,
    /// The argument's size in bytes.
    pub length: u32,
    /// One of the `ARGUMENT_` constants.
    pub kind: u32,
    /// One of the `ADDRESS_SPACE_` constants.
    pub address_space: u32,
    /// Whether the metadata marks the memory that the argument points to as read-only.
    pub is_read_only: bool,
}

/// An ELF file, loaded for one agent. It and all that it points to stay valid while it is
/// retained, even once unloaded.
#[derive(Debug)]
#[repr(C)]
pub struct RawCodeObject {
    /// The size of this struct in bytes. Later versions append to it.
    pub size: usize,
    /// The functions to call with this code object.
    pub table: *const CodeObjectTable,
    /// Unique in the process, and never reused.
    pub id: u64,
    /// The `hsa_agent_t` handle, or 0 for a program code object.
    pub agent: u64,
    /// The `hsa_executable_t` handle.
    pub executable: u64,
    /// The base address of the loaded image.
    pub load_base: u64,
    /// The size of that image in bytes.
    pub load_size: u64,
    /// An address on the agent minus the corresponding address in the ELF file.
    pub load_delta: i64,
    /// The source that the runtime reports: a `file://` or `memory://` URI, or empty.
    pub uri: *const c_char,
    /// The path in a `file://` URI, percent-decoded. Otherwise null.
    pub uri_path: *const c_char,
    /// The URI's offset in the file, or its address in memory.
    pub uri_offset: u64,
    /// The URI's size. 0 if the URI has none, which means the whole file.
    pub uri_size: u64,
    /// The process in a `memory://` URI. Otherwise 0.
    pub uri_process: u32,
    /// The code object version, such as 5. 0 if the bytes are not a code object.
    pub version: u32,
}

/// A code object's functions. Any thread may call them. Their results are valid for as long as the
/// code object is.
#[derive(Debug)]
#[repr(C)]
pub struct CodeObjectTable {
    /// The size of this table in bytes. Later versions append to it.
    pub size: usize,
    /// Keeps the code object and its kernels valid until the matching `release`.
    pub retain: unsafe extern "C" fn(code_object: *const RawCodeObject),
    /// Releases the reference that one `retain` added.
    pub release: unsafe extern "C" fn(code_object: *const RawCodeObject),
    /// The ELF file. Sets `size`, to 0 if the bytes are unavailable.
    pub bytes:
        unsafe extern "C" fn(code_object: *const RawCodeObject, size: *mut usize) -> *const u8,
    /// The target, such as `amdgcn-amd-amdhsa--gfx90a:xnack-`. Empty if the metadata has none.
    pub target: unsafe extern "C" fn(code_object: *const RawCodeObject) -> *const c_char,
    /// The number of kernels.
    pub kernel_count: unsafe extern "C" fn(code_object: *const RawCodeObject) -> usize,
    /// The kernel at `index`, in address order. Null if `index` is out of range.
    pub kernel:
        unsafe extern "C" fn(code_object: *const RawCodeObject, index: usize) -> *const RawKernel,
    /// The kernel with this mangled name, with or without `.kd`, or else with this demangled name.
    /// Null if there is none.
    pub find_kernel: unsafe extern "C" fn(
        code_object: *const RawCodeObject,
        name: *const c_char,
    ) -> *const RawKernel,
}
