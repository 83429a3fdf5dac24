//! A streaming reader for traces.

use std::collections::BTreeMap;
use std::io::{self, Read};

use prost::Message;
use rustc_hash::FxHashMap;

use crate::packet_reader::{ChecksumStatus, PacketReadResult, TracePacketReader};
use crate::proto::{self, InternedData, TracePacket, TrackDescriptor};
use crate::record::{
    CALL_ID_BITS, Call, Clock, Dispatch, FORMAT_VERSION, FORMAT_WITHOUT_CHECKSUMS, Gpu, Mark,
    Process,
};
use crate::track_event::{self, TrackEvent};

/// An error in reading a trace. Each message continues a sentence that starts with the file name.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message describes it")]
pub enum Error {
    #[error("is empty, so it is not a trace")]
    Empty,
    #[error("is truncated before its first record")]
    CutOffHeader,
    #[error("is not a trace from aqlhook's `trace` plugin")]
    NotATrace,
    #[error(
        "has version {0} of the trace format, and this aqlhook reads up to {FORMAT_VERSION}; update aqlhook"
    )]
    TooNew(u32),
    #[error("is damaged after its first {0} bytes")]
    Damaged(u64),
    #[error("cannot be read: {0}")]
    Io(#[from] io::Error),
}

/// An item that [`Reader::next_entry`] returns.
pub enum Entry<'a> {
    /// The dispatches that follow are this process's.
    Process(Process),
    /// A dispatch, with the name of its launching thread.
    Dispatch(Dispatch<'a>, &'a str),
    /// A dispatch that has no completion in the file, with the name of its launching thread. Its
    /// `start` and `end` equal `launched`, and its `packet_id` and `call` are 0. These entries
    /// follow the other entries of their process.
    Incomplete(Dispatch<'a>, &'a str),
    /// A call to OpenCL, with the name of its thread.
    Call(Call<'a>, &'a str),
}

/// Reads a trace. Memory use does not grow with the trace's length.
pub struct Reader<R> {
    packet_reader: TracePacketReader<R>,
    clock: Clock,
    /// The track event of the last packet.
    last_event: TrackEvent,
    /// The process that comes next, once the incomplete dispatches of `process` have been returned.
    next_process: Option<ProcessStart>,
    process: ProcessReadState,
    run_id: String,
    /// The storage that the last [`Entry::Incomplete`] borrows from.
    incomplete: Option<MarkedDispatch>,
    is_at_end: bool,
    is_merge: bool,
    /// Whether the last packet that was read may end a file.
    has_end_marker: bool,
    has_truncated_packet: bool,
}

#[derive(Default)]
struct ProcessReadState {
    tracks: FxHashMap<u64, Track>,
    /// Maps an interned id to a unique name key and the name.
    names: FxHashMap<u64, (u64, String)>,
    name_count: u64,
    extents: FxHashMap<u64, [u64; 3]>,
    /// The time and track of the launch that has been read.
    pending_launch: Option<(u64, u64)>,
    /// The open slice's begin event; `kind` is 0 if no slice is open.
    slice_begin: TrackEvent,
    /// By the flow id of its launch, each dispatch that has a mark and no completion so far.
    marked_dispatches: BTreeMap<u64, MarkedDispatch>,
}

struct ProcessStart {
    process: Process,
    run_id: String,
    track: u64,
}

/// Owns its names, because the interning state may be cleared before the process ends.
struct MarkedDispatch {
    /// With empty names.
    dispatch: Dispatch<'static>,
    kernel_name: String,
    gpu_name: String,
    thread_track: u64,
}

enum Track {
    Thread { id: u32, name: String },
    Gpu(String),
    Queue { queue: u64, index: u32, name: String, node: u32 },
}

impl<R: Read> Reader<R> {
    /// Reads up to the first process descriptor, which identifies the file as an aqlhook trace.
    pub fn new(source: R) -> Result<Self, Error> {
        let mut reader = Self {
            packet_reader: TracePacketReader::new(source),
            clock: Clock::default(),
            last_event: TrackEvent::default(),
            next_process: None,
            process: ProcessReadState::default(),
            run_id: String::new(),
            incomplete: None,
            is_at_end: false,
            is_merge: false,
            has_end_marker: false,
            has_truncated_packet: false,
        };
        let mut read_header_packet = || match reader.read_packet() {
            Ok(None) if !reader.has_truncated_packet => Err(Error::Empty),
            Ok(None) if has_trace_prefix(reader.packet_reader.get_unverified_bytes()) => {
                Err(Error::CutOffHeader)
            }
            Ok(None) | Err(Error::Damaged(_)) => Err(Error::NotATrace),
            read => read.map(|packet| packet.flatten().unwrap_or_default()),
        };
        let (first, second) = (read_header_packet()?, read_header_packet()?);
        let (snapshot, descriptor) =
            first.clock_snapshot.zip(second.track_descriptor).ok_or(Error::NotATrace)?;
        let find_timestamp = |id| {
            snapshot
                .clocks
                .iter()
                .find(|clock| clock.clock_id == id)
                .and_then(|clock| clock.timestamp)
        };
        let (boot_time, real_time) = find_timestamp(proto::CLOCK_BOOTTIME)
            .zip(find_timestamp(proto::CLOCK_REALTIME))
            .ok_or(Error::NotATrace)?;
        reader.clock.epoch = real_time.saturating_sub(boot_time);
        reader.is_merge = boot_time == 0;
        descriptor.process.as_ref().ok_or(Error::NotATrace)?;
        reader.register_track(*descriptor)?;
        if reader.is_at_end { Err(Error::CutOffHeader) } else { Ok(reader) }
    }

    /// Returns the run id of the last [`Entry::Process`]. It is empty in a file of version 1.
    pub fn get_run_id(&self) -> &str {
        &self.run_id
    }

    /// The clock of all the file's times.
    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    /// Whether `aqlhook report --merge` wrote the file.
    pub fn is_merge(&self) -> bool {
        self.is_merge
    }

    /// Whether the file lacks its end marker. Valid once [`Self::next_entry`] has returned `None`.
    pub fn is_cut_off(&self) -> bool {
        self.has_truncated_packet || !self.has_end_marker
    }

    /// Returns the next entry, or `None` after the last complete record.
    pub fn next_entry(&mut self) -> Result<Option<Entry<'_>>, Error> {
        while !self.is_at_end && self.next_process.is_none() {
            let Some(packet) = self.read_packet()? else {
                self.is_at_end = true;
                break;
            };
            self.has_end_marker = false;
            if let Some(packet) = packet {
                self.apply_metadata_packet(*packet)?;
                continue;
            }
            let TrackEvent {
                timestamp: time,
                kind,
                track_uuid: track,
                flow_id: flow,
                terminating_flow_id: terminating_flow,
                ..
            } = self.last_event;
            match kind {
                track_event::INSTANT
                    if terminating_flow != 0 || self.last_event.arguments[0].is_some() =>
                {
                    self.read_mark()?;
                }
                track_event::INSTANT if flow != 0 => {
                    self.process.pending_launch = Some((time, track))
                }
                track_event::SLICE_BEGIN => self.process.slice_begin = self.last_event,
                track_event::SLICE_END => {
                    let offset = self.packet_reader.get_record_offset();
                    if !self.verify_record()? {
                        break;
                    }
                    let entry = match self.process.take_launch() {
                        Some(launch) => self.process.finish_dispatch(launch, time, track),
                        None => self.process.finish_call(time, track),
                    };
                    return entry.map(Some).ok_or(Error::Damaged(offset));
                }
                _ => _ = self.try_verify_record()?,
            }
        }
        Ok(self.end_process())
    }

    /// Returns the current process's incomplete dispatches one at a time, and then the next process.
    #[cold]
    fn end_process(&mut self) -> Option<Entry<'_>> {
        if let Some((_, marked)) = self.process.marked_dispatches.pop_first() {
            let marked = self.incomplete.insert(marked);
            let gpu = Gpu { name: &marked.gpu_name, ..marked.dispatch.gpu };
            let dispatch = Dispatch { name: &marked.kernel_name, gpu, ..marked.dispatch };
            let thread_name = match self.process.tracks.get(&marked.thread_track) {
                Some(Track::Thread { name, .. }) => name,
                _ => "",
            };
            return Some(Entry::Incomplete(dispatch, thread_name));
        }
        let ProcessStart { process, run_id, track } = self.next_process.take()?;
        (self.run_id, self.process) = (run_id, ProcessReadState::default());
        self.process.tracks.insert(track, Track::Thread { id: 0, name: String::new() });
        Some(Entry::Process(process))
    }

    /// Handles an instant that marks a dispatch, or that withdraws a mark.
    #[cold]
    fn read_mark(&mut self) -> Result<(), Error> {
        let offset = self.packet_reader.get_record_offset();
        if self.verify_record()? {
            self.process.apply_mark(&self.last_event).ok_or(Error::Damaged(offset))?;
        }
        Ok(())
    }

    #[cold]
    fn apply_metadata_packet(&mut self, packet: TracePacket) -> Result<(), Error> {
        if let Some(data) = packet.interned_data {
            self.process.add_interned_data(
                *data,
                packet.sequence_flags & proto::INCREMENTAL_STATE_CLEARED != 0,
            );
        }
        if let Some(descriptor) = packet.track_descriptor {
            self.register_track(*descriptor)?;
        }
        self.has_end_marker = packet.clock_snapshot.is_some();
        self.try_verify_record().map(drop)
    }

    /// Returns false if the file is truncated inside the record.
    #[inline]
    fn verify_record(&mut self) -> Result<bool, Error> {
        let status = self.packet_reader.verify_record()?;
        self.handle_verification(status)
    }

    fn try_verify_record(&mut self) -> Result<bool, Error> {
        self.packet_reader
            .try_verify_record()?
            .map_or(Ok(true), |status| self.handle_verification(status))
    }

    #[inline]
    fn handle_verification(&mut self, status: ChecksumStatus) -> Result<bool, Error> {
        match status {
            ChecksumStatus::Intact => Ok(true),
            ChecksumStatus::Damaged => Err(Error::Damaged(self.packet_reader.get_record_offset())),
            ChecksumStatus::Truncated => {
                (self.is_at_end, self.has_truncated_packet) = (true, true);
                Ok(false)
            }
        }
    }

    /// Decodes a packet's track event into `last_event`. Returns `None` at the end of the file, and
    /// `Some(Some(_))` if the packet contains other messages.
    #[inline(always)]
    fn read_packet(&mut self) -> Result<Option<Option<Box<TracePacket>>>, Error> {
        let decoded = match self.packet_reader.read_packet()? {
            PacketReadResult::Packet(bytes) => match self.last_event.decode_packet(bytes) {
                Some(true) => Box::<TracePacket>::decode(bytes).ok().map(Some),
                has_other_messages => has_other_messages.map(|_| None),
            },
            PacketReadResult::Damaged => None,
            end => {
                self.has_truncated_packet = matches!(end, PacketReadResult::Truncated);
                return Ok(None);
            }
        };
        decoded.map(Some).ok_or_else(|| Error::Damaged(self.packet_reader.get_record_offset()))
    }

    /// Adds a track, or sets `next_process` if the track is a process's.
    fn register_track(&mut self, track: TrackDescriptor) -> Result<(), Error> {
        if let Some(descriptor) = track.process {
            let parsed = Process::from_labels(descriptor.process_name, &descriptor.process_labels);
            let (process, labels) = parsed.ok_or(Error::NotATrace)?;
            if labels.format > FORMAT_VERSION {
                return Err(Error::TooNew(labels.format));
            }
            self.packet_reader.has_checksums = labels.format != FORMAT_WITHOUT_CHECKSUMS;
            if self.verify_record()? {
                self.clock.boot = labels.clock_boot;
                self.next_process =
                    Some(ProcessStart { process, run_id: labels.run_id, track: track.uuid });
            }
            return Ok(());
        }
        let gpu = match self.process.tracks.get(&track.parent_uuid) {
            Some(Track::Gpu(name)) => Gpu::from_track_name(name),
            _ => None,
        };
        let name = [Mark::Pending, Mark::Incomplete]
            .iter()
            .fold(track.name.as_str(), |name, mark| name.trim_suffix(mark.get_track_suffix()));
        let queue = name.strip_prefix("queue ").and_then(|id| id.parse().ok());
        let parsed_track = match (track.thread, gpu.zip(queue)) {
            (Some(thread), _) => Track::Thread { id: thread.tid, name: thread.thread_name },
            (_, Some((Gpu { index, name, node }, queue))) => {
                Track::Queue { queue, index, name: name.into(), node }
            }
            _ => Track::Gpu(track.name),
        };
        self.process.tracks.insert(track.uuid, parsed_track);
        Ok(())
    }
}

/// Whether `bytes` may be the start of a packet with a clock snapshot.
fn has_trace_prefix(bytes: &[u8]) -> bool {
    const CLOCK_SNAPSHOT_KEY: u8 = 0x32;
    matches!(bytes, [proto::PACKET_KEY, _, CLOCK_SNAPSHOT_KEY, ..])
}

impl ProcessReadState {
    fn add_interned_data(&mut self, data: InternedData, is_state_cleared: bool) {
        if is_state_cleared {
            self.names.clear();
            self.extents.clear();
        }
        for name in data.event_names {
            self.name_count += 1;
            self.names.insert(name.iid, (self.name_count, name.text));
        }
        for extent in data.debug_annotation_string_values {
            let mut sizes = extent.text.split('x').map(|size| size.parse().unwrap_or(0));
            self.extents.insert(extent.iid, [(); 3].map(|()| sizes.next().unwrap_or(0)));
        }
    }

    /// Returns the time and the track of the launch of the slice that has begun. `None` for a call.
    #[inline]
    fn take_launch(&mut self) -> Option<(u64, u64)> {
        self.pending_launch.take().or_else(|| {
            let marked = self.marked_dispatches.remove(&self.slice_begin.terminating_flow_id)?;
            Some((marked.dispatch.launched, marked.thread_track))
        })
    }

    /// Returns `None` if `instant` is inconsistent with the earlier events.
    fn apply_mark(&mut self, instant: &TrackEvent) -> Option<()> {
        if instant.terminating_flow_id != 0 {
            return self.marked_dispatches.remove(&instant.terminating_flow_id).map(drop);
        }
        let Some(launch) = self.pending_launch.take() else {
            return self.marked_dispatches.contains_key(&instant.flow_id).then_some(());
        };
        let (dispatch, _) = self.decode_dispatch(instant, launch, instant.timestamp)?;
        let marked = MarkedDispatch {
            kernel_name: dispatch.name.into(),
            gpu_name: dispatch.gpu.name.into(),
            thread_track: launch.1,
            dispatch: Dispatch {
                name: "",
                gpu: Gpu { name: "", ..dispatch.gpu },
                call: 0,
                ..dispatch
            },
        };
        self.marked_dispatches.insert(instant.flow_id, marked);
        Some(())
    }

    /// Returns `None` if the events so far do not form a dispatch.
    #[inline]
    fn finish_dispatch(&mut self, launch: (u64, u64), end: u64, track: u64) -> Option<Entry<'_>> {
        self.take_slice_start(track, end)?;
        let (dispatch, thread_name) = self.decode_dispatch(&self.slice_begin, launch, end)?;
        Some(Entry::Dispatch(dispatch, thread_name))
    }

    /// Also returns the launching thread's name. `event` is on the queue's track.
    #[inline(always)]
    fn decode_dispatch(
        &self,
        event: &TrackEvent,
        (launched, thread): (u64, u64),
        end: u64,
    ) -> Option<(Dispatch<'_>, &str)> {
        let Track::Thread { id: thread, name: thread_name } = self.tracks.get(&thread)? else {
            return None;
        };
        let &Track::Queue { queue, index, ref name, node } = self.tracks.get(&event.track_uuid)?
        else {
            return None;
        };
        let [grid, workgroup, packet_id, lds_bytes, scratch_bytes, ..] = event.arguments;
        let (name_key, kernel) = self.names.get(&event.name_iid)?;
        let dispatch = Dispatch {
            name: kernel,
            name_key: *name_key,
            gpu: Gpu { index, name, node },
            queue,
            packet_id: packet_id.unwrap_or(0),
            thread: *thread,
            launched,
            start: event.timestamp,
            end,
            grid: *self.extents.get(&grid?)?,
            workgroup: *self.extents.get(&workgroup?)?,
            lds_bytes: lds_bytes.unwrap_or(0) as u32,
            scratch_bytes: scratch_bytes.unwrap_or(0) as u32,
            call: self.get_call_id(),
        };
        Some((dispatch, thread_name))
    }

    /// Returns `None` if the events so far do not form a call.
    fn finish_call(&mut self, end: u64, track: u64) -> Option<Entry<'_>> {
        let start = self.take_slice_start(track, end)?;
        let Track::Thread { id: thread, name: thread_name } = self.tracks.get(&track)? else {
            return None;
        };
        let [.., command_queue, error] = self.slice_begin.arguments;
        let call = Call {
            id: Some(self.get_call_id()).filter(|&id| id != 0)?,
            name: &self.names.get(&self.slice_begin.name_iid)?.1,
            thread: *thread,
            start,
            end,
            command_queue: command_queue.unwrap_or(0),
            error: error.unwrap_or(0) as i32,
        };
        Some(Entry::Call(call, thread_name))
    }

    /// Closes the open slice. Returns its start time if it is on `track` and starts by `end`.
    #[inline]
    fn take_slice_start(&mut self, track: u64, end: u64) -> Option<u64> {
        let has_begun = std::mem::take(&mut self.slice_begin.kind) != 0;
        Some(self.slice_begin.timestamp)
            .filter(|&start| has_begun && self.slice_begin.track_uuid == track && start <= end)
    }

    fn get_call_id(&self) -> u64 {
        self.slice_begin.flow_id & ((1 << CALL_ID_BITS) - 1)
    }
}
