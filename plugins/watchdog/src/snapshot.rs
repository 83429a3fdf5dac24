//! Infers the state of a queue's packets from the read index, barrier bits, signals and the
//! completion count.
//!
//! A packet below the read index has been launched. A packet whose signal is 0 has completed. A
//! packet with the barrier bit is launched only when all earlier packets have completed, and a
//! packet that is not a dispatch completes before any later packet starts. A signal above 0 proves
//! nothing, because the application may have reset it.
//!
//! The framework counts the incomplete packets that have no signal. If that count exceeds the
//! number of such packets not yet launched, the difference is running.

use std::collections::{BTreeSet, HashMap};

use aqlhook::aql::{Kind, Packet, Signal};
use aqlhook::{Host, Kernel, Queue, QueueIndices};

use crate::history::{HistoryRecord, PacketHistory, RecordedKernel};

/// The scan for completed packets past the read index stops after this many incomplete signals.
const MAX_SIGNALS_AHEAD: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PacketState {
    Completed,
    /// Launched, with no evidence of completion.
    Launched,
    /// The first packet not known to be launched, with no unmet dependency.
    Next,
    /// Launched or next, with an unmet signal dependency.
    Blocked,
    Waiting,
}

pub struct SnapshotEntry {
    /// `None` while the packet waits for a slot in the hardware queue.
    pub id: Option<u64>,
    pub record: HistoryRecord,
    pub state: PacketState,
    /// The value of the completion signal, if that value suggests an incomplete packet.
    pub pending_signal_value: Option<i64>,
}

/// Work that a queue has yet to finish.
#[derive(Clone, Copy)]
pub struct OutstandingWork {
    /// The id of the packet that blocks the queue.
    pub packet_id: u64,
    /// False if the ring is empty, and the only evidence is an application signal.
    pub is_certain: bool,
}

pub struct QueueSnapshot {
    pub queue: Queue,
    pub indices: QueueIndices,
    /// Packets below this id have been launched. The read index may be lower.
    pub first_unlaunched_id: u64,
    /// In queue order.
    pub entries: Vec<SnapshotEntry>,
    /// At least this many launched packets without a signal have not completed.
    pub running_count: usize,
}

impl SnapshotEntry {
    pub fn completion_signal(&self) -> Option<Signal> {
        self.record.packet.completion_signal().filter(|signal| signal.is_some())
    }

    pub fn is_in_flight(&self) -> bool {
        matches!(self.state, PacketState::Launched | PacketState::Next | PacketState::Blocked)
    }

    /// Whether the framework's completion count includes this packet.
    fn is_counted(&self) -> bool {
        self.record.packet.completion_signal() == Some(Signal::NONE)
    }

    fn has_id_below(&self, end: u64) -> bool {
        self.id.is_some_and(|id| id < end)
    }
}

impl QueueSnapshot {
    /// Includes `context_packet_count` packets before the oldest that may be running.
    /// `completed_ids` caches the ids whose signals have been observed at 0. Returns `None` if
    /// `queue` is destroyed.
    pub fn capture(
        host: &Host,
        queue: &Queue,
        history: &PacketHistory,
        completed_ids: &mut BTreeSet<u64>,
        context_packet_count: usize,
    ) -> Option<Self> {
        // Read first, so that `history` contains every packet in the hardware queue.
        let indices = host.queue_indices(queue)?;
        // Read second, so that it includes every packet below `indices.write` and none past
        // `history`.
        let incomplete_count = host.incomplete_count(queue);
        let entries = collect_recent_entries(history, indices.read, context_packet_count);
        let (queue, first_unlaunched_id) = (queue.clone(), indices.read);
        let mut snapshot = Self { queue, indices, first_unlaunched_id, entries, running_count: 0 };
        snapshot.scan_past_read_index(host, completed_ids);
        snapshot.classify_launched_packets(host, completed_ids);
        if let Some(incomplete_count) = incomplete_count {
            snapshot.apply_incomplete_count(incomplete_count);
        }
        snapshot.classify_next_packet(host);
        *completed_ids = completed_ids
            .split_off(&snapshot.entries.first().and_then(|entry| entry.id).unwrap_or(0));
        Some(snapshot)
    }

    fn scan_past_read_index(&mut self, host: &Host, completed_ids: &mut BTreeSet<u64>) {
        let ahead = self.entries.iter().filter(|entry| !entry.has_id_below(self.indices.read));
        let mut incomplete_count = 0;
        for (id, signal) in ahead.filter_map(|entry| entry.id.zip(entry.completion_signal())) {
            if completed_ids.contains(&id) || host.signal_value(signal) == Some(0) {
                completed_ids.insert(id);
                self.first_unlaunched_id = id + 1;
            } else if incomplete_count == MAX_SIGNALS_AHEAD {
                break;
            } else {
                incomplete_count += 1;
            }
        }
    }

    fn classify_launched_packets(&mut self, host: &Host, completed_ids: &mut BTreeSet<u64>) {
        // A signal of value N accounts for the last N packets that use it; earlier packets belong
        // to a previous use.
        let mut use_counts: HashMap<Signal, i64> = HashMap::new();
        let mut precedes_barrier_bit = false;
        for entry in self.entries.iter_mut().rev() {
            let use_count = entry.completion_signal().map(|signal| {
                *use_counts.entry(signal).and_modify(|use_count| *use_count += 1).or_insert(1)
            });
            let Some(id) = entry.id.filter(|&id| id < self.first_unlaunched_id) else { continue };
            let packet = &entry.record.packet;
            entry.state = PacketState::Completed;
            let has_launched_successor =
                packet.launch().is_none() && id + 1 < self.first_unlaunched_id;
            if !precedes_barrier_bit && !has_launched_successor && !completed_ids.contains(&id) {
                let value = entry.completion_signal().and_then(|signal| host.signal_value(signal));
                if value == Some(0) {
                    completed_ids.insert(id);
                } else if !is_barrier(packet) {
                    entry.state = PacketState::Launched;
                } else if !find_unmet_dependencies(host, packet).is_empty() {
                    entry.state = PacketState::Blocked;
                }
                entry.pending_signal_value =
                    value.filter(|_| entry.is_in_flight() && value >= use_count);
            }
            precedes_barrier_bit |= packet.header().barrier();
        }
    }

    /// Must run after [`Self::classify_launched_packets`] and before
    /// [`Self::classify_next_packet`].
    fn apply_incomplete_count(&mut self, incomplete_count: u64) {
        let (first_unlaunched_id, write_index) = (self.first_unlaunched_id, self.indices.write);
        let ahead = self
            .entries
            .iter()
            .filter(|entry| entry.id.is_some_and(|id| id >= first_unlaunched_id));
        let in_ring = ahead.clone().filter(|entry| entry.has_id_below(write_index));
        // These cannot start while a launched packet is incomplete.
        let ordered = in_ring.clone().skip_while(|entry| !entry.record.packet.header().barrier());
        let ordered_count = ordered.filter(|entry| entry.is_counted()).count() as u64;
        let max_ahead_count = ahead.filter(|entry| entry.is_counted()).count() as u64;

        let candidates =
            self.entries.iter_mut().filter(|entry| entry.is_counted() && entry.is_in_flight());
        if incomplete_count <= ordered_count {
            for entry in candidates {
                entry.state = PacketState::Completed;
            }
        } else {
            let running_count = incomplete_count.saturating_sub(max_ahead_count) as usize;
            self.running_count = running_count.min(candidates.count());
        }
    }

    /// The launched packets without a signal, of which `running_count` or more are incomplete.
    pub fn iter_possibly_running(&self) -> impl Iterator<Item = &SnapshotEntry> {
        self.entries.iter().filter(|entry| self.is_possibly_running(entry))
    }

    pub fn is_possibly_running(&self, entry: &SnapshotEntry) -> bool {
        let is_launched = entry.is_in_flight() && entry.has_id_below(self.first_unlaunched_id);
        self.running_count > 0 && is_launched && entry.is_counted()
    }

    /// Whether a signal, the count or the read index shows that a launch of `kernel` is incomplete.
    pub fn has_incomplete_launch(&self, kernel: &Kernel) -> bool {
        self.entries.iter().any(|entry| {
            let recorded = entry.record.kernel.as_ref().and_then(RecordedKernel::as_retained);
            let is_running =
                entry.pending_signal_value.is_some() || self.is_possibly_running(entry);
            recorded == Some(kernel)
                && (is_running || !entry.has_id_below(self.first_unlaunched_id))
        })
    }

    fn classify_next_packet(&mut self, host: &Host) {
        let has_pending = self.running_count > 0
            || self.entries.iter().any(|entry| entry.pending_signal_value.is_some());
        if let Some(next) =
            self.entries.iter_mut().find(|entry| entry.id == Some(self.first_unlaunched_id))
        {
            let packet = &next.record.packet;
            if !find_unmet_dependencies(host, packet).is_empty() {
                next.state = PacketState::Blocked;
            } else if !(is_barrier(packet) || has_pending && packet.header().barrier()) {
                next.state = PacketState::Next;
            }
        }
    }

    pub fn find_outstanding_work(&self) -> Option<OutstandingWork> {
        let is_pending = |entry: &&SnapshotEntry| {
            entry.pending_signal_value.is_some() || self.is_possibly_running(entry)
        };
        let pending_id = self.entries.iter().find(is_pending).and_then(|entry| entry.id);
        let is_certain = self.first_unlaunched_id < self.indices.write || self.running_count > 0;
        Some(OutstandingWork {
            packet_id: pending_id.or(is_certain.then_some(self.first_unlaunched_id))?,
            is_certain,
        })
    }

    /// Returns the first incomplete packet whose completion signal is `signal`.
    pub fn find_signal_producer(&self, signal: Signal) -> Option<&SnapshotEntry> {
        self.entries.iter().find(|entry| {
            let is_incomplete = entry.pending_signal_value.is_some()
                || !entry.has_id_below(self.first_unlaunched_id);
            is_incomplete && entry.completion_signal() == Some(signal)
        })
    }

    /// Returns the signals that another queue may still change: this queue's unmet dependencies,
    /// and the completion signals that are its only evidence of work and that the other queue may
    /// have reused.
    pub fn collect_blocking_signals(&self, host: &Host) -> Vec<Signal> {
        let is_uncertain = self.find_outstanding_work().is_some_and(|work| !work.is_certain);
        let mut signals = Vec::new();
        for entry in &self.entries {
            if entry.state == PacketState::Blocked {
                signals.extend(
                    find_unmet_dependencies(host, &entry.record.packet)
                        .iter()
                        .map(|(signal, _)| *signal),
                );
            }
            signals.extend(
                entry
                    .completion_signal()
                    .filter(|_| is_uncertain && entry.pending_signal_value.is_some()),
            );
        }
        signals
    }
}

fn collect_recent_entries(
    history: &PacketHistory,
    read_index: u64,
    context_packet_count: usize,
) -> Vec<SnapshotEntry> {
    let (mut entries, mut end) = (Vec::new(), usize::MAX);
    history.visit_backwards(|id, record| {
        let entry =
            SnapshotEntry { id, record, state: PacketState::Waiting, pending_signal_value: None };
        if entry.has_id_below(read_index) && entry.record.packet.header().barrier() {
            end = end.min(entries.len() + 1 + context_packet_count);
        }
        entries.push(entry);
        entries.len() < end
    });
    entries.reverse();
    entries
}

fn is_barrier(packet: &Packet) -> bool {
    matches!(packet.kind(), Kind::BarrierAnd(_) | Kind::BarrierOr(_) | Kind::BarrierValue(_))
}

/// Returns the unmet dependency signals of `packet`, each with its value, or `None` if destroyed.
pub fn find_unmet_dependencies(host: &Host, packet: &Packet) -> Vec<(Signal, Option<i64>)> {
    let signals = match packet.kind() {
        Kind::BarrierAnd(barrier) | Kind::BarrierOr(barrier) => &barrier.dependencies[..],
        Kind::BarrierValue(wait) => std::slice::from_ref(&wait.signal),
        Kind::ExtendedDispatch(launch) => std::slice::from_ref(&launch.dependency_signal),
        _ => &[],
    };
    let is_met = |value: i64| match packet.kind() {
        Kind::BarrierValue(wait) => {
            wait.condition.holds(value & wait.mask, wait.value) == Some(true)
        }
        _ => value == 0,
    };
    let (met, unmet): (Vec<_>, Vec<_>) = (signals.iter().filter(|signal| signal.is_some()))
        .map(|&signal| (signal, host.signal_value(signal)))
        .partition(|(_, value)| value.is_some_and(is_met));
    let is_barrier_or = matches!(packet.kind(), Kind::BarrierOr(_));
    if is_barrier_or && !met.is_empty() { Vec::new() } else { unmet }
}
