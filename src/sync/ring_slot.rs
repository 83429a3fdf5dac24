//! One slot of a ring, behind an interface narrow enough for loom to model it.

use std::mem::MaybeUninit;
use std::ptr;

use super::UnsafeCell;
use super::atomic::{AtomicU32, Ordering};
use crate::aql::{Header, Packet, PacketType, Signal};

const INVALID_HEADER: u32 = PacketType::INVALID.0 as u32;

/// Without loom this overlays the 64 bytes of a real slot.
///
/// The first word transfers ownership of the body: a producer writes the body and releases a valid
/// header; the consumer acquires that header, and releases the slot through the ring's read index.
#[repr(C, align(64))]
pub struct RingSlot {
    first_word: AtomicU32,
    body: UnsafeCell<[u8; 60]>,
}

// SAFETY: the body is only touched by the side that owns the slot, as the methods require.
unsafe impl Sync for RingSlot {}

impl RingSlot {
    pub fn empty() -> Self {
        Self { first_word: AtomicU32::new(INVALID_HEADER), body: UnsafeCell::new([0; 60]) }
    }

    /// Whether a producer has published a packet here.
    #[inline(always)]
    pub fn is_published(&self) -> bool {
        self.first_word.load(Ordering::Acquire) & 0xFF != INVALID_HEADER
    }

    /// Writes the body, then makes it visible.
    ///
    /// # Safety
    /// The caller has reserved the slot, and has seen the read index pass its last use.
    #[inline(always)]
    pub unsafe fn publish(&self, packet: &Packet) {
        // SAFETY: the caller has reserved the slot, and the read index has passed its last use.
        unsafe { self.publish_with_overrides(false, packet, None) }
    }

    /// As [`Self::publish`], for a slot that may be in device memory. Reads nothing of the slot.
    /// `overrides` replace the header and the completion signal; a changed copy would stall.
    ///
    /// # Safety
    /// As for [`Self::publish`].
    #[inline(always)]
    pub unsafe fn publish_with_overrides(
        &self,
        device_memory: bool,
        packet: &Packet,
        overrides: Option<(Header, Signal)>,
    ) {
        let (first_word, body) = packet.bytes().split_first_chunk().expect("a packet has 64 bytes");
        let mut first_word = u32::from_ne_bytes(*first_word);
        // SAFETY: the caller owns the slot, whose last eight bytes hold the signal.
        self.body.with_mut(|destination| unsafe {
            copy_body(body.as_ptr(), destination.cast());
            if let Some((header, signal)) = overrides {
                destination.add(1).cast::<u64>().sub(1).write_unaligned(signal.0);
                first_word = first_word & !0xFFFF | u32::from(header.into_bits());
            }
        });
        if device_memory {
            store_fence();
        }
        self.first_word.store(first_word, Ordering::Release);
    }

    /// Copies the packet to `packet`.
    ///
    /// # Safety
    /// The caller is the ring's only consumer, and has seen [`Self::is_published`].
    #[inline(always)]
    pub unsafe fn read<'a>(&self, packet: &'a mut MaybeUninit<Packet>) -> &'a Packet {
        // SAFETY: nobody writes a published slot, and all 64 bytes of the packet get written.
        unsafe {
            #[cfg(not(aqlhook_loom))]
            ptr::copy_nonoverlapping(ptr::from_ref(self).cast(), packet.as_mut_ptr(), 1);
            #[cfg(aqlhook_loom)]
            {
                packet.as_mut_ptr().cast::<u32>().write(self.first_word.load(Ordering::Relaxed));
                self.body
                    .with(|body| copy_body(body.cast(), packet.as_mut_ptr().cast::<u8>().add(4)));
            }
            packet.assume_init_ref()
        }
    }

    /// Marks the slot as empty, and leaves all but the header as it was.
    #[inline(always)]
    pub fn clear(&self) {
        let after_header = self.first_word.load(Ordering::Relaxed) & !0xFFFF;
        self.first_word.store(after_header | INVALID_HEADER, Ordering::Relaxed);
    }
}

/// Starts to fetch a cache line that this thread will write. It has no effect on device memory.
#[inline(always)]
pub fn prefetch_for_writing<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing, and cannot fault.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}

/// Orders the stores that a release does not: those to write-combining memory, which is how the
/// host maps a GPU's, and non-temporal and direct (`MOVDIR64B`) ones to any memory.
#[inline(always)]
pub fn store_fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
    #[cfg(not(target_arch = "x86_64"))]
    std::sync::atomic::fence(Ordering::SeqCst);
}

/// Copies in pieces that end where a packet's 16-byte lanes do. A load that spans two recent stores
/// stalls the processor, and the source has usually just been written.
///
/// # Safety
/// `source` and `destination` each point to 60 bytes, and do not overlap.
#[inline(always)]
unsafe fn copy_body(source: *const u8, destination: *mut u8) {
    for (offset, size) in [(0, 4), (4, 8), (12, 48)] {
        // SAFETY: each range lies within the 60 bytes of `source` and `destination`, which do not
        // overlap.
        unsafe { ptr::copy_nonoverlapping(source.add(offset), destination.add(offset), size) };
    }
}
