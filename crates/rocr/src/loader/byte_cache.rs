//! Copies a code object's bytes. Once the load returns, the application may free its buffer or
//! rewrite its file.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::hash::BuildHasher;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

use aqlhook::sync::ignore_poison;
use aqlhook_code_object::SharedBytes;
use aqlhook_code_object::elf::is_image_of;
use aqlhook_code_object::uri::CodeObjectUri;
use memmap2::{Advice, MmapMut};
use rustc_hash::FxBuildHasher;

use super::extension::LoadedObjectInfo;

const HUGE_PAGE_BYTES: usize = 2 << 20;
/// How much of each end of a code object is hashed. The ends hold its metadata and its symbols.
const HASHED_BYTES: usize = 16 << 10;

/// The live copies, by a hash of their size and ends. Loads of equal bytes share one copy.
#[derive(Default)]
pub struct CodeObjectByteCache(Mutex<HashMap<u64, WeakBytes>>);

type WeakBytes = Weak<dyn AsRef<[u8]> + Send + Sync>;

impl CodeObjectByteCache {
    pub fn intern_bytes(&self, bytes: &[u8]) -> SharedBytes {
        let hashed_size = bytes.len().min(HASHED_BYTES);
        let key = FxBuildHasher.hash_one((
            bytes.len(),
            &bytes[..hashed_size],
            &bytes[bytes.len() - hashed_size..],
        ));
        let cached = ignore_poison(self.0.lock()).get(&key).and_then(Weak::upgrade);
        if let Some(cached) = cached.filter(|cached| (**cached).as_ref() == bytes) {
            return cached;
        }
        let copy = copy_bytes(bytes);
        let mut copies = ignore_poison(self.0.lock());
        if copies.len() == copies.capacity() {
            copies.retain(|_, copy| copy.strong_count() > 0);
            let live_count = copies.len();
            copies.reserve(live_count);
        }
        copies.insert(key, Arc::downgrade(&copy));
        copy
    }
}

fn copy_bytes(bytes: &[u8]) -> SharedBytes {
    // Page faults are most of what a large copy costs. The mapping is anonymous.
    match (bytes.len() >= HUGE_PAGE_BYTES).then(|| MmapMut::map_anon(bytes.len())) {
        Some(Ok(mut pages)) => {
            let _ = pages.advise(Advice::HugePage);
            pages.copy_from_slice(bytes);
            Arc::new(pages)
        }
        _ => Arc::new(bytes.to_vec()),
    }
}

/// Returns the bytes of a code object that was loaded before aqlhook, from whichever of the buffer
/// and the file still matches the loaded `image`.
pub fn recover_bytes(object_info: &LoadedObjectInfo, image: &[u8]) -> Option<Vec<u8>> {
    let read = |path: &Path, offset| {
        let mut bytes = vec![0; object_info.file_size];
        File::open(path).ok()?.read_exact_at(&mut bytes, offset).ok()?;
        is_image_of(image, &bytes).then_some(bytes)
    };
    // Read through `/proc/self/mem`, because the buffer may no longer be mapped.
    read(Path::new("/proc/self/mem"), object_info.file_address).or_else(|| {
        let uri = CodeObjectUri::parse(&object_info.load_info().uri)?;
        read(Path::new(OsStr::from_bytes(uri.path?.as_bytes())), uri.offset)
    })
}
