//! Replacing a kernel with its clone, and launching prologues and epilogues.

use std::ffi::{c_char, c_void};

use super::RawKernel;

/// The maximum kernarg size of a clone, a prologue or an epilogue. Their arguments are allocated
/// from the queue's buffers, so a rewriter that swaps adds this to its `buffer_bytes_per_packet`.
pub const MAX_KERNARG_BYTES: usize = 16 << 10;

/// The value of one argument.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RawBytes {
    /// The value, at any alignment.
    pub bytes: *const c_void,
    /// The size of the value in bytes.
    pub size: usize,
}

/// A file of kernels that a plugin has opened. Valid for as long as the host is.
#[derive(Debug)]
#[repr(C)]
pub struct RawCodeFile {
    /// Unique in the process, and never 0.
    pub id: u64,
}

/// The result of a kernel lookup. Exactly one of the two fields is null.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RawFound {
    /// The kernel.
    pub kernel: *const RawKernel,
    /// The error message: one line, with control characters escaped.
    pub reason: *const c_char,
}

/// A request to replace a dispatch's kernel with a clone, and its result.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RawSwap {
    /// The size of this struct in bytes. Later versions append to it.
    pub size: usize,
    /// The kernel to run. Its arguments are the original's, then `values`, then the probe's address
    /// if `probe_size` is not 0.
    pub clone: *const RawKernel,
    /// The extra arguments.
    pub values: *const RawBytes,
    /// The length of `values`.
    pub value_count: usize,
    /// The size of the probe buffer in bytes, or 0 for none.
    pub probe_size: usize,
    /// Whether all of the kernel's launches share one probe buffer, which is zeroed only once.
    pub probe_is_shared: bool,
    /// Output: the probe buffer, aligned to 64. The packet's completion callbacks may read it.
    pub probe: *mut c_void,
    /// Output: null, or the reason that the original kernel runs unchanged. Valid for as long as
    /// that kernel is.
    pub declined: *const c_char,
}

/// A launch of a prologue or an epilogue.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RawSideKernel {
    /// The size of this struct in bytes. Later versions append to it.
    pub size: usize,
    /// A kernel that is loaded for the queue's GPU.
    pub kernel: *const RawKernel,
    /// The kernel's arguments, without the hidden ones.
    pub values: *const RawBytes,
    /// The length of `values`.
    pub value_count: usize,
    /// Work-items in the grid. A 0 counts as 1.
    pub grid_size: [u32; 3],
    /// Work-items in a workgroup. A 0 counts as 1.
    pub workgroup_size: [u16; 3],
    /// LDS bytes for each workgroup, beyond the kernel's own.
    pub dynamic_lds_size: u32,
}
