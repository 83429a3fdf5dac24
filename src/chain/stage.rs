//! One plugin's rewriter on one queue.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::AnnotatedPackets;
use super::emitter_handle::EmitterHandle;
use super::staging::StagingBuffer;
use crate::abi::{Note, RawQueue, RawRewriter};
use crate::aql::Packet;
use crate::chain::{DispatchFilter, DispatchSelector};
use crate::registry::PluginState;

pub struct PluginStage {
    pub(super) rewriter: RawRewriter,
    pub plugin: Arc<PluginState>,
    pub(super) emitter_handle: Arc<EmitterHandle>,
    pub(super) staging: Box<StagingBuffer>,
    pub(super) filtered_batch: Option<Box<FilteredBatch>>,
    /// The rewriter may keep a pointer to it.
    pub(super) queue: Arc<RawQueue>,
}

// SAFETY: `new` asks for a rewriter that any thread may call.
unsafe impl Send for PluginStage {}

impl PluginStage {
    /// # Safety
    /// `rewriter` keeps the contract of [`RawRewriter`], on any thread, for as long as `plugin`
    /// lives. If `filter` has a pattern, `plugin` needs kernels.
    pub unsafe fn new(
        rewriter: RawRewriter,
        plugin: Arc<PluginState>,
        filter: Option<Arc<DispatchFilter>>,
        queue: Arc<RawQueue>,
    ) -> Self {
        plugin.stage_count.fetch_add(1, Ordering::Relaxed);
        let filtered_batch = filter.map(|filter| {
            Box::new(FilteredBatch {
                selector: DispatchSelector::new(filter),
                packets: Vec::new(),
                notes: Vec::new(),
                input_indices: Vec::new(),
            })
        });
        let emitter_handle = EmitterHandle::new(Arc::clone(&plugin));
        Self { rewriter, plugin, emitter_handle, staging: Box::default(), filtered_batch, queue }
    }
}

impl Drop for PluginStage {
    fn drop(&mut self) {
        if let Some(destroy) = self.rewriter.destroy {
            // SAFETY: the contract of `new` allows this call.
            unsafe { self.plugin.check_failure(destroy(self.rewriter.state)) };
        }
        self.plugin.stage_count.fetch_sub(1, Ordering::Release);
    }
}

/// The dispatches of a batch that pass a plugin's filter. They are all that it sees.
pub(super) struct FilteredBatch {
    selector: DispatchSelector,
    packets: Vec<Packet>,
    notes: Vec<Note>,
    /// The index of each packet in the unfiltered batch.
    pub input_indices: Vec<usize>,
}

impl FilteredBatch {
    /// Selects the dispatches from a batch.
    pub fn select_dispatches(
        &mut self,
        packets: &[Packet],
        notes: &[Note],
    ) -> AnnotatedPackets<'_> {
        self.packets.clear();
        self.notes.clear();
        self.input_indices.clear();
        for (index, (packet, note)) in packets.iter().zip(notes).enumerate() {
            // SAFETY: `PluginStage::new` requires kernels if the filter has a pattern, so
            // `note.kernel` is valid then.
            if packet.launch().is_some() && unsafe { self.selector.select_dispatch(note.kernel) } {
                self.packets.push(*packet);
                self.notes.push(*note);
                self.input_indices.push(index);
            }
        }
        AnnotatedPackets { packets: &self.packets, notes: &self.notes }
    }
}
