//! Decides whether a dispatch's arguments are final when it passes the chain.
//!
//! They may not be if hardware launches it only after an earlier packet, or a signal: a kernel, a
//! copy engine or the host can write them until then.

use crate::abi::Note;
use crate::aql::Packet;

#[derive(Default)]
pub(super) struct KernargOrder {
    /// The index that follows the last observed packet.
    next_index: u64,
    /// The first packet whose launch may wait. Every later packet is launched after it.
    first_waiting_index: Option<u64>,
    /// Whether the queue's producer always writes arguments before it publishes their packet.
    producer_writes_first: Option<bool>,
}

impl KernargOrder {
    #[inline]
    pub fn observe_batch(&mut self, packets: &[Packet], notes: &[Note]) {
        if self.first_waiting_index.is_some() {
            return;
        }
        for (packet, note) in packets.iter().zip(notes) {
            // After a gap, packets have passed unobserved while plugins were paused.
            let may_wait = note.index > self.next_index
                || (packet.header().barrier() && self.next_index > 0)
                || packet.launch().is_none_or(|launch| launch.dependency_signal().is_some());
            if may_wait {
                self.first_waiting_index = Some(note.index);
                return;
            }
            self.next_index = note.index + 1;
        }
    }

    /// `notes` ends with that of the dispatch. `producer_writes_first` is called at most once.
    #[inline]
    pub fn are_arguments_final(
        &mut self,
        notes: &[Note],
        producer_writes_first: impl FnOnce() -> bool,
    ) -> bool {
        let (note, earlier) = notes.split_last().expect("the dispatch has a note");
        // An earlier plugin may have added a packet that writes the arguments, or moved them.
        if earlier
            .last()
            .is_some_and(|added| added.index == note.index && is_written_by_plugin(added))
        {
            return false;
        }
        self.first_waiting_index.is_none_or(|first| note.index < first)
            || (!is_written_by_plugin(note)
                && *self.producer_writes_first.get_or_insert_with(producer_writes_first))
    }
}

#[inline]
fn is_written_by_plugin(note: &Note) -> bool {
    // SAFETY: a writer is a C string that is valid while its batch is in the chain.
    !note.writer.is_null() && unsafe { std::ffi::CStr::from_ptr(note.writer) } != c"handler"
}
