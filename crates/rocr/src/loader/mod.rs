//! Hooks ROCr's code object loader, and keeps the kernel registry up to date.
//!
//! A code object's bytes are copied when it is loaded. It is published to the plugins when its
//! executable is frozen, which is when its kernels can be launched.

mod byte_cache;
pub(super) mod extension;
pub(super) mod plugin_code;

use std::collections::HashMap;
use std::ffi::c_char;
use std::slice;
use std::sync::{Arc, Mutex, RwLock};

use aqlhook::host::PluginSet;
use aqlhook::hsa::{self, Agent, CodeObjectReader, Executable, LoadedCodeObject, Status};
use aqlhook::registry::CodeObject;
use aqlhook::sync::ignore_poison;
use aqlhook_code_object::{LoadInfo, SharedBytes};

use crate::api::entries::*;
use crate::api::tables::ApiTables;
use byte_cache::CodeObjectByteCache;
use extension::{LoadedObjectInfo, LoaderExtension};

pub(super) const EXECUTABLE_INFO_STATE: u32 = 2;
pub(super) const EXECUTABLE_STATE_FROZEN: u32 = 1;

static CURRENT_TRACKER: RwLock<Option<Arc<CodeObjectTracker>>> = RwLock::new(None);

struct CodeObjectTracker {
    extension: LoaderExtension,
    plugins: &'static PluginSet,
    byte_cache: CodeObjectByteCache,
    unfrozen_objects: Mutex<HashMap<Executable, Vec<Arc<CodeObject>>>>,
}

/// Must be called in each `OnLoad`, if a plugin needs kernels.
pub(super) fn install_hooks(tables: &ApiTables, plugins: &'static PluginSet) {
    let extension = match LoaderExtension::query_table() {
        Ok(extension) => extension,
        Err(status) => {
            return tracing::error!(
                "kernels will have no names, because ROCr's loader extension is unavailable: {status}"
            );
        }
    };
    let tracker = Arc::new(CodeObjectTracker {
        extension,
        plugins,
        byte_cache: CodeObjectByteCache::default(),
        unfrozen_objects: Mutex::default(),
    });
    *ignore_poison(CURRENT_TRACKER.write()) = Some(Arc::clone(&tracker));
    LOAD_AGENT_CODE_OBJECT.install_hook(tables, load_agent_code_object);
    LOAD_PROGRAM_CODE_OBJECT.install_hook(tables, load_program_code_object);
    LOAD_CODE_OBJECT.install_hook(tables, load_legacy_code_object);
    EXECUTABLE_FREEZE.install_hook(tables, freeze_executable);
    EXECUTABLE_DESTROY.install_hook(tables, destroy_executable);
    // SAFETY: `hsa_init` has not returned, so no other thread can destroy an executable.
    unsafe { tracker.add_existing_objects() };
}

/// Publishes the executables that earlier tools have frozen. Must be called after the plugins
/// start.
pub(super) fn publish_existing_objects() {
    let Some(tracker) = CodeObjectTracker::get_current() else { return };
    let executables =
        Vec::from_iter(ignore_poison(tracker.unfrozen_objects.lock()).keys().copied());
    for executable in executables {
        let mut state = 0u32;
        let value = (&raw mut state).cast();
        // SAFETY: `executable` has not been destroyed, and its state is a 32-bit enumeration.
        let _ = unsafe { EXECUTABLE_GET_INFO.next()(executable, EXECUTABLE_INFO_STATE, value) };
        if state == EXECUTABLE_STATE_FROZEN {
            tracker.publish_executable(executable);
        }
    }
}

/// Must be called in each `OnUnload`.
pub(super) fn clear_tracker() {
    *ignore_poison(CURRENT_TRACKER.write()) = None;
}

fn log_load(load_info: &LoadInfo, size: usize, owner: &str) {
    tracing::debug!(
        executable = format_args!("{:#x}", load_info.executable),
        address = format_args!("{:#x}", load_info.address_range.start),
        size,
        uri = load_info.uri,
        owner,
        "loaded a code object"
    );
}

impl CodeObjectTracker {
    fn get_current() -> Option<Arc<Self>> {
        ignore_poison(CURRENT_TRACKER.read()).clone()
    }

    fn add_code_object(&self, object_info: LoadedObjectInfo, bytes: SharedBytes) {
        let load_info = object_info.into_load_info((*bytes).as_ref());
        let executable = Executable(load_info.executable);
        log_load(&load_info, (*bytes).as_ref().len(), "application");
        let object = CodeObject::new(bytes, load_info);
        ignore_poison(self.unfrozen_objects.lock()).entry(executable).or_default().push(object);
    }

    fn take_unfrozen_objects(&self, executable: Executable) -> Vec<Arc<CodeObject>> {
        ignore_poison(self.unfrozen_objects.lock()).remove(&executable).unwrap_or_default()
    }

    fn publish_executable(&self, executable: Executable) {
        let objects = self.take_unfrozen_objects(executable);
        tracing::debug!(
            executable = format_args!("{:#x}", executable.0),
            code_object_count = objects.len(),
            "froze an executable"
        );
        for object in objects {
            self.plugins.register_code_object(object);
        }
    }

    /// # Safety
    /// No executable is destroyed meanwhile.
    unsafe fn add_existing_objects(&self) {
        // SAFETY: no executable is destroyed during this call.
        for object_info in unsafe { self.extension.list_loaded_objects() } {
            // SAFETY: no executable is destroyed during this call, so the image stays loaded.
            let image = unsafe { self.extension.get_host_image(object_info.load_info()) };
            let bytes = image.and_then(|image| byte_cache::recover_bytes(&object_info, image));
            self.add_code_object(object_info, Arc::new(bytes.unwrap_or_default()));
        }
    }
}

/// # Safety
/// `status` is the result of a load that has not returned to the application. If the load
/// succeeded, `handle` is null or points to its result.
unsafe fn record_load(
    status: Status,
    executable: Executable,
    handle: *const LoadedCodeObject,
) -> Status {
    let Some(tracker) = CodeObjectTracker::get_current().filter(|_| status == Status::SUCCESS)
    else {
        return status;
    };
    // SAFETY: the load succeeded, so `handle` is null or valid. The reader, and so the file's
    // bytes, stay valid until the load returns to the application.
    unsafe {
        if let Some(object_info) =
            tracker.extension.find_last_loaded_object(executable, handle.as_ref().copied())
        {
            let file =
                slice::from_raw_parts(object_info.file_address as *const u8, object_info.file_size);
            tracker.add_code_object(object_info, tracker.byte_cache.intern_bytes(file));
        }
    }
    status
}

unsafe extern "C-unwind" fn load_agent_code_object(
    executable: Executable,
    agent: Agent,
    reader: CodeObjectReader,
    options: *const c_char,
    handle: *mut LoadedCodeObject,
) -> Status {
    let mut local_handle = LoadedCodeObject::default();
    let handle = if handle.is_null() { &raw mut local_handle } else { handle };
    // SAFETY: the hook has the entry's contract, and forwards its arguments unchanged.
    unsafe {
        let status = LOAD_AGENT_CODE_OBJECT.next()(executable, agent, reader, options, handle);
        record_load(status, executable, handle)
    }
}

unsafe extern "C-unwind" fn load_program_code_object(
    executable: Executable,
    reader: CodeObjectReader,
    options: *const c_char,
    handle: *mut LoadedCodeObject,
) -> Status {
    // SAFETY: the hook has the entry's contract, and forwards its arguments unchanged.
    unsafe {
        let status = LOAD_PROGRAM_CODE_OBJECT.next()(executable, reader, options, handle);
        record_load(status, executable, handle)
    }
}

unsafe extern "C-unwind" fn load_legacy_code_object(
    executable: Executable,
    agent: Agent,
    code_object: hsa::CodeObject,
    options: *const c_char,
) -> Status {
    // SAFETY: the hook has the entry's contract, and forwards its arguments unchanged.
    unsafe {
        let status = LOAD_CODE_OBJECT.next()(executable, agent, code_object, options);
        record_load(status, executable, std::ptr::null())
    }
}

unsafe extern "C-unwind" fn freeze_executable(
    executable: Executable,
    options: *const c_char,
) -> Status {
    // SAFETY: the hook has the entry's contract, and forwards its arguments unchanged.
    let status = unsafe { EXECUTABLE_FREEZE.next()(executable, options) };
    if let Some(tracker) = CodeObjectTracker::get_current().filter(|_| status == Status::SUCCESS) {
        tracker.publish_executable(executable);
    }
    status
}

unsafe extern "C-unwind" fn destroy_executable(executable: Executable) -> Status {
    // Unregister first: after the destruction, another thread may reuse the handle and addresses.
    if let Some(tracker) = CodeObjectTracker::get_current() {
        tracker.take_unfrozen_objects(executable);
        tracker.plugins.unregister_executable(executable.0);
    }
    // SAFETY: the hook has the entry's contract, and forwards its arguments unchanged.
    unsafe { EXECUTABLE_DESTROY.next()(executable) }
}
