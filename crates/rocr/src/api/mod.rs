//! Access to ROCr's API tables: their layout, the entries that this crate calls or hooks, and the
//! detours that plugins register.

pub(crate) mod detours;
pub(crate) mod entries;
pub(crate) mod tables;
#[cfg(test)]
mod tests;
pub(crate) mod types;

use std::ffi::c_void;

use types::Status;

/// Collects the handles that an HSA `iterate` function passes to its callback.
pub(crate) fn collect_handles<T>(
    iterate: impl FnOnce(unsafe extern "C-unwind" fn(T, *mut c_void) -> Status, *mut c_void) -> Status,
) -> Vec<T> {
    unsafe extern "C-unwind" fn push_handle<T>(handle: T, handles: *mut c_void) -> Status {
        // SAFETY: `handles` points to the vector in `collect_handles`, which outlives the
        // iteration.
        unsafe { (*handles.cast::<Vec<T>>()).push(handle) };
        Status::SUCCESS
    }
    let mut handles = Vec::new();
    let _ = iterate(push_handle::<T>, (&raw mut handles).cast());
    handles
}
