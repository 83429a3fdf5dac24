//! The errors of an emitter call. Each disables the plugin that made the call.

use crate::abi::{MAX_ADDED_TO_BATCH, MAX_CALLBACK_BYTES};
use crate::registry::PluginState;

pub(super) type EditResult<T = ()> = Result<T, EditError>;

#[derive(Debug, thiserror::Error)]
pub(super) enum EditError {
    #[error("packet index {index} is out of range for a batch of {count} packets")]
    IndexOutOfRange { index: usize, count: usize },
    #[error("packet {index} was edited after a later packet; edits must be in order (rule 1)")]
    OutOfOrder { index: usize },
    #[error(
        "more than {MAX_ADDED_TO_BATCH} packets and callbacks were added to one batch (rule 8)"
    )]
    TooManyAdditions,
    #[error("a packet of type INVALID was written, which would stall the queue (rule 2)")]
    InvalidPacket,
    #[error("a marker packet was written; a plugin must call `marker` instead (rule 4)")]
    MarkerPacket,
    #[error("a packet of an unknown format was dropped or replaced (rule 9)")]
    UnknownFormat,
    #[error("completions, gates and buffers require COMPLETION in the plugin's needs")]
    CompletionNotDeclared,
    #[error("swaps, prologues and epilogues require KERNELS in the plugin's needs")]
    KernelsNotDeclared,
    #[error(
        "the plugin requested {requested} bytes of buffers with one packet; its rewriter declares {declared} (rule 8)"
    )]
    BufferLimitExceeded { requested: usize, declared: usize },
    #[error("the backend has no memory for a buffer of {size} bytes")]
    OutOfMemory { size: usize },
    #[error("a callback has {size} bytes of data; the limit is {MAX_CALLBACK_BYTES} (rule 12)")]
    CallbackTooLarge { size: usize },
    #[error("the argument `{parameter}` is a null pointer")]
    NullPointer { parameter: &'static str },
    #[error("cannot swap the kernel of packet {index}, which is not a dispatch")]
    NotADispatch { index: usize },
    #[error("a null or unnamed kernel was passed as {role}")]
    MissingKernel { role: &'static str },
    /// The kernel's name, and the reason.
    #[error("cannot launch {0}")]
    LaunchRefused(String),
}

impl EditError {
    #[cold]
    pub fn disable_plugin(self, plugin: &PluginState) {
        plugin.disable_with_error(&self.to_string());
    }
}
