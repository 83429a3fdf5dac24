//! One queue's records of tracked packets, each with its signal.
//!
//! A [`RecordHandle`] owns one record. It moves from the submitter to the poller and back through a
//! [`DuplexEndpoint`](crate::sync::DuplexEndpoint). Memory is reserved for all records at once. It
//! is touched, and signals are created, only as more records are needed.

use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use aqlhook_abi::KernelRef;
use smallvec::SmallVec;

use super::{CompletionFunction, CompletionHook};
use crate::abi::{Note, RawCodeObject};
use crate::aql::{Packet, Signal};
use crate::backend::{Backend, PooledSignal, SignalCell};
use crate::registry::Kernel;
use crate::sync::{ignore_poison, prefetch_for_writing};

/// How many records a thread prefetches ahead of their use, so that they have time to reach its
/// cache.
pub(super) const PREFETCH_DISTANCE: usize = 4;

/// How the application's completion signal is handled; see
/// [`ApplicationSignals`](super::ApplicationSignals).
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SignalMode {
    /// The packet has no signal of its own, or a barrier behind it has that.
    Pooled,
    InPlace,
    Deferred,
}

/// The data for a tracked packet's callbacks. The field order keeps a small record in few cache
/// lines.
#[repr(C, align(64))]
pub struct CompletionRecord {
    pub(super) packet: Packet,
    pub(super) note: Note,
    pub(super) packet_id: u64,
    /// Keeps the note's kernel valid. It stays when the record is recycled: the next packet is
    /// likely of the same code object, and then no thread has to touch the count.
    retained_kernel: Option<KernelRef>,
    retained_code_object: *const RawCodeObject,
    pub(super) blocks_queue: bool,
    pub(super) has_buffers: bool,
    pub(super) is_counted: bool,
    pub(super) signal_mode: SignalMode,
    /// Avoids reading `overflow_hooks`, which is in another cache line.
    has_overflow_hooks: bool,
    first_hook: Option<CompletionHook>,
    overflow_hooks: OverflowHooks,
}

/// With a smaller inline capacity, records would spill to the heap under several plugins.
type CompletionHookList = SmallVec<CompletionHook, 6>;

/// A record's element in a separate array, whose pages a single plugin never touches.
struct OverflowHooks {
    storage: NonNull<MaybeUninit<CompletionHookList>>,
    is_initialized: bool,
}

impl OverflowHooks {
    fn get_or_init(&mut self) -> &mut CompletionHookList {
        // SAFETY: only this record uses `storage`, and the pool keeps it allocated for as long as
        // the record.
        unsafe {
            match std::mem::replace(&mut self.is_initialized, true) {
                true => self.storage.as_mut().assume_init_mut(),
                false => self.storage.as_mut().write(CompletionHookList::new()),
            }
        }
    }
}

impl Drop for OverflowHooks {
    fn drop(&mut self) {
        if self.is_initialized {
            // SAFETY: as in `get_or_init`, which has made them.
            unsafe { self.storage.as_mut().assume_init_drop() };
        }
    }
}

impl CompletionRecord {
    /// # Safety
    /// After this call, the source is only dropped.
    #[inline(always)]
    pub unsafe fn add_hook(&mut self, hook: &mut CompletionHook) {
        match hook {
            CompletionHook::Callback(callback) => {
                self.blocks_queue |=
                    !matches!(callback.function(), CompletionFunction::OnComplete(_));
                // SAFETY: the caller only drops `hook` after this call.
                unsafe {
                    callback.move_to(|empty| {
                        match self.push_hook(CompletionHook::Callback(empty)) {
                            CompletionHook::Callback(stored) => stored,
                            CompletionHook::Buffer(_) => unreachable!(),
                        }
                    });
                }
            }
            CompletionHook::Buffer(buffer) => {
                self.has_buffers = true;
                self.push_hook(CompletionHook::Buffer(buffer.take()));
            }
        }
    }

    #[inline(always)]
    fn push_hook(&mut self, hook: CompletionHook) -> &mut CompletionHook {
        if self.first_hook.is_none() {
            return self.first_hook.insert(hook);
        }
        self.has_overflow_hooks = true;
        let overflow_hooks = self.overflow_hooks.get_or_init();
        overflow_hooks.push(hook);
        overflow_hooks.last_mut().expect("it has just been pushed")
    }

    /// The packet and its note, with the hooks, oldest first.
    #[inline]
    pub(super) fn as_parts_mut(
        &mut self,
    ) -> (&Packet, &Note, impl Iterator<Item = &mut CompletionHook>) {
        let overflow_hooks = if self.has_overflow_hooks {
            &mut self.overflow_hooks.get_or_init()[..]
        } else {
            &mut []
        };
        (&self.packet, &self.note, self.first_hook.iter_mut().chain(overflow_hooks))
    }

    /// Returns whether the record has had to retain another code object.
    ///
    /// # Safety
    /// The note's kernel is null or valid.
    #[inline(always)]
    pub(super) unsafe fn set_packet(
        &mut self,
        packet: &Packet,
        note: &Note,
        packet_id: u64,
    ) -> bool {
        (self.packet, self.packet_id) = (*packet, packet_id);
        self.note = Note { writer: std::ptr::null(), ..*note };
        // SAFETY: `note.kernel` is null or valid.
        let kernel = unsafe { note.kernel.as_ref() };
        if let Some(kernel) =
            kernel.filter(|kernel| kernel.code_object != self.retained_code_object)
        {
            // SAFETY: `kernel` is `note.kernel`, which is valid.
            self.retained_kernel = Some(unsafe { KernelRef::retain(kernel) });
            self.retained_code_object = kernel.code_object;
            return true;
        }
        false
    }

    /// For a record that is not in use.
    pub(super) fn release_unloaded_kernel(&mut self) {
        let is_unloaded = |kernel: &mut KernelRef| {
            // SAFETY: `retained_kernel` keeps its kernel valid.
            unsafe { Kernel::from_raw(kernel.as_raw()) }.is_some_and(Kernel::is_unloaded)
        };
        if self.retained_kernel.take_if(is_unloaded).is_some() {
            self.retained_code_object = std::ptr::null();
        }
    }

    #[inline]
    pub(super) fn get_application_signal(&self) -> Signal {
        self.packet.completion_signal().unwrap_or_default()
    }

    /// Discards whatever still waits for the packet.
    pub(super) fn clear(&mut self) {
        self.first_hook = None;
        if std::mem::take(&mut self.has_overflow_hooks) {
            self.overflow_hooks.get_or_init().clear();
        }
        (self.blocks_queue, self.has_buffers, self.is_counted) = (false, false, false);
        self.signal_mode = SignalMode::Pooled;
    }
}

/// Valid for as long as its pool is.
pub struct RecordHandle {
    record: NonNull<CompletionRecord>,
    /// Not in the record, so that polling does not take that from another thread's cache.
    signal: NonNull<SignalCell>,
}

// SAFETY: a record handle is the only way to its record, whose parts may all move between threads.
unsafe impl Send for RecordHandle {}

impl RecordHandle {
    #[inline]
    pub(super) fn signal(&self) -> &SignalCell {
        // SAFETY: the pool keeps its signals for as long as its records.
        unsafe { self.signal.as_ref() }
    }

    /// Prefetches the record from the worker's cache, ahead of its use.
    #[inline]
    pub(super) fn prefetch(&self) {
        prefetch_for_writing(self.signal.as_ptr());
        for offset in [0, 64, 128] {
            prefetch_for_writing(self.record.as_ptr().wrapping_byte_add(offset));
        }
    }
}

impl Deref for RecordHandle {
    type Target = CompletionRecord;

    #[inline]
    fn deref(&self) -> &CompletionRecord {
        // SAFETY: there is one record handle for each record, and whoever has one keeps the pool
        // alive.
        unsafe { self.record.as_ref() }
    }
}

impl DerefMut for RecordHandle {
    #[inline]
    fn deref_mut(&mut self) -> &mut CompletionRecord {
        // SAFETY: as for `deref`.
        unsafe { self.record.as_mut() }
    }
}

pub(super) struct RecordPool {
    records: NonNull<[MaybeUninit<CompletionRecord>]>,
    overflow_hooks: NonNull<[MaybeUninit<CompletionHookList>]>,
    backend: Arc<dyn Backend>,
    /// The signals that are destroyed with the pool.
    signals: Mutex<Vec<PooledSignal>>,
    barrier_counter: NonNull<SignalCell>,
    /// How many records have been initialised. Only the submitter changes it.
    initialized_count: AtomicUsize,
}

// SAFETY: records are reached only through record handles.
unsafe impl Send for RecordPool {}
// SAFETY: as for `Send`.
unsafe impl Sync for RecordPool {}

impl RecordPool {
    pub fn new(backend: &Arc<dyn Backend>, capacity: usize) -> Option<Self> {
        let mut signals = Vec::with_capacity(capacity + 1);
        let barrier_counter = signals.push_mut(PooledSignal::new(backend)?).get_cell().into();
        Some(Self {
            records: NonNull::from(Box::leak(Box::new_uninit_slice(capacity))),
            overflow_hooks: NonNull::from(Box::leak(Box::new_uninit_slice(capacity))),
            backend: Arc::clone(backend),
            signals: Mutex::new(signals),
            barrier_counter,
            initialized_count: AtomicUsize::new(0),
        })
    }

    /// Starts at 0. The barrier behind each packet that blocks the queue decrements it.
    pub fn get_barrier_counter(&self) -> &SignalCell {
        // SAFETY: the signal is destroyed only with the pool.
        unsafe { self.barrier_counter.as_ref() }
    }

    pub fn capacity(&self) -> usize {
        self.records.len()
    }

    /// Creates a signal that lives as long as the pool. `None` if the backend has no memory for it.
    pub fn create_signal(&self) -> Option<&SignalCell> {
        let signal = PooledSignal::new(&self.backend)?;
        let cell = NonNull::from(ignore_poison(self.signals.lock()).push_mut(signal).get_cell());
        // SAFETY: the cell is a separate allocation, which `signals` owns until the pool is
        // dropped.
        Some(unsafe { cell.as_ref() })
    }

    /// A record that has never been used, if there is one and the runtime has a signal for it.
    ///
    /// # Safety
    /// One thread at a time calls this, and keeps the pool alive for as long as it has the record
    /// handle.
    #[inline(never)]
    pub unsafe fn allocate_record(&self) -> Option<RecordHandle> {
        let index = Some(self.initialized_count.load(Ordering::Relaxed))
            .filter(|&count| count < self.capacity())?;
        let signal = self.create_signal()?.into();
        self.initialized_count.store(index + 1, Ordering::Relaxed);
        // SAFETY: `index` is inside each array, and has not been handed out before.
        unsafe {
            let record = self.records.cast::<CompletionRecord>().add(index);
            record.write(CompletionRecord {
                packet: Packet::from_bytes([0; 64]),
                note: Note::EMPTY,
                retained_kernel: None,
                retained_code_object: std::ptr::null(),
                packet_id: 0,
                blocks_queue: false,
                has_buffers: false,
                is_counted: false,
                signal_mode: SignalMode::Pooled,
                has_overflow_hooks: false,
                first_hook: None,
                overflow_hooks: OverflowHooks {
                    storage: self.overflow_hooks.cast().add(index),
                    is_initialized: false,
                },
            });
            Some(RecordHandle { record, signal })
        }
    }

    /// Keeps the signals permanently, because hardware may still complete them.
    pub fn leak_signals(&self) {
        std::mem::forget(std::mem::take(&mut *ignore_poison(self.signals.lock())));
    }
}

impl Drop for RecordPool {
    fn drop(&mut self) {
        // SAFETY: `new` made the boxes, `allocate_record` initialised that many records, and no
        // record handle is used after its pool.
        unsafe {
            Box::from_raw(self.records.as_ptr())[..*self.initialized_count.get_mut()]
                .assume_init_drop();
            drop(Box::from_raw(self.overflow_hooks.as_ptr()));
        }
    }
}
