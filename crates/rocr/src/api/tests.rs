//! Tests of the API tables: entry offsets against the installed headers, and layouts of ROCr
//! releases that are not installed.

use std::ffi::c_void;
use std::mem::offset_of;
use std::sync::atomic::Ordering;

use aqlhook::hsa;
use aqlhook_abi::hsa::cpp_signatures::{CPP_TYPE_NORMALIZER, iter_cpp_signatures};
use aqlhook_test_support::headers::{Assertions, get_hsa_header_directories};
use aqlhook_test_support::requires;

use crate::api::entries;
use crate::api::tables::{ApiTables, TableOffset};
use crate::api::types::*;

macro_rules! check_fields {
    ($checks:ident, $type:ty = $c_type:literal, $prefix:literal: $($field:ident),*) => {
        $checks.equal(concat!("sizeof(", $c_type, ")"), size_of::<$type>());
        $($checks.equal(
            concat!("offsetof(", $c_type, ", ", $prefix, stringify!($field), ")"),
            offset_of!($type, $field),
        );)*
    };
}

/// A table whose every slot holds its own offset.
fn create_table(major: u64, size: u64) -> Vec<u64> {
    let mut words: Vec<u64> = (0..size.max(16) / 8).map(|slot| slot * 8).collect();
    words[0] = size << 32 | major;
    words
}

struct FakeApiTables {
    root: Vec<u64>,
    core: Vec<u64>,
    amd: Vec<u64>,
}

impl FakeApiTables {
    fn new(root: (u64, u64), core: (u64, u64), amd: (u64, u64)) -> Self {
        let mut fake = Self {
            root: create_table(root.0, root.1),
            core: create_table(core.0, core.1),
            amd: create_table(amd.0, amd.1),
        };
        for (slot, child) in
            fake.root.iter_mut().skip(2).zip([fake.core.as_mut_ptr(), fake.amd.as_mut_ptr()])
        {
            *slot = child as u64;
        }
        fake
    }

    fn with_amd(major: u64, size: u64) -> Self {
        Self::new((3, 32), (2, 1016), (major, size))
    }

    fn as_root_pointer(&mut self) -> *mut c_void {
        self.root.as_mut_ptr().cast()
    }

    fn find_offset(&mut self, offset: TableOffset) -> Option<usize> {
        // SAFETY: `self` owns the tables, and outlives `tables`.
        let tables = unsafe { ApiTables::from_raw(self.as_root_pointer()) }.unwrap();
        tables.get_slot(offset).map(|slot| slot.load(Ordering::Relaxed))
    }
}

#[requires(rocm)]
#[test]
fn entry_offsets_match_installed_headers() {
    for directory in get_hsa_header_directories() {
        let header = std::fs::read_to_string(directory.join("hsa_api_trace.h")).unwrap();
        let mut checks = Assertions::default();
        checks.declare(CPP_TYPE_NORMALIZER);
        let mut entry_count = 0;
        for ((name, offset), signature) in hsa::iter_entries().zip(iter_cpp_signatures()) {
            let field = format!("{}_fn", name.to_str().unwrap());
            let [up_to_5_4, in_5_5, later] =
                [(1, 400), (1, 424), (2, 1024)].map(|(major, size)| {
                    FakeApiTables::with_amd(major, size).find_offset(offset).unwrap_or(0)
                });
            let table =
                if let TableOffset::Core(_) = offset { "CoreApiTable" } else { "AmdExtTable" };
            let expected_offset = format!(
                "(sizeof(AmdExtTable) == 400 ? {up_to_5_4} : sizeof(AmdExtTable) == 424 ? {in_5_5} : {later})"
            );
            if header.contains(&field) {
                checks.equal(&format!("offsetof({table}, {field}) - {expected_offset}"), 0);
                checks.equal(
                    &format!("std::is_same_v<P<decltype({table}::{field})>, {signature}>"),
                    1,
                );
                entry_count += 1;
            } else {
                checks.equal(
                    &format!("{expected_offset} == 0 || {expected_offset} >= sizeof({table})"),
                    1,
                );
            }
        }
        // Newer headers have entries past `KNOWN_AMD_TABLE_SIZE`.
        let known_size =
            format!("std::min<size_t>(sizeof(AmdExtTable), {})", hsa::KNOWN_AMD_TABLE_SIZE);
        checks.declare("#include <algorithm>\n");
        checks.equal(&format!("(sizeof(CoreApiTable) + {known_size} - 32) / 8"), entry_count);
        if header.contains("hsa_amd_queue_create_fn") {
            use hsa::QueueDescriptor;
            check_fields!(checks, QueueDescriptor = "hsa_amd_queue_create_desc_t", "":
                version, flags, engine_type, queue_size_bytes, priority, callback, callback_data,
                queue, engine, traffic_class, reserved);
            checks.equal("HSA_AMD_QUEUE_CREATE_DESC_VERSION", QueueDescriptor::VERSION);
            checks.equal("HSA_AMD_QUEUE_ENGINE_COMPUTE", QueueDescriptor::COMPUTE);
        }
        for (name, status) in Status::ALL.iter() {
            checks.equal(name, status.0);
        }
        for (name, value) in [
            ("HSA_AMD_MEMORY_POOL_INFO_SEGMENT", POOL_INFO_SEGMENT),
            ("HSA_AMD_MEMORY_POOL_INFO_SIZE", POOL_INFO_SIZE),
            ("HSA_AMD_SEGMENT_GROUP", POOL_SEGMENT_GROUP),
            ("HSA_AGENT_INFO_NAME", AGENT_INFO_NAME),
            ("HSA_AGENT_INFO_WAVEFRONT_SIZE", AGENT_INFO_WAVEFRONT_SIZE),
            ("HSA_AGENT_INFO_WORKGROUP_MAX_SIZE", AGENT_INFO_WORKGROUP_MAX_SIZE),
            ("HSA_AGENT_INFO_NODE", AGENT_INFO_NODE),
            ("HSA_AGENT_INFO_DEVICE", AGENT_INFO_DEVICE),
            ("HSA_DEVICE_TYPE_GPU", DEVICE_TYPE_GPU),
            ("HSA_AMD_AGENT_INFO_COMPUTE_UNIT_COUNT", AGENT_INFO_COMPUTE_UNIT_COUNT),
            ("HSA_AMD_AGENT_INFO_PRODUCT_NAME", AGENT_INFO_PRODUCT_NAME),
            ("HSA_AMD_GPU_MEMORY_FAULT_EVENT", EVENT_TYPE_MEMORY_FAULT),
            (
                "offsetof(hsa_amd_event_t, memory_fault.fault_reason_mask)",
                offset_of!(MemoryFaultEvent, fault_reason_mask) as u32,
            ),
            (
                "offsetof(hsa_amd_pointer_info_t, sizeInBytes)",
                offset_of!(PointerInfo, size_in_bytes) as u32,
            ),
            ("HSA_REGION_INFO_SEGMENT", REGION_INFO_SEGMENT),
            ("HSA_REGION_INFO_GLOBAL_FLAGS", REGION_INFO_GLOBAL_FLAGS),
            ("HSA_REGION_SEGMENT_GLOBAL", REGION_SEGMENT_GLOBAL),
            ("HSA_REGION_GLOBAL_FLAG_KERNARG", REGION_FLAG_KERNARG),
            ("HSA_QUEUE_FEATURE_KERNEL_DISPATCH", QUEUE_FEATURE_KERNEL_DISPATCH),
        ] {
            checks.equal(name, value);
        }
        checks.check(&directory, &["hsa_api_trace.h"]);
    }
}

#[requires(rocm)]
#[test]
fn loader_extension_matches_installed_headers() {
    use crate::loader::extension::*;
    use crate::loader::{EXECUTABLE_INFO_STATE, EXECUTABLE_STATE_FROZEN};

    let mut checks = Assertions::default();
    check_fields!(checks, LoaderExtension = "hsa_ven_amd_loader_1_03_pfn_t", "hsa_ven_amd_loader_":
        query_host_address, query_segment_descriptors, executable_iterate_loaded_code_objects,
        loaded_code_object_get_info, iterate_executables);
    check_fields!(checks, SegmentDescriptor = "hsa_ven_amd_loader_segment_descriptor_t", "":
        agent, executable, code_object_storage_type, code_object_storage_base,
        code_object_storage_size, segment_base, segment_size);
    for (name, value) in [
        ("AGENT", INFO_AGENT),
        ("CODE_OBJECT_STORAGE_MEMORY_BASE", INFO_MEMORY_BASE),
        ("CODE_OBJECT_STORAGE_MEMORY_SIZE", INFO_MEMORY_SIZE),
        ("LOAD_DELTA", INFO_LOAD_DELTA),
        ("LOAD_BASE", INFO_LOAD_BASE),
        ("LOAD_SIZE", INFO_LOAD_SIZE),
        ("URI_LENGTH", INFO_URI_LENGTH),
        ("URI", INFO_URI),
    ] {
        checks.equal(&format!("HSA_VEN_AMD_LOADER_LOADED_CODE_OBJECT_INFO_{name}"), value);
    }
    checks.equal("HSA_VEN_AMD_LOADER_CODE_OBJECT_STORAGE_TYPE_MEMORY", STORAGE_MEMORY);
    checks.equal("HSA_EXTENSION_AMD_LOADER", EXTENSION_AMD_LOADER);
    checks.equal("HSA_EXECUTABLE_INFO_STATE", EXECUTABLE_INFO_STATE);
    checks.equal("HSA_EXECUTABLE_STATE_FROZEN", EXECUTABLE_STATE_FROZEN);
    for directory in get_hsa_header_directories() {
        checks.check(&directory, &["hsa_ven_amd_loader.h"]);
    }
}

#[test]
fn amd_table_layout_is_inferred_from_size() {
    for size in [400, 424, 456, 552, 560, 576, 584, 608, 624, 640, 648, 744, 752, 760, 4096] {
        let mut fake = FakeApiTables::with_amd(if size < 552 { 1 } else { 2 }, size as u64);
        let (intercept_create, cu_get_mask) = match size {
            400 => (296, 392),
            424 => (296, 416),
            _ => (312, 432),
        };
        assert_eq!(fake.find_offset(entries::INTERCEPT_CREATE.offset), Some(intercept_create));
        assert_eq!(fake.find_offset(entries::CU_GET_MASK.offset), Some(cu_get_mask));
        for (entry_offset, offset) in [
            (entries::QUEUE_GET_INFO.offset, 560),
            (entries::COUNTED_ACQUIRE.offset, 624),
            (entries::COUNTED_RELEASE.offset, 632),
            (entries::AMD_QUEUE_CREATE.offset, 704),
            (entries::SIGNAL_SEMAPHORE.offset, 712),
            (entries::WAIT_SEMAPHORE.offset, 720),
        ] {
            assert_eq!(fake.find_offset(entry_offset), (offset < size).then_some(offset), "{size}");
        }
    }
}

#[test]
fn unsupported_table_is_not_modified() {
    let mut missing_entry = FakeApiTables::with_amd(2, 584);
    missing_entry.amd[312 / 8] = 0;
    for mut fake in [
        FakeApiTables::new((4, 32), (2, 1016), (2, 584)),
        FakeApiTables::new((3, 24), (2, 1016), (2, 584)),
        FakeApiTables::new((3, 32), (3, 1016), (2, 584)),
        FakeApiTables::new((3, 32), (2, 1008), (2, 584)),
        FakeApiTables::with_amd(3, 584),
        FakeApiTables::with_amd(1, 408),
        FakeApiTables::with_amd(2, 456),
        missing_entry,
    ] {
        let before = (fake.core.clone(), fake.amd.clone());
        // SAFETY: each fake table has its declared size.
        unsafe { crate::on_load(fake.as_root_pointer(), &[]) };
        assert_eq!((fake.core, fake.amd), before);
        assert!(crate::RocrSession::get_current().is_none());
    }
}
