//! The first bytes of every packet.

use bitfield_struct::bitfield;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::open_enum;

open_enum! {
    /// `hsa_packet_type_t`.
    PacketType(u8) {
        /// The byte after the header holds a [`VendorFormat`].
        VENDOR_SPECIFIC = 0,
        /// The slot holds no packet.
        INVALID = 1,
        /// Launches a kernel.
        KERNEL_DISPATCH = 2,
        /// Waits for all of its signals.
        BARRIER_AND = 3,
        /// Calls a built-in function of an agent.
        AGENT_DISPATCH = 4,
        /// Waits for one of its signals.
        BARRIER_OR = 5,
    }
}

impl PacketType {
    const fn from_bits(bits: u8) -> Self {
        Self(bits)
    }

    const fn into_bits(self) -> u8 {
        self.0
    }
}

open_enum! {
    /// The format of an AMD vendor-specific packet.
    VendorFormat(u8) {
        /// Runs a buffer of PM4 commands.
        PM4_INDIRECT_BUFFER = 1,
        /// Waits for a signal to meet a condition.
        BARRIER_VALUE = 2,
        /// Launches a kernel in clusters of workgroups.
        EXTENDED_DISPATCH = 3,
        /// `AMD_AQL_FORMAT_INTERCEPT_MARKER`.
        INTERCEPT_MARKER = 0xFE,
    }
}

/// The scope of a packet's memory fence. A wider scope compares greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u8)]
pub enum FenceScope {
    /// No fence.
    None = 0,
    /// The packet's own agent.
    Agent = 1,
    /// Every agent, and the host.
    System = 2,
    /// A value that HSA does not define.
    Reserved = 3,
}

impl FenceScope {
    const fn from_bits(bits: u8) -> Self {
        match bits {
            0 => Self::None,
            1 => Self::Agent,
            2 => Self::System,
            _ => Self::Reserved,
        }
    }

    const fn into_bits(self) -> u8 {
        self as u8
    }
}

/// A packet's type, barrier bit and fences.
#[bitfield(u16)]
#[derive(PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Header {
    /// The format of the rest of the packet.
    #[bits(8)]
    pub packet_type: PacketType,
    /// Whether every earlier packet of the queue must complete before this one starts.
    pub barrier: bool,
    /// The fence before the packet starts.
    #[bits(2)]
    pub acquire: FenceScope,
    /// The fence before the packet completes.
    #[bits(2)]
    pub release: FenceScope,
    /// Must be zero.
    #[bits(3)]
    pub reserved: u8,
}

impl Header {
    /// A header with no barrier bit and no fences.
    pub const fn of(packet_type: PacketType) -> Self {
        Self::new().with_packet_type(packet_type)
    }
}
