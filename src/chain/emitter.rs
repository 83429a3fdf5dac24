//! Applies a plugin's changes to a batch. The plugin never holds the only copy of a packet, so
//! whatever it does, rules 4 and 11 hold.

use std::ffi::c_void;

use super::edit_error::{EditError, EditResult};
use super::pipeline::{self, PipelineContext};
use super::staging::StagingBuffer;
use super::{AnnotatedPackets, MarkerHook, PacketSink, PluginStage, StageInput, replacement};
use crate::abi::{
    MAX_ADDED_TO_BATCH, MAX_CALLBACK_BYTES, MarkerFn, NEEDS_COMPLETION, Note, RawQueue,
};
use crate::aql::{Barrier, Kind, Packet};
use crate::completion::{
    CallbackData, CompletionFunction, CompletionHook, PacketBuffer, PluginCallback,
};
use crate::registry::PluginState;

pub(super) struct Emitter<'a> {
    /// The first is the one whose rewriter is running.
    stages: &'a mut [PluginStage],
    pub input: StageInput<'a>,
    pub context: &'a mut PipelineContext,
    sink: &'a dyn PacketSink,
    /// Inputs below this have been forwarded.
    flushed_count: usize,
    /// Inputs below this are staged or have been forwarded.
    staged_count: usize,
    /// Inputs below this can no longer be edited.
    finalized_count: usize,
    /// Whether the input at `finalized_count` is being changed.
    is_editing: bool,
    added_count: usize,
}

/// Called by the pipeline.
impl<'a> Emitter<'a> {
    #[inline(always)]
    pub fn new(
        stages: &'a mut [PluginStage],
        input: StageInput<'a>,
        context: &'a mut PipelineContext,
        sink: &'a dyn PacketSink,
    ) -> Self {
        Self {
            stages,
            input,
            context,
            sink,
            flushed_count: 0,
            staged_count: 0,
            finalized_count: 0,
            is_editing: false,
            added_count: 0,
        }
    }

    #[inline(always)]
    pub fn get_stage_and_input(&mut self) -> (Option<&mut PluginStage>, AnnotatedPackets<'_>) {
        (self.stages.first_mut(), self.input.as_annotated())
    }

    /// Advances to the next stage. The current stage has forwarded nothing.
    #[inline(always)]
    pub fn advance_stage(&mut self) {
        self.stages.split_off_first_mut();
    }

    #[inline(always)]
    pub fn plugin(&self) -> &PluginState {
        &self.stages[0].plugin
    }

    #[inline(always)]
    pub fn staging(&mut self) -> &mut StagingBuffer {
        &mut self.stages[0].staging
    }

    #[inline]
    pub fn queue(&self) -> *const RawQueue {
        &*self.stages[0].queue
    }

    #[inline(always)]
    pub fn has_edits(&self) -> bool {
        self.is_editing || self.finalized_count > 0
    }

    /// Ends the current stage. If the plugin has only added callbacks, they are attached to the
    /// input, which is left for the next stage. Otherwise the rest of the batch is forwarded, and
    /// this returns true.
    #[inline(always)]
    pub fn finish_stage(&mut self) -> bool {
        let PluginStage { plugin, staging, .. } = &mut self.stages[0];
        let is_unchanged = self.staged_count == 0
            && !staging.has_output()
            && (!self.is_editing
                || staging.is_packet_unchanged(&self.input.packets[self.finalized_count]));
        if !is_unchanged || plugin.has_ended() {
            self.flush_remaining();
            return true;
        }
        staging.apply_hooks_in_place(self.input.notes);
        (self.finalized_count, self.is_editing, self.added_count) = (0, false, 0);
        false
    }

    /// Forwards the remaining inputs: with their edits, or unedited if the plugin has failed.
    #[inline(never)]
    fn flush_remaining(&mut self) {
        if self.plugin().has_ended() {
            *self.staging() = StagingBuffer::default();
            let rest = self.input.slice_from(self.flushed_count);
            pipeline::run_stages(&mut self.stages[1..], rest, self.context, self.sink);
        } else {
            self.flush_up_to(self.input.packets.len());
        }
    }

    fn flush_up_to(&mut self, end: usize) {
        self.finalize_up_to(end);
        self.stage_finalized_inputs();
        self.flushed_count = self.finalized_count;
        let (stage, later_stages) = self.stages.split_first_mut().expect("a stage is running");
        pipeline::run_stages(later_stages, stage.staging.as_stage_input(), self.context, self.sink);
        stage.staging.clear_output();
    }

    #[inline(always)]
    fn finalize_up_to(&mut self, end: usize) {
        if std::mem::take(&mut self.is_editing) {
            if !self.stages[0]
                .staging
                .is_packet_unchanged(&self.input.packets[self.finalized_count])
            {
                self.stage_edited_input();
            }
            self.finalized_count += 1;
        }
        self.finalized_count = self.finalized_count.max(end);
    }

    #[inline(never)]
    fn stage_edited_input(&mut self) {
        self.stage_finalized_inputs();
        let PluginStage { plugin, staging, .. } = &mut self.stages[0];
        staging.finish_edit(
            &self.input.packets[self.finalized_count],
            (&self.input.notes[self.finalized_count], plugin.c_name()),
            &mut self.context.annotator,
        );
        self.staged_count += 1;
    }

    #[inline(always)]
    fn stage_finalized_inputs(&mut self) {
        if self.staged_count < self.finalized_count {
            let unchanged =
                self.input.as_annotated().slice(self.staged_count, self.finalized_count);
            self.stages[0].staging.push_unchanged(unchanged, self.staged_count);
            self.staged_count = self.finalized_count;
        }
    }

    /// Stages a packet ahead of the current input, and returns its note.
    #[inline(always)]
    fn stage_before_current(&mut self, packet: Packet) -> (&mut Note, &mut PipelineContext) {
        self.stage_finalized_inputs();
        let PluginStage { plugin, staging, .. } = &mut self.stages[0];
        let origin = (&self.input.notes[self.finalized_count], plugin.c_name());
        (staging.push_added(packet, origin, &mut self.context.annotator), self.context)
    }
}

/// Called for the plugin, through the emitter table.
impl Emitter<'_> {
    /// Maps an index in the plugin's filtered batch to an index in the input.
    #[inline]
    pub fn resolve_input_index(&self, plugin_index: usize) -> EditResult<usize> {
        let input_indices = self.stages[0]
            .filtered_batch
            .as_ref()
            .map(|filtered_batch| &filtered_batch.input_indices);
        let count = input_indices.map_or(self.input.packets.len(), Vec::len);
        if plugin_index >= count {
            return Err(EditError::IndexOutOfRange { index: plugin_index, count });
        }
        Ok(input_indices.map_or(plugin_index, |input_indices| input_indices[plugin_index]))
    }

    /// Makes the plugin's packet `plugin_index` the current input, and counts `count` additions.
    #[inline(always)]
    pub fn begin_edit(&mut self, plugin_index: usize, count: usize) -> EditResult {
        let input_index = self.resolve_input_index(plugin_index)?;
        if input_index < self.finalized_count {
            return Err(EditError::OutOfOrder { index: plugin_index });
        }
        if count > MAX_ADDED_TO_BATCH - self.added_count {
            return Err(EditError::TooManyAdditions);
        }
        self.added_count += count;
        if !self.is_editing || input_index > self.finalized_count {
            self.finalize_up_to(input_index);
            self.is_editing = true;
            self.stages[0].staging.begin_edit(input_index, &self.input.notes[input_index]);
        }
        Ok(())
    }

    #[inline]
    pub fn current_packet(&self) -> &Packet {
        &self.input.packets[self.finalized_count]
    }

    /// Checks a packet that the plugin adds to the current input.
    #[inline(always)]
    fn validate_added_packet(&self, packet: Packet) -> EditResult<Packet> {
        match packet.kind() {
            Kind::Invalid => Err(EditError::InvalidPacket),
            Kind::Marker(_) => Err(EditError::MarkerPacket),
            _ => Ok(replacement::strip_original_signal(self.current_packet(), packet)),
        }
    }

    #[inline]
    pub fn insert_before(&mut self, packet: Packet) -> EditResult {
        let packet = self.validate_added_packet(packet)?;
        self.stage_before_current(packet);
        Ok(())
    }

    #[inline]
    pub fn insert_after(&mut self, packet: Packet) -> EditResult {
        let packet = self.validate_added_packet(packet)?;
        self.staging().inserted_after.push(packet);
        Ok(())
    }

    #[inline]
    pub fn replace(&mut self, packets: impl Iterator<Item = EditResult<Packet>>) -> EditResult {
        if self.current_packet().completion_signal().is_none() {
            return Err(EditError::UnknownFormat);
        }
        self.staging().is_replaced = true;
        self.staging().replacement.clear();
        for packet in packets {
            let packet = self.validate_added_packet(packet?)?;
            self.staging().replacement.push(packet);
        }
        Ok(())
    }

    pub fn flush(&mut self, count: usize) -> EditResult {
        let end = count.checked_sub(1).map_or(Ok(0), |last| {
            self.resolve_input_index(last).map(|input_index| input_index + 1)
        })?;
        self.flush_up_to(end);
        Ok(())
    }

    /// # Safety
    /// As for [`PluginCallback::set_data`], except that the size may be anything.
    #[inline(always)]
    pub unsafe fn add_marker(
        &mut self,
        function: MarkerFn,
        callback_data: CallbackData,
    ) -> EditResult {
        check_callback_size(callback_data)?;
        let PluginStage { plugin, staging, .. } = &mut self.stages[0];
        // SAFETY: the queue keeps its plugins alive, and the callback is filled next.
        let hook = || MarkerHook::Plugin(unsafe { PluginCallback::without_data(function, plugin) });
        let hook =
            self.context.hooks.markers.append(&mut staging.get_current_hooks().markers, hook);
        if let MarkerHook::Plugin(callback) = hook {
            // SAFETY: `callback_data` points to its data, whose size has been checked.
            unsafe { callback.set_data(callback_data) };
        }
        Ok(())
    }

    #[inline]
    pub fn check_needs_completion(&self) -> EditResult {
        match self.plugin().needs & NEEDS_COMPLETION {
            0 => Err(EditError::CompletionNotDeclared),
            _ => Ok(()),
        }
    }

    /// # Safety
    /// As for [`Self::add_marker`].
    #[inline(always)]
    pub unsafe fn add_completion(
        &mut self,
        function: CompletionFunction,
        callback_data: CallbackData,
    ) -> EditResult {
        self.check_needs_completion()?;
        check_callback_size(callback_data)?;
        // SAFETY: the queue keeps its plugins alive.
        let plugin = unsafe { &*std::ptr::from_ref(self.plugin()) };
        // SAFETY: the caller keeps the contract of `callback_data`, whose size has been checked.
        unsafe {
            if let CompletionFunction::Gate(_) = function {
                // A gate is a barrier of its own, whose completion blocks the queue.
                self.add_barrier(Barrier::after_earlier_packets(), plugin, function, callback_data);
            } else {
                let list = &mut self.stages[0].staging.get_current_hooks().completions;
                append_callback(self.context, list, plugin, function, callback_data);
            }
        }
        Ok(())
    }

    /// Stages `barrier` ahead of the current input, with a callback of `plugin` for its completion.
    ///
    /// # Safety
    /// As for [`append_callback`].
    pub unsafe fn add_barrier(
        &mut self,
        barrier: Barrier,
        plugin: &PluginState,
        function: CompletionFunction,
        callback_data: CallbackData,
    ) {
        let (note, context) = self.stage_before_current(barrier.into());
        // SAFETY: the caller guarantees that `plugin` outlives the callbacks and that
        // `callback_data` is valid.
        unsafe { append_callback(context, &mut note.completions, plugin, function, callback_data) };
    }

    /// Copies the first `bytes.len()` argument bytes of the plugin's packet `plugin_index`. False
    /// if they cannot be read.
    #[inline]
    pub fn read_kernargs(&self, plugin_index: usize, bytes: &mut [u8]) -> EditResult<bool> {
        let input_index = self.resolve_input_index(plugin_index)?;
        let launch = self.input.packets[input_index].launch();
        let Some((launch, (_, backend))) = launch.zip(self.context.annotator.kernels.as_ref())
        else {
            return Ok(false);
        };
        Ok(bytes.len() <= self.input.notes[input_index].kernarg_size as usize
            && (bytes.is_empty() || backend.read_kernargs(launch.kernarg_address(), bytes)))
    }

    /// Keeps `buffer` until the current input has completed, and returns its bytes.
    pub fn attach_buffer(&mut self, buffer: PacketBuffer) -> *mut c_void {
        let (bytes, list) =
            (buffer.to_raw().bytes, &mut self.stages[0].staging.get_current_hooks().completions);
        self.context.hooks.completions.append(list, || CompletionHook::Buffer(Some(buffer)));
        bytes
    }

    pub fn add_buffer(&mut self, size: usize) -> EditResult<*mut c_void> {
        self.check_needs_completion()?;
        let (requested, declared) = (
            self.staging().buffer_bytes.saturating_add(size),
            self.stages[0].rewriter.buffer_bytes_per_packet,
        );
        if requested > declared {
            return Err(EditError::BufferLimitExceeded { requested, declared });
        }
        self.staging().buffer_bytes = requested;
        let buffer =
            self.context.annotator.buffers.as_ref().and_then(|pool| pool.allocate_buffer(size));
        let buffer = buffer.ok_or(EditError::OutOfMemory { size })?;
        Ok(self.attach_buffer(buffer))
    }
}

/// # Safety
/// `plugin` outlives the queue's callbacks, and `callback_data` is as [`PluginCallback::set_data`]
/// requires.
#[inline(always)]
unsafe fn append_callback(
    context: &mut PipelineContext,
    list: &mut u32,
    plugin: &PluginState,
    function: CompletionFunction,
    callback_data: CallbackData,
) {
    // SAFETY: `plugin` outlives the callback, which is filled next.
    let hook =
        || CompletionHook::Callback(unsafe { PluginCallback::without_data(function, plugin) });
    if let CompletionHook::Callback(callback) = context.hooks.completions.append(list, hook) {
        // SAFETY: `callback_data` is as `set_data` requires.
        unsafe { callback.set_data(callback_data) };
    }
}

#[inline(always)]
fn check_callback_size(CallbackData { size, .. }: CallbackData) -> EditResult {
    match size > MAX_CALLBACK_BYTES {
        true => Err(EditError::CallbackTooLarge { size }),
        false => Ok(()),
    }
}
