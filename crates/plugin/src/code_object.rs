//! A plugin's handle to a loaded code object.

use std::ffi::{CStr, CString, OsStr};
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{fmt, ptr, slice};

use crate::Kernel;
use crate::abi::{CodeObjectTable, RawCodeObject, RawKernel};
use crate::text::{borrow_c_string, write_escaped};

/// An ELF file, loaded for one agent. Cloning it is cheap, and it stays valid after the unload.
///
/// Two handles are equal if they refer to the same load. `Display` prints the URI with control
/// characters escaped.
#[repr(transparent)]
pub struct CodeObject(*const RawCodeObject);

// SAFETY: a code object is immutable, and any thread may call its table.
unsafe impl Send for CodeObject {}
// SAFETY: as for `Send`.
unsafe impl Sync for CodeObject {}

/// The source of a code object, parsed from its URI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CodeSource<'a> {
    /// A file or a part of one, such as a section of the program.
    File {
        /// The file, which may no longer exist.
        path: &'a Path,
        /// The offset of the code object in the file.
        offset: u64,
        /// The size in bytes, or `None` for the whole file.
        size: Option<u64>,
    },
    /// A buffer, which may no longer exist.
    Memory {
        /// The id of the process.
        process: u32,
        /// The buffer's address.
        address: u64,
        /// The size in bytes.
        size: u64,
    },
}

impl CodeObject {
    /// # Safety
    /// `raw` is a code object that is valid while it is borrowed.
    #[doc(hidden)]
    pub unsafe fn from_raw_ref(raw: &*const RawCodeObject) -> &Self {
        // SAFETY: `Self` is a transparent wrapper of the pointer, which is valid during the borrow.
        unsafe { &*ptr::from_ref(raw).cast() }
    }

    /// # Safety
    /// `raw` is null, or a counted reference whose ownership passes to the result.
    pub(super) unsafe fn from_owned_raw(raw: *const RawCodeObject) -> Option<Self> {
        (!raw.is_null()).then(|| Self(raw))
    }

    fn raw(&self) -> &RawCodeObject {
        // SAFETY: this handle keeps the code object valid.
        unsafe { &*self.0 }
    }

    fn table(&self) -> &CodeObjectTable {
        // SAFETY: this handle keeps the code object valid.
        unsafe { &*self.raw().table }
    }

    /// Unique in the process, and never reused.
    pub fn id(&self) -> u64 {
        self.raw().id
    }

    /// The ELF file, even if the application has since freed its reader or buffer. Empty if the
    /// bytes are unavailable.
    pub fn bytes(&self) -> &[u8] {
        let mut size = 0;
        // SAFETY: `self` retains the code object, which owns the `size` bytes at `start`.
        unsafe {
            let start = (self.table().bytes)(self.0, &mut size);
            slice::from_raw_parts(start, size)
        }
    }

    /// The source that the runtime reports: a `file://` or `memory://` URI, or empty.
    pub fn uri(&self) -> &str {
        // SAFETY: `self` retains the code object, which owns this C string.
        unsafe { borrow_c_string(self.raw().uri) }
    }

    /// The parts of the [URI](Self::uri), percent-decoded.
    pub fn source(&self) -> Option<CodeSource<'_>> {
        let RawCodeObject { uri_path, uri_offset, uri_size, uri_process, .. } = *self.raw();
        if uri_path.is_null() {
            let memory =
                CodeSource::Memory { process: uri_process, address: uri_offset, size: uri_size };
            return (uri_process != 0).then_some(memory);
        }
        // SAFETY: `self` retains the code object, which owns this C string.
        let path = Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(uri_path) }.to_bytes()));
        Some(CodeSource::File {
            path,
            offset: uri_offset,
            size: (uri_size != 0).then_some(uri_size),
        })
    }

    /// An address on the agent minus the corresponding address in the ELF file.
    pub fn load_delta(&self) -> i64 {
        self.raw().load_delta
    }

    /// The address range of the loaded image.
    pub fn load_range(&self) -> Range<u64> {
        self.raw().load_base..self.raw().load_base + self.raw().load_size
    }

    /// The `hsa_agent_t` handle, or 0 for a program code object.
    pub fn agent(&self) -> u64 {
        self.raw().agent
    }

    /// The `hsa_executable_t` handle.
    pub fn executable(&self) -> u64 {
        self.raw().executable
    }

    /// The code object version, such as 5. 0 if the bytes are not a code object.
    pub fn version(&self) -> u32 {
        self.raw().version
    }

    /// The target, such as `amdgcn-amd-amdhsa--gfx90a:xnack-`. Empty if the metadata has none.
    pub fn target(&self) -> &str {
        // SAFETY: `self` retains the code object, which owns the returned C string.
        unsafe { borrow_c_string((self.table().target)(self.0)) }
    }

    /// The processor in its [target](Self::target), such as `gfx90a`.
    pub fn isa(&self) -> &str {
        aqlhook_abi::text::parse_processor_name(self.target())
    }

    /// The number of kernels. This demangles no name.
    pub fn kernel_count(&self) -> usize {
        // SAFETY: `self` retains the code object.
        unsafe { (self.table().kernel_count)(self.0) }
    }

    /// The kernels, in address order.
    pub fn kernels(&self) -> impl Iterator<Item = Kernel> {
        (0..self.kernel_count())
            // SAFETY: `self` retains the code object, which owns the returned kernel, if any.
            .filter_map(|index| unsafe { retain_kernel((self.table().kernel)(self.0, index)) })
    }

    /// The kernel with this mangled name, with or without `.kd`, or else with this demangled name.
    pub fn kernel(&self, name: &str) -> Option<Kernel> {
        let name = CString::new(name).ok()?;
        // SAFETY: `self` retains the code object, which owns the returned kernel, if any.
        unsafe { retain_kernel((self.table().find_kernel)(self.0, name.as_ptr())) }
    }
}

/// # Safety
/// `raw` is null or a valid kernel.
unsafe fn retain_kernel(raw: *const RawKernel) -> Option<Kernel> {
    // SAFETY: `raw` is not null here, so it points to a valid kernel.
    (!raw.is_null()).then(|| unsafe { Kernel::from_raw_ref(&raw) }.clone())
}

impl Clone for CodeObject {
    fn clone(&self) -> Self {
        // SAFETY: this handle keeps the code object valid.
        unsafe { (self.table().retain)(self.0) };
        Self(self.0)
    }
}

impl Drop for CodeObject {
    fn drop(&mut self) {
        // SAFETY: `self` owns one reference count, and is not used again.
        unsafe { (self.table().release)(self.0) };
    }
}

impl PartialEq for CodeObject {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for CodeObject {}

impl Hash for CodeObject {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

impl fmt::Display for CodeObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_escaped(f, self.uri())
    }
}

impl fmt::Debug for CodeObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CodeObject").field("id", &self.id()).field("uri", &self.uri()).finish()
    }
}
