//! Which OpenCL call each packet was written for.
//!
//! A producer records the call when it reserves a slot, and publishes the packet afterwards. So
//! whichever thread drains the packet finds the entry, even if its producer has not rung the
//! doorbell yet.

use std::sync::{Arc, OnceLock};

use crossbeam_utils::CachePadded;

use crate::abi::RawOpenclCall;
use crate::aql::HsaQueue;
use crate::backend::Job;
use crate::sync::Mutex;

const SHARD_COUNT: usize = if cfg!(aqlhook_loom) { 2 } else { 16 };
/// The chain may be a ring behind the read index, and producers that wait for room more than a ring
/// ahead of it.
const ENTRIES_PER_RING_SLOT: usize = 4;

/// Empty until an OpenCL runtime has loaded us.
#[derive(Default)]
pub struct OpenclCallTable {
    shards: OnceLock<Box<[CallTableShard; SHARD_COUNT]>>,
    flush_job: OnceLock<Arc<Job>>,
}

type CallTableShard = CachePadded<Mutex<Vec<QueueCallTable>>>;

/// Identifies a queue. An address alone may be reused, and a shadow has the id of the queue behind
/// it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct QueueKey {
    pub handle: usize,
    pub id: u64,
}

impl QueueKey {
    #[inline]
    pub fn from_queue(queue: &HsaQueue) -> Self {
        Self { handle: std::ptr::from_ref(queue).addr(), id: queue.id }
    }
}

struct QueueCallTable {
    queue: QueueKey,
    /// Each with its packet's index, so that an entry from before a wraparound does not match.
    entries: Box<[(u64, RawOpenclCall)]>,
}

impl QueueCallTable {
    fn get_entry_mut(&mut self, index: u64) -> &mut (u64, RawOpenclCall) {
        &mut self.entries[index as usize & (self.entries.len() - 1)]
    }
}

impl OpenclCallTable {
    pub fn enable(&self) {
        self.shards.get_or_init(Box::default);
    }

    pub fn is_enabled(&self) -> bool {
        self.shards.get().is_some()
    }

    /// `flush_job` posts OpenCL's events, which are buffered briefly to form batches.
    pub fn set_flush_job(&self, job: Arc<Job>) {
        self.flush_job.get_or_init(|| job);
    }

    pub(crate) fn flush_events(&self) {
        if let Some(job) = self.flush_job.get() {
            job.run();
        }
    }

    fn get_shard(&self, queue: QueueKey) -> Option<&CallTableShard> {
        Some(&self.shards.get()?[queue.id as usize % SHARD_COUNT])
    }

    /// Records that `count` slots from `first_index` on are for `call`.
    #[inline]
    pub fn record_call(&self, queue: &HsaQueue, first_index: u64, count: u64, call: RawOpenclCall) {
        let (queue, slot_count) = (QueueKey::from_queue(queue), queue.size);
        let Some(mut tables) = self.get_shard(queue).map(|shard| shard.lock()) else { return };
        let table_index =
            tables.iter().position(|table| table.queue == queue).unwrap_or_else(|| {
                let length = ENTRIES_PER_RING_SLOT * (slot_count as usize).next_power_of_two();
                tables.push(QueueCallTable {
                    queue,
                    entries: vec![(u64::MAX, RawOpenclCall::NONE); length].into(),
                });
                tables.len() - 1
            });
        let table = &mut tables[table_index];
        for index in (first_index..).take(table.entries.len().min(count as usize)) {
            *table.get_entry_mut(index) = (index, call);
        }
    }

    #[inline]
    pub fn find_call(&self, queue: QueueKey, index: u64) -> Option<RawOpenclCall> {
        let mut tables = self.get_shard(queue)?.lock();
        let &mut (recorded_index, call) =
            tables.iter_mut().find(|table| table.queue == queue)?.get_entry_mut(index);
        (recorded_index == index).then_some(call)
    }

    /// Frees the entries of a queue that has been destroyed.
    pub fn remove_queue(&self, queue: QueueKey) {
        if let Some(shard) = self.get_shard(queue) {
            shard.lock().retain(|table| table.queue != queue);
        }
    }
}
