//! Takes published packets out of the shadow ring.

use std::mem::MaybeUninit;

use crate::aql::Packet;
use crate::backend::RingView;
use crate::sync::atomic::Ordering;

/// Aligned as a ring's slots are, for C handlers that count on it.
#[repr(C, align(64))]
struct AlignedPacket(MaybeUninit<Packet>);

/// Works on copies, so that handlers may write to their input and the ring keeps its bodies (rules
/// 7 and 10).
pub(super) struct RingReader {
    ring: RingView,
    /// Room for a whole ring. Its pages are touched only by batches that reach them.
    packets: Box<[AlignedPacket]>,
    /// The index of `packets[0]`.
    first_index: u64,
    packet_count: usize,
    consumed_count: usize,
}

impl RingReader {
    pub fn new(ring: RingView) -> Self {
        let first_index = ring.read_index().load(Ordering::Relaxed);
        // SAFETY: an `AlignedPacket` may be uninitialized.
        let packets = unsafe { Box::new_uninit_slice(ring.size() as usize).assume_init() };
        Self { ring, packets, first_index, packet_count: 0, consumed_count: 0 }
    }

    /// The index of the next packet that the chain will get.
    #[inline(always)]
    pub fn next_index(&self) -> u64 {
        self.first_index + self.consumed_count as u64
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.consumed_count == self.packet_count
    }

    /// Takes every packet up to the first unpublished one.
    ///
    /// The slots are freed before the chain runs, so a handler can submit to its own full queue.
    #[inline(always)]
    pub fn read_batch(&mut self) {
        debug_assert!(self.is_empty());
        let (ring, first_index) = (self.ring, self.next_index());
        let reserved = ring.write_index().load(Ordering::Relaxed).saturating_sub(first_index);
        let mut count = 0;
        for packet in self.packets.iter_mut().take(reserved as usize) {
            let slot = ring.slot(first_index + count as u64);
            if !slot.is_published() {
                break;
            }
            // SAFETY: the holder of the drain lock is the ring's only consumer.
            unsafe { slot.read(&mut packet.0) };
            slot.clear();
            count += 1;
        }
        (self.first_index, self.packet_count, self.consumed_count) = (first_index, count, 0);
        ring.read_index().store(first_index + count as u64, Ordering::Release);
    }

    /// Returns up to `limit` of the packets that have been taken.
    #[inline(always)]
    pub fn consume_packets(&mut self, limit: usize) -> &mut [Packet] {
        let (first, count) =
            (self.consumed_count, limit.min(self.packet_count - self.consumed_count));
        self.consumed_count += count;
        // SAFETY: `read_batch` wrote the first `packet_count` elements, and each has the layout of
        // a `Packet`.
        unsafe {
            std::slice::from_raw_parts_mut(
                self.packets.as_mut_ptr().cast::<Packet>().add(first),
                count,
            )
        }
    }
}
