//! The Rust API and the queue engine, on the simulator.
#![cfg(not(aqlhook_loom))]

mod allocations;
mod api_misuse;
mod application_signals;
mod callback_timeout;
mod clones;
mod code_objects;
mod completion;
mod destructors;
mod drain_lock_bias;
mod inspect;
mod kernels;
mod module_layers;
mod packets;
mod plugin;
mod plugin_check;
mod processor;
mod queue;
mod reference_model;
mod rewriter;
mod swap;
mod swap_limits;

use aqlhook_test_support::allocator::CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;
