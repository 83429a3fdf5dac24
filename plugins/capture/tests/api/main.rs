//! The `capture` plugin, on the simulator.

mod dependencies;
mod invalid_files;
mod memory;
mod round_trip;

use aqlhook_test_support::allocator::CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;
