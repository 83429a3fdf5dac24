//! The `serialize` plugin, on the simulator.

mod scheduling;

use aqlhook_test_support::allocator::CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;
