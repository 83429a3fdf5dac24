//! Finds a kernel's clone by its name: in the same code object, or in a file.

use std::ffi::CStr;
use std::ptr;
use std::sync::Arc;

use super::once_map::OnceMap;
use super::{CodeFile, DeclineReason};
use crate::abi::{RawFound, RawKernel};
use crate::registry::CodeObject;
use crate::registry::kernel::Kernel;
use crate::shared_state::SharedState;

/// A [`RawFound`], with the text that it points to.
pub struct CloneLookup {
    pub raw: RawFound,
    decline_reason: Option<DeclineReason>,
}

// SAFETY: it points to its own text, or to an immutable kernel that its owner keeps.
unsafe impl Send for CloneLookup {}
// SAFETY: as for `Send`.
unsafe impl Sync for CloneLookup {}

impl CloneLookup {
    pub fn new(found: Result<*const RawKernel, String>) -> Self {
        let decline_reason = found.as_ref().err().map(DeclineReason::new);
        let reason =
            decline_reason.as_ref().map_or(ptr::null(), |reason| reason.message().as_ptr());
        Self { raw: RawFound { kernel: found.unwrap_or_default(), reason }, decline_reason }
    }
}

/// The files of clones that have been loaded for one code object, by their ids. Each code object
/// gets a load of its own, since that is bound to its variables.
#[derive(Default)]
struct CloneCodeObjects(OnceMap<u64, Result<Arc<CodeObject>, String>>);

impl CodeObject {
    fn get_clone_code_objects(&self) -> &CloneCodeObjects {
        self.extension.get_or_default()
    }

    /// Unloads the files of clones that were loaded for this code object. Call it at its unload.
    pub fn unload_clones(&self, shared_state: &SharedState) {
        for loaded in self.get_clone_code_objects().0.values().flatten() {
            // A later plugin may have cloned the clones.
            loaded.unload_clones(shared_state);
            shared_state.kernels.remove_executable(loaded.executable());
            shared_state.backend.unload_code_object(loaded.executable());
        }
    }
}

impl Kernel {
    /// The kernel whose name is `pattern` with `<name>` replaced by this kernel's mangled name.
    #[inline]
    pub fn find_clone(
        &self,
        file: Option<&CodeFile>,
        pattern: &CStr,
        plugin: impl FnOnce() -> (Option<Arc<SharedState>>, String),
    ) -> &CloneLookup {
        let id = file.map_or(0, CodeFile::id);
        let search = || {
            let name = pattern.to_string_lossy().replace("<name>", self.names()[1]);
            ((id, pattern.into()), self.resolve_clone(file, &name, plugin()))
        };
        self.get_swap_cache()
            .clones
            .get_or_insert_with(|key| key.0 == id && *key.1 == *pattern, search)
    }

    /// That a kernel has no clone is usual, so only a clone that cannot be used gets a warning.
    #[cold]
    fn resolve_clone(
        &self,
        file: Option<&CodeFile>,
        name: &str,
        (shared_state, plugin): (Option<Arc<SharedState>>, String),
    ) -> CloneLookup {
        let describe_missing = |location: &str| format!("{location} has no kernel {name}");
        let find_in = |code_object: &CodeObject, location| {
            code_object
                .find_kernel_by_name(name)
                .map(Self::as_raw)
                .ok_or_else(|| describe_missing(location))
        };
        let original_code_object = self.code_object();
        let Some(file) = file else {
            return CloneLookup::new(find_in(original_code_object, "its code object"));
        };
        if !file.has_kernel(name) {
            return CloneLookup::new(Err(describe_missing("the file")));
        }
        let load = || {
            let shared_state = shared_state
                .filter(|_| !original_code_object.is_unloaded())
                .ok_or("the kernel has been unloaded")?;
            let agent = shared_state
                .backend
                .agents()
                .iter()
                .find(|agent| agent.handle == original_code_object.agent());
            file.load_for_agent(
                &shared_state,
                agent.ok_or("the kernel is not loaded for a GPU")?,
                Some(original_code_object),
            )
        };
        let loaded = original_code_object
            .get_clone_code_objects()
            .0
            .get_or_insert_with(|&id| id == file.id(), || (file.id(), load()));
        let found = CloneLookup::new(
            loaded
                .as_deref()
                .map_err(String::clone)
                .and_then(|code_object| find_in(code_object, "the file's code for this GPU")),
        );
        if let Some(reason) = &found.decline_reason {
            reason.warn_once(&plugin, self);
        }
        found
    }
}
