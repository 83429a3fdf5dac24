//! Writes dispatches and calls as Perfetto track events, for the plugin and for `report --merge`.

use std::hash::Hash;
use std::io::{self, Write};

use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::checksum::encode_checksum_packet;
use crate::proto::{self, InternedData, InternedString, TracePacket, TrackDescriptor};
use crate::record::{ARGUMENT_NAMES, CALL_ID_BITS, Call, Clock, Dispatch, Gpu, Mark, Process};
use crate::track_event::{EventBuffer, EventEncoder, INSTANT, SLICE_BEGIN, SLICE_END, TrackEvent};

/// Above this many names and extents the interning state is cleared, which bounds the memory of the
/// writer and of the reader.
const MAX_INTERNED: usize = 1 << 16;
/// Above this many threads or queues, the least recently used half is evicted. An evicted thread or
/// queue gets a new track at its next use.
const MAX_TRACKED_THREADS: usize = 1 << 10;
const MAX_TRACKED_QUEUES: usize = 1 << 14;

/// Writes a trace of one process after another.
pub struct Writer<W> {
    sink: W,
    clock: Clock,
    /// Encoded track descriptors and interned data that the next events refer to.
    pending_metadata: Vec<u8>,
    /// The events of one dispatch, which go to `sink` in a single write.
    event_buffer: EventBuffer,
    /// The last track or flow id that was used.
    last_id: u64,
    used_pids: FxHashSet<u32>,
    process: ProcessWriteState,
}

#[derive(Default)]
struct ProcessWriteState {
    sequence_id: u32,
    uuid: u64,
    pid: u32,
    gpu_tracks: FxHashMap<u32, u64>,
    thread_tracks: FxHashMap<u32, ThreadTrack>,
    /// By GPU index and queue id.
    queue_tracks: FxHashMap<(u32, u64), QueueTracks>,
    kernel_name_iids: FxHashMap<u64, u64>,
    /// Shares one id space with `kernel_name_iids`.
    call_name_iids: FxHashMap<String, u64>,
    extent_iids: FxHashMap<(u64, u64, u64), u64>,
    /// The last name id. The ids of evicted names stay in use until `reset_interning`.
    name_count: u64,
}

struct ThreadTrack {
    uuid: u64,
    /// The writer's `last_id` at the last use of this track.
    last_use: u64,
}

#[derive(Default)]
struct QueueTracks {
    /// The uuid of each track, and the end time of its last slice. A queue needs several tracks
    /// because its kernels may overlap and slices on one track must not. Perfetto displays tracks
    /// with the same name as one.
    slice_tracks: Vec<(u64, u64)>,
    /// The track of each [`Mark`], or 0.
    mark_tracks: [u64; 2],
    last_use: u64,
}

#[cold]
fn evict_least_recently_used<K: Hash + Eq, V>(
    map: &mut FxHashMap<K, V>,
    get_last_use: impl Fn(&V) -> u64,
) {
    let mut last_uses = Vec::from_iter(map.values().map(&get_last_use));
    let median = *last_uses.select_nth_unstable(map.len() / 2).1;
    map.retain(|_, value| get_last_use(value) > median);
}

impl<W: Write> Writer<W> {
    /// Begins a file. `now` is a reading of its clock, or 0 for a merge.
    pub fn new(sink: W, clock: Clock, now: u64) -> Self {
        let mut writer = Self {
            sink,
            clock,
            pending_metadata: Vec::new(),
            event_buffer: EventBuffer::default(),
            last_id: 0,
            used_pids: FxHashSet::default(),
            process: ProcessWriteState { sequence_id: 1, ..ProcessWriteState::default() },
        };
        writer.encode_clock_snapshot(now);
        writer
    }

    /// Like [`Self::begin_process`], for a process whose run is not known.
    pub fn process(&mut self, process: &Process) -> io::Result<()> {
        self.begin_process(process, "")
    }

    /// Begins the process that the next dispatches belong to.
    pub fn begin_process(&mut self, process: &Process, run_id: &str) -> io::Result<()> {
        // Make the pid unique, because Perfetto would merge equal pids from different machines.
        let pid = (0..)
            .map(|attempt: u32| process.id.wrapping_add(attempt << 22))
            .find(|&pid| self.used_pids.insert(pid))
            .unwrap_or_default();
        self.process = ProcessWriteState {
            sequence_id: self.process.sequence_id + 1,
            pid,
            ..ProcessWriteState::default()
        };
        let descriptor = proto::ProcessDescriptor {
            pid,
            process_name: process.name.clone(),
            process_labels: process.to_labels(&self.clock, run_id),
        };
        self.process.uuid = self.declare_track(TrackDescriptor {
            process: Some(descriptor),
            ..TrackDescriptor::default()
        });
        self.flush_metadata()?;
        self.reset_interning();
        self.flush_metadata()
    }

    /// Writes `dispatch`. Calls `read_thread_name` only for a thread that has no track yet.
    pub fn dispatch(
        &mut self,
        dispatch: &Dispatch<'_>,
        read_thread_name: impl FnOnce() -> String,
    ) -> io::Result<()> {
        self.complete_dispatch(dispatch, None, read_thread_name)
    }

    /// Like [`Self::dispatch`]. `flow_id` is what [`Self::mark_dispatch`] has returned for it.
    #[inline]
    pub fn complete_dispatch(
        &mut self,
        dispatch: &Dispatch<'_>,
        flow_id: Option<u64>,
        read_thread_name: impl FnOnce() -> String,
    ) -> io::Result<()> {
        let (launch, mut arguments) = self.prepare_launch(dispatch, flow_id, read_thread_name);
        arguments[2] = Some(dispatch.packet_id);
        let track = self.assign_queue_track(dispatch);
        let begin = TrackEvent {
            name_iid: launch.name_iid,
            flow_id: self.get_call_flow_id(dispatch.call),
            terminating_flow_id: launch.flow_id,
            arguments,
            ..create_event(track, SLICE_BEGIN, dispatch.start)
        };
        self.flush_metadata()?;
        let mut encoder = EventEncoder::new(&mut self.event_buffer, self.process.sequence_id);
        if flow_id.is_none() {
            encoder.write_event(launch);
        }
        encoder.write_event(begin);
        encoder.write_event(create_event(track, SLICE_END, dispatch.end));
        self.sink.write_all(encoder.into_record())
    }

    /// Records that `dispatch` has not completed, and returns the flow id of its launch. Its
    /// `start`, `end`, `packet_id` and `call` are ignored. `flow_id` is that of an earlier mark.
    pub fn mark_dispatch(
        &mut self,
        dispatch: &Dispatch<'_>,
        mark: Mark,
        flow_id: Option<u64>,
        read_thread_name: impl FnOnce() -> String,
    ) -> io::Result<u64> {
        let (launch, arguments) = self.prepare_launch(dispatch, flow_id, read_thread_name);
        let mut track = self.get_queue_tracks(dispatch).mark_tracks[mark as usize];
        if track == 0 {
            track = self.add_queue_track(dispatch, mark.get_track_suffix());
            self.get_queue_tracks(dispatch).mark_tracks[mark as usize] = track;
        }
        self.flush_metadata()?;
        let mut encoder = EventEncoder::new(&mut self.event_buffer, self.process.sequence_id);
        if flow_id.is_none() {
            encoder.write_event(launch);
        }
        encoder.write_event(TrackEvent { track_uuid: track, arguments, ..launch });
        self.sink.write_all(encoder.into_record()).map(|()| launch.flow_id)
    }

    /// Withdraws the mark of a dispatch that a later plugin has dropped, so that it never runs.
    pub fn cancel_mark(&mut self, flow_id: u64, time: u64) -> io::Result<()> {
        let name = self.get_call_name_iid("dispatch dropped");
        self.flush_metadata()?;
        let mut encoder = EventEncoder::new(&mut self.event_buffer, self.process.sequence_id);
        encoder.write_event(TrackEvent {
            name_iid: name,
            terminating_flow_id: flow_id,
            ..create_event(self.process.uuid, INSTANT, time)
        });
        self.sink.write_all(encoder.into_record())
    }

    /// Frees the track state of a destroyed queue.
    pub fn forget_queue(&mut self, gpu_index: u32, queue: u64) {
        self.process.queue_tracks.remove(&(gpu_index, queue));
    }

    /// Frees the name keys. A name that is used again is written again.
    pub fn forget_names(&mut self) {
        self.process.kernel_name_iids.clear();
    }

    /// Returns the event of the launch, and the arguments that are known then.
    #[inline(always)]
    fn prepare_launch(
        &mut self,
        dispatch: &Dispatch<'_>,
        flow_id: Option<u64>,
        read_thread_name: impl FnOnce() -> String,
    ) -> (TrackEvent, [Option<u64>; ARGUMENT_NAMES.len()]) {
        if self.process.name_count as usize + self.process.extent_iids.len() > MAX_INTERNED {
            self.reset_interning();
        }
        let (name, thread) = (
            self.get_kernel_name_iid(dispatch),
            self.get_thread_track(dispatch.thread, read_thread_name),
        );
        let (grid, workgroup) =
            (self.get_extent_iid(dispatch.grid), self.get_extent_iid(dispatch.workgroup));
        let [lds, scratch] =
            [dispatch.lds_bytes, dispatch.scratch_bytes].map(|bytes| filter_nonzero(bytes.into()));
        self.last_id += 1;
        let flow = flow_id.unwrap_or(self.last_id);
        (
            TrackEvent {
                name_iid: name,
                flow_id: flow,
                ..create_event(thread, INSTANT, dispatch.launched)
            },
            [Some(grid), Some(workgroup), None, lds, scratch, None, None],
        )
    }

    /// Writes `call`. Calls `read_thread_name` only for a thread that has no track yet.
    pub fn call(
        &mut self,
        call: &Call<'_>,
        read_thread_name: impl FnOnce() -> String,
    ) -> io::Result<()> {
        let (name, thread) = (
            self.get_call_name_iid(call.name),
            self.get_thread_track(call.thread, read_thread_name),
        );
        let (queue, error) =
            (filter_nonzero(call.command_queue), filter_nonzero(call.error as u64));
        let begin = TrackEvent {
            name_iid: name,
            flow_id: self.get_call_flow_id(call.id),
            arguments: [None, None, None, None, None, queue, error],
            ..create_event(thread, SLICE_BEGIN, call.start)
        };
        self.flush_metadata()?;
        let mut encoder = EventEncoder::new(&mut self.event_buffer, self.process.sequence_id);
        encoder.write_event(begin);
        encoder.write_event(create_event(thread, SLICE_END, call.end));
        self.sink.write_all(encoder.into_record())
    }

    /// Writes the end marker, and flushes the sink.
    pub fn end(&mut self, now: u64) -> io::Result<()> {
        self.encode_clock_snapshot(now);
        self.flush_metadata()?;
        self.sink.flush()
    }

    /// Returns the sink.
    pub fn into_inner(self) -> W {
        self.sink
    }

    fn encode_clock_snapshot(&mut self, now: u64) {
        let create_clock =
            |clock_id, timestamp| proto::Clock { clock_id, timestamp: Some(timestamp) };
        let clocks = vec![
            create_clock(proto::CLOCK_BOOTTIME, now),
            create_clock(proto::CLOCK_REALTIME, self.clock.epoch.saturating_add(now)),
        ];
        self.encode_packet(&mut TracePacket {
            clock_snapshot: Some(proto::ClockSnapshot { clocks }.into()),
            ..TracePacket::default()
        });
    }

    fn reset_interning(&mut self) {
        self.process.kernel_name_iids.clear();
        self.process.call_name_iids.clear();
        self.process.extent_iids.clear();
        self.process.name_count = 0;
        let debug_annotation_names = ARGUMENT_NAMES
            .iter()
            .zip(1..)
            .map(|(&name, iid)| InternedString { iid, text: name.into() })
            .collect();
        self.encode_interned_data(
            proto::INCREMENTAL_STATE_CLEARED,
            InternedData { debug_annotation_names, ..InternedData::default() },
        );
    }

    fn get_kernel_name_iid(&mut self, dispatch: &Dispatch<'_>) -> u64 {
        self.process.kernel_name_iids.get(&dispatch.name_key).copied().unwrap_or_else(|| {
            let iid = self.intern_name(dispatch.name);
            self.process.kernel_name_iids.insert(dispatch.name_key, iid);
            iid
        })
    }

    fn get_call_name_iid(&mut self, name: &str) -> u64 {
        self.process.call_name_iids.get(name).copied().unwrap_or_else(|| {
            let iid = self.intern_name(name);
            self.process.call_name_iids.insert(name.into(), iid);
            iid
        })
    }

    fn intern_name(&mut self, name: &str) -> u64 {
        self.process.name_count += 1;
        let iid = self.process.name_count;
        let event_names = vec![InternedString { iid, text: name.into() }];
        self.encode_interned_data(
            proto::NEEDS_INCREMENTAL_STATE,
            InternedData { event_names, ..InternedData::default() },
        );
        iid
    }

    /// Returns the id of the flow from a call to its kernels. The id is derived from `call`,
    /// because the call and the kernels may be written in either order.
    fn get_call_flow_id(&self, call: u64) -> u64 {
        if call == 0 { 0 } else { u64::from(self.process.sequence_id) << CALL_ID_BITS | call }
    }

    #[inline(always)]
    fn get_extent_iid(&mut self, [x, y, z]: [u64; 3]) -> u64 {
        self.process
            .extent_iids
            .get(&(x, y, z))
            .copied()
            .unwrap_or_else(|| self.intern_extent(x, y, z))
    }

    #[cold]
    fn intern_extent(&mut self, x: u64, y: u64, z: u64) -> u64 {
        let iid = self.process.extent_iids.len() as u64 + 1;
        self.process.extent_iids.insert((x, y, z), iid);
        let debug_annotation_string_values =
            vec![InternedString { iid, text: format!("{x}x{y}x{z}") }];
        self.encode_interned_data(
            proto::NEEDS_INCREMENTAL_STATE,
            InternedData { debug_annotation_string_values, ..InternedData::default() },
        );
        iid
    }

    /// A launch by a GPU goes on the process's own track.
    fn get_thread_track(&mut self, tid: u32, read_thread_name: impl FnOnce() -> String) -> u64 {
        if tid == 0 {
            return self.process.uuid;
        }
        if let Some(track) = self.process.thread_tracks.get_mut(&tid) {
            track.last_use = self.last_id;
            return track.uuid;
        }
        if self.process.thread_tracks.len() >= MAX_TRACKED_THREADS {
            evict_least_recently_used(&mut self.process.thread_tracks, |track| track.last_use);
        }
        let thread = Some(proto::ThreadDescriptor {
            pid: self.process.pid,
            tid,
            thread_name: read_thread_name(),
        });
        let uuid = self.declare_track(TrackDescriptor { thread, ..TrackDescriptor::default() });
        self.process.thread_tracks.insert(tid, ThreadTrack { uuid, last_use: uuid });
        uuid
    }

    fn assign_queue_track(&mut self, dispatch: &Dispatch<'_>) -> u64 {
        let slice_tracks = &mut self.get_queue_tracks(dispatch).slice_tracks;
        if let Some((uuid, end)) = slice_tracks.iter_mut().find(|(_, end)| *end <= dispatch.start) {
            *end = dispatch.end;
            return *uuid;
        }
        let uuid = self.add_queue_track(dispatch, "");
        self.get_queue_tracks(dispatch).slice_tracks.push((uuid, dispatch.end));
        uuid
    }

    #[inline]
    fn get_queue_tracks(&mut self, dispatch: &Dispatch<'_>) -> &mut QueueTracks {
        if self.process.queue_tracks.len() > MAX_TRACKED_QUEUES {
            evict_least_recently_used(&mut self.process.queue_tracks, |tracks| tracks.last_use);
        }
        let tracks =
            self.process.queue_tracks.entry((dispatch.gpu.index, dispatch.queue)).or_default();
        tracks.last_use = self.last_id;
        tracks
    }

    fn add_queue_track(&mut self, dispatch: &Dispatch<'_>, name_suffix: &str) -> u64 {
        let (name, parent_uuid) =
            (format!("queue {}{name_suffix}", dispatch.queue), self.get_gpu_track(dispatch.gpu));
        self.declare_track(TrackDescriptor { name, parent_uuid, ..TrackDescriptor::default() })
    }

    fn get_gpu_track(&mut self, gpu: Gpu<'_>) -> u64 {
        self.process.gpu_tracks.get(&gpu.index).copied().unwrap_or_else(|| {
            let uuid = self.declare_track(TrackDescriptor {
                name: gpu.to_string(),
                parent_uuid: self.process.uuid,
                ..TrackDescriptor::default()
            });
            self.process.gpu_tracks.insert(gpu.index, uuid);
            uuid
        })
    }

    fn declare_track(&mut self, descriptor: TrackDescriptor) -> u64 {
        self.last_id += 1;
        let track_descriptor = Some(TrackDescriptor { uuid: self.last_id, ..descriptor }.into());
        self.encode_packet(&mut TracePacket { track_descriptor, ..TracePacket::default() });
        self.last_id
    }

    fn encode_interned_data(&mut self, sequence_flags: u32, data: InternedData) {
        self.encode_packet(&mut TracePacket {
            sequence_flags,
            interned_data: Some(data.into()),
            ..TracePacket::default()
        });
    }

    fn encode_packet(&mut self, packet: &mut TracePacket) {
        packet.trusted_packet_sequence_id = self.process.sequence_id;
        self.pending_metadata.push(proto::PACKET_KEY);
        prost::encoding::encode_varint(packet.encoded_len() as u64, &mut self.pending_metadata);
        packet.encode_raw(&mut self.pending_metadata);
    }

    /// Writes the packets in `pending_metadata`, if there are any, as one record.
    #[inline]
    fn flush_metadata(&mut self) -> io::Result<()> {
        if self.pending_metadata.is_empty() {
            return Ok(());
        }
        self.pending_metadata.extend(encode_checksum_packet(&self.pending_metadata));
        let result = self.sink.write_all(&self.pending_metadata);
        self.pending_metadata.clear();
        result
    }
}

#[inline(always)]
fn create_event(track: u64, kind: u64, time: u64) -> TrackEvent {
    TrackEvent { track_uuid: track, kind, timestamp: time, ..TrackEvent::default() }
}

fn filter_nonzero(value: u64) -> Option<u64> {
    Some(value).filter(|&value| value != 0)
}
