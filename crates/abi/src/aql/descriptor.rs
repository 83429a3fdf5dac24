//! The 64 bytes that a dispatch's `kernel_object` points at.

use bitfield_struct::bitfield;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The kernel descriptor of code object versions 3 and later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct KernelDescriptor {
    /// LDS bytes for each workgroup, without the part that a launch adds.
    pub group_segment_fixed_size: u32,
    /// Scratch bytes for each work-item, without a dynamic stack.
    pub private_segment_fixed_size: u32,
    /// The size of the arguments, hidden ones included. 0 may mean unspecified.
    pub kernarg_size: u32,
    /// Must be zero.
    pub reserved0: [u8; 4],
    /// The byte offset from this descriptor to the kernel's first instruction.
    pub kernel_code_entry_byte_offset: i64,
    /// Must be zero.
    pub reserved1: [u8; 20],
    /// Settings that differ between GPU families.
    pub compute_pgm_rsrc3: PgmRsrc3,
    /// Register counts and floating-point modes.
    pub compute_pgm_rsrc1: PgmRsrc1,
    /// A wave's initial registers and enabled exceptions.
    pub compute_pgm_rsrc2: PgmRsrc2,
    /// The pointers that the kernel receives in registers.
    pub kernel_code_properties: CodeProperties,
    /// The arguments that the kernel receives in registers.
    pub kernarg_preload: KernargPreload,
    /// Must be zero.
    pub reserved3: [u8; 4],
}

/// `COMPUTE_PGM_RSRC1`.
#[bitfield(u32)]
#[derive(PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct PgmRsrc1 {
    /// The number of VGPR blocks minus 1. The block size depends on the GPU.
    #[bits(6)]
    pub granulated_workitem_vgpr_count: u8,
    /// The number of SGPR blocks minus 1.
    #[bits(4)]
    pub granulated_wavefront_sgpr_count: u8,
    /// Set by the packet processor.
    #[bits(2)]
    pub priority: u8,
    /// Rounding of 32-bit floats.
    #[bits(2)]
    pub float_round_mode_32: u8,
    /// Rounding of 16- and 64-bit floats.
    #[bits(2)]
    pub float_round_mode_16_64: u8,
    /// Flushing of 32-bit denormals.
    #[bits(2)]
    pub float_denorm_mode_32: u8,
    /// Flushing of 16- and 64-bit denormals.
    #[bits(2)]
    pub float_denorm_mode_16_64: u8,
    /// Starts in the trap handler's mode.
    pub privileged: bool,
    /// Clamping turns NaN into zero. Up to gfx11.
    pub enable_dx10_clamp: bool,
    /// Starts in single-step mode.
    pub debug_mode: bool,
    /// NaNs behave as IEEE 754 specifies. Up to gfx11.
    pub enable_ieee_mode: bool,
    /// One workgroup for each compute unit.
    pub bulky: bool,
    /// For a debugger.
    pub cdbg_user: bool,
    /// A 16-bit overflow gives the largest finite value.
    pub fp16_ovfl: bool,
    #[bits(2)]
    __: u8,
    /// A workgroup may span both compute units of a pair. From gfx10.
    pub wgp_mode: bool,
    /// Memory operations report completion in order. From gfx10.
    pub mem_ordered: bool,
    /// Every wave makes progress. From gfx10.
    pub fwd_progress: bool,
}

/// `COMPUTE_PGM_RSRC2`.
#[bitfield(u32)]
#[derive(PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct PgmRsrc2 {
    /// The kernel uses scratch memory.
    pub enable_private_segment: bool,
    /// Scalar registers that the packet processor fills.
    #[bits(5)]
    pub user_sgpr_count: u8,
    /// Set by the packet processor. Up to gfx11.
    pub enable_trap_handler: bool,
    /// A register holds the workgroup's x.
    pub enable_sgpr_workgroup_id_x: bool,
    /// A register holds the workgroup's y.
    pub enable_sgpr_workgroup_id_y: bool,
    /// A register holds the workgroup's z.
    pub enable_sgpr_workgroup_id_z: bool,
    /// A register describes the workgroup.
    pub enable_sgpr_workgroup_info: bool,
    /// The number of work-item id dimensions in registers, minus 1.
    #[bits(2)]
    pub enable_vgpr_workitem_id: u8,
    /// Traps on a watched address.
    pub enable_exception_address_watch: bool,
    /// Traps on a memory violation.
    pub enable_exception_memory: bool,
    /// Set by the packet processor from the dispatch.
    #[bits(9)]
    pub granulated_lds_size: u16,
    /// Traps on an invalid floating-point operation.
    pub enable_exception_ieee_754_fp_invalid_operation: bool,
    /// Traps on a denormal operand.
    pub enable_exception_fp_denormal_source: bool,
    /// Traps on a floating-point division by zero.
    pub enable_exception_ieee_754_fp_division_by_zero: bool,
    /// Traps on a floating-point overflow.
    pub enable_exception_ieee_754_fp_overflow: bool,
    /// Traps on a floating-point underflow.
    pub enable_exception_ieee_754_fp_underflow: bool,
    /// Traps on an inexact result.
    pub enable_exception_ieee_754_fp_inexact: bool,
    /// Traps on an integer division by zero.
    pub enable_exception_int_divide_by_zero: bool,
    __: bool,
}

/// `COMPUTE_PGM_RSRC3` as gfx90a and gfx94x read it. For other families, use `into_bits`.
#[bitfield(u32)]
#[derive(PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct PgmRsrc3 {
    /// The index of the first accumulation register, divided by 4, minus 1.
    #[bits(6)]
    pub accum_offset: u8,
    #[bits(10)]
    __: u16,
    /// A workgroup's waves may run on different compute units.
    pub tg_split: bool,
    #[bits(15)]
    __: u16,
}

/// `kernel_code_properties`.
#[bitfield(u16)]
#[derive(PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct CodeProperties {
    /// Registers hold the scratch buffer's descriptor.
    pub enable_sgpr_private_segment_buffer: bool,
    /// Registers hold the address of the dispatch packet.
    pub enable_sgpr_dispatch_ptr: bool,
    /// Registers hold the address of the queue.
    pub enable_sgpr_queue_ptr: bool,
    /// Registers hold the address of the arguments.
    pub enable_sgpr_kernarg_segment_ptr: bool,
    /// Registers hold the packet's id.
    pub enable_sgpr_dispatch_id: bool,
    /// Registers set up flat scratch addressing.
    pub enable_sgpr_flat_scratch_init: bool,
    /// A register holds a work-item's scratch size.
    pub enable_sgpr_private_segment_size: bool,
    #[bits(3)]
    __: u8,
    /// Waves have 32 lanes, not 64.
    pub enable_wavefront_size32: bool,
    /// The stack's size is not known at compile time.
    pub uses_dynamic_stack: bool,
    #[bits(4)]
    __: u8,
}

/// The part of the arguments that firmware loads into registers.
#[bitfield(u16)]
#[derive(PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct KernargPreload {
    /// The number of 32-bit words to preload.
    #[bits(7)]
    pub length: u8,
    /// The index of the first 32-bit word to preload.
    #[bits(9)]
    pub offset: u16,
}
