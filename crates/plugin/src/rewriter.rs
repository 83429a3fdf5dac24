//! A plugin's rewriter for one queue.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use crate::abi::{Failure, RawBatch, RawEmitter, RawRewriter};
use crate::batch::KernargCopies;
use crate::panic_guard::catch_panic;
use crate::{Batch, Emitter};

/// Receives each batch of one queue, and records edits to it.
///
/// The rewriter runs on the thread that drains the queue, which is usually the one that launched,
/// so it should not block. The closure's captures are its state for that queue.
pub struct Rewriter<P = ()> {
    raw: RawRewriter,
    plugin: PhantomData<fn(&mut P)>,
}

// SAFETY: `new` takes only closures that are `Send`.
unsafe impl<P> Send for Rewriter<P> {}

impl<P> Rewriter<P> {
    /// A rewriter that calls `rewrite` for each batch.
    pub fn new<F>(rewrite: F) -> Self
    where
        F: FnMut(Batch<'_>, &mut Emitter<'_, P>) + Send + 'static,
    {
        unsafe extern "C-unwind" fn call_rewrite<P, F: FnMut(Batch<'_>, &mut Emitter<'_, P>)>(
            state: *mut c_void,
            batch: *const RawBatch,
            out: *mut RawEmitter,
        ) -> Failure {
            // SAFETY: the host passes the box that `new` allocates, one call at a time, with a
            // valid batch and emitter.
            catch_panic(|| unsafe {
                let (rewrite, kernargs) = &mut *state.cast::<(F, KernargCopies)>();
                let batch = Batch::from_raw(&*batch, out, kernargs);
                rewrite(batch, &mut Emitter::from_raw(out, batch))
            })
        }
        let state = Box::into_raw(Box::new((rewrite, KernargCopies::default()))).cast();
        Self::from_raw(RawRewriter {
            state,
            rewrite: Some(call_rewrite::<P, F>),
            destroy: Some(destroy_box::<(F, KernargCopies)>),
            buffer_bytes_per_packet: 0,
        })
    }

    /// A rewriter that forwards the queue's packets unchanged.
    pub fn none() -> Self {
        Self::from_raw(RawRewriter::NONE)
    }

    /// Declares the maximum number of bytes that the rewriter allocates with [`Emitter::buffer`]
    /// for one packet.
    ///
    /// The framework then defers packets while a queue has
    /// [`BUFFER_BYTES_PER_QUEUE`](crate::BUFFER_BYTES_PER_QUEUE) outstanding, so the rewriter never
    /// waits.
    pub fn with_buffers(mut self, bytes_per_packet: usize) -> Self {
        self.raw.buffer_bytes_per_packet = bytes_per_packet;
        self
    }

    /// Like [`Self::with_buffers`], for a rewriter that calls [`Emitter::swap`] or adds kernels. It
    /// reserves space for their arguments, in addition to `probe_bytes` of probes and other
    /// buffers.
    pub fn with_swaps(self, probe_bytes: usize) -> Self {
        self.with_buffers(probe_bytes.saturating_add(crate::MAX_KERNARG_BYTES))
    }

    fn from_raw(raw: RawRewriter) -> Self {
        Self { raw, plugin: PhantomData }
    }

    #[doc(hidden)]
    pub fn into_raw(self) -> RawRewriter {
        ManuallyDrop::new(self).raw
    }
}

impl<P> Drop for Rewriter<P> {
    fn drop(&mut self) {
        if let Some(destroy) = self.raw.destroy {
            // SAFETY: the state is the box that `new` allocated, and `into_raw` has not moved it to
            // a host.
            unsafe { destroy(self.raw.state) };
        }
    }
}

/// # Safety
/// `state` came from `Box::<T>::into_raw`, and is not used again.
pub(super) unsafe extern "C-unwind" fn destroy_box<T>(state: *mut c_void) -> Failure {
    // SAFETY: `state` came from `Box::<T>::into_raw`, and this is its last use.
    catch_panic(|| drop(unsafe { Box::from_raw(state.cast::<T>()) }))
}
