//! A simulated hardware queue, which records the packets that it receives.

use std::ops::Range;
use std::sync::atomic::AtomicU64 as StdAtomicU64;

use super::backend::SimulatorBackend;
use super::processor::{Bus, LaunchResult, PacketProcessor, StepResult};
use super::ring_memory::RingMemory;
use super::{Fault, QueueOptions, fault};
use crate::aql::{HsaQueue, Kind, Marker, MarkerHandler, Packet, Signal};
use crate::backend::{Backend, HardwareQueue, RingView, SignalCell};
use crate::sync::atomic::{AtomicU64, Ordering};
use crate::sync::{Mutex, MutexGuard, ignore_poison};

/// A packet that hardware has run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Received {
    /// Its id in the hardware queue.
    pub id: u64,
    /// Its bytes.
    pub packet: Packet,
}

/// The arguments with which the handler of a [`marker`] was called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FiredMarker {
    /// The marker's tag.
    pub tag: u64,
    /// The id that it reported for the next packet.
    pub packet_id: u64,
}

/// A marker as an application or a C handler writes it. It shows in
/// [`Queue::fired_markers`](super::Queue::fired_markers) once its handler has run.
pub fn marker(tag: u64) -> Packet {
    Marker::new(Some(RECORD_MARKER), [tag, 0, 0, 0, 0, 0]).into()
}

/// A static, because a function may have more than one address.
static RECORD_MARKER: MarkerHandler = record_marker;

unsafe extern "C-unwind" fn record_marker(
    marker: *const Marker,
    queue: *mut HsaQueue,
    packet_id: u64,
) {
    // SAFETY: the queue passes a valid `marker`, and the `handle` from `to_hardware_queue`.
    let (tag, hardware) =
        unsafe { ((*marker).user_data[0], &*queue.cast::<SimulatedHardwareQueue>()) };
    ignore_poison(hardware.fired_markers.lock()).push(FiredMarker { tag, packet_id });
}

/// Prevents safe code from making the queue call an arbitrary address.
pub(super) fn assert_no_foreign_marker(packet: &Packet) {
    let is_allowed =
        |marker: &Marker| [0, RECORD_MARKER as usize as u64].contains(&marker.callback);
    assert!(
        packet.marker().is_none_or(is_allowed),
        "the simulator accepts markers from `sim::marker` only"
    );
}

#[repr(C)]
pub(super) struct SimulatedHardwareQueue {
    /// The first field, so that a marker handler's `HsaQueue` pointer also points to this struct.
    hsa_queue: HsaQueue,
    ring: RingView,
    _memory: RingMemory,
    options: QueueOptions,
    /// The last doorbell value plus one.
    doorbell_write_index: AtomicU64,
    state: Mutex<HardwareQueueState>,
    /// The signal of the framework's wake-up barriers, which `received` omits.
    wake_up_signal: Signal,
    // These two use std's types, so under loom they add no ordering.
    pub doorbell_count: StdAtomicU64,
    pub fired_markers: std::sync::Mutex<Vec<FiredMarker>>,
}

pub(super) struct HardwareQueueState {
    pub processor: PacketProcessor,
    pub is_stalled: bool,
    pub is_destroyed: bool,
    pub fault: Option<(u64, Fault)>,
    pub on_fault: Option<Box<dyn FnOnce(Fault) + Send>>,
    pub is_recording: bool,
    pub received: Vec<Received>,
    /// Kernel objects that do not complete before all of them have started.
    pub rendezvous: Vec<u64>,
}

impl SimulatedHardwareQueue {
    pub fn new(id: u64, options: QueueOptions, wake_up_signal: Signal) -> Self {
        let memory = RingMemory::new(options.slots);
        // SAFETY: `memory` and every copy of `ring` are fields of this queue, and are dropped with
        // it.
        let ring = unsafe { memory.as_ring() };
        Self {
            hsa_queue: memory.to_hsa_queue(id),
            ring,
            _memory: memory,
            options,
            doorbell_write_index: AtomicU64::new(0),
            state: Mutex::new(HardwareQueueState {
                processor: PacketProcessor::new(ring, options.unruly),
                is_stalled: false,
                is_destroyed: false,
                fault: None,
                on_fault: None,
                is_recording: true,
                received: Vec::new(),
                rendezvous: Vec::new(),
            }),
            wake_up_signal,
            doorbell_count: StdAtomicU64::new(0),
            fired_markers: std::sync::Mutex::default(),
        }
    }

    /// The result points to `self`, so it is valid until `self` moves or is dropped.
    pub fn to_hardware_queue(&self) -> HardwareQueue {
        unsafe extern "C-unwind" fn ring_doorbell(doorbell: Signal, id: i64) {
            // SAFETY: the handle is the address of the hardware queue.
            let hardware = unsafe { &*(doorbell.0 as *const SimulatedHardwareQueue) };
            hardware.doorbell_write_index.store(id as u64 + 1, Ordering::Release);
            // Not an atomic increment: only one thread at a time rings the doorbell.
            hardware
                .doorbell_count
                .store(hardware.doorbell_count.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        }
        let handle = std::ptr::from_ref(self).cast_mut().cast();
        let doorbell = Signal(handle as u64);
        HardwareQueue {
            ring: self.ring,
            handle,
            doorbell,
            store_signal: ring_doorbell,
            is_shared: self.options.shared,
            is_in_device_memory: false,
        }
    }

    pub fn lock_state(&self) -> MutexGuard<'_, HardwareQueueState> {
        self.state.lock()
    }

    /// Completes up to `limit` packets, and returns their count. `None` if there was no progress.
    pub fn run_packets(
        &self,
        backend: &SimulatorBackend,
        limit: u64,
        even_if_stalled: bool,
        schedule: Option<ScheduleCallback<'_>>,
    ) -> Option<u64> {
        let state = &mut *self.state.lock();
        if state.is_destroyed || state.fault.is_some() || (state.is_stalled && !even_if_stalled) {
            return None;
        }
        let mut bus = SimulatorBus {
            backend,
            received: state.is_recording.then_some(&mut state.received),
            rendezvous: &state.rendezvous,
            wake_up_signal: self.wake_up_signal,
            agent_index: self.options.agent,
            schedule,
            schedule_clock: 0,
            kernel_nanos: self.options.kernel_duration.as_nanos().try_into().unwrap_or(u64::MAX),
        };
        let processor = &mut state.processor;
        let (initial_count, mut has_advanced) = (processor.completed_count(), false);
        let outcome = self.get_launch_limit().and_then(|end| {
            while processor.completed_count() - initial_count < limit {
                match processor.step(&mut bus, end)? {
                    StepResult::Idle | StepResult::Busy(_) => break,
                    StepResult::Advanced => has_advanced = true,
                    StepResult::Stalled(until) => {
                        has_advanced = bus.try_advance_to(until);
                        if !even_if_stalled {
                            break;
                        }
                    }
                }
            }
            Ok(())
        });
        if let Err(fault) = outcome {
            state.fault = Some((processor.next_id(), fault));
            if let Some(on_fault) = state.on_fault.take() {
                on_fault(fault);
            }
        }
        has_advanced.then(|| processor.completed_count() - initial_count)
    }

    fn get_launch_limit(&self) -> Result<u64, Fault> {
        if self.options.eager {
            return Ok(u64::MAX);
        }
        let doorbell_write_index = self.doorbell_write_index.load(Ordering::Acquire);
        if doorbell_write_index > self.ring.write_index().load(Ordering::Relaxed) {
            return Err(Fault::Doorbell);
        }
        Ok(doorbell_write_index)
    }
}

/// See [`Queue::step_timed`](super::Queue::step_timed).
type ScheduleCallback<'a> = &'a mut dyn FnMut(u64, &Packet) -> Option<Range<u64>>;

struct SimulatorBus<'a, 's> {
    backend: &'a SimulatorBackend,
    received: Option<&'a mut Vec<Received>>,
    rendezvous: &'a [u64],
    wake_up_signal: Signal,
    kernel_nanos: u64,
    agent_index: u32,
    schedule: Option<ScheduleCallback<'s>>,
    /// Replaces the backend's clock while `schedule` is set.
    schedule_clock: u64,
}

impl Bus for SimulatorBus<'_, '_> {
    const TICKS_PER_MICROSECOND: u64 = 1000;

    fn find_signal(&self, signal: Signal) -> Option<&SignalCell> {
        self.backend.find_signal(signal)
    }

    fn now(&self) -> u64 {
        if self.schedule.is_some() { self.schedule_clock } else { self.backend.now() }
    }

    fn try_advance_to(&mut self, time: u64) -> bool {
        match self.schedule {
            Some(_) => self.schedule_clock = time,
            None => _ = self.backend.gpu_nanos.fetch_max(time, Ordering::Relaxed),
        }
        true
    }

    fn is_profiled(&self, signal: Signal) -> bool {
        // The wake-up signal's timestamps are never read, and each store multiplies loom's states.
        signal != self.wake_up_signal
    }

    #[inline]
    fn validate_packet(&self, packet: &Packet) -> Result<(), Fault> {
        fault::validate_packet(packet).or_else(|fault| {
            let max_lds_bytes =
                self.backend.agents()[self.agent_index as usize].max_group_segment_size;
            let is_valid_on_newer_gpu = match packet.launch() {
                Some(launch) => {
                    fault == Fault::GroupSegmentSize && launch.group_segment_size() <= max_lds_bytes
                }
                None => matches!(packet.kind(), Kind::Unknown(_)),
            };
            if is_valid_on_newer_gpu && self.schedule.is_some() { Ok(()) } else { Err(fault) }
        })
    }

    #[inline]
    fn launch_packet(&mut self, id: u64, packet: &Packet) -> LaunchResult {
        let times = match self.schedule.as_mut().map(|schedule| schedule(id, packet)) {
            Some(None) => return LaunchResult::Deferred,
            times => times.flatten(),
        };
        if let Some(received) = &mut self.received
            && packet.completion_signal() != Some(self.wake_up_signal)
        {
            received.push(Received { id, packet: *packet });
        }
        if let Some(Range { start, end }) = times {
            return LaunchResult::RunsFrom(start, end.saturating_sub(start));
        }
        let stub_nanos = self
            .backend
            .loader
            .get_kernel_duration(packet)
            .map(|duration| duration.as_nanos() as u64);
        LaunchResult::RunsFor(
            packet.launch().map_or(0, |_| stub_nanos.unwrap_or(self.kernel_nanos)),
        )
    }

    #[inline]
    fn is_waiting(&self, packet: &Packet) -> bool {
        let get_object = |packet: &Packet| packet.launch().map(|launch| launch.kernel_object());
        let has_started = |&object: &u64| {
            let mut received = self.received.iter().flat_map(|received| received.iter());
            received.any(|received| get_object(&received.packet) == Some(object))
        };
        self.rendezvous.iter().any(|&object| get_object(packet) == Some(object))
            && !self.rendezvous.iter().all(has_started)
    }

    fn execute_packet(&mut self, _id: u64, packet: &Packet) {
        self.backend.loader.execute_kernel(self.backend, packet);
    }

    fn complete_signal(&mut self, signal: Signal, decrement: impl FnOnce()) {
        decrement();
        self.backend.raise_interrupt(signal);
    }
}
