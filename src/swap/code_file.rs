//! A file of kernels that a plugin provides, and its loads.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use aqlhook_abi::text::to_c_string;
use aqlhook_code_object::bundle::{self, BundleError};
use aqlhook_code_object::{LoadInfo, elf};

use crate::abi::{RawAgent, RawCodeFile, RawKernel};
use crate::registry::CodeObject;
use crate::shared_state::SharedState;
use crate::sync::ignore_poison;

/// Why a plugin's file cannot be opened.
#[derive(Debug, thiserror::Error)]
pub enum CodeFileError {
    #[error(transparent)]
    Bundle(#[from] BundleError),
    #[error(
        "the file contains no linked AMD GPU code object of version 4 or later; build one with \
         `hipcc --genco`"
    )]
    NoCodeObject,
}

#[repr(C)]
pub struct CodeFile {
    /// First, so that a plugin's pointer to it is a pointer to the whole.
    raw: RawCodeFile,
    /// One for each target. None of them is loaded.
    images: Vec<Arc<CodeObject>>,
    /// The loads that belong to no executable of the application. Plugins may still hold the
    /// kernels of those that a shutdown has unloaded.
    loaded_code_objects: Mutex<Vec<Arc<CodeObject>>>,
}

impl CodeFile {
    /// Copies a code object, or the code objects of a clang offload bundle.
    pub fn new(bytes: &[u8]) -> Result<Self, CodeFileError> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let images: Vec<_> = bundle::split_entries(bytes)?
            .into_iter()
            .filter(|entry| !elf::get_image_address_range(entry).is_empty())
            .map(|entry| CodeObject::new(Arc::new(entry.to_vec()), LoadInfo::default()))
            .filter(|image| !image.isa().is_empty())
            .collect();
        if images.is_empty() {
            return Err(CodeFileError::NoCodeObject);
        }
        let raw = RawCodeFile { id: NEXT_ID.fetch_add(1, Ordering::Relaxed) };
        Ok(Self { raw, images, loaded_code_objects: Mutex::default() })
    }

    pub(crate) fn id(&self) -> u64 {
        self.raw.id
    }

    pub(crate) fn has_kernel(&self, name: &str) -> bool {
        self.images.iter().any(|image| image.find_kernel_by_name(name).is_some())
    }

    /// Loads the file for `agent`, with its `extern` variables bound to those of `original`.
    pub(crate) fn load_for_agent(
        &self,
        shared_state: &SharedState,
        agent: &RawAgent,
        original: Option<&CodeObject>,
    ) -> Result<Arc<CodeObject>, String> {
        let isa = String::from_iter(
            agent.name.iter().map_while(|&byte| (byte != 0).then_some(byte as u8 as char)),
        );
        let targets = Vec::from_iter(self.images.iter().map(|image| image.isa())).join(", ");
        let mut cause = format!("the file is for {targets}, and the GPU is a {isa}");
        // The runtime decides on generic targets, and on features such as xnack.
        let exact = self.images.iter().filter(|image| image.isa() == isa);
        for image in exact
            .chain(self.images.iter().filter(|code_object| code_object.isa().ends_with("-generic")))
        {
            let bind = |name: &String| match original
                .and_then(|code_object| find_variable_address(code_object, name))
            {
                Some(address) => Ok((to_c_string(name), address)),
                None => Err(format!("the file's extern variable `{name}` is defined nowhere")),
            };
            let variables: Vec<_> =
                image.variables().undefined.iter().map(bind).collect::<Result<_, _>>()?;
            match shared_state.backend.load_code_object(agent, &image.shared_bytes(), &variables) {
                Ok(load) => {
                    let loaded = CodeObject::new_plugin_owned(image.shared_bytes(), load);
                    shared_state.kernels.insert(Arc::clone(&loaded));
                    return Ok(loaded);
                }
                Err(error) => {
                    let target = image.metadata().target.to_string_lossy();
                    cause =
                        format!("the runtime cannot load the file's {target} on a {isa}: {error}");
                }
            }
        }
        Err(cause)
    }

    /// One of its kernels on `agent`, valid for as long as the file is.
    pub fn load_kernel(
        &self,
        shared_state: &SharedState,
        agent: &RawAgent,
        name: &str,
    ) -> Result<*const RawKernel, String> {
        let mut loaded_code_objects = ignore_poison(self.loaded_code_objects.lock());
        let is_current = |code_object: &Arc<CodeObject>| {
            code_object.agent() == agent.handle && !code_object.is_unloaded()
        };
        let loaded = match loaded_code_objects.iter().position(is_current) {
            Some(index) => &loaded_code_objects[index],
            None => loaded_code_objects.push_mut(self.load_for_agent(shared_state, agent, None)?),
        };
        let kernel = loaded.find_kernel_by_name(name).map(|kernel| kernel.as_raw());
        kernel.ok_or_else(|| format!("the file has no kernel {name}"))
    }
}

fn find_variable_address(code_object: &CodeObject, variable: &str) -> Option<u64> {
    Some(code_object.to_loaded_address(code_object.variables().find_address(variable)?))
}
