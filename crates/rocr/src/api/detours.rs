//! Plugins' access to the API tables: lookup of entries by name, and detours.

use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, RwLock};

use aqlhook::abi::{Failure, RawHost, RawHsaTables};
use aqlhook::hsa::{self, TableOffset};
use aqlhook::sync::ignore_poison;

use crate::api::tables::ApiTables;

pub(crate) static PLUGIN_HSA_TABLES: RawHsaTables = RawHsaTables {
    size: size_of::<RawHsaTables>(),
    real: get_original_function,
    next: get_next_function,
    detour: register_detour,
    fail: aqlhook::host::report_plugin_failure,
};

static DETOUR_REGISTRY: LazyLock<RwLock<DetourRegistry>> = LazyLock::new(RwLock::default);

#[derive(Default)]
struct DetourRegistry {
    /// The entries that the runtime has. Empty except between `OnLoad` and `OnUnload`.
    entries: HashMap<&'static CStr, EntryFunctions>,
    /// `Some` while the detours are installed in these tables.
    installed_tables: Option<ApiTables>,
    /// In the order of their plugins. They outlive `hsa_shut_down`, as the plugins do.
    detours: Vec<RegisteredDetour>,
}

struct EntryFunctions {
    offset: TableOffset,
    original: usize,
    /// aqlhook's hook for the entry, or `original` if there is none.
    hooked: usize,
}

struct RegisteredDetour {
    host: usize,
    name: &'static CStr,
    function: usize,
    next: &'static AtomicUsize,
}

/// Saves the contents of `tables`. Must be called in each `OnLoad`, before any hook is installed or
/// any plugin starts.
pub(crate) fn save_original_entries(tables: &ApiTables) {
    let entry = |(name, offset)| {
        let original = tables.get_slot(offset)?.load(Ordering::Relaxed);
        (original != 0).then_some((name, EntryFunctions { offset, original, hooked: original }))
    };
    ignore_poison(DETOUR_REGISTRY.write()).entries =
        hsa::iter_entries().filter_map(entry).collect();
}

/// Must be called after aqlhook's own hooks are installed.
pub(crate) fn save_hooked_entries(tables: &ApiTables) {
    for entry in ignore_poison(DETOUR_REGISTRY.write()).entries.values_mut() {
        entry.hooked = tables.get_slot(entry.offset).map_or(0, |slot| slot.load(Ordering::Relaxed));
    }
}

/// Calls `start`, and unregisters the detours that it registered if it fails.
pub(crate) fn roll_back_on_error<T, E>(start: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    let detour_count = ignore_poison(DETOUR_REGISTRY.read()).detours.len();
    start().inspect_err(|_| ignore_poison(DETOUR_REGISTRY.write()).detours.truncate(detour_count))
}

/// Installs the detours, with the first plugin's outermost. Must be called after the plugins start.
pub(crate) fn install_detours(tables: &ApiTables) {
    let mut registry = ignore_poison(DETOUR_REGISTRY.write());
    registry.installed_tables = Some(*tables);
    for detour in registry.detours.iter().rev() {
        registry.install_detour(detour);
    }
}

/// Must be called in each `OnUnload`, after which ROCr resets its tables.
pub(crate) fn clear_entries() {
    let mut registry = ignore_poison(DETOUR_REGISTRY.write());
    registry.entries.clear();
    registry.installed_tables = None;
}

impl DetourRegistry {
    fn install_detour(&self, detour: &RegisteredDetour) {
        let entry = self.entries.get(detour.name).zip(self.installed_tables.as_ref());
        if let Some(slot) = entry.and_then(|(entry, tables)| tables.get_slot(entry.offset)) {
            detour.next.store(slot.load(Ordering::Relaxed), Ordering::Relaxed);
            slot.store(detour.function, Ordering::Release);
        }
    }
}

unsafe extern "C" fn get_original_function(
    _: *const RawHost,
    name: *const c_char,
) -> *const c_void {
    // SAFETY: the plugin ABI requires that `name` is a C string.
    let name = unsafe { CStr::from_ptr(name) };
    ignore_poison(DETOUR_REGISTRY.read()).entries.get(name).map_or(0, |entry| entry.original) as _
}

unsafe extern "C" fn get_next_function(host: *const RawHost, name: *const c_char) -> *const c_void {
    // SAFETY: the plugin ABI requires that `name` is a C string.
    let name = unsafe { CStr::from_ptr(name) };
    let registry = ignore_poison(DETOUR_REGISTRY.read());
    let Some(entry) = registry.entries.get(name) else { return ptr::null() };
    let detour =
        registry.detours.iter().rfind(|detour| detour.host == host.addr() && detour.name == name);
    detour
        .filter(|_| registry.installed_tables.is_some())
        .map_or(entry.hooked, |detour| detour.next.load(Ordering::Relaxed)) as _
}

unsafe extern "C" fn register_detour(
    host: *const RawHost,
    name: *const c_char,
    function: *const c_void,
    next: *mut *const c_void,
) -> Failure {
    if name.is_null() || function.is_null() || next.is_null() {
        return c"a detour's `name`, `function` and `next` must not be null".as_ptr();
    }
    // SAFETY: the plugin ABI requires that `name` is a C string, and that `next` has static
    // lifetime.
    let (name, next) = unsafe { (CStr::from_ptr(name), AtomicUsize::from_ptr(next.cast())) };
    let mut registry = ignore_poison(DETOUR_REGISTRY.write());
    let Some((&name, entry)) = registry.entries.get_key_value(name) else {
        return c"the runtime's API tables have no such entry".as_ptr();
    };
    let detour = RegisteredDetour { host: host.addr(), name, function: function.addr(), next };
    // A plugin that is listed twice has one `next` variable, and would forward to itself.
    match registry.detours.iter().find(|existing| ptr::eq(existing.next, next)) {
        Some(existing) if (existing.name, existing.function) == (name, detour.function) => {}
        Some(_) => return c"another detour keeps its `next` in the same variable".as_ptr(),
        None => {
            next.store(entry.hooked, Ordering::Relaxed);
            registry.install_detour(&detour);
            registry.detours.push(detour);
        }
    }
    ptr::null()
}
