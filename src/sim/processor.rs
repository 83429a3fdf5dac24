//! The packet processor of one queue, shared by the simulator and the virtual GPU.
//!
//! A packet is launched, runs and completes, and its slot is released. Launches are in ring order.
//! By default the processor finishes all of that for one packet before it reads the next, unless
//! the packet waits for a later one. With a `RandomScheduler` it keeps only the order that HSA
//! guarantees.

use std::mem::MaybeUninit;

use super::fault::{self, Fault};
use super::random_scheduler::{ProcessorAction, RandomScheduler};
use crate::aql::{Kind, Packet, Signal};
use crate::backend::{RingView, SignalCell};
use crate::sync::atomic::Ordering;

/// The most packets of one queue that run at once.
const MAX_CONCURRENT_PACKETS: usize = 8;

/// A packet processor's access to signals, kernels and the clock. Times are in ticks of that clock.
pub trait Bus {
    const TICKS_PER_MICROSECOND: u64;

    /// Returns `None` if `signal` is unknown. A known signal stays valid while a packet refers to
    /// it.
    fn find_signal(&self, signal: Signal) -> Option<&SignalCell>;

    fn now(&self) -> u64;

    /// Returns whether the clock has reached `time`. A simulated clock jumps to it.
    fn try_advance_to(&mut self, time: u64) -> bool;

    /// Whether the packet that completes `signal` writes its timestamps to it.
    fn is_profiled(&self, signal: Signal) -> bool;

    /// Validates the fields of `packet`, without resolving its signals or addresses.
    #[inline]
    fn validate_packet(&self, packet: &Packet) -> Result<(), Fault> {
        fault::validate_packet(packet)
    }

    /// Called in ring order, once the dependencies of `packet` are satisfied.
    fn launch_packet(&mut self, id: u64, packet: &Packet) -> LaunchResult;

    /// Whether a running kernel cannot complete before a later one has started.
    #[inline]
    fn is_waiting(&self, _packet: &Packet) -> bool {
        false
    }

    /// Applies the effects of `packet`, just before it completes.
    fn execute_packet(&mut self, id: u64, packet: &Packet);

    /// Calls `decrement`, then raises the interrupt of `signal`, which may be destroyed by then.
    fn complete_signal(&mut self, signal: Signal, decrement: impl FnOnce());
}

/// The result of [`Bus::launch_packet`].
#[allow(dead_code, reason = "only the virtual GPU hangs packets")]
pub enum LaunchResult {
    /// The packet runs for at least this many ticks.
    RunsFor(u64),
    /// The packet's start time, and its duration in ticks.
    RunsFrom(u64, u64),
    Hangs,
    /// The packet stays in the ring, and its launch is retried.
    Deferred,
}

/// The result of [`PacketProcessor::step`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepResult {
    Advanced,
    /// The caller should not step the queue again before this time.
    Stalled(u64),
    /// Nothing happens before this time, unless a packet or a signal arrives.
    Busy(u64),
    /// Nothing happens unless a packet or a signal arrives.
    Idle,
}

struct RunningPacket {
    id: u64,
    packet: Packet,
    start_time: u64,
    /// `None` if it hangs.
    end_time: Option<u64>,
}

pub struct PacketProcessor {
    ring: RingView,
    next_id: u64,
    completed_count: u64,
    /// The slots of lower ids have been cleared.
    released_count: u64,
    /// In launch order.
    running: Vec<RunningPacket>,
    /// The dependencies of a waiting barrier that have been seen at zero, one bit each.
    satisfied_dependency_mask: u8,
    scheduler: Option<RandomScheduler>,
    /// Whether a packet's start ticks are written when it starts, and not when it completes.
    stamps_at_start: bool,
    pub is_read_index_frozen: bool,
}

impl PacketProcessor {
    /// A `seed` enables random scheduling.
    pub fn new(ring: RingView, seed: Option<u64>) -> Self {
        Self {
            ring,
            next_id: 0,
            completed_count: 0,
            released_count: 0,
            running: Vec::new(),
            satisfied_dependency_mask: 0,
            scheduler: seed.map(RandomScheduler::new),
            stamps_at_start: seed.is_some(),
            is_read_index_frozen: false,
        }
    }

    /// The id of the packet that is launched next.
    pub fn next_id(&self) -> u64 {
        self.next_id
    }

    /// How many packets have completed.
    pub fn completed_count(&self) -> u64 {
        self.completed_count
    }

    /// Completes one packet at most, and launches none whose id is `end` or more.
    #[inline]
    pub fn step(&mut self, bus: &mut impl Bus, end: u64) -> Result<StepResult, Fault> {
        if let Some(mut scheduler) = self.scheduler.take() {
            let step = self.step_randomized(bus, end, &mut scheduler);
            self.scheduler = Some(scheduler);
            return step;
        }
        if self.running.is_empty() && !self.try_launch_next(bus, end, 0)? {
            return Ok(StepResult::Idle);
        }
        while bus.is_waiting(&self.running[0].packet) && self.try_launch_next(bus, end, 0)? {}
        let Some(finished) = self.try_execute_packet(bus, 0) else {
            return Ok(self.get_wait_status());
        };
        self.release_slots(self.next_id);
        self.complete_packet(bus, &finished);
        Ok(StepResult::Advanced)
    }

    fn step_randomized<B: Bus>(
        &mut self,
        bus: &mut B,
        end: u64,
        scheduler: &mut RandomScheduler,
    ) -> Result<StepResult, Fault> {
        let mut fault = None;
        for action in scheduler.choose_action_order() {
            let has_acted = match action {
                ProcessorAction::Launch => {
                    let overrun = scheduler.choose_overrun_micros() * B::TICKS_PER_MICROSECOND;
                    match self.try_launch_next(bus, end, overrun) {
                        Ok(has_launched) => has_launched,
                        Err(error) => {
                            fault = Some(error);
                            false
                        }
                    }
                }
                ProcessorAction::Complete => {
                    let finished = scheduler
                        .choose_rotation(self.running.len())
                        .find_map(|index| self.try_execute_packet(bus, index));
                    if let Some(finished) = &finished {
                        self.complete_packet(bus, finished);
                    }
                    finished.is_some()
                }
                ProcessorAction::Release if self.released_count < self.next_id => {
                    self.release_slots(
                        scheduler.choose_read_index(self.released_count, self.next_id),
                    );
                    true
                }
                ProcessorAction::Release => false,
            };
            if has_acted {
                let until = |micros| bus.now() + micros * B::TICKS_PER_MICROSECOND;
                return Ok(scheduler
                    .choose_stall_micros()
                    .map(until)
                    .map_or(StepResult::Advanced, StepResult::Stalled));
            }
        }
        // An invalid packet stops the queue once the earlier packets can make no more progress.
        match (self.get_wait_status(), fault) {
            (StepResult::Idle, Some(fault)) => Err(fault),
            (step, _) => Ok(step),
        }
    }

    fn get_wait_status(&self) -> StepResult {
        self.running
            .iter()
            .filter_map(|running| running.end_time)
            .min()
            .map_or(StepResult::Idle, StepResult::Busy)
    }

    /// Launches the next packet if it is published and ready. A kernel runs `overrun` ticks longer.
    #[inline]
    fn try_launch_next(
        &mut self,
        bus: &mut impl Bus,
        end: u64,
        overrun: u64,
    ) -> Result<bool, Fault> {
        let ring = self.ring;
        let slot = ring.slot(self.next_id);
        // One ring size ahead of the read index, the slot still contains a launched packet.
        if self.next_id >= end.min(self.released_count + ring.size()) || !slot.is_published() {
            return Ok(false);
        }
        // SAFETY: the slot is published, and this processor is the ring's only consumer.
        let packet = unsafe { *slot.read(&mut MaybeUninit::uninit()) };
        bus.validate_packet(&packet)?;
        resolve_signal(bus, packet.completion_signal().unwrap_or_default())?;
        if !self.can_overlap(&packet) {
            return Ok(false);
        }
        // A barrier has started while it waits for its dependencies.
        if self.stamps_at_start && packet.launch().is_none() {
            stamp_start(bus, &packet, bus.now());
        }
        if !self.check_dependencies(&packet, bus)? {
            return Ok(false);
        }
        let mut start_time = bus.now();
        let duration = match bus.launch_packet(self.next_id, &packet) {
            LaunchResult::RunsFor(ticks) if packet.launch().is_some() => {
                Some(ticks.saturating_add(overrun))
            }
            LaunchResult::RunsFor(ticks) => Some(ticks),
            LaunchResult::RunsFrom(start, ticks) => {
                start_time = start;
                Some(ticks)
            }
            LaunchResult::Hangs => None,
            LaunchResult::Deferred => return Ok(false),
        };
        if self.stamps_at_start {
            stamp_start(bus, &packet, start_time);
        }
        let end_time = duration.map(|ticks| start_time.saturating_add(ticks));
        self.running.push(RunningPacket { id: self.next_id, packet, start_time, end_time });
        (self.next_id, self.satisfied_dependency_mask) = (self.next_id + 1, 0);
        Ok(true)
    }

    /// Only kernels let later packets start, and only those without the barrier bit.
    #[inline]
    fn can_overlap(&self, packet: &Packet) -> bool {
        self.running.last().is_none_or(|last| {
            last.packet.launch().is_some()
                && !packet.header().barrier()
                && self.running.len() < MAX_CONCURRENT_PACKETS
        })
    }

    /// Executes `running[index]` and removes it, if its end time has been reached.
    #[inline]
    fn try_execute_packet(&mut self, bus: &mut impl Bus, index: usize) -> Option<RunningPacket> {
        self.running[index].end_time.filter(|&end_time| {
            !bus.is_waiting(&self.running[index].packet) && bus.try_advance_to(end_time)
        })?;
        let finished = self.running.remove(index);
        bus.execute_packet(finished.id, &finished.packet);
        Some(finished)
    }

    #[inline]
    fn complete_packet(&mut self, bus: &mut impl Bus, finished: &RunningPacket) {
        self.completed_count += 1;
        let Some(signal) = finished.packet.completion_signal().filter(|signal| signal.is_some())
        else {
            return;
        };
        // SAFETY: `resolve_signal` found the signal at launch, and it lives until it is
        // decremented.
        let cell = unsafe { SignalCell::from_handle(signal) };
        if bus.is_profiled(signal) {
            if !self.stamps_at_start {
                cell.start_ticks.store(finished.start_time, Ordering::Relaxed);
            }
            cell.end_ticks.store(bus.now(), Ordering::Release);
        }
        bus.complete_signal(signal, || _ = cell.value.fetch_sub(1, Ordering::AcqRel));
    }

    /// Releases the slots below `end`.
    #[inline]
    fn release_slots(&mut self, end: u64) {
        (self.released_count..end).for_each(|id| self.ring.slot(id).clear());
        self.released_count = end;
        self.publish_read_index();
    }

    pub fn publish_read_index(&self) {
        if !self.is_read_index_frozen {
            self.ring.read_index().store(self.released_count, Ordering::Release);
        }
    }

    fn check_dependencies(&mut self, packet: &Packet, bus: &impl Bus) -> Result<bool, Fault> {
        Ok(match packet.kind() {
            Kind::BarrierAnd(barrier) => {
                for (bit, &signal) in barrier.dependencies.iter().enumerate() {
                    self.satisfied_dependency_mask |=
                        u8::from(load_signal_value(bus, signal)?.unwrap_or(0) == 0) << bit;
                }
                self.satisfied_dependency_mask == 0b11111
            }
            Kind::BarrierOr(barrier) => {
                let is_zero = |signal| Ok(load_signal_value(bus, signal)? == Some(0));
                barrier
                    .dependencies
                    .into_iter()
                    .try_fold(false, |any, signal| Ok(any | is_zero(signal)?))?
            }
            Kind::BarrierValue(wait) => load_signal_value(bus, wait.signal)?.is_none_or(|value| {
                wait.condition.holds(value & wait.mask, wait.value) == Some(true)
            }),
            Kind::ExtendedDispatch(launch) => {
                load_signal_value(bus, launch.dependency_signal)?.unwrap_or(0) == 0
            }
            _ => true,
        })
    }
}

fn stamp_start(bus: &impl Bus, packet: &Packet, ticks: u64) {
    let signal = packet.completion_signal().unwrap_or_default();
    if let Ok(Some(cell)) = resolve_signal(bus, signal)
        && bus.is_profiled(signal)
    {
        cell.start_ticks.store(ticks, Ordering::Relaxed);
    }
}

/// `None` for the null handle.
fn resolve_signal(bus: &impl Bus, signal: Signal) -> Result<Option<&SignalCell>, Fault> {
    signal
        .is_some()
        .then(|| bus.find_signal(signal).ok_or(Fault::UnknownSignal(signal)))
        .transpose()
}

fn load_signal_value(bus: &impl Bus, signal: Signal) -> Result<Option<i64>, Fault> {
    Ok(resolve_signal(bus, signal)?.map(|cell| cell.value.load(Ordering::Acquire)))
}
