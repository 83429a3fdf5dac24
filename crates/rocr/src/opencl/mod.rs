//! AMD's OpenCL agent interface. A tool library calls `on_load` and `on_unload` from its
//! `vdiAgent_OnLoad` and `vdiAgent_OnUnload`; nothing here runs in a process that has no OpenCL.
//!
//! `agent` receives the runtime's callbacks, `detours` intercepts API calls, and `reservations`
//! associates each call with the queue slots of its packets.

mod agent;
mod detours;
pub mod interface;
mod process;
mod profiling;
mod reservations;

pub use {
    agent::{AgentError, attach_agent, on_unload},
    detours::iter_detoured_entries,
    process::on_load,
};
