//! The virtual GPU: `libaqlhook_virtual_gpu.so`, which `LD_PRELOAD` puts between ROCr and the
//! kernel driver. `devices`, `sysfs` and `drm` interpose libc and libdrm, and `driver` implements
//! KFD.
//!
//! Each exported function has the contract of the one that it interposes. They may be called before
//! any constructor has run, and in every child process, so the driver is initialized only when ROCr
//! first opens a device or a topology file.
#![cfg(not(aqlhook_loom))]

mod devices;
mod driver;
mod drm;
mod sysfs;

use std::ffi::{CStr, c_char, c_int};

use crate::driver::{CONTROL_TABLE, ControlTable};

#[unsafe(export_name = "aqlhook_virtual_gpu_control")]
static EXPORTED_CONTROL: ControlTable = CONTROL_TABLE;

/// Returns the rest of `path` if it starts with `prefix`.
///
/// # Safety
/// `path` is null or a C string that is valid for `'a`.
unsafe fn strip_path_prefix<'a>(prefix: &str, path: *const c_char) -> Option<&'a str> {
    if path.is_null() {
        return None;
    }
    // SAFETY: `path` is not null, so it is a C string.
    let path = unsafe { CStr::from_ptr(path) };
    str::from_utf8(path.to_bytes().strip_prefix(prefix.as_bytes())?).ok()
}

/// Sets `errno`, and returns `failure`.
fn fail_with_errno<T>(errno: c_int, failure: T) -> T {
    aqlhook_interpose::set_errno(errno);
    failure
}
