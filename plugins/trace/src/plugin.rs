//! The `trace` plugin.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aqlhook::{
    Completion, Event, Harmless, Host, Info, Needs, OpenclEvent, Opt, Plugin, Queue, Result,
    Rewriter,
};
use slab::Slab;

use crate::outstanding::{LaunchRecord, OutstandingDispatches, create_channel};
use crate::recorder::TraceRecorder;
use crate::{Call, Mark};

/// A queue whose oldest dispatch is the same at two ticks has stalled.
const STALL_CHECK_PERIOD: Duration = Duration::from_millis(250);
/// A completion callback captures one word, which the framework copies fastest: the queue's key in
/// the high bits, and the dispatch's sequence number in this many low bits.
const SEQUENCE_BITS: u32 = 48;

/// The `trace` plugin.
pub struct Trace {
    host: Host,
    recorder: TraceRecorder,
    top_kernel_count: usize,
    queues: Slab<TracedQueue>,
    /// Set by the first launch after an idle period, which starts the ticks.
    is_ticking: Arc<AtomicBool>,
}

struct TracedQueue {
    queue: QueueIdentity,
    outstanding: OutstandingDispatches,
    oldest_at_last_tick: Option<u64>,
    /// Distinguishes queues whose id and address are reused before `QueueDestroyed` is delivered.
    creation_time: u64,
}

/// The parts of a [`Queue`] that are `Send`.
#[derive(Clone, Copy)]
struct QueueIdentity {
    id: u64,
    address: usize,
    agent: &'static aqlhook::Agent,
}

impl QueueIdentity {
    fn new(queue: &Queue) -> Self {
        Self { id: queue.id(), address: queue.handle().addr(), agent: queue.agent() }
    }

    fn matches(&self, queue: &Queue) -> bool {
        (self.id, self.address) == (queue.id(), queue.handle().addr())
    }
}

impl Plugin for Trace {
    const INFO: Info =
        Info::new("trace", "Writes every dispatch, with its GPU times, to a Perfetto trace")
            .needs(Needs::KERNELS)
            .needs(Needs::COMPLETION)
            .needs(Needs::ORIGIN)
            .needs(Needs::OPENCL_CALLS)
            .default_output("aqlhook.pftrace")
            .options(&[
                Opt::integer("top", "number of kernels in the summary at exit").default("10")
            ]);

    fn new(host: &Host) -> Result<Self> {
        Ok(Self {
            host: host.clone(),
            recorder: TraceRecorder::new(host)?,
            top_kernel_count: host.option("top")?,
            queues: Slab::new(),
            is_ticking: Arc::default(),
        })
    }

    fn rewriter(&mut self, queue: &Queue) -> Rewriter<Self> {
        match self.host.opencl_calls(queue) {
            Some(calls) => self
                .create_rewriter(queue, move |dispatch| calls.of(dispatch).map(|call| call.id())),
            None => self.create_rewriter(queue, |_| NoCall),
        }
    }

    fn event(&mut self, event: Event<'_>) -> Result {
        match event {
            Event::Opencl(OpenclEvent::Returned { call, end, status }) => {
                self.recorder.record_call(&Call {
                    id: call.id(),
                    name: call.name(),
                    thread: call.thread(),
                    start: call.start(),
                    end,
                    command_queue: call.command_queue().unwrap_or(0),
                    error: status,
                })?;
            }
            Event::QueueDestroyed(queue) => {
                let matching = self.queues.iter().filter(|(_, traced)| traced.queue.matches(queue));
                if let Some((key, _)) = matching.min_by_key(|(_, traced)| traced.creation_time) {
                    self.remove_queue(key)?;
                }
            }
            // Runtime shutdown destroys the remaining queues without `QueueDestroyed` events.
            Event::RuntimeShutDown => {
                let queues = self.queues.iter_mut();
                let keys = queues
                    .filter_map(|(key, traced)| traced.outstanding.is_abandoned().then_some(key));
                for key in Vec::from_iter(keys) {
                    self.remove_queue(key)?;
                }
            }
            Event::QueueInactivated(stopped) => {
                self.mark_queues(|queue| queue.matches(stopped).then_some(Mark::Incomplete))?;
            }
            // The process may abort next, but the other queues continue if it does not.
            Event::QueueError { queue: stopped, .. } => self.mark_queues(|queue| {
                Some(if queue.matches(stopped) { Mark::Incomplete } else { Mark::Pending })
            })?,
            Event::MemoryFault { .. } | Event::GpuReset { .. } => {
                self.mark_queues(|_| Some(Mark::Incomplete))?;
            }
            Event::CodeObjectUnloaded(code) => {
                let queues = self.queues.iter_mut();
                let dispatches = queues.flat_map(|(_, queue)| queue.outstanding.read_all());
                self.recorder.evict_code_object(code, dispatches);
            }
            _ => {}
        }
        Ok(())
    }

    /// Marks the dispatches of stalled queues, so that they are in the file after SIGKILL.
    fn tick(&mut self) -> Result {
        let mut is_idle = true;
        for (_, traced) in &mut self.queues {
            let oldest = traced.outstanding.find_oldest();
            is_idle &= oldest.is_none();
            let previous = std::mem::replace(&mut traced.oldest_at_last_tick, oldest);
            if oldest.is_some() && oldest == previous {
                traced.mark_dispatches(Mark::Pending, &mut self.recorder)?;
            }
        }
        // Stop at the second idle tick, which sees any launch that read `is_ticking` as still set.
        if !self.is_ticking.swap(!is_idle, Ordering::SeqCst) && is_idle {
            self.host.tick_every(Duration::ZERO);
            if self.is_ticking.load(Ordering::SeqCst) {
                self.host.tick_every(STALL_CHECK_PERIOD);
            }
        }
        Ok(())
    }

    fn finish(&mut self) -> Result {
        self.mark_queues(|_| Some(Mark::Incomplete))?;
        let Some(mut text) = self.recorder.finish(self.top_kernel_count)? else { return Ok(()) };
        if let Some(path) = self.host.output_path() {
            text += &format!("aqlhook: trace: wrote {}\n", Harmless(&path.to_string_lossy()));
        }
        self.host.write_stderr(&text);
        Ok(())
    }
}

/// The zero-sized call id for a queue that OpenCL did not create. It adds nothing to a callback.
struct NoCall;

impl From<NoCall> for Option<u64> {
    fn from(_: NoCall) -> Self {
        None
    }
}

impl Trace {
    fn create_rewriter<CallId: Into<Option<u64>> + Send + 'static>(
        &mut self,
        queue: &Queue,
        find_call_id: impl Fn(aqlhook::Dispatch<'_>) -> CallId + Send + 'static,
    ) -> Rewriter<Self> {
        let (mut launches, outstanding) = create_channel();
        let key = self.queues.insert(TracedQueue {
            queue: QueueIdentity::new(queue),
            outstanding,
            oldest_at_last_tick: None,
            creation_time: self.host.now(),
        }) as u64;
        let (host, is_ticking) = (self.host.clone(), Arc::clone(&self.is_ticking));
        let mut has_claimed_output = false;
        Rewriter::<Self>::new(move |batch, out| {
            for dispatch in batch.dispatches() {
                if !std::mem::replace(&mut has_claimed_output, true) {
                    // Replaces an earlier run's file now, in case this run crashes before a record.
                    host.output_path();
                }
                let (origin, kernel_id) = (dispatch.input().origin(), dispatch.kernel().id());
                let sequence = launches.push(LaunchRecord { launch: *dispatch, origin, kernel_id });
                let (token, call_id) = (key << SEQUENCE_BITS | sequence, find_call_id(dispatch));
                out.forward(dispatch).on_complete(move |trace, completion| {
                    trace.handle_completion(completion, token, call_id.into())
                });
            }
            if !is_ticking.load(Ordering::Relaxed) {
                is_ticking.store(true, Ordering::SeqCst);
                host.tick_every(STALL_CHECK_PERIOD);
            }
        })
    }

    fn handle_completion(&mut self, completion: &Completion, token: u64, call_id: Option<u64>) {
        let (key, sequence) = (token >> SEQUENCE_BITS, token & ((1 << SEQUENCE_BITS) - 1));
        let marked = self.queues[key as usize].outstanding.remove_completed(sequence);
        self.recorder
            .record_completion(completion, call_id.unwrap_or(0), marked)
            .expect("the framework reports a failed output itself");
    }

    fn mark_queues(&mut self, get_mark: impl Fn(&QueueIdentity) -> Option<Mark>) -> io::Result<()> {
        for (_, traced) in &mut self.queues {
            if let Some(mark) = get_mark(&traced.queue) {
                traced.mark_dispatches(mark, &mut self.recorder)?;
            }
        }
        Ok(())
    }

    fn remove_queue(&mut self, key: usize) -> io::Result<()> {
        let mut traced = self.queues.remove(key);
        traced.mark_dispatches(Mark::Incomplete, &mut self.recorder)?;
        self.recorder.evict_queue(traced.queue.agent, traced.queue.id);
        Ok(())
    }
}

impl TracedQueue {
    fn mark_dispatches(&mut self, mark: Mark, recorder: &mut TraceRecorder) -> io::Result<()> {
        recorder.record_marks(self.queue.agent, self.queue.id, self.outstanding.read_all(), mark)
    }
}
