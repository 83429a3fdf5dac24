//! Converts records to actions, and drives the simulator.

use std::collections::VecDeque;
use std::time::Duration;

use aqlhook::Origin;
use aqlhook::aql::Packet;
use aqlhook::sim::{Gpu, LoadedCode};
use aqlhook_capture_format::Record;
use aqlhook_capture_format::format::{Event, GpuReset, MemoryFault, QueueError, Submission};
use rustc_hash::FxHashMap;

use crate::Outcome;
use crate::code_objects::ReplayCodeObjects;
use crate::queue::{ReplayContext, ReplayQueue};
use crate::signals::SignalEpochTable;

/// The simulator runs after this many records, or after `NANOS_PER_RUN` of capture time.
const RECORDS_PER_RUN: u32 = 512;
const NANOS_PER_RUN: u64 = 1_000_000;
/// The memory limit of the actions that wait for a full ring, while the player reads ahead to the
/// completion record that frees a slot.
const MAX_PENDING_BYTES: usize = 64 << 20;
/// The size charged for an action other than a batch, which may keep a whole queue alive.
const NON_BATCH_ACTION_BYTES: usize = 1 << 20;
/// How many simulated seconds a plugin may block a queue, for example until one of its ticks.
const PLUGIN_TIMEOUT_SECONDS: u32 = 600;

/// An action that must be applied in file order.
enum ReplayAction {
    SubmitBatch { queue: u32, origin: Origin, count: usize },
    DestroyQueue(u32),
    UnloadCodeObject(LoadedCode),
    QueueError(QueueError),
    MemoryFault(MemoryFault),
    GpuReset(GpuReset),
}

pub(crate) struct Player {
    context: ReplayContext,
    code_objects: ReplayCodeObjects,
    queues: FxHashMap<u32, ReplayQueue>,
    /// Each action, with its contribution to `pending_bytes`.
    pending_actions: VecDeque<(ReplayAction, usize)>,
    /// The packets of the `SubmitBatch` entries in `pending_actions`.
    pending_packets: VecDeque<Packet>,
    pending_bytes: usize,
    batch_buffer: Vec<Packet>,
    /// The latest timestamp in the records so far.
    latest_record_time: u64,
    /// The capture time at which the simulator last ran.
    last_run_time: u64,
    records_since_run: u32,
    outcome: Outcome,
}

impl Player {
    pub fn new(gpu: Gpu, code_objects: ReplayCodeObjects) -> Self {
        let (time, signals) = (gpu.now(), SignalEpochTable::new(gpu.clone()));
        Self {
            context: ReplayContext {
                gpu,
                signals,
                free_chunks: Vec::new(),
                unfinished_count: 0,
                end_time: 0,
            },
            code_objects,
            queues: FxHashMap::default(),
            pending_actions: VecDeque::new(),
            pending_packets: VecDeque::new(),
            pending_bytes: 0,
            batch_buffer: Vec::new(),
            latest_record_time: time,
            last_run_time: time,
            records_since_run: 0,
            outcome: Outcome::default(),
        }
    }

    #[inline]
    pub fn play_record(&mut self, record: Record<'_>) {
        match record {
            Record::Packet { submission, arguments, .. } => {
                self.enqueue_packet(&submission, arguments)
            }
            Record::Completion(completion) => {
                self.advance_time(completion.end);
                if let Some(replay_queue) = self.queues.get_mut(&completion.queue) {
                    replay_queue.record_completion(&mut self.context.signals, &completion);
                }
            }
            Record::Event(event) => self.handle_event(*event),
            Record::Unknown { .. } => {}
        }
    }

    /// Runs all remaining packets, and finishes the plugins.
    pub fn finish(mut self) -> Outcome {
        self.force_progress_until(|player| {
            player.pending_actions.is_empty() && player.queues.values().all(ReplayQueue::is_idle)
        });
        self.context.gpu.finish();
        Outcome { unfinished: self.context.unfinished_count, ..self.outcome }
    }

    #[inline]
    fn enqueue_packet(&mut self, submission: &Submission, arguments: &[u8]) {
        let Submission { queue, thread, time, flags, .. } = *submission;
        let (origin, starts_batch) =
            (Origin { thread, time }, flags & Submission::STARTS_BATCH != 0);
        self.outcome.packets += 1;
        self.outcome.dispatches += u64::from(submission.packet.launch().is_some());
        if starts_batch || self.pending_bytes > MAX_PENDING_BYTES {
            self.apply_pending_actions();
            self.advance_time(time);
        }
        let Some(replay_queue) = self.queues.get_mut(&queue) else { return };
        let kernel_object = self.code_objects.get_kernel_object(submission.kernel);
        self.pending_packets.push_back(replay_queue.prepare_packet(
            &mut self.context,
            submission,
            kernel_object,
            arguments,
        ));
        let size = 4 * size_of::<Packet>() + arguments.len();
        self.pending_bytes += size;
        match self.pending_actions.back_mut() {
            Some((
                ReplayAction::SubmitBatch { queue: same_queue, origin: same_origin, count },
                bytes,
            )) if !starts_batch
                && (*same_queue, *same_origin) == (queue, origin)
                && *count < replay_queue.slot_count =>
            {
                (*count, *bytes) = (*count + 1, *bytes + size);
            }
            _ => self
                .pending_actions
                .push_back((ReplayAction::SubmitBatch { queue, origin, count: 1 }, size)),
        }
    }

    #[cold]
    fn handle_event(&mut self, event: Event) {
        self.apply_pending_actions();
        let action = match event {
            Event::Queue(queue) => {
                if self.queues.contains_key(&queue.number) {
                    self.force_progress_until(|player| player.pending_actions.is_empty());
                }
                self.queues.insert(queue.number, ReplayQueue::new(&self.context.gpu, &queue));
                None
            }
            Event::Load(load) => {
                self.code_objects.load_code_object(&self.context.gpu, &load);
                None
            }
            Event::End(end) => return self.advance_time(end.time),
            Event::QueueDestroyed(event) => Some(ReplayAction::DestroyQueue(event.queue)),
            Event::Unload(event) => {
                self.code_objects.remove_code_object(event.id).map(ReplayAction::UnloadCodeObject)
            }
            Event::QueueError(error) => Some(ReplayAction::QueueError(error)),
            Event::MemoryFault(fault) => Some(ReplayAction::MemoryFault(fault)),
            Event::GpuReset(reset) => Some(ReplayAction::GpuReset(reset)),
            Event::Start(_) | Event::Agent(_) | Event::Kernel(_) => return,
        };
        if let Some(action) = action {
            self.pending_actions.push_back((action, NON_BATCH_ACTION_BYTES));
            self.pending_bytes += NON_BATCH_ACTION_BYTES;
        }
        self.run_simulator();
    }

    /// Called before a record with timestamp `time` is applied.
    #[inline]
    fn advance_time(&mut self, time: u64) {
        self.records_since_run += 1;
        let is_time_jump = time.saturating_sub(self.last_run_time) > NANOS_PER_RUN;
        if is_time_jump || self.records_since_run >= RECORDS_PER_RUN || self.is_over_memory_limit()
        {
            self.run_simulator();
            self.last_run_time = self.latest_record_time.max(time);
        }
        self.latest_record_time = self.latest_record_time.max(time);
        if is_time_jump {
            self.sync_gpu_clock();
        }
    }

    #[inline]
    fn is_over_memory_limit(&self) -> bool {
        self.pending_bytes > MAX_PENDING_BYTES
    }

    fn sync_gpu_clock(&self) {
        let gpu = &self.context.gpu;
        gpu.advance(Duration::from_nanos(self.latest_record_time.saturating_sub(gpu.now())));
    }

    fn run_simulator(&mut self) {
        self.records_since_run = 0;
        self.sync_gpu_clock();
        self.run_until_blocked();
        if self.is_over_memory_limit() {
            self.force_progress_until(|player| player.pending_bytes <= MAX_PENDING_BYTES / 2);
        }
    }

    /// Makes all progress that needs no further record. Returns whether there was any.
    fn run_until_blocked(&mut self) -> bool {
        let mut has_advanced = self.run_submitted_packets();
        while self.apply_pending_actions() {
            has_advanced = true;
            self.run_submitted_packets();
        }
        has_advanced
    }

    /// Runs the submitted packets until every queue is idle or blocked. Returns whether any ran.
    fn run_submitted_packets(&mut self) -> bool {
        let (queues, context, mut has_advanced) = (&mut self.queues, &mut self.context, false);
        loop {
            context.gpu.run();
            let mut has_run = false;
            for replay_queue in queues.values_mut() {
                has_run |= replay_queue.run_ready_packets(context);
            }
            if !has_run {
                break;
            }
            has_advanced = true;
        }
        queues.values_mut().for_each(|replay_queue| replay_queue.retire_packets(context));
        has_advanced
            | self.abort_queues(|replay_queue| {
                let (id, fault) = replay_queue.queue.fault()?;
                Some(format!("stopped at packet {id}: {fault}"))
            })
    }

    /// Applies actions up to the first batch that does not fit in its ring. Returns whether any
    /// action was applied.
    #[inline]
    fn apply_pending_actions(&mut self) -> bool {
        let mut has_applied = false;
        while let Some((action, bytes)) = self.pending_actions.pop_front() {
            match action {
                ReplayAction::SubmitBatch { queue, origin, count }
                    if !self.try_submit_batch(queue, origin, count) =>
                {
                    self.pending_actions.push_front((action, bytes));
                    break;
                }
                ReplayAction::SubmitBatch { .. } => {}
                other => self.apply_non_batch_action(other),
            }
            (self.pending_bytes, has_applied) = (self.pending_bytes - bytes, true);
        }
        has_applied
    }

    #[inline]
    fn try_submit_batch(&mut self, queue: u32, origin: Origin, count: usize) -> bool {
        let Some(replay_queue) = self.queues.get_mut(&queue) else {
            self.pending_packets.drain(..count);
            return true;
        };
        if replay_queue.submitted_count + count as u64
            > replay_queue.queue.read_index() + replay_queue.slot_count as u64
        {
            return false;
        }
        self.batch_buffer.clear();
        self.batch_buffer.extend(self.pending_packets.drain(..count));
        replay_queue
            .queue
            .try_submit_from(origin, &self.batch_buffer)
            .expect("the ring has `count` free slots");
        replay_queue.submitted_count += count as u64;
        true
    }

    #[cold]
    fn apply_non_batch_action(&mut self, action: ReplayAction) {
        self.run_submitted_packets();
        match action {
            ReplayAction::SubmitBatch { .. } => {}
            ReplayAction::DestroyQueue(queue) => {
                // The file has no more completion records for this queue.
                while let Some(replay_queue) =
                    self.queues.get_mut(&queue).filter(|replay_queue| !replay_queue.is_idle())
                {
                    replay_queue.skip_missing_completions();
                    replay_queue.satisfy_blocking_wait(&mut self.context.signals, false);
                    if !self.run_submitted_packets() {
                        break;
                    }
                }
                if let Some(replay_queue) = self.queues.remove(&queue) {
                    replay_queue.destroy(&mut self.context);
                }
            }
            ReplayAction::UnloadCodeObject(code) => code.unload(),
            ReplayAction::QueueError(QueueError { queue, status }) => {
                if let Some(replay_queue) = self.queues.get(&queue) {
                    replay_queue.queue.raise_error(status);
                }
            }
            ReplayAction::MemoryFault(MemoryFault { agent, address, reasons }) => {
                self.context.gpu.raise_memory_fault_on(agent, address, reasons);
            }
            ReplayAction::GpuReset(GpuReset { agent, causes }) => {
                self.context.gpu.raise_gpu_reset_on(agent, causes);
            }
        }
        self.context.gpu.run();
    }

    /// Advances without further records until `is_done`. Tries the least intrusive measure first.
    #[cold]
    fn force_progress_until(&mut self, is_done: fn(&Self) -> bool) {
        self.sync_gpu_clock();
        self.run_until_blocked();
        while !is_done(self) {
            self.queues.values_mut().for_each(ReplayQueue::skip_missing_completions);
            if self.run_until_blocked()
                || self.satisfy_blocking_waits(false)
                || self.wait_for_plugins(1)
            {
                continue;
            }
            if !self.satisfy_blocking_waits(true) && !self.wait_for_plugins(PLUGIN_TIMEOUT_SECONDS)
            {
                self.abort_queues(|replay_queue| {
                    (!replay_queue.is_idle()).then(|| "is blocked by a plugin".into())
                });
            }
        }
    }

    fn satisfy_blocking_waits(&mut self, is_forced: bool) -> bool {
        self.queues.values().for_each(|replay_queue| {
            replay_queue.satisfy_blocking_wait(&mut self.context.signals, is_forced)
        });
        self.run_until_blocked()
    }

    fn wait_for_plugins(&mut self, seconds: u32) -> bool {
        (0..seconds).any(|_| {
            let max_advance = Duration::from_nanos(u64::MAX - self.context.gpu.now());
            self.context.gpu.advance(max_advance.min(Duration::from_secs(1)));
            self.run_until_blocked()
        })
    }

    /// Destroys the queues for which `get_stop_reason` returns a reason. Their later records are
    /// skipped.
    fn abort_queues(&mut self, get_stop_reason: impl Fn(&ReplayQueue) -> Option<String>) -> bool {
        let stopped = Vec::from_iter(
            self.queues.extract_if(|_, replay_queue| get_stop_reason(replay_queue).is_some()),
        );
        let has_aborted = !stopped.is_empty();
        for (_, replay_queue) in stopped {
            let id = replay_queue.queue.id();
            self.outcome.stopped.extend(
                get_stop_reason(&replay_queue).map(|reason| format!("queue {id} {reason}")),
            );
            replay_queue.destroy(&mut self.context);
        }
        has_aborted
    }
}
