//! The `HostTable` entries that load a plugin's code files and find clones.

use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::{Arc, Mutex};

use super::context::{HostContext, borrow_bytes};
use crate::abi::{NEEDS_KERNELS, RawAgent, RawCodeFile, RawFound, RawHost, RawKernel};
use crate::registry::{Kernel, UNNAMED_REASON};
use crate::swap::{CloneLookup, CodeFile};
use crate::sync::ignore_poison;

/// Owns the code files and error strings that a plugin has pointers to.
#[derive(Default)]
pub(super) struct CodeFileStore {
    files: Mutex<Vec<Arc<CodeFile>>>,
    failures: Mutex<HashMap<String, CloneLookup>>,
}

impl CodeFileStore {
    fn intern_failure(&self, cause: String) -> RawFound {
        let mut failures = ignore_poison(self.failures.lock());
        failures.entry(cause).or_insert_with_key(|cause| CloneLookup::new(Err(cause.clone()))).raw
    }
}

pub(crate) unsafe extern "C" fn open_code(
    host: *const RawHost,
    start: *const c_void,
    size: usize,
    reason: *mut *const c_char,
) -> *const RawCodeFile {
    // SAFETY: the ABI requires a live `host`, `size` bytes at `start`, and a writable `reason`.
    let (context, bytes, reason) =
        unsafe { (HostContext::from_raw(host), borrow_bytes(start, size), &mut *reason) };
    let file = match context.configuration.needs() & NEEDS_KERNELS {
        0 => Err("the plugin's needs do not include KERNELS".to_owned()),
        _ => CodeFile::new(bytes).map_err(|error| error.to_string()),
    };
    match file {
        Ok(file) => {
            Arc::as_ptr(ignore_poison(context.code_files.files.lock()).push_mut(file.into())).cast()
        }
        Err(cause) => {
            *reason = context.code_files.intern_failure(cause).reason;
            ptr::null()
        }
    }
}

pub(crate) unsafe extern "C" fn load_kernel(
    host: *const RawHost,
    file: *const RawCodeFile,
    agent: *const RawAgent,
    name: *const c_char,
) -> RawFound {
    // SAFETY: the ABI requires a live `host`, a `file` from `open_code`, an `agent` of this host
    // and a C string `name`.
    let (context, file, agent, name) = unsafe {
        (HostContext::from_raw(host), &*file.cast::<CodeFile>(), &*agent, CStr::from_ptr(name))
    };
    let shared_state = context.shared_state().ok_or_else(|| "the runtime has shut down".into());
    match shared_state
        .and_then(|shared_state| file.load_kernel(&shared_state, agent, &name.to_string_lossy()))
    {
        Ok(kernel) => RawFound { kernel, reason: ptr::null() },
        Err(cause) => context.code_files.intern_failure(cause),
    }
}

pub(crate) unsafe extern "C" fn find_clone(
    host: *const RawHost,
    file: *const RawCodeFile,
    pattern: *const c_char,
    original: *const RawKernel,
) -> *const RawFound {
    const UNNAMED: &RawFound = &RawFound { kernel: ptr::null(), reason: UNNAMED_REASON.as_ptr() };
    // SAFETY: the ABI requires a live `host`, a `file` that is null or from `open_code`, a C string
    // `pattern` and a live kernel `original`.
    unsafe {
        let (context, file) = (HostContext::from_raw(host), file.cast::<CodeFile>().as_ref());
        let plugin = || (context.shared_state(), context.configuration.definition.name().into());
        Kernel::from_raw(original).map_or(UNNAMED, |original| {
            &original.find_clone(file, CStr::from_ptr(pattern), plugin).raw
        })
    }
}
