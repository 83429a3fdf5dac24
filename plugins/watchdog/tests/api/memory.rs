//! In the steady state, `watchdog` allocates nothing on the launching thread, and does not grow.

use aqlhook::Rewriter;
use aqlhook::aql::{Barrier, Packet};
use aqlhook::sim::Gpu;
use aqlhook_test_support::allocator;
use aqlhook_test_support::unloading;

#[test]
fn history_stops_growing() {
    let gpu = Gpu::new();
    gpu.load::<aqlhook_watchdog::Watchdog>("").unwrap();
    let queue = gpu.queue(64);
    // No id follows the one before, which is the history's worst case.
    queue.add(Rewriter::new(|batch, out| {
        batch.into_iter().for_each(|input| _ = out.forward(input).insert_after(Barrier::new()));
    }));
    let batch = ["a", "b", "c"].map(|name| Packet::from(gpu.define(name, &[]).dispatch(())));
    let count_batch_allocations = |_| {
        let before = allocator::get_allocation_count();
        queue.try_submit(&batch).unwrap();
        let allocations = allocator::get_allocation_count() - before;
        gpu.run();
        allocations
    };
    assert!((0..2000).map(count_batch_allocations).sum::<u64>() > 0);
    assert_eq!((0..5000).map(count_batch_allocations).sum::<u64>(), 0);
}

#[test]
fn unloaded_code_objects_are_freed() {
    let gpu = Gpu::new();
    gpu.load::<aqlhook_watchdog::Watchdog>("").unwrap();
    unloading::assert_unloaded_modules_are_freed(&gpu, &gpu.queue(64));
}
