//! The hooks of counted queues: ROCr shares a few hardware queues, and returns a new handle for
//! each acquisition.
//!
//! Each such hardware queue gets one shadow queue, and each acquisition a proxy handle. Both queues
//! live until `hsa_shut_down`, so packets outlive the handle that they were submitted with.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use aqlhook::aql::HsaQueue;

use crate::api::entries::{COUNTED_ACQUIRE, COUNTED_RELEASE};
use crate::api::tables::ApiTables;
use crate::api::types::{Agent, ErrorCallback, Status};
use crate::hooks::get_rocr_handle;
use crate::hooks::queue_creation::report_unshadowed_queue;
use crate::memory::get_pointer_info;
use crate::queue::backing::{BackingQueue, find_doorbell_hardware_queue};
use crate::queue::counted::{AlignedBlock, CountedHandle, CountedTarget};
use crate::queue::error_forwarder::QueueErrorForwarder;
use crate::session::RocrSession;

pub(crate) fn install_hooks(tables: &ApiTables) {
    COUNTED_ACQUIRE.install_hook(tables, acquire_queue);
    COUNTED_RELEASE.install_hook(tables, release_queue);
}

/// Returns the proxy handle that the application receives instead of `rocr_handle`.
///
/// # Safety
/// `rocr_handle` has just been acquired with `error_forwarder`, under `acquire_lock`.
unsafe fn create_proxy_handle(
    session: &RocrSession,
    agent: Agent,
    rocr_handle: *mut HsaQueue,
    error_forwarder: Option<Arc<QueueErrorForwarder>>,
) -> Result<*mut HsaQueue, Status> {
    // SAFETY: `rocr_handle` is live, and the copy stays within the shadow queue's allocation.
    let (shadow, mut queue_copy) = unsafe {
        // The indices in ROCr's handle are a stale copy.
        let hardware = find_doorbell_hardware_queue((*rocr_handle).doorbell_signal)
            .ok_or(Status::INVALID_QUEUE)?;
        // Shared, because an earlier tool can acquire the same hardware queue.
        let backing_queue =
            BackingQueue { is_shared: true, is_owned: false, ..BackingQueue::new(hardware) };
        let shadow = match session.find_shadow_by_backing_queue(hardware) {
            Some(existing) => existing.handle,
            None => {
                session.create_shadow_queue(agent, backing_queue, error_forwarder.clone(), false)?
            }
        };
        // The struct's size differs between releases, so copy the rest of its allocation.
        let allocation = get_pointer_info(shadow as u64).ok_or(Status::INVALID_QUEUE)?;
        let block_count = (allocation.agent_base + allocation.size_in_bytes - shadow as u64)
            as usize
            / size_of::<AlignedBlock>();
        let mut queue_copy = Vec::<AlignedBlock>::with_capacity(block_count);
        ptr::copy_nonoverlapping(shadow.cast(), queue_copy.as_mut_ptr(), block_count);
        (shadow, queue_copy)
    };
    let proxy_handle = queue_copy.as_mut_ptr().cast::<HsaQueue>();
    let handle = CountedHandle {
        target: CountedTarget { shadow, rocr_handle },
        _queue_copy: queue_copy,
        _error_forwarder: error_forwarder,
    };
    session.counted_queues.handles.lock().insert(proxy_handle.addr(), handle);
    Ok(proxy_handle)
}

unsafe extern "C-unwind" fn acquire_queue(
    agent: Agent,
    queue_type: u32,
    priority: u32,
    callback: ErrorCallback,
    data: *mut c_void,
    flags: u64,
    queue: *mut *mut HsaQueue,
) -> Status {
    let Some(session) = RocrSession::get_current() else { return Status::NOT_INITIALIZED };
    let _acquire_guard = session.counted_queues.acquire_lock.lock();
    let error_forwarder = QueueErrorForwarder::new(callback, data);
    let (callback, data) = QueueErrorForwarder::to_rocr_callback(error_forwarder.as_ref());
    // SAFETY: the application's arguments are valid, and it does not have the new handle yet.
    unsafe {
        let status =
            COUNTED_ACQUIRE.next()(agent, queue_type, priority, callback, data, flags, queue);
        if status == Status::SUCCESS {
            match create_proxy_handle(&session, agent, *queue, error_forwarder.clone()) {
                Ok(proxy_handle) => *queue = proxy_handle,
                Err(status) => {
                    report_unshadowed_queue((**queue).id, status);
                    std::mem::forget(error_forwarder);
                }
            }
        }
        status
    }
}

unsafe extern "C-unwind" fn release_queue(queue: *mut HsaQueue) -> Status {
    let rocr_handle = get_rocr_handle(queue);
    if let Some(session) = RocrSession::get_current() {
        session.counted_queues.handles.lock().remove(&queue.addr());
    }
    // SAFETY: `rocr_handle` is the handle that ROCr returned for this acquisition.
    unsafe { COUNTED_RELEASE.next()(rocr_handle) }
}
