//! The arguments of marker, completion and gate callbacks.

use std::fmt;
use std::time::Duration;

use crate::abi::{Note, RawBuffer, RawCompletion, RawGate, RawPlacement};
use crate::aql::{HsaQueue, Packet};
use crate::snapshots::Snapshots;
use crate::{Kernel, Origin, Queue, packet_metadata};

/// A packet's position in the hardware queue.
#[derive(Clone, Copy, Debug)]
pub struct Placement(pub(super) RawPlacement);

impl Placement {
    /// The packet's id in the hardware queue.
    pub fn packet_id(self) -> u64 {
        self.0.packet_id
    }

    /// The hardware queue, for calls to HSA.
    pub fn queue(self) -> *mut HsaQueue {
        self.0.queue
    }
}

/// A packet that has completed. Its times are on the clock of [`Host::now`](crate::Host::now).
pub struct Completion {
    raw: *const RawCompletion,
    /// Copies of shared probes, by buffer index.
    shared_buffers: Snapshots,
}

impl Completion {
    /// # Safety
    /// `raw` is valid for as long as the result lives.
    #[inline]
    pub(super) unsafe fn from_raw(raw: *const RawCompletion) -> Self {
        Self { raw, shared_buffers: Snapshots::default() }
    }

    #[inline]
    fn raw(&self) -> &RawCompletion {
        // SAFETY: `from_raw` requires that `raw` outlives `self`.
        unsafe { &*self.raw }
    }

    #[inline]
    fn note(&self) -> &Note {
        // SAFETY: the host keeps this pointer valid for as long as the `RawCompletion`.
        unsafe { &*self.raw().note }
    }

    /// The packet's start time on the GPU, in nanoseconds.
    #[inline]
    pub fn start(&self) -> u64 {
        self.raw().start
    }

    /// The packet's end time on the GPU, in nanoseconds.
    #[inline]
    pub fn end(&self) -> u64 {
        self.raw().end
    }

    /// The time from [`Self::start`] to [`Self::end`].
    #[inline]
    pub fn duration(&self) -> Duration {
        Duration::from_nanos(self.raw().end.saturating_sub(self.raw().start))
    }

    /// The packet after the last plugin's edits.
    #[inline]
    pub fn packet(&self) -> &Packet {
        // SAFETY: the host keeps this pointer valid for as long as the `RawCompletion`.
        unsafe { &*self.raw().packet }
    }

    /// The kernel that ran, even if it has been unloaded since. `None` if the packet is not a
    /// dispatch, as when a later plugin has dropped it.
    ///
    /// # Panics
    /// Without [`Needs::KERNELS`](crate::Needs::KERNELS).
    #[inline]
    #[track_caller]
    pub fn kernel(&self) -> Option<&Kernel> {
        self.packet().launch()?;
        // SAFETY: the packet is a dispatch, and the host filled in its note.
        Some(unsafe { packet_metadata::get_kernel(self.note()) })
    }

    /// A copy of a dispatch's argument bytes. Empty unless the application is blocked until the
    /// callback returns, because it may otherwise have reused the memory. Needs
    /// [`Needs::KERNELS`](crate::Needs::KERNELS).
    pub fn kernargs(&self) -> &[u8] {
        let size = self.note().kernarg_size as usize;
        // SAFETY: the host keeps its copy of `size` bytes unchanged until the callback returns.
        unsafe { std::slice::from_raw_parts(self.raw().kernargs.cast(), size) }
    }

    /// See [`Input::index`](crate::Input::index).
    #[inline]
    pub fn index(&self) -> u64 {
        self.note().index
    }

    /// The packet's id in the hardware queue.
    #[inline]
    pub fn packet_id(&self) -> u64 {
        self.raw().packet_id
    }

    /// The thread and the time of the launch.
    #[inline]
    pub fn origin(&self) -> Origin {
        packet_metadata::get_origin(self.note())
    }

    /// The application's queue.
    #[inline]
    pub fn queue(&self) -> &Queue {
        // SAFETY: the host keeps this pointer valid for as long as the `RawCompletion`.
        unsafe { Queue::from_raw(self.raw().queue) }
    }

    /// The contents of the buffer that [`Emitter::buffer`](crate::Emitter::buffer) allocated for
    /// this packet at `address`. It is aligned to 64, for `bytemuck::cast_slice`.
    ///
    /// For a shared probe, which later launches may be writing, the first call makes a copy.
    ///
    /// # Panics
    /// If the packet has no such buffer.
    #[track_caller]
    pub fn buffer(&self, address: u64) -> &[u8] {
        let index = self.buffers().iter().position(|buffer| buffer.bytes as u64 == address);
        let Some(index) = index else { panic!("the packet has no buffer at address {address:#x}") };
        self.read_buffer(index)
    }

    pub(super) fn read_buffer(&self, index: usize) -> &[u8] {
        let RawBuffer { bytes, size } = self.buffers()[index];
        // SAFETY: there is one flag for each buffer, and both are valid with the completion. Only a
        // shared buffer is still written, and no reference to that one is made.
        unsafe {
            if !self.raw().buffer_is_shared.add(index).read() {
                return std::slice::from_raw_parts(bytes.cast(), size);
            }
            self.shared_buffers.get_or_fill(index, size, |copy| {
                // Whole words where possible, so that a counter is not torn.
                let (words, tail) = copy.as_chunks_mut::<8>();
                for (offset, word) in words.iter_mut().enumerate() {
                    *word = bytes.cast::<u64>().add(offset).read_volatile().to_ne_bytes();
                }
                for (offset, byte) in (size - tail.len()..).zip(tail) {
                    *byte = bytes.cast::<u8>().add(offset).read_volatile();
                }
                true
            })
        }
    }

    pub(super) fn buffers(&self) -> &[RawBuffer] {
        // SAFETY: `buffers` has `buffer_count` elements, valid for as long as the `RawCompletion`.
        unsafe { std::slice::from_raw_parts(self.raw().buffers, self.raw().buffer_count) }
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Completion").field(self.raw()).finish()
    }
}

/// Blocks a queue until the gate is dropped, or until its plugin is paused or disabled.
#[derive(Debug)]
#[must_use = "dropping a gate opens it"]
pub struct Gate(pub(super) *const RawGate);

// SAFETY: any thread may open a gate.
unsafe impl Send for Gate {}

impl Gate {
    /// Resumes the queue.
    pub fn open(self) {}
}

impl Drop for Gate {
    fn drop(&mut self) {
        // SAFETY: `self` owns the gate, and this is the only call of `open`, which frees it.
        unsafe { ((*self.0).open)(self.0) }
    }
}
