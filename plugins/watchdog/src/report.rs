//! Formats queue snapshots as the text of a report.

use std::cmp::Reverse;
use std::fmt::{self, Display, Formatter};

use aqlhook::{ArgumentKind, Host, Kernel, QueueIndices};

use crate::history::is_unloaded;
use crate::snapshot::{PacketState, QueueSnapshot, SnapshotEntry, find_unmet_dependencies};

/// The limit on in-flight packets shown for each queue, in addition to `context_packet_count`.
const MAX_IN_FLIGHT_SHOWN: usize = 16;
/// The limit on argument bytes read for each kernel, whatever size its descriptor declares.
const MAX_ARGUMENT_BYTES: usize = 64 << 10;
/// The limit on argument bytes shown for a kernel without metadata.
const MAX_RAW_ARGUMENT_BYTES: usize = 128;
/// A pointer argument this far below the fault address, or further, is not reported.
const MAX_FAULT_DISTANCE: u64 = 1 << 32;
/// The granularity of the fault address that the driver reports.
const PAGE_BYTES: u64 = 4096;

pub struct WatchdogReport<'a> {
    pub host: &'a Host,
    pub title: &'a str,
    /// Searched for the packets that complete a signal.
    pub all_snapshots: &'a [QueueSnapshot],
    pub shown_snapshots: Vec<&'a QueueSnapshot>,
    pub context_packet_count: usize,
    pub fault_address: Option<u64>,
}

impl Display for WatchdogReport<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "watchdog: {} (process {})", self.title, std::process::id())?;
        if self.host.is_paused() {
            writeln!(f, "The watchdog is paused, and has not seen the latest packets.")?;
        }
        self.shown_snapshots.iter().try_for_each(|snapshot| self.write_queue(f, snapshot))?;
        let mut entries = self.shown_snapshots.iter().flat_map(|snapshot| &snapshot.entries);
        if entries
            .any(|entry| entry.state != PacketState::Completed && entry.record.kernel.is_some())
        {
            writeln!(
                f,
                "Arguments are read now. Those of a kernel that has in fact completed may have been overwritten."
            )
        } else if self.fault_address.is_some() {
            writeln!(
                f,
                "No kernel that the watchdog has seen is running. The cause may be a copy, or the runtime's own kernel."
            )
        } else {
            Ok(())
        }
    }
}

impl WatchdogReport<'_> {
    fn write_queue(&self, f: &mut Formatter<'_>, snapshot: &QueueSnapshot) -> fmt::Result {
        let QueueSnapshot {
            queue,
            indices: QueueIndices { read, write },
            first_unlaunched_id,
            entries,
            ..
        } = snapshot;
        let (id, gpu) = (queue.id(), queue.agent().index());
        write!(f, "queue {id} on GPU {gpu}: read index {read}, write index {write}")?;
        if first_unlaunched_id >= write && !entries.iter().any(SnapshotEntry::is_in_flight) {
            return writeln!(f, ", idle");
        }
        writeln!(f)?;
        let select_entries = |states: &[PacketState]| {
            Vec::from_iter(entries.iter().filter(|entry| states.contains(&entry.state)))
        };

        let completed = select_entries(&[PacketState::Completed]);
        let last = &completed[completed.len().saturating_sub(self.context_packet_count)..];
        self.write_section(f, snapshot, "known to have completed", last, 0)?;

        let mut running = select_entries(&[PacketState::Launched, PacketState::Next]);
        running.sort_by_key(|entry| {
            Reverse((
                entry.state == PacketState::Next,
                entry.pending_signal_value.is_some(),
                entry.id,
            ))
        });
        let omitted_count = running
            .drain(running.len().min(MAX_IN_FLIGHT_SHOWN + self.context_packet_count)..)
            .count();
        running.sort_by_key(|entry| entry.id);
        self.write_section(f, snapshot, "may be running", &running, omitted_count)?;
        self.write_section(f, snapshot, "blocked", &select_entries(&[PacketState::Blocked]), 0)?;

        if first_unlaunched_id < write
            && entries.iter().all(|entry| entry.id != Some(*first_unlaunched_id))
        {
            writeln!(
                f,
                "  packet {first_unlaunched_id} is next, and the watchdog has not seen it: it is a barrier that blocks the queue for another plugin, a later plugin added it, or a filter or a pause hid it"
            )?;
        }
        let waiting = select_entries(&[PacketState::Waiting]);
        let (first, omitted) = waiting.split_at(waiting.len().min(self.context_packet_count));
        self.write_section(f, snapshot, "not known to have started", first, omitted.len())
    }

    fn write_section(
        &self,
        f: &mut Formatter<'_>,
        snapshot: &QueueSnapshot,
        heading: &str,
        entries: &[&SnapshotEntry],
        omitted_count: usize,
    ) -> fmt::Result {
        if entries.len() + omitted_count > 0 {
            writeln!(f, "  {heading}:")?;
        }
        entries.iter().try_for_each(|entry| self.write_entry(f, snapshot, entry))?;
        if omitted_count > 0 {
            writeln!(f, "    {omitted_count} not shown")?;
        }
        Ok(())
    }

    fn write_entry(
        &self,
        f: &mut Formatter<'_>,
        snapshot: &QueueSnapshot,
        entry: &SnapshotEntry,
    ) -> fmt::Result {
        writeln!(f, "    {}", format_label(entry))?;
        let packet = &entry.record.packet;
        match (entry.state, entry.pending_signal_value.zip(entry.completion_signal())) {
            (PacketState::Launched, Some((value, signal))) => writeln!(
                f,
                "      launched, and its signal {signal} is {value}: it has not ended, unless the program has set that again"
            )?,
            (PacketState::Launched, None) if snapshot.is_possibly_running(entry) => {
                match (snapshot.running_count, snapshot.iter_possibly_running().count()) {
                    (running, candidate_count) if running == candidate_count => {
                        writeln!(f, "      launched, and it has not ended")?
                    }
                    (running, candidate_count) => writeln!(
                        f,
                        "      launched; of the {candidate_count} such packets without a signal, {running} or more have not ended"
                    )?,
                }
            }
            (PacketState::Launched, None) => {
                writeln!(f, "      launched, and its completion is unknown")?
            }
            (PacketState::Next, _) => {
                writeln!(f, "      at the read index: it has started, or is the next to start")?
            }
            (PacketState::Blocked, _) => self.write_dependencies(f, entry)?,
            (PacketState::Completed, _) => return Ok(()),
            (PacketState::Waiting, _) => {}
        }
        if let Some((kernel, launch)) = entry.record.kernel.as_ref().zip(packet.launch()) {
            writeln!(f, "      {launch}")?;
            if kernel.as_retained().is_none_or(|kernel| is_unloaded(self.host, kernel)) {
                writeln!(f, "      its code object has been unloaded")?;
            }
            if let Some(kernel) = kernel.as_retained() {
                self.write_arguments(f, kernel, launch.kernarg_address(), entry.is_in_flight())?;
            }
        }
        Ok(())
    }

    fn write_dependencies(&self, f: &mut Formatter<'_>, entry: &SnapshotEntry) -> fmt::Result {
        for (signal, value) in find_unmet_dependencies(self.host, &entry.record.packet) {
            write!(f, "      waits for signal {signal}, which ")?;
            let producer = self.all_snapshots.iter().find_map(|snapshot| {
                Some((snapshot.queue.id(), snapshot.find_signal_producer(signal)?))
            });
            match (value, producer) {
                (None, _) => writeln!(f, "has been destroyed, or is not a signal")?,
                (Some(value), Some((queue, entry))) => writeln!(
                    f,
                    "is {value}; queue {queue} completes it with {}",
                    format_label(entry)
                )?,
                (Some(value), None) => writeln!(
                    f,
                    "is {value}; no packet that the watchdog has seen completes it, so the host, a copy or a kernel must"
                )?,
            }
        }
        Ok(())
    }

    fn write_arguments(
        &self,
        f: &mut Formatter<'_>,
        kernel: &Kernel,
        address: u64,
        is_in_flight: bool,
    ) -> fmt::Result {
        let size = kernel.kernarg_size().min(MAX_ARGUMENT_BYTES);
        let Some(bytes) = self.host.peek_memory(address, size) else {
            return writeln!(f, "      arguments: the host cannot read {address:#x}");
        };
        let values = kernel.read_arguments(&bytes).filter(|value| !value.is_hidden());
        let mut texts = Vec::from_iter(values.clone().map(|value| value.to_string()));
        if kernel.metadata().is_none() {
            let word =
                |bytes: &[u8]| bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
            let words = bytes[..size.min(MAX_RAW_ARGUMENT_BYTES)].chunks(8).map(word);
            texts.extend(words.map(|word| format!("{word:#x}")));
        }
        if !texts.is_empty() {
            writeln!(f, "      arguments: {}", texts.join(", "))?;
        }

        let Some(fault) = self.fault_address.filter(|_| is_in_flight) else { return Ok(()) };
        let pointers =
            values.zip(1..).filter(|(value, _)| value.kind() == ArgumentKind::GlobalBuffer);
        let distances = pointers.filter_map(|(value, number)| {
            let pointer: u64 = value.get()?;
            let is_near = pointer / PAGE_BYTES <= fault / PAGE_BYTES;
            is_near.then(|| (fault.saturating_sub(pointer), number))
        });
        match distances.min().filter(|(distance, _)| *distance < MAX_FAULT_DISTANCE) {
            Some((0, number)) => {
                writeln!(f, "      argument {number} points into the faulting page")
            }
            Some((distance, number)) => {
                writeln!(
                    f,
                    "      the fault is {distance:#x} bytes past where argument {number} points"
                )
            }
            None => Ok(()),
        }
    }
}

/// Formats the packet id, followed by the kernel's name or, without a kernel, the whole packet.
fn format_label(entry: &SnapshotEntry) -> impl Display {
    fmt::from_fn(move |f| {
        let index = entry.record.index;
        match entry.id {
            Some(id) if id == index => write!(f, "packet {id}: ")?,
            Some(id) => write!(f, "packet {id} (the program's {index}): ")?,
            None => write!(f, "the program's packet {index}, which is not in the ring yet: ")?,
        }
        match &entry.record.kernel {
            Some(kernel) => kernel.fmt(f),
            None => entry.record.packet.fmt(f),
        }
    })
}
