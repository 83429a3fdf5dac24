//! What the public interface does not show: URIs of files, and when memory is freed.

use std::sync::Arc;

use aqlhook_abi::KernelRef;
use aqlhook_code_object::uri::CodeObjectUri;
use aqlhook_code_object::{LoadInfo, names};

use super::*;

#[test]
fn uris_are_parsed_with_their_escapes_and_ranges() {
    let file = |path: &std::ffi::CStr, offset, size| {
        Some(CodeObjectUri { path: Some(path.into()), process_id: 0, offset, size })
    };
    for (text, expected) in [
        ("file:///a/b.co", file(c"/a/b.co", 0, 0)),
        ("file:///a%20b%23%FF#offset=0x1f&size=010", file(c"/a b#\xff", 31, 8)),
        ("file://rel?offset=0&size=12", file(c"rel", 0, 12)),
        (
            "memory://42#offset=0X10&size=3",
            Some(CodeObjectUri { path: None, process_id: 42, offset: 16, size: 3 }),
        ),
        ("file:///a%00", None),
        ("file:///a#offset=x", None),
        ("http://a", None),
        ("", None),
    ] {
        assert_eq!(CodeObjectUri::parse(text), expected, "{text}");
    }
}

#[test]
fn an_unloaded_code_object_is_freed_with_its_last_kernel() {
    let (kernels, bytes) = (
        Arc::new(KernelRegistry::default()),
        aqlhook_code_object::writer::code_object([("k", &[][..])]),
    );
    let load = LoadInfo {
        executable: 7,
        address_range: 0x1000..0x2000,
        load_delta: 0x1000,
        ..LoadInfo::default()
    };
    let object = CodeObject::new(Arc::new(bytes), load);
    let (weak_object, mut cache) = (Arc::downgrade(&object), KernelCache::new(&kernels));
    kernels.insert(object);
    cache.refresh();
    let found = cache.find_kernel(0x1080);
    assert_eq!(kernels.remove_executable(7).len(), 1);
    // SAFETY: it is valid until the next refresh.
    let retained = unsafe { KernelRef::retain(found) };
    cache.refresh();
    // SAFETY: it has been retained.
    assert_eq!(unsafe { KernelRef::read_names(retained.as_raw()) }, ["k", "k"]);
    assert_eq!(weak_object.strong_count(), 1);
    drop(retained);
    assert_eq!(weak_object.strong_count(), 0);
}

#[test]
fn a_symbol_suffix_is_not_taken_for_the_parameter_list() {
    let name = names::demangle("_ZL5scalePiPFvzE.intern.37b7").unwrap();
    assert_eq!(names::parse_parameter_types(&name).unwrap(), ["int*", "void (*)(...)"]);
}
