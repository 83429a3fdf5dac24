//! Any text is read or refused as a code object's URI, and any path survives the loader's encoding.
#![no_main]

mod seeds;

use std::ffi::CString;

use aqlhook_code_object::uri::CodeObjectUri;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

const SEEDS: [&str; 3] = [
    "file:///opt/app/lib%20a.so#offset=0x2000&size=4096",
    "file://kernels.co?offset=010&size=0X1f",
    "memory://1234#offset=0x7f0000001000&size=512",
];

/// As ROCr's loader writes it.
fn format_uri(CodeObjectUri { path, process_id, offset, size }: &CodeObjectUri) -> String {
    const ESCAPED: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'/').remove(b'_').remove(b'.').remove(b'~').remove(b'-');
    match path {
        Some(path) => {
            let path = percent_encode(path.as_bytes(), ESCAPED);
            format!("file://{path}#offset={offset}&size={size}")
        }
        None => format!("memory://{process_id}#offset={offset:#x}&size={size}"),
    }
}

libfuzzer_sys::fuzz_target!(init: seeds::write_seeds(SEEDS), |bytes: &[u8]| {
    let parsed = CodeObjectUri::parse(&String::from_utf8_lossy(bytes));
    let file_uri = CString::new(bytes)
        .ok()
        .map(|path| CodeObjectUri { path: Some(path), ..CodeObjectUri::default() });
    for uri in parsed.into_iter().chain(file_uri) {
        assert_eq!(CodeObjectUri::parse(&format_uri(&uri)), Some(uri));
    }
});
