//! Finds the clone of a kernel, and computes how to launch it instead of the original.
//!
//! The results are cached in the kernel, so they are read with no lock and are freed with the
//! kernel.

mod clones;
mod code_file;
mod hidden_argument;
mod once_map;
mod plan;

use std::ffi::{CStr, CString};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

pub use clones::CloneLookup;
pub use code_file::CodeFile;
use once_map::OnceMap;
pub use plan::{LaunchPlan, LaunchRequest};

use crate::backend::GpuMemory;
use crate::registry::PluginState;
use crate::registry::kernel::Kernel;
use aqlhook_abi::text::{escape_unprintable, to_c_string};

/// The cache in a kernel's extension slot.
#[derive(Default)]
struct SwapCache {
    /// By the id of the file, or 0, and the pattern.
    clones: OnceMap<(u64, CString), CloneLookup>,
    /// By the clone's id. 0 is for a launch of the kernel itself.
    plans: OnceMap<u64, Result<LaunchPlan, DeclineReason>>,
    /// By plugin and size.
    shared_probes: OnceMap<(Weak<PluginState>, usize), Option<Arc<GpuMemory>>>,
}

impl Kernel {
    #[inline]
    fn get_swap_cache(&self) -> &SwapCache {
        self.extension.get_or_default()
    }

    /// How to launch `clone` instead of this kernel.
    #[inline]
    pub fn get_swap_plan(&self, clone: &Self) -> Result<&LaunchPlan, &DeclineReason> {
        let create =
            || (clone.id(), LaunchPlan::new(Some(self), clone).map_err(DeclineReason::new));
        self.get_swap_cache().plans.get_or_insert_with(|&id| id == clone.id(), create).as_ref()
    }

    /// How to launch this kernel with nothing but a plugin's values.
    #[inline]
    pub fn get_standalone_plan(&self) -> Result<&LaunchPlan, &DeclineReason> {
        let create = || (0, LaunchPlan::new(None, self).map_err(DeclineReason::new));
        self.get_swap_cache().plans.get_or_insert_with(|&id| id == 0, create).as_ref()
    }

    /// The probe buffer that all of this kernel's launches share.
    pub fn get_shared_probe(
        &self,
        plugin: &PluginState,
        size: usize,
        allocate: impl FnOnce() -> Option<GpuMemory>,
    ) -> Option<&Arc<GpuMemory>> {
        let matches_key =
            |key: &(Weak<PluginState>, usize)| key.0.ptr_eq(&plugin.weak_self) && key.1 == size;
        let create = || ((plugin.weak_self.clone(), size), allocate().map(Arc::new));
        self.get_swap_cache().shared_probes.get_or_insert_with(matches_key, create).as_ref()
    }
}

/// Why a kernel is not swapped.
pub struct DeclineReason {
    message: CString,
    is_logged: AtomicBool,
}

impl DeclineReason {
    fn new(message: impl AsRef<str>) -> Self {
        Self {
            message: to_c_string(&escape_unprintable(message.as_ref())),
            is_logged: AtomicBool::new(false),
        }
    }

    pub fn message(&self) -> &CStr {
        &self.message
    }

    /// Logs a warning, the first time only.
    pub fn warn_once(&self, plugin: &str, original: &Kernel) {
        if !self.is_logged.load(Ordering::Relaxed) && !self.is_logged.swap(true, Ordering::Relaxed)
        {
            let (name, reason) =
                (escape_unprintable(original.names()[0]), self.message.to_string_lossy());
            tracing::warn!("{plugin}: {name} runs unchanged: {reason}");
        }
    }
}
