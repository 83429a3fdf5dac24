//! The `watchdog` plugin, on the simulator.

mod memory;
mod reports;

use aqlhook_test_support::allocator::CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;
