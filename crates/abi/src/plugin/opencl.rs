//! An OpenCL program's calls and objects.

use std::ffi::{c_char, c_void};

/// A `cl_context`.
pub const OPENCL_CONTEXT: u32 = 1;
/// A `cl_command_queue`.
pub const OPENCL_COMMAND_QUEUE: u32 = 2;
/// A `cl_event`.
pub const OPENCL_EVENT: u32 = 3;
/// A `cl_mem`.
pub const OPENCL_MEMORY: u32 = 4;
/// A `cl_sampler`.
pub const OPENCL_SAMPLER: u32 = 5;
/// A `cl_program`.
pub const OPENCL_PROGRAM: u32 = 6;
/// A `cl_kernel`.
pub const OPENCL_KERNEL: u32 = 7;

/// A call that the application has made. It may be copied and stored.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RawOpenclCall {
    /// The call's sequence number in the process, from 1, in order of entry. 0 for no call.
    pub id: u64,
    /// The function's name. It stays valid for the life of the process.
    pub name: *const c_char,
    /// The call's start time, in nanoseconds of the host's clock.
    pub start: u64,
    /// The id of the command queue argument, or 0.
    pub command_queue: u64,
    /// The id of the kernel that the call launches, or 0.
    pub kernel: u64,
    /// The id of the calling thread.
    pub thread: u32,
}

// SAFETY: `name` points to an immutable static string.
unsafe impl Send for RawOpenclCall {}
// SAFETY: as for `Send`.
unsafe impl Sync for RawOpenclCall {}

impl RawOpenclCall {
    #[doc(hidden)]
    pub const NONE: Self =
        Self { id: 0, name: c"".as_ptr(), start: 0, command_queue: 0, kernel: 0, thread: 0 };
}

/// One of the application's OpenCL objects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct RawOpenclObject {
    /// Unique among the objects of all kinds, and never 0.
    pub id: u64,
    /// The application's handle, which may have been freed and reused.
    pub handle: usize,
    /// One of the `OPENCL_` constants.
    pub kind: u32,
}

/// The details of an `EVENT_OPENCL_` event. Fields that its kind does not use are 0 or null.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RawOpenclEvent {
    /// The size of this struct in bytes. Later versions append to it.
    pub size: usize,
    /// The call that has returned, or that has created a `cl_event`.
    pub call: RawOpenclCall,
    /// The object that the event is about.
    pub object: RawOpenclObject,
    /// An error code, or a `cl_event`'s execution status.
    pub status: i32,
    /// A new `cl_event`'s `cl_command_type`.
    pub command_type: u32,
    /// The id of a new kernel's program.
    pub program: u64,
    /// A new kernel's name.
    pub name: *const c_char,
    /// The index of a kernel argument, from 0.
    pub argument: u32,
    /// The argument's value, whose size is the event's `bytes`. Null if the application passed only
    /// a size.
    pub value: *const c_void,
}
