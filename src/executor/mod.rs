//! The threads of the framework.
//!
//! A [`WorkerPool`] runs jobs in parallel. The [`CallbackExecutor`] is a job that runs plugin
//! callbacks one at a time: posted tasks, and the completion callbacks that its [`Poller`]s find.

mod callback_executor;
mod poll_schedule;
mod worker_pool;

pub use callback_executor::{CallbackExecutor, Poller, TaskOrder};
pub(crate) use poll_schedule::{MIN_FORWARD_INTERVAL, PollSchedule};
pub use worker_pool::{WorkerPool, spawn_thread};
