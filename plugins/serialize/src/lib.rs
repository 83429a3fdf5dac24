//! The `serialize` plugin: runs one kernel at a time, on each GPU or in the whole process.
//!
//! A [`Gate`](aqlhook::Gate) blocks each dispatch until its request is the first in a FIFO wait
//! queue; that request is the *holder*. A queue enqueues a request only when its next kernel has no
//! other dependency, so the holder never waits for another queue, and barriers between queues
//! cannot deadlock.
#![forbid(unsafe_code)]

mod burst;
mod exemptions;
mod wait_queue;

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use aqlhook::aql::Barrier;
use aqlhook::{Completion, Event, Host, Info, Needs, Opt, Plugin, Queue, Regex, Result, Rewriter};

use burst::{Burst, PendingLaunchCount};
use exemptions::Exemptions;
use wait_queue::{WaitQueue, WaitQueueEntry};

/// A kernel that blocks others for this long is named on stderr.
const WARNING_TIMEOUT: Duration = Duration::from_secs(10);
/// The limit on kernels reported for exceeding `overlap_timeout`.
const MAX_WARNINGS: usize = 20;

/// The `serialize` plugin.
pub struct Serialize {
    host: Host,
    is_per_gpu: bool,
    exempt_pattern: Option<Regex>,
    overlap_timeout: Duration,
    max_burst_length: u32,
    /// By GPU index. With `scope=process`, the only key is 0.
    wait_queues: BTreeMap<u32, WaitQueue>,
    is_ticking: bool,
    /// The ids of the kernels that have been named in a warning.
    warned_kernel_ids: HashSet<u64>,
}

impl Plugin for Serialize {
    const INFO: Info = Info::new("serialize", "Runs one kernel at a time")
        .needs(Needs::KERNELS)
        .needs(Needs::COMPLETION)
        .options(&[
            Opt::text("scope", "`gpu` for one kernel on each GPU, `process` for one in total")
                .default("gpu"),
            Opt::pattern("except", "kernels that may overlap others"),
            Opt::duration("patience", "timeout after which the next kernel overlaps; 0 for none")
                .default("0s"),
            Opt::integer(
                "burst",
                "the most consecutive launches of one kernel before other queues run",
            )
            .default("64"),
        ])
        .commands("status  which kernel is running, and which are waiting");

    fn new(host: &Host) -> Result<Self> {
        let scope: String = host.option("scope")?;
        let is_per_gpu = match scope.trim().to_lowercase().as_str() {
            "gpu" => true,
            "process" => false,
            _ => return Err(format!("scope must be gpu or process, not {scope:?}").into()),
        };
        let burst = host.option("burst")?;
        if burst == 0 {
            return Err("burst must be 1 or more".into());
        }
        Ok(Self {
            max_burst_length: burst,
            host: host.clone(),
            is_per_gpu,
            exempt_pattern: host.option("except")?,
            overlap_timeout: host.option("patience")?,
            wait_queues: BTreeMap::new(),
            is_ticking: false,
            warned_kernel_ids: HashSet::new(),
        })
    }

    fn rewriter(&mut self, queue: &Queue) -> Rewriter<Self> {
        let mut exemptions = Exemptions::new(self.exempt_pattern.clone());
        let (queue_id, gpu_index, max_burst_length) =
            (queue.id(), queue.agent().index(), self.max_burst_length);
        let mut current_burst: Option<Burst> = None;
        Rewriter::new(move |batch, out| {
            for input in batch {
                let Some(dispatch) =
                    input.dispatch().filter(|dispatch| !exemptions.is_exempt(dispatch.kernel()))
                else {
                    current_burst = None;
                    continue;
                };
                let has_joined = current_burst
                    .as_mut()
                    .is_some_and(|burst| burst.try_add_launch(&dispatch, max_burst_length));
                current_burst.take_if(|_| !has_joined);
                let burst = current_burst.get_or_insert_with(|| Burst::new(&dispatch));
                let pending_launches = burst.pending_launches.clone();
                let on_launch_end = move |plugin: &mut Self, _: &Completion| {
                    plugin.handle_launch_end(queue_id, gpu_index, &pending_launches)
                };
                let mut edit = out.forward(dispatch);
                if has_joined {
                    if !input.header().barrier() {
                        edit = edit.insert_before(Barrier::after_earlier_packets());
                    }
                    // Detected by polling, unless the queue's next gate reports the completion
                    // sooner.
                    edit.on_complete(on_launch_end);
                    continue;
                }
                if dispatch.dependency_signal().is_some() {
                    edit = edit.insert_before(Barrier::all([dispatch.dependency_signal()]));
                }
                let kernel = dispatch.kernel().clone();
                edit.gate(move |plugin, gate| {
                    plugin.enqueue_request(WaitQueueEntry {
                        queue_id,
                        gpu_index,
                        kernel,
                        gate: Some(gate),
                    })
                })
                .before_resume(on_launch_end);
            }
        })
    }

    fn event(&mut self, event: Event<'_>) -> Result {
        match event {
            Event::QueueDestroyed(queue)
            | Event::QueueInactivated(queue)
            | Event::QueueError { queue, .. } => {
                self.cancel_requests(|request| request.queue_id == queue.id())
            }
            // The event identifies no queue. Surviving queues enqueue new requests for their next
            // kernels.
            Event::MemoryFault { agent, .. } => {
                self.cancel_requests(|request| request.gpu_index == agent.index())
            }
            Event::GpuReset { agent, .. } => {
                self.cancel_requests(|request| request.gpu_index == agent.index())
            }
            Event::RuntimeShutDown => self.cancel_requests(|_| true),
            _ => {}
        }
        Ok(())
    }

    fn tick(&mut self) -> Result {
        let now = self.host.running_time();
        if !self.overlap_timeout.is_zero() {
            self.evict_timed_out_holders(now);
        }
        for wait_queue in self.wait_queues.values_mut() {
            if let Some(WaitQueueEntry { queue_id, gpu_index, kernel, .. }) =
                wait_queue.take_unreported_blocker(now, WARNING_TIMEOUT)
            {
                self.host.warn(format_args!(
                    "{kernel} on queue {queue_id} of GPU {gpu_index} has blocked other kernels for \
                     {WARNING_TIMEOUT:?}, and they are still waiting. If it waits for one of them, name it in `except`"
                ));
            }
        }
        self.update_tick_timer();
        Ok(())
    }

    fn command(&mut self, words: &[&str]) -> Result<String> {
        match words {
            [word] if word.eq_ignore_ascii_case("status") => {
                let status: String = self.wait_queues.values().map(WaitQueue::to_string).collect();
                Ok(if status.is_empty() {
                    "no serialized kernel is running\n".into()
                } else {
                    status
                })
            }
            _ => Err("the only command is `status`".into()),
        }
    }
}

impl Serialize {
    fn get_wait_queue(&mut self, gpu_index: u32) -> &mut WaitQueue {
        self.wait_queues.entry(if self.is_per_gpu { gpu_index } else { 0 }).or_default()
    }

    fn enqueue_request(&mut self, request: WaitQueueEntry) {
        let now = self.host.running_time();
        self.get_wait_queue(request.gpu_index).enqueue_request(request, now);
        if !self.is_ticking {
            self.update_tick_timer();
        }
    }

    fn handle_launch_end(
        &mut self,
        queue_id: u64,
        gpu_index: u32,
        pending_launches: &PendingLaunchCount,
    ) {
        let now = self.host.running_time();
        if pending_launches.decrement() {
            self.get_wait_queue(gpu_index).complete_request(queue_id, now);
        } else {
            self.get_wait_queue(gpu_index).record_progress(queue_id, now);
        }
    }

    fn cancel_requests(&mut self, should_cancel: impl Fn(&WaitQueueEntry) -> bool) {
        let now = self.host.running_time();
        for wait_queue in self.wait_queues.values_mut() {
            wait_queue.cancel_requests(&should_cancel, now);
        }
    }

    /// Starts the next kernel concurrently with each holder that has blocked it for
    /// `overlap_timeout`.
    fn evict_timed_out_holders(&mut self, now: u64) {
        let timeout = self.overlap_timeout;
        for kernel in self
            .wait_queues
            .values_mut()
            .filter_map(|wait_queue| wait_queue.evict_timed_out_holder(now, timeout))
        {
            if self.warned_kernel_ids.len() < MAX_WARNINGS
                && self.warned_kernel_ids.insert(kernel.id())
            {
                self.host.warn(format_args!(
                    "{kernel} has blocked other kernels for {timeout:?}, so the next one overlaps it. \
                     If it waits for other kernels, name it in `except`; if it is slow, raise `patience`"
                ));
            }
        }
    }

    /// Enables the tick timer only while a kernel waits.
    fn update_tick_timer(&mut self) {
        let is_needed = self.wait_queues.values().any(WaitQueue::has_waiters);
        if std::mem::replace(&mut self.is_ticking, is_needed) != is_needed {
            let shortest_timeout = match self.overlap_timeout {
                Duration::ZERO => WARNING_TIMEOUT,
                timeout => timeout.min(WARNING_TIMEOUT),
            };
            self.host.tick_every(if is_needed { shortest_timeout / 8 } else { Duration::ZERO });
        }
    }
}
