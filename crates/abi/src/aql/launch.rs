//! A common view of the two packet types that launch a kernel.

use std::fmt;

use zerocopy::transmute;

use super::{ExtendedDispatch, Packet, PacketType, Signal};

/// A [`KernelDispatch`](super::KernelDispatch) or an [`ExtendedDispatch`], with accessors that work
/// on either.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Launch([u64; 8]);

// Both packet types have these fields in the same words. Only whole words are read and written:
// otherwise the compiler copies a launch in unaligned pieces, which stalls store forwarding.
const SEGMENT_SIZES_WORD: usize = 3;
const KERNEL_OBJECT_WORD: usize = 4;
const KERNARG_ADDRESS_WORD: usize = 5;

impl Launch {
    #[inline]
    pub(super) fn new(packet: &Packet) -> Self {
        Self(transmute!(*packet))
    }

    #[inline]
    fn as_extended_dispatch(&self) -> Option<ExtendedDispatch> {
        let is_extended = Packet::from(*self).header().packet_type() == PacketType::VENDOR_SPECIFIC;
        is_extended.then(|| transmute!(self.0))
    }

    #[inline]
    fn split_word(&self, word_index: usize) -> [u32; 2] {
        [self.0[word_index] as u32, (self.0[word_index] >> 32) as u32]
    }

    #[inline]
    fn with_word(mut self, word_index: usize, value: u64) -> Self {
        self.0[word_index] = value;
        self
    }

    /// The number of dimensions, 1 to 3 in a valid packet.
    #[inline]
    pub fn dimensions(&self) -> u8 {
        self.as_extended_dispatch().map_or((self.0[0] >> 16) as u8, |extended| extended.setup) & 3
    }

    /// Work-items in the grid.
    #[inline]
    pub fn grid_size(&self) -> [u64; 3] {
        let ([_, x], [y, z]) = (self.split_word(1), self.split_word(2));
        self.as_extended_dispatch()
            .map_or([x, y, z].map(u64::from), |extended| extended.grid_size())
    }

    /// Work-items in a workgroup.
    #[inline]
    pub fn workgroup_size(&self) -> [u16; 3] {
        [self.0[0] >> 32, self.0[0] >> 48, self.0[1]].map(|size| size as u16)
    }

    /// Scratch bytes for each work-item.
    #[inline]
    pub fn private_segment_size(&self) -> u32 {
        self.split_word(SEGMENT_SIZES_WORD)[0]
    }

    /// LDS bytes for each workgroup.
    #[inline]
    pub fn group_segment_size(&self) -> u32 {
        self.split_word(SEGMENT_SIZES_WORD)[1]
    }

    /// The address of the kernel's descriptor.
    #[inline]
    pub fn kernel_object(&self) -> u64 {
        self.0[KERNEL_OBJECT_WORD]
    }

    /// The address of the kernel's arguments.
    #[inline]
    pub fn kernarg_address(&self) -> u64 {
        self.0[KERNARG_ADDRESS_WORD]
    }

    /// The signal that the launch waits for. Only an extended dispatch can have one.
    #[inline]
    pub fn dependency_signal(&self) -> Signal {
        self.as_extended_dispatch().map_or(Signal::NONE, |extended| extended.dependency_signal)
    }

    /// The same launch with another scratch size.
    #[inline]
    pub fn with_private_segment_size(self, private_segment_size: u32) -> Self {
        self.with_word(
            SEGMENT_SIZES_WORD,
            transmute!([private_segment_size, self.group_segment_size()]),
        )
    }

    /// The same launch with another LDS size.
    #[inline]
    pub fn with_group_segment_size(self, group_segment_size: u32) -> Self {
        self.with_word(
            SEGMENT_SIZES_WORD,
            transmute!([self.private_segment_size(), group_segment_size]),
        )
    }

    /// The same launch of another kernel.
    #[inline]
    pub fn with_kernel_object(self, kernel_object: u64) -> Self {
        self.with_word(KERNEL_OBJECT_WORD, kernel_object)
    }

    /// The same launch with other arguments.
    #[inline]
    pub fn with_kernarg_address(self, kernarg_address: u64) -> Self {
        self.with_word(KERNARG_ADDRESS_WORD, kernarg_address)
    }
}

impl From<Launch> for Packet {
    #[inline]
    fn from(launch: Launch) -> Self {
        transmute!(launch.0)
    }
}

impl fmt::Debug for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&Packet::from(*self), f)
    }
}
