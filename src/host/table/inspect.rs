//! The `HostTable` entries that inspect queues, signals and memory.

use std::ffi::c_void;
use std::sync::Arc;

use super::context::HostContext;
use crate::abi::{QueueIndices, RawCodeObject, RawHost, RawQueue};
use crate::aql::Signal;

pub(crate) unsafe extern "C" fn queue_indices(
    host: *const RawHost,
    queue: *const RawQueue,
    indices: *mut QueueIndices,
) -> bool {
    // SAFETY: the ABI requires a live `host`, a readable `queue` and a writable `indices`.
    unsafe {
        let found = HostContext::from_raw(host)
            .shared_state()
            .and_then(|shared_state| shared_state.hardware_queues.read_indices(&*queue));
        let Some(found) = found else { return false };
        indices.write(found);
        true
    }
}

pub(crate) unsafe extern "C" fn incomplete_count(
    host: *const RawHost,
    queue: *const RawQueue,
    count: *mut u64,
) -> bool {
    // SAFETY: the ABI requires a live `host`, a readable `queue` and a writable `count`.
    unsafe {
        let found = HostContext::from_raw(host)
            .shared_state()
            .and_then(|shared_state| shared_state.hardware_queues.count_incomplete(&*queue));
        let Some(found) = found else { return false };
        count.write(found);
        true
    }
}

pub(crate) unsafe extern "C" fn signal_value(
    host: *const RawHost,
    signal: u64,
    value: *mut i64,
) -> bool {
    // SAFETY: the ABI requires a live `host` and a writable `value`.
    unsafe {
        let found = HostContext::from_raw(host).backend.read_signal_value(Signal(signal));
        let Some(found) = found else { return false };
        value.write(found);
        true
    }
}

pub(crate) unsafe extern "C" fn peek_memory(
    host: *const RawHost,
    address: u64,
    destination: *mut c_void,
    size: usize,
) -> bool {
    // SAFETY: the ABI requires a live `host`, and `size` writable bytes at `destination`.
    size == 0
        || unsafe {
            let bytes = std::slice::from_raw_parts_mut(destination.cast(), size);
            HostContext::from_raw(host).backend.read_mapped_memory(address, bytes)
        }
}

pub(crate) unsafe extern "C" fn code_object_at(
    host: *const RawHost,
    address: u64,
) -> *const RawCodeObject {
    // SAFETY: `host` came from `HostContext::as_raw`, and the plugin's reference keeps it valid.
    let found = unsafe { HostContext::from_raw(host) }
        .shared_state()
        .and_then(|shared_state| shared_state.kernels.find_by_address(address));
    found.map_or(std::ptr::null(), |code_object| {
        let raw = code_object.as_raw();
        let _released_by_the_plugin = Arc::into_raw(code_object);
        raw
    })
}

pub(crate) unsafe extern "C" fn is_paused(host: *const RawHost) -> bool {
    // SAFETY: `host` came from `HostContext::as_raw`, and the plugin's reference keeps it valid.
    unsafe { HostContext::from_raw(host) }
        .plugin_state
        .upgrade()
        .is_some_and(|plugin_state| plugin_state.is_paused())
}
