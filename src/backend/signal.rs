//! A signal's memory, as the host and a GPU share it.

use std::sync::Arc;

use super::{Backend, GpuAllocation, IDLE_SIGNAL_VALUE};
use crate::aql::{Signal, SignalKind};
use crate::sync::atomic::{AtomicI64, AtomicU64, Ordering};

/// Without loom this overlays an [`AmdSignal`](crate::aql::AmdSignal).
#[repr(C, align(64))]
pub struct SignalCell {
    kind: SignalKind,
    pub value: AtomicI64,
    event_fields: [u64; 2],
    pub start_ticks: AtomicU64,
    pub end_ticks: AtomicU64,
    reserved: [u64; 2],
}

impl SignalCell {
    /// A signal that raises no interrupt.
    pub fn new(value: i64) -> Self {
        Self {
            kind: SignalKind::USER,
            value: AtomicI64::new(value),
            event_fields: [0; 2],
            start_ticks: AtomicU64::new(0),
            end_ticks: AtomicU64::new(0),
            reserved: [0; 2],
        }
    }

    /// # Safety
    /// `signal` is a live signal of the runtime, and stays so for `'a`.
    pub unsafe fn from_handle<'a>(signal: Signal) -> &'a Self {
        // SAFETY: a handle is the address of its signal's memory.
        unsafe { &*(signal.0 as *const Self) }
    }

    pub fn is_user_signal(&self) -> bool {
        self.kind == SignalKind::USER
    }

    /// For a watched signal, before its job is scheduled. A swap, not a store: the job must see
    /// what was done before every change that this undoes.
    pub fn reset_to_idle(&self) {
        self.value.swap(IDLE_SIGNAL_VALUE, Ordering::AcqRel);
    }

    pub fn handle(&self) -> Signal {
        Signal(std::ptr::from_ref(self) as u64)
    }
}

/// Owns a signal from [`Backend::create_signal`].
pub struct PooledSignal {
    allocation: GpuAllocation,
    backend: Arc<dyn Backend>,
}

// SAFETY: the signal's mutable fields are atomic, and any thread may destroy it.
unsafe impl Send for PooledSignal {}
// SAFETY: as for `Send`.
unsafe impl Sync for PooledSignal {}

impl PooledSignal {
    /// The value starts at 0.
    pub fn new(backend: &Arc<dyn Backend>) -> Option<Self> {
        Some(Self { allocation: backend.create_signal()?, backend: Arc::clone(backend) })
    }

    #[inline(always)]
    pub fn get_cell(&self) -> &SignalCell {
        // SAFETY: `create_signal` initialized the signal, and only `drop` destroys it.
        unsafe { self.allocation.start.cast().as_ref() }
    }
}

impl Drop for PooledSignal {
    fn drop(&mut self) {
        // SAFETY: the signal came from this backend, and this value is its only owner.
        unsafe { self.backend.destroy_signal(self.allocation) };
    }
}
