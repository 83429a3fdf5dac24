//! The parts of Perfetto's schema that a trace uses, with its names and field numbers. Track events
//! are in [`crate::track_event`].

use prost::Message;

/// The key of `Trace.packet`. A file is a series of these, each with a length and a packet.
pub const PACKET_KEY: u8 = 0x0A;

pub const INCREMENTAL_STATE_CLEARED: u32 = 1;
pub const NEEDS_INCREMENTAL_STATE: u32 = 2;

pub const CLOCK_REALTIME: u32 = 1;
pub const CLOCK_BOOTTIME: u32 = 6;

#[derive(Message)]
pub struct TracePacket {
    #[prost(message, boxed, optional, tag = "6")]
    pub clock_snapshot: Option<Box<ClockSnapshot>>,
    #[prost(uint32, tag = "10")]
    pub trusted_packet_sequence_id: u32,
    #[prost(message, boxed, optional, tag = "12")]
    pub interned_data: Option<Box<InternedData>>,
    #[prost(uint32, tag = "13")]
    pub sequence_flags: u32,
    #[prost(message, boxed, optional, tag = "60")]
    pub track_descriptor: Option<Box<TrackDescriptor>>,
}

#[derive(Message)]
pub struct ClockSnapshot {
    #[prost(message, repeated, tag = "1")]
    pub clocks: Vec<Clock>,
}

#[derive(Message)]
pub struct Clock {
    #[prost(uint32, tag = "1")]
    pub clock_id: u32,
    #[prost(uint64, optional, tag = "2")]
    pub timestamp: Option<u64>,
}

#[derive(Message)]
pub struct InternedData {
    #[prost(message, repeated, tag = "2")]
    pub event_names: Vec<InternedString>,
    #[prost(message, repeated, tag = "3")]
    pub debug_annotation_names: Vec<InternedString>,
    #[prost(message, repeated, tag = "29")]
    pub debug_annotation_string_values: Vec<InternedString>,
}

/// Represents `EventName`, `DebugAnnotationName` and `InternedString`, which have the same fields.
#[derive(Message)]
pub struct InternedString {
    #[prost(uint64, tag = "1")]
    pub iid: u64,
    #[prost(string, tag = "2")]
    pub text: String,
}

#[derive(Message)]
pub struct TrackDescriptor {
    #[prost(uint64, tag = "1")]
    pub uuid: u64,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(message, optional, tag = "3")]
    pub process: Option<ProcessDescriptor>,
    #[prost(message, optional, tag = "4")]
    pub thread: Option<ThreadDescriptor>,
    #[prost(uint64, tag = "5")]
    pub parent_uuid: u64,
}

#[derive(Message)]
pub struct ProcessDescriptor {
    #[prost(uint32, tag = "1")]
    pub pid: u32,
    #[prost(string, tag = "6")]
    pub process_name: String,
    #[prost(string, repeated, tag = "8")]
    pub process_labels: Vec<String>,
}

#[derive(Message)]
pub struct ThreadDescriptor {
    #[prost(uint32, tag = "1")]
    pub pid: u32,
    #[prost(uint32, tag = "2")]
    pub tid: u32,
    #[prost(string, tag = "5")]
    pub thread_name: String,
}
