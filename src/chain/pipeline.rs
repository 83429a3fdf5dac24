//! The plugins' part of a chain. A batch that a plugin does not edit is forwarded without a copy.

use super::emitter::Emitter;
use super::{Annotator, BatchHooks, MarkerHook, PacketSink, PluginStage};
use crate::abi::{Note, RawBatch};
use crate::aql::Packet;

/// More markers than this in a row lead no packet; they are released to keep memory bounded.
const MAX_PENDING_MARKERS: usize = 4096;

/// Who wrote some packets.
#[derive(Clone, Copy)]
pub(super) enum PacketSource {
    /// With the index of the first.
    Application(u64),
    /// With the index of the packet that the handler was called for.
    Handler(u64),
}

/// Packets, none of them a marker, each with its note.
#[derive(Clone, Copy)]
pub struct AnnotatedPackets<'a> {
    pub packets: &'a [Packet],
    pub notes: &'a [Note],
}

impl<'a> AnnotatedPackets<'a> {
    pub fn slice(self, start: usize, end: usize) -> Self {
        Self { packets: &self.packets[start..end], notes: &self.notes[start..end] }
    }

    pub fn iter(self) -> impl Iterator<Item = (&'a Packet, &'a Note)> {
        self.packets.iter().zip(self.notes)
    }

    fn to_raw(self) -> RawBatch {
        RawBatch {
            size: size_of::<RawBatch>(),
            packets: self.packets.as_ptr(),
            notes: self.notes.as_ptr(),
            count: self.packets.len(),
        }
    }
}

/// What a stage is given. Once its plugin has returned, callbacks may be attached to the notes.
pub(super) struct StageInput<'a> {
    pub packets: &'a [Packet],
    pub notes: &'a mut [Note],
}

impl StageInput<'_> {
    #[inline(always)]
    pub fn as_annotated(&self) -> AnnotatedPackets<'_> {
        AnnotatedPackets { packets: self.packets, notes: self.notes }
    }

    #[inline(always)]
    pub fn slice_from(&mut self, start: usize) -> StageInput<'_> {
        StageInput { packets: &self.packets[start..], notes: &mut self.notes[start..] }
    }
}

/// What every stage of a chain works with.
#[derive(Default)]
pub(super) struct PipelineContext {
    pub hooks: BatchHooks,
    pub annotator: Annotator,
}

#[derive(Default)]
pub(super) struct PluginPipeline {
    stages: Vec<PluginStage>,
    buffer_bytes_per_packet: usize,
    /// Markers whose packet has not come yet.
    pending_markers: Vec<Packet>,
    /// Whether markers of the next packet have fired already.
    has_reserved_id: bool,
    non_marker_packets: Vec<Packet>,
    notes: Vec<Note>,
    /// How many of `notes` contain only an index.
    blank_note_count: usize,
    context: PipelineContext,
}

impl PluginPipeline {
    pub fn append_stage(&mut self, stage: PluginStage, annotator: Annotator) {
        self.buffer_bytes_per_packet += stage.rewriter.buffer_bytes_per_packet;
        self.stages.push(stage);
        self.blank_note_count = 0;
        self.context.annotator.merge(annotator);
    }

    pub fn prune_stages(&mut self) {
        self.stages.retain(|stage| !stage.plugin.is_removed());
        self.buffer_bytes_per_packet =
            self.stages.iter().map(|stage| stage.rewriter.buffer_bytes_per_packet).sum();
    }

    #[inline(always)]
    pub fn has_buffers(&self) -> bool {
        self.buffer_bytes_per_packet != 0
    }

    #[inline(always)]
    pub fn get_batch_limit(&self) -> usize {
        if self.has_buffers() { self.count_admissible_packets() } else { usize::MAX }
    }

    #[inline(never)]
    fn count_admissible_packets(&self) -> usize {
        let active_stages = self.stages.iter().filter(|stage| stage.plugin.is_active());
        let bytes: usize = active_stages.map(|stage| stage.rewriter.buffer_bytes_per_packet).sum();
        self.context
            .annotator
            .buffers
            .as_ref()
            .filter(|_| bytes > 0)
            .map_or(usize::MAX, |pool| pool.count_admissible_packets(bytes))
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.stages.is_empty() && self.pending_markers.is_empty() && !self.has_reserved_id
    }

    #[inline(always)]
    pub fn has_pending_markers(&self) -> bool {
        !self.pending_markers.is_empty()
    }

    pub fn flush_markers(&mut self, sink: &impl PacketSink) {
        sink.write_lone_markers(&self.pending_markers);
        self.has_reserved_id = true;
        self.pending_markers.clear();
    }

    #[inline(always)]
    pub fn write_packets(
        &mut self,
        packets: &[Packet],
        source: impl FnOnce() -> PacketSource,
        sink: &impl PacketSink,
    ) {
        if self.is_empty() {
            sink.write_packets(packets);
        } else {
            self.rewrite_packets(packets, source(), sink);
        }
    }

    #[inline(never)]
    fn rewrite_packets(
        &mut self,
        packets: &[Packet],
        source: PacketSource,
        sink: &impl PacketSink,
    ) {
        let packets = match source {
            PacketSource::Application(first) if self.renumber_blank_notes(packets, first) => {
                packets
            }
            _ if self.write_notes(packets, source) => packets,
            _ => &self.non_marker_packets,
        };
        let batch = StageInput { packets, notes: &mut self.notes[..packets.len()] };
        if self.stages.iter().any(|stage| stage.plugin.is_active()) {
            self.context.annotator.begin_batch(packets, batch.notes);
            run_stages(&mut self.stages, batch, &mut self.context, sink);
        } else if !packets.is_empty() {
            sink.write_annotated(batch.as_annotated(), &mut self.context.hooks);
        }
        if !self.context.hooks.is_empty() {
            self.context.hooks.clear();
            self.blank_note_count = 0;
        }
        if self.pending_markers.len() > MAX_PENDING_MARKERS {
            self.flush_markers(sink);
        }
    }

    /// False if the notes must be written anew.
    #[inline(always)]
    fn renumber_blank_notes(&mut self, packets: &[Packet], first: u64) -> bool {
        packets.len() <= self.blank_note_count
            && self.notes.iter_mut().zip(packets).zip(first..).all(|((note, packet), index)| {
                note.index = index;
                packet.marker().is_none()
            })
    }

    /// Writes `notes`. Returns false if they describe `non_marker_packets`.
    #[inline(always)]
    fn write_notes(&mut self, packets: &[Packet], source: PacketSource) -> bool {
        let (first, step, writer) = match source {
            PacketSource::Application(first) => (first, 1, std::ptr::null()),
            PacketSource::Handler(index) => (index, 0, c"handler".as_ptr()),
        };
        let note = move |offset: usize| Note {
            index: first + offset as u64 * step,
            writer,
            ..Note::EMPTY
        };
        self.notes.clear();
        self.blank_note_count = 0;
        if self.has_pending_markers()
            || self.has_reserved_id
            || packets.iter().any(|packet| packet.marker().is_some())
        {
            self.attach_markers_to_notes(packets, note);
            return false;
        }
        self.notes.extend((0..packets.len()).map(note));
        if writer.is_null() && !self.context.annotator.writes_notes() {
            self.blank_note_count = packets.len();
        }
        true
    }

    #[inline(never)]
    fn attach_markers_to_notes(&mut self, packets: &[Packet], note: impl Fn(usize) -> Note) {
        let marker_lists = &mut self.context.hooks.markers;
        self.non_marker_packets.clear();
        let mut run_start = 0;
        for (offset, packet) in
            packets.iter().enumerate().filter(|(_, packet)| packet.marker().is_none())
        {
            let mut markers = 0;
            if std::mem::take(&mut self.has_reserved_id) {
                marker_lists.append(&mut markers, || MarkerHook::ReservedId);
            }
            for marker in self
                .pending_markers
                .iter()
                .chain(&packets[run_start..offset])
                .filter_map(Packet::marker)
            {
                marker_lists.append(&mut markers, || MarkerHook::Packet(*marker));
            }
            self.pending_markers.clear();
            run_start = offset + 1;
            self.notes.push(Note { markers, ..note(offset) });
            self.non_marker_packets.push(*packet);
        }
        self.pending_markers.extend_from_slice(&packets[run_start..]);
    }
}

/// Runs `input` through `stages` and into `sink`.
#[inline(always)]
pub(super) fn run_stages<S: PacketSink + ?Sized>(
    stages: &mut [PluginStage],
    mut input: StageInput<'_>,
    context: &mut PipelineContext,
    sink: &S,
) {
    if !input.packets.is_empty()
        && !call_rewriters(stages, input.slice_from(0), context, sink.as_dyn())
    {
        sink.write_annotated(input.as_annotated(), &mut context.hooks);
    }
}

/// Offers `input` to each stage in turn, until one changes its packets and so forwards them. False
/// if none does.
#[inline(always)]
fn call_rewriters(
    stages: &mut [PluginStage],
    input: StageInput<'_>,
    context: &mut PipelineContext,
    sink: &dyn PacketSink,
) -> bool {
    let mut emitter = Emitter::new(stages, input, context, sink);
    while let (
        Some(PluginStage { rewriter, plugin, emitter_handle: handle, filtered_batch, .. }),
        input,
    ) = emitter.get_stage_and_input()
    {
        if let (true, Some(rewrite)) = (plugin.is_active(), rewriter.rewrite) {
            let (state, handle) = (rewriter.state, &raw const **handle);
            let batch = filtered_batch
                .as_mut()
                .map_or(input, |filtered_batch| {
                    filtered_batch.select_dispatches(input.packets, input.notes)
                })
                .to_raw();
            if batch.count > 0 {
                // SAFETY: the contract of `PluginStage::new` allows this call, and the batch and
                // the handle outlive it.
                unsafe {
                    let failure = rewrite(state, &batch, (*handle).bind_emitter(&mut emitter));
                    (*handle).unbind_emitter();
                    if !failure.is_null() {
                        emitter.plugin().check_failure(failure);
                    }
                }
                if emitter.has_edits() && emitter.finish_stage() {
                    return true;
                }
            }
        }
        emitter.advance_stage();
    }
    false
}
