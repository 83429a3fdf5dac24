//! Signals: the handle in a packet, and the struct that it points to.

use std::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::open_enum;

/// `hsa_signal_t`. On ROCr it is the address of an [`AmdSignal`].
#[derive(
    Clone, Copy, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(transparent)]
pub struct Signal(pub u64);

impl Signal {
    /// No signal.
    pub const NONE: Self = Self(0);

    /// Whether the handle is not [`NONE`](Self::NONE).
    pub const fn is_some(self) -> bool {
        self.0 != 0
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            0 => f.write_str("none"),
            handle => write!(f, "{handle:#x}"),
        }
    }
}

impl fmt::Debug for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Signal({self})")
    }
}

open_enum! {
    /// `amd_signal_kind_t`.
    SignalKind(i64) {
        /// Not a live signal.
        INVALID = 0,
        /// An ordinary signal.
        USER = 1,
        /// A hardware queue's doorbell.
        DOORBELL = -1,
        /// A doorbell of a GPU older than gfx9.
        LEGACY_DOORBELL = -2,
    }
}

/// `amd_signal_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, align(64))]
pub struct AmdSignal {
    /// Determines the meaning of `value`.
    pub kind: SignalKind,
    /// An ordinary signal's value, or the address of a doorbell's register.
    pub value: i64,
    /// The mailbox address that the GPU writes to raise an interrupt, or 0.
    pub event_mailbox_ptr: u64,
    /// The driver's event for that interrupt.
    pub event_id: u32,
    /// Unused.
    pub reserved1: u32,
    /// When the packet that completed this signal started, in GPU ticks.
    pub start_ts: u64,
    /// When that packet ended, in GPU ticks.
    pub end_ts: u64,
    /// A doorbell's queue.
    pub queue_ptr: u64,
    /// Unused.
    pub reserved3: [u32; 2],
}
