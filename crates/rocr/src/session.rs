//! The state from `OnLoad` to `OnUnload`: the API tables and the set of shadow queues.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use aqlhook::abi::{self, RawQueue};
use aqlhook::aql::HsaQueue;
use aqlhook::host::OwnedEvent;
use aqlhook::queue::{ShadowQueue, disable_inline_drain};
use aqlhook::registry::is_in_plugin_call;
use aqlhook::sync::Mutex;
use arc_swap::ArcSwapOption;

use crate::api::entries::{ASYNC_FUNCTION, STORE_WRITE_INDEX};
use crate::api::tables::ApiTables;
use crate::api::types::{Agent, Status};
use crate::process::{ProcessContext, SessionQueries, read_environment_flag};
use crate::queue::backing::BackingQueue;
use crate::queue::counted::CountedQueues;
use crate::queue::error_forwarder::QueueErrorForwarder;
use crate::queue::record::ShadowQueueRecord;
use crate::signal::watcher::SignalWatcher;

static CURRENT_SESSION: ArcSwapOption<RocrSession> = ArcSwapOption::const_empty();

pub(super) struct RocrSession {
    pub tables: ApiTables,
    pub counted_queues: CountedQueues,
    process: &'static ProcessContext,
    handlers_take_batches: bool,
    /// Called before the first shadow queue is created, when every tool has been loaded.
    install_late_hooks: fn(&ApiTables),
    /// Created with the first shadow queue, when every tool has been loaded.
    signal_watcher: Mutex<Option<SignalWatcher>>,
    /// By the address of `shadow_handle`.
    queues: Mutex<HashMap<usize, ShadowQueueRecord>>,
}

impl RocrSession {
    pub const QUERIES: SessionQueries = SessionQueries {
        is_open: || Self::get_current().is_some(),
        list_shadow_queues: || {
            Self::get_current().map_or_default(|session| session.list_shadow_queues())
        },
        is_clr_queue: |queue| {
            let forwarder = Self::get_current().and_then(|session| {
                session.with_queue_record(queue, |record| record.error_forwarder.clone())?
            });
            forwarder.is_some_and(|forwarder| forwarder.is_from_clr())
        },
    };

    pub fn get_current() -> Option<Arc<Self>> {
        CURRENT_SESSION.load_full().filter(|session| !session.process.is_inherited())
    }

    pub fn open(
        tables: ApiTables,
        process: &'static ProcessContext,
        install_late_hooks: fn(&ApiTables),
    ) {
        CURRENT_SESSION.store(Some(Arc::new(Self {
            tables,
            counted_queues: CountedQueues::default(),
            process,
            handlers_take_batches: read_environment_flag("AQLHOOK_C_BATCHES"),
            install_late_hooks,
            signal_watcher: Mutex::default(),
            queues: Mutex::default(),
        })));
    }

    pub fn close() {
        let Some(session) = Self::get_current() else { return };
        let ProcessContext { backend, plugins, needs, .. } = session.process;
        backend.leak_existing_allocations();
        let queues = session.list_shadow_queues();
        if !session.process.is_current_thread_exiting() {
            tracing::debug!(queue_count = queues.len(), "ROCr is unloading its tools");
        }
        for queue in queues {
            let signal_proxy = session
                .with_queue_record(queue.raw_queue().handle, |record| record.signal_proxy.clone())
                .flatten();
            queue.destroy(move || {
                if let Some(signal_proxy) = signal_proxy {
                    signal_proxy.close();
                }
            });
            // If the queue's own handler destroyed it, a worker may still be releasing it.
            queue.wait_until_released();
        }
        for code_object in plugins.shared_state.kernels.clear() {
            plugins.broadcast_event(OwnedEvent::for_code_object(
                abi::EVENT_CODE_OBJECT_UNLOADED,
                code_object,
            ));
        }
        plugins.broadcast_event(OwnedEvent::new(abi::EVENT_RUNTIME_SHUT_DOWN));
        // The pollers read signals that ROCr is about to free, so none may run after this.
        while plugins.flush_callbacks().is_none() {
            if is_in_plugin_call() || !plugins.disable_blocked_plugins() {
                plugins.shared_state.executor.leak_pollers();
                break;
            }
        }
        if needs.is_none() {
            backend.workers.stop();
        }
        plugins.shared_state.application_signals.clear();
        backend.close();
        drop(session.signal_watcher.lock().take());
        CURRENT_SESSION.store(None);
        for (_, record) in session.queues.lock().drain() {
            // The application never destroyed this queue, so the GPU may still reference these
            // objects. ROCr frees their memory at shutdown, as it does for its own queues.
            std::mem::forget((
                Arc::clone(&record.doorbell.signal),
                record.wake_up_signal,
                record.signal_proxy,
                record.error_forwarder,
            ));
        }
    }

    /// Creates a shadow queue in front of `backing_queue`, and attaches every plugin to it.
    ///
    /// # Safety
    /// As for [`ShadowQueueRecord::new`]; and `backing_queue` was created with `error_forwarder`.
    pub unsafe fn create_shadow_queue(
        &self,
        agent: Agent,
        backing_queue: BackingQueue,
        error_forwarder: Option<Arc<QueueErrorForwarder>>,
        accepts_handlers: bool,
    ) -> Result<*mut HsaQueue, Status> {
        let mut watcher = self.signal_watcher.lock();
        let started_watcher = match &mut *watcher {
            Some(started_watcher) => started_watcher,
            not_started => not_started.insert(self.start_signal_watcher()?),
        };
        // SAFETY: `backing_queue` is a live queue of `agent`, with no other producer unless shared.
        let record = unsafe {
            ShadowQueueRecord::new(
                &self.tables,
                agent,
                backing_queue,
                self.process,
                self.handlers_take_batches,
            )
        }?;
        let ShadowQueueRecord { queue, shadow_handle, doorbell, wake_up_signal, .. } = &record;
        started_watcher.add_watches([
            (doorbell.signal.clone(), queue.device_doorbell_job()),
            (wake_up_signal.clone(), queue.wake_up_job()),
        ]);
        drop(watcher);

        let (queue, shadow_handle) = (Arc::clone(queue), *shadow_handle);
        if let Some(forwarder) = &error_forwarder {
            let _ = forwarder.shadow.set(Arc::clone(queue.raw_queue()));
        }
        self.queues.lock().insert(
            shadow_handle.addr(),
            ShadowQueueRecord { accepts_handlers, error_forwarder, ..record },
        );
        // SAFETY: `shadow_handle` is live, and the application does not have it yet.
        unsafe { reset_write_index(&self.tables, shadow_handle) };
        self.process.plugins.attach_queue(&queue);
        tracing::debug!(
            queue_id = queue.raw_queue().id,
            agent = format_args!("{:#x}", agent.0),
            slot_count = queue.raw_queue().slots,
            accepts_handlers,
            "created a shadow queue"
        );
        Ok(shadow_handle)
    }

    fn start_signal_watcher(&self) -> Result<SignalWatcher, Status> {
        // A rewriter that blocked on ROCr's one async thread would stop the whole runtime.
        extern "C-unwind" fn mark_async_thread(_: *mut c_void) {
            disable_inline_drain();
        }
        // SAFETY: the function ignores its argument.
        unsafe { ASYNC_FUNCTION.next()(Some(mark_async_thread), ptr::null_mut()) }.ok()?;
        self.process.backend.workers.start().map_err(|_| Status::OUT_OF_RESOURCES)?;
        (self.install_late_hooks)(&self.tables);
        Ok(SignalWatcher::new(self.process.backend.clone()))
    }

    /// Calls `read` with the record of `shadow_handle`, or returns `None` if that is not a shadow
    /// queue.
    pub fn with_queue_record<R>(
        &self,
        shadow_handle: *const HsaQueue,
        read: impl FnOnce(&ShadowQueueRecord) -> R,
    ) -> Option<R> {
        let shadow_handle = self
            .counted_queues
            .find_target(shadow_handle)
            .map_or(shadow_handle, |counted| counted.shadow);
        self.queues.lock().get(&shadow_handle.addr()).map(read)
    }

    pub fn find_shadow_by_backing_queue(
        &self,
        backing_handle: *const HsaQueue,
    ) -> Option<Arc<RawQueue>> {
        self.queues
            .lock()
            .values()
            .find(|record| ptr::eq(record.backing_queue.handle, backing_handle))
            .map(|record| Arc::clone(record.queue.raw_queue()))
    }

    pub fn list_shadow_queues(&self) -> Vec<Arc<ShadowQueue>> {
        self.queues.lock().values().map(|record| Arc::clone(&record.queue)).collect()
    }

    /// Returns false if `shadow_handle` is not a shadow queue.
    ///
    /// # Safety
    /// The application no longer uses the queue.
    pub unsafe fn destroy_shadow_queue(self: Arc<Self>, shadow_handle: *mut HsaQueue) -> bool {
        let clone_parts = |record: &ShadowQueueRecord| {
            (Arc::clone(&record.queue), record.backing_queue, record.signal_proxy.clone())
        };
        let Some((queue, backing_queue, signal_proxy)) =
            self.with_queue_record(shadow_handle, clone_parts)
        else {
            return false;
        };
        if !self.process.is_current_thread_exiting() {
            tracing::debug!(queue_id = queue.raw_queue().id, "destroying a shadow queue");
        }
        let address = shadow_handle.addr();
        queue.destroy(move || {
            if let Some(signal_proxy) = &signal_proxy {
                signal_proxy.close();
            }
            // Remove the record afterwards: ROCr reports scratch events while it destroys the
            // queue.
            // SAFETY: the shadow queue, which was the only user of `backing_queue`, has stopped
            // writing.
            unsafe { backing_queue.release() };
            let Some(record) = self.queues.lock().remove(&address) else { return };
            let signals = [record.doorbell.signal.handle(), record.wake_up_signal.handle()];
            if let Some(watcher) = &*self.signal_watcher.lock() {
                watcher.remove_watches(&signals);
            }
            self.process.plugins.broadcast_event(OwnedEvent::for_queue(
                abi::EVENT_QUEUE_DESTROYED,
                record.queue.raw_queue(),
            ));
            // SAFETY: the shadow queue and its backing queue have just been destroyed.
            unsafe { record.free() };
        });
        true
    }
}

/// Resets the write index that another tool may keep for `shadow_handle`. Such a tool identifies
/// queues by address, and may have stale state for an earlier queue at the same address.
///
/// # Safety
/// `shadow_handle` is new.
unsafe fn reset_write_index(tables: &ApiTables, shadow_handle: *mut HsaQueue) {
    let store = STORE_WRITE_INDEX.get_outermost(tables);
    if !tables.is_rocr_function(store as usize) {
        // SAFETY: `shadow_handle` is a new queue, so its write index is 0.
        unsafe { store(shadow_handle, 0) };
    }
}
