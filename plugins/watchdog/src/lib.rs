//! The `watchdog` plugin: reports which kernel hung or faulted. It adds no packet and no ordering
//! to a queue.
//!
//! The rewriter records packets in `history`. On each tick, `queue_monitor` checks each queue for
//! progress. After a timeout or a fault, `snapshot` classifies the recorded packets and `report`
//! formats them.
#![forbid(unsafe_code)]

mod error_codes;
mod history;
mod queue_monitor;
mod report;
mod snapshot;

use std::sync::Arc;
use std::time::Duration;

use aqlhook::{Event, Host, Info, Needs, Opt, Output, Plugin, Queue, Result, Rewriter};

use history::{EXTRA_HISTORY_RECORDS, HistoryWriter, PooledHistory};
use queue_monitor::QueueMonitor;
use report::WatchdogReport;
use snapshot::QueueSnapshot;

const MAX_TICK_INTERVAL: Duration = Duration::from_secs(1);

/// The `watchdog` plugin.
pub struct Watchdog {
    host: Host,
    output: Output,
    timeout: Duration,
    context_packet_count: usize,
    monitors: Vec<QueueMonitor>,
}

impl Plugin for Watchdog {
    const INFO: Info = Info::new("watchdog", "Reports which kernel hung or faulted")
        .needs(Needs::OUTPUT)
        .needs(Needs::KERNELS)
        .needs(Needs::COMPLETION_COUNT)
        .options(&[
            Opt::duration("timeout", "how long a queue may make no progress; 0 for no limit")
                .default("30s"),
            Opt::integer("context", "packets to show before and after those that may be running")
                .default("3"),
        ])
        .commands("report  what each queue is doing now");

    fn new(host: &Host) -> Result<Self> {
        let (timeout, context_packet_count): (Duration, _) =
            (host.option("timeout")?, host.option("context")?);
        if context_packet_count > EXTRA_HISTORY_RECORDS {
            return Err(format!(
                "context is {context_packet_count}; the limit is {EXTRA_HISTORY_RECORDS}"
            )
            .into());
        }
        host.tick_every((timeout / 8).min(MAX_TICK_INTERVAL));
        Ok(Self {
            host: host.clone(),
            output: host.output(),
            timeout,
            context_packet_count,
            monitors: Vec::new(),
        })
    }

    fn rewriter(&mut self, queue: &Queue) -> Rewriter<Self> {
        let history = Arc::new(PooledHistory::new());
        self.monitors.push(QueueMonitor::new(queue, Arc::clone(&history)));
        let mut writer = HistoryWriter::new(history, queue.slots());
        Rewriter::new(move |batch, out| {
            for input in batch {
                let history = writer.record_packet(input);
                out.forward(input)
                    .marker(move |placed| history.assign_packet_id(placed.packet_id()));
            }
        })
    }

    fn event(&mut self, event: Event<'_>) -> Result {
        match event {
            Event::QueueDestroyed(_) | Event::RuntimeShutDown => {
                self.monitors.retain(|monitor| self.host.queue_indices(&monitor.queue).is_some());
            }
            Event::CodeObjectUnloaded(_) => {
                for monitor in &mut self.monitors {
                    monitor.release_unloaded_kernels(&self.host);
                }
            }
            Event::QueueInactivated(queue) => {
                self.stop_monitoring(|monitored| monitored.id() == queue.id())
            }
            Event::QueueError { queue, status } => {
                let title = format!(
                    "queue {} has stopped: {}",
                    queue.id(),
                    error_codes::describe_status(status)
                );
                self.report_fault(&title, None, |monitored| monitored.id() == queue.id());
                self.stop_monitoring(|monitored| monitored.id() == queue.id());
            }
            Event::MemoryFault { agent, address, reasons } => {
                let (gpu, reasons) = (agent.index(), error_codes::describe_fault_reasons(reasons));
                let title = format!("memory fault on GPU {gpu} at {address:#x}: {reasons}");
                self.report_fault(&title, Some(address), |monitored| {
                    monitored.agent().index() == gpu
                });
            }
            Event::GpuReset { agent, causes } => {
                let (gpu, causes) = (agent.index(), error_codes::describe_reset_causes(causes));
                let is_on_gpu = |queue: &Queue| queue.agent().index() == gpu;
                let title = format!("the driver has reset GPU {gpu}: {causes}");
                self.report_fault(&title, None, is_on_gpu);
                self.stop_monitoring(is_on_gpu);
            }
            _ => {}
        }
        Ok(())
    }

    fn tick(&mut self) -> Result {
        let (now, is_paused) = (self.host.running_time(), self.host.is_paused());
        for monitor in &mut self.monitors {
            if is_paused {
                monitor.last_progress_time = now;
            } else if let Some(stall) = monitor.update_progress(&self.host, now) {
                let (queue, seconds) = (monitor.queue.id(), stall.as_secs_f64());
                self.output.write_now(format_args!(
                    "watchdog: queue {queue} resumed after {seconds:.1}s (process {})\n",
                    std::process::id()
                ));
            }
        }
        if self.monitors.iter().any(|monitor| monitor.has_timed_out(now, self.timeout)) {
            self.report_stalls(now);
        }
        Ok(())
    }

    fn command(&mut self, words: &[&str]) -> Result<String> {
        match words {
            [word] if word.eq_ignore_ascii_case("report") => {
                let snapshots = self.take_snapshots();
                Ok(self.format_report("report on request", &snapshots, snapshots.iter(), None))
            }
            _ => Err("the only command is `report`".into()),
        }
    }
}

impl Watchdog {
    /// Removes the monitors of destroyed queues, and returns one snapshot for each remaining
    /// element of `monitors`, in the same order.
    fn take_snapshots(&mut self) -> Vec<QueueSnapshot> {
        let mut snapshots = Vec::new();
        self.monitors.retain_mut(|monitor| {
            let Some(snapshot) = monitor.take_snapshot(&self.host, self.context_packet_count)
            else {
                return false;
            };
            snapshots.push(snapshot);
            true
        });
        snapshots
    }

    fn format_report<'a>(
        &self,
        title: &str,
        all_snapshots: &'a [QueueSnapshot],
        shown_snapshots: impl Iterator<Item = &'a QueueSnapshot>,
        fault_address: Option<u64>,
    ) -> String {
        let (host, context_packet_count) = (&self.host, self.context_packet_count);
        WatchdogReport {
            host,
            title,
            all_snapshots,
            shown_snapshots: shown_snapshots.collect(),
            context_packet_count,
            fault_address,
        }
        .to_string()
    }

    fn stop_monitoring(&mut self, is_stopped: impl Fn(&Queue) -> bool) {
        for monitor in &mut self.monitors {
            monitor.is_stopped |= is_stopped(&monitor.queue);
        }
    }

    fn report_fault(
        &mut self,
        title: &str,
        address: Option<u64>,
        is_affected: impl Fn(&Queue) -> bool,
    ) {
        let snapshots = self.take_snapshots();
        let affected = snapshots.iter().filter(|snapshot| is_affected(&snapshot.queue));
        self.output.write_now(format_args!(
            "{}",
            self.format_report(title, &snapshots, affected, address)
        ));
        self.host.count_finding();
        for (monitor, snapshot) in self.monitors.iter_mut().zip(&snapshots) {
            if is_affected(&monitor.queue) {
                monitor.mark_reported(snapshot);
            }
        }
    }

    fn report_stalls(&mut self, now: u64) {
        let snapshots = self.take_snapshots();
        self.propagate_progress_times(&snapshots);
        let mut stalled = Vec::new();
        for (monitor, snapshot) in self.monitors.iter_mut().zip(&snapshots) {
            // The queue may have advanced since `update_progress` sampled it.
            if monitor.has_timed_out(now, self.timeout) && monitor.is_still_stalled(snapshot) {
                monitor.mark_reported(snapshot);
                stalled.push(snapshot);
            }
        }
        let certainty = stalled
            .iter()
            .filter_map(|snapshot| snapshot.find_outstanding_work())
            .map(|work| work.is_certain);
        let Some(is_certain) = certainty.max() else { return };
        let title = match is_certain {
            true => format!("no progress for {:?}", self.timeout),
            false => format!("possibly no progress for {:?}", self.timeout),
        };
        let report = self.format_report(&title, &snapshots, stalled.into_iter(), None);
        self.output.write_now(format_args!("{report}"));
        if is_certain {
            self.host.count_finding();
        }
    }

    /// Gives each queue that waits for another queue the later of their two `last_progress_time`s.
    fn propagate_progress_times(&mut self, snapshots: &[QueueSnapshot]) {
        let mut dependencies = Vec::new();
        for (waiter, snapshot) in snapshots.iter().enumerate() {
            for signal in snapshot.collect_blocking_signals(&self.host) {
                let is_producer =
                    |&producer: &usize| snapshots[producer].find_signal_producer(signal).is_some();
                dependencies.extend(
                    (0..snapshots.len()).filter(is_producer).map(|producer| (waiter, producer)),
                );
            }
        }
        let monitors = &mut self.monitors;
        while let Some(&(waiter, producer)) = (dependencies.iter()).find(|&&(waiter, producer)| {
            monitors[waiter].last_progress_time < monitors[producer].last_progress_time
        }) {
            monitors[waiter].last_progress_time = monitors[producer].last_progress_time;
        }
    }
}
