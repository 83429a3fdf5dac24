//! Support for interposing C library functions in the two preloaded libraries: lookup of the next
//! definition of a symbol, and access to `errno`.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};

/// The next definition of a symbol after the calling library's (`RTLD_NEXT`). [`next_function!`]
/// declares one.
pub struct NextSymbol {
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl NextSymbol {
    /// `name` ends with a NUL.
    pub const fn new(name: &'static str) -> Self {
        assert!(name.as_bytes()[name.len() - 1] == 0);
        Self { name, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    /// Returns the symbol's address, or null. Calls `dlsym` until an address is cached.
    pub fn resolve(&self) -> *mut c_void {
        let mut address = self.address.load(Ordering::Relaxed);
        if address.is_null() {
            // SAFETY: `new` has checked that `name` is terminated.
            address = unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr().cast()) };
            self.address.store(address, Ordering::Relaxed);
        }
        address
    }
}

/// Evaluates to the function that the interposer `$name` overrides. It needs an `unsafe` block,
/// whose invariant is that `$type` is that function's type.
///
/// A constructor resolves the symbol, because `dlsym` takes the loader's lock and is not
/// async-signal-safe. Only a call from an earlier constructor resolves the symbol itself.
#[macro_export]
macro_rules! next_function {
    ($name:ident: $type:ty) => {{
        static SYMBOL: $crate::NextSymbol =
            $crate::NextSymbol::new(concat!(stringify!($name), "\0"));
        extern "C" fn resolve() {
            SYMBOL.resolve();
        }
        #[used]
        #[unsafe(link_section = ".init_array")]
        static CONSTRUCTOR: extern "C" fn() = resolve;
        std::mem::transmute::<*mut std::ffi::c_void, $type>(SYMBOL.resolve())
    }};
}

/// Returns this thread's `errno`.
pub fn get_errno() -> c_int {
    // SAFETY: the pointer is valid for as long as this thread runs.
    unsafe { *libc::__errno_location() }
}

/// Sets this thread's `errno`.
pub fn set_errno(errno: c_int) {
    // SAFETY: the pointer is valid for as long as this thread runs.
    unsafe { *libc::__errno_location() = errno };
}
