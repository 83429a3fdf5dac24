//! Fills in the parts of a note that some plugin needs.

use std::sync::Arc;

use super::kernarg_order::KernargOrder;
use crate::abi::Note;
use crate::aql::Packet;
use crate::backend::Backend;
use crate::completion::BufferPool;
use crate::registry::{KernelCache, Origin, OriginTable};

/// The services of one queue. Each is there only if one of its plugins needs it.
#[derive(Default)]
pub struct Annotator {
    pub kernels: Option<(KernelCache, Arc<dyn Backend>)>,
    pub origins: Option<Arc<OriginTable>>,
    pub buffers: Option<Arc<BufferPool>>,
    pub(super) kernarg_order: KernargOrder,
    last_origin: Origin,
}

impl Annotator {
    /// Adds the services of `other`.
    pub fn merge(&mut self, other: Self) {
        self.kernels = self.kernels.take().or(other.kernels);
        self.origins = self.origins.take().or(other.origins);
        self.buffers = self.buffers.take().or(other.buffers);
    }

    #[inline(always)]
    pub fn writes_notes(&self) -> bool {
        self.kernels.is_some() || self.origins.is_some()
    }

    /// Kernels found for an earlier batch are not valid after this.
    #[inline(always)]
    pub fn begin_batch(&mut self, packets: &[Packet], notes: &mut [Note]) {
        if self.writes_notes() {
            self.annotate_batch(packets, notes);
        }
    }

    #[inline(never)]
    fn annotate_batch(&mut self, packets: &[Packet], notes: &mut [Note]) {
        if let Some((cache, _)) = &mut self.kernels {
            cache.refresh();
            packets
                .iter()
                .zip(&mut *notes)
                .for_each(|(packet, note)| self.resolve_kernel(packet, note));
            self.kernarg_order.observe_batch(packets, notes);
        }
        if let Some(origins) = &self.origins {
            for note in notes {
                // Some producers ring with the id of a run's first packet, and not of its last.
                self.last_origin = origins.find_origin(note.index).unwrap_or(self.last_origin);
                note.thread = origins.find_producer(note.index).unwrap_or(self.last_origin.thread);
                note.time = self.last_origin.time;
            }
        }
    }

    #[inline]
    pub fn resolve_kernel(&mut self, packet: &Packet, note: &mut Note) {
        let Some((cache, backend)) = &mut self.kernels else { return };
        (note.kernel, note.kernarg_size) =
            packet.launch().map_or((std::ptr::null(), 0), |launch| {
                let (kernel, address) =
                    (cache.find_kernel(launch.kernel_object()), launch.kernarg_address());
                // SAFETY: the cache keeps the kernel until its next refresh.
                let size = unsafe { (*kernel).kernarg_size };
                let is_readable = size > 0
                    && address != 0
                    && backend.are_kernargs_readable(address, size as usize);
                (kernel, if is_readable { size } else { 0 })
            });
    }
}
