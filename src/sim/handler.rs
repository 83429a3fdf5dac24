//! Wraps a Rust closure as a handler for `hsa_amd_queue_intercept_register`.

use std::ffi::c_void;
use std::marker::PhantomData;

use super::hardware_queue::assert_no_foreign_marker;
use crate::aql::Packet;
use crate::chain::RegisteredHandler;
use crate::hsa::WriterFn;

/// The writer through which a handler forwards packets.
pub struct Writer {
    write: WriterFn,
    not_send: PhantomData<*const ()>,
}

impl Writer {
    /// Passes `packets` down the chain, as one call (rule 7).
    ///
    /// # Panics
    /// If one is a marker that did not come from [`marker`](super::marker).
    pub fn write(&self, packets: &[Packet]) {
        packets.iter().for_each(assert_no_foreign_marker);
        // SAFETY: a `Writer` is borrowed only during its handler's call, and `packets` is a slice.
        unsafe { (self.write)(packets.as_ptr(), packets.len() as u64) }
    }
}

/// Owns the closure that a [`RegisteredHandler`] points at.
pub(super) struct OwnedHandlerClosure(*mut dyn Send);

// SAFETY: the closure is `Send`.
unsafe impl Send for OwnedHandlerClosure {}

impl Drop for OwnedHandlerClosure {
    fn drop(&mut self) {
        // SAFETY: `wrap_closure` created the pointer with `Box::into_raw`, and this value owns it.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

/// # Safety
/// Calls of the handler never overlap, and none follows the drop of the [`OwnedHandlerClosure`].
pub(super) unsafe fn wrap_closure<F: FnMut(&[Packet], u64, &Writer) + Send + 'static>(
    closure: F,
) -> (RegisteredHandler, OwnedHandlerClosure) {
    unsafe extern "C-unwind" fn call<F: FnMut(&[Packet], u64, &Writer)>(
        packets: *const Packet,
        count: u64,
        index: u64,
        closure: *mut c_void,
        write: WriterFn,
    ) {
        let writer = Writer { write, not_send: PhantomData };
        // SAFETY: `packets` points to `count` packets, and no other call borrows `closure`.
        unsafe {
            (*closure.cast::<F>())(
                std::slice::from_raw_parts(packets, count as usize),
                index,
                &writer,
            )
        }
    }
    let closure = Box::into_raw(Box::new(closure));
    // SAFETY: `closure` outlives every call, and `Writer::write` rejects foreign markers.
    (unsafe { RegisteredHandler::new(call::<F>, closure.cast()) }, OwnedHandlerClosure(closure))
}
