//! A rewriter, the batches that it receives, and the edits that it requests.

use std::ffi::{c_char, c_void};

use super::{
    CompletionFn, DiscardFn, Failure, GateFn, MarkerFn, RawKernel, RawSideKernel, RawSwap,
};
use crate::aql::Packet;

/// The maximum number of packets and callbacks that a plugin may add to one batch.
pub const MAX_ADDED_TO_BATCH: usize = 1 << 20;

/// The limit on a queue's outstanding buffer bytes, at which its next packets are deferred.
pub const BUFFER_BYTES_PER_QUEUE: usize = 64 << 20;

/// The maximum number of buffer bytes that a rewriter may allocate for one packet.
pub const MAX_BUFFER_BYTES_PER_PACKET: usize = 1 << 30;

/// A packet's metadata.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Note {
    /// The packet's id in the shadow queue. An added packet has the id of the packet that it was
    /// added for.
    pub index: u64,
    /// With `NEEDS_ORIGIN`, the time of the packet's doorbell, in nanoseconds of the host's clock.
    pub time: u64,
    /// With `NEEDS_KERNELS`, the kernel of a dispatch, which may be the unnamed one. Null for other
    /// packets.
    pub kernel: *const RawKernel,
    /// The name of the plugin that last wrote the packet, or "handler" for a C handler. Null for
    /// the application.
    pub writer: *const c_char,
    /// With `NEEDS_ORIGIN`, the id of the thread that reserved the slot. 0 if a GPU reserved it.
    pub thread: u32,
    /// With `NEEDS_KERNELS`, the number of readable bytes at a dispatch's kernarg address.
    pub kernarg_size: u32,
    /// Not 0 if markers precede the packet. The value is private to the framework.
    pub markers: u32,
    /// Not 0 if a plugin awaits the packet's completion. The value is private to the framework.
    pub completions: u32,
}

// SAFETY: `kernel` and `writer` point to immutable data, and code that dereferences them holds a
// reference to it.
unsafe impl Send for Note {}

impl Note {
    #[doc(hidden)]
    pub const EMPTY: Self = Self {
        index: 0,
        time: 0,
        kernel: std::ptr::null(),
        writer: std::ptr::null(),
        thread: 0,
        kernarg_size: 0,
        markers: 0,
        completions: 0,
    };
}

/// Packets in queue order, none of them a marker. Valid during one call of `rewrite`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RawBatch {
    /// The size of this struct in bytes. Later versions append to it.
    pub size: usize,
    /// The packets.
    pub packets: *const Packet,
    /// One note for each packet.
    pub notes: *const Note,
    /// The length of `packets` and of `notes`.
    pub count: usize,
}

/// Records edits to `batch` in `out`. Packets without an edit are forwarded unchanged.
pub type RewriteFn = Option<
    unsafe extern "C-unwind" fn(
        state: *mut c_void,
        batch: *const RawBatch,
        out: *mut RawEmitter,
    ) -> Failure,
>;

/// A plugin's rewriter for one queue. One thread at a time calls it.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RawRewriter {
    /// Passed to both functions.
    pub state: *mut c_void,
    /// If null, the queue's packets are forwarded unchanged.
    pub rewrite: RewriteFn,
    /// Called once, after the last `rewrite`. May be null.
    pub destroy: DiscardFn,
    /// The maximum number of buffer bytes that the rewriter allocates for one packet.
    pub buffer_bytes_per_packet: usize,
}

impl RawRewriter {
    #[doc(hidden)]
    pub const NONE: Self = Self {
        state: std::ptr::null_mut(),
        rewrite: None,
        destroy: None,
        buffer_bytes_per_packet: 0,
    };
}

/// Records a rewriter's edits. Valid during one call of `rewrite`.
#[derive(Debug)]
#[repr(C)]
pub struct RawEmitter {
    /// The functions to call with this emitter.
    pub table: *const EmitterTable,
}

/// `position` is an index into the batch, and must not decrease between calls. A function
/// that takes a callback copies `size` bytes of `data` for it.
///
/// A function that returns false or null has disabled the plugin and reported the error.
#[derive(Debug)]
#[repr(C)]
pub struct EmitterTable {
    /// The size of this table in bytes. Later versions append to it.
    pub size: usize,
    /// Inserts `packet` before the packet at `position` and its markers.
    pub insert_before: unsafe extern "C-unwind" fn(
        out: *mut RawEmitter,
        position: usize,
        packet: *const Packet,
    ) -> bool,
    /// Inserts `packet` after the packet at `position`.
    pub insert_after: unsafe extern "C-unwind" fn(
        out: *mut RawEmitter,
        position: usize,
        packet: *const Packet,
    ) -> bool,
    /// Replaces the packet at `position` with `count` packets, which may be 0. The original's
    /// completion signal, barrier bit and fences stay in effect.
    pub replace: unsafe extern "C-unwind" fn(
        out: *mut RawEmitter,
        position: usize,
        packets: *const Packet,
        count: usize,
    ) -> bool,
    /// Calls `call` once the packet has its hardware queue id, before hardware can see it.
    pub marker: unsafe extern "C-unwind" fn(
        out: *mut RawEmitter,
        position: usize,
        call: MarkerFn,
        discard: DiscardFn,
        data: *const c_void,
        size: usize,
    ) -> bool,
    /// Submits the first `count` packets of the batch, with their edits.
    pub flush: unsafe extern "C-unwind" fn(out: *mut RawEmitter, count: usize) -> bool,
    /// Calls `call` once the packet has completed. With `before_resume`, neither the application
    /// nor the queue's later packets observe the completion until `call` has returned. Needs
    /// `NEEDS_COMPLETION`.
    pub on_complete: unsafe extern "C-unwind" fn(
        out: *mut RawEmitter,
        position: usize,
        call: CompletionFn,
        discard: DiscardFn,
        data: *const c_void,
        size: usize,
        before_resume: bool,
    ) -> bool,
    /// Blocks the queue before the packet. Once all earlier packets have completed, calls `call`
    /// with the gate that resumes the queue. Needs `NEEDS_COMPLETION`.
    pub gate: unsafe extern "C-unwind" fn(
        out: *mut RawEmitter,
        position: usize,
        call: GateFn,
        discard: DiscardFn,
        data: *const c_void,
        size: usize,
    ) -> bool,
    /// Returns `size` zeroed bytes that the GPU can access at the same address, aligned to 64. They
    /// are recycled after the packet, or its replacement, has completed and its callbacks have run.
    /// Needs `NEEDS_COMPLETION`, and the rewriter's `buffer_bytes_per_packet`.
    pub buffer: unsafe extern "C-unwind" fn(
        out: *mut RawEmitter,
        position: usize,
        size: usize,
    ) -> *mut c_void,
    /// Replaces the dispatch at `position`, as it is in the batch, with a dispatch of a clone. If
    /// the swap is declined, changes nothing and still returns true. Has the requirements of
    /// `buffer`, and needs `NEEDS_KERNELS`.
    pub swap: unsafe extern "C-unwind" fn(
        out: *mut RawEmitter,
        position: usize,
        swap: *mut RawSwap,
    ) -> bool,
    /// Runs a kernel to completion before the packet starts. With `is_epilogue`, runs it after the
    /// packet, and before the packet's completion signal and callbacks. Has the requirements of
    /// `swap`.
    pub side_kernel: unsafe extern "C-unwind" fn(
        out: *mut RawEmitter,
        position: usize,
        launch: *const RawSideKernel,
        is_epilogue: bool,
    ) -> bool,
    /// Copies the first `size` argument bytes of a dispatch, and never faults. Returns false,
    /// without disabling the plugin, if `size` exceeds the note's `kernarg_size` or the memory has
    /// been freed. `position` may be any packet of the batch. Needs `NEEDS_KERNELS`.
    pub read_kernargs: unsafe extern "C-unwind" fn(
        out: *mut RawEmitter,
        position: usize,
        to: *mut c_void,
        size: usize,
    ) -> bool,
}
