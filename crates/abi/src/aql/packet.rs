//! The untyped packet, and its decoding into typed packets.

use std::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, transmute, transmute_ref};

use super::{
    AgentDispatch, Barrier, BarrierValue, ExtendedDispatch, Header, KernelDispatch, Launch, Marker,
    PacketType, Pm4IndirectBuffer, Signal, VendorFormat,
};

/// The 64 bytes of one ring slot.
#[derive(Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Packet {
    words: [u64; 8],
}

/// A packet, read as its type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind<'a> {
    /// Launches a kernel.
    KernelDispatch(&'a KernelDispatch),
    /// Launches a kernel in clusters.
    ExtendedDispatch(&'a ExtendedDispatch),
    /// Calls a built-in function of an agent.
    AgentDispatch(&'a AgentDispatch),
    /// Waits for all of its signals.
    BarrierAnd(&'a Barrier),
    /// Waits for one of its signals.
    BarrierOr(&'a Barrier),
    /// Waits for a signal to meet a condition.
    BarrierValue(&'a BarrierValue),
    /// Runs PM4 commands.
    Pm4IndirectBuffer(&'a Pm4IndirectBuffer),
    /// Reports the next packet's real id.
    Marker(&'a Marker),
    /// An empty slot.
    Invalid,
    /// A type or vendor format that is unknown to this version.
    Unknown(&'a [u8; 64]),
}

impl Packet {
    /// A packet with exactly these bytes.
    pub const fn from_bytes(bytes: [u8; 64]) -> Self {
        transmute!(bytes)
    }

    /// The packet's bytes.
    pub const fn bytes(&self) -> &[u8; 64] {
        // SAFETY: a packet is 64 initialised bytes, and bytes need no alignment.
        unsafe { &*std::ptr::from_ref(self).cast() }
    }

    /// The type, barrier bit and fences.
    #[inline]
    pub const fn header(&self) -> Header {
        Header::from_bits(self.words[0] as u16)
    }

    /// The same packet with another header.
    #[inline]
    pub const fn with_header(mut self, header: Header) -> Self {
        self.words[0] = self.words[0] & !0xFFFF | header.into_bits() as u64;
        self
    }

    #[inline]
    fn vendor_format(&self) -> Option<VendorFormat> {
        let is_vendor = self.header().packet_type() == PacketType::VENDOR_SPECIFIC;
        is_vendor.then_some(VendorFormat((self.words[0] >> 16) as u8))
    }

    /// Reads the packet as its type.
    #[inline]
    pub fn kind(&self) -> Kind<'_> {
        match self.header().packet_type() {
            PacketType::KERNEL_DISPATCH => Kind::KernelDispatch(transmute_ref!(self)),
            PacketType::AGENT_DISPATCH => Kind::AgentDispatch(transmute_ref!(self)),
            PacketType::BARRIER_AND => Kind::BarrierAnd(transmute_ref!(self)),
            PacketType::BARRIER_OR => Kind::BarrierOr(transmute_ref!(self)),
            PacketType::INVALID => Kind::Invalid,
            _ => match self.vendor_format() {
                Some(VendorFormat::EXTENDED_DISPATCH) => {
                    Kind::ExtendedDispatch(transmute_ref!(self))
                }
                Some(VendorFormat::BARRIER_VALUE) => Kind::BarrierValue(transmute_ref!(self)),
                Some(VendorFormat::PM4_INDIRECT_BUFFER) => {
                    Kind::Pm4IndirectBuffer(transmute_ref!(self))
                }
                Some(VendorFormat::INTERCEPT_MARKER) => Kind::Marker(transmute_ref!(self)),
                _ => Kind::Unknown(self.bytes()),
            },
        }
    }

    /// The packet as a marker, if it is one.
    #[inline]
    pub fn marker(&self) -> Option<&Marker> {
        (self.vendor_format() == Some(VendorFormat::INTERCEPT_MARKER)).then(|| transmute_ref!(self))
    }

    /// The packet as a kernel launch, if it is a classic or an extended dispatch.
    #[inline]
    pub fn launch(&self) -> Option<Launch> {
        let is_launch = self.header().packet_type() == PacketType::KERNEL_DISPATCH
            || self.vendor_format() == Some(VendorFormat::EXTENDED_DISPATCH);
        is_launch.then(|| Launch::new(self))
    }

    /// The completion signal, which may be [`Signal::NONE`]. `None` if the packet has no such
    /// field, or has an unknown type.
    #[inline]
    pub fn completion_signal(&self) -> Option<Signal> {
        match self.kind() {
            Kind::Marker(_) | Kind::Invalid | Kind::Unknown(_) => None,
            _ => Some(Signal(self.words[7])),
        }
    }

    /// The signals that the packet waits for.
    #[inline]
    pub fn dependencies(&self) -> impl Iterator<Item = Signal> {
        self.words[self.get_dependency_word_range()]
            .iter()
            .map(|&word| Signal(word))
            .filter(|signal| signal.is_some())
    }

    /// The same packet with each of its [dependencies](Self::dependencies) replaced.
    #[inline]
    pub fn map_dependencies(mut self, mut replace: impl FnMut(Signal) -> Signal) -> Self {
        let words = self.get_dependency_word_range();
        for word in self.words[words].iter_mut().filter(|word| **word != 0) {
            *word = replace(Signal(*word)).0;
        }
        self
    }

    #[inline]
    fn get_dependency_word_range(&self) -> std::ops::Range<usize> {
        match self.kind() {
            Kind::BarrierAnd(_) | Kind::BarrierOr(_) => 1..6,
            Kind::BarrierValue(_) => 1..2,
            Kind::ExtendedDispatch(_) => 6..7,
            _ => 0..0,
        }
    }

    /// The same packet with another completion signal. A packet without that field is unchanged.
    #[inline]
    pub fn with_completion_signal(mut self, signal: Signal) -> Self {
        if self.completion_signal().is_some() {
            self.words[7] = signal.0;
        }
        self
    }
}

impl fmt::Debug for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Packet({self})")
    }
}

macro_rules! impl_typed_packet {
    ($($typed:ty),*) => {$(
        impl From<$typed> for Packet {
            #[inline]
            fn from(typed: $typed) -> Self {
                transmute!(typed)
            }
        }

        impl fmt::Display for $typed {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&Packet::from(*self), f)
            }
        }
    )*};
}
impl_typed_packet!(
    KernelDispatch,
    ExtendedDispatch,
    AgentDispatch,
    Barrier,
    BarrierValue,
    Pm4IndirectBuffer,
    Marker
);
