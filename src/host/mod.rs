//! The plugin host, which loads, configures and runs plugins.
//!
//! A plugin author needs only [`Error`], which [`sim::Gpu::load`](crate::sim::Gpu::load) returns.
//! The other items are public only for the `aqlhook` program and its tool library, and are hidden.

// | Module      | Job                                                                |
// |-------------|--------------------------------------------------------------------|
// | `options`   | parses `NAME[:key=value,…]` and validates it as a `Configuration`  |
// | `loading`   | loads a plugin library into a `Definition`                         |
// | `lifecycle` | starts plugins, delivers events, enforces timeouts, finishes them  |
// | `table`     | the functions that a plugin calls                                  |
// | `output`    | output files and stderr                                            |
// | `run`       | the run id, the rank, and status messages to the launcher          |
// | `control`   | the socket of `aqlhook ctl`                                        |
// | `opencl`    | OpenCL calls and events                                            |

#[cfg(not(aqlhook_loom))]
#[doc(hidden)]
pub mod control;
#[doc(hidden)]
mod lifecycle;
#[doc(hidden)]
mod loading;
#[doc(hidden)]
pub mod opencl;
#[doc(hidden)]
mod options;
#[doc(hidden)]
mod output;
#[doc(hidden)]
mod run;
#[doc(hidden)]
mod table;

use std::path::PathBuf;

#[doc(hidden)]
pub use lifecycle::callback_timeout::{CallbackTimeout, STALL_BUDGET};
pub(crate) use lifecycle::instance::PluginInstance;
#[doc(hidden)]
pub use lifecycle::instance::report_plugin_failure;
#[doc(hidden)]
pub use lifecycle::plugin_set::{OwnedEvent, PluginSet};
#[doc(hidden)]
pub use lifecycle::shutdown_latch;
#[doc(hidden)]
pub use loading::definition::Definition;
#[doc(hidden)]
pub use options::configuration::Configuration;
#[doc(hidden)]
pub use options::spec::Spec;
#[doc(hidden)]
pub use options::value::{OptionInfo, OptionKind, parse_flag};
#[doc(hidden)]
pub use options::virtual_gpu;
#[doc(hidden)]
pub use output::claim::RunStart;
#[doc(hidden)]
pub use output::descriptor::close_descriptors_in_child;
#[doc(hidden)]
pub use output::path::{open_trusted_path, resolve_trusted_path};
#[doc(hidden)]
pub use output::stderr::Stderr;
#[doc(hidden)]
pub use run::launcher_status;
#[doc(hidden)]
pub use run::run_id::{describe_new_run, get_run_id, get_run_id_rank};

#[doc(hidden)]
pub use crate::registry::{notify_finding_listener, set_finding_listener};

/// Why a plugin could not be loaded, configured or started.
///
/// [`Gpu::load`](crate::sim::Gpu::load), [`Gpu::load_library`](crate::sim::Gpu::load_library) and
/// [`check_start`](crate::sim::check_start) return this error. Its `Display` text is the message
/// that `aqlhook run` prints for the same options. A test can match on the variant:
///
/// ```
/// use aqlhook::host::Error;
/// use aqlhook::sim::Gpu;
///
/// let result = Gpu::new().load_library("./missing.so");
/// assert!(matches!(result, Err(Error::Library { .. })));
/// ```
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The text does not have the syntax `NAME[:key=value,…]`, as with an unclosed quote.
    #[error("cannot read `{text}` as NAME[:key=value,…]: {cause}")]
    Syntax {
        /// The whole input, with special characters escaped.
        text: String,
        /// The syntax error.
        cause: String,
    },
    /// The name is not a built-in plugin, and is not a path: it has no `/` and no `.so` suffix.
    #[error("there is no plugin {name:?}; the choices are: {choices}, or the path of a library")]
    UnknownPlugin {
        /// The name that was given.
        name: String,
        /// The names of the built-in plugins, separated by commas. The simulator has none.
        choices: String,
    },
    /// The shared library cannot be loaded, exports no valid plugin, or needs a newer aqlhook.
    #[error("cannot load {path:?}: {cause}")]
    Library {
        /// The path of the library.
        path: PathBuf,
        /// The error from the dynamic loader or from validation.
        cause: String,
    },
    /// The key is neither an option that the plugin declares nor an option of the filter.
    #[error("plugin {plugin} has no option {key:?}; {choices}")]
    UnknownOption {
        /// The plugin's name.
        plugin: String,
        /// The unknown key, in lower case.
        key: String,
        /// A sentence that lists the valid options.
        choices: String,
    },
    /// An option is given twice, or its value or declared default is invalid for its kind.
    #[error("plugin {plugin}, option {key}: {cause}")]
    BadOption {
        /// The plugin's name.
        plugin: String,
        /// The option's key.
        key: String,
        /// Why the option was rejected.
        cause: String,
    },
    /// The path of the `out` option is not writable.
    #[error("plugin {plugin} cannot write to {path:?}: {cause}")]
    Output {
        /// The plugin's name.
        plugin: String,
        /// The output path, with its placeholders expanded.
        path: PathBuf,
        /// The I/O error.
        cause: std::io::Error,
    },
    /// The options are valid, but the plugin's constructor returned an error or panicked.
    #[error("plugin {plugin} did not start: {cause}")]
    Start {
        /// The plugin's name.
        plugin: String,
        /// The plugin's error message.
        cause: String,
    },
}
