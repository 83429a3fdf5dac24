//! The hooks of `hsa_queue_create`, `hsa_amd_queue_create` and the intercept queue API. Each
//! creates a backing queue, and returns the shadow queue from [`RocrSession::create_shadow_queue`].

use std::ffi::c_void;
use std::sync::Arc;

use aqlhook::aql::HsaQueue;
use aqlhook::chain::RegisteredHandler;
use aqlhook::hsa::{HandlerFn, QueueDescriptor};

use crate::api::entries::{AMD_QUEUE_CREATE, INTERCEPT_CREATE, INTERCEPT_REGISTER, QUEUE_CREATE};
use crate::api::tables::ApiTables;
use crate::api::types::{Agent, ErrorCallback, QUEUE_FEATURE_KERNEL_DISPATCH, Status};
use crate::hooks::get_rocr_handle;
use crate::hooks::notifier::DeferredNotifications;
use crate::hooks::queue_replacement::{self, SavedDescriptor};
use crate::process::ProcessContext;
use crate::queue::backing::{self, BackingQueue, QueueCreateRequest};
use crate::queue::error_forwarder::QueueErrorForwarder;
use crate::session::RocrSession;

pub(crate) fn install_hooks(tables: &ApiTables, process: &ProcessContext) {
    INTERCEPT_CREATE.install_hook(tables, create_queue::<true>);
    INTERCEPT_REGISTER.install_hook(tables, register_intercept_handler);
    queue_replacement::clear_descriptors();
    if process.needs.is_some() {
        QUEUE_CREATE.install_hook(tables, create_queue::<false>);
        AMD_QUEUE_CREATE.install_hook(tables, create_from_descriptors::<true>);
    } else {
        AMD_QUEUE_CREATE.install_hook(tables, create_from_descriptors::<false>);
    }
}

/// Passed to `hsa_amd_queue_intercept_register` with a null handler to detect aqlhook, whose hook
/// returns `PRESENCE_REPLY`.
const PRESENCE_QUERY: usize = usize::from_be_bytes(*b"aqlhook?");
const PRESENCE_REPLY: Status = Status(u32::from_be_bytes(*b"aql!"));

/// Whether another copy of this library has installed its hooks.
pub(crate) fn is_already_hooked() -> bool {
    // SAFETY: ROCr rejects a null handler before it reads the other arguments.
    unsafe {
        INTERCEPT_REGISTER.next()(std::ptr::null_mut(), None, PRESENCE_QUERY as _) == PRESENCE_REPLY
    }
}

/// `hsa_amd_queue_intercept_create`, and `hsa_queue_create`.
unsafe extern "C-unwind" fn create_queue<const INTERCEPTED: bool>(
    agent: Agent,
    size: u32,
    queue_type: u32,
    callback: ErrorCallback,
    data: *mut c_void,
    private_size: u32,
    group_size: u32,
    queue: *mut *mut HsaQueue,
) -> Status {
    let segment_sizes = [private_size, group_size];
    let mut request =
        QueueCreateRequest { agent, size, queue_type, callback: (callback, data), segment_sizes };
    let replaced = queue_replacement::take_descriptor(&request);
    let error_forwarder = QueueErrorForwarder::new(callback, data);
    request.callback = QueueErrorForwarder::to_rocr_callback(error_forwarder.as_ref());
    // SAFETY: the application's arguments are valid, and it does not have the new queue yet.
    let result = unsafe {
        match INTERCEPTED {
            true if queue.is_null() || size < 3 => Err(Status::INVALID_ARGUMENT),
            true => create_intercept_queue(&request, replaced, error_forwarder)
                .map(|shadow| *queue = shadow),
            false => (request.create_queue(QUEUE_CREATE.next(), queue).ok())
                .map(|()| *queue = shadow_for_plugins(agent, *queue, error_forwarder)),
        }
    };
    result.err().unwrap_or(Status::SUCCESS)
}

/// `replaced` describes the queue that this one replaces, if there is one.
///
/// # Safety
/// As for `hsa_queue_create`; and `request.callback` refers to `error_forwarder`.
unsafe fn create_intercept_queue(
    request: &QueueCreateRequest,
    replaced: Option<SavedDescriptor>,
    error_forwarder: Option<Arc<QueueErrorForwarder>>,
) -> Result<*mut HsaQueue, Status> {
    let session = RocrSession::get_current().ok_or(Status::NOT_INITIALIZED)?;
    // SAFETY: `request` is valid and refers to `error_forwarder`. No other thread has the new
    // queue, and the notifications are delivered only if it has not been destroyed.
    unsafe {
        let create_shadow = |backing_queue: BackingQueue| {
            session
                .create_shadow_queue(request.agent, backing_queue, error_forwarder.clone(), true)
                .inspect_err(|_| backing_queue.release())
        };
        let Some(descriptor) = replaced else {
            return create_shadow(backing::create_backing_queue(&session.tables, request)?);
        };
        let (queue, mut notifications) =
            DeferredNotifications::collect_during(|| descriptor.create_queue(request));
        let queue = queue?;
        let shadow = create_shadow(BackingQueue::new(queue))?;
        notifications.mark_application_queue(queue, shadow);
        notifications.deliver_all();
        Ok(shadow)
    }
}

/// Returns the handle for the application: a new shadow queue, or `queue` if it gets none.
///
/// # Safety
/// `queue` has just been created, with `error_forwarder` as its error callback.
unsafe fn shadow_for_plugins(
    agent: Agent,
    queue: *mut HsaQueue,
    error_forwarder: Option<Arc<QueueErrorForwarder>>,
) -> *mut HsaQueue {
    // SAFETY: `queue` has just been created, so it is live.
    let (HsaQueue { features, id, .. }, backing_queue) =
        unsafe { (*queue, BackingQueue::new(queue)) };
    // `queue` is already a shadow queue if an earlier tool created it through the intercept API.
    let needs_shadow = |session: &Arc<RocrSession>| {
        features & QUEUE_FEATURE_KERNEL_DISPATCH != 0
            && session.with_queue_record(queue, |_| ()).is_none()
    };
    let shadow = RocrSession::get_current().filter(needs_shadow).and_then(|session| {
        // SAFETY: `queue` is live, has no producer yet, and was created with `error_forwarder`.
        let shadow = unsafe {
            session.create_shadow_queue(agent, backing_queue, error_forwarder.clone(), false)
        };
        shadow.inspect_err(|&status| report_unshadowed_queue(id, status)).ok()
    });
    shadow.unwrap_or_else(|| {
        // Without a record, nothing detects the queue's destruction, so leak the forwarder.
        std::mem::forget(error_forwarder);
        queue
    })
}

pub(crate) fn report_unshadowed_queue(id: u64, status: Status) {
    tracing::error!("plugins will not see queue {id}: {status}");
}

/// `hsa_amd_queue_create`.
unsafe extern "C-unwind" fn create_from_descriptors<const HAS_PLUGINS: bool>(
    agent: Agent,
    descriptors: *mut QueueDescriptor,
    count: u32,
) -> Status {
    // SAFETY: the entry's contract requires that `descriptors` is null or has `count` elements.
    unsafe {
        let status = if HAS_PLUGINS {
            create_shadows_from_descriptors(agent, descriptors, count)
        } else {
            AMD_QUEUE_CREATE.next()(agent, descriptors, count)
        };
        // ROCr leaves each `queue` unchanged if it rejects the whole call.
        if !descriptors.is_null() && ProcessContext::get().backend.find_agent(agent).is_some() {
            for index in 0..count as usize {
                queue_replacement::save_descriptor(agent, descriptors.add(index));
            }
        }
        status
    }
}

/// Lets ROCr create the queues, so that it alone validates and applies the descriptors.
///
/// # Safety
/// As for `hsa_amd_queue_create`.
unsafe fn create_shadows_from_descriptors(
    agent: Agent,
    descriptors: *mut QueueDescriptor,
    count: u32,
) -> Status {
    let descriptor_count = if descriptors.is_null() { 0 } else { count as usize };
    // SAFETY: `descriptors` has `descriptor_count` writable elements, and the application does not
    // have the new queues yet.
    unsafe {
        let supported = (0..descriptor_count)
            .map(|index| descriptors.add(index))
            .filter(|&descriptor| (*descriptor).version == QueueDescriptor::VERSION);
        let redirect_callback = |descriptor: *mut QueueDescriptor| {
            let QueueDescriptor { callback, callback_data, engine_type, queue, .. } =
                &mut *descriptor;
            let original = (*callback, *callback_data);
            let error_forwarder = (*engine_type == QueueDescriptor::COMPUTE).then(|| {
                let error_forwarder = QueueErrorForwarder::new(original.0, original.1);
                (*callback, *callback_data) =
                    QueueErrorForwarder::to_rocr_callback(error_forwarder.as_ref());
                error_forwarder
            });
            // ROCr leaves `queue` unchanged if it rejects the whole call.
            *queue = std::ptr::null_mut();
            (descriptor, original, error_forwarder)
        };
        let redirected: Vec<_> = supported.map(redirect_callback).collect();

        let (status, mut notifications) = DeferredNotifications::collect_during(|| {
            AMD_QUEUE_CREATE.next()(agent, descriptors, count)
        });
        if status == Status::SUCCESS && redirected.len() < descriptor_count {
            tracing::error!(
                "plugins will not see a queue whose descriptor is newer than this release of aqlhook"
            );
        }
        for (descriptor, original, error_forwarder) in redirected {
            let QueueDescriptor { callback, callback_data, queue, .. } = &mut *descriptor;
            (*callback, *callback_data) = original;
            if !queue.is_null() {
                let rocr_handle = *queue;
                *queue = error_forwarder.map_or(rocr_handle, |error_forwarder| {
                    shadow_for_plugins(agent, rocr_handle, error_forwarder)
                });
                notifications.mark_application_queue(rocr_handle, *queue);
            }
        }
        notifications.deliver_all();
        status
    }
}

unsafe extern "C-unwind" fn register_intercept_handler(
    queue: *mut HsaQueue,
    handler: Option<HandlerFn>,
    data: *mut c_void,
) -> Status {
    let Some(session) = RocrSession::get_current() else { return Status::NOT_INITIALIZED };
    let Some(handler) = handler else {
        return if data.addr() == PRESENCE_QUERY {
            PRESENCE_REPLY
        } else {
            Status::INVALID_ARGUMENT
        };
    };
    if queue.is_null() {
        return Status::INVALID_QUEUE;
    }
    match session
        .with_queue_record(queue, |record| {
            record.accepts_handlers.then(|| Arc::clone(&record.queue))
        })
        .flatten()
    {
        Some(shadow) => {
            // SAFETY: the entry's contract requires that `handler` accepts `data` for the queue's
            // lifetime.
            shadow.register_handler(unsafe { RegisteredHandler::new(handler, data) });
            Status::SUCCESS
        }
        // Tools use this call to detect intercept queues, so it must fail for a plain queue even if
        // that is shadowed.
        // SAFETY: `get_rocr_handle` returns a live queue, and the other arguments are unchanged.
        None => unsafe { INTERCEPT_REGISTER.next()(get_rocr_handle(queue), Some(handler), data) },
    }
}
