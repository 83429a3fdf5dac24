//! The packets that a rewriter receives.

use std::fmt;
use std::ops::{Deref, Range};

use crate::abi::{Note, RawBatch, RawEmitter};
use crate::aql::{Launch, Packet};
use crate::snapshots::Snapshots;
use crate::{Kernel, Origin, packet_metadata};

/// Consecutive packets of one queue, usually all that one doorbell published (rule 6).
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    packets: &'a [Packet],
    notes: &'a [Note],
    kernargs: &'a KernargCopies,
}

/// The arguments that a rewriter has read from its current batch, by position.
#[derive(Default)]
pub(super) struct KernargCopies {
    emitter: *mut RawEmitter,
    snapshots: Snapshots,
}

impl<'a> Batch<'a> {
    /// # Safety
    /// `raw` and its emitter `emitter` are valid for `'a`.
    #[inline(always)]
    pub(super) unsafe fn from_raw(
        raw: &'a RawBatch,
        emitter: *mut RawEmitter,
        kernargs: &'a mut KernargCopies,
    ) -> Self {
        kernargs.emitter = emitter;
        kernargs.snapshots.clear();
        // SAFETY: `raw` is valid for `'a`, so `packets` and `notes` each have `count` elements.
        unsafe {
            Self {
                packets: std::slice::from_raw_parts(raw.packets, raw.count),
                notes: std::slice::from_raw_parts(raw.notes, raw.count),
                kernargs,
            }
        }
    }

    /// Copies the arguments of the packets at `positions`, before the application can reuse their
    /// memory.
    pub(super) fn copy_kernargs(self, positions: Range<usize>) {
        for dispatch in (Inputs { batch: self, positions }).filter_map(Input::dispatch) {
            dispatch.kernargs();
        }
    }

    /// The number of packets. Markers do not count.
    #[inline]
    pub fn len(&self) -> usize {
        self.packets.len()
    }

    /// Never true of a batch that a rewriter receives.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    /// The packets that launch a kernel, classic and extended alike.
    #[inline]
    pub fn dispatches(self) -> impl Iterator<Item = Dispatch<'a>> {
        self.into_iter().filter_map(Input::dispatch)
    }
}

impl<'a> IntoIterator for Batch<'a> {
    type Item = Input<'a>;
    type IntoIter = Inputs<'a>;

    #[inline]
    fn into_iter(self) -> Inputs<'a> {
        Inputs { positions: 0..self.len(), batch: self }
    }
}

/// The packets of a [`Batch`], in queue order.
pub struct Inputs<'a> {
    batch: Batch<'a>,
    positions: Range<usize>,
}

impl<'a> Iterator for Inputs<'a> {
    type Item = Input<'a>;

    #[inline]
    fn next(&mut self) -> Option<Input<'a>> {
        let position = self.positions.next()?;
        Some(Input {
            packet: &self.batch.packets[position],
            note: &self.batch.notes[position],
            kernargs: self.batch.kernargs,
            position,
        })
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        self.positions.size_hint()
    }
}

impl ExactSizeIterator for Inputs<'_> {}

/// One packet of a batch, together with the markers that precede it (rule 4).
#[derive(Clone, Copy)]
pub struct Input<'a> {
    packet: &'a Packet,
    note: &'a Note,
    kernargs: &'a KernargCopies,
    pub(super) position: usize,
}

impl<'a> Input<'a> {
    /// The packet's bytes.
    #[inline]
    pub fn packet(self) -> &'a Packet {
        self.packet
    }

    /// The packet's id in the shadow queue. An added packet has the id of the packet that it was
    /// added for.
    #[inline]
    pub fn index(self) -> u64 {
        self.note.index
    }

    /// Whether the application, a handler or an earlier plugin has put a marker before the packet.
    #[inline]
    pub fn has_markers(self) -> bool {
        self.note.markers != 0
    }

    /// The thread and the time of the launch.
    #[inline]
    pub fn origin(self) -> Origin {
        packet_metadata::get_origin(self.note)
    }

    /// The name of the plugin that last wrote the packet, or `handler` for a C handler. `None` if
    /// the packet is the application's, even if a handler has forwarded it in place.
    pub fn writer(self) -> Option<&'a str> {
        if self.note.writer.is_null() {
            return None;
        }
        // SAFETY: `writer` is a C string that the host keeps valid for as long as the batch.
        unsafe { std::ffi::CStr::from_ptr(self.note.writer) }.to_str().ok()
    }

    /// The packet as a kernel launch, if it is one.
    #[inline]
    pub fn dispatch(self) -> Option<Dispatch<'a>> {
        self.packet.launch().map(|launch| Dispatch { input: self, launch })
    }
}

impl Deref for Input<'_> {
    type Target = Packet;

    #[inline]
    fn deref(&self) -> &Packet {
        self.packet
    }
}

impl fmt::Display for Input<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.packet.fmt(f)
    }
}

impl fmt::Debug for Input<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Input({}: {})", self.index(), self.packet)
    }
}

/// A packet of a batch that launches a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Dispatch<'a> {
    input: Input<'a>,
    launch: Launch,
}

impl<'a> Dispatch<'a> {
    /// The dispatch as a packet of the batch.
    #[inline]
    pub fn input(&self) -> Input<'a> {
        self.input
    }

    /// See [`Input::index`].
    #[inline]
    pub fn index(&self) -> u64 {
        self.input.index()
    }

    /// The kernel, or the unnamed kernel if no loaded code object contains it.
    ///
    /// # Panics
    /// Without [`Needs::KERNELS`](crate::Needs::KERNELS).
    #[inline]
    #[track_caller]
    pub fn kernel(&self) -> &'a Kernel {
        // SAFETY: the host filled in this dispatch's note, and keeps it valid for `'a`.
        unsafe { packet_metadata::get_kernel(self.input.note) }
    }

    /// A copy of the argument bytes, hidden ones included, aligned to 64. Empty for the unnamed
    /// kernel, if the host cannot read them, and without [`Needs::KERNELS`](crate::Needs::KERNELS).
    ///
    /// The first call makes the copy, which is slow if they are in device memory.
    #[inline]
    pub fn kernargs(&self) -> &'a [u8] {
        let Input { note, kernargs: KernargCopies { emitter, snapshots }, position, .. } =
            self.input;
        if note.kernarg_size == 0 {
            return &[];
        }
        snapshots.get_or_fill(position, note.kernarg_size as usize, |bytes| {
            // SAFETY: `emitter` is the emitter of this packet's batch, and is valid for `'a`.
            unsafe {
                ((*(**emitter).table).read_kernargs)(
                    *emitter,
                    position,
                    bytes.as_mut_ptr().cast(),
                    bytes.len(),
                )
            }
        })
    }
}

impl Deref for Dispatch<'_> {
    type Target = Launch;

    #[inline]
    fn deref(&self) -> &Launch {
        &self.launch
    }
}

impl<'a> From<Dispatch<'a>> for Input<'a> {
    #[inline]
    fn from(dispatch: Dispatch<'a>) -> Self {
        dispatch.input
    }
}
