//! The plugins of one process, or of one simulator.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use super::stall::StallDetector;
use crate::abi::{self, RawAgent, RawEvent, RawQueue};
use crate::backend::{Backend, Stopwatch};
use crate::executor::TaskOrder;
use crate::host::{CallbackTimeout, Configuration, Error, PluginInstance, RunStart};
use crate::queue::ShadowQueue;
use crate::registry::{CodeObject, is_in_plugin_call};
use crate::shared_state::SharedState;
use crate::sync::ignore_poison;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct PluginSet {
    pub shared_state: Arc<SharedState>,
    plugins: Mutex<Vec<PluginInstance>>,
    pub(super) stall_detector: Mutex<StallDetector>,
}

impl PluginSet {
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        Self {
            shared_state: SharedState::new(backend),
            plugins: Mutex::default(),
            stall_detector: Mutex::default(),
        }
    }

    /// Starts a plugin, for the queues that are attached from now on.
    pub fn start_plugin(
        &self,
        configuration: Configuration,
        run_start: RunStart,
    ) -> Result<PluginInstance, Error> {
        let plugin = PluginInstance::start(configuration, run_start, &self.shared_state)?;
        ignore_poison(self.plugins.lock()).push(plugin.clone());
        Ok(plugin)
    }

    /// Returns the plugins in chain order.
    pub fn plugins(&self) -> Vec<PluginInstance> {
        ignore_poison(self.plugins.lock()).clone()
    }

    /// Appends every plugin's stage to a new queue.
    pub fn attach_queue(&self, queue: &ShadowQueue) {
        // A plugin is creating this queue for itself, so its state is locked and cannot create a
        // rewriter.
        if is_in_plugin_call() {
            return;
        }
        for plugin in self.plugins() {
            if let Some(stage) = plugin.create_stage(queue.raw_queue()) {
                queue.append_stage(stage);
            }
        }
        self.broadcast_event(OwnedEvent::for_queue(abi::EVENT_QUEUE_CREATED, queue.raw_queue()));
    }

    /// Queues `event` for every plugin. Does not wait, because the caller may hold a ROCr lock that
    /// a callback is waiting for.
    pub fn broadcast_event(&self, mut event: OwnedEvent) {
        let plugins = self.plugins();
        if plugins.is_empty() {
            return;
        }
        event.raw.time = self.shared_state.backend.now();
        let is_creation =
            matches!(event.raw.kind, abi::EVENT_QUEUE_CREATED | abi::EVENT_CODE_OBJECT_LOADED);
        let order =
            if is_creation { TaskOrder::BeforeCompletions } else { TaskOrder::AfterCompletions };
        let event = Arc::new(event);
        // One task per plugin, so that a callback that never returns does not block the others.
        self.shared_state.post_tasks(
            order,
            plugins.into_iter().map(|plugin| {
                let event = Arc::clone(&event);
                move |_| plugin.deliver_event(&event.raw)
            }),
        );
    }

    /// Registers the kernels of `code_object`, and notifies the plugins.
    pub fn register_code_object(&self, code_object: Arc<CodeObject>) {
        self.shared_state.kernels.insert(Arc::clone(&code_object));
        self.broadcast_event(OwnedEvent::for_code_object(
            abi::EVENT_CODE_OBJECT_LOADED,
            code_object,
        ));
    }

    /// Unregisters all code objects of `executable`. Returns false if it has none.
    pub fn unregister_executable(&self, executable: u64) -> bool {
        let code_objects = self.shared_state.kernels.remove_executable(executable);
        let has_code_objects = !code_objects.is_empty();
        for code_object in code_objects {
            code_object.unload_clones(&self.shared_state);
            self.broadcast_event(OwnedEvent::for_code_object(
                abi::EVENT_CODE_OBJECT_UNLOADED,
                code_object,
            ));
        }
        has_code_objects
    }

    /// Finishes the plugins after their pending callbacks, and then calls `on_finished`. Remove
    /// their stages first.
    pub fn finish_plugins(&self, on_finished: impl FnOnce() + Send + 'static) {
        let plugins = self.plugins();
        let finish = |plugin: PluginInstance| move |_| plugin.finish();
        self.shared_state
            .post_tasks(TaskOrder::AfterCompletions, plugins.iter().cloned().map(finish));
        self.shared_state.post_task(TaskOrder::AfterCompletions, move |_| {
            // Flush last: a plugin may have been disabled because a write to its output blocked.
            plugins.iter().for_each(PluginInstance::flush_output);
            on_finished();
        });
    }

    /// Waits for the pending callbacks and events, and flushes every output. Returns whether
    /// completions are still pending, or `None` if a plugin is blocked or is the caller.
    pub fn flush_callbacks(&self) -> Option<bool> {
        if self.plugins().is_empty() {
            return Some(false);
        }
        let (sender, receiver) = mpsc::channel();
        self.shared_state.post_task(TaskOrder::AfterCompletions, move |has_pending_completions| {
            _ = sender.send(has_pending_completions)
        });
        let (mut outcome, mut stopwatch) = (None, Stopwatch::start());
        while outcome.is_none() && !is_in_plugin_call() {
            outcome = receiver.recv_timeout(POLL_INTERVAL).ok();
            let elapsed = stopwatch.measure_interval(POLL_INTERVAL);
            let stall_time = self.measure_stall(elapsed, true);
            let timeout = CallbackTimeout::get_stall_timeout(Duration::ZERO);
            if outcome.is_none() && stall_time >= timeout {
                // A later flush finds the timeout already expired, and does not repeat the message.
                if stall_time.saturating_sub(elapsed) < timeout {
                    tracing::error!(
                        "a plugin's callback has been blocked for {stall_time:.1?}; aqlhook stops waiting for it"
                    );
                }
                break;
            }
        }
        self.plugins().iter().for_each(PluginInstance::flush_output);
        outcome
    }
}

/// A [`RawEvent`] that owns the objects that it points to.
pub struct OwnedEvent {
    pub raw: RawEvent,
    _queue: Option<Arc<RawQueue>>,
    _code_object: Option<Arc<CodeObject>>,
}

// SAFETY: the pointers in `raw` refer to immutable data that is static or owned by this value.
unsafe impl Send for OwnedEvent {}
// SAFETY: as for `Send`.
unsafe impl Sync for OwnedEvent {}

impl OwnedEvent {
    pub fn new(kind: u32) -> Self {
        // SAFETY: every field of `RawEvent` is an integer or a raw pointer, so zero is valid.
        let raw = RawEvent { size: size_of::<RawEvent>(), kind, ..unsafe { std::mem::zeroed() } };
        Self { raw, _queue: None, _code_object: None }
    }

    pub fn for_agent(kind: u32, agent: &'static RawAgent) -> Self {
        let mut event = Self::new(kind);
        event.raw.agent = agent;
        event
    }

    pub fn for_queue(kind: u32, queue: &Arc<RawQueue>) -> Self {
        let raw =
            RawEvent { queue: Arc::as_ptr(queue), ..Self::for_agent(kind, queue.agent()).raw };
        Self { raw, _queue: Some(Arc::clone(queue)), _code_object: None }
    }

    pub fn for_code_object(kind: u32, code_object: Arc<CodeObject>) -> Self {
        let raw = RawEvent { code_object: code_object.as_raw(), ..Self::new(kind).raw };
        Self { raw, _queue: None, _code_object: Some(code_object) }
    }
}
