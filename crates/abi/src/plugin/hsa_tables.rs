//! A plugin's access to ROCr's API tables.

use std::ffi::{c_char, c_void};

use super::{Failure, RawHost};

/// The entries of `CoreApiTable` and `AmdExtTable`, each by its function's name, such as
/// `hsa_queue_create`. Any thread may call these.
///
/// A returned function is valid until `hsa_shut_down`. The result is null for an entry that this
/// runtime lacks, and for every entry while the runtime is shut down.
#[derive(Debug)]
#[repr(C)]
pub struct RawHsaTables {
    /// The size of this table in bytes. Later versions append to it.
    pub size: usize,
    /// The entry's function from before aqlhook was loaded. A call of it bypasses detours, tools
    /// that are listed later and aqlhook, so use `next` for the application's queues and to load
    /// kernels.
    pub real: unsafe extern "C" fn(host: *const RawHost, name: *const c_char) -> *const c_void,
    /// The function that this plugin's detour of the entry replaced. Without a detour, the entry's
    /// function including aqlhook's hook.
    pub next: unsafe extern "C" fn(host: *const RawHost, name: *const c_char) -> *const c_void,
    /// Redirects the application's calls of the entry to `function`, which has the entry's
    /// signature and forwards through `*next`. `next` points to a static variable that only this
    /// detour uses; it is set before the first call and at each later `hsa_init`. Returns null or
    /// an error message.
    pub detour: unsafe extern "C" fn(
        host: *const RawHost,
        name: *const c_char,
        function: *const c_void,
        next: *mut *const c_void,
    ) -> Failure,
    /// Disables the plugin after an error in a detour, which cannot return a failure. `cause` is a
    /// C string.
    pub fail: unsafe extern "C" fn(host: *const RawHost, cause: *const c_char),
}
