//! The URIs that the loader reports as the source of a code object.

use std::ffi::CString;

use percent_encoding::percent_decode_str;

/// `file://PATH` or `memory://PID`, then optionally `#offset=N&size=N`. `?` may replace `#`.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct CodeObjectUri {
    /// The percent-decoded path of a `file://` URI.
    pub path: Option<CString>,
    /// The process of a `memory://` URI, or 0.
    pub process_id: u32,
    /// The offset in the file, or the address in memory.
    pub offset: u64,
    /// The size in bytes, or 0 if the URI has none.
    pub size: u64,
}

impl CodeObjectUri {
    /// Returns `None` if `text` is malformed or has another scheme.
    pub fn parse(text: &str) -> Option<Self> {
        let (location, range) = text.split_once(['#', '?']).unwrap_or((text, ""));
        let mut uri = Self::default();
        match location.split_once("://")? {
            ("file", path) => {
                uri.path = Some(CString::new(Vec::from_iter(percent_decode_str(path))).ok()?);
            }
            ("memory", process) => uri.process_id = process.parse().ok()?,
            _ => return None,
        }
        for pair in range.split_terminator('&') {
            match pair.split_once('=')? {
                ("offset", value) => uri.offset = parse_c_integer(value)?,
                ("size", value) => uri.size = parse_c_integer(value)?,
                _ => {}
            }
        }
        Some(uri)
    }
}

fn parse_c_integer(text: &str) -> Option<u64> {
    match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => u64::from_str_radix(text, if text.starts_with('0') { 8 } else { 10 }),
    }
    .ok()
}
