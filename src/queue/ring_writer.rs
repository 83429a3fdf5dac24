//! The only code that writes a hardware ring.
//!
//! The last free slot is kept for a barrier that signals when the ring has free slots again. A
//! marker fires only when there is a slot besides that one, and free slots only grow, so the next
//! packet is sure to get the id that the marker reported (rules 1 and 3).
//!
//! A marker that fires before its packet has been published reports a later id, since plugins may
//! still insert packets ahead of that one. Empty barriers fill the ids that they do not use.

use std::mem::DropGuard;

use crate::abi::RawPlacement;
use crate::aql::{Barrier, Header, Marker, MarkerHandler, Packet, Signal};
use crate::backend::HardwareQueue;
use crate::chain::MarkerHook;
use crate::sync::atomic::Ordering;
use crate::sync::store_fence;

/// How many packets may be inserted ahead of a packet whose marker has fired.
const RESERVED_ID_DISTANCE: u64 = 256;

pub(super) struct RingWriter {
    queue: HardwareQueue,
    /// The id of the next packet.
    next_id: u64,
    /// Ids below this have a slot. It avoids reading the read index until the ring seems full.
    id_limit: u64,
    /// The same, or 0 if the ring is shared or in device memory.
    fast_path_id_limit: u64,
    /// Ids below this have had their doorbell.
    doorbell_end_id: u64,
    /// The id that a lone marker has reported for the application's next packet.
    reserved_id: Option<u64>,
    has_reported_null_handler: bool,
}

impl RingWriter {
    pub fn new(queue: HardwareQueue) -> Self {
        let next_id = queue.ring.write_index().load(Ordering::Relaxed);
        Self {
            queue,
            next_id,
            id_limit: next_id,
            fast_path_id_limit: 0,
            doorbell_end_id: next_id,
            reserved_id: None,
            has_reported_null_handler: false,
        }
    }

    /// Whether the next packet has a slot. Once true, it stays so until a packet is written.
    #[inline(always)]
    pub fn has_slot(&mut self) -> bool {
        self.next_id < self.id_limit || self.try_reserve_slot()
    }

    #[inline(always)]
    pub fn next_id(&self) -> u64 {
        self.next_id
    }

    pub fn get_read_index_and_size(&self) -> (u64, u64) {
        (self.queue.ring.read_index().load(Ordering::Acquire), self.queue.ring.size())
    }

    /// One past the last id whose slot hardware has given back.
    fn get_free_end_id(&self) -> u64 {
        let (read_index, slot_count) = self.get_read_index_and_size();
        read_index + slot_count
    }

    #[cold]
    fn try_reserve_slot(&mut self) -> bool {
        let end = self.get_free_end_id();
        if !self.queue.is_shared {
            self.id_limit = end - 1;
            self.fast_path_id_limit =
                if self.queue.is_in_device_memory { 0 } else { self.id_limit };
            return self.next_id < self.id_limit;
        }
        // Others reserve slots too, so take one at a time, and only one that is free already.
        self.ring_doorbell();
        let reserve = |id| (id < end).then_some(id + 1);
        let reserved =
            self.queue.ring.write_index().try_update(Ordering::Relaxed, Ordering::Relaxed, reserve);
        if let Ok(id) = reserved {
            (self.next_id, self.doorbell_end_id, self.id_limit) = (id, id, id + 1);
        }
        reserved.is_ok()
    }

    /// Writes a packet, or fires it if it is a marker. False if that has to wait for a slot.
    #[inline(always)]
    pub fn try_write_packet(&mut self, packet: &Packet) -> bool {
        if !self.has_slot() {
            return false;
        }
        match packet.marker() {
            Some(marker) => self.fire_marker_packet(marker, self.next_id),
            // SAFETY: the slot was just found to be free.
            None => unsafe { self.publish(packet) },
        }
        true
    }

    /// Whether `count` slots are known to be free, on a ring of our own in host memory.
    #[inline(always)]
    pub fn has_fast_path_capacity(&self, count: usize) -> bool {
        self.next_id + count as u64 <= self.fast_path_id_limit
    }

    /// Writes a packet that is no marker, and announces it.
    ///
    /// # Safety
    /// The caller has seen [`Self::has_fast_path_capacity`].
    #[inline(always)]
    pub unsafe fn write_fast(&mut self, packet: &Packet) {
        let (queue, id) = (self.queue, self.next_id);
        (self.next_id, self.doorbell_end_id) = (id + 1, id + 1);
        // SAFETY: `has_fast_path_capacity` returned true, so slot `id` is free and only this thread
        // writes it. The backend provided `store_signal` for `doorbell`.
        unsafe {
            queue.ring.slot(id).publish(packet);
            queue.ring.write_index().store(id + 1, Ordering::Release);
            (queue.store_signal)(queue.doorbell, id as i64);
        }
    }

    /// Like [`Self::try_write_packet`], for several. The error says how many were written.
    #[inline(always)]
    pub fn try_write_packets(&mut self, packets: &[Packet]) -> Result<(), usize> {
        // In registers, since a store to a slot might change any field as far as the compiler
        // knows.
        let (ring, mut next_id) = (self.queue.ring, self.next_id);
        if !self.has_fast_path_capacity(packets.len()) {
            return self.try_write_packets_slow(packets);
        }
        for packet in packets {
            match packet.marker() {
                Some(marker) => {
                    self.next_id = next_id;
                    self.fire_marker_packet(marker, next_id);
                }
                None => {
                    // SAFETY: there is a slot for each packet.
                    unsafe { ring.slot(next_id).publish(packet) };
                    next_id += 1;
                }
            }
        }
        self.next_id = next_id;
        Ok(())
    }

    #[inline(never)]
    fn try_write_packets_slow(&mut self, packets: &[Packet]) -> Result<(), usize> {
        packets.iter().position(|packet| !self.try_write_packet(packet)).map_or(Ok(()), Err)
    }

    /// Fires a marker. The caller has seen [`Self::has_slot`].
    ///
    /// # Safety
    /// The hook is only dropped after this.
    #[inline(always)]
    pub unsafe fn fire_marker_hook(&mut self, hook: &mut MarkerHook) {
        debug_assert!(self.next_id < self.id_limit);
        let placement = RawPlacement { queue: self.queue.handle, packet_id: self.next_id };
        match hook {
            MarkerHook::Packet(marker) => self.fire_marker_packet(marker, self.next_id),
            MarkerHook::ReservedId => self.clear_reserved_id(),
            // SAFETY: the plugin gave the function and the data together, for this call.
            MarkerHook::Plugin(callback) => unsafe {
                callback.call(|function, data| abort_on_unwind(|| function(data, &placement)));
            },
        }
    }

    /// Fires a marker whose packet has not been published. The caller has seen [`Self::has_slot`].
    pub fn fire_lone_marker(&mut self, marker: &Marker) {
        // The other writers of a shared ring may take any id but the one that `has_slot` reserved.
        let packet_id = match self.queue.is_shared {
            true => self.next_id,
            false => *self.reserved_id.get_or_insert(self.next_id + RESERVED_ID_DISTANCE),
        };
        self.fire_marker_packet(marker, packet_id);
    }

    #[inline(always)]
    pub fn has_reserved_id(&self) -> bool {
        self.reserved_id.is_some()
    }

    /// Writes empty barriers up to the reserved id. True once the next packet has that id and a
    /// slot.
    pub fn pad_to_reserved_id(&mut self) -> bool {
        while self.reserved_id.is_some_and(|id| self.next_id < id) {
            if !self.try_write_packet(&Barrier::new().into()) {
                return false;
            }
        }
        self.has_slot()
    }

    #[cold]
    fn clear_reserved_id(&mut self) {
        if let Some(reserved_id) = self.reserved_id.take().filter(|&id| id != self.next_id) {
            tracing::error!(
                "a marker reported packet id {reserved_id}, but its packet has id {}: more than {RESERVED_ID_DISTANCE} packets were inserted ahead of it (rule 3)",
                self.next_id
            );
        }
    }

    #[inline(always)]
    fn fire_marker_packet(&mut self, marker: &Marker, packet_id: u64) {
        // SAFETY: whoever wrote the marker put a handler's address or null there.
        match unsafe { std::mem::transmute::<u64, Option<MarkerHandler>>(marker.callback) } {
            Some(handler) => {
                // SAFETY: the marker's writer provided the handler for a call with these arguments.
                abort_on_unwind(|| unsafe { handler(marker, self.queue.handle, packet_id) })
            }
            None => self.report_null_handler(),
        }
    }

    #[cold]
    fn report_null_handler(&mut self) {
        if !std::mem::replace(&mut self.has_reported_null_handler, true) {
            tracing::warn!(
                "skipped a marker with a null handler before packet {}; more on this queue are skipped silently",
                self.next_id
            );
        }
    }

    /// Adds a barrier that completes `signal` once hardware has come this far. False if there is no
    /// slot even for that.
    pub fn write_wake_up_barrier(&mut self, signal: Signal) -> bool {
        // A shared ring outlives this queue and its signal, and others may take the last slot.
        let fits = !self.queue.is_shared
            && self.next_id < self.get_free_end_id()
            && self.reserved_id != Some(self.next_id);
        if fits {
            // SAFETY: the slot was just found to be free.
            unsafe {
                self.publish(&Barrier { completion_signal: signal, ..Barrier::new() }.into())
            };
        }
        fits
    }

    /// # Safety
    /// The next id's slot is free, and only this thread writes it.
    #[inline(always)]
    unsafe fn publish(&mut self, packet: &Packet) {
        // SAFETY: slot `next_id` is free, and only this thread writes it.
        unsafe { self.publish_with_overrides(packet, None) }
    }

    /// The same, perhaps with another header and completion signal.
    ///
    /// # Safety
    /// As for [`Self::publish`], which [`Self::has_slot`] makes sure of.
    #[inline(always)]
    pub unsafe fn publish_with_overrides(
        &mut self,
        packet: &Packet,
        overrides: Option<(Header, Signal)>,
    ) {
        let slot = self.queue.ring.slot(self.next_id);
        // SAFETY: slot `next_id` is free, and only this thread writes it.
        unsafe { slot.publish_with_overrides(self.queue.is_in_device_memory, packet, overrides) };
        self.next_id += 1;
    }

    /// Rings the hardware doorbell for the packets written since the last call.
    #[inline(always)]
    pub fn flush(&mut self) {
        if self.queue.is_shared {
            self.fill_reserved_slot();
        } else {
            self.queue.ring.write_index().store(self.next_id, Ordering::Release);
        }
        self.ring_doorbell();
    }

    /// A marker with no packet behind it must not leave a hole in a ring that others use.
    #[cold]
    fn fill_reserved_slot(&mut self) {
        if self.next_id < self.id_limit {
            // SAFETY: `try_reserve_slot` reserved the slot.
            unsafe { self.publish(&Barrier::new().into()) };
        }
    }

    #[inline(always)]
    fn ring_doorbell(&mut self) {
        if self.doorbell_end_id != self.next_id {
            self.doorbell_end_id = self.next_id;
            // Not every runtime's doorbell has this fence.
            if self.queue.is_in_device_memory {
                store_fence();
            }
            // SAFETY: the runtime gave the function and the doorbell together, for this call.
            unsafe { (self.queue.store_signal)(self.queue.doorbell, (self.next_id - 1) as i64) };
        }
    }
}

/// Aborts if a marker handler throws: a partial submission cannot be undone.
#[inline(always)]
fn abort_on_unwind<R>(call: impl FnOnce() -> R) -> R {
    let abort = DropGuard::new((), |()| {
        tracing::error!("a marker handler threw an exception");
        std::process::abort();
    });
    let result = call();
    DropGuard::dismiss(abort);
    result
}
