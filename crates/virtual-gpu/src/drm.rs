//! Replaces the libdrm functions that ROCr calls, which would query the kernel about a render node.
//! On failure they return a negated `errno` value.

use std::ffi::{c_char, c_int};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use aqlhook::host::virtual_gpu::print_diagnostic;

use crate::devices::open_device;
use crate::driver::TICKS_PER_SECOND;

/// A device handle. It owns a descriptor, because ROCr closes the one that it passed in.
struct DrmDevice(OwnedFd);

/// The prefix of `amdgpu_gpu_info` that ROCr reads.
#[repr(C)]
#[derive(Default)]
struct AmdgpuGpuInfo {
    chip: [u32; 3],
    family_id: u32,
    ids_flags: u64,
    clocks: [u64; 2],
    shaders: [u32; 8],
    gpu_counter_freq_khz: u32,
}

#[unsafe(export_name = "drmOpenRender")]
extern "C" fn open_render_node(minor: c_int) -> c_int {
    open_device(Some(minor as usize)).unwrap_or_else(|errno| -errno)
}

#[unsafe(export_name = "drmClose")]
unsafe extern "C" fn close_render_node(descriptor: c_int) -> c_int {
    // SAFETY: `drmClose` takes ownership of `descriptor`.
    unsafe { libc::close(descriptor) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn amdgpu_device_initialize(
    _descriptor: c_int,
    major: *mut u32,
    minor: *mut u32,
    device: *mut *mut DrmDevice,
) -> c_int {
    let descriptor = match open_device(None) {
        Ok(descriptor) => descriptor,
        Err(errno) => return -errno,
    };
    // SAFETY: libdrm requires writable `major`, `minor` and `device`, and `descriptor` is new.
    unsafe {
        (*major, *minor) = (3, 57);
        *device = Box::into_raw(Box::new(DrmDevice(OwnedFd::from_raw_fd(descriptor))));
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn amdgpu_device_deinitialize(_device: Option<Box<DrmDevice>>) -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn amdgpu_device_get_fd(device: Option<&DrmDevice>) -> c_int {
    device.map_or(-libc::EINVAL, |device| device.0.as_raw_fd())
}

#[unsafe(no_mangle)]
extern "C" fn amdgpu_get_marketing_name(_device: *const DrmDevice) -> *const c_char {
    c"aqlhook virtual GPU".as_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn amdgpu_query_gpu_info(
    _device: *const DrmDevice,
    info: *mut AmdgpuGpuInfo,
) -> c_int {
    const GFX9: u32 = 141;
    let gpu_counter_freq_khz = (TICKS_PER_SECOND / 1000) as u32;
    // SAFETY: libdrm requires that `info` points to a writable `amdgpu_gpu_info`.
    unsafe {
        info.write(AmdgpuGpuInfo {
            family_id: GFX9,
            gpu_counter_freq_khz,
            ..AmdgpuGpuInfo::default()
        })
    };
    0
}

/// Defines functions that fail with `ENOSYS`. Those of libdrm would misread a [`DrmDevice`].
macro_rules! define_unsupported {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> c_int {
            print_diagnostic(format_args!("{} is not modelled, and fails with ENOSYS", stringify!($name)));
            -libc::ENOSYS
        }
    )*};
}
define_unsupported!(amdgpu_bo_alloc, amdgpu_bo_import, amdgpu_query_info);
