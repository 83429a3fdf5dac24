//! Loom models of turns and bursts.
#![cfg(aqlhook_loom)]

use std::sync::Arc;

use aqlhook::aql::KernelDispatch;
use aqlhook::sim::{Gpu, Queue, Switch};
use aqlhook_serialize::Serialize;
use aqlhook_test_support::loom_models::*;

fn count_started_kernels(queue: &Queue) -> usize {
    queue.received().iter().filter(|received| received.packet.launch().is_some()).count()
}

fn load_plugin() -> (Gpu, Switch, [Arc<Queue>; 2]) {
    let gpu = Gpu::new();
    let switch = gpu.load::<Serialize>("patience=0").unwrap();
    let queues = [(); 2].map(|()| Arc::new(gpu.queue(16)));
    gpu.run();
    (gpu, switch, queues)
}

#[test]
fn launch_joins_only_an_active_burst() {
    explore_schedules(2, || {
        let (gpu, switch, [first, second]) = load_plugin();
        first.stall();
        submit_dispatch(&first, 1);
        first.step(u64::MAX);
        gpu.run();
        submit_dispatch(&second, 2);
        gpu.run();
        first.step(u64::MAX);
        assert_eq!([&first, &second].map(|queue| count_started_kernels(queue)), [1, 0]);

        // The callback that ends the first launch races the second launch.
        let worker = spawn_worker(&gpu);
        first.submit([KernelDispatch::new(1)]);
        worker.join().unwrap();

        second.stall();
        gpu.run();
        for queue in [&first, &second] {
            queue.step(u64::MAX);
        }
        let started = count_started_kernels(&first) - 1 + count_started_kernels(&second);
        assert_eq!(started, 1, "one of the two has the turn");
        [&first, &second].iter().for_each(|queue| queue.resume());
        gpu.run();
        assert_eq!([&first, &second].map(|queue| count_started_kernels(queue)), [2, 1]);
        assert_eq!(switch.command("status").unwrap(), "no serialized kernel is running\n");
    });
}

#[test]
fn concurrent_requests_grant_one_turn() {
    explore_schedules(1, || {
        let (gpu, _, queues) = load_plugin();
        let request_turn = |queue: &Queue, gpu: &Gpu| {
            submit_dispatch(queue, 1);
            queue.step(u64::MAX);
            gpu.run_workers();
        };
        let device = gpu.clone();
        let other = spawn_with_queue(&queues[0], move |queue| request_turn(queue, &device));
        request_turn(&queues[1], &gpu);
        other.join().unwrap();

        queues.iter().for_each(|queue| _ = queue.step(u64::MAX));
        assert_eq!(queues.iter().map(|queue| count_started_kernels(queue)).sum::<usize>(), 1);
        gpu.run();
        assert_eq!(queues.each_ref().map(|queue| count_started_kernels(queue)), [1, 1]);
    });
}
