//! Finds and loads clones, prologues and epilogues.

use std::ffi::{CString, c_char};
use std::path::Path;
use std::{fmt, ptr};

use aqlhook_abi::text::to_c_string;

use crate::abi::{RawCodeFile, RawFound};
use crate::text::borrow_c_string;
use crate::{Agent, Host, Kernel, Result};

/// The reason that a kernel runs unchanged: one line, with control characters escaped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Declined<'a>(&'a str);

impl<'a> Declined<'a> {
    /// # Safety
    /// `reason` is a C string that is valid for `'a`.
    pub(super) unsafe fn from_raw(reason: *const c_char) -> Self {
        // SAFETY: `reason` is NUL-terminated and valid for `'a`.
        Self(unsafe { borrow_c_string(reason) })
    }

    /// The reason as a string.
    pub fn reason(self) -> &'a str {
        self.0
    }
}

impl fmt::Display for Declined<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0)
    }
}

impl std::error::Error for Declined<'_> {}

/// # Safety
/// The pointers in `found` are valid for as long as `found` is borrowed.
#[inline]
unsafe fn to_kernel_result(found: &RawFound) -> Result<&Kernel, Declined<'_>> {
    // SAFETY: exactly one of `kernel` and `reason` is not null, and it outlives the borrow.
    unsafe {
        match found.kernel.is_null() {
            true => Err(Declined::from_raw(found.reason)),
            false => Ok(Kernel::from_raw_ref(&found.kernel)),
        }
    }
}

/// A plugin's own kernels: a code object, or the bundle that `hipcc --genco` writes.
///
/// Needs [`Needs::KERNELS`](crate::Needs::KERNELS). Cloning it is cheap.
#[derive(Clone)]
pub struct CodeFile {
    host: Host,
    raw: *const RawCodeFile,
}

// SAFETY: any thread may pass the file to the host's table.
unsafe impl Send for CodeFile {}
// SAFETY: as for `Send`.
unsafe impl Sync for CodeFile {}

impl CodeFile {
    /// Copies the bytes, and loads nothing yet.
    ///
    /// # Errors
    /// If `bytes` contains no code object.
    pub fn new(host: &Host, bytes: &[u8]) -> Result<Self> {
        let mut reason = ptr::null();
        // SAFETY: `host` holds a reference and `bytes` is a slice. `open_code` sets `reason` to a C
        // string if it returns null.
        unsafe {
            let open = host.table().open_code;
            let raw = open(host.raw(), bytes.as_ptr().cast(), bytes.len(), &mut reason);
            match raw.is_null() {
                true => Err(borrow_c_string(reason).into()),
                false => Ok(Self { host: host.clone(), raw }),
            }
        }
    }

    /// Like [`Self::new`], from a file.
    ///
    /// # Errors
    /// If `path` cannot be read, or contains no code object.
    pub fn open(host: &Host, path: &Path) -> Result<Self> {
        let open = || match path.metadata()?.is_file() {
            true => Self::new(host, &std::fs::read(path)?),
            false => Err("the path is not a regular file".into()),
        };
        open().map_err(|cause: crate::Error| format!("cannot use {path:?}: {cause}").into())
    }

    /// Finds a kernel by its mangled or demangled `name`. The first call for an `agent` loads the
    /// file there, so call this in [`Plugin::rewriter`](crate::Plugin::rewriter).
    ///
    /// # Errors
    /// If the file has no such kernel for that GPU.
    pub fn kernel(&self, agent: &Agent, name: &str) -> Result<Kernel> {
        let (load, name) = (self.host.table().load_kernel, to_c_string(name));
        // SAFETY: `self.host` keeps `self.raw` and the result valid, and `name` is a C string.
        unsafe {
            let found = load(self.host.raw(), self.raw, agent.raw(), name.as_ptr());
            to_kernel_result(&found).cloned().map_err(|declined| declined.reason().into())
        }
    }
}

/// Finds each kernel's clone by its name.
#[derive(Clone)]
pub struct Clones {
    host: Host,
    pattern: CString,
    file: Option<CodeFile>,
}

impl Clones {
    /// The names that Omniprobe's compiler pass gives.
    pub const DEFAULT_PATTERN: &str = "__amd_crk_<name>Pv";

    /// Searches the original's own code object, by [`Self::DEFAULT_PATTERN`].
    pub fn new(host: &Host) -> Self {
        Self { host: host.clone(), pattern: to_c_string(Self::DEFAULT_PATTERN), file: None }
    }

    /// Searches for `pattern`, with `<name>` replaced by the original's mangled name.
    pub fn named(self, pattern: &str) -> Self {
        Self { pattern: to_c_string(pattern), ..self }
    }

    /// Searches `file`. The file is loaded once for each code object that it has a clone for, with
    /// its `extern` variables bound to that code object's, and is unloaded with that code object.
    pub fn in_file(self, file: CodeFile) -> Self {
        Self { file: Some(file), ..self }
    }

    /// The clone of `original`. Only the first call for a kernel searches, or loads the file.
    #[inline]
    pub fn of<'k>(&self, original: &'k Kernel) -> Result<&'k Kernel, Declined<'k>> {
        let file = self.file.as_ref().map_or(ptr::null(), |file| file.raw);
        // SAFETY: `self` owns the host reference, the file and the pattern. The result is valid for
        // as long as `original`.
        unsafe {
            let find = self.host.table().find_clone;
            to_kernel_result(&*find(
                self.host.raw(),
                file,
                self.pattern.as_ptr(),
                original.as_raw(),
            ))
        }
    }
}
