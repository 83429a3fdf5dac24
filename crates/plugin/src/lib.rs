//! The plugin SDK. Use it through the `aqlhook` crate.

mod argument;
mod argument_values;
mod batch;
mod clones;
mod code_object;
mod completion;
mod emitter;
mod event;
mod export;
mod host_handle;
mod hsa_tables;
mod info;
mod inspect;
mod instrument;
mod kernel;
mod opencl;
mod options;
mod output;
mod packet_metadata;
mod panic_guard;
mod probe;
mod queue;
mod rewriter;
mod snapshots;
mod text;

pub use abi::{
    BUFFER_BYTES_PER_QUEUE, MAX_ADDED_TO_BATCH, MAX_BUFFER_BYTES_PER_PACKET, MAX_CALLBACK_BYTES,
    MAX_KERNARG_BYTES, QueueIndices,
};
#[doc(hidden)]
pub use aqlhook_abi::plugin as abi;
pub use aqlhook_abi::{aql, hsa};
pub use argument::{AddressSpace, Argument, ArgumentKind, ArgumentValue};
pub use argument_values::Arguments;
pub use batch::{Batch, Dispatch, Input, Inputs};
pub use bytemuck;
pub use clones::{Clones, CodeFile, Declined};
pub use code_object::{CodeObject, CodeSource};
pub use completion::{Completion, Gate, Placement};
pub use emitter::{Edit, Emitter};
pub use event::{Event, ScratchStep};
#[doc(hidden)]
pub use export::Exported;
pub use host_handle::Host;
pub use hsa_tables::{Detour, HsaTables};
pub use info::{Info, Needs, Opt};
pub use instrument::SideKernel;
pub use kernel::{Kernel, KernelMetadata};
pub use opencl::{OpenclCall, OpenclCalls, OpenclEvent, OpenclKind, OpenclObject};
pub use options::FromOption;
pub use output::Output;
pub use packet_metadata::Origin;
pub use probe::{Probe, SharedProbe};
pub use queue::{Agent, Queue};
pub use regex::Regex;
pub use rewriter::Rewriter;
pub use text::Harmless;

/// A plugin's error. It is printed after the plugin's name.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// The result type of a plugin's methods.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// A tool. The implementing type is the plugin's process-wide state.
///
/// The framework calls these methods, and the callbacks of completions and gates, one at a time, so
/// the state needs no lock. If a method panics or returns an error, the plugin is disabled and the
/// application continues (rule 11).
pub trait Plugin: Sized + Send + 'static {
    /// The plugin's name, its options, and the services that it needs.
    const INFO: Info;

    /// Starts the plugin, before the application has created a queue.
    fn new(host: &Host) -> Result<Self>;

    /// Builds the plugin's rewriter for a new queue.
    fn rewriter(&mut self, queue: &Queue) -> Rewriter<Self>;

    /// Handles an event of a queue, a GPU, a code object or OpenCL.
    fn event(&mut self, event: Event<'_>) -> Result {
        let _ = event;
        Ok(())
    }

    /// Called at the interval that [`Host::tick_every`] has set.
    fn tick(&mut self) -> Result {
        Ok(())
    }

    /// Handles a command from `aqlhook ctl`. An error is sent to the user, and does not disable the
    /// plugin.
    fn command(&mut self, words: &[&str]) -> Result<String> {
        let _ = words;
        Err(format!("plugin {} takes no commands", Self::INFO.name).into())
    }

    /// Called at process exit, after the plugin's rewriters have been dropped.
    fn finish(&mut self) -> Result {
        Ok(())
    }
}
