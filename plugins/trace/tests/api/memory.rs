//! The plugin's memory does not grow with the queues, threads and code objects that have ended.

use aqlhook::Origin;
use aqlhook::aql::KernelDispatch;
use aqlhook::sim::Gpu;
use aqlhook_test_support::allocator;
use aqlhook_trace::Trace;

#[test]
fn four_times_the_queues_threads_and_code_objects_take_no_more_memory() {
    let measure_peak = |round_count: u32, is_traced: bool| {
        allocator::measure_peak_bytes(|| {
            let gpu = Gpu::new();
            if is_traced {
                gpu.load::<Trace>("top=0,out=/dev/null").unwrap();
            }
            for thread in 1..=round_count {
                let (kernel, queue) = (gpu.define("fill", &[]), gpu.queue(4));
                let dispatch = KernelDispatch::new(kernel.object()).into();
                queue.try_submit_from(Origin { thread, time: 1 }, &[dispatch]).unwrap();
                gpu.run();
                queue.destroy();
                kernel.unload();
                gpu.run();
            }
        })
    };
    // The simulator keeps some memory of its own for each.
    let [short, long] = [1100, 4400]
        .map(|round_count| measure_peak(round_count, true) - measure_peak(round_count, false));
    assert!(short > 0 && long <= short + short / 2, "{short} {long}");
}
