//! The `HostTable` entries that expose `Display` implementations to C plugins.

use std::ffi::{c_char, c_void};
use std::{fmt, io};

use smallvec::SmallVec;

use super::context::borrow_bytes;
use crate::Argument;
use crate::abi::RawArgument;
use crate::aql::Packet;

pub(crate) unsafe extern "C" fn format_packet(
    packet: *const Packet,
    text: *mut c_char,
    size: usize,
) -> usize {
    // SAFETY: the ABI requires a readable `packet`, and `size` writable bytes at `text`.
    unsafe { format_into_buffer(format_args!("{}", packet.read_unaligned()), text, size) }
}

pub(crate) unsafe extern "C" fn format_argument(
    argument: *const RawArgument,
    kernargs: *const c_void,
    kernarg_size: usize,
    text: *mut c_char,
    size: usize,
) -> usize {
    // SAFETY: the ABI requires an `argument` from this host, which has the layout of `Argument`,
    // `kernarg_size` bytes at `kernargs`, and `size` writable bytes at `text`.
    unsafe {
        match (*argument.cast::<Argument>()).read(borrow_bytes(kernargs, kernarg_size)) {
            Some(value) => format_into_buffer(format_args!("{value}"), text, size),
            None => format_into_buffer(format_args!(""), text, size),
        }
    }
}

/// Like `snprintf`: truncates, appends a NUL, and returns the untruncated length.
///
/// # Safety
/// `text` points to `size` writable bytes.
unsafe fn format_into_buffer(value: fmt::Arguments<'_>, text: *mut c_char, size: usize) -> usize {
    let mut formatted = SmallVec::<u8, 512>::new();
    io::Write::write_fmt(&mut formatted, value).expect("writing to a `SmallVec` cannot fail");
    if let Some(capacity) = size.checked_sub(1) {
        let length = formatted.len().min(capacity);
        // SAFETY: `text` has `size` writable bytes, and `length < size`.
        unsafe {
            text.copy_from_nonoverlapping(formatted.as_ptr().cast(), length);
            text.add(length).write(0);
        }
    }
    formatted.len()
}
