//! The packets that wait for signals.

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::{Header, PacketType, Signal, VendorFormat, open_enum};

/// `hsa_barrier_and_packet_t` or `hsa_barrier_or_packet_t`; `header` selects the type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Barrier {
    /// Of type [`PacketType::BARRIER_AND`] or [`PacketType::BARRIER_OR`].
    pub header: Header,
    /// Must be zero.
    pub reserved0: u16,
    /// Must be zero.
    pub reserved1: u32,
    /// Later packets start once all (barrier-AND) or any (barrier-OR) of these signals have been 0.
    pub dependencies: [Signal; 5],
    /// Must be zero.
    pub reserved2: u64,
    /// Decremented when the packet completes.
    pub completion_signal: Signal,
}

impl Barrier {
    /// A barrier-AND that waits for nothing.
    pub fn new() -> Self {
        Self::all([])
    }

    /// A barrier-AND with the barrier bit: later packets wait until all earlier ones have finished.
    pub fn after_earlier_packets() -> Self {
        Self { header: Header::of(PacketType::BARRIER_AND).with_barrier(true), ..Self::new() }
    }

    /// A barrier-AND that waits for up to five signals.
    pub fn all<const N: usize>(signals: [Signal; N]) -> Self {
        Self::with_dependencies(PacketType::BARRIER_AND, signals)
    }

    /// A barrier-OR that waits for one of up to five signals.
    pub fn any<const N: usize>(signals: [Signal; N]) -> Self {
        Self::with_dependencies(PacketType::BARRIER_OR, signals)
    }

    fn with_dependencies<const N: usize>(packet_type: PacketType, signals: [Signal; N]) -> Self {
        const { assert!(N <= 5, "a barrier has at most 5 dependency signals") };
        let mut barrier = Self { header: Header::of(packet_type), ..Self::new_zeroed() };
        barrier.dependencies[..N].copy_from_slice(&signals);
        barrier
    }
}

impl Default for Barrier {
    fn default() -> Self {
        Self::new()
    }
}

open_enum! {
    /// `hsa_signal_condition_t`.
    Condition(u32) {
        /// Equal.
        EQ = 0,
        /// Not equal.
        NE = 1,
        /// Less than.
        LT = 2,
        /// Greater than or equal.
        GTE = 3,
    }
}

impl Condition {
    /// Compares a signal's value with an operand. `None` if HSA does not define this condition.
    pub fn holds(self, value: i64, operand: i64) -> Option<bool> {
        match self {
            Self::EQ => Some(value == operand),
            Self::NE => Some(value != operand),
            Self::LT => Some(value < operand),
            Self::GTE => Some(value >= operand),
            _ => None,
        }
    }
}

/// `hsa_amd_barrier_value_packet_t`: waits until `(signal & mask) condition value`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct BarrierValue {
    /// Of type [`PacketType::VENDOR_SPECIFIC`].
    pub header: Header,
    /// [`VendorFormat::BARRIER_VALUE`].
    pub format: VendorFormat,
    /// Must be zero.
    pub reserved0: [u8; 5],
    /// The signal to wait for. If it is 0, the packet does not wait.
    pub signal: Signal,
    /// The right operand of the comparison.
    pub value: i64,
    /// The bits of the signal's value that are compared.
    pub mask: i64,
    /// The comparison operator.
    pub condition: Condition,
    /// Must be zero.
    pub reserved1: [u32; 5],
    /// Decremented when the packet completes.
    pub completion_signal: Signal,
}

impl BarrierValue {
    /// A wait on all bits of `signal`.
    pub fn new(signal: Signal, condition: Condition, value: i64) -> Self {
        let format = VendorFormat::BARRIER_VALUE;
        Self { format, signal, value, mask: -1, condition, ..Self::new_zeroed() }
    }
}
