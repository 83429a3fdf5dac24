//! Delivers OpenCL events to plugins in order and in batches, so that a call wakes no thread.

use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{mem, ptr};

use crate::abi::{RawOpenclCall, RawOpenclEvent, RawOpenclObject};
use crate::backend::{Job, JobTiming};
use crate::executor::TaskOrder;
use crate::host::{OwnedEvent, PluginInstance};
use crate::registry::is_in_plugin_call;
use crate::shared_state::SharedState;
use crate::sync::{Condvar, Mutex, ignore_poison};

/// How long the first event of a batch waits for more.
const FLUSH_DELAY: Duration = Duration::from_millis(5);
/// The application blocks while this many events are pending.
const MAX_PENDING_EVENTS: usize = if cfg!(aqlhook_loom) { 3 } else { 1 << 15 };

/// One event, for the plugins that have `need_mask`.
pub struct EventMessage {
    pub need_mask: u64,
    /// The plugins that skip this event; see [`OpenclEventQueue::get_paused_plugin_mask`].
    pub excluded_plugin_mask: u64,
    pub kind: u32,
    pub time: u64,
    pub call: RawOpenclCall,
    pub object: RawOpenclObject,
    pub status: i32,
    pub detail: Option<Box<EventDetail>>,
}

/// The fields that only infrequent events have.
#[derive(Default)]
pub struct EventDetail {
    pub bytes: u64,
    pub command_type: u32,
    pub program: u64,
    pub argument_index: u32,
    /// NUL-terminated, or empty.
    pub name: Vec<u8>,
    pub value: Option<Vec<u8>>,
}

pub struct OpenclEventQueue {
    plugins: Vec<PluginInstance>,
    shared_state: Arc<SharedState>,
    state: Mutex<EventQueueState>,
    not_full: Condvar,
    flush_job: Arc<Job>,
}

#[derive(Default)]
struct EventQueueState {
    pending_messages: Vec<EventMessage>,
    /// Whether tasks are queued that will take all of `pending_messages`.
    is_delivery_scheduled: bool,
    /// An empty vector whose allocation is reused.
    spare_buffer: Vec<EventMessage>,
}

/// The messages that were pending when the first plugin's task started.
struct EventBatch {
    event_queue: Arc<OpenclEventQueue>,
    messages: OnceLock<Vec<EventMessage>>,
}

/// Plugins after the 64th have no bit, so they receive calls even while paused.
fn get_plugin_bit(plugin_index: usize) -> u64 {
    1u64.unbounded_shl(plugin_index as u32)
}

impl OpenclEventQueue {
    pub fn new(plugins: Vec<PluginInstance>, shared_state: Arc<SharedState>) -> Arc<Self> {
        Arc::new_cyclic(|event_queue| {
            let job = || Job::from_weak(event_queue.clone(), Self::flush);
            shared_state.opencl_calls.set_flush_job(job());
            Self {
                plugins,
                shared_state,
                state: Mutex::default(),
                not_full: Condvar::new(),
                flush_job: job(),
            }
        })
    }

    /// Returns a mask of the plugins that currently receive no packets.
    #[inline]
    pub fn get_paused_plugin_mask(&self) -> u64 {
        let paused =
            self.plugins.iter().enumerate().filter(|(_, plugin)| !plugin.plugin_state.is_active());
        paused.fold(0, |mask, (plugin_index, _)| mask | get_plugin_bit(plugin_index))
    }

    #[inline]
    pub fn push(self: &Arc<Self>, message: EventMessage) {
        let mut state = self.state.lock();
        state.pending_messages.push(message);
        let count = state.pending_messages.len();
        drop(state);
        match count {
            1 => self.flush_job.schedule(&*self.shared_state.backend, JobTiming::Poll(FLUSH_DELAY)),
            MAX_PENDING_EVENTS.. => self.wait_until_not_full(),
            _ => {}
        }
    }

    #[cold]
    fn wait_until_not_full(self: &Arc<Self>) {
        self.flush();
        let mut state = self.state.lock();
        while state.pending_messages.len() >= MAX_PENDING_EVENTS && !is_in_plugin_call() {
            state = ignore_poison(self.not_full.wait(state));
        }
    }

    /// Schedules delivery of the pending events before later tasks and later launches' completions.
    pub fn flush(self: &Arc<Self>) {
        // Keep the lock while posting, so that a thread that sees `is_delivery_scheduled` posts its
        // own tasks after these.
        let mut state = self.state.lock();
        if state.pending_messages.is_empty() || mem::replace(&mut state.is_delivery_scheduled, true)
        {
            return;
        }
        let batch =
            Arc::new(EventBatch { event_queue: Arc::clone(self), messages: OnceLock::new() });
        // One task per plugin, so that a callback that never returns does not block the others.
        let task = |plugin_index| {
            let batch = Arc::clone(&batch);
            move |_| batch.deliver_to_plugin(plugin_index)
        };
        self.shared_state
            .post_tasks(TaskOrder::BeforeCompletions, (0..self.plugins.len()).map(task));
        // Unlock before `batch` is dropped: `EventBatch::drop` acquires the lock.
        drop(state);
    }

    fn take_pending_messages(&self) -> Vec<EventMessage> {
        let state = &mut *self.state.lock();
        state.is_delivery_scheduled = false;
        self.not_full.notify_all();
        mem::replace(&mut state.pending_messages, mem::take(&mut state.spare_buffer))
    }
}

impl EventBatch {
    /// Runs on the serial callback executor, which preserves event order.
    fn deliver_to_plugin(&self, plugin_index: usize) {
        let plugin = &self.event_queue.plugins[plugin_index];
        let messages = self.messages.get_or_init(|| self.event_queue.take_pending_messages());
        let selected = messages.iter().filter(|message| {
            plugin.plugin_state.needs & message.need_mask != 0
                && message.excluded_plugin_mask & get_plugin_bit(plugin_index) == 0
        });
        for message in selected {
            message.deliver_to_plugin(plugin);
            self.event_queue.shared_state.executor.record_progress();
        }
    }
}

impl Drop for EventBatch {
    fn drop(&mut self) {
        if let Some(mut messages) = self.messages.take() {
            messages.clear();
            self.event_queue.state.lock().spare_buffer = messages;
        }
    }
}

impl EventMessage {
    fn deliver_to_plugin(&self, plugin: &PluginInstance) {
        let default_detail = EventDetail::default();
        let detail = self.detail.as_deref().unwrap_or(&default_detail);
        let opencl_event = RawOpenclEvent {
            size: size_of::<RawOpenclEvent>(),
            call: self.call,
            object: self.object,
            status: self.status,
            command_type: detail.command_type,
            program: detail.program,
            name: if detail.name.is_empty() { ptr::null() } else { detail.name.as_ptr().cast() },
            argument: detail.argument_index,
            value: detail.value.as_ref().map_or(ptr::null(), |value| value.as_ptr().cast()),
        };
        let mut event = OwnedEvent::new(self.kind).raw;
        (event.time, event.bytes, event.opencl) = (self.time, detail.bytes, &opencl_event);
        plugin.deliver_event(&event);
    }
}
