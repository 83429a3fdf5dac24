//! The hooks of external semaphores. The driver orders a semaphore operation after the packets in
//! the hardware queue, so the shadow queue must forward its packets first.

use std::sync::Arc;

use aqlhook::aql::HsaQueue;
use aqlhook::hsa::ExternalSemaphore;

use crate::api::entries::{SIGNAL_SEMAPHORE, WAIT_SEMAPHORE};
use crate::api::tables::ApiTables;
use crate::api::types::Status;
use crate::hooks::get_rocr_handle;
use crate::session::RocrSession;

pub(crate) fn install_hooks(tables: &ApiTables) {
    SIGNAL_SEMAPHORE.install_hook(tables, enqueue_semaphore_operation::<true>);
    WAIT_SEMAPHORE.install_hook(tables, enqueue_semaphore_operation::<false>);
}

unsafe extern "C-unwind" fn enqueue_semaphore_operation<const IS_SIGNAL: bool>(
    queue: *mut HsaQueue,
    semaphore: ExternalSemaphore,
    value: u64,
) -> Status {
    let shadow = RocrSession::get_current()
        .and_then(|session| session.with_queue_record(queue, |record| Arc::clone(&record.queue)));
    // SAFETY: the application does not destroy a queue that it uses.
    if let Some(shadow) = shadow.filter(|shadow| !unsafe { shadow.wait_until_forwarded() }) {
        tracing::error!(
            "refused an external semaphore on queue {}: earlier packets have not reached hardware, and a handler or callback cannot wait longer",
            shadow.raw_queue().id
        );
        return Status::OUT_OF_RESOURCES;
    }
    let entry = if IS_SIGNAL { &SIGNAL_SEMAPHORE } else { &WAIT_SEMAPHORE };
    // SAFETY: `get_rocr_handle` returns a live queue, and the other arguments are unchanged.
    unsafe { entry.next()(get_rocr_handle(queue), semaphore, value) }
}
