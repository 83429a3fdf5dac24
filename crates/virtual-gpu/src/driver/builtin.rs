//! Host implementations of the built-in copy and fill kernels of ROCr and HIP.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use aqlhook::aql::KernelDescriptor;

use super::memory::{BadAddress, GpuAddressSpace, PAGE_BYTES, PitchedAddress};

pub(super) const HIP_BUILTIN_KERNEL_PREFIX: &str = "__amd_rocclr_";

/// A built-in kernel. Each kernarg layout has its own variant.
#[derive(Clone, Copy)]
pub(super) enum BuiltinKernel {
    /// `end_word_index` is the 64-bit kernarg word that contains the source's end address.
    RocrCopy {
        end_word_index: usize,
    },
    RocrFill,
    CopyRocm63,
    CopyRocm61,
    CopyRocm52,
    CopyAligned,
    CopyRect,
    FillRocm63,
    FillRocm61,
    FillRocm52,
    Fill2d,
    WriteValue,
    WaitValue,
    /// Initializes state that only GPU code reads.
    NoOp,
}

pub(super) enum BuiltinStatus {
    Done,
    Blocked,
}

impl BuiltinKernel {
    /// Identifies ROCr's three blit kernels, which have no symbols. Each descriptor is
    /// page-aligned, starts an almost empty 256-byte header, and has unique register counts.
    pub fn from_rocr_descriptor(kernel_object: u64, descriptor: &KernelDescriptor) -> Option<Self> {
        let has_blit_header = kernel_object.is_multiple_of(PAGE_BYTES)
            && (descriptor.group_segment_fixed_size, descriptor.kernarg_size) == (0, 0)
            && descriptor.kernel_code_entry_byte_offset == 256;
        let registers = has_blit_header.then_some(descriptor.compute_pgm_rsrc1)?;
        match (
            registers.granulated_wavefront_sgpr_count(),
            registers.granulated_workitem_vgpr_count(),
        ) {
            (3, 2) => Some(Self::RocrCopy { end_word_index: 8 }),
            (2, 2) => Some(Self::RocrCopy { end_word_index: 4 }),
            (2, 1) => Some(Self::RocrFill),
            _ => None,
        }
    }

    /// Identifies a HIP kernel. Only `kernarg_bytes` distinguishes ROCm 5.2, 6.1 and 6.3.
    pub fn from_hip_name(name: &str, kernarg_bytes: u32) -> Option<Self> {
        Some(match (name, kernarg_bytes) {
            ("copyBuffer", 304) => Self::CopyRocm63,
            ("copyBuffer", 320) => Self::CopyRocm61,
            ("copyBuffer", 104) => Self::CopyRocm52,
            ("copyBufferAligned", _) => Self::CopyAligned,
            ("copyBufferRect" | "copyBufferRectAligned", _) => Self::CopyRect,
            ("fillBufferAligned", 296) => Self::FillRocm63,
            ("fillBufferAligned", 336) => Self::FillRocm61,
            ("fillBufferAligned", 120) => Self::FillRocm52,
            ("fillBufferAligned2D", _) => Self::Fill2d,
            ("streamOpsWrite", _) => Self::WriteValue,
            ("streamOpsWait", _) => Self::WaitValue,
            ("initHeap" | "gwsInit", _) => Self::NoOp,
            _ => return None,
        })
    }

    pub fn run(
        self,
        memory: &GpuAddressSpace,
        kernarg_address: u64,
    ) -> Result<BuiltinStatus, BadAddress> {
        let low_32_bits = |word: u64| word & u64::from(u32::MAX);
        match self {
            Self::RocrCopy { end_word_index } => {
                let [source, destination] = memory.read(kernarg_address)?;
                let end: u64 = memory.read(kernarg_address + 8 * end_word_index as u64)?;
                memory.copy(destination, source, end - source)?;
            }
            Self::RocrFill => {
                let [destination, _, end] = memory.read(kernarg_address)?;
                memory.fill(destination, end - destination, kernarg_address + 24, 4)?;
            }
            Self::CopyRocm63 => {
                let [source, destination, bytes] = memory.read(kernarg_address)?;
                memory.copy(destination, source, bytes)?;
            }
            Self::CopyRocm61 | Self::CopyRocm52 | Self::CopyAligned => {
                let [source, destination, source_offset, destination_offset, count, mode]: [u64;
                    6] = memory.read(kernarg_address)?;
                let (element_bytes, bytes) = match (self, low_32_bits(mode)) {
                    (Self::CopyAligned, element_bytes) => (element_bytes, count * element_bytes),
                    (Self::CopyRocm61, _) | (_, 8) => (1, count),
                    // `count` is in 32-bit words, and the last word may be partial.
                    (_, last_word_bytes) => (1, count.saturating_sub(1) * 4 + last_word_bytes),
                };
                memory.copy(
                    destination + destination_offset * element_bytes,
                    source + source_offset * element_bytes,
                    bytes,
                )?;
            }
            Self::CopyRect => {
                let [
                    [source, destination, ..],
                    source_layout,
                    destination_layout,
                    [width, height, depth, element_bytes],
                ]: [[u64; 4]; 4] = memory.read(kernarg_address)?;
                let to_pitched_address =
                    |base: u64, [row, slice, offset, _]: [u64; 4]| PitchedAddress {
                        start: base + offset * element_bytes,
                        row_pitch: row * element_bytes,
                        slice_pitch: slice * element_bytes,
                    };
                let size = [width * element_bytes, height, depth];
                memory.copy_rect(
                    to_pitched_address(destination, destination_layout),
                    to_pitched_address(source, source_layout),
                    size,
                )?;
            }
            Self::FillRocm63 => {
                let [destination, pattern, pattern_layout, end] = memory.read(kernarg_address)?;
                memory.fill(
                    destination,
                    end - destination,
                    pattern,
                    low_32_bits(pattern_layout) * (pattern_layout >> 32),
                )?;
            }
            Self::FillRocm61 => {
                let (base, element_bytes) = read_typed_pointer::<5>(memory, kernarg_address)?;
                let [pattern, pattern_length, offset, end]: [u64; 4] =
                    memory.read(kernarg_address + 40)?;
                let destination = base + offset * element_bytes;
                memory.fill(
                    destination,
                    end - destination,
                    pattern,
                    low_32_bits(pattern_length) * element_bytes,
                )?;
            }
            Self::FillRocm52 => {
                let (base, element_bytes) = read_typed_pointer::<4>(memory, kernarg_address)?;
                let [pattern, pattern_length, offset, repeat_count]: [u64; 4] =
                    memory.read(kernarg_address + 32)?;
                let pattern_bytes = low_32_bits(pattern_length) * element_bytes;
                memory.fill(
                    base + offset * element_bytes,
                    repeat_count.saturating_mul(pattern_bytes),
                    pattern,
                    pattern_bytes,
                )?;
            }
            Self::Fill2d => {
                let (base, element_bytes) = read_typed_pointer::<4>(memory, kernarg_address)?;
                let [pattern, pattern_length, offset, row_bytes, row_count, pitch]: [u64; 6] =
                    memory.read(kernarg_address + 32)?;
                for row in 0..row_count {
                    let destination = base + (offset + row * pitch) * element_bytes;
                    memory.fill(
                        destination,
                        row_bytes,
                        pattern,
                        low_32_bits(pattern_length) * element_bytes,
                    )?;
                }
            }
            Self::WriteValue => {
                let [address_32, address_64, value] = memory.read(kernarg_address)?;
                // SAFETY: both types are atomics, for which every bit pattern is valid.
                unsafe {
                    match address_32 {
                        0 => memory
                            .get_shared_ref::<AtomicU64>(address_64)?
                            .store(value, Ordering::Release),
                        _ => memory
                            .get_shared_ref::<AtomicU32>(address_32)?
                            .store(value as u32, Ordering::Release),
                    }
                }
            }
            Self::WaitValue => return poll_wait_value(memory, memory.read(kernarg_address)?),
            Self::NoOp => {}
        }
        Ok(BuiltinStatus::Done)
    }
}

/// Returns the destination and its element size. The kernargs start with `N` pointers, for elements
/// of 1, 2, 4, ... bytes, of which one is not null.
fn read_typed_pointer<const N: usize>(
    memory: &GpuAddressSpace,
    kernarg_address: u64,
) -> Result<(u64, u64), BadAddress> {
    let pointers: [u64; N] = memory.read(kernarg_address)?;
    let index = pointers.iter().position(|&pointer| pointer != 0).ok_or(BadAddress(0))?;
    Ok((pointers[index], 1 << index))
}

fn poll_wait_value(
    memory: &GpuAddressSpace,
    [address_32, address_64, operand, comparison, mask]: [u64; 5],
) -> Result<BuiltinStatus, BadAddress> {
    // SAFETY: both types are atomics, for which every bit pattern is valid.
    let (value, width) = unsafe {
        match address_32 {
            0 => {
                (memory.get_shared_ref::<AtomicU64>(address_64)?.load(Ordering::Acquire), u64::MAX)
            }
            _ => (
                memory.get_shared_ref::<AtomicU32>(address_32)?.load(Ordering::Acquire).into(),
                u32::MAX.into(),
            ),
        }
    };
    let (value, operand, mask) = (value & mask, operand & width, mask & width);
    // `hipStreamWaitValueGte`, `Eq`, `And` and `Nor`.
    let is_satisfied = match comparison {
        0 => value >= operand,
        1 => value == operand,
        2 => value & operand != 0,
        _ => !(value | operand) & mask != 0,
    };
    Ok(if is_satisfied { BuiltinStatus::Done } else { BuiltinStatus::Blocked })
}
