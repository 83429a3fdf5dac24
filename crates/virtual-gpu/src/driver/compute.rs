//! An AQL queue: runs the simulator's packet processor on ROCr's memory, in real time.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering};

use aqlhook::aql::{AmdQueue, Kind, Launch, Packet, QueueProperties, Signal};
use aqlhook::backend::{RingView, SignalCell};
use aqlhook::host::virtual_gpu::{KernelFault, print_diagnostic};
use aqlhook::sim::Fault;
use aqlhook::sim::processor::{Bus, LaunchResult, PacketProcessor, StepResult};

use super::builtin::{BuiltinKernel, BuiltinStatus};
use super::control::{PacketCallback, PacketInfo};
use super::kernels::{KernelImplementation, ResolvedKernel, ResolvedKernelCache};
use super::memory::BadAddress;
use super::queues::{CreateQueueArgs, QueueEngine};
use super::scratch::ScratchState;
use super::{Driver, Errno, TICKS_PER_SECOND, clock};

/// The address that an injected memory fault reports.
const INJECTED_FAULT_ADDRESS: BadAddress = BadAddress(0xDEAD_0000);

// The error codes that ROCr reads from `queue_inactive_signal`.
const BAD_DIMENSIONS: i64 = 1 << 1;
const BAD_GROUP_SEGMENT: i64 = 1 << 2;
const BAD_CODE: i64 = 1 << 3;
const BAD_FORMAT: i64 = 1 << 5;
const BAD_WORKGROUP: i64 = 1 << 6;
const ILLEGAL_INSTRUCTION: i64 = 1 << 30;

pub(super) struct ComputeQueue {
    processor: PacketProcessor,
    /// The write index at the last doorbell. Packets with a lower id may start.
    doorbell_write_index: u64,
    bus: VirtualGpuBus,
}

/// A pointer to the [`AmdQueue`] that ROCr shares with the packet processor.
#[derive(Clone, Copy)]
pub(super) struct AmdQueueHandle {
    driver: &'static Driver,
    address: u64,
    pub ring: RingView,
}

impl AmdQueueHandle {
    pub fn as_ptr(&self) -> *mut AmdQueue {
        self.address as *mut AmdQueue
    }

    pub fn load_properties(&self) -> QueueProperties {
        // SAFETY: the `AmdQueue` outlives the engine, and the field is an aligned 32-bit word.
        let bits =
            unsafe { AtomicU32::from_ptr((&raw mut (*self.as_ptr()).queue_properties).cast()) };
        QueueProperties::from_bits(bits.load(Ordering::Acquire))
    }

    fn queue_inactive_signal(&self) -> &SignalCell {
        // SAFETY: ROCr creates the signal before the first doorbell and destroys it with the queue.
        unsafe { SignalCell::from_handle((*self.as_ptr()).queue_inactive_signal) }
    }

    /// Whether ROCr has handled the last code in `queue_inactive_signal`.
    pub fn is_acknowledged(&self) -> bool {
        self.queue_inactive_signal().value.load(Ordering::Acquire) == 0
    }

    /// Posts the error or request `code`. Returns false if ROCr is handling another code or is
    /// destroying the queue.
    pub fn try_notify_runtime(&self, code: i64) -> bool {
        let (signal, mut is_posted) = (self.queue_inactive_signal(), false);
        let post = || {
            is_posted =
                signal.value.compare_exchange(0, code, Ordering::AcqRel, Ordering::Relaxed).is_ok();
        };
        // SAFETY: the signal lives as long as the queue.
        unsafe { self.driver.events.interrupt_after(signal.handle(), post) };
        is_posted
    }

    fn build_packet_info(
        &self,
        packet_id: u64,
        packet: &Packet,
        kernel: Option<&ResolvedKernel>,
    ) -> PacketInfo {
        // SAFETY: the `AmdQueue` outlives the engine.
        unsafe { PacketInfo::new(self.as_ptr(), packet_id, packet, kernel) }
    }
}

struct VirtualGpuBus {
    driver: &'static Driver,
    gpu_index: usize,
    amd_queue: AmdQueueHandle,
    kernel_cache: ResolvedKernelCache,
    scratch: ScratchState,
    /// The callbacks that are bound to running kernels, with their packet ids.
    running_callbacks: VecDeque<(u64, PacketCallback, ResolvedKernel)>,
    /// The last value read from the GPU clock.
    cached_ticks: Cell<u64>,
    is_stopped: bool,
    pending_error: Option<i64>,
}

impl ComputeQueue {
    /// # Safety
    /// The ring and indices in `arguments`, and the [`AmdQueue`] at `amd_queue_address`, outlive
    /// the result.
    pub unsafe fn new(
        driver: &'static Driver,
        gpu_index: usize,
        arguments: &CreateQueueArgs,
        amd_queue_address: u64,
        seed: Option<u64>,
    ) -> Result<Self, Errno> {
        let slot_count =
            Some(arguments.ring_size / 64).filter(|slot_count| slot_count.is_power_of_two());
        let slot_count = slot_count.ok_or(libc::EINVAL)?;
        // SAFETY: the ring and both indices outlive `self`, and `slot_count` is a power of two.
        let ring = unsafe {
            RingView::new(
                arguments.ring_base_address as _,
                slot_count,
                arguments.write_pointer_address as _,
                arguments.read_pointer_address as _,
            )
        };
        let bus = VirtualGpuBus {
            driver,
            gpu_index,
            amd_queue: AmdQueueHandle { driver, address: amd_queue_address, ring },
            kernel_cache: ResolvedKernelCache::default(),
            scratch: ScratchState::default(),
            running_callbacks: VecDeque::new(),
            cached_ticks: Cell::new(0),
            is_stopped: false,
            pending_error: None,
        };
        Ok(Self { processor: PacketProcessor::new(ring, seed), doorbell_write_index: 0, bus })
    }
}

impl QueueEngine for ComputeQueue {
    /// Ignores the doorbell value: between two polls, one thread's lower id may overwrite another's
    /// higher id. HSA allows a packet to start before its own doorbell.
    fn handle_doorbell(&mut self, _doorbell: u64) {
        self.doorbell_write_index = self.bus.amd_queue.ring.write_index().load(Ordering::Acquire);
    }

    fn step(&mut self) -> StepResult {
        let bus = &mut self.bus;
        if bus.is_stopped {
            bus.pending_error.take_if(|code| bus.amd_queue.try_notify_runtime(*code));
            return StepResult::Idle;
        }
        bus.scratch.request_reclaim(&bus.amd_queue);
        self.processor.step(bus, self.doorbell_write_index).unwrap_or_else(|fault| {
            bus.stop_at_packet(self.processor.next_id(), fault);
            StepResult::Advanced
        })
    }

    fn completed_count(&self) -> u64 {
        self.processor.completed_count()
    }
}

impl VirtualGpuBus {
    fn stop_at_packet(&mut self, packet_id: u64, fault: Fault) {
        // SAFETY: the `AmdQueue` outlives the engine.
        let queue_id = unsafe { (*self.amd_queue.as_ptr()).hsa_queue.id };
        print_diagnostic(format_args!("queue {queue_id} stopped at packet {packet_id}: {fault}"));
        match fault {
            Fault::UnknownSignal(signal) => self.raise_memory_fault(BadAddress(signal.0)),
            Fault::Dimensions => self.raise_queue_error(BAD_DIMENSIONS),
            Fault::GroupSegmentSize => self.raise_queue_error(BAD_GROUP_SEGMENT),
            Fault::NullKernel => self.raise_queue_error(BAD_CODE),
            Fault::WorkgroupSize => self.raise_queue_error(BAD_WORKGROUP),
            _ => self.raise_queue_error(BAD_FORMAT),
        };
    }

    fn raise_queue_error(&mut self, code: i64) -> LaunchResult {
        (self.is_stopped, self.pending_error) = (true, Some(code));
        LaunchResult::Hangs
    }

    fn raise_memory_fault(&mut self, address: BadAddress) -> LaunchResult {
        self.is_stopped = true;
        self.driver.raise_memory_fault(self.gpu_index, address);
        LaunchResult::Hangs
    }

    fn launch_kernel(&mut self, packet_id: u64, packet: &Packet, launch: Launch) -> LaunchResult {
        let driver = self.driver;
        let kernel = self.kernel_cache.resolve_kernel(driver, launch.kernel_object());
        let force_scratch = kernel.fault == Some(KernelFault::Scratch);
        if !self.scratch.try_acquire(&self.amd_queue, packet_id, &launch, force_scratch) {
            return LaunchResult::Deferred;
        }
        let has_injected_fault = kernel.fault.is_some() && !force_scratch;
        let outcome = match kernel.implementation {
            // Run at launch: ROCr reuses the kernargs once the read index has passed the packet.
            KernelImplementation::Builtin(builtin) if !has_injected_fault => {
                BuiltinKernel::run(builtin, &driver.memory, launch.kernarg_address())
            }
            _ => Ok(BuiltinStatus::Done),
        };
        if matches!(outcome, Ok(BuiltinStatus::Blocked)) {
            return LaunchResult::Deferred;
        }
        driver
            .kernels
            .notify_observer(|| self.amd_queue.build_packet_info(packet_id, packet, Some(&kernel)));
        match (kernel.fault, outcome, kernel.implementation) {
            (Some(KernelFault::Hang), ..) => LaunchResult::Hangs,
            (Some(KernelFault::Memory), ..) => self.raise_memory_fault(INJECTED_FAULT_ADDRESS),
            (Some(KernelFault::QueueError), ..) => self.raise_queue_error(ILLEGAL_INSTRUCTION),
            (Some(KernelFault::Reset), ..) => {
                driver.reset_gpu(self.gpu_index);
                LaunchResult::Hangs
            }
            (_, Err(address), _) => self.raise_memory_fault(address),
            (_, _, KernelImplementation::Unsupported) => {
                print_diagnostic(format_args!(
                    "HIP's kernel {:?} is not modelled, and stops its queue",
                    kernel.symbol()
                ));
                self.raise_queue_error(BAD_CODE)
            }
            (_, _, KernelImplementation::Builtin(_)) => LaunchResult::RunsFor(0),
            (_, _, KernelImplementation::Application(callback)) => {
                if let Some(callback) = callback {
                    self.running_callbacks.push_back((packet_id, callback, kernel));
                }
                // A kernel never ends in the tick in which it starts.
                LaunchResult::RunsFor(clock::convert_to_ticks(driver.options.kernel_time).max(1))
            }
        }
    }
}

impl Bus for VirtualGpuBus {
    const TICKS_PER_MICROSECOND: u64 = TICKS_PER_SECOND / 1_000_000;

    fn find_signal(&self, signal: Signal) -> Option<&SignalCell> {
        // SAFETY: every bit pattern is a valid `SignalCell`, and only its atomic fields are used.
        let cell: &SignalCell = unsafe { self.driver.memory.get_shared_ref(signal.0) }.ok()?;
        (cell.handle() == signal).then_some(cell)
    }

    fn now(&self) -> u64 {
        self.cached_ticks.set(clock::read_ticks());
        self.cached_ticks.get()
    }

    fn try_advance_to(&mut self, time: u64) -> bool {
        if time > self.cached_ticks.get() {
            // Spin if less than 1 µs remains, which is too short to run another queue.
            while (1..Self::TICKS_PER_MICROSECOND).contains(&time.saturating_sub(self.now())) {}
        }
        time <= self.cached_ticks.get()
    }

    fn is_profiled(&self, _signal: Signal) -> bool {
        self.amd_queue.load_properties().enable_profiling()
    }

    fn launch_packet(&mut self, packet_id: u64, packet: &Packet) -> LaunchResult {
        if let Some(launch) = packet.launch() {
            return self.launch_kernel(packet_id, packet, launch);
        }
        // The PM4 commands are not parsed. ROCr submits some after every code object load.
        if let Kind::Pm4IndirectBuffer(_) = packet.kind() {
            self.driver.kernels.invalidate_caches();
        }
        self.driver
            .kernels
            .notify_observer(|| self.amd_queue.build_packet_info(packet_id, packet, None));
        LaunchResult::RunsFor(0)
    }

    fn execute_packet(&mut self, packet_id: u64, packet: &Packet) {
        let index =
            self.running_callbacks.iter().position(|(running_id, ..)| *running_id == packet_id);
        if let Some((_, callback, kernel)) =
            index.and_then(|index| self.running_callbacks.remove(index))
        {
            callback.call(&self.amd_queue.build_packet_info(packet_id, packet, Some(&kernel)));
        }
        self.scratch.finish_packet(packet_id);
    }

    fn complete_signal(&mut self, signal: Signal, decrement: impl FnOnce()) {
        // SAFETY: a completion signal lives until it is decremented.
        unsafe { self.driver.events.interrupt_after(signal, decrement) };
    }
}
