//! Starts, supervises and finishes plugins.
//!
//! `instance` makes every call into one plugin, except for packets, and `plugin_set` has all the
//! plugins of a process. `callback_timeout` and `stall` disable a plugin whose callback does not
//! return. `shutdown_latch` passes an exit request to the thread that finishes the plugins.

pub(super) mod callback_timeout;
pub(super) mod instance;
pub(super) mod plugin_set;
pub mod shutdown_latch;
mod stall;
