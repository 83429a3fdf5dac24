//! Passes each command's call from the thread that enqueues it to the thread that submits it.
//!
//! A cache miss on another core's line costs the enqueuing thread more than all its other work. So
//! it appends to a log whose slots it can prefetch, and the reader stops at the entry that it
//! needs. The first entry for a handle is the right one, because [`PendingCalls::remove_call`] runs
//! before the handle is reused.
//!
//! Lock order: `write_index`, `reader`, a slot.

use crossbeam_utils::CachePadded;
use rustc_hash::FxHashMap;

use crate::abi::RawOpenclCall;
use crate::sync::{Mutex, prefetch_for_writing};

const LOG_CAPACITY: usize = if cfg!(aqlhook_loom) { 2 } else { 4096 };
const PREFETCH_DISTANCE: usize = 8;

pub struct PendingCalls {
    log: Box<[CallLogSlot]>,
    write_index: CachePadded<Mutex<usize>>,
    reader: CachePadded<Mutex<CallLogReader>>,
}

/// One cache line: an event handle (0 if the slot is free) and its call.
#[repr(align(64))]
struct CallLogSlot(Mutex<(usize, RawOpenclCall)>);

#[derive(Default)]
struct CallLogReader {
    read_index: usize,
    /// The events that have been read and not removed. The call is `None` once submitted.
    calls_by_event: FxHashMap<usize, Option<RawOpenclCall>>,
}

impl PendingCalls {
    pub fn new() -> Self {
        let log = Vec::from_fn(LOG_CAPACITY, |_| CallLogSlot(Mutex::new((0, RawOpenclCall::NONE))))
            .into();
        Self { log, write_index: CachePadded::default(), reader: CachePadded::default() }
    }

    /// Permutes the slots: with a constant stride, the reader's hardware prefetcher would take the
    /// cache lines that the writer needs next.
    #[inline]
    fn get_slot(&self, position: usize) -> &Mutex<(usize, RawOpenclCall)> {
        let index = position % LOG_CAPACITY;
        &self.log[index * (index + 1) / 2 % LOG_CAPACITY].0
    }

    #[inline]
    pub fn insert_call(&self, event: usize, call: RawOpenclCall) {
        let mut write_index = self.write_index.lock();
        prefetch_for_writing(self.get_slot(*write_index + PREFETCH_DISTANCE));
        let mut slot = self.get_slot(*write_index).lock();
        if slot.0 != 0 {
            drop(slot);
            self.read_until_event(0, &mut self.reader.lock());
            slot = self.get_slot(*write_index).lock();
        }
        (*slot, *write_index) = ((event, call), *write_index + 1);
    }

    /// Takes the call of a command that is being submitted.
    #[inline]
    pub fn take_call(&self, event: usize) -> Option<RawOpenclCall> {
        let mut reader = self.reader.lock();
        if let Some(Some(_)) = reader.calls_by_event.get(&event) {
            return reader.calls_by_event.insert(event, None)?;
        }
        let call = self.read_until_event(event, &mut reader)?;
        reader.calls_by_event.insert(event, None);
        Some(call)
    }

    /// Removes a command that has completed or failed, even if it was never submitted.
    pub fn remove_call(&self, event: usize) {
        let mut reader = self.reader.lock();
        if reader.calls_by_event.remove(&event).is_none() {
            self.read_until_event(event, &mut reader);
        }
    }

    /// Moves log entries to `calls_by_event` until it finds `target_event` or a free slot.
    fn read_until_event(
        &self,
        target_event: usize,
        reader: &mut CallLogReader,
    ) -> Option<RawOpenclCall> {
        loop {
            let mut slot = self.get_slot(reader.read_index).lock();
            let (event, call) =
                (Some(std::mem::take(&mut slot.0)).filter(|&handle| handle != 0)?, slot.1);
            drop(slot);
            reader.read_index += 1;
            if event == target_event {
                return Some(call);
            }
            reader.calls_by_event.insert(event, Some(call));
        }
    }
}

#[cfg(all(test, not(aqlhook_loom)))]
mod tests {
    use super::*;

    fn create_call(id: u64) -> RawOpenclCall {
        RawOpenclCall { id, ..RawOpenclCall::NONE }
    }

    #[test]
    fn each_call_is_taken_once_after_the_log_overflows() {
        assert_eq!(size_of::<CallLogSlot>(), 64);
        let (pending_calls, ids) = (PendingCalls::new(), 1..3 * LOG_CAPACITY as u64 - 100);
        let event = |id| id as usize * 448;
        for id in ids.clone() {
            pending_calls.insert_call(event(id), create_call(id));
        }
        for id in ids.rev() {
            assert_eq!(
                [(); 2].map(|()| pending_calls.take_call(event(id)).map(|call| call.id)),
                [Some(id), None]
            );
            pending_calls.remove_call(event(id));
        }
        assert!(pending_calls.reader.lock().calls_by_event.is_empty());
    }

    #[test]
    fn handle_of_an_unsubmitted_command_can_be_reused() {
        let pending_calls = PendingCalls::new();
        for has_been_read in [false, true] {
            pending_calls.insert_call(64, create_call(1));
            if has_been_read {
                pending_calls.take_call(128);
            }
            pending_calls.remove_call(64);
            pending_calls.insert_call(64, create_call(2));
            assert_eq!(pending_calls.take_call(64).map(|call| call.id), Some(2));
            pending_calls.remove_call(64);
        }
    }
}
