//! Interposes `open` and `ioctl` for `/dev/kfd` and the render nodes.

use std::ffi::{c_char, c_int, c_uint, c_ulong, c_void};
use std::os::fd::IntoRawFd;

use aqlhook_interpose::next_function;

use crate::driver::Driver;
use crate::{fail_with_errno, strip_path_prefix};

/// Opens render node `minor`, or `/dev/kfd` if `minor` is `None`. An error is an `errno` value.
pub fn open_device(minor: Option<usize>) -> Result<c_int, c_int> {
    let driver = Driver::get_or_init().ok_or(libc::ENODEV)?;
    if minor.is_some_and(|minor| !driver.has_render_node(minor)) {
        return Err(libc::ENOENT);
    }
    let opened = driver.open_device().map(IntoRawFd::into_raw_fd);
    opened.map_err(|error| error.raw_os_error().unwrap_or(libc::EIO))
}

macro_rules! interpose_open {
    ($($name:ident),*) => {$(
        /// `pthread_cancel` unwinds out of `open`, which aborts in an `extern "C"` frame. So this
        /// function has no frame, and jumps to one that may unwind.
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name(path: *const c_char, flags: c_int, _: ...) -> c_int {
            // On x86-64 an optional `mode` is in the register of a third fixed argument.
            unsafe extern "C-unwind" fn open_file(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
                type Open = unsafe extern "C-unwind" fn(*const c_char, c_int, ...) -> c_int;
                // SAFETY: open(2) requires that `path` is a C string, and `Open` is its signature.
                unsafe {
                    let minor = strip_path_prefix("/dev/dri/renderD", path).and_then(|minor| minor.parse().ok());
                    match minor.is_some() || strip_path_prefix("/dev/kfd", path) == Some("") {
                        true => open_device(minor).unwrap_or_else(|errno| fail_with_errno(errno, -1)),
                        false => next_function!($name: Open)(path, flags, mode),
                    }
                }
            }
            std::arch::naked_asm!("jmp {}", sym open_file)
        }
    )*};
}
interpose_open!(open, open64);

#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(
    descriptor: c_int,
    request: c_ulong,
    mut variadic_arguments: ...
) -> c_int {
    type Ioctl = unsafe extern "C-unwind" fn(c_int, c_ulong, ...) -> c_int;
    let [number, ioctl_type, ..] = request.to_le_bytes();
    // SAFETY: the x86-64 prologue saves the third register whether or not the caller set it, and
    // only a request that has an argument dereferences the value.
    unsafe {
        let arguments: *mut c_void = variadic_arguments.next_arg();
        match Driver::current().filter(|driver| ioctl_type == b'K' && driver.is_device(descriptor))
        {
            Some(driver) => driver
                .handle_ioctl(number, arguments)
                .map_or_else(|errno| fail_with_errno(errno, -1), |()| 0),
            None => next_function!(ioctl: Ioctl)(descriptor, request, arguments),
        }
    }
}
