//! Completion tracking with GPU timestamps. The submitter passes each tracked packet to its queue's
//! `CompletionTracker`; a `CompletionPoller` finds it complete and runs its callbacks.
//!
//! A tracked packet has one record and one pooled signal, however many plugins await it.
//! `ApplicationSignals` handles a packet that has a completion signal of its own.
//!
//! To block a queue, the pooled signal starts at 2 and not at 1:
//!
//! | Value | Set by | Means |
//! |---|---|---|
//! | 1 | the packet | it has completed; the barrier behind it waits for 0 |
//! | 0 | the poller | the callbacks have run, and every gate is open |
//!
//! That barrier completes the queue's barrier counter, which shows when the signal can be reused.
//! It must not complete the pooled signal, because it would overwrite the packet's ticks.

mod application_signals;
mod buffer_pool;
mod callback;
mod completion_counter;
mod gate;
mod hardware_queues;
mod poller;
mod record_pool;
mod ticks;
mod tracker;

pub(crate) use application_signals::ApplicationSignals;
pub(crate) use buffer_pool::{BufferPool, PacketBuffer};
pub(crate) use callback::{CallbackData, PluginCallback};
pub(crate) use completion_counter::CompletionCounter;
pub(crate) use hardware_queues::HardwareQueueRegistry;
pub(crate) use poller::CompletionPoller;
pub(crate) use tracker::{CompletionTracker, RecordCache, TrailingBarriers};

use crate::abi::{CompletionFn, GateFn};
use crate::executor::CallbackExecutor;

/// The callback executor, polling for this module's completions.
pub type CompletionExecutor = CallbackExecutor<CompletionPoller>;

/// What waits for a packet to complete.
pub enum CompletionHook {
    Callback(PluginCallback<CompletionFunction>),
    /// `None` once the buffer has been moved out.
    Buffer(Option<PacketBuffer>),
}

#[derive(Clone, Copy)]
pub enum CompletionFunction {
    OnComplete(CompletionFn),
    BeforeResume(CompletionFn),
    Gate(GateFn),
}

impl CompletionHook {
    /// # Safety
    /// After this call, the source is only dropped.
    pub unsafe fn take(&mut self) -> Self {
        match self {
            // SAFETY: the caller only drops `self` after this call.
            Self::Callback(callback) => Self::Callback(unsafe { callback.take() }),
            Self::Buffer(buffer) => Self::Buffer(buffer.take()),
        }
    }
}
