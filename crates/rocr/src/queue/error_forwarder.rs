//! Forwards a queue's errors to the plugins, and to the application's callback with the shadow
//! queue's handle.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, OnceLock};

use aqlhook::abi::{EVENT_QUEUE_ERROR, RawQueue};
use aqlhook::aql::HsaQueue;
use aqlhook::host::OwnedEvent;

use crate::api::entries::STATUS_STRING;
use crate::api::types::{ErrorCallback, Status};
use crate::process::ProcessContext;

pub(crate) struct QueueErrorForwarder {
    callback: ErrorCallback,
    data: AtomicPtr<c_void>,
    pub shadow: OnceLock<Arc<RawQueue>>,
}

impl QueueErrorForwarder {
    /// Returns `None` if there is no `callback` and no plugin, so that ROCr's default handler runs.
    pub fn new(callback: ErrorCallback, data: *mut c_void) -> Option<Arc<Self>> {
        let is_needed = callback.is_some() || ProcessContext::get().needs.is_some();
        is_needed.then(|| Arc::new(Self { callback, data: data.into(), shadow: OnceLock::new() }))
    }

    /// Whether clr, the runtime of HIP and OpenCL, created the queue. It passes a callback of its own.
    pub fn is_from_clr(&self) -> bool {
        let Some(callback) = self.callback else { return false };
        // Not `dladdr`, which takes the loader's lock.
        let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
        String::from_utf8_lossy(&maps).lines().any(|line| {
            let parse = |digits| usize::from_str_radix(digits, 16).unwrap_or(0);
            let mut bounds = line.splitn(3, ['-', ' ']).map(parse);
            let range = bounds.next().unwrap_or(0)..bounds.next().unwrap_or(0);
            range.contains(&(callback as usize))
                && ["/libamdhip64", "/libamdocl"].iter().any(|name| line.contains(name))
        })
    }

    /// Returns the callback and data to pass to ROCr. `forwarder` must outlive the backing queue.
    pub fn to_rocr_callback(forwarder: Option<&Arc<Self>>) -> (ErrorCallback, *mut c_void) {
        forwarder.map_or((None, ptr::null_mut()), |forwarder| {
            (Some(handle_queue_error), Arc::as_ptr(forwarder).cast_mut().cast())
        })
    }
}

unsafe extern "C-unwind" fn handle_queue_error(
    status: Status,
    mut source: *mut HsaQueue,
    forwarder: *mut c_void,
) {
    // SAFETY: the pointer is from `to_rocr_callback`, whose forwarder outlives the backing queue.
    let (forwarder, process) =
        (unsafe { &*forwarder.cast::<QueueErrorForwarder>() }, ProcessContext::get());
    if let Some(shadow) = forwarder.shadow.get() {
        source = shadow.handle;
        let mut event = OwnedEvent::for_queue(EVENT_QUEUE_ERROR, shadow);
        event.raw.code = status.0;
        process.plugins.broadcast_event(event);
        // The application's callback usually aborts, so deliver the event first.
        process.plugins.flush_callbacks();
    }
    match forwarder.callback {
        // SAFETY: these are the application's own callback and data.
        Some(callback) => unsafe {
            callback(status, source, forwarder.data.load(Ordering::Relaxed))
        },
        None => abort_on_queue_error(status, source),
    }
}

/// Reimplements ROCr's default handler, which is not exported.
fn abort_on_queue_error(status: Status, queue: *mut HsaQueue) {
    if std::env::var_os("HSA_ENABLE_QUEUE_FAULT_MESSAGE").is_none_or(|value| value != "0") {
        let mut text = c"unknown error".as_ptr();
        // SAFETY: ROCr points `text` at a static C string, or leaves it unchanged.
        let text = unsafe {
            let _ = STATUS_STRING.next()(status, &mut text);
            CStr::from_ptr(text).to_string_lossy()
        };
        tracing::error!(
            "queue {queue:p} has stopped, and the program has no error callback: {text}"
        );
        std::process::abort();
    }
}
