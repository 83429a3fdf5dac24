//! One queue of a replay, and its in-flight packets. A packet's number in the capture equals its
//! index in this queue.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use aqlhook::Rewriter;
use aqlhook::aql::{Kind, Packet, Signal};
use aqlhook::sim::{Gpu, Queue, QueueOptions};
use aqlhook_capture_format::format::{self, Completion, Submission};

use crate::kernarg_arena::{FreeChunks, KernargArena};
use crate::signals::{EpochRef, SignalEpochTable};
use crate::timeline::{EmittedPackets, InFlightPacket, Timeline};

/// The state that all queues share.
pub(crate) struct ReplayContext {
    pub gpu: Gpu,
    pub signals: SignalEpochTable,
    pub free_chunks: FreeChunks,
    /// See [`Outcome::unfinished`](crate::Outcome::unfinished).
    pub unfinished_count: u64,
    /// The latest end time of the packets of all queues.
    pub end_time: u64,
}

pub(crate) struct ReplayQueue {
    pub queue: Queue,
    pub slot_count: usize,
    /// The number of packets written to the shadow queue.
    pub submitted_count: u64,
    timeline: Timeline,
    kernarg_arena: KernargArena,
    /// The epoch references of in-flight packets, each with the packet's number.
    dependency_signals: VecDeque<(u64, EpochRef)>,
    completion_signals: VecDeque<(u64, EpochRef)>,
    /// Filled in by the last rewriter of the chain.
    emitted_packets: Arc<Mutex<EmittedPackets>>,
}

impl ReplayQueue {
    pub fn new(gpu: &Gpu, record: &format::Queue) -> Self {
        let (id, slots) = (Some(record.id), record.slots.clamp(2, 1 << 17));
        let options = QueueOptions { slots, id, agent: record.agent, ..QueueOptions::default() };
        let queue = gpu.queue_with(options);
        queue.set_recording(false);
        queue.stall();
        let emitted_packets = Arc::new(Mutex::new(EmittedPackets::default()));
        let emitted = Arc::clone(&emitted_packets);
        queue.add(Rewriter::new(move |batch, out| {
            lock(&emitted).packet_numbers.extend(batch.into_iter().map(|input| input.index()));
            for input in batch.into_iter().filter(|input| input.launch().is_none()) {
                let emitted = Arc::clone(&emitted);
                out.forward(input).marker(move |placement| {
                    lock(&emitted).non_dispatch_ids.push_back(placement.packet_id())
                });
            }
        }));
        Self {
            queue,
            slot_count: slots as usize,
            submitted_count: 0,
            timeline: Timeline::default(),
            kernarg_arena: KernargArena::default(),
            dependency_signals: VecDeque::new(),
            completion_signals: VecDeque::new(),
            emitted_packets,
        }
    }

    /// Registers the queue's next packet, and returns it with addresses that are valid in this
    /// process.
    #[inline]
    pub fn prepare_packet(
        &mut self,
        context: &mut ReplayContext,
        submission: &Submission,
        kernel_object: Option<u64>,
        arguments: &[u8],
    ) -> Packet {
        let ReplayContext { gpu, signals, free_chunks, .. } = context;
        let Submission { queue, time: launch_time, mut packet, flags, .. } = *submission;
        let (number, is_timed) = (self.timeline.packet_count(), flags & Submission::IS_TIMED != 0);
        if let Some(launch) = packet.launch() {
            let recorded_address = launch.kernarg_address();
            let address = self.kernarg_arena.store_kernargs(
                gpu,
                free_chunks,
                number,
                recorded_address,
                arguments,
            );
            let object = kernel_object.unwrap_or(launch.kernel_object());
            packet = launch.with_kernarg_address(address).with_kernel_object(object).into();
        }
        packet = packet.map_dependencies(|handle| {
            let epoch_ref = match packet.kind() {
                Kind::BarrierValue(wait) => signals.add_value_waiter(wait, queue),
                _ => Some(signals.add_waiter(handle, queue)),
            };
            let Some(epoch_ref) = epoch_ref else { return Signal::NONE };
            if !is_timed {
                signals.record_wait_end(epoch_ref, launch_time);
            }
            self.dependency_signals.push_back((number, epoch_ref));
            signals.get_signal(epoch_ref)
        });
        if let Some(handle) = packet.completion_signal().filter(|handle| handle.is_some()) {
            let epoch_ref = signals.add_producer(handle, queue, launch_time);
            self.completion_signals.push_back((number, epoch_ref));
            packet = packet.with_completion_signal(signals.get_signal(epoch_ref));
        }
        let kernel_and_grid =
            packet.launch().map(|launch| (launch.kernel_object(), launch.grid_size()));
        self.timeline.in_flight.push_back(InFlightPacket {
            launch_time,
            is_timed,
            recorded_times: None,
            kernel_and_grid,
        });
        packet
    }

    #[inline]
    pub fn record_completion(&mut self, signals: &mut SignalEpochTable, completion: &Completion) {
        if let Some(in_flight) = self.timeline.get_in_flight_mut(completion.packet) {
            in_flight.recorded_times = Some(completion.start..completion.end);
        }
        self.iter_dependencies(completion.packet)
            .for_each(|epoch_ref| signals.record_wait_end(epoch_ref, completion.end));
    }

    #[inline]
    fn iter_dependencies(&self, packet: u64) -> impl Iterator<Item = EpochRef> {
        let candidates = self
            .dependency_signals
            .range(self.dependency_signals.partition_point(|(number, _)| *number < packet)..);
        candidates.map_while(move |&(number, epoch_ref)| (number == packet).then_some(epoch_ref))
    }

    /// Runs the packets that are ready. Returns whether any ran.
    pub fn run_ready_packets(&mut self, context: &mut ReplayContext) -> bool {
        let (timeline, emitted_packets) = (&mut self.timeline, &mut *lock(&self.emitted_packets));
        let count = self.queue.step_timed(|id, packet| {
            timeline.schedule_packet(context, emitted_packets, id, packet)
        });
        count > 0
    }

    /// Whether every submitted packet has run.
    pub fn is_idle(&self) -> bool {
        self.queue.read_index() == self.submitted_count
            && lock(&self.emitted_packets).packet_numbers.is_empty()
    }

    /// Stops waiting for the completion records of the packets so far.
    pub fn skip_missing_completions(&mut self) {
        self.timeline.skip_completions_below = self.timeline.packet_count();
    }

    /// Satisfies the signals that block the next packet: those that the host sets, or all of them
    /// if `is_forced`.
    pub fn satisfy_blocking_wait(&self, signals: &mut SignalEpochTable, is_forced: bool) {
        let Some(next) = lock(&self.emitted_packets).packet_numbers.front().copied() else {
            return;
        };
        for epoch_ref in self.iter_dependencies(next) {
            if is_forced || signals.is_host_signaled(epoch_ref) {
                signals.satisfy_waiters(epoch_ref);
            }
        }
    }

    /// Frees the resources of the packets that have run. The caller has run the simulator's workers
    /// since the last `run_ready_packets`.
    pub fn retire_packets(&mut self, context: &mut ReplayContext) {
        let end = if self.is_idle() { self.submitted_count } else { self.timeline.last_run_number };
        self.retire_packets_below(context, end);
    }

    pub fn destroy(mut self, context: &mut ReplayContext) {
        self.queue.destroy();
        context.gpu.run();
        self.retire_packets_below(context, self.timeline.packet_count());
    }

    fn retire_packets_below(&mut self, context: &mut ReplayContext, end: u64) {
        self.timeline.in_flight.drain(..end.saturating_sub(self.timeline.first_number) as usize);
        self.timeline.first_number = self.timeline.first_number.max(end);
        self.kernarg_arena.free_chunks_below(end, &mut context.free_chunks);
        for epoch_refs in [&mut self.dependency_signals, &mut self.completion_signals] {
            while let Some((_, epoch_ref)) = epoch_refs.pop_front_if(|(number, _)| *number < end) {
                context.signals.release_epoch(epoch_ref);
            }
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
