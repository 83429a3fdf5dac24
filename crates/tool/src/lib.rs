//! `libaqlhook.so`, the tool library that ROCr loads through `HSA_TOOLS_LIB` or finds preloaded.
//!
//! This crate contains only the exported symbols: the entry points of ROCr and OpenCL (this file),
//! the `LD_PRELOAD` setup (`preload`), and the C library interposers (`exit`, `signals`). They call
//! into `aqlhook_rocr`.
#![cfg(not(aqlhook_loom))]

mod exit;
mod preload;
mod self_test;
mod signals;

use std::ffi::{c_char, c_void};
use std::sync::atomic::{AtomicBool, Ordering};

use aqlhook_common::{builtin_plugins, diagnostics};

/// ROCr may pass its API table once through rocprofiler-register, and then once for each occurrence
/// of this library in `HSA_TOOLS_LIB`.
static HAS_API_TABLE: AtomicBool = AtomicBool::new(false);

/// # Safety
/// `table` is ROCr's `HsaApiTable`, and the call that passed it is still running.
unsafe fn attach_to_rocr(table: *mut c_void, entry_point: &str) {
    if HAS_API_TABLE.swap(true, Ordering::Relaxed) {
        return;
    }
    diagnostics::init_logging();
    tracing::debug!(
        process_id = std::process::id(),
        entry_point,
        preloaded = preload::is_preloaded(),
        "received ROCr's API table"
    );
    aqlhook::host::launcher_status::report_to_launchers();
    // SAFETY: `table` is ROCr's `HsaApiTable`, and ROCr is still loading its tools.
    unsafe {
        let plugins = self_test::get_plugin_if_requested(table)
            .map_or_else(builtin_plugins::get_definitions, |self_test_plugin| {
                vec![self_test_plugin]
            });
        aqlhook_rocr::on_load(table, &plugins);
    }
    signals::install_handlers();
}

/// Called inside the first `hsa_init`.
///
/// # Safety
/// Only ROCr calls this function, with its `HsaApiTable` as `table`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn OnLoad(
    table: *mut c_void,
    _version: u64,
    _failed_tool_count: u64,
    _failed_tool_names: *const *const c_char,
) -> bool {
    // SAFETY: ROCr passes its API table.
    unsafe { attach_to_rocr(table, "OnLoad") };
    // Also when no hook was installed: ROCr 5.2 closes a library that returns false, and then uses
    // it again.
    true
}

/// Called inside the last `hsa_shut_down`.
#[unsafe(no_mangle)]
pub extern "C" fn OnUnload() {
    aqlhook_rocr::on_unload();
    HAS_API_TABLE.store(false, Ordering::Relaxed);
}

/// Called by AMD's OpenCL runtime as it starts, which is after its `hsa_init`.
///
/// # Safety
/// Only AMD's OpenCL runtime calls this function, with this library's `vdi_agent` as `agent`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vdiAgent_OnLoad(agent: *const c_void) -> i32 {
    diagnostics::init_logging();
    // SAFETY: `agent` is this library's `vdi_agent`, which is valid during this call.
    unsafe { aqlhook_rocr::opencl::on_load(agent) }
}

/// Called inside `clUnloadPlatformAMD`.
///
/// # Safety
/// `agent` is the pointer that AMD's OpenCL runtime passed to `vdiAgent_OnLoad`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vdiAgent_OnUnload(agent: *const c_void) {
    // SAFETY: `agent` is this library's `vdi_agent`, which is valid during this call.
    unsafe { aqlhook_rocr::opencl::on_unload(agent) }
}
