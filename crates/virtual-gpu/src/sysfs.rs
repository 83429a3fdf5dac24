//! Interposes `fopen` and the directory functions to serve the KFD topology from memory.

use std::cell::{Cell, UnsafeCell};
use std::ffi::{c_char, c_int};
use std::io::Write;
use std::{mem, ptr};

use aqlhook_interpose::next_function;
use libc::{DIR, FILE, dirent64};

use crate::driver::{Driver, TOPOLOGY_PATH};
use crate::{fail_with_errno, strip_path_prefix};

// SAFETY: a zeroed `dirent64` is valid.
const ZEROED_DIRENT: dirent64 = unsafe { mem::zeroed() };

thread_local! {
    /// The stream that emulates the directory `nodes`, and the index of its next entry.
    static NODES_STREAM: Cell<(*mut DIR, usize)> = const { Cell::new((ptr::null_mut(), 0)) };
    static DIRENT_BUFFER: UnsafeCell<dirent64> = const { UnsafeCell::new(ZEROED_DIRENT) };
}

fn open_topology_file(path: &str) -> *mut FILE {
    let Some(text) = Driver::get_or_init().and_then(|driver| driver.read_topology_file(path))
    else {
        return fail_with_errno(libc::ENOENT, ptr::null_mut());
    };
    // SAFETY: the stream owns a buffer with room for the text and its terminator.
    unsafe {
        let stream = libc::fmemopen(ptr::null_mut(), text.len() + 1, c"w+".as_ptr());
        if !stream.is_null() {
            libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream);
            libc::rewind(stream);
        }
        stream
    }
}

macro_rules! interpose_fopen {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(path: *const c_char, mode: *const c_char) -> *mut FILE {
            type Open = unsafe extern "C-unwind" fn(*const c_char, *const c_char) -> *mut FILE;
            // SAFETY: `fopen` requires C strings, which are forwarded unchanged.
            unsafe { strip_path_prefix(TOPOLOGY_PATH, path).map_or_else(|| next_function!($name: Open)(path, mode), open_topology_file) }
        }
    )*};
}
interpose_fopen!(fopen, fopen64);

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn opendir(path: *const c_char) -> *mut DIR {
    // SAFETY: `opendir` requires that `path` is a C string, and so is the literal.
    unsafe {
        let open = next_function!(opendir: unsafe extern "C-unwind" fn(*const c_char) -> *mut DIR);
        match strip_path_prefix(TOPOLOGY_PATH, path) {
            None => open(path),
            Some("nodes" | "nodes/") => {
                // Return a real stream, which is valid for the functions that are not interposed.
                NODES_STREAM.set((open(c"/".as_ptr()), 0));
                NODES_STREAM.get().0
            }
            Some(_) => fail_with_errno(libc::ENOENT, ptr::null_mut()),
        }
    }
}

fn read_next_node_entry() -> *mut dirent64 {
    let (stream, node_index) = NODES_STREAM.get();
    if Driver::get_or_init().is_none_or(|driver| node_index == driver.node_count()) {
        return ptr::null_mut();
    }
    NODES_STREAM.set((stream, node_index + 1));
    // SAFETY: the buffer is thread-local, and `readdir` invalidates the previous entry.
    let entry = unsafe { &mut *DIRENT_BUFFER.with(UnsafeCell::get) };
    (entry.d_ino, entry.d_type) = (node_index as u64 + 1, libc::DT_DIR);
    // SAFETY: `d_name` is an array of 256 bytes.
    let mut name = unsafe { &mut *entry.d_name.as_mut_ptr().cast::<[u8; 256]>() }.as_mut_slice();
    write!(name, "{node_index}\0").expect("a node index fits in `d_name`");
    entry
}

macro_rules! interpose_readdir {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(stream: *mut DIR) -> *mut dirent64 {
            if stream == NODES_STREAM.get().0 {
                return read_next_node_entry();
            }
            // SAFETY: `readdir` requires an open `stream`, which is forwarded unchanged.
            unsafe { next_function!($name: unsafe extern "C-unwind" fn(*mut DIR) -> *mut dirent64)(stream) }
        }
    )*};
}
interpose_readdir!(readdir, readdir64);

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn closedir(stream: *mut DIR) -> c_int {
    if stream == NODES_STREAM.get().0 {
        NODES_STREAM.set((ptr::null_mut(), 0));
    }
    // SAFETY: `closedir` requires an open `stream`, which is forwarded unchanged.
    unsafe { next_function!(closedir: unsafe extern "C-unwind" fn(*mut DIR) -> c_int)(stream) }
}
