//! The callbacks that a rewriter attaches to a packet.

use std::ffi::{c_char, c_void};

use super::{Note, RawQueue};
use crate::aql::{HsaQueue, Packet};

/// The maximum size of a callback's data, which is stored inline and aligned to 8.
pub const MAX_CALLBACK_BYTES: usize = 96;

/// The result of every plugin function: null on success, or an error message, which disables the
/// plugin.
pub type Failure = *const c_char;

/// Frees the resources that `data` owns.
pub type DiscardFn = Option<unsafe extern "C-unwind" fn(data: *mut c_void) -> Failure>;

/// A packet's position in the hardware queue.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RawPlacement {
    /// The hardware queue.
    pub queue: *mut HsaQueue,
    /// The packet's id in that queue.
    pub packet_id: u64,
}

/// Runs on the thread that writes the hardware ring. `data` is a copy of the callback's data.
pub type MarkerFn =
    unsafe extern "C-unwind" fn(data: *mut c_void, placement: *const RawPlacement) -> Failure;

/// Memory from the emitter's `buffer`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RawBuffer {
    /// The address, which is the same on the host and on the GPU.
    pub bytes: *mut c_void,
    /// The requested size in bytes.
    pub size: usize,
}

/// A packet that has completed. Valid during one callback.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RawCompletion {
    /// The size of this struct in bytes. Later versions append to it.
    pub size: usize,
    /// The packet after the last plugin's edits.
    pub packet: *const Packet,
    /// The packet's index, origin and kernel. `writer` is null, and `kernarg_size` is 0 unless the
    /// application is blocked until the callback returns.
    pub note: *const Note,
    /// The application's queue.
    pub queue: *const RawQueue,
    /// The packet's id in the hardware queue.
    pub packet_id: u64,
    /// The packet's start time on the GPU, in nanoseconds of the host's clock.
    pub start: u64,
    /// The packet's end time on the GPU, in nanoseconds of the host's clock.
    pub end: u64,
    /// The buffers that plugins allocated for the packet, oldest first.
    pub buffers: *const RawBuffer,
    /// The length of `buffers`.
    pub buffer_count: usize,
    /// For each buffer, whether it is a shared probe, which later launches may be writing.
    pub buffer_is_shared: *const bool,
    /// A copy of the note's `kernarg_size` argument bytes.
    pub kernargs: *const c_void,
}

/// Runs off the launching thread, with exclusive access to the plugin's `state`.
pub type CompletionFn = unsafe extern "C-unwind" fn(
    state: *mut c_void,
    data: *mut c_void,
    completion: *const RawCompletion,
) -> Failure;

/// Blocks a queue. The gate opens automatically when its plugin is paused or disabled.
#[derive(Debug)]
#[repr(C)]
pub struct RawGate {
    /// Resumes the queue, and frees the gate. Call it once, on any thread.
    pub open: unsafe extern "C" fn(gate: *const RawGate),
}

/// Runs off the launching thread, with exclusive access to the plugin's `state`. It owns `gate`.
pub type GateFn = unsafe extern "C-unwind" fn(
    state: *mut c_void,
    data: *mut c_void,
    gate: *const RawGate,
) -> Failure;
