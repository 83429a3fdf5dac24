//! Text that comes from the application.

use std::ffi::{CStr, c_char};
use std::fmt;

/// # Safety
/// `text` is NUL-terminated, and valid for `'a`.
pub(super) unsafe fn borrow_c_string<'a>(text: *const c_char) -> &'a str {
    // SAFETY: `text` is NUL-terminated and valid for `'a`.
    unsafe { CStr::from_ptr(text) }.to_str().unwrap_or_default()
}

/// Prints text, such as a kernel's name, on one line, with control characters and invisible
/// characters escaped.
#[derive(Clone, Copy, Debug)]
pub struct Harmless<'a>(pub &'a str);

impl fmt::Display for Harmless<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_escaped(f, self.0)
    }
}

pub(super) fn write_escaped(f: &mut fmt::Formatter<'_>, text: &str) -> fmt::Result {
    f.pad(&aqlhook_abi::text::escape_unprintable(text))
}
