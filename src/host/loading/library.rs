//! Loads a plugin's library.

use std::path::Path;

use aqlhook_code_object::host_library::validate_file;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::abi::{INTERFACE_VERSION, NegotiateFn};
use crate::host::{Definition, Error};

impl Definition {
    /// Loads a plugin from a shared library. This runs the library's code, and never unloads it.
    pub fn load(path: &Path) -> Result<Self, Error> {
        tracing::debug!(?path, "loading plugin library");
        let definition =
            load_library(path).map_err(|cause| Error::Library { path: path.into(), cause })?;
        tracing::debug!(
            ?path,
            plugin = definition.name(),
            interface_version = definition.raw().interface_version,
            "loaded plugin library"
        );
        Ok(definition)
    }
}

fn load_library(path: &Path) -> Result<Definition, String> {
    let path = path.canonicalize().map_err(|error| error.to_string())?;
    validate_file(&path).map_err(|error| error.to_string())?;
    // `RTLD_NOW` reports an undefined symbol here instead of at its first call.
    // SAFETY: the user named this library as a plugin, which trusts its constructors.
    let library =
        unsafe { Library::open(Some(&path), RTLD_NOW | RTLD_LOCAL) }.map_err(|error| {
            let cause =
                std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
            cause.trim_start_matches(&format!("{}: ", path.display())).to_owned()
        })?;
    // SAFETY: the ABI defines `aqlhook_negotiate` as a `NegotiateFn`.
    let negotiate = unsafe { library.get::<NegotiateFn>(b"aqlhook_negotiate") }
        .map(|symbol| *symbol)
        .map_err(|_| {
            // SAFETY: the symbol is never dereferenced.
            let is_an_hsa_tool = unsafe { library.get::<*const ()>(b"OnLoad") }.is_ok();
            let hint = if is_an_hsa_tool {
                "; it is an HSA tool, which belongs in HSA_TOOLS_LIB"
            } else {
                ""
            };
            format!("it is not an aqlhook plugin: it does not export aqlhook_negotiate{hint}")
        })?;
    // Never unload: the plugin's functions may be called until the process exits.
    std::mem::forget(library);
    // SAFETY: a `NegotiateFn` returns null or a valid `RawPlugin`, and the library stays loaded.
    unsafe { Definition::from_raw(negotiate(INTERFACE_VERSION)) }.map_err(|error| error.to_string())
}
