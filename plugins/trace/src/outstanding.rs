//! The dispatches of one queue that have been launched and have not completed.
//!
//! The rewriter pushes each launch into an SPSC ring. While dispatches complete in order, the
//! plugin only counts them and releases their slots unread, so the slots stay in the launching
//! thread's cache. It reads them when a completion is out of order or the queue stalls.

use std::collections::BTreeMap;
use std::sync::atomic::{Ordering, fence};
use std::sync::mpsc;

use aqlhook::aql::Launch;
use aqlhook::{Kernel, Origin};
use rtrb::{Consumer, Producer, PushError, RingBuffer};

use crate::Mark;

/// A full ring is replaced by one of twice the size. The framework bounds the dispatches in flight.
const INITIAL_SLOT_COUNT: usize = 256;
/// The number of completions whose slots are released together.
const RELEASE_BATCH_SIZE: usize = 64;

/// The properties of a dispatch that are known at its launch.
#[derive(Clone, Copy)]
pub struct LaunchRecord {
    pub launch: Launch,
    pub origin: Origin,
    /// Not a `Kernel`, whose reference count would be contended.
    pub kernel_id: u64,
}

/// A launch that has been read from the ring.
pub struct OutstandingDispatch {
    pub record: LaunchRecord,
    /// `None` until the name is needed, or its code object is unloaded.
    pub kernel: Option<Kernel>,
    /// The dispatch's last mark in the trace, and the flow id of its launch event.
    pub mark: Option<(Mark, u64)>,
}

/// The producer side, which the rewriter owns.
pub struct LaunchProducer {
    ring: Producer<LaunchRecord>,
    later_rings: mpsc::Sender<Consumer<LaunchRecord>>,
    launch_count: u64,
}

/// The consumer side, which the plugin owns.
pub struct OutstandingDispatches {
    ring: Consumer<LaunchRecord>,
    later_rings: mpsc::Receiver<Consumer<LaunchRecord>>,
    /// The number of slots at the head of `ring` whose dispatches have completed.
    completed_slot_count: usize,
    /// The sequence number of the first slot after the completed slots.
    next_sequence: u64,
    /// By sequence number; all are below `next_sequence`.
    dispatches: BTreeMap<u64, OutstandingDispatch>,
}

/// Creates the producer and the consumer for a new queue.
pub fn create_channel() -> (LaunchProducer, OutstandingDispatches) {
    let ((producer, consumer), (sender, receiver)) =
        (RingBuffer::new(INITIAL_SLOT_COUNT), mpsc::channel());
    let outstanding = OutstandingDispatches {
        ring: consumer,
        later_rings: receiver,
        completed_slot_count: 0,
        next_sequence: 0,
        dispatches: BTreeMap::new(),
    };
    (LaunchProducer { ring: producer, later_rings: sender, launch_count: 0 }, outstanding)
}

impl LaunchProducer {
    /// Returns the launch's sequence number, which counts from 0.
    #[inline(always)]
    pub fn push(&mut self, record: LaunchRecord) -> u64 {
        if let Err(PushError::Full(record)) = self.ring.push(record) {
            self.push_to_larger_ring(record);
        }
        self.launch_count += 1;
        self.launch_count - 1
    }

    #[cold]
    fn push_to_larger_ring(&mut self, record: LaunchRecord) {
        let (producer, consumer) = RingBuffer::new(2 * self.ring.buffer().capacity());
        // Send before dropping the old producer, so that the new ring is available as soon as the
        // consumer sees the old ring abandoned.
        let _ = self.later_rings.send(consumer);
        self.ring = producer;
        assert!(self.ring.push(record).is_ok(), "a new ring has a free slot");
    }
}

impl OutstandingDispatches {
    /// Removes the dispatch with this `sequence` number. Returns it if it has a mark.
    #[inline]
    pub fn remove_completed(&mut self, sequence: u64) -> Option<Box<OutstandingDispatch>> {
        if sequence != self.next_sequence {
            self.read_launches(sequence + 1);
            return self
                .dispatches
                .remove(&sequence)
                .filter(|dispatch| dispatch.mark.is_some())
                .map(Box::new);
        }
        self.next_sequence += 1;
        self.completed_slot_count += 1;
        if self.completed_slot_count == RELEASE_BATCH_SIZE {
            self.release_completed_slots();
        }
        None
    }

    /// Returns the sequence number of the oldest outstanding dispatch.
    pub fn find_oldest(&mut self) -> Option<u64> {
        self.release_completed_slots();
        let oldest_read = self.dispatches.keys().next().copied();
        oldest_read.or_else(|| (self.count_readable_slots() > 0).then_some(self.next_sequence))
    }

    /// Returns all outstanding dispatches, oldest first.
    pub fn read_all(&mut self) -> impl Iterator<Item = &mut OutstandingDispatch> {
        self.read_launches(u64::MAX);
        self.dispatches.values_mut()
    }

    /// Whether the rewriter has been dropped.
    pub fn is_abandoned(&mut self) -> bool {
        self.read_launches(u64::MAX);
        self.ring.is_abandoned()
    }

    /// Moves the launches below the sequence number `end` from the ring to `dispatches`.
    #[cold]
    fn read_launches(&mut self, end: u64) {
        self.release_completed_slots();
        while self.next_sequence < end && self.count_readable_slots() > 0 {
            let record = self.ring.pop().expect("a slot is readable");
            let dispatch = OutstandingDispatch { record, kernel: None, mark: None };
            self.dispatches.insert(self.next_sequence, dispatch);
            self.next_sequence += 1;
        }
    }

    fn release_completed_slots(&mut self) {
        while self.completed_slot_count > 0 {
            let slot_count = self.count_readable_slots().min(self.completed_slot_count);
            assert!(slot_count > 0, "a dispatch is pushed before it completes");
            self.ring.read_chunk(slot_count).expect("the slots are readable").commit_all();
            self.completed_slot_count -= slot_count;
        }
    }

    /// Advances to the next ring if the current one is empty and has been replaced.
    fn count_readable_slots(&mut self) -> usize {
        if self.ring.is_abandoned() {
            // Pairs with the drop of the producer, so that its last push is visible.
            fence(Ordering::Acquire);
            if self.ring.is_empty()
                && let Ok(next_ring) = self.later_rings.try_recv()
            {
                self.ring = next_ring;
            }
        }
        self.ring.slots()
    }
}

#[cfg(test)]
mod tests {
    use aqlhook::aql::{KernelDispatch, Packet};

    use super::*;

    #[test]
    fn the_outstanding_launches_match_a_model_while_the_ring_grows() {
        let ((mut producer, mut outstanding), mut expected) = (create_channel(), Vec::new());
        let launch = Packet::from(KernelDispatch::new(1)).launch().unwrap();
        let origin = Origin { thread: 1, time: 0 };
        for round in 1..=40_usize {
            for _ in 0..round * 37 {
                let kernel_id = producer.launch_count;
                expected.push(producer.push(LaunchRecord { launch, origin, kernel_id }));
            }
            // In every third round, `round` dispatches are overtaken.
            let first = if round % 3 == 0 { round } else { 0 };
            for sequence in expected.drain(first..first + round * 30) {
                assert!(outstanding.remove_completed(sequence).is_none());
            }
            assert_eq!(outstanding.find_oldest(), expected.first().copied());
            if round % 10 == 0 {
                let actual = Vec::from_iter(
                    outstanding.read_all().map(|dispatch| dispatch.record.kernel_id),
                );
                assert_eq!(actual, expected);
            }
        }
    }
}
