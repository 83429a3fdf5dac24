//! Reference counting of kernels through their function table.

use std::ptr::NonNull;

use crate::plugin::RawKernel;

/// A counted reference to a kernel.
#[repr(transparent)]
pub struct KernelRef(NonNull<RawKernel>);

// SAFETY: a kernel is immutable, and any thread may call its table.
unsafe impl Send for KernelRef {}
// SAFETY: as for `Send`.
unsafe impl Sync for KernelRef {}

impl KernelRef {
    /// Increments the reference count of `raw`.
    ///
    /// # Safety
    /// `raw` points to a valid kernel.
    #[inline]
    pub unsafe fn retain(raw: *const RawKernel) -> Self {
        // SAFETY: `raw` points to a valid kernel, so it is not null and has a function table.
        unsafe {
            ((*(*raw).table).retain)(raw);
            Self(NonNull::new_unchecked(raw.cast_mut()))
        }
    }

    /// The kernel, valid for as long as this reference.
    #[inline]
    pub fn as_raw(&self) -> *const RawKernel {
        self.0.as_ptr()
    }

    /// Returns the demangled and the mangled name.
    ///
    /// # Safety
    /// `raw` points to a kernel that is valid for `'a`.
    #[inline]
    pub unsafe fn read_names<'a>(raw: *const RawKernel) -> [&'a str; 2] {
        // SAFETY: `raw` is valid for `'a`, and a kernel's names are UTF-8 of the given lengths.
        unsafe {
            let RawKernel { name, name_length, mangled_name, mangled_name_length, .. } = *raw;
            [(name, name_length), (mangled_name, mangled_name_length)].map(|(text, length)| {
                str::from_utf8_unchecked(std::slice::from_raw_parts(text.cast(), length))
            })
        }
    }
}

impl Clone for KernelRef {
    #[inline]
    fn clone(&self) -> Self {
        // SAFETY: this reference keeps the kernel valid.
        unsafe { Self::retain(self.as_raw()) }
    }
}

impl Drop for KernelRef {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `self` owns the reference count that `retain` added.
        unsafe { ((*self.0.as_ref().table).release)(self.as_raw()) };
    }
}
