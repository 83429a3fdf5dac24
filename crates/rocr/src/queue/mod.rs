//! The ROCr objects of one shadow queue: the handle that the application receives, the backing
//! queue that it forwards to, and the forwarding of errors and completions. The hooks that create
//! and destroy queues are in [`hooks`](crate::hooks).

pub(crate) mod backing;
pub(crate) mod counted;
pub(crate) mod error_forwarder;
pub(crate) mod record;
pub(crate) mod signal_proxy;

use aqlhook::aql::{AmdQueue, HsaQueue};
use aqlhook::backend::RingView;

/// # Safety
/// `queue` is a ROCr queue that outlives every use of the returned view.
pub(crate) unsafe fn get_ring(queue: *mut HsaQueue) -> RingView {
    let queue = queue.cast::<AmdQueue>();
    // SAFETY: every ROCr queue is an `AmdQueue`, and `queue` outlives the view.
    unsafe {
        let HsaQueue { base_address, size, .. } = (*queue).hsa_queue;
        let (write_index, read_index) =
            (&raw const (*queue).write_dispatch_id, &raw const (*queue).read_dispatch_id);
        RingView::new(base_address as *const _, size, write_index.cast(), read_index.cast())
    }
}
