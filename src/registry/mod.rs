//! What the engine knows about kernels, code objects, plugins and the origins of packets.
//! [`KernelRegistry`] maps a dispatch's `kernel_object` to its kernel.
//!
//! A load only records an address range. Symbols are indexed at the first lookup in that range, a
//! name is demangled at its kernel's first lookup, and metadata is parsed when a plugin asks.

mod cache;
mod code_object;
mod extension_slot;
pub(crate) mod kernel;
mod opencl_call_table;
mod origin_table;
mod plugin_state;
mod table;
#[cfg(test)]
mod tests;
mod variables;

pub use cache::KernelCache;
pub use code_object::CodeObject;
pub use kernel::{Kernel, UNNAMED_REASON};
pub(crate) use opencl_call_table::OpenclCallTable;
pub use opencl_call_table::QueueKey;
pub use origin_table::reset_thread_id;
pub(crate) use origin_table::{Origin, OriginTable, get_thread_id};
pub(crate) use plugin_state::{PluginCall, PluginKeepAliveList, PluginState, PluginUserData};
pub use plugin_state::{PthreadId, is_in_plugin_call};
pub use plugin_state::{notify_finding_listener, set_finding_listener};
pub use table::KernelRegistry;
