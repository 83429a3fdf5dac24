//! KFD events, on which a thread blocks while it waits for a signal.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Condvar};
use std::time::Duration;

use aqlhook::aql::{AmdSignal, Signal};
use aqlhook::sync::{Mutex, ignore_poison};

use super::Errno;

pub(super) const SIGNAL_EVENT: u32 = 0;
const HW_EXCEPTION_EVENT: u32 = 3;
const MEMORY_EVENT: u32 = 8;
/// The slot count of ROCr's mailbox page. An event's id is its slot index.
const MAX_EVENTS: u32 = 4096;

/// The longest wait on an event without an age. ROCr 5.2 passes no ages and lets two threads wait
/// on one event, so one can consume the other's wake-up. It rechecks its signal after any wait.
const MAX_WAIT_WITHOUT_AGE: Duration = Duration::from_millis(500);

/// `kfd_event_data`.
#[repr(C)]
pub(super) struct KfdEventData {
    /// For a signal event, the age that the waiter last read, or 0. For a memory fault, two words
    /// of failure flags, the address and the GPU id. For a reset, `kfd_hsa_hw_exception_data`.
    payload: [u64; 4],
    kfd_event_data_ext: u64,
    event_id: u32,
}

struct KfdEvent {
    event_type: u32,
    auto_reset: bool,
    /// Whether the event was set with no waiter, so that the next wait returns immediately.
    is_latched: bool,
    /// One more than the number of times that the event has been set.
    age: u64,
    exception_data: [u64; 4],
    waiters: Vec<Arc<Condvar>>,
}

impl KfdEvent {
    fn set(&mut self) -> Vec<Arc<Condvar>> {
        self.age += 1;
        self.is_latched = !self.auto_reset || self.waiters.is_empty();
        self.waiters.clone()
    }

    /// Registers `waiter`, and returns the age to wait on: the wait ends when `self.age` differs.
    fn add_waiter(&mut self, waiter: &Arc<Condvar>, event_data: &KfdEventData) -> u64 {
        self.waiters.push(Arc::clone(waiter));
        let was_latched = self.is_latched;
        self.is_latched &= !self.auto_reset;
        match (was_latched, self.event_type, event_data.payload[0]) {
            (true, ..) => 0,
            (_, SIGNAL_EVENT, last_age @ 1..) => last_age,
            _ => self.age,
        }
    }

    fn write_event_data(&self, event_data: &mut KfdEventData) {
        match (self.event_type, event_data.payload[0]) {
            (SIGNAL_EVENT, 1..) => event_data.payload[0] = self.age,
            (MEMORY_EVENT | HW_EXCEPTION_EVENT, _) => event_data.payload = self.exception_data,
            _ => {}
        }
    }
}

#[derive(Default)]
pub(super) struct KfdEventTable(Mutex<KfdEventTableState>);

#[derive(Default)]
struct KfdEventTableState {
    events: HashMap<u32, KfdEvent>,
    free_ids: BTreeSet<u32>,
}

impl KfdEventTable {
    pub fn create(&self, event_type: u32, auto_reset: bool) -> Result<u32, Errno> {
        let mut table = self.0.lock();
        let id = table.free_ids.pop_first().unwrap_or(table.events.len() as u32 + 1);
        if id == MAX_EVENTS {
            return Err(libc::ENOSPC);
        }
        let waiters = Vec::new();
        let event = KfdEvent {
            event_type,
            auto_reset,
            is_latched: false,
            age: 1,
            exception_data: [0; 4],
            waiters,
        };
        table.events.insert(id, event);
        Ok(id)
    }

    pub fn destroy(&self, id: u32) -> Result<(), Errno> {
        let mut table = self.0.lock();
        let event = table.events.remove(&id).ok_or(libc::EINVAL)?;
        table.free_ids.insert(id);
        wake_waiters(event.waiters);
        Ok(())
    }

    pub fn set(&self, id: u32) -> Result<(), Errno> {
        // Unlock before waking the waiters, because each one immediately acquires the lock.
        let waiters = self.0.lock().events.get_mut(&id).ok_or(libc::EINVAL)?.set();
        wake_waiters(waiters);
        Ok(())
    }

    pub fn reset(&self, id: u32) -> Result<(), Errno> {
        self.0.lock().events.get_mut(&id).ok_or(libc::EINVAL)?.is_latched = false;
        Ok(())
    }

    /// Calls `update`, then sets the event of `signal` if it has a mailbox.
    ///
    /// # Safety
    /// `signal` stays valid until `update` has changed its value.
    pub unsafe fn interrupt_after(&self, signal: Signal, update: impl FnOnce()) {
        let signal = signal.0 as *const AmdSignal;
        // SAFETY: `signal` is valid before `update` runs, and these fields are immutable.
        let (mailbox, id) = unsafe { ((*signal).event_mailbox_ptr, (*signal).event_id) };
        update();
        if mailbox != 0 {
            // A waiter that observed the update may have destroyed the event.
            let _ = self.set(id);
        }
    }

    pub fn raise_memory_fault(&self, gpu_id: u32, address: u64) {
        const PAGE_NOT_PRESENT: u64 = 1;
        self.set_all_of_type(MEMORY_EVENT, [PAGE_NOT_PRESENT, 0, address, gpu_id.into()]);
    }

    /// Reports a GPU reset after a hang. Returns false if ROCr has no `HW_EXCEPTION_EVENT`.
    pub fn raise_hw_exception(&self, gpu_id: u32) -> bool {
        // `reset_type` and `reset_cause` are 0 for a whole GPU and a hang. ROCr ignores the event
        // unless `memory_lost` is set.
        const MEMORY_LOST: u64 = 1;
        self.set_all_of_type(HW_EXCEPTION_EVENT, [0, u64::from(gpu_id) << 32 | MEMORY_LOST, 0, 0])
    }

    /// Sets every event of `event_type`. Returns false if there is none.
    fn set_all_of_type(&self, event_type: u32, exception_data: [u64; 4]) -> bool {
        let mut has_event = false;
        for event in
            self.0.lock().events.values_mut().filter(|event| event.event_type == event_type)
        {
            (event.exception_data, has_event) = (exception_data, true);
            wake_waiters(event.set());
        }
        has_event
    }

    /// Waits for any of `event_data`, or for all if `wait_for_all`. Returns false on timeout.
    pub fn wait(
        &self,
        event_data: &mut [KfdEventData],
        wait_for_all: bool,
        timeout: Duration,
    ) -> Result<bool, Errno> {
        let (waiter, mut table) = (Arc::new(Condvar::new()), self.0.lock());
        if !event_data.iter().all(|entry| table.events.contains_key(&entry.event_id)) {
            return Err(libc::EINVAL);
        }
        let has_no_age = |entry: &KfdEventData| {
            table.events[&entry.event_id].event_type == SIGNAL_EVENT && entry.payload[0] == 0
        };
        let timeout = if event_data.iter().any(has_no_age) {
            timeout.min(MAX_WAIT_WITHOUT_AGE)
        } else {
            timeout
        };
        let register_waiter = |entry: &KfdEventData| {
            Some(table.events.get_mut(&entry.event_id)?.add_waiter(&waiter, entry))
        };
        let ages: Vec<u64> = event_data.iter().filter_map(register_waiter).collect();
        let is_this_waiter = |other: &Arc<Condvar>| Arc::ptr_eq(other, &waiter);
        let required_count = if wait_for_all { event_data.len() } else { event_data.len().min(1) };

        let mut outcome = Ok(false);
        let should_keep_waiting = |table: &mut KfdEventTableState| {
            let count = event_data.iter().zip(&ages).try_fold(0, |count, (entry, &age)| {
                // An event without this waiter has reused the id of a destroyed event.
                let event = table
                    .events
                    .get(&entry.event_id)
                    .filter(|event| event.waiters.iter().any(is_this_waiter));
                event.map(|event| count + usize::from(event.age != age)).ok_or(libc::EIO)
            });
            outcome = count.map(|count| count >= required_count);
            outcome == Ok(false)
        };
        let (mut table, _) =
            ignore_poison(waiter.wait_timeout_while(table, timeout, should_keep_waiting));

        for (entry, age) in event_data.iter_mut().zip(ages) {
            let Some(event) = table.events.get_mut(&entry.event_id) else { continue };
            event.waiters.retain(|other| !is_this_waiter(other));
            if outcome == Ok(true) && event.age != age {
                event.write_event_data(entry);
            }
        }
        outcome
    }
}

fn wake_waiters(waiters: Vec<Arc<Condvar>>) {
    for waiter in waiters {
        waiter.notify_one();
    }
}
