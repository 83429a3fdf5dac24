//! Creates and owns the ROCr objects of one shadow queue.
//!
//! The application receives a soft queue. That is a valid ROCr object, so the index functions need
//! no hook, and unknown table entries receive a valid queue. Where creating a soft queue would
//! abort the process, an inactivated ROCr intercept queue has the same role.

use std::ptr;
use std::sync::{Arc, Once};

use aqlhook::abi::{NEEDS_COMPLETION, RawQueue};
use aqlhook::aql::{AmdQueue, HsaQueue, QueueType, Signal};
use aqlhook::backend::HardwareQueue;
use aqlhook::queue::{ShadowQueue, ShadowQueueConfig};

use crate::api::entries::{
    INTERCEPT_CREATE, QUEUE_DESTROY, QUEUE_INACTIVATE, SET_PROFILER_ENABLED, SOFT_QUEUE_CREATE,
    STORE_RELEASE,
};
use crate::api::tables::ApiTables;
use crate::api::types::{Agent, Region, Status};
use crate::memory::get_pointer_info;
use crate::process::ProcessContext;
use crate::queue::backing::BackingQueue;
use crate::queue::error_forwarder::QueueErrorForwarder;
use crate::queue::get_ring;
use crate::queue::signal_proxy::SignalProxy;
use crate::signal::doorbell_table::Doorbell;
use crate::signal::watcher::OwnedSignal;

/// Enough that callbacks which run each millisecond keep up with a small ring.
const MIN_TRACKED_PACKETS: usize = 4096;

pub(crate) struct ShadowQueueRecord {
    pub queue: Arc<ShadowQueue>,
    /// The handle that the application has.
    pub shadow_handle: *mut HsaQueue,
    pub backing_queue: BackingQueue,
    pub signal_proxy: Option<Arc<SignalProxy>>,
    pub doorbell: Doorbell,
    pub wake_up_signal: Arc<OwnedSignal>,
    /// Whether the queue came from `hsa_amd_queue_intercept_create`.
    pub accepts_handlers: bool,
    pub error_forwarder: Option<Arc<QueueErrorForwarder>>,
}

// SAFETY: the raw pointers are ROCr queue handles, which any thread may use.
unsafe impl Send for ShadowQueueRecord {}

impl ShadowQueueRecord {
    /// # Safety
    /// `backing_queue` is a live queue of `agent`, which only this shadow writes, unless it is shared.
    pub unsafe fn new(
        tables: &ApiTables,
        agent: Agent,
        backing_queue: BackingQueue,
        process: &ProcessContext,
        handlers_take_batches: bool,
    ) -> Result<Self, Status> {
        let agent = process.backend.find_agent(agent).ok_or(Status::INVALID_AGENT)?;
        let region = process.backend.get_kernarg_region(agent).ok_or(Status::NOT_INITIALIZED)?;
        let (mut doorbell, wake_up_signal) = (Doorbell::new()?, OwnedSignal::new()?);
        // SAFETY: `backing_queue` is live. Both queues live until `free`, which follows
        // `ShadowQueue::destroy`. As under ROCr, a marker's producer guarantees that its handler is
        // valid.
        let (shadow_handle, queue, signal_proxy) = unsafe {
            let ring_queue = backing_queue.ring_queue;
            let shadow_handle = create_shadow_handle(
                tables,
                Agent(agent.handle),
                region,
                ring_queue,
                doorbell.signal.handle(),
            )?;
            let needs_timestamps = process.has_need(NEEDS_COMPLETION);
            if needs_timestamps {
                let _ = SET_PROFILER_ENABLED.next()(backing_queue.handle, 1);
            }
            if !backing_queue.is_hardware() {
                warn_about_nested_intercept_queue();
            }
            let signal_proxy = (needs_timestamps && !backing_queue.is_hardware())
                .then(|| SignalProxy::install(ring_queue));
            if !backing_queue.is_owned {
                // The backing queue outlives this record, and handlers cannot be unregistered.
                std::mem::forget(signal_proxy.clone());
            }
            let HsaQueue { id, size, base_address, .. } = *ring_queue;
            // Query ROCr, because `HSA_ALLOCATE_QUEUE_DEV_MEM` can override the creation flags.
            let is_in_device_memory = [base_address, ring_queue as u64]
                .into_iter()
                .any(|address| is_device_memory(address, process));
            tracing::debug!(
                queue_id = id,
                ring_memory = if is_in_device_memory { "device" } else { "host" },
                is_hardware = backing_queue.is_hardware(),
                is_shared = backing_queue.is_shared,
                "found the backing queue"
            );
            let hardware = HardwareQueue {
                ring: get_ring(ring_queue),
                handle: ring_queue,
                doorbell: (*ring_queue).doorbell_signal,
                store_signal: STORE_RELEASE.next(),
                is_shared: backing_queue.is_shared,
                is_in_device_memory,
            };
            let config = ShadowQueueConfig {
                shadow_ring: get_ring(shadow_handle),
                hardware,
                wake_up_signal: wake_up_signal.handle(),
                shared_state: Arc::clone(&process.plugins.shared_state),
                raw_queue: RawQueue::new(shadow_handle, id, size, agent),
                // Twice the ring size, so that only slow callbacks can exhaust the records.
                max_tracked_packets: MIN_TRACKED_PACKETS.max(2 * size as usize),
                handlers_take_batches,
            };
            (shadow_handle, ShadowQueue::new(config), signal_proxy)
        };
        doorbell.bind_queue(&queue);
        Ok(Self {
            queue,
            shadow_handle,
            backing_queue,
            signal_proxy,
            doorbell,
            wake_up_signal,
            accepts_handlers: false,
            error_forwarder: None,
        })
    }

    /// Frees `shadow_handle`, the doorbell and the wake-up signal.
    ///
    /// # Safety
    /// `queue` has been destroyed, and so has the backing queue, which may reference these objects.
    pub unsafe fn free(self) {
        // SAFETY: both queues have been destroyed, so nothing references `shadow_handle`.
        let _ = unsafe { QUEUE_DESTROY.next()(self.shadow_handle) };
    }
}

fn warn_about_nested_intercept_queue() {
    static REPORT_ONCE: Once = Once::new();
    REPORT_ONCE.call_once(|| {
        tracing::warn!(
            "a tool was loaded before aqlhook, so packets also pass through ROCr's intercept queue, which has known bugs, and kernel times and packet ids may be wrong; use `aqlhook run`, or list aqlhook first"
        );
    });
}

fn is_device_memory(address: u64, process: &ProcessContext) -> bool {
    get_pointer_info(address)
        .is_some_and(|info| process.backend.find_agent(Agent(info.agent_owner)).is_some())
}

/// Creates the application's handle as a copy of `ring_queue` with its own ring and doorbell,
/// because HIP and kernels read the id, the apertures and the properties from that handle.
///
/// # Safety
/// `ring_queue` is a live queue.
unsafe fn create_shadow_handle(
    tables: &ApiTables,
    agent: Agent,
    region: Region,
    ring_queue: *mut HsaQueue,
    doorbell_signal: Signal,
) -> Result<*mut HsaQueue, Status> {
    // SAFETY: every ROCr queue is an `AmdQueue`, and no other thread has `shadow_handle` yet.
    unsafe {
        let (original, mut shadow_handle) =
            (ring_queue.cast::<AmdQueue>().read_volatile(), ptr::null_mut());
        let (HsaQueue { size, features, .. }, queue_type) =
            (original.hsa_queue, QueueType::MULTI.0);
        if tables.may_abort_in_soft_queue_create() {
            // An intercept queue also keeps its own indices and ring in host memory. Inactivating
            // it returns its hardware queue to the driver, and its doorbell is replaced below.
            let no_data = ptr::null_mut();
            INTERCEPT_CREATE.next()(
                agent,
                size,
                queue_type,
                None,
                no_data,
                0,
                0,
                &mut shadow_handle,
            )
            .ok()?;
            let _ = QUEUE_INACTIVATE.next()(shadow_handle);
        } else {
            let create = SOFT_QUEUE_CREATE.next();
            create(region, size, queue_type, features, doorbell_signal, &mut shadow_handle).ok()?;
        }
        let hsa_queue = HsaQueue {
            base_address: (*shadow_handle).base_address,
            doorbell_signal,
            ..original.hsa_queue
        };
        shadow_handle.cast::<AmdQueue>().write(AmdQueue {
            hsa_queue,
            write_dispatch_id: 0,
            read_dispatch_id: 0,
            ..original
        });
        Ok(shadow_handle)
    }
}
