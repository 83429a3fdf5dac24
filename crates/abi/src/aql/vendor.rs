//! AMD's PM4 packet, and the marker that only intercept queues support.

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::{Header, HsaQueue, Signal, VendorFormat};

/// Runs a buffer of PM4 commands, as counter collection and cache invalidation do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Pm4IndirectBuffer {
    /// Of type [`PacketType::VENDOR_SPECIFIC`](super::PacketType::VENDOR_SPECIFIC).
    pub header: Header,
    /// [`VendorFormat::PM4_INDIRECT_BUFFER`].
    pub format: VendorFormat,
    /// Must be zero.
    pub reserved0: u8,
    /// A PM4 `INDIRECT_BUFFER` command: opcode, address low, address high, size and flags.
    pub jump: [u32; 4],
    /// The 32-bit words of this packet after this field: 10.
    pub words_remaining: u32,
    /// Must be zero.
    pub reserved1: [u32; 8],
    /// Decremented when the commands have run.
    pub completion_signal: Signal,
}

impl Pm4IndirectBuffer {
    /// The address of the commands.
    pub fn address(&self) -> u64 {
        u64::from(self.jump[2] & 0xFFFF) << 32 | u64::from(self.jump[1] & !3)
    }

    /// The size of the commands in 32-bit words.
    pub fn words(&self) -> u32 {
        self.jump[3] & 0xF_FFFF
    }
}

/// `amd_intercept_marker_handler`: receives the marker, the hardware queue and the next packet's
/// id in that queue.
pub type MarkerHandler = unsafe extern "C-unwind" fn(*const Marker, *mut HsaQueue, u64);

/// `amd_aql_intercept_marker_t`: occupies no hardware queue slot, and reports the next packet's id.
///
/// Applications and C handlers write these. A plugin calls
/// `Edit::marker` instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Marker {
    /// Of type [`PacketType::VENDOR_SPECIFIC`](super::PacketType::VENDOR_SPECIFIC).
    pub header: Header,
    /// [`VendorFormat::INTERCEPT_MARKER`].
    pub format: VendorFormat,
    /// Must be zero.
    pub reserved: [u8; 5],
    /// The address of a [`MarkerHandler`].
    pub callback: u64,
    /// Arbitrary data for the handler.
    pub user_data: [u64; 6],
}

impl Marker {
    /// A marker that calls `handler`.
    pub fn new(handler: Option<MarkerHandler>, user_data: [u64; 6]) -> Self {
        let callback = handler.map_or(0, |handler| handler as usize as u64);
        Self { format: VendorFormat::INTERCEPT_MARKER, callback, user_data, ..Self::new_zeroed() }
    }
}
