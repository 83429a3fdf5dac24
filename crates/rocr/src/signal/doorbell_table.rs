//! Maps a doorbell signal to its shadow queue. A miss costs one load, because every signal store in
//! the process performs this lookup.
//!
//! Loom cannot model a static table, so the argument follows. One compare-exchange claims a slot,
//! and only the claimant writes the slot until the release store that frees it. A lookup matches
//! its handle only if that handle is a live doorbell: the slot is freed before the signal is
//! destroyed, and the handle's next user obtains it from ROCr after that. A thread that rings a
//! doorbell received the queue from its creator after `bind_queue`, so it reads that queue and no
//! other.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

use aqlhook::aql::Signal;
use aqlhook::queue::ShadowQueue;

use crate::api::types::Status;
use crate::signal::watcher::OwnedSignal;

/// The most queues that can be shadowed at once. The driver has 1,024 doorbells for each GPU.
const SLOT_COUNT: usize = 8192;

struct DoorbellSlot {
    signal: AtomicU64,
    queue: AtomicPtr<ShadowQueue>,
}

static DOORBELLS: [DoorbellSlot; SLOT_COUNT] =
    [const { DoorbellSlot { signal: AtomicU64::new(0), queue: AtomicPtr::new(ptr::null_mut()) } };
        SLOT_COUNT];

/// ROCr allocates signals 128 bytes apart, so adjacent signals never collide.
#[inline(always)]
fn get_slot(signal: Signal) -> &'static DoorbellSlot {
    &DOORBELLS[(signal.0 >> 7) as usize % SLOT_COUNT]
}

/// Returns the shadow queue whose doorbell is `signal`.
///
/// # Safety
/// That queue is not destroyed during `'a`.
#[inline(always)]
pub(crate) unsafe fn find_shadow_queue<'a>(signal: Signal) -> Option<&'a ShadowQueue> {
    let slot = get_slot(signal);
    if slot.signal.load(Ordering::Relaxed) != signal.0 {
        return None;
    }
    // SAFETY: a `Doorbell` keeps its queue alive, and is dropped only when the queue is destroyed.
    unsafe { slot.queue.load(Ordering::Relaxed).as_ref() }
}

/// An ordinary ROCr signal that owns a slot of `DOORBELLS`.
pub(crate) struct Doorbell {
    pub signal: Arc<OwnedSignal>,
    queue: Option<Arc<ShadowQueue>>,
}

impl Doorbell {
    /// Creates signals until one maps to a free slot.
    pub fn new() -> Result<Self, Status> {
        let mut colliding_signals = Vec::new();
        while colliding_signals.len() < SLOT_COUNT {
            let signal = OwnedSignal::new()?;
            let handle = signal.handle();
            match get_slot(handle).signal.compare_exchange(
                0,
                handle.0,
                Ordering::Acquire,
                Ordering::Relaxed,
            ) {
                Ok(_) => return Ok(Self { signal, queue: None }),
                Err(_) => colliding_signals.push(signal),
            }
        }
        Err(Status::OUT_OF_RESOURCES)
    }

    pub fn bind_queue(&mut self, queue: &Arc<ShadowQueue>) {
        get_slot(self.signal.handle())
            .queue
            .store(Arc::as_ptr(queue).cast_mut(), Ordering::Relaxed);
        self.queue = Some(Arc::clone(queue));
    }
}

impl Drop for Doorbell {
    fn drop(&mut self) {
        let slot = get_slot(self.signal.handle());
        slot.queue.store(ptr::null_mut(), Ordering::Relaxed);
        slot.signal.store(0, Ordering::Release);
    }
}
