//! The table of counted queue handles, which `hooks::counted_queues` fills.

use std::collections::HashMap;
use std::sync::Arc;

use aqlhook::aql::HsaQueue;
use aqlhook::sync::Mutex;

use crate::queue::error_forwarder::QueueErrorForwarder;

#[derive(Default)]
pub(crate) struct CountedQueues {
    /// A hardware queue keeps the error callback of the call that created it, so this lock ensures
    /// that the same call creates its shadow queue.
    pub acquire_lock: Mutex<()>,
    /// By the address of the proxy handle that the application has.
    pub handles: Mutex<HashMap<usize, CountedHandle>>,
}

pub(crate) struct CountedHandle {
    pub target: CountedTarget,
    /// A copy of the shadow queue's struct. ROCr finds the soft queue through a pointer at its end.
    pub _queue_copy: Vec<AlignedBlock>,
    pub _error_forwarder: Option<Arc<QueueErrorForwarder>>,
}

/// The queues that a proxy handle refers to.
#[derive(Clone, Copy)]
pub(crate) struct CountedTarget {
    pub shadow: *mut HsaQueue,
    /// The handle that ROCr returned.
    pub rocr_handle: *mut HsaQueue,
}

// SAFETY: the raw pointers are ROCr queue handles, which any thread may use.
unsafe impl Send for CountedTarget {}

#[repr(C, align(64))]
pub(crate) struct AlignedBlock(std::mem::MaybeUninit<[u8; 64]>);

impl CountedQueues {
    pub fn find_target(&self, queue: *const HsaQueue) -> Option<CountedTarget> {
        self.handles.lock().get(&queue.addr()).map(|handle| handle.target)
    }
}
