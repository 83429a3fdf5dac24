//! Handlers from `hsa_amd_queue_intercept_register`, and the writer that they are given.

use std::cell::Cell;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::Deref;
use std::{ptr, slice};

use super::{PacketInput, PacketSink, PacketSource, PluginPipeline};
use crate::abi::MAX_ADDED_TO_BATCH;
use crate::aql::{Packet, Signal};
use crate::hsa::{HandlerFn, WriterFn};
use crate::registry::notify_finding_listener;
use crate::sync::{CellGuard, ThreadContext, get_thread_context, try_get_thread_context};

#[derive(Clone, Copy)]
pub struct RegisteredHandler {
    function: HandlerFn,
    data: *mut c_void,
}

// SAFETY: ROCr calls a handler on any thread, and `new` asks for the same.
unsafe impl Send for RegisteredHandler {}

impl RegisteredHandler {
    /// # Safety
    /// `function` may be called with `data` on any thread until its queue is destroyed. It writes
    /// only markers whose handlers may be called.
    pub unsafe fn new(function: HandlerFn, data: *mut c_void) -> Self {
        Self { function, data }
    }
}

/// A queue's handlers, and the state of the call that they are in. Much of that stays as it is from
/// one call to the next.
#[derive(Default)]
pub(super) struct HandlerStack {
    /// In the order of registration, so the last runs first.
    handlers: Vec<RegisteredHandler>,
    outermost: Option<RegisteredHandler>,
    /// How many handlers have yet to see what is written now; [`NO_ACTIVE_HANDLER`] after the last.
    remaining_handlers: Cell<usize>,
    /// How many more packets the handler that is running may write in this call (rule 8).
    remaining_writes: Cell<u64>,
    overflow: Cell<Option<WriteOverflow>>,
    input: Cell<(*const Packet, usize)>,
    first_index: Cell<u64>,
    pipeline: Cell<*mut PluginPipeline>,
    sink: Cell<*const ()>,
}

// SAFETY: the pointers are used only during the call that has set them.
unsafe impl Send for HandlerStack {}

/// The handlers during a call, which has a sink of type `S`.
#[repr(transparent)]
struct HandlerCallContext<S>(HandlerStack, PhantomData<S>);

impl<S> Deref for HandlerCallContext<S> {
    type Target = HandlerStack;

    #[inline(always)]
    fn deref(&self) -> &HandlerStack {
        &self.0
    }
}

/// A handler has written too much.
#[derive(Clone, Copy)]
struct WriteOverflow {
    handler_index: usize,
    /// How many inputs have been seen since, by their signal and by the rest of their bytes.
    input_cursors: [usize; 2],
}

const NO_ACTIVE_HANDLER: usize = usize::MAX;

impl HandlerStack {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.outermost.is_none()
    }

    pub fn update_handlers(&mut self, update: impl FnOnce(&mut Vec<RegisteredHandler>)) {
        update(&mut self.handlers);
        self.outermost = self.handlers.last().copied();
        self.remaining_handlers.set(self.handlers.len().wrapping_sub(1));
    }

    /// Calls the handlers with `packets_per_call` packets each time, while `source` has more.
    #[inline(always)]
    pub fn call_handlers<S: PacketSink>(
        &mut self,
        source: &mut impl PacketInput,
        packets_per_call: usize,
        pipeline: &mut PluginPipeline,
        sink: &S,
    ) {
        let Some(RegisteredHandler { function, data }) = self.outermost else { return };
        // With buffers, the pool must be asked before each call (rule 8).
        let (this, may_continue) = (&*self, !pipeline.has_buffers());
        this.pipeline.set(pipeline);
        this.sink.set(ptr::from_ref(sink).cast());
        // The writer has no argument to carry it.
        let current =
            CellGuard::new(&get_thread_context().handler_call, ptr::from_ref(this).cast());
        loop {
            let (packets, first_index) = source.take_packets(packets_per_call);
            let (input, count) = (packets.as_mut_ptr().cast_const(), packets.len());
            this.remaining_writes.set((count + MAX_ADDED_TO_BATCH) as u64);
            this.input.set((input, count));
            this.first_index.set(first_index);
            let writer = select_writer::<S>(this.remaining_handlers.get());
            // SAFETY: the contract of `RegisteredHandler::new` allows this call.
            unsafe { function(input, count as u64, first_index, data, writer) };
            if !(source.has_more() && may_continue && this.overflow.get().is_none()) {
                break;
            }
        }
        drop(current);
        if let Some(WriteOverflow { handler_index: handler, .. }) = self.overflow.get() {
            self.remove_handler(handler);
        }
    }

    #[cold]
    fn remove_handler(&mut self, handler: usize) {
        self.overflow.set(None);
        self.update_handlers(|handlers| _ = handlers.remove(handler));
    }
}

/// Both writers serve any handler, since a tool may keep the first that it gets.
#[inline(always)]
fn select_writer<S: PacketSink>(handler: usize) -> WriterFn {
    if handler == 0 { write_from_last_handler::<S> } else { write_from_handler::<S> }
}

/// # Safety
/// The result is not kept past the writer's call.
#[inline(always)]
unsafe fn get_call_context<'a, S>(thread: &ThreadContext) -> Option<&'a HandlerCallContext<S>> {
    // SAFETY: the pointer is set only while `call_handlers` is running, and the crate has one type
    // of sink.
    unsafe { thread.handler_call.get().cast::<HandlerCallContext<S>>().as_ref() }
}

/// The last handler's usual write, of one packet straight to hardware. Each of its calls is its
/// last step, so that it needs no frame of its own.
unsafe extern "C-unwind" fn write_from_last_handler<S: PacketSink>(
    packets: *const Packet,
    count: u64,
) {
    // SAFETY: the handler passes `count` packets. While it runs, nothing else uses the pipeline.
    unsafe {
        let Some(context) =
            try_get_thread_context().and_then(|thread| get_call_context::<S>(thread))
        else {
            return write_from_handler::<S>(packets, count);
        };
        let remaining_writes = context.remaining_writes.get();
        if context.remaining_handlers.get() != 0
            || count.wrapping_sub(1) >= remaining_writes
            || packets.is_null()
        {
            std::hint::cold_path();
            return write_from_handler::<S>(packets, count);
        }
        context.remaining_writes.set(remaining_writes - count);
        match count == 1
            && packets.is_aligned()
            && (*context.pipeline.get()).is_empty()
            && context.sink().can_write_fast(&*packets)
        {
            true => context.sink().write_fast(&*packets),
            false => context.write_to_pipeline(packets, count as usize),
        }
    }
}

#[inline(never)]
unsafe extern "C-unwind" fn write_from_handler<S: PacketSink>(packets: *const Packet, count: u64) {
    // SAFETY: the context is not kept past this call.
    let context = unsafe { get_call_context::<S>(get_thread_context()) };
    let Some(context) =
        context.filter(|context| context.remaining_handlers.get() != NO_ACTIVE_HANDLER)
    else {
        return log_rejected_write(count, "outside its handler's call");
    };
    if count == 0 {
        return;
    }
    if packets.is_null() {
        return log_rejected_write(count, "with a null pointer");
    }
    let Some(remaining_writes) = context.remaining_writes.get().checked_sub(count) else {
        // SAFETY: the handler passes `count` packets.
        return unsafe { context.forward_original_packets(packets, count as usize) };
    };
    context.remaining_writes.set(remaining_writes);
    // SAFETY: the handler passes `count` packets, and is running.
    unsafe { context.forward_packets(packets, count) };
}

impl<S: PacketSink> HandlerCallContext<S> {
    #[inline(always)]
    fn sink(&self) -> &S {
        // SAFETY: the context is reached only during the call that has set it.
        unsafe { &*self.sink.get().cast() }
    }

    /// # Safety
    /// `packets` points at `count` packets, and a handler is running.
    #[inline(always)]
    unsafe fn forward_packets(&self, packets: *const Packet, count: u64) {
        let next = self.remaining_handlers.get().wrapping_sub(1);
        match self.handlers.get(next) {
            // SAFETY: the contract of `RegisteredHandler::new` allows this call.
            Some(handler) => unsafe {
                let _handlers_guard = CellGuard::new(&self.remaining_handlers, next);
                let _writes_guard =
                    CellGuard::new(&self.remaining_writes, count + MAX_ADDED_TO_BATCH as u64);
                (handler.function)(
                    packets,
                    count,
                    self.first_index.get(),
                    handler.data,
                    select_writer::<S>(next),
                );
            },
            // SAFETY: `packets` points to `count` packets, and the last handler is running.
            None => unsafe { self.write_to_pipeline(packets, count as usize) },
        }
    }

    /// Past the limit, forwards only the packets that correspond to an input packet, each once.
    ///
    /// # Safety
    /// As for [`Self::forward_packets`].
    #[cold]
    unsafe fn forward_original_packets(&self, packets: *const Packet, count: usize) {
        self.remaining_writes.set(0);
        let mut overflow = self.overflow.get().unwrap_or_else(|| {
            tracing::error!(
                "a handler was removed from its queue: it added more than {MAX_ADDED_TO_BATCH} packets in one call (rule 8)"
            );
            notify_finding_listener();
            WriteOverflow { handler_index: self.remaining_handlers.get(), input_cursors: [0; 2] }
        });
        let signal = |packet: &Packet| packet.completion_signal().filter(|signal| signal.is_some());
        let body = |packet: &Packet| {
            signal(packet).map_or(*packet, |_| packet.with_completion_signal(Signal::NONE))
        };
        // SAFETY: `packets` points to `count` packets, and `call_handlers` keeps the input valid.
        unsafe {
            let inputs = slice::from_raw_parts(self.input.get().0, self.input.get().1);
            for packet in (0..count).map(|index| packets.add(index).read_unaligned()) {
                let advance_cursor = |first, matches: &dyn Fn(&Packet) -> bool| {
                    (first..inputs.len())
                        .find(|&index| matches(&inputs[index]))
                        .map_or(first, |index| index + 1)
                };
                let cursors = [
                    advance_cursor(overflow.input_cursors[0], &|input| {
                        signal(input).is_some() && signal(input) == signal(&packet)
                    }),
                    advance_cursor(overflow.input_cursors[1], &|input| {
                        body(input) == body(&packet)
                    }),
                ];
                if std::mem::replace(&mut overflow.input_cursors, cursors) != cursors {
                    self.forward_packets(&packet, 1);
                }
            }
        }
        self.overflow.set(Some(overflow));
    }

    /// # Safety
    /// `packets` points at `count` packets, and the last handler is running.
    #[inline(never)]
    unsafe fn write_to_pipeline(&self, packets: *const Packet, count: usize) {
        if !packets.is_aligned() {
            // SAFETY: `packets` points to `count` packets, and the last handler is running.
            return unsafe { self.write_unaligned_to_pipeline(packets, count) };
        }
        let _handlers_guard = CellGuard::new(&self.remaining_handlers, NO_ACTIVE_HANDLER);
        // Packets passed on in place keep their own indices; others take the call's.
        let source = || {
            let ((input, inputs), first_index) = (self.input.get(), self.first_index.get());
            match packets.addr().wrapping_sub(input.addr()) / size_of::<Packet>() {
                offset if offset < inputs => PacketSource::Application(first_index + offset as u64),
                _ => PacketSource::Handler(first_index),
            }
        };
        // SAFETY: `call_handlers` holds the only other reference to the pipeline, and
        // `NO_ACTIVE_HANDLER` keeps a marker handler from coming back here.
        unsafe {
            (*self.pipeline.get()).write_packets(
                slice::from_raw_parts(packets, count),
                source,
                self.sink(),
            )
        };
    }

    /// C code may keep packets in arrays of bytes.
    #[cold]
    unsafe fn write_unaligned_to_pipeline(&self, packets: *const Packet, count: usize) {
        // SAFETY: as for `write_to_pipeline`.
        unsafe {
            let aligned: Vec<Packet> =
                (0..count).map(|index| packets.add(index).read_unaligned()).collect();
            self.write_to_pipeline(aligned.as_ptr(), count);
        }
    }
}

#[cold]
fn log_rejected_write(count: u64, circumstance: &str) {
    tracing::error!("a packet writer was called {circumstance}; its {count} packets are ignored");
}
