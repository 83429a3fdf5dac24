//! Loom models of the engine. They need `RUSTFLAGS="--cfg aqlhook_loom"`.
#![cfg(aqlhook_loom)]

mod callback_timeout;
mod drain_lock_bias;
mod opencl;
mod plugin_example;
mod plugin_services;
mod queue;
mod shutdown_latch;
mod worker_pool;
