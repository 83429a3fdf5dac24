//! Correlates OpenCL calls with their packets, and delivers OpenCL events to plugins.
//!
//! `observer` receives the runtime's calls and callbacks, `pending_calls` passes each call to the
//! thread that submits its command, and `event_queue` batches the events.

pub mod event_queue;
mod observer;
mod pending_calls;

pub use observer::{Observer, SubmittingThread};
