//! The C interface between the host and a plugin. `include/aqlhook.h` is generated from these
//! files, so their doc comments are also read by C programmers.

mod callback;
mod event;
mod host;
mod hsa_tables;
mod instrument;
mod kernel;
mod opencl;
mod plugin_definition;
mod rewriter;

pub use callback::*;
pub use event::*;
pub use host::*;
pub use hsa_tables::*;
pub use instrument::*;
pub use kernel::*;
pub use opencl::*;
pub use plugin_definition::*;
pub use rewriter::*;
