//! Every size, offset and bit field of `aqlhook::aql`, against the installed headers.

use std::mem::offset_of;
use std::path::PathBuf;

use aqlhook::aql::*;
use aqlhook_test_support::headers::{Assertions, get_hsa_header_directories, header_contains};
use aqlhook_test_support::requires;

/// The struct's size, and the offset of each field. `rust = c` pairs fields whose names differ.
macro_rules! layout {
    ($assertions:ident, $rust:ty, $c:literal: $($field:ident $(= $c_field:literal)?),*) => {
        $assertions.equal(concat!("sizeof(", $c, ")"), size_of::<$rust>());
        $(
            let c_field = [$($c_field,)? stringify!($field)][0];
            $assertions.equal(&format!("offsetof({}, {c_field})", $c), offset_of!($rust, $field));
        )*
    };
}

/// The mask of each bit field, found by setting it to its largest value.
macro_rules! masks {
    ($assertions:ident, $rust:ty, $prefix:literal: $($setter:ident($largest:expr) $(= $c_name:literal)?),*) => {$(
        let name = [$($c_name.to_owned(),)? stringify!($setter)["with_".len()..].to_uppercase()][0].clone();
        $assertions.equal(&format!("(unsigned){}{name}", $prefix), <$rust>::new().$setter($largest).into_bits());
    )*};
}

const HEADERS: &[&str] =
    &["hsa_api_trace.h", "amd_hsa_queue.h", "amd_hsa_signal.h", "hsa_ven_amd_aqlprofile.h"];

fn check_hsa(assertions: &Assertions) {
    get_hsa_header_directories().iter().for_each(|directory| assertions.check(directory, HEADERS));
}

/// Checks only the installations whose `header` contains `name`. Older releases lack it.
fn check_hsa_with(header: &str, name: &str, assertions: &Assertions) {
    let mut directories = get_hsa_header_directories();
    directories.retain(|directory| header_contains(&directory.join(header), name));
    assert!(!directories.is_empty(), "no installed {header} has {name}");
    directories.iter().for_each(|directory| assertions.check(directory, HEADERS));
}

#[requires(rocm)]
#[test]
fn hsa_packet_layouts_match() {
    let mut assertions = Assertions::default();
    layout!(assertions, KernelDispatch, "hsa_kernel_dispatch_packet_t": header, setup, workgroup_size = "workgroup_size_x",
        reserved0, grid_size = "grid_size_x", private_segment_size, group_segment_size, kernel_object, kernarg_address,
        reserved2, completion_signal);
    layout!(assertions, AgentDispatch, "hsa_agent_dispatch_packet_t": header, function = "type", reserved0, return_address,
        arguments = "arg", reserved2, completion_signal);
    layout!(assertions, Barrier, "hsa_barrier_and_packet_t": header, reserved0, reserved1, dependencies = "dep_signal",
        reserved2, completion_signal);
    layout!(assertions, Barrier, "hsa_barrier_or_packet_t": header, reserved0, reserved1, dependencies = "dep_signal",
        reserved2, completion_signal);
    layout!(assertions, Pm4IndirectBuffer, "hsa_ext_amd_aql_pm4_packet_t": header, format = "pm4_command", completion_signal);
    check_hsa(&assertions);
}

#[requires(rocm)]
#[test]
fn headers_and_enumerations_match() {
    let mut assertions = Assertions::default();
    for (field, header) in [
        ("TYPE", Header::of(PacketType(0xFF))),
        ("BARRIER", Header::new().with_barrier(true)),
        ("SCACQUIRE_FENCE_SCOPE", Header::new().with_acquire(FenceScope::Reserved)),
        ("SCRELEASE_FENCE_SCOPE", Header::new().with_release(FenceScope::Reserved)),
    ] {
        assertions.equal(
            &format!("((1 << HSA_PACKET_HEADER_WIDTH_{field}) - 1) << HSA_PACKET_HEADER_{field}"),
            header.into_bits(),
        );
    }
    // An enumeration prints its values by their C names.
    (0..=5).for_each(|value| {
        assertions.equal(&format!("HSA_PACKET_TYPE_{:?}", PacketType(value)), value)
    });
    (0..=3).for_each(|value| {
        assertions.equal(&format!("HSA_SIGNAL_CONDITION_{:?}", Condition(value)), value)
    });
    (0..=2).for_each(|value| {
        assertions.equal(&format!("HSA_QUEUE_TYPE_{:?}", QueueType(value)), value)
    });
    (-2..=1).for_each(|value| {
        assertions.equal(&format!("AMD_SIGNAL_KIND_{:?}", SignalKind(value)), value)
    });
    for scope in [FenceScope::None, FenceScope::Agent, FenceScope::System] {
        assertions
            .equal(&format!("HSA_FENCE_SCOPE_{}", scope.to_string().to_uppercase()), scope as u8);
    }
    check_hsa(&assertions);
}

#[requires(rocm_6_3)]
#[test]
fn queue_and_signal_layouts_match() {
    let mut assertions = Assertions::default();
    layout!(assertions, HsaQueue, "hsa_queue_t": queue_type = "type", features, base_address, doorbell_signal, size, reserved1, id);
    layout!(assertions, AmdQueue, "amd_queue_t": hsa_queue, write_dispatch_id, group_segment_aperture_base_hi,
        private_segment_aperture_base_hi, max_cu_id, max_wave_id, max_legacy_doorbell_dispatch_id_plus_1,
        legacy_doorbell_lock, reserved2, read_dispatch_id, read_dispatch_id_field_base_byte_offset, compute_tmpring_size,
        scratch_resource_descriptor, scratch_backing_memory_location, scratch_backing_memory_byte_size,
        scratch_wave64_lane_byte_size, queue_properties, queue_inactive_signal);
    layout!(assertions, AmdSignal, "amd_signal_t": kind, value, event_mailbox_ptr, event_id, reserved1, start_ts, end_ts,
        queue_ptr, reserved3);
    assertions.equal("alignof(amd_queue_t)", align_of::<AmdQueue>());
    assertions.equal("alignof(amd_signal_t)", align_of::<AmdSignal>());
    masks!(assertions, QueueProperties, "AMD_QUEUE_PROPERTIES_": with_enable_trap_handler(true), with_is_ptr64(true),
        with_enable_trap_handler_debug_sgprs(true), with_enable_profiling(true), with_use_scratch_once(true));
    check_hsa(&assertions);

    let mut assertions = Assertions::default();
    layout!(assertions, AmdQueue, "amd_queue_t": caps, reserved1, scratch_last_used_index, alternate_scratch = "reserved4");
    check_hsa_with("amd_hsa_queue.h", "scratch_last_used_index", &assertions);
}

#[requires(rocm_6_3)]
#[test]
fn barrier_value_layout_matches() {
    let mut assertions = Assertions::default();
    layout!(assertions, BarrierValue, "hsa_amd_barrier_value_packet_t": header, format = "header.AmdFormat",
        reserved0 = "header.reserved", signal, value, mask, condition = "cond", reserved1, completion_signal);
    assertions.equal("HSA_AMD_PACKET_TYPE_BARRIER_VALUE", VendorFormat::BARRIER_VALUE.0);
    check_hsa_with("hsa_ext_amd.h", "hsa_amd_barrier_value_packet_t", &assertions);
}

#[requires(rocm_6_3)]
#[test]
fn marker_layout_matches() {
    let mut assertions = Assertions::default();
    layout!(assertions, Marker, "amd_aql_intercept_marker_t": header, format, reserved, callback, user_data);
    assertions.equal("AMD_AQL_FORMAT_INTERCEPT_MARKER", VendorFormat::INTERCEPT_MARKER.0);
    check_hsa_with("hsa_api_trace.h", "amd_aql_intercept_marker_t", &assertions);
}

/// No released header has this packet, so it is read from bytes laid out by hand.
#[test]
fn extended_dispatch_fields_have_expected_offsets() {
    let mut bytes: [u8; 64] = std::array::from_fn(|offset| offset as u8);
    bytes[..3].copy_from_slice(&[0, 0, 3]);
    let packet = Packet::from_bytes(bytes);
    let Kind::ExtendedDispatch(launch) = packet.kind() else { panic!("{packet}") };
    let first_bytes = [
        (launch.setup.into(), 3),
        (launch.workgroup_size[0].into(), 4),
        (launch.workgroup_size[2].into(), 8),
        (launch.cluster_count_x.into(), 12),
        (launch.cluster_count_y.into(), 16),
        (launch.cluster_count_z.into(), 18),
        (launch.cluster_size[0].into(), 20),
        (launch.performance_hint.into(), 23),
        (launch.private_segment_size.into(), 24),
        (launch.group_segment_size.into(), 28),
        (launch.kernel_object, 32),
        (launch.kernarg_address, 40),
        (launch.dependency_signal.0, 48),
        (launch.completion_signal.0, 56),
    ];
    for (value, offset) in first_bytes {
        assert_eq!(value & 0xFF, offset);
    }
}

#[requires(llvm_headers)]
#[test]
fn kernel_descriptor_layout_matches_llvm() {
    const HEADER: &str = "llvm/Support/AMDHSAKernelDescriptor.h";
    let directory = PathBuf::from("/usr/include/llvm-19");

    let mut assertions = Assertions::default();
    layout!(assertions, KernelDescriptor, "llvm::amdhsa::kernel_descriptor_t": group_segment_fixed_size,
        private_segment_fixed_size, kernarg_size, reserved0, kernel_code_entry_byte_offset, reserved1, compute_pgm_rsrc3,
        compute_pgm_rsrc1, compute_pgm_rsrc2, kernel_code_properties, kernarg_preload, reserved3);
    masks!(assertions, PgmRsrc1, "llvm::amdhsa::COMPUTE_PGM_RSRC1_": with_granulated_workitem_vgpr_count(63),
        with_granulated_wavefront_sgpr_count(15), with_priority(3), with_float_round_mode_32(3),
        with_float_round_mode_16_64(3), with_float_denorm_mode_32(3), with_float_denorm_mode_16_64(3),
        with_privileged(true) = "PRIV", with_enable_dx10_clamp(true) = "GFX6_GFX11_ENABLE_DX10_CLAMP", with_debug_mode(true),
        with_enable_ieee_mode(true) = "GFX6_GFX11_ENABLE_IEEE_MODE", with_bulky(true), with_cdbg_user(true),
        with_fp16_ovfl(true) = "GFX9_PLUS_FP16_OVFL", with_wgp_mode(true) = "GFX10_PLUS_WGP_MODE",
        with_mem_ordered(true) = "GFX10_PLUS_MEM_ORDERED", with_fwd_progress(true) = "GFX10_PLUS_FWD_PROGRESS");
    masks!(assertions, PgmRsrc2, "llvm::amdhsa::COMPUTE_PGM_RSRC2_": with_enable_private_segment(true), with_user_sgpr_count(31),
        with_enable_trap_handler(true) = "GFX6_GFX11_ENABLE_TRAP_HANDLER", with_enable_sgpr_workgroup_id_x(true),
        with_enable_sgpr_workgroup_id_y(true), with_enable_sgpr_workgroup_id_z(true), with_enable_sgpr_workgroup_info(true),
        with_enable_vgpr_workitem_id(3), with_enable_exception_address_watch(true), with_enable_exception_memory(true),
        with_granulated_lds_size(511), with_enable_exception_ieee_754_fp_invalid_operation(true),
        with_enable_exception_fp_denormal_source(true), with_enable_exception_ieee_754_fp_division_by_zero(true),
        with_enable_exception_ieee_754_fp_overflow(true), with_enable_exception_ieee_754_fp_underflow(true),
        with_enable_exception_ieee_754_fp_inexact(true), with_enable_exception_int_divide_by_zero(true));
    masks!(assertions, PgmRsrc3, "llvm::amdhsa::COMPUTE_PGM_RSRC3_GFX90A_": with_accum_offset(63), with_tg_split(true));
    masks!(assertions, CodeProperties, "llvm::amdhsa::KERNEL_CODE_PROPERTY_": with_enable_sgpr_private_segment_buffer(true),
        with_enable_sgpr_dispatch_ptr(true), with_enable_sgpr_queue_ptr(true), with_enable_sgpr_kernarg_segment_ptr(true),
        with_enable_sgpr_dispatch_id(true), with_enable_sgpr_flat_scratch_init(true),
        with_enable_sgpr_private_segment_size(true), with_enable_wavefront_size32(true), with_uses_dynamic_stack(true));
    masks!(assertions, KernargPreload, "llvm::amdhsa::KERNARG_PRELOAD_SPEC_": with_length(127), with_offset(511));
    assertions.check(&directory, &[HEADER]);
}
