//! The queue that a shadow queue writes to. That is a hardware queue where possible, even if an
//! earlier tool has hooked queue creation.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use aqlhook::aql::{AmdSignal, HsaQueue, Marker, QueueType, Signal, SignalKind};

use crate::api::entries::{INTERCEPT_CREATE, QUEUE_CREATE, QUEUE_DESTROY, STORE_RELEASE};
use crate::api::tables::ApiTables;
use crate::api::types::{Agent, ErrorCallback, QueueCreateFn, Status};
use crate::queue::get_ring;

/// The arguments of `hsa_queue_create`.
#[derive(Clone, Copy)]
pub(crate) struct QueueCreateRequest {
    pub agent: Agent,
    pub size: u32,
    pub queue_type: u32,
    pub callback: (ErrorCallback, *mut c_void),
    pub segment_sizes: [u32; 2],
}

impl QueueCreateRequest {
    /// # Safety
    /// As for `hsa_queue_create`.
    pub unsafe fn create_queue(&self, create: QueueCreateFn, queue: *mut *mut HsaQueue) -> Status {
        let Self { agent, size, queue_type, callback: (callback, data), .. } = *self;
        let [private_size, group_size] = self.segment_sizes;
        // SAFETY: the fields of `self` and `queue` meet the contract of `hsa_queue_create`.
        unsafe { create(agent, size, queue_type, callback, data, private_size, group_size, queue) }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct BackingQueue {
    /// The handle that ROCr and earlier tools use for this queue.
    pub handle: *mut HsaQueue,
    /// The queue whose ring and indices the shadow queue writes.
    pub ring_queue: *mut HsaQueue,
    /// Whether other producers may write that ring too.
    pub is_shared: bool,
    /// Whether this queue is destroyed with its shadow queue.
    pub is_owned: bool,
}

// SAFETY: the raw pointers are ROCr queue handles, which any thread may use.
unsafe impl Send for BackingQueue {}

impl BackingQueue {
    /// # Safety
    /// `queue` is a live queue.
    pub unsafe fn new(queue: *mut HsaQueue) -> Self {
        // SAFETY: `queue` is live, and `queue_type` never changes.
        let is_shared = unsafe { (*queue).queue_type } == QueueType::COOPERATIVE;
        Self { handle: queue, ring_queue: queue, is_shared, is_owned: true }
    }

    /// False for one of ROCr's intercept queues.
    ///
    /// # Safety
    /// The queue is live.
    pub unsafe fn is_hardware(&self) -> bool {
        // SAFETY: `ring_queue` is live, and so is its doorbell signal.
        unsafe { find_doorbell_hardware_queue((*self.ring_queue).doorbell_signal).is_some() }
    }

    /// # Safety
    /// Nothing uses the queue any more.
    pub unsafe fn release(self) {
        if self.is_owned {
            // SAFETY: `self` owns `handle`, and nothing uses the queue any more.
            let _ = unsafe { QUEUE_DESTROY.next()(self.handle) };
        }
    }
}

/// Returns the hardware queue whose doorbell is `signal`.
///
/// # Safety
/// `signal` is live, or null.
#[inline]
pub(crate) unsafe fn find_doorbell_hardware_queue(signal: Signal) -> Option<*mut HsaQueue> {
    let signal = ptr::NonNull::new(signal.0 as *mut AmdSignal)?.as_ptr();
    // SAFETY: `signal` is live, and `kind` and `queue_ptr` never change.
    unsafe {
        matches!((*signal).kind, SignalKind::DOORBELL | SignalKind::LEGACY_DOORBELL)
            .then(|| (*signal).queue_ptr as *mut HsaQueue)
            .filter(|queue| !queue.is_null())
    }
}

/// Creates the backing queue for a call to `hsa_amd_queue_intercept_create`.
///
/// # Safety
/// As for `hsa_queue_create`.
pub(crate) unsafe fn create_backing_queue(
    tables: &ApiTables,
    request: &QueueCreateRequest,
) -> Result<BackingQueue, Status> {
    let mut queue = ptr::null_mut();
    // SAFETY: `request` is valid for `hsa_queue_create`, and `queue` is used only after a
    // successful creation.
    unsafe {
        if tables.is_rocr_function(QUEUE_CREATE.next() as usize) {
            return request
                .create_queue(QUEUE_CREATE.next(), &mut queue)
                .ok()
                .map(|()| BackingQueue::new(queue));
        }
        // An earlier tool has hooked `hsa_queue_create`, and would treat the queue as the
        // application's. The only other way to create a queue is ROCr's intercept queue.
        request.create_queue(INTERCEPT_CREATE.next(), &mut queue).ok()?;
        // ROCr's intercept queue copies the indices of a cooperative queue that is in use, but
        // reads from slot 0.
        let ring = get_ring(queue);
        ring.read_index().store(0, Ordering::Relaxed);
        ring.write_index().store(0, Ordering::Relaxed);
        let has_no_handler = tables.is_rocr_function(INTERCEPT_CREATE.next() as usize);
        let inner = (has_no_handler && tables.has_markers())
            .then(|| find_wrapped_hardware_queue(queue))
            .flatten();
        let outer = BackingQueue::new(queue);
        // Destroying ROCr's intercept queue deletes a cooperative queue that others still use, so
        // that intercept queue is leaked.
        Ok(match (outer.is_shared, inner) {
            (true, Some(inner)) => BackingQueue::new(inner),
            (true, None) => BackingQueue { is_owned: false, ..outer },
            (false, _) => BackingQueue { ring_queue: inner.unwrap_or(queue), ..outer },
        })
    }
}

/// Returns the hardware queue inside a ROCr intercept queue, which passes it to a marker's
/// callback.
///
/// # Safety
/// `queue` is a new intercept queue, on a runtime that supports markers.
unsafe fn find_wrapped_hardware_queue(queue: *mut HsaQueue) -> Option<*mut HsaQueue> {
    unsafe extern "C-unwind" fn store_hardware_queue(
        marker: *const Marker,
        inner: *mut HsaQueue,
        _: u64,
    ) {
        // SAFETY: `user_data[0]` points to the boxed `result`, which is not freed before this
        // store.
        unsafe { &*((*marker).user_data[0] as *const AtomicPtr<HsaQueue>) }
            .store(inner, Ordering::Release);
    }
    let result = Box::new(AtomicPtr::<HsaQueue>::default());
    let marker =
        Marker::new(Some(store_hardware_queue), [ptr::from_ref(&*result) as u64, 0, 0, 0, 0, 0]);
    // SAFETY: `queue` is new, so its ring is empty and has no other producer.
    unsafe {
        let ring = get_ring(queue);
        let id = ring.write_index().fetch_add(1, Ordering::Relaxed);
        ring.slot(id).publish(&marker.into());
        STORE_RELEASE.next()((*queue).doorbell_signal, id as i64);
    }
    let inner = Some(result.load(Ordering::Acquire)).filter(|inner| !inner.is_null());
    if inner.is_none() {
        // Inside a handler, ROCr defers the doorbell to its async thread, which writes `result`
        // later.
        Box::leak(result);
    }
    inner
}
