//! Which thread launched each packet, and when.
//!
//! The thread is the one that reserved the slot. It records that before it publishes the packet, so
//! the packet's header releases the record to whichever thread drains. A slot that was reserved
//! outside the HSA API, as by a GPU, has the thread of its doorbell.
//!
//! The time is that of a doorbell, which is recorded for its own packet and for earlier ones that
//! have no time. An entry's key releases its time, since another thread may be draining.

use std::ops::Range;

use crate::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use crate::sync::{Mutex, thread_cell};

pub struct OriginTable {
    /// Twice the ring's size: the drain frees slots before the chain reads their entries.
    entries: Box<[OriginEntry]>,
    /// Keys as in [`OriginEntry`], for four times the ring's size: one ring behind the read index,
    /// and three ahead of it.
    producers: Box<[AtomicU64]>,
    /// Reservations further ahead than that, such as that of a large graph, with their threads.
    distant_reservations: Mutex<Vec<(Range<u64>, u32)>>,
    has_distant_reservations: AtomicBool,
}

#[derive(Default)]
struct OriginEntry {
    /// The low half of the packet's id, plus one, above the thread's id.
    key: AtomicU64,
    time: AtomicU64,
}

#[derive(Clone, Copy, Default)]
pub struct Origin {
    pub thread: u32,
    pub time: u64,
}

fn compute_index_tag(index: u64) -> u32 {
    (index as u32).wrapping_add(1)
}

fn encode_key(index: u64, thread: u32) -> u64 {
    u64::from(compute_index_tag(index)) << 32 | u64::from(thread)
}

/// The thread in `key`, unless that belongs to another packet in the slot of `index`.
fn decode_key(index: u64, key: u64) -> Option<u32> {
    ((key >> 32) as u32 == compute_index_tag(index)).then_some(key as u32)
}

impl OriginTable {
    pub fn new(slot_count: u64) -> Self {
        Self {
            entries: (0..2 * slot_count).map(|_| OriginEntry::default()).collect(),
            producers: (0..4 * slot_count).map(|_| AtomicU64::default()).collect(),
            distant_reservations: Mutex::default(),
            has_distant_reservations: AtomicBool::new(false),
        }
    }

    #[inline]
    fn get_entry(&self, index: u64) -> &OriginEntry {
        &self.entries[index as usize & (self.entries.len() - 1)]
    }

    #[inline]
    fn get_producer_key(&self, index: u64) -> &AtomicU64 {
        &self.producers[index as usize & (self.producers.len() - 1)]
    }

    /// Records that `thread` has reserved `indices`, none of which a drain can see yet.
    #[inline]
    pub fn record_reservation(&self, read_index: u64, indices: Range<u64>, thread: u32) {
        let slot_count = self.producers.len() as u64 / 4;
        if indices.end > read_index + 3 * slot_count {
            return self.record_distant_reservation(indices, thread);
        }
        for index in indices {
            self.get_producer_key(index).store(encode_key(index, thread), Ordering::Relaxed);
        }
    }

    #[cold]
    fn record_distant_reservation(&self, indices: Range<u64>, thread: u32) {
        let mut reservations = self.distant_reservations.lock();
        reservations.push((indices, thread));
        self.has_distant_reservations.store(true, Ordering::Relaxed);
    }

    /// The thread that reserved `index`. The drain calls it with indices that never decrease.
    #[inline]
    pub fn find_producer(&self, index: u64) -> Option<u32> {
        if self.has_distant_reservations.load(Ordering::Relaxed) {
            std::hint::cold_path();
            let mut reservations = self.distant_reservations.lock();
            reservations.retain(|(indices, _)| indices.end > index);
            self.has_distant_reservations.store(!reservations.is_empty(), Ordering::Relaxed);
            if let Some(&(_, thread)) =
                reservations.iter().find(|(indices, _)| indices.contains(&index))
            {
                return Some(thread);
            }
        }
        decode_key(index, self.get_producer_key(index).load(Ordering::Relaxed))
    }

    /// Records a doorbell for `last`. Packets below `first` have been taken already.
    #[inline]
    pub fn record_origin(&self, first: u64, last: u64, origin: Origin) {
        // Another thread's doorbell may have been recorded for this thread's slots before they were
        // written.
        let needs_entry = |&index: &u64| {
            self.find_origin(index).is_none_or(|recorded| {
                recorded.thread != origin.thread
                    && self.get_producer_key(index).load(Ordering::Relaxed)
                        == encode_key(index, origin.thread)
            })
        };
        for index in [last].into_iter().chain((first..last).rev().take_while(needs_entry)) {
            let entry = self.get_entry(index);
            entry.time.store(origin.time, Ordering::Relaxed);
            entry.key.store(encode_key(index, origin.thread), Ordering::Release);
        }
    }

    /// The doorbell that announced `index`.
    #[inline]
    pub fn find_origin(&self, index: u64) -> Option<Origin> {
        let entry = self.get_entry(index);
        let thread = decode_key(index, entry.key.load(Ordering::Acquire))?;
        Some(Origin { thread, time: entry.time.load(Ordering::Relaxed) })
    }
}

thread_cell! {
    fn get_thread_id_cache() -> u32 = 0;
}

/// Call it in a forked child, whose thread has a new id.
pub fn reset_thread_id() {
    get_thread_id_cache().set(0);
}

/// The kernel's id for this thread.
#[inline]
pub fn get_thread_id() -> u32 {
    if get_thread_id_cache().get() == 0 {
        // SAFETY: the call takes nothing and cannot fail.
        get_thread_id_cache().set(unsafe { libc::gettid() } as u32);
    }
    get_thread_id_cache().get()
}
