//! String conversions that the host and the plugin SDK share.

use std::borrow::Cow;
use std::ffi::CString;

/// Converts `text` to a C string, replacing each NUL with U+FFFD.
pub fn to_c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\u{fffd}")).expect("every NUL has been replaced")
}

/// Escapes the control characters and invisible characters in `text`, so that it prints as one
/// line.
pub fn escape_unprintable(text: &str) -> Cow<'_, str> {
    if text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return text.into();
    }
    let mut escaped = String::new();
    for character in text.chars() {
        match character {
            ' '..='~' => escaped.push(character),
            _ => escaped.extend(character.escape_debug()),
        }
    }
    escaped.into()
}

/// Returns the processor in `target`, such as `gfx90a` for `amdgcn-amd-amdhsa--gfx90a:xnack-`.
pub fn parse_processor_name(target: &str) -> &str {
    let target_id = target.splitn(5, '-').nth(4).unwrap_or_default();
    target_id.split(':').next().unwrap_or_default()
}
