//! The most recent packets of a queue, with their packet ids in the hardware queue.
//!
//! The rewriter writes records into a page without a lock, and then stores `written_count` with
//! release ordering. It locks `storage`, which a reader locks for its whole traversal, only to
//! rotate the page or to pin a new kernel.
//!
//! Each record's marker runs once, in record order and on one thread at a time, so
//! `assigned_id_count` identifies the record that a packet id belongs to. Ids are mostly
//! consecutive, and a marker locks `storage` only to record a discontinuity. It does so before its
//! release store of `assigned_id_count`, so a reader has the id of each counted record.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, PoisonError};
#[cfg(not(aqlhook_loom))]
use std::sync::{Mutex, MutexGuard, atomic};

use aqlhook::aql::Packet;
#[cfg(aqlhook_loom)]
use aqlhook::loom::sync::{Mutex, MutexGuard, atomic};
use aqlhook::{Host, Input, Kernel};
use atomic::{AtomicU64, Ordering};
use rustc_hash::FxHashMap;

/// The records retained in addition to the ring's capacity, for packets that have left the ring and
/// may still be running.
pub const EXTRA_HISTORY_RECORDS: usize = 1024;

const RECORDS_PER_PAGE: u64 = if cfg!(aqlhook_loom) { 2 } else { 256 };
/// The `kernel_id` of a packet that is not a dispatch.
const NO_KERNEL_ID: u64 = u64::MAX;

/// Histories are reused and never freed, so that a marker needs no reference count.
#[cfg(not(aqlhook_loom))]
static FREE_HISTORIES: Mutex<Vec<&'static PacketHistory>> = Mutex::new(Vec::new());
#[cfg(aqlhook_loom)]
aqlhook::loom::lazy_static!(static ref FREE_HISTORIES: Mutex<Vec<&'static PacketHistory>> = Mutex::default(););

pub struct HistoryRecord {
    pub packet: Packet,
    /// The packet's index in the application's queue.
    pub index: u64,
    pub kernel: Option<RecordedKernel>,
}

#[derive(Clone)]
pub enum RecordedKernel {
    /// Keeps the kernel's whole code object in memory.
    Retained(Kernel),
    /// The printable name of a kernel that has been unloaded.
    Released(Arc<str>),
}

impl RecordedKernel {
    pub fn as_retained(&self) -> Option<&Kernel> {
        match self {
            Self::Retained(kernel) => Some(kernel),
            Self::Released(_) => None,
        }
    }
}

impl fmt::Display for RecordedKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Retained(kernel) => kernel.fmt(f),
            Self::Released(name) => name.fmt(f),
        }
    }
}

pub fn is_unloaded(host: &Host, kernel: &Kernel) -> bool {
    let is_unregistered = |code| host.code_object_at(kernel.object()).as_ref() != Some(code);
    kernel.code_object().is_some_and(is_unregistered)
}

#[derive(Default)]
struct HistorySlot {
    packet: [AtomicU64; 8],
    index: AtomicU64,
    kernel_id: AtomicU64,
}

type HistoryPage = Arc<[HistorySlot; RECORDS_PER_PAGE as usize]>;

fn allocate_page() -> HistoryPage {
    Arc::new(std::array::from_fn(|_| HistorySlot::default()))
}

#[derive(Default)]
pub struct PacketHistory {
    written_count: AtomicU64,
    /// The number of records whose markers have run.
    assigned_id_count: AtomicU64,
    /// The expected packet id of the next record. A packet that bypassed the rewriter changes it.
    next_id: AtomicU64,
    storage: Mutex<HistoryStorage>,
}

#[derive(Default)]
struct HistoryStorage {
    pages: VecDeque<HistoryPage>,
    /// The number of dropped records, which is also the sequence number of the oldest record.
    dropped_count: u64,
    /// The sequence number and packet id of each record whose id is not its predecessor's plus 1.
    id_discontinuities: VecDeque<(u64, u64)>,
    /// The kernels that the records reference, by kernel id.
    pinned_kernels: FxHashMap<u64, RecordedKernel>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl PacketHistory {
    #[inline]
    pub fn assign_packet_id(&self, id: u64) {
        let sequence = self.assigned_id_count.load(Ordering::Relaxed);
        if id != self.next_id.load(Ordering::Relaxed) {
            lock(&self.storage).id_discontinuities.push_back((sequence, id));
        }
        self.next_id.store(id + 1, Ordering::Relaxed);
        self.assigned_id_count.store(sequence + 1, Ordering::Release);
    }

    pub fn list_retained_kernels(&self) -> Vec<Kernel> {
        lock(&self.storage)
            .pinned_kernels
            .values()
            .filter_map(RecordedKernel::as_retained)
            .cloned()
            .collect()
    }

    /// Keeps only the name of `kernel`, so that its code object can be freed.
    pub fn release_kernel(&self, kernel: &Kernel) {
        let released = RecordedKernel::Released(kernel.to_string().into());
        if let Some(recorded) = lock(&self.storage).pinned_kernels.get_mut(&kernel.id()) {
            *recorded = released;
        }
    }

    /// Calls `visit` with each packet id and record, newest first, until it returns false. The id
    /// is `None` for a packet that still waits for a slot.
    pub fn visit_backwards(&self, mut visit: impl FnMut(Option<u64>, HistoryRecord) -> bool) {
        let storage = lock(&self.storage);
        let assigned_id_count = self.assigned_id_count.load(Ordering::Acquire);
        let mut discontinuities = storage.id_discontinuities.iter().rev().peekable();
        for sequence in (storage.dropped_count..self.written_count.load(Ordering::Acquire)).rev() {
            while discontinuities.next_if(|(first, _)| *first > sequence).is_some() {}
            let id = discontinuities.peek().map_or(sequence, |(first, id)| id + (sequence - first));
            let page =
                &storage.pages[((sequence - storage.dropped_count) / RECORDS_PER_PAGE) as usize];
            let slot = &page[(sequence % RECORDS_PER_PAGE) as usize];
            let read = |word: &AtomicU64| word.load(Ordering::Relaxed);
            let record = HistoryRecord {
                packet: Packet::from_bytes(bytemuck::cast(slot.packet.each_ref().map(read))),
                index: read(&slot.index),
                kernel: storage.pinned_kernels.get(&read(&slot.kernel_id)).cloned(),
            };
            if !visit((sequence < assigned_id_count).then_some(id), record) {
                return;
            }
        }
    }
}

/// The rewriter's handle for appending to a [`PacketHistory`].
pub struct HistoryWriter {
    history: Arc<PooledHistory>,
    page: HistoryPage,
    written_count: u64,
    /// The number of records with a packet id to retain.
    retained_count: u64,
    /// By pinned kernel id, the sequence number of a record in the last page that references it.
    last_uses: FxHashMap<u64, u64>,
    /// The kernel of the last dispatch in this page, whose entry of `last_uses` is current.
    last_kernel_id: u64,
}

impl HistoryWriter {
    pub fn new(history: Arc<PooledHistory>, slot_count: u32) -> Self {
        let page = allocate_page();
        let retained_count = u64::from(slot_count) + EXTRA_HISTORY_RECORDS as u64;
        lock(&history.storage).pages.push_back(Arc::clone(&page));
        Self {
            history,
            page,
            written_count: 0,
            retained_count,
            last_uses: FxHashMap::default(),
            last_kernel_id: NO_KERNEL_ID,
        }
    }

    /// Appends `input`. The caller must add a marker that calls [`PacketHistory::assign_packet_id`]
    /// on the result.
    #[inline(always)]
    pub fn record_packet(&mut self, input: Input<'_>) -> &'static PacketHistory {
        let slot = &self.page[(self.written_count % RECORDS_PER_PAGE) as usize];
        for (word, bytes) in slot.packet.iter().zip(input.packet().bytes().as_chunks().0) {
            word.store(u64::from_ne_bytes(*bytes), Ordering::Relaxed);
        }
        slot.index.store(input.index(), Ordering::Relaxed);
        let kernel = input.dispatch().map(|dispatch| dispatch.kernel());
        slot.kernel_id.store(kernel.map_or(NO_KERNEL_ID, Kernel::id), Ordering::Relaxed);
        if let Some(kernel) = kernel.filter(|kernel| kernel.id() != self.last_kernel_id) {
            self.last_kernel_id = kernel.id();
            match self.last_uses.get_mut(&kernel.id()) {
                Some(last_use) => *last_use = self.written_count,
                None => self.pin_kernel(kernel),
            }
        }
        self.written_count += 1;
        self.history.written_count.store(self.written_count, Ordering::Release);
        if self.written_count.is_multiple_of(RECORDS_PER_PAGE) {
            self.rotate_page();
        }
        **self.history
    }

    #[cold]
    fn pin_kernel(&mut self, kernel: &Kernel) {
        lock(&self.history.storage)
            .pinned_kernels
            .insert(kernel.id(), RecordedKernel::Retained(kernel.clone()));
        self.last_uses.insert(kernel.id(), self.written_count);
    }

    #[cold]
    fn rotate_page(&mut self) {
        self.last_kernel_id = NO_KERNEL_ID;
        let storage = &mut *lock(&self.history.storage);
        let first_retained = self
            .history
            .assigned_id_count
            .load(Ordering::Relaxed)
            .saturating_sub(self.retained_count);
        let oldest = storage
            .pages
            .pop_front_if(|_| storage.dropped_count + RECORDS_PER_PAGE <= first_retained);
        storage.dropped_count += if oldest.is_some() { RECORDS_PER_PAGE } else { 0 };
        self.page = oldest.unwrap_or_else(allocate_page);
        storage.pages.push_back(Arc::clone(&self.page));
        while storage
            .id_discontinuities
            .get(1)
            .is_some_and(|&(sequence, _)| sequence <= storage.dropped_count)
        {
            storage.id_discontinuities.pop_front();
        }
        // Once per `retained_count` records, because this scans all of `last_uses`.
        if self.written_count % self.retained_count < RECORDS_PER_PAGE {
            let unused = self.last_uses.extract_if(|_, last_use| *last_use < storage.dropped_count);
            for (id, _) in unused {
                storage.pinned_kernels.remove(&id);
            }
        }
    }
}

/// A [`PacketHistory`] that is cleared and returned to `FREE_HISTORIES` on drop.
pub struct PooledHistory(&'static PacketHistory);

impl PooledHistory {
    pub fn new() -> Self {
        Self(lock(&FREE_HISTORIES).pop().unwrap_or_else(|| Box::leak(Box::default())))
    }
}

impl Deref for PooledHistory {
    type Target = &'static PacketHistory;

    fn deref(&self) -> &&'static PacketHistory {
        &self.0
    }
}

impl Drop for PooledHistory {
    fn drop(&mut self) {
        *lock(&self.0.storage) = HistoryStorage::default();
        for count in [&self.written_count, &self.assigned_id_count, &self.next_id] {
            count.store(0, Ordering::Relaxed);
        }
        lock(&FREE_HISTORIES).push(self.0);
    }
}
