//! A simulated shadow queue, with the controls of the application, the tools and the hardware.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::handler::{self, OwnedHandlerClosure};
use super::hardware_queue::{SimulatedHardwareQueue, assert_no_foreign_marker};
use super::ring_memory::RingMemory;
use super::{Fault, FiredMarker, Gpu, QueueOptions, Received, Switch, Writer};
use crate::abi::{self, RawQueue};
use crate::aql::{HsaQueue, Packet, QueueType, Signal};
use crate::backend::{Backend, IDLE_SIGNAL_VALUE, JobTiming, RingView};
use crate::chain::PluginStage;
use crate::host::OwnedEvent;
use crate::queue::{ShadowQueue, ShadowQueueConfig};
use crate::registry::PluginState;
use crate::sync::atomic::Ordering;
use crate::sync::ignore_poison;
use crate::{Origin, Rewriter};

/// A shadow queue and its hardware queue. Any number of threads may share it.
pub struct Queue {
    gpu: Gpu,
    shadow: Arc<ShadowQueue>,
    ring: RingView,
    hardware: Arc<SimulatedHardwareQueue>,
    wake_up_signal: Signal,
    resources: Arc<ShadowQueueResources>,
}

/// The memory that the shadow queue refers to until it is destroyed.
struct ShadowQueueResources {
    hsa_queue: HsaQueue,
    memory: RingMemory,
    handler_closures: Mutex<Vec<OwnedHandlerClosure>>,
}

/// The shadow ring has too few free slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the shadow ring is full")]
pub struct Full;

/// A reserved slot of the shadow ring. It blocks later slots until it is published.
#[must_use]
pub struct Reserved<'a> {
    queue: &'a Queue,
    index: u64,
}

impl Reserved<'_> {
    /// The application's index of the packet.
    pub fn index(&self) -> u64 {
        self.index
    }

    /// Writes the packet, without ringing the doorbell.
    ///
    /// # Panics
    /// If it is a marker that did not come from [`marker`](super::marker).
    #[inline]
    pub fn publish(self, packet: impl Into<Packet>) {
        let packet = packet.into();
        assert_no_foreign_marker(&packet);
        // SAFETY: this is the slot's only `Reserved`, and `reserve_slots` checked that it is free.
        unsafe { self.queue.ring.slot(self.index).publish(&packet) };
    }
}

/// The application's side.
impl Queue {
    pub(super) fn new(gpu: Gpu, options: QueueOptions) -> Self {
        let backend = &gpu.backend;
        let id = options.id.unwrap_or_else(|| backend.allocate_queue_id());
        let wake_up_signal = backend.create_signal(IDLE_SIGNAL_VALUE);
        let hardware = Arc::new(SimulatedHardwareQueue::new(id, options, wake_up_signal));
        let memory = RingMemory::new(options.slots);
        let queue_type = if options.shared { QueueType::COOPERATIVE } else { QueueType::MULTI };
        let hsa_queue = HsaQueue { queue_type, ..memory.to_hsa_queue(id) };
        let resources = Arc::new(ShadowQueueResources {
            hsa_queue,
            memory,
            handler_closures: Mutex::default(),
        });
        let handle = std::ptr::from_ref(&resources.hsa_queue).cast_mut();
        let raw_queue =
            RawQueue::new(handle, id, options.slots, &backend.agents()[options.agent as usize]);
        // SAFETY: `destroy` keeps both rings alive until the shadow queue releases them, and every
        // publishing path calls `assert_no_foreign_marker`.
        let (ring, shadow) = unsafe {
            let config = ShadowQueueConfig {
                shadow_ring: resources.memory.as_ring(),
                hardware: hardware.to_hardware_queue(),
                wake_up_signal,
                shared_state: Arc::clone(&gpu.plugins.shared_state),
                raw_queue: Arc::clone(&raw_queue),
                handlers_take_batches: options.handlers_take_batches,
                max_tracked_packets: 2 * options.slots as usize,
            };
            (config.shadow_ring, ShadowQueue::new(config))
        };
        backend.watch_signal(wake_up_signal, shadow.wake_up_job());
        backend.add_queue(&hardware, &shadow);
        gpu.plugins.attach_queue(&shadow);
        let plugins = Arc::downgrade(&gpu.plugins);
        hardware.lock_state().on_fault = Some(Box::new(move |fault| {
            let event = create_queue_error_event(&raw_queue, fault.status());
            if let Some(plugins) = plugins.upgrade() {
                plugins.broadcast_event(event);
            }
        }));
        Self { gpu, shadow, ring, hardware, wake_up_signal, resources }
    }

    /// `hsa_queue_t::id`.
    pub fn id(&self) -> u64 {
        self.resources.hsa_queue.id
    }

    /// Publishes packets with one doorbell, or one per ring size. If the ring is full, runs the GPU
    /// until it is idle.
    ///
    /// # Panics
    /// If the ring is still full after that. Threads that share a queue use [`Self::try_submit`].
    pub fn submit<P: Into<Packet>>(&self, packets: impl IntoIterator<Item = P>) {
        let packets: Vec<Packet> = packets.into_iter().map(Into::into).collect();
        for chunk in packets.chunks(self.ring.size() as usize) {
            self.try_submit(chunk)
                .or_else(|Full| {
                    self.gpu.backend.run_until_idle();
                    self.try_submit(chunk)
                })
                .expect("the GPU cannot make room for more packets");
        }
    }

    /// Publishes packets with one doorbell, if all of them fit.
    #[inline]
    pub fn try_submit(&self, packets: &[Packet]) -> Result<(), Full> {
        let last =
            self.publish_packets(packets, |indices| self.shadow.record_reservation(indices))?;
        self.shadow.ring_doorbell(last);
        Ok(())
    }

    /// Like [`Self::try_submit`], with the thread and time of `origin` for the doorbell.
    #[inline]
    pub fn try_submit_from(&self, origin: Origin, packets: &[Packet]) -> Result<(), Full> {
        let origin = crate::registry::Origin { thread: origin.thread, time: origin.time };
        let record = |indices| self.shadow.record_reservation_by(|| origin.thread, indices);
        let last = self.publish_packets(packets, record)?;
        self.shadow.ring_doorbell_with_origin(origin, last);
        Ok(())
    }

    /// Returns the index of the last packet.
    #[inline]
    fn publish_packets(
        &self,
        packets: &[Packet],
        record_reservation: impl FnOnce(Range<u64>),
    ) -> Result<u64, Full> {
        let first = self.reserve_slots(packets.len() as u64)?;
        record_reservation(first..first + packets.len() as u64);
        for (index, packet) in (first..).zip(packets) {
            Reserved { queue: self, index }.publish(*packet);
        }
        Ok((first + packets.len() as u64).saturating_sub(1))
    }

    /// Reserves the next slot.
    pub fn reserve(&self) -> Result<Reserved<'_>, Full> {
        let slot = self.reserve_from_device()?;
        self.shadow.record_reservation(slot.index..slot.index + 1);
        Ok(slot)
    }

    /// Reserves the next slot as a kernel would. Its packet gets the thread of its doorbell.
    pub fn reserve_from_device(&self) -> Result<Reserved<'_>, Full> {
        Ok(Reserved { queue: self, index: self.reserve_slots(1)? })
    }

    #[inline]
    fn reserve_slots(&self, count: u64) -> Result<u64, Full> {
        let index_limit = self.read_index() + self.ring.size();
        let reserve = |first| (first + count <= index_limit).then_some(first + count);
        self.ring
            .write_index()
            .try_update(Ordering::Relaxed, Ordering::Relaxed, reserve)
            .map_err(|_| Full)
    }

    /// Rings the doorbell from this thread, with the index of a packet that it has published.
    pub fn ring_for(&self, index: u64) {
        self.shadow.ring_doorbell(index);
    }

    /// Rings the doorbell from this thread, for the last slot that has been reserved.
    #[inline]
    pub fn ring(&self) {
        self.shadow.ring_doorbell(u64::MAX);
    }

    /// Rings the doorbell as a kernel would. A worker drains the queue at the next step.
    pub fn ring_from_device(&self) {
        self.shadow.device_doorbell_job().schedule(&*self.gpu.backend, JobTiming::Immediate);
    }

    /// The shadow ring's read index: how many packets the drain has taken.
    #[inline]
    pub fn read_index(&self) -> u64 {
        self.ring.read_index().load(Ordering::Acquire)
    }

    /// Whether the drain lock is biased to a thread. Only the framework's tests need this.
    #[doc(hidden)]
    pub fn is_biased(&self) -> bool {
        self.shadow.is_biased()
    }

    /// The wait that precedes an external semaphore operation, for its loom model.
    #[cfg(aqlhook_loom)]
    pub fn wait_until_forwarded(&self) -> bool {
        // SAFETY: the rings last as long as this value, even if the queue is destroyed.
        unsafe { self.shadow.wait_until_forwarded() }
    }

    /// `hsa_queue_inactivate`: doorbells are ignored from now on.
    pub fn inactivate(&self) {
        self.shadow.close();
        self.stall();
        let event = OwnedEvent::for_queue(abi::EVENT_QUEUE_INACTIVATED, self.shadow.raw_queue());
        self.gpu.plugins.broadcast_event(event);
    }

    /// `hsa_queue_destroy`. Dropping the queue does the same.
    pub fn destroy(&self) {
        let (backend, hardware, resources) =
            (self.gpu.backend.clone(), self.hardware.clone(), self.resources.clone());
        let (wake_up_signal, plugins) = (self.wake_up_signal, Arc::clone(&self.gpu.plugins));
        let destroyed = OwnedEvent::for_queue(abi::EVENT_QUEUE_DESTROYED, self.shadow.raw_queue());
        self.shadow.destroy(move || {
            hardware.lock_state().is_destroyed = true;
            backend.unwatch_signal(wake_up_signal);
            let closures = std::mem::take(&mut *ignore_poison(resources.handler_closures.lock()));
            drop(closures);
            plugins.broadcast_event(destroyed);
        });
    }
}

/// The tools' side.
impl Queue {
    /// Appends a rewriter to this queue's chain. It gets every packet published from now on, and
    /// may use kernels and completions.
    pub fn add(&self, rewriter: Rewriter) -> Switch {
        let owner = PluginState::new("rewriter", abi::NEEDS_KERNELS | abi::NEEDS_COMPLETION);
        let queue = Arc::clone(self.shadow.raw_queue());
        // SAFETY: a `Rewriter` keeps the contract of its raw form.
        self.shadow.append_stage(unsafe {
            PluginStage::new(rewriter.into_raw(), Arc::clone(&owner), None, queue)
        });
        Switch::from_rewriter(&self.gpu, owner)
    }

    /// `hsa_amd_queue_intercept_register`: `handler` gets packets, the application's index of the
    /// first, and the writer.
    pub fn register(&self, handler: impl FnMut(&[Packet], u64, &Writer) + Send + 'static) {
        // SAFETY: the drain lock serializes calls, and `destroy` drops the closure after the last.
        let (handler, closure) = unsafe { handler::wrap_closure(handler) };
        ignore_poison(self.resources.handler_closures.lock()).push(closure);
        self.shadow.register_handler(handler);
    }
}

/// The hardware's side.
impl Queue {
    /// Makes [`Gpu::run`](super::Gpu::run) and [`Gpu::step`](super::Gpu::step) skip this queue.
    pub fn stall(&self) {
        self.hardware.lock_state().is_stalled = true;
    }

    /// Makes kernels wait for each other: none of `kernel_objects` completes before all are in
    /// [`Self::received`]. Up to 8 kernels without the barrier bit run at once.
    pub fn set_rendezvous(&self, kernel_objects: &[u64]) {
        self.hardware.lock_state().rendezvous = kernel_objects.into();
    }

    /// Ends a stall.
    pub fn resume(&self) {
        self.hardware.lock_state().is_stalled = false;
    }

    /// Runs up to `limit` of this queue's packets, stalled or not, and returns how many.
    pub fn step(&self, limit: u64) -> u64 {
        self.hardware.run_packets(&self.gpu.backend, limit, true, None).unwrap_or(0)
    }

    /// Runs packets, stalled or not, at the times that `schedule` gives, and returns how many.
    ///
    /// `schedule` receives each ready packet with its id. `None` leaves the packet in the ring and
    /// ends the call. The GPU clock does not advance, so queues can overlap. The times may come
    /// from a newer GPU, so this accepts unknown packet formats, and as much LDS as the agent has.
    pub fn step_timed(&self, mut schedule: impl FnMut(u64, &Packet) -> Option<Range<u64>>) -> u64 {
        self.hardware
            .run_packets(&self.gpu.backend, u64::MAX, true, Some(&mut schedule))
            .unwrap_or(0)
    }

    /// Reports to the plugins that hardware has stopped the queue with the `hsa_status_t` `status`.
    pub fn raise_error(&self, status: u32) {
        self.gpu.plugins.broadcast_event(create_queue_error_event(self.shadow.raw_queue(), status));
    }

    /// Freezes the hardware read index while `is_held`, even though packets complete.
    pub fn hold_read_index(&self, is_held: bool) {
        let processor = &mut self.hardware.lock_state().processor;
        processor.is_read_index_frozen = is_held;
        processor.publish_read_index();
    }

    /// The packets that hardware has run, excluding the framework's wake-up barriers.
    pub fn received(&self) -> Vec<Received> {
        self.hardware.lock_state().received.clone()
    }

    /// Stops or resumes adding to [`Self::received`], for long runs.
    pub fn set_recording(&self, is_recording: bool) {
        self.hardware.lock_state().is_recording = is_recording;
    }

    /// The [`marker`](super::marker)s whose handlers have run, in that order.
    pub fn fired_markers(&self) -> Vec<FiredMarker> {
        ignore_poison(self.hardware.fired_markers.lock()).clone()
    }

    /// How often the hardware's doorbell has been rung.
    pub fn doorbells(&self) -> u64 {
        self.hardware.doorbell_count.load(Ordering::Relaxed)
    }

    /// The id of the packet at which hardware has stopped, and why.
    pub fn fault(&self) -> Option<(u64, Fault)> {
        self.hardware.lock_state().fault
    }
}

fn create_queue_error_event(queue: &Arc<RawQueue>, status: u32) -> OwnedEvent {
    let mut event = OwnedEvent::for_queue(abi::EVENT_QUEUE_ERROR, queue);
    event.raw.code = status;
    event
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.destroy();
    }
}
