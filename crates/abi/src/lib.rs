//! AQL packets, HSA's API tables and the plugin interface, as plain data.
//!
//! `include/aqlhook.h` is generated from this crate. Use it through the `aqlhook` crate.

pub mod aql;
pub mod hsa;
mod kernel_ref;
#[doc(hidden)]
pub mod plugin;
pub mod text;

pub use kernel_ref::KernelRef;
