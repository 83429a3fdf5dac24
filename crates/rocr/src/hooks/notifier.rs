//! ROCr's queue-creation notifier, which reports the runtime's internal queues and those from
//! `hsa_amd_queue_create`.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr;
use std::sync::Mutex;

use aqlhook::abi::{EVENT_RUNTIME_QUEUE_CREATED, RawQueue};
use aqlhook::aql::HsaQueue;
use aqlhook::host::OwnedEvent;
use aqlhook::sync::ignore_poison;

use crate::api::entries::RUNTIME_QUEUE_REGISTER;
use crate::api::tables::ApiTables;
use crate::api::types::{Agent, QueueNotifierFn, Status};
use crate::process::ProcessContext;

/// ROCr supports one notifier. While aqlhook's is registered, another tool's is stored here.
static CHAINED_NOTIFIER: Mutex<Option<(QueueNotifierFn, usize)>> = Mutex::new(None);

thread_local! {
    static DEFERRED_NOTIFICATIONS: RefCell<Option<Vec<QueueNotification>>> = const { RefCell::new(None) };
}

/// Must be called in each `OnLoad`, if there are plugins.
pub(crate) fn install_notifier(tables: &ApiTables) {
    *ignore_poison(CHAINED_NOTIFIER.lock()) = None;
    // SAFETY: the callback does not use its data.
    if unsafe { RUNTIME_QUEUE_REGISTER.next()(Some(on_queue_created), ptr::null_mut()) }
        .ok()
        .is_ok()
    {
        RUNTIME_QUEUE_REGISTER.install_hook(tables, register_chained_notifier);
    }
}

unsafe extern "C-unwind" fn register_chained_notifier(
    notifier: Option<QueueNotifierFn>,
    data: *mut c_void,
) -> Status {
    match &mut *ignore_poison(CHAINED_NOTIFIER.lock()) {
        Some(_) => Status::ERROR,
        chained => {
            *chained = notifier.map(|notifier| (notifier, data as usize));
            Status::SUCCESS
        }
    }
}

unsafe extern "C-unwind" fn on_queue_created(queue: *mut HsaQueue, agent: Agent, _: *mut c_void) {
    let notification = QueueNotification { queue, agent, is_runtime_queue: true };
    let defer = |deferred: &RefCell<Option<Vec<_>>>| {
        deferred.borrow_mut().as_mut().map(|notifications| notifications.push(notification))
    };
    // An exiting thread may have destroyed its thread-local already.
    if DEFERRED_NOTIFICATIONS.try_with(defer).ok().flatten().is_none() {
        // SAFETY: ROCr passes a queue that it has just created.
        unsafe { notification.deliver() };
    }
}

#[derive(Clone, Copy)]
struct QueueNotification {
    queue: *mut HsaQueue,
    agent: Agent,
    is_runtime_queue: bool,
}

impl QueueNotification {
    /// # Safety
    /// `self.queue` is live.
    unsafe fn deliver(self) {
        let (Self { queue, agent, .. }, process) = (self, ProcessContext::get());
        if let Some(gpu) = process.backend.find_agent(agent).filter(|_| self.is_runtime_queue) {
            // SAFETY: `queue` is live.
            let HsaQueue { id, size, .. } = unsafe { *queue };
            let raw_queue = RawQueue::new(queue, id, size, gpu);
            process
                .plugins
                .broadcast_event(OwnedEvent::for_queue(EVENT_RUNTIME_QUEUE_CREATED, &raw_queue));
        }
        let chained = *ignore_poison(CHAINED_NOTIFIER.lock());
        if let Some((notifier, data)) = chained {
            // SAFETY: another tool registered `notifier` with `data`, and `queue` is live.
            unsafe { notifier(queue, agent, data as *mut c_void) };
        }
    }
}

/// The notifications raised while the application's queues are created, deferred until those queues
/// have shadow queues.
pub(crate) struct DeferredNotifications(Vec<QueueNotification>);

impl DeferredNotifications {
    pub fn collect_during<R>(call: impl FnOnce() -> R) -> (R, Self) {
        let outer = DEFERRED_NOTIFICATIONS.replace(Some(Vec::new()));
        let result = call();
        (result, Self(DEFERRED_NOTIFICATIONS.replace(outer).unwrap_or_default()))
    }

    /// Reports `rocr_handle` as the application's queue `application_handle`.
    pub fn mark_application_queue(
        &mut self,
        rocr_handle: *mut HsaQueue,
        application_handle: *mut HsaQueue,
    ) {
        // The last match, because ROCr first reports a cooperative queue as an internal one.
        if let Some(notification) = self
            .0
            .iter_mut()
            .rfind(|pending| pending.is_runtime_queue && pending.queue == rocr_handle)
        {
            (notification.queue, notification.is_runtime_queue) = (application_handle, false);
        }
    }

    /// # Safety
    /// No queue that was created during `collect_during` has been destroyed.
    pub unsafe fn deliver_all(self) {
        for notification in self.0 {
            // SAFETY: no queue of a deferred notification has been destroyed.
            unsafe { notification.deliver() };
        }
    }
}
