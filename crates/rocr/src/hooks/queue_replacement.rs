//! Preserves a queue's descriptor when a tool replaces that queue with an intercept queue.
//!
//! rocprofiler-sdk forwards `hsa_amd_queue_create`, destroys each new queue, and calls
//! `hsa_amd_queue_intercept_create` on the same thread. That function has no parameter for the
//! priority, the CU mask or the flags, so they come from the descriptor of the destroyed queue.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering;
use std::{ptr, slice};

use aqlhook::aql::{HsaQueue, Packet};
use aqlhook::hsa::{Agent, QueueDescriptor, Status};
use aqlhook::sync::{ignore_poison, thread_cell};
use zerocopy::{FromBytes, IntoBytes, transmute};

use crate::api::entries::AMD_QUEUE_CREATE;
use crate::queue::backing::QueueCreateRequest;
use crate::queue::get_ring;

/// Covers 1,024 compute units. ROCr ignores the bits past a GPU's last one.
const MAX_CU_MASK_WORDS: usize = 32;

/// The descriptor of each live compute queue from `hsa_amd_queue_create`, by the queue's address.
static DESCRIPTORS: Mutex<BTreeMap<usize, SavedDescriptor>> = Mutex::new(BTreeMap::new());

thread_cell! {
    /// Set while this thread's last queue operation is the destruction of an unused queue.
    fn destroyed_descriptor() -> Option<SavedDescriptor> = None;
}

/// [`QueueDescriptor::engine`] of a compute queue.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
struct ComputeParameters {
    cu_mask_address: usize,
    queue_type: u32,
    private_segment_size: u32,
    cu_mask_bit_count: u32,
    reserved: [u32; 3],
}

/// A descriptor with its own copy of the CU mask.
#[derive(Clone, Copy)]
pub(crate) struct SavedDescriptor {
    agent: Agent,
    descriptor: QueueDescriptor,
    cu_mask: [u32; MAX_CU_MASK_WORDS],
}

// SAFETY: the pointers in `descriptor` are only compared or overwritten, never dereferenced.
unsafe impl Send for SavedDescriptor {}

impl SavedDescriptor {
    /// Whether `request` has every value that both forms of creation can express.
    fn matches_request(&self, request: &QueueCreateRequest) -> bool {
        let QueueDescriptor { queue_size_bytes, callback, callback_data, engine, .. } =
            self.descriptor;
        let parameters: ComputeParameters = transmute!(engine);
        let (requested_callback, requested_data) = request.callback;
        self.agent == request.agent
            && queue_size_bytes as usize == request.size as usize * size_of::<Packet>()
            && parameters.queue_type == request.queue_type
            && parameters.private_segment_size == request.segment_sizes[0]
            && callback.map(|function| function as usize)
                == requested_callback.map(|function| function as usize)
            && callback_data == requested_data
    }

    /// Creates a hardware queue from this descriptor, with the error callback of `request`.
    ///
    /// # Safety
    /// That callback and its data stay valid until the queue is destroyed.
    pub unsafe fn create_queue(
        &self,
        request: &QueueCreateRequest,
    ) -> Result<*mut HsaQueue, Status> {
        let mut parameters: ComputeParameters = transmute!(self.descriptor.engine);
        if parameters.cu_mask_address != 0 {
            parameters.cu_mask_address = self.cu_mask.as_ptr().expose_provenance();
            parameters.cu_mask_bit_count =
                parameters.cu_mask_bit_count.min(MAX_CU_MASK_WORDS as u32 * u32::BITS);
        }
        let (callback, callback_data) = request.callback;
        let (engine, queue) = (transmute!(parameters), ptr::null_mut());
        let mut descriptor =
            QueueDescriptor { callback, callback_data, queue, engine, ..self.descriptor };
        // SAFETY: ROCr has accepted this descriptor before, and `self.cu_mask` outlives the call.
        unsafe { AMD_QUEUE_CREATE.next()(self.agent, &mut descriptor, 1) }.ok()?;
        Ok(descriptor.queue)
    }
}

/// Drops the descriptors of queues that `hsa_shut_down` has freed.
pub(crate) fn clear_descriptors() {
    ignore_poison(DESCRIPTORS.lock()).clear();
}

/// # Safety
/// `hsa_amd_queue_create` has just set the `queue` of `descriptor`, to null if it failed.
pub(crate) unsafe fn save_descriptor(agent: Agent, descriptor: *const QueueDescriptor) {
    // SAFETY: every version of the descriptor starts with `version`, which determines the rest.
    let descriptor = unsafe {
        if (*descriptor).version != QueueDescriptor::VERSION {
            return;
        }
        *descriptor
    };
    if descriptor.queue.is_null() || descriptor.engine_type != QueueDescriptor::COMPUTE {
        return;
    }
    let parameters: ComputeParameters = transmute!(descriptor.engine);
    let mut cu_mask = [0; MAX_CU_MASK_WORDS];
    if parameters.cu_mask_address != 0 {
        let word_count = parameters.cu_mask_bit_count.div_ceil(u32::BITS) as usize;
        let word_count = word_count.min(MAX_CU_MASK_WORDS);
        let words = ptr::with_exposed_provenance(parameters.cu_mask_address);
        // SAFETY: ROCr has just read `cu_mask_bit_count` bits at that address.
        cu_mask[..word_count].copy_from_slice(unsafe { slice::from_raw_parts(words, word_count) });
    }
    let saved = SavedDescriptor { agent, descriptor, cu_mask };
    ignore_poison(DESCRIPTORS.lock()).insert(descriptor.queue.addr(), saved);
}

/// # Safety
/// `queue` is about to be passed to `hsa_queue_destroy`, and has not been destroyed before.
pub(crate) unsafe fn record_destruction(queue: *mut HsaQueue) {
    let saved = ignore_poison(DESCRIPTORS.lock()).remove(&queue.addr());
    // A tool replaces a queue before the application can write a packet to it.
    // SAFETY: a queue with a saved descriptor is a live compute queue.
    let is_unused = || unsafe { get_ring(queue) }.write_index().load(Ordering::Relaxed) == 0;
    destroyed_descriptor().set(saved.filter(|_| is_unused()));
}

/// Returns the descriptor of the queue that this thread has just destroyed, if it matches
/// `request`.
pub(crate) fn take_descriptor(request: &QueueCreateRequest) -> Option<SavedDescriptor> {
    destroyed_descriptor().take().filter(|saved| saved.matches_request(request))
}
