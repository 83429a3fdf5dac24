//! A running plugin, and every call into it except those for packets.

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use aqlhook_abi::text::to_c_string;

use crate::abi::{
    MAX_BUFFER_BYTES_PER_PACKET, RawEvent, RawHost, RawPlugin, RawQueue, RawReply, RawRewriter,
};
use crate::chain::{DispatchFilter, PluginStage};
use crate::executor::TaskOrder;
use crate::host::output::file::WriteSequence;
use crate::host::table::context::HostContext;
use crate::host::{Configuration, Definition, Error, RunStart};
use crate::registry::{PluginState, PluginUserData};
use crate::shared_state::SharedState;

/// A started plugin. Clones refer to the same instance.
#[derive(Clone)]
pub struct PluginInstance {
    pub plugin_state: Arc<PluginState>,
    context: Arc<HostContext>,
    filter: Option<Arc<DispatchFilter>>,
    has_matched_queue: Arc<AtomicBool>,
    write_sequence: Arc<WriteSequence>,
}

impl PluginInstance {
    /// Opens the plugin's output and creates its state.
    pub(crate) fn start(
        configuration: Configuration,
        run_start: RunStart,
        shared_state: &Arc<SharedState>,
    ) -> Result<Self, Error> {
        let (definition, filter) =
            (configuration.definition.clone(), configuration.create_filter());
        let plugin_state = PluginState::new(definition.name(), configuration.needs());
        tracing::debug!(plugin = definition.name(), spec = %configuration.spec(), needs = ?definition.needs(), "starting plugin");
        let output = configuration.open_output(run_start)?;
        let write_sequence = output.write_sequence();
        let context = HostContext::new(configuration, output, &plugin_state, shared_state);
        plugin_state.create_state(|| {
            let mut pointer = match definition.raw().create {
                Some(_) => ptr::null_mut(),
                None => context.as_raw().cast_mut().cast(),
            };
            // SAFETY: `RawPlugin` requires that `create` returns null or a C string, and on success
            // sets `pointer` to a state that `destroy` accepts.
            unsafe {
                let failure = definition
                    .raw()
                    .create
                    .map_or(ptr::null(), |create| create(context.as_raw(), &mut pointer));
                if !failure.is_null() {
                    let cause = CStr::from_ptr(failure).to_string_lossy().into_owned();
                    return Err(Error::Start { plugin: definition.name().into(), cause });
                }
                Ok(PluginUserData::new(pointer, definition.raw().destroy, context.clone()))
            }
        })?;
        Ok(Self {
            plugin_state,
            context,
            filter,
            has_matched_queue: Arc::default(),
            write_sequence,
        })
    }

    pub fn definition(&self) -> &Definition {
        &self.context.configuration.definition
    }

    fn raw_plugin(&self) -> &RawPlugin {
        self.definition().raw()
    }

    /// Returns a number that identifies the output write in progress, if there is one.
    pub(crate) fn get_write_in_progress(&self) -> Option<u64> {
        self.write_sequence.get_write_in_progress()
    }

    /// Creates the plugin's stage for a new queue. Returns `None` if the plugin has ended.
    ///
    /// A queue that the `agent` option excludes also gets a stage, because the application may
    /// reuse there a signal whose timestamps were overridden.
    pub(super) fn create_stage(&self, queue: &Arc<RawQueue>) -> Option<PluginStage> {
        let mut rewriter = RawRewriter::NONE;
        if self.plugin_state.is_removed() || self.plugin_state.has_ended() {
            return None;
        }
        if self
            .context
            .configuration
            .get_agent_index()
            .is_none_or(|index| index == i64::from(queue.agent().index))
        {
            self.has_matched_queue.store(true, Ordering::Relaxed);
            rewriter.rewrite = self.raw_plugin().rewrite;
            rewriter.state = self.context.as_raw().cast_mut().cast();
            if let Some(create) = self.raw_plugin().create_rewriter {
                // SAFETY: `state` is this plugin's, and `queue` and `rewriter` outlive the call.
                let is_created = unsafe {
                    self.plugin_state
                        .call_with_state(|state| create(state, Arc::as_ptr(queue), &mut rewriter))
                };
                if !is_created {
                    return None;
                }
            }
        }
        if rewriter.buffer_bytes_per_packet > MAX_BUFFER_BYTES_PER_PACKET {
            let requested_bytes = std::mem::take(&mut rewriter.buffer_bytes_per_packet);
            self.plugin_state.disable_with_error(&format!(
                "`buffer_bytes_per_packet` is {requested_bytes}; the limit is {MAX_BUFFER_BYTES_PER_PACKET}"
            ));
        }
        // SAFETY: `rewriter` is `NONE` or comes from this plugin's `RawPlugin`, and a filter with a
        // kernel pattern implies `NEEDS_KERNELS`.
        Some(unsafe {
            PluginStage::new(
                rewriter,
                Arc::clone(&self.plugin_state),
                self.filter.clone(),
                Arc::clone(queue),
            )
        })
    }

    pub fn deliver_event(&self, event: &RawEvent) {
        if let Some(handle_event) = self.raw_plugin().event {
            // SAFETY: `state` is this plugin's, and `event` outlives the call.
            unsafe { self.plugin_state.call_with_state(|state| handle_event(state, event)) };
        }
    }

    /// Pauses the plugin, which opens its gates, or resumes it at the same chain position (rule 5).
    pub fn set_enabled(&self, enabled: bool) {
        self.plugin_state.set_enabled(enabled);
        if let Some(shared_state) = self.context.shared_state() {
            shared_state.executor.wake();
        }
    }

    /// Queues a command for the plugin, and passes its response or its error to `reply`.
    pub fn post_command(
        &self,
        words: Vec<String>,
        reply: impl FnOnce(Result<String, String>) + Send + 'static,
    ) {
        let plugin = self.clone();
        if let Some(shared_state) = self.context.shared_state() {
            shared_state
                .post_task(TaskOrder::AfterCompletions, move |_| reply(plugin.run_command(&words)));
        }
    }

    fn run_command(&self, words: &[String]) -> Result<String, String> {
        #[repr(C)]
        struct CommandReply {
            raw: RawReply,
            text: Vec<u8>,
            is_error: bool,
        }
        unsafe extern "C" fn append_reply(
            reply: *mut RawReply,
            text: *const c_char,
            size: usize,
            is_error: bool,
        ) {
            // SAFETY: `reply` is the first field of the `CommandReply` below, and `text` points to
            // `size` bytes.
            let (reply, text) = unsafe {
                (
                    &mut *reply.cast::<CommandReply>(),
                    crate::host::table::context::borrow_bytes(text.cast(), size),
                )
            };
            reply.text.extend_from_slice(text);
            reply.is_error |= is_error;
        }

        let name = self.plugin_state.name();
        let command =
            self.raw_plugin().command.ok_or_else(|| format!("plugin {name} takes no commands"))?;
        let words: Vec<_> = words.iter().map(|word| to_c_string(word)).collect();
        let pointers: Vec<_> = words.iter().map(|word| word.as_ptr()).collect();
        let mut reply = CommandReply {
            raw: RawReply { write: append_reply },
            text: Vec::new(),
            is_error: false,
        };
        let raw_reply = (&raw mut reply).cast();
        // SAFETY: `state` is this plugin's, and `pointers` and `reply` outlive the call.
        if !unsafe {
            self.plugin_state.call_with_state(|state| {
                command(state, pointers.as_ptr(), pointers.len(), raw_reply)
            })
        } {
            return Err(format!(
                "plugin {name} is not running: {}",
                self.plugin_state.failure().unwrap_or("it has finished")
            ));
        }
        let text = String::from_utf8_lossy(&reply.text).into_owned();
        if reply.is_error { Err(text) } else { Ok(text) }
    }

    pub(super) fn finish(&self) {
        // SAFETY: `state` is this plugin's, and `finish` returns null or a C string.
        unsafe {
            self.plugin_state.call_with_state(|state| {
                let failure = self.raw_plugin().finish.map_or(ptr::null(), |finish| finish(state));
                self.flush_output();
                failure
            });
        }
        self.plugin_state.mark_ended();
        tracing::debug!(
            plugin = self.plugin_state.name(),
            finding_count = self.plugin_state.finding_count(),
            failure = self.plugin_state.failure(),
            "plugin finished"
        );
        self.context.report_unused_output();
        self.warn_if_filter_unmatched();
    }

    fn warn_if_filter_unmatched(&self) {
        let name = self.plugin_state.name();
        if let Some(agent) = self.context.configuration.get_agent_index()
            && !self.has_matched_queue.load(Ordering::Relaxed)
        {
            tracing::warn!(
                "{name}: this process made no queue on GPU {agent}; `agent` counts from 0"
            );
        } else if let Some(filter) = &self.filter
            && let Some(pattern) = &filter.kernel_pattern
            && !filter.has_matched.load(Ordering::Relaxed)
        {
            let pattern = pattern.as_str();
            tracing::warn!(
                "{name}: no launched kernel matched the regular expression {pattern:?}; matching is case-sensitive"
            );
        }
    }

    pub(super) fn flush_output(&self) {
        self.context.write_output(&[], true);
    }
}

/// Implements [`RawHsaTables::fail`](crate::abi::RawHsaTables::fail).
pub unsafe extern "C" fn report_plugin_failure(host: *const RawHost, cause: *const c_char) {
    // SAFETY: the ABI requires that `host` is live and `cause` is a C string.
    unsafe {
        if let Some(plugin_state) = HostContext::from_raw(host).plugin_state.upgrade() {
            _ = plugin_state.check_failure(cause);
        }
    }
}
