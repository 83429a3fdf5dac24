//! The `trace` plugin, on the simulator.

mod format;
mod memory;
mod plugin;

use aqlhook_test_support::allocator::CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;
