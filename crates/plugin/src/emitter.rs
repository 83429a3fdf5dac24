//! How a rewriter changes a batch.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use crate::abi::{
    DiscardFn, EmitterTable, Failure, MAX_CALLBACK_BYTES, RawCompletion, RawEmitter, RawGate,
    RawPlacement,
};
use crate::aql::Packet;
use crate::panic_guard::catch_panic;
use crate::{Batch, Completion, Gate, Input, Placement};

/// Records a rewriter's edits to a batch. A packet without an edit is forwarded unchanged.
///
/// Pass packets to its methods in batch order. `P` is the plugin that the rewriter belongs to.
pub struct Emitter<'a, P = ()> {
    raw: *mut RawEmitter,
    /// One past the last packet that has been passed to [`Self::forward`].
    forwarded_end: usize,
    /// One past the last packet that has been flushed.
    flushed_end: usize,
    batch: Batch<'a>,
    plugin: PhantomData<fn(&'a mut P)>,
}

impl<'a, P> Emitter<'a, P> {
    /// # Safety
    /// `raw` is valid for `'a`, and belongs to a rewriter of a plugin of type `P`.
    #[inline(always)]
    pub(super) unsafe fn from_raw(raw: *mut RawEmitter, batch: Batch<'a>) -> Self {
        Self { raw, forwarded_end: 0, flushed_end: 0, batch, plugin: PhantomData }
    }

    /// Forwards `packet`, and returns an [`Edit`] that adds packets and callbacks to it.
    #[inline]
    pub fn forward<'i>(&mut self, packet: impl Into<Input<'i>>) -> Edit<'_, 'a, P> {
        let position = packet.into().position;
        self.forwarded_end = position + 1;
        Edit { emitter: self, position }
    }

    /// Replaces `packet` with `edited`.
    ///
    /// The original's completion signal, barrier bit and fences stay in effect (rule 11).
    #[inline]
    pub fn edit<'i>(
        &mut self,
        packet: impl Into<Input<'i>>,
        edited: impl Into<Packet>,
    ) -> Edit<'_, 'a, P> {
        self.replace(packet, &[edited.into()])
    }

    /// Replaces `packet` with `packets`.
    ///
    /// The first gets the original's markers, barrier bit and acquire fence. Its release fence and
    /// completion signal take effect once all have finished (rule 11).
    #[inline]
    pub fn replace<'i>(
        &mut self,
        packet: impl Into<Input<'i>>,
        packets: &[Packet],
    ) -> Edit<'_, 'a, P> {
        let edit = self.forward(packet);
        // SAFETY: `out` is valid during the `rewrite` call, and `packets` is a slice.
        edit.apply_edit(|table, out, position| unsafe {
            (table.replace)(out, position, packets.as_ptr(), packets.len())
        })
    }

    /// Removes `packet`. If it has a completion signal, a barrier bit, a fence or a marker, a
    /// barrier that waits for nothing carries them (rule 11).
    #[inline]
    pub fn drop<'i>(&mut self, packet: impl Into<Input<'i>>) -> Edit<'_, 'a, P> {
        self.replace(packet, &[])
    }

    /// Allocates `size` zeroed bytes that the GPU can access, passes them to `fill`, and returns
    /// their address, which is aligned to 64.
    ///
    /// The bytes belong to `packet` or its replacement, and are recycled once that has completed
    /// and its callbacks have read them with [`Completion::buffer`]. This needs
    /// [`Needs::COMPLETION`](crate::Needs::COMPLETION) and
    /// [`Rewriter::with_buffers`](crate::Rewriter::with_buffers).
    #[inline]
    pub fn buffer<'i>(
        &mut self,
        packet: impl Into<Input<'i>>,
        size: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> u64 {
        let position = self.forward(packet).position;
        // SAFETY: `self.raw` is valid for `'a`.
        let bytes = unsafe { (self.table().buffer)(self.raw, position, size) };
        unwind_if_rejected(!bytes.is_null());
        // SAFETY: nothing else accesses these `size` bytes until the packet is submitted, which
        // cannot happen while `self` is borrowed.
        fill(unsafe { std::slice::from_raw_parts_mut(bytes.cast(), size) });
        bytes as u64
    }

    /// Submits the batch immediately, up to the last packet that was passed to this emitter. It
    /// costs a hardware doorbell.
    pub fn flush(&mut self) {
        self.batch.copy_kernargs(self.flushed_end..self.forwarded_end);
        self.flushed_end = self.forwarded_end;
        // SAFETY: `self.raw` is valid for `'a`.
        unwind_if_rejected(unsafe { (self.table().flush)(self.raw, self.forwarded_end) });
    }

    #[inline(always)]
    fn table(&self) -> &EmitterTable {
        // SAFETY: `self.raw` is valid for `'a`, and its table is static.
        unsafe { &*(*self.raw).table }
    }
}

/// Adds packets and callbacks to one packet of a batch. The calls may come in any order.
pub struct Edit<'e, 'a, P> {
    emitter: &'e mut Emitter<'a, P>,
    position: usize,
}

impl<P> Edit<'_, '_, P> {
    /// Inserts `packet` before this packet and its markers.
    #[inline]
    pub fn insert_before(self, packet: impl Into<Packet>) -> Self {
        // SAFETY: `out` is valid during the `rewrite` call, and the packet is passed by reference.
        self.apply_edit(|table, out, position| unsafe {
            (table.insert_before)(out, position, &packet.into())
        })
    }

    /// Inserts `packet` after this packet.
    #[inline]
    pub fn insert_after(self, packet: impl Into<Packet>) -> Self {
        // SAFETY: `out` is valid during the `rewrite` call, and the packet is passed by reference.
        self.apply_edit(|table, out, position| unsafe {
            (table.insert_after)(out, position, &packet.into())
        })
    }

    /// Calls `handler` once the packet's hardware queue id is final, before hardware can see it
    /// (rule 3).
    ///
    /// `handler` runs on whichever thread writes the hardware ring, and blocks that queue
    /// meanwhile. It may capture up to [`MAX_CALLBACK_BYTES`](crate::MAX_CALLBACK_BYTES); more does
    /// not compile.
    #[inline]
    pub fn marker<F: FnOnce(Placement) + Send + 'static>(self, handler: F) -> Self {
        unsafe extern "C-unwind" fn call<F: FnOnce(Placement)>(
            data: *mut c_void,
            placement: *const RawPlacement,
        ) -> Failure {
            // SAFETY: the host passes the closure's bytes once, with a valid placement.
            catch_panic(|| unsafe { data.cast::<F>().read()(Placement(*placement)) })
        }
        self.attach_closure(handler, |table, out, position, discard, data, size| {
            // SAFETY: `out` is valid during the `rewrite` call, and `data` points to an `F`.
            unsafe { (table.marker)(out, position, call::<F>, discard, data, size) }
        })
    }

    /// Like [`Self::marker`], with plain data and a function in place of a closure.
    #[inline]
    pub fn marker_with<T: bytemuck::Pod + Send>(self, data: T, handler: fn(T, Placement)) -> Self {
        self.marker(move |placement| handler(data, placement))
    }

    /// Calls `callback` once the packet has completed, with the plugin's state and the GPU's times.
    ///
    /// `callback` runs off the launching thread, and the application does not wait for it. It may
    /// capture as much as a marker. This needs [`Needs::COMPLETION`](crate::Needs::COMPLETION).
    #[inline]
    pub fn on_complete(self, callback: impl FnOnce(&mut P, &Completion) + Send + 'static) -> Self {
        self.add_completion_callback(callback, false)
    }

    /// Like [`Self::on_complete`], but neither the application nor the queue's later packets
    /// observe the completion until `callback` has returned, so `callback` can read the kernel's
    /// results.
    #[inline]
    pub fn before_resume(
        self,
        callback: impl FnOnce(&mut P, &Completion) + Send + 'static,
    ) -> Self {
        self.add_completion_callback(callback, true)
    }

    #[inline(always)]
    fn add_completion_callback<F: FnOnce(&mut P, &Completion)>(
        self,
        callback: F,
        before_resume: bool,
    ) -> Self {
        unsafe extern "C-unwind" fn call<P, F: FnOnce(&mut P, &Completion)>(
            state: *mut c_void,
            data: *mut c_void,
            completion: *const RawCompletion,
        ) -> Failure {
            // SAFETY: the host passes the plugin's state, the closure's bytes once, and a
            // completion.
            catch_panic(|| unsafe {
                data.cast::<F>().read()(cast_plugin_state(state), &Completion::from_raw(completion))
            })
        }
        self.attach_closure(callback, |table, out, position, discard, data, size| {
            // SAFETY: `out` is valid during the `rewrite` call, and `data` points to an `F`.
            unsafe {
                (table.on_complete)(out, position, call::<P, F>, discard, data, size, before_resume)
            }
        })
    }

    /// Blocks the queue before this packet. Once all earlier packets have completed, `callback`
    /// receives the [`Gate`] that resumes the queue, and may store it in the plugin's state.
    ///
    /// The launching thread does not wait. This needs
    /// [`Needs::COMPLETION`](crate::Needs::COMPLETION).
    #[inline]
    pub fn gate<F: FnOnce(&mut P, Gate) + Send + 'static>(self, callback: F) -> Self {
        unsafe extern "C-unwind" fn call<P, F: FnOnce(&mut P, Gate)>(
            state: *mut c_void,
            data: *mut c_void,
            gate: *const RawGate,
        ) -> Failure {
            // SAFETY: the host passes the plugin's state, the closure's bytes once, and a gate to
            // own.
            catch_panic(|| unsafe { data.cast::<F>().read()(cast_plugin_state(state), Gate(gate)) })
        }
        self.attach_closure(callback, |table, out, position, discard, data, size| {
            // SAFETY: `out` is valid during the `rewrite` call, and `data` points to an `F`.
            unsafe { (table.gate)(out, position, call::<P, F>, discard, data, size) }
        })
    }

    /// Moves a closure to the host.
    #[inline(always)]
    fn attach_closure<F>(
        self,
        closure: F,
        register_callback: impl FnOnce(
            &EmitterTable,
            *mut RawEmitter,
            usize,
            DiscardFn,
            *const c_void,
            usize,
        ) -> bool,
    ) -> Self {
        const {
            assert!(
                size_of::<F>() <= MAX_CALLBACK_BYTES,
                "a callback may capture at most 96 bytes; box larger captures"
            );
            assert!(
                align_of::<F>() <= 8,
                "a callback's captures may be aligned to at most 8 bytes; box them"
            );
        }
        unsafe extern "C-unwind" fn drop_closure<F>(data: *mut c_void) -> Failure {
            // SAFETY: the host passes the closure's bytes once.
            catch_panic(|| unsafe { data.cast::<F>().drop_in_place() })
        }
        let discard: DiscardFn = std::mem::needs_drop::<F>().then_some(drop_closure::<F>);
        let edit = self.apply_edit(|table, out, position| {
            register_callback(
                table,
                out,
                position,
                discard,
                std::ptr::from_ref(&closure).cast(),
                size_of::<F>(),
            )
        });
        let _owned_by_the_host = ManuallyDrop::new(closure);
        edit
    }

    #[inline(always)]
    pub(super) fn apply_edit(
        self,
        call: impl FnOnce(&EmitterTable, *mut RawEmitter, usize) -> bool,
    ) -> Self {
        unwind_if_rejected(call(self.emitter.table(), self.emitter.raw, self.position));
        self
    }
}

/// # Safety
/// The caller has exclusive access to `state`, which is a `P`, or null if `P` is `()`.
#[inline(always)]
unsafe fn cast_plugin_state<'a, P>(state: *mut c_void) -> &'a mut P {
    // SAFETY: `state` is an unaliased `P`, or `P` is `()`, for which a dangling pointer is valid.
    unsafe {
        std::ptr::NonNull::new(state.cast()).unwrap_or(std::ptr::NonNull::dangling()).as_mut()
    }
}

/// Unwinds out of the rewriter without a panic message, because the host has already disabled the
/// plugin and reported the error.
#[inline(always)]
fn unwind_if_rejected(accepted: bool) {
    if !accepted {
        std::panic::resume_unwind(Box::new(()));
    }
}
