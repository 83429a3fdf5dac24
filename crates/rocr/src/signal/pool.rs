//! The process-wide pool of completion signals. Signals of a destroyed queue are reused by later
//! queues, and are destroyed only by the thread that shuts ROCr down.

use std::ptr;
use std::sync::atomic::Ordering;

use aqlhook::aql::Signal;
use aqlhook::backend::SignalCell;
use rustc_hash::FxHashMap;

use crate::api::entries::{AMD_SIGNAL_CREATE, SIGNAL_DESTROY};
use crate::api::types::Status;

/// `HSA_AMD_SIGNAL_AMD_GPU_ONLY`: the signal has no interrupt.
const GPU_ONLY: u64 = 1;
/// The offset of `SharedSignal::core_signal` within the 128 bytes of a signal.
const OBJECT_POINTER_OFFSET: u64 = 72;

#[derive(Default)]
pub(crate) struct PooledSignals {
    /// Maps each signal to the address of its heap object in ROCr. ROCr stores that address only in
    /// memory that LeakSanitizer does not scan, so without this copy the object counts as leaked.
    live: FxHashMap<Signal, u64>,
    free: Vec<Signal>,
    /// The objects of signals that could not be destroyed at a shutdown.
    retired_objects: Vec<u64>,
}

impl PooledSignals {
    pub fn contains(&self, signal: Signal) -> bool {
        self.live.contains_key(&signal)
    }

    /// Returns a signal with the value 0.
    ///
    /// # Safety
    /// ROCr is initialized.
    pub unsafe fn acquire(&mut self) -> Option<Signal> {
        // SAFETY: ROCr is initialized, so `free` holds live signals, each of 128 aligned bytes.
        unsafe {
            if let Some(signal) = self.free.pop() {
                SignalCell::from_handle(signal).value.store(0, Ordering::Relaxed);
                return Some(signal);
            }
            let mut signal = Signal::NONE;
            AMD_SIGNAL_CREATE.next()(0, 0, ptr::null(), GPU_ONLY, &mut signal).ok().ok()?;
            self.live.insert(signal, ((signal.0 + OBJECT_POINTER_OFFSET) as *const u64).read());
            Some(signal)
        }
    }

    /// # Safety
    /// `signal` came from [`Self::acquire`] since the last shutdown, and nothing uses it any more.
    pub unsafe fn release(&mut self, signal: Signal) {
        self.free.push(signal);
    }

    /// Must be called during ROCr's shutdown. Hardware may still use the signals that are not free.
    pub fn destroy_free_signals(&mut self) {
        for signal in std::mem::take(&mut self.free) {
            // SAFETY: nothing uses a free signal, and ROCr has not unloaded this library yet.
            if unsafe { SIGNAL_DESTROY.next()(signal) } == Status::SUCCESS {
                self.live.remove(&signal);
            }
        }
        self.retired_objects.extend(std::mem::take(&mut self.live).into_values());
    }
}
