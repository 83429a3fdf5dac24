//! The record types of a capture and their encoding. Numbers are little-endian.

use aqlhook::aql::Packet;
#[cfg(feature = "kernel-image")]
use aqlhook::sim::KernelImage;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The first bytes of every capture.
pub const MAGIC: [u8; 8] = *b"\x89AQLCAP\n";
/// Incremented only for a change that an older reader would misread.
pub const MAJOR_VERSION: u16 = 1;
/// Incremented for new record kinds and new fields, which an older reader skips.
pub const MINOR_VERSION: u16 = 1;
/// The maximum size of a record's body.
pub const MAX_RECORD_BYTES: usize = 4 << 20;
/// The maximum size of one dispatch's arguments. Real kernels have at most 4 KiB.
pub const MAX_ARGUMENT_BYTES: usize = 64 << 10;

pub(crate) const PACKET_KIND: u16 = 1;
pub(crate) const COMPLETION_KIND: u16 = 2;

/// Appends the file header: [`MAGIC`] and the version.
pub fn write_header(output: &mut Vec<u8>) {
    output.extend(MAGIC);
    output.extend([MAJOR_VERSION, MINOR_VERSION].as_bytes());
}

/// Appends a record of any kind, whose body `write_body` appends.
#[inline]
pub fn write_record(output: &mut Vec<u8>, kind: u16, write_body: impl FnOnce(&mut Vec<u8>)) {
    let start = output.len();
    output.extend_from_slice(&[0; size_of::<RecordHeader>()]);
    write_body(output);
    let (header, body) = output[start..].split_at_mut(size_of::<RecordHeader>());
    let size = body.len() as u32;
    let check = RecordHeader::compute_check(size, kind);
    header.copy_from_slice(
        RecordHeader { size, kind, check, checksum: compute_checksum(body) }.as_bytes(),
    );
}

/// The header that precedes each record's body.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct RecordHeader {
    pub size: u32,
    pub kind: u16,
    /// A check value of `size` and `kind`, which distinguishes a corrupt size from a truncated
    /// file.
    pub check: u16,
    pub checksum: u32,
}

impl RecordHeader {
    #[inline]
    pub fn compute_check(size: u32, kind: u16) -> u16 {
        !(size as u16 ^ (size >> 16) as u16 ^ kind)
    }
}

#[inline]
pub(crate) fn compute_checksum(body: &[u8]) -> u32 {
    xxhash_rust::xxh3::xxh3_64(body) as u32
}

/// A packet as the plugin received it in the chain. The argument bytes follow in the record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Submission {
    /// The [`Queue::number`] of its queue.
    pub queue: u32,
    /// [`Self::STARTS_BATCH`] and [`Self::IS_TIMED`].
    pub flags: u32,
    /// The thread that reserved the slot, or 0 for a GPU.
    pub thread: u32,
    /// The number of argument bytes that follow.
    pub argument_size: u32,
    /// The packet id in the application's queue.
    pub index: u64,
    /// The time of the doorbell write.
    pub time: u64,
    /// The [`Kernel::id`] of a named kernel's dispatch, or 0.
    pub kernel: u64,
    /// The packet's bytes.
    pub packet: Packet,
}

impl Submission {
    /// Flag: the packet is the first of its batch.
    pub const STARTS_BATCH: u32 = 1;
    /// Flag: a [`Completion`] record follows if the packet completes.
    pub const IS_TIMED: u32 = 2;

    /// Appends a packet record, with `argument_size` set from `arguments`.
    #[inline]
    pub fn write(self, arguments: &[u8], output: &mut Vec<u8>) {
        write_record(output, PACKET_KIND, |output| {
            output.extend_from_slice(
                Self { argument_size: arguments.len() as u32, ..self }.as_bytes(),
            );
            output.extend_from_slice(arguments);
        });
    }
}

/// The GPU's start and end times of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Completion {
    /// The [`Queue::number`] of its queue.
    pub queue: u32,
    /// Zero.
    pub reserved: u32,
    /// The number of the queue's packets that precede this packet in the file.
    pub packet: u64,
    /// The start time.
    pub start: u64,
    /// The end time.
    pub end: u64,
}

impl Completion {
    /// Appends this record to `output`.
    #[inline]
    pub fn write(&self, output: &mut Vec<u8>) {
        write_record(output, COMPLETION_KIND, |output| output.extend_from_slice(self.as_bytes()));
    }
}

/// Defines the event records, which are infrequent and have MessagePack maps as bodies.
macro_rules! define_events {
    ($($(#[$doc:meta])* $kind:literal => $name:ident { $($fields:tt)* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
            #[allow(missing_docs, reason = "docs/internals/formats.md has the fields")]
            pub struct $name { $($fields)* }

            impl $name {
                /// Appends this record to `output`.
                pub fn write(&self, output: &mut Vec<u8>) {
                    write_record(output, $kind, |output| {
                        rmp_serde::encode::write_named(output, self).expect("writing to a Vec cannot fail");
                    });
                }
            }
        )*

        /// Any record other than a packet or a completion.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum Event { $($(#[$doc])* $name($name),)* }

        impl Event {
            /// Returns `None` if `kind` is newer than this version of the format.
            pub(crate) fn parse(kind: u16, body: &[u8]) -> Option<Result<Self, rmp_serde::decode::Error>> {
                let mut deserializer = rmp_serde::Deserializer::from_read_ref(body);
                deserializer.set_max_depth(16);
                match kind {
                    $($kind => Some($name::deserialize(&mut deserializer).map(Self::$name)),)*
                    _ => None,
                }
            }
        }
    };
}

define_events! {
    /// The plugin has started.
    3 => Start {
        pub time: u64,
        pub writer: String,
        #[serde(default)]
        pub run: String,
    }
    /// The plugin has finished. A file without this record is truncated.
    4 => End { pub time: u64 }
    /// A GPU.
    5 => Agent {
        pub index: u32,
        pub node: u32,
        pub name: String,
        pub product: String,
        pub compute_units: u32,
        pub wavefront_size: u32,
        pub max_workgroup_size: u32,
        pub max_group_segment_size: u32,
    }
    /// A queue has been created. Other records refer to it by `number`, because an `id` may be
    /// reused.
    6 => Queue { pub number: u32, pub id: u64, pub agent: u32, pub slots: u32 }
    /// A queue has been destroyed.
    7 => QueueDestroyed { pub queue: u32 }
    /// A code object has been loaded.
    8 => Load {
        pub id: u64,
        pub agent: Option<u32>,
        pub version: u32,
        pub file: String,
        pub address: u64,
        pub size: u64,
    }
    /// A code object has been unloaded.
    9 => Unload { pub id: u64 }
    /// A kernel is about to be launched for the first time.
    10 => Kernel {
        pub id: u64,
        pub code_object: u64,
        pub target: String,
        pub name: String,
        #[serde(with = "serde_bytes")]
        pub descriptor: [u8; 64],
        #[serde(with = "serde_bytes")]
        pub metadata: Vec<u8>,
    }
    /// Hardware has stopped a queue.
    11 => QueueError { pub queue: u32, pub status: u32 }
    /// A GPU's access to `address` has faulted.
    12 => MemoryFault { pub agent: u32, pub address: u64, pub reasons: u32 }
    /// The driver has reset a GPU.
    13 => GpuReset { pub agent: u32, pub causes: u32 }
}

#[cfg(feature = "kernel-image")]
impl Kernel {
    /// Converts this record to the input from which the simulator builds a code object.
    pub fn into_image(self) -> KernelImage {
        KernelImage { name: self.name, descriptor: self.descriptor, metadata: self.metadata }
    }
}
