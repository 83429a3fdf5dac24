//! The host functions that a plugin calls.

use std::ffi::{c_char, c_void};

use super::{
    RawAgent, RawArgument, RawCodeFile, RawCodeObject, RawFound, RawHsaTables, RawKernel,
    RawOpenclCall, RawQueue,
};
use crate::aql::Packet;

/// An option's value, validated against its kind. Valid for as long as the host is.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RawValue {
    /// The text as given, without quotes. Null if the option was not given and has no default.
    pub text: *const c_char,
    /// The value of a numeric kind; otherwise 0.
    pub number: i64,
}

/// The read and write indices of a hardware queue. Both are packet ids, as markers report them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct QueueIndices {
    /// Packets below this have been launched, but may not have completed. The index may lag.
    pub read: u64,
    /// Packets below this have been written to the ring.
    pub write: u64,
}

/// One plugin's handle to the framework.
#[derive(Debug)]
#[repr(C)]
pub struct RawHost {
    /// The functions to call with this host.
    pub table: *const HostTable,
}

/// The host's functions. Any thread may call them.
#[derive(Debug)]
#[repr(C)]
pub struct HostTable {
    /// The size of this table in bytes. Later versions append to it.
    pub size: usize,
    /// Keeps the host valid past `destroy`, until the matching `release`.
    pub retain: unsafe extern "C" fn(host: *const RawHost),
    /// Releases the reference that one `retain` added.
    pub release: unsafe extern "C" fn(host: *const RawHost),
    /// Reads an option. False if the plugin did not declare it.
    pub option: unsafe extern "C" fn(
        host: *const RawHost,
        name: *const c_char,
        value: *mut RawValue,
    ) -> bool,
    /// Whether an option of the kind `OPTION_PATTERN` has a match in `text`. False if it was not
    /// given and has no default.
    pub option_matches: unsafe extern "C" fn(
        host: *const RawHost,
        name: *const c_char,
        text: *const c_char,
    ) -> bool,
    /// Appends `bytes` to the plugin's output atomically. The output is flushed within 250 ms, or,
    /// if `now` is true, before this function returns.
    pub write:
        unsafe extern "C" fn(host: *const RawHost, bytes: *const c_void, size: usize, now: bool),
    /// Formats a packet as one line. Fills `text` and returns the full length, as `snprintf` does.
    pub format_packet:
        unsafe extern "C" fn(packet: *const Packet, text: *mut c_char, size: usize) -> usize,
    /// Like `format_packet`, but formats an argument as `name=value` with control characters
    /// escaped. The text is empty if the argument is not within the `kernarg_size` bytes of
    /// `kernargs`.
    pub format_argument: unsafe extern "C" fn(
        argument: *const RawArgument,
        kernargs: *const c_void,
        kernarg_size: usize,
        text: *mut c_char,
        size: usize,
    ) -> usize,
    /// Prints one line on stderr, after the plugin's name.
    pub warn: unsafe extern "C" fn(host: *const RawHost, text: *const c_char),
    /// Records that the plugin has found an error in the application, for `--error-exitcode`.
    pub count_finding: unsafe extern "C" fn(host: *const RawHost),
    /// Sets the interval between calls of the plugin's `tick`; 0 stops the calls.
    pub tick_every: unsafe extern "C" fn(host: *const RawHost, nanoseconds: u64),
    /// The host's clock, `CLOCK_BOOTTIME`, in nanoseconds.
    pub now: unsafe extern "C" fn(host: *const RawHost) -> u64,
    /// The GPU with this index; null if `index` is out of range.
    pub agent: unsafe extern "C" fn(host: *const RawHost, index: u32) -> *const RawAgent,
    /// Converts a reading of a GPU's clock to the host's.
    pub gpu_ticks_to_time:
        unsafe extern "C" fn(host: *const RawHost, agent: *const RawAgent, ticks: u64) -> u64,
    /// Copies host or device memory to `bytes`. False if the range at `address` is not mapped.
    pub read_memory: unsafe extern "C" fn(
        host: *const RawHost,
        address: u64,
        bytes: *mut c_void,
        size: usize,
    ) -> bool,
    /// The resolved path of the output file, valid for as long as the host is. Null for stderr, and
    /// after a write error.
    pub output_path: unsafe extern "C" fn(host: *const RawHost) -> *const c_char,
    /// ROCr's API tables. Null on the simulator, which has none.
    pub hsa_tables: unsafe extern "C" fn(host: *const RawHost) -> *const RawHsaTables,
    /// Reads the indices of the hardware ring behind `queue`, which may be a copy that has outlived
    /// the queue. False if the queue has been destroyed.
    pub queue_indices: unsafe extern "C" fn(
        host: *const RawHost,
        queue: *const RawQueue,
        indices: *mut QueueIndices,
    ) -> bool,
    /// Reads a signal's value. `signal` may be any value. False if it is not a live signal.
    pub signal_value:
        unsafe extern "C" fn(host: *const RawHost, signal: u64, value: *mut i64) -> bool,
    /// Like `read_memory`, for memory that the host has mapped. It never waits for a GPU.
    pub peek_memory: unsafe extern "C" fn(
        host: *const RawHost,
        address: u64,
        bytes: *mut c_void,
        size: usize,
    ) -> bool,
    /// The loaded code object whose image contains `address`, for the caller to release; or null.
    /// Needs `NEEDS_KERNELS`.
    pub code_object_at:
        unsafe extern "C" fn(host: *const RawHost, address: u64) -> *const RawCodeObject,
    /// Whether the plugin is paused. Its rewriters then receive no packets; ticks and events
    /// continue.
    pub is_paused: unsafe extern "C" fn(host: *const RawHost) -> bool,
    /// Copies a code object, or a clang offload bundle. If the bytes are neither, returns null and
    /// sets `reason`, which is valid for as long as the host is. Needs `NEEDS_KERNELS`.
    pub open_code: unsafe extern "C" fn(
        host: *const RawHost,
        bytes: *const c_void,
        size: usize,
        reason: *mut *const c_char,
    ) -> *const RawCodeFile,
    /// Finds the kernel `name` in `file`. The first call for an `agent` loads the file there. The
    /// pointers in the result are valid for as long as the host is.
    pub load_kernel: unsafe extern "C" fn(
        host: *const RawHost,
        file: *const RawCodeFile,
        agent: *const RawAgent,
        name: *const c_char,
    ) -> RawFound,
    /// Finds the kernel named `pattern`, with `<name>` replaced by the mangled name of `original`.
    /// It searches `file`, or the code object of `original` if `file` is null. The result is
    /// cached, and is valid for as long as `original` is.
    pub find_clone: unsafe extern "C" fn(
        host: *const RawHost,
        file: *const RawCodeFile,
        pattern: *const c_char,
        original: *const RawKernel,
    ) -> *const RawFound,
    /// Whether the process has started OpenCL, and the plugin has `NEEDS_OPENCL_CALLS`. If this is
    /// false when a queue is created, that queue does not belong to OpenCL.
    pub has_opencl_calls: unsafe extern "C" fn(host: *const RawHost) -> bool,
    /// Finds the OpenCL call that caused a dispatch, by the `index` in its note. Only the rewriter
    /// whose batch contains the dispatch may call this. False if there is no such call, or if the
    /// match is ambiguous.
    pub opencl_call: unsafe extern "C" fn(
        host: *const RawHost,
        queue: *const RawQueue,
        index: u64,
        call: *mut RawOpenclCall,
    ) -> bool,
    /// A clock for timeouts, in nanoseconds. It advances only while `tick_every` has enabled ticks,
    /// and excludes the time for which the process is stopped, which a late tick reveals.
    pub running_time: unsafe extern "C" fn(host: *const RawHost) -> u64,
    /// Reads how many counted packets of `queue` are on hardware and have not completed; see
    /// `NEEDS_COMPLETION_COUNT`. False if the queue has been destroyed, or has no count.
    pub incomplete_count:
        unsafe extern "C" fn(host: *const RawHost, queue: *const RawQueue, count: *mut u64) -> bool,
    /// Writes `size` bytes in one piece to the stderr that the process had when the runtime started.
    /// Errors are ignored.
    pub write_stderr: unsafe extern "C" fn(host: *const RawHost, bytes: *const c_void, size: usize),
    /// The id that all processes of this run share. It is valid for as long as the host is.
    pub run_id: unsafe extern "C" fn(host: *const RawHost) -> *const c_char,
}
