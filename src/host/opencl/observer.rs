//! Tracks an OpenCL runtime's calls and objects, and the call that each thread is executing.
//!
//! AMD's runtime writes a command's packets in one of two ways. With direct dispatch, the calling
//! thread does it within the call. Otherwise each command queue has a thread, which reports a
//! command as `CL_SUBMITTED` and then writes its packets; that command's event was created within
//! the call. Neither way counts commands or packets, so the order of calls does not matter, nor how
//! many dispatches one makes, nor whether it fails.

use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_utils::CachePadded;
use rustc_hash::FxHashMap;

use super::event_queue::{EventDetail, EventMessage, OpenclEventQueue};
use super::pending_calls::PendingCalls;
use crate::abi::{
    self, NEEDS_OPENCL_CALLS, NEEDS_OPENCL_EVENTS, NEEDS_OPENCL_OBJECTS, RawOpenclCall,
    RawOpenclObject,
};
use crate::aql::HsaQueue;
use crate::host::PluginSet;
use crate::registry::{QueueKey, get_thread_id};
use crate::shared_state::SharedState;
use crate::sync::{CellGuard, Mutex, thread_cell};

/// A lower status is an error code.
const CL_COMPLETE: i32 = 0;
const CL_SUBMITTED: i32 = 2;
const CL_QUEUED: i32 = 3;
const CL_COMMAND_USER: u32 = 0x1204;

thread_cell! {
    /// The innermost call that this thread is in.
    fn current_call() -> RawOpenclCall = RawOpenclCall::NONE;
}

thread_cell! {
    /// The call whose command this thread of the runtime is submitting.
    fn submitting_call() -> RawOpenclCall = RawOpenclCall::NONE;
}

/// Converts a runtime's activity into events and per-packet call records. Handles identify objects.
pub struct Observer {
    needs: u64,
    shared_state: Arc<SharedState>,
    event_queue: Arc<OpenclEventQueue>,
    objects: CachePadded<Mutex<ObjectRegistry>>,
    /// Used only with `NEEDS_OPENCL_EVENTS`. Separate from `objects`, because the runtime's threads
    /// look events up.
    events: CachePadded<Mutex<FxHashMap<usize, TrackedEvent>>>,
    pending_calls: PendingCalls,
    last_object_id: AtomicU64,
}

#[derive(Default)]
struct ObjectRegistry {
    by_handle: FxHashMap<usize, TrackedObject>,
    last_call_id: u64,
}

struct TrackedObject {
    object: RawOpenclObject,
    /// The application's references. The runtime's count also includes those of its commands.
    reference_count: u64,
}

#[derive(Clone, Copy)]
struct TrackedEvent {
    id: u64,
    is_user_event: bool,
}

/// The thread that writes a command's packets, as far as a status change shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SubmittingThread {
    /// The calling thread, so correlation needs no event callbacks.
    Caller,
    /// Another thread, or not yet known.
    Unknown,
}

impl Observer {
    /// Returns `None` if no running plugin has an OpenCL need.
    pub fn for_plugins(plugins: &PluginSet) -> Option<Arc<Self>> {
        const OPENCL_NEEDS: u64 = NEEDS_OPENCL_CALLS | NEEDS_OPENCL_OBJECTS | NEEDS_OPENCL_EVENTS;
        let (mut listeners, shared_state) = (plugins.plugins(), Arc::clone(&plugins.shared_state));
        listeners.retain(|plugin| {
            plugin.plugin_state.needs & OPENCL_NEEDS != 0 && !plugin.plugin_state.has_ended()
        });
        let needs = listeners
            .iter()
            .map(|plugin| plugin.plugin_state.needs)
            .reduce(|mask, needs| mask | needs)?;
        if needs & NEEDS_OPENCL_CALLS != 0 {
            shared_state.opencl_calls.enable();
        }
        Some(Arc::new(Self {
            needs,
            event_queue: OpenclEventQueue::new(listeners, Arc::clone(&shared_state)),
            shared_state,
            objects: CachePadded::default(),
            events: CachePadded::default(),
            pending_calls: PendingCalls::new(),
            last_object_id: AtomicU64::new(0),
        }))
    }

    #[inline]
    pub fn has_need(&self, need_mask: u64) -> bool {
        self.needs & need_mask != 0
    }

    #[inline]
    pub fn now(&self) -> u64 {
        self.shared_state.backend.read_fast_clock()
    }

    /// Traces one application call. `forward` makes the call, and returns its result and status.
    #[inline]
    pub fn trace_call<R>(
        &self,
        name: &'static CStr,
        [command_queue, kernel]: [usize; 2],
        forward: impl FnOnce() -> (R, i32),
    ) -> (R, i32) {
        if !self.has_need(NEEDS_OPENCL_CALLS) {
            return forward();
        }
        // Sample the mask now, not at delivery, so that a plugin receives the calls of exactly the
        // dispatches that it receives.
        let excluded_plugin_mask = self.event_queue.get_paused_plugin_mask();
        let (start, thread) = (self.now(), get_thread_id());
        let call = {
            let objects = &mut *self.objects.lock();
            objects.last_call_id += 1;
            let (command_queue, kernel) =
                (objects.get_object_id(command_queue), objects.get_object_id(kernel));
            let (id, name) = (objects.last_call_id, name.as_ptr());
            RawOpenclCall { id, name, start, command_queue, kernel, thread }
        };
        let (result, status) = {
            let _guard = CellGuard::new(current_call(), call);
            forward()
        };
        let message = self.create_message(abi::EVENT_OPENCL_RETURNED, RawOpenclObject::default());
        self.event_queue.push(EventMessage {
            need_mask: NEEDS_OPENCL_CALLS,
            excluded_plugin_mask,
            call,
            status,
            ..message
        });
        (result, status)
    }

    /// Called when this thread has reserved slots of `queue`, before it publishes them.
    #[inline]
    pub fn on_slots_reserved(&self, queue: &HsaQueue, first: u64, count: u64) {
        let mut call = current_call().get();
        if call.id == 0 {
            call = submitting_call().get();
        }
        if call.id != 0 {
            self.shared_state.opencl_calls.record_call(queue, first, count, call);
        }
    }

    pub fn on_queue_destroyed(&self, queue: QueueKey) {
        self.shared_state.opencl_calls.remove_queue(queue);
    }

    /// Called when this thread enqueues a command or creates a user event. Returns whether the
    /// thread is inside [`Self::trace_call`].
    #[inline]
    pub fn on_event_created(&self, event: usize, command_type: u32) -> bool {
        let (call, is_user_event) = (current_call().get(), command_type == CL_COMMAND_USER);
        if !is_user_event {
            self.pending_calls.insert_call(event, call);
        }
        if self.has_need(NEEDS_OPENCL_EVENTS) {
            let id = self.allocate_object_id();
            self.events.lock().insert(event, TrackedEvent { id, is_user_event });
            let detail = Some(Box::new(EventDetail { command_type, ..EventDetail::default() }));
            let message = self.create_event_message(abi::EVENT_OPENCL_CREATED, id, event);
            self.event_queue.push(EventMessage { call, detail, ..message });
        }
        call.id != 0
    }

    /// `time` is on the host's clock.
    #[inline]
    pub fn on_event_status_changed(
        &self,
        event: usize,
        status: i32,
        time: u64,
    ) -> SubmittingThread {
        if self.has_need(NEEDS_OPENCL_EVENTS) {
            self.report_event_status(event, status, time);
        }
        if status == CL_QUEUED {
            return SubmittingThread::Unknown;
        }
        if status <= CL_COMPLETE {
            self.pending_calls.remove_call(event);
        }
        let call = (status == CL_SUBMITTED).then(|| self.pending_calls.take_call(event));
        let call = call.flatten().unwrap_or(RawOpenclCall::NONE);
        match current_call().get().id {
            0 => submitting_call().set(call),
            id if id == call.id => return SubmittingThread::Caller,
            _ => submitting_call().set(RawOpenclCall::NONE),
        }
        SubmittingThread::Unknown
    }

    fn report_event_status(&self, event: usize, status: i32, time: u64) {
        let Some(tracked) = self.events.lock().get(&event).copied() else { return };
        let message =
            self.create_event_message(abi::EVENT_OPENCL_STATUS_CHANGED, tracked.id, event);
        // The runtime does not time a user event.
        let time = if tracked.is_user_event { message.time } else { time };
        self.event_queue.push(EventMessage { status, time, ..message });
    }

    pub fn on_event_freed(&self, event: usize) {
        let Some(tracked) = self.events.lock().remove(&event) else { return };
        self.event_queue.push(self.create_event_message(
            abi::EVENT_OPENCL_FREED,
            tracked.id,
            event,
        ));
    }

    /// `describe` is called only with `NEEDS_OPENCL_OBJECTS`.
    pub fn on_object_created(
        &self,
        kind: u32,
        handle: usize,
        describe: impl FnOnce() -> EventDetail,
    ) {
        let object = RawOpenclObject { id: self.allocate_object_id(), handle, kind };
        self.objects.lock().by_handle.insert(handle, TrackedObject { object, reference_count: 1 });
        if self.report_object_event(Some(object), abi::EVENT_OPENCL_CREATED, 0, describe) {
            // Flush now: the callbacks of later launches may refer to the object.
            self.event_queue.flush();
        }
    }

    pub fn on_object_retained(&self, handle: usize) {
        if let Some(tracked) = self.objects.lock().by_handle.get_mut(&handle) {
            tracked.reference_count += 1;
        }
    }

    /// Call this before forwarding the release, after which the runtime may reuse `handle`.
    pub fn on_object_released(&self, handle: usize) {
        let mut objects = self.objects.lock();
        let Some(tracked) = objects.by_handle.get_mut(&handle) else { return };
        tracked.reference_count -= 1;
        if tracked.reference_count == 0 {
            let object = objects.by_handle.remove(&handle).map(|tracked| tracked.object);
            drop(objects);
            self.report_object_event(object, abi::EVENT_OPENCL_FREED, 0, EventDetail::default);
        }
    }

    /// Reports the event kind `event` for the object `handle`.
    pub fn on_object_changed(
        &self,
        handle: usize,
        event: u32,
        status: i32,
        describe: impl FnOnce() -> EventDetail,
    ) {
        let object = self.objects.lock().by_handle.get(&handle).map(|tracked| tracked.object);
        self.report_object_event(object, event, status, describe);
    }

    /// Returns 0 for an unknown `handle`.
    pub fn get_object_id(&self, handle: usize) -> u64 {
        self.objects.lock().get_object_id(handle)
    }

    /// Returns false if `object` is `None`, or no plugin has `NEEDS_OPENCL_OBJECTS`.
    fn report_object_event(
        &self,
        object: Option<RawOpenclObject>,
        event: u32,
        status: i32,
        describe: impl FnOnce() -> EventDetail,
    ) -> bool {
        let Some(object) = object.filter(|_| self.has_need(NEEDS_OPENCL_OBJECTS)) else {
            return false;
        };
        let detail = Some(Box::new(describe()));
        self.event_queue.push(EventMessage {
            status,
            detail,
            ..self.create_message(event, object)
        });
        true
    }

    fn allocate_object_id(&self) -> u64 {
        self.last_object_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    #[inline]
    fn create_message(&self, kind: u32, object: RawOpenclObject) -> EventMessage {
        let (need_mask, call) = (NEEDS_OPENCL_OBJECTS, RawOpenclCall::NONE);
        EventMessage {
            need_mask,
            excluded_plugin_mask: 0,
            kind,
            time: self.now(),
            call,
            object,
            status: 0,
            detail: None,
        }
    }

    fn create_event_message(&self, kind: u32, id: u64, handle: usize) -> EventMessage {
        let object = RawOpenclObject { id, handle, kind: abi::OPENCL_EVENT };
        EventMessage { need_mask: NEEDS_OPENCL_EVENTS, ..self.create_message(kind, object) }
    }
}

impl ObjectRegistry {
    #[inline]
    fn get_object_id(&self, handle: usize) -> u64 {
        self.by_handle.get(&handle).map_or(0, |tracked| tracked.object.id)
    }
}
