//! The stages between the shadow ring and the submitter: C handlers first, then plugins (rule 5).
//!
//! A chain belongs to whichever thread blocks its queue's drain lock, so nothing here is shared.

mod annotator;
mod deferred_copy;
mod edit_error;
mod emitter;
mod emitter_handle;
mod emitter_table;
mod filter;
mod handlers;
mod hooks;
mod kernarg_order;
mod pipeline;
mod replacement;
mod stage;
mod staging;
mod swap;

pub(crate) use annotator::Annotator;
pub(crate) use filter::{DispatchFilter, DispatchSelector};
use handlers::HandlerStack;
pub use handlers::RegisteredHandler;
pub(crate) use hooks::{BatchHooks, MarkerHook};
pub(crate) use pipeline::AnnotatedPackets;
use pipeline::{PacketSource, PluginPipeline, StageInput};
pub(crate) use stage::PluginStage;

use crate::aql::Packet;

/// Where the first stage's packets come from.
pub trait PacketInput {
    /// One to `limit` packets, with the index of the first. They count as processed from now on.
    fn take_packets(&mut self, limit: usize) -> (&mut [Packet], u64);

    /// Whether more packets can be taken before the drain must check its state again.
    fn has_more(&self) -> bool;
}

/// Where the last stage writes. Each call costs one hardware doorbell.
pub trait PacketSink {
    /// Takes packets that may have markers among them.
    fn write_packets(&self, packets: &[Packet]);

    /// Fires markers whose packet has not been published. That packet then needs
    /// `MarkerHook::ReservedId`.
    fn write_lone_markers(&self, markers: &[Packet]);

    /// Whether [`Self::write_packets`] would put `packet` on hardware at once, and run no foreign
    /// code.
    fn can_write_fast(&self, packet: &Packet) -> bool;

    /// # Safety
    /// [`Self::can_write_fast`] has just returned true for `packet`.
    unsafe fn write_fast(&self, packet: &Packet);

    /// Takes packets whose markers are attached to their notes.
    fn write_annotated(&self, packets: AnnotatedPackets<'_>, hooks: &mut BatchHooks);

    /// For an emitter, which cannot be generic.
    fn as_dyn(&self) -> &dyn PacketSink;
}

pub enum ChainUpdate {
    RegisterHandler(RegisteredHandler),
    /// A stage, with the services that it needs.
    AppendStage(PluginStage, Box<Annotator>),
    /// Drops the stages of plugins that have been removed.
    PruneStages,
}

#[derive(Default)]
pub struct Chain {
    handlers: HandlerStack,
    pipeline: PluginPipeline,
    handlers_take_batches: bool,
}

impl Chain {
    pub fn new(handlers_take_batches: bool) -> Self {
        Self { handlers_take_batches, ..Self::default() }
    }

    pub fn apply_update(&mut self, update: ChainUpdate) {
        match update {
            ChainUpdate::RegisterHandler(handler) => {
                self.handlers.update_handlers(|handlers| handlers.push(handler))
            }
            ChainUpdate::AppendStage(stage, annotator) => {
                self.pipeline.append_stage(stage, *annotator)
            }
            ChainUpdate::PruneStages => self.pipeline.prune_stages(),
        }
    }

    /// Runs what `input` has through the chain. Returns false if a lack of buffers lets no packet
    /// through; then the queue is drained again when that changes (rule 8).
    #[inline(always)]
    pub fn process_packets(
        &mut self,
        input: &mut impl PacketInput,
        sink: &impl PacketSink,
    ) -> bool {
        let limit = self.pipeline.get_batch_limit();
        if limit == 0 {
            return false;
        }
        if self.handlers.is_empty() {
            let (packets, first_index) = input.take_packets(limit);
            self.pipeline.write_packets(packets, || PacketSource::Application(first_index), sink);
        } else {
            // Rules 6 and 7.
            let packets_per_call = if self.handlers_take_batches { limit } else { 1 };
            self.handlers.call_handlers(input, packets_per_call, &mut self.pipeline, sink);
        }
        true
    }

    /// Whether markers wait for the packet that they lead (rule 4).
    #[inline(always)]
    pub fn has_pending_markers(&self) -> bool {
        self.pipeline.has_pending_markers()
    }

    /// Fires those markers now, and reserves the id that they report for that packet.
    pub fn flush_markers(&mut self, sink: &impl PacketSink) {
        self.pipeline.flush_markers(sink);
    }
}
