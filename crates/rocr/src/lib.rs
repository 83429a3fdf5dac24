//! The ROCr backend: connects the queue engine to AMD's HSA runtime. A tool library calls
//! [`on_load`] and [`on_unload`] from its `OnLoad` and `OnUnload`. This crate exports no symbol, so
//! that none leaks into plugins.
//!
//! Each module imports only from the rows above its own.
//!
//! | Module | Job |
//! |---|---|
//! | `api` | ROCr's API tables, their entries, and plugins' detours |
//! | `memory`, `signal`, `loader` | kernel argument memory; aqlhook's signals; code objects |
//! | `backend` | the engine's `Backend` trait, implemented on ROCr |
//! | `process` | the plugins, which outlive `hsa_shut_down`, and their [`shutdown`] |
//! | `queue` | the ROCr objects of one shadow queue |
//! | `session` | the state from `OnLoad` to `OnUnload`; creates and destroys shadow queues |
//! | `hooks` | the functions in the API tables, such as `doorbell` and `queue_creation` |
//! | `fork`, `opencl` | the `fork` handler; the OpenCL agent |
#![cfg(not(aqlhook_loom))]

mod api;
mod backend;
mod fork;
mod hooks;
mod loader;
mod memory;
#[doc(hidden)]
pub mod opencl;
mod process;
mod queue;
mod session;
mod signal;

use std::ffi::c_void;

use aqlhook::abi::NEEDS_KERNELS;
use aqlhook::backend::Backend;
use aqlhook::host::Definition;

use api::tables::ApiTables;
use api::{detours, entries};
use hooks::{events, notifier, queue_creation};
use memory::allocations;
use process::ProcessContext;
use session::RocrSession;

pub use process::shutdown;

/// Registers `membarrier` before `main`, because registration takes milliseconds once the process
/// has several threads.
pub fn on_preload() {
    // The directory has one link per thread plus two, so 3 means a single thread.
    if rustix::fs::stat("/proc/self/task").is_ok_and(|threads| threads.st_nlink == 3) {
        aqlhook::sync::register_membarrier();
    }
}

/// Installs the hooks in ROCr's API table, and starts the plugins that `AQLHOOK_PLUGINS` names.
///
/// An unsupported table is left unmodified, and one error is logged.
///
/// # Safety
/// `table` is the `HsaApiTable` that ROCr passed to `OnLoad`, and that call is still running.
pub unsafe fn on_load(table: *mut c_void, builtin_plugins: &[Definition]) {
    // ROCr 5.2 loads a library once for each occurrence in `HSA_TOOLS_LIB`.
    if RocrSession::get_current().is_some() {
        return;
    }
    // SAFETY: `table` is ROCr's `HsaApiTable`, which is static memory of the runtime.
    let tables = unsafe { ApiTables::from_raw(table) };
    match tables.and_then(|tables| entries::save_original_entries(&tables).map(|()| tables)) {
        Ok(_) if queue_creation::is_already_hooked() => {
            static REPORT_ONCE: std::sync::Once = std::sync::Once::new();
            REPORT_ONCE.call_once(|| {
                tracing::warn!("two copies of aqlhook are loaded; only the first is active")
            });
        }
        Ok(tables) => open_session(tables, builtin_plugins),
        Err(cause) => tracing::error!("the program runs without aqlhook: {cause}"),
    }
}

fn open_session(tables: ApiTables, builtin_plugins: &[Definition]) {
    tables.log_versions();
    let process = ProcessContext::get_or_init(builtin_plugins, RocrSession::QUERIES);
    let snapshot = fork::TableSnapshot::capture(tables);
    process.backend.open();
    RocrSession::open(tables, process, events::install_scratch_hooks);
    detours::save_original_entries(&tables);
    hooks::install_hooks(&tables, process);
    if process.needs.is_some() {
        events::register_system_event_handler();
        notifier::install_notifier(&tables);
    }
    if process.has_need(NEEDS_KERNELS) {
        allocations::install_hooks(&tables);
        loader::install_hooks(&tables, &process.plugins);
    }
    detours::save_hooked_entries(&tables);
    process.start_plugins();
    loader::publish_existing_objects();
    detours::install_detours(&tables);
    snapshot.register_fork_handler();
    tracing::debug!(
        gpu_count = process.backend.agents().len(),
        has_plugins = process.needs.is_some(),
        "installed the hooks"
    );
}

/// Destroys the shadow queues and closes the session. ROCr resets its API table itself.
pub fn on_unload() {
    RocrSession::close();
    loader::clear_tracker();
    detours::clear_entries();
}
