//! A stage's output, kept from batch to batch for its capacity.
//!
//! Inputs that gain nothing but callbacks are copied late, and not at all if the whole batch is so.

use std::ffi::c_char;

use super::replacement::{self, PacketList};
use super::swap::SideKernelPackets;
use super::{AnnotatedPackets, Annotator, StageInput};
use crate::abi::Note;
use crate::aql::{Barrier, FenceScope, Packet};

#[derive(Default)]
pub(super) struct StagingBuffer {
    packets: Vec<Packet>,
    notes: Vec<Note>,
    /// Inputs that have been edited and not yet copied. The current input is the last.
    hook_updates: Vec<HookUpdate>,
    /// The other changes to the current input.
    pub is_replaced: bool,
    pub replacement: PacketList,
    pub side_kernels: SideKernelPackets,
    pub inserted_after: PacketList,
    pub buffer_bytes: usize,
    /// The original arguments of the dispatch that is being swapped.
    pub kernargs: Vec<u8>,
}

/// The lists of callbacks that an input has now. They lie apart, because one load of both would
/// stall on the store to either.
#[repr(C)]
pub(super) struct HookUpdate {
    pub markers: u32,
    input_index: usize,
    pub completions: u32,
}

impl HookUpdate {
    #[inline(always)]
    fn apply_to(&self, note: &mut Note) {
        (note.markers, note.completions) = (self.markers, self.completions);
    }
}

impl StagingBuffer {
    pub fn as_stage_input(&mut self) -> StageInput<'_> {
        StageInput { packets: &self.packets, notes: &mut self.notes }
    }

    pub fn clear_output(&mut self) {
        self.packets.clear();
        self.notes.clear();
    }

    #[inline(always)]
    pub fn has_output(&self) -> bool {
        !self.packets.is_empty()
    }

    #[inline(always)]
    pub fn begin_edit(&mut self, input_index: usize, note: &Note) {
        self.hook_updates.push(HookUpdate {
            input_index,
            markers: note.markers,
            completions: note.completions,
        });
        self.buffer_bytes = 0;
    }

    #[inline(always)]
    pub fn get_current_hooks(&mut self) -> &mut HookUpdate {
        self.hook_updates.last_mut().expect("an input is being edited")
    }

    /// Whether the current input is forwarded as one packet with the same bytes.
    #[inline(always)]
    pub fn is_packet_unchanged(&mut self, original: &Packet) -> bool {
        !self.is_replaced
            && self.inserted_after.is_empty()
            && (self.get_current_hooks().completions == 0 || original.completion_signal().is_some())
    }

    /// Attaches the callbacks to the notes of the input itself.
    #[inline(always)]
    pub fn apply_hooks_in_place(&mut self, notes: &mut [Note]) {
        self.hook_updates.iter().for_each(|update| update.apply_to(&mut notes[update.input_index]));
        self.hook_updates.clear();
    }

    /// Stages `unchanged`, which starts at the input `first`.
    pub fn push_unchanged(&mut self, unchanged: AnnotatedPackets<'_>, first: usize) {
        let (start, end) = (self.notes.len(), first + unchanged.notes.len());
        self.packets.extend_from_slice(unchanged.packets);
        self.notes.extend_from_slice(unchanged.notes);
        let copies = &mut self.notes[start..];
        self.hook_updates.retain(|update| {
            if update.input_index < end {
                update.apply_to(&mut copies[update.input_index - first]);
            }
            update.input_index >= end
        });
    }

    /// Stages a packet that the plugin `writer` has added to the input with the note `input_note`,
    /// and returns its own note.
    #[inline(always)]
    pub fn push_added(
        &mut self,
        packet: Packet,
        (input_note, writer): (&Note, *const c_char),
        annotator: &mut Annotator,
    ) -> &mut Note {
        let note = self.notes.push_mut(Note { writer, markers: 0, completions: 0, ..*input_note });
        annotator.resolve_kernel(self.packets.push_mut(packet), note);
        note
    }

    /// Stages the current input, or what replaces it, and what follows it.
    #[inline]
    pub fn finish_edit(
        &mut self,
        original: &Packet,
        origin: (&Note, *const c_char),
        annotator: &mut Annotator,
    ) {
        let HookUpdate { markers, completions, .. } =
            self.hook_updates.pop().expect("an input is being edited");
        if std::mem::take(&mut self.is_replaced) {
            if !self.side_kernels.is_empty() {
                self.side_kernels.insert_around(&mut self.replacement);
            }
            replacement::inherit_synchronization(
                original,
                &mut self.replacement,
                markers != 0,
                completions != 0,
            );
            // The submitter fences only the last, which has the buffers.
            if let [first, _, ..] = &mut self.replacement[..]
                && self.buffer_bytes > 0
            {
                *first = first.with_header(first.header().with_acquire(FenceScope::System));
            }
            let count = self.replacement.len();
            for index in 0..count {
                let note = self.push_added(self.replacement[index], origin, annotator);
                note.markers = if index == 0 { markers } else { 0 };
                note.completions = if index == count - 1 { completions } else { 0 };
            }
        } else {
            self.packets.push(*original);
            let note = self.notes.push_mut(Note { markers, completions, ..*origin.0 });
            // An unknown packet format has no known signal field, so a barrier takes the
            // completions.
            if completions != 0 && original.completion_signal().is_none() {
                note.completions = 0;
                self.push_added(Barrier::after_earlier_packets().into(), origin, annotator)
                    .completions = completions;
            }
        }
        for index in 0..self.inserted_after.len() {
            self.push_added(self.inserted_after[index], origin, annotator);
        }
        self.inserted_after.clear();
    }
}
