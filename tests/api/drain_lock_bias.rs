//! The drain lock's bias, with real threads and `membarrier`, which loom does not model.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use aqlhook::sim::{Gpu, Queue};
use aqlhook_test_support::packets::*;

fn acquire_bias(gpu: &Gpu, queue: &Queue) {
    assert!(!queue.is_biased());
    for _ in 0..10 {
        (0..1000).for_each(|_| queue.ring());
        gpu.run_workers();
    }
    assert!(queue.is_biased(), "10,000 doorbells from one thread did not bias the drain lock");
}

fn submit_on_another_thread(queue: &Queue, tag: u64) {
    std::thread::scope(|scope| _ = scope.spawn(|| queue.submit([create_dispatch(tag)])));
}

#[test]
fn another_thread_drains_unless_the_bias_owner_is_draining() {
    let gpu = Gpu::new();
    let queue = Arc::new(gpu.queue(64));
    let (weak_queue, is_in_handler) = (Arc::downgrade(&queue), AtomicBool::new(false));
    queue.register(move |packets, _, writer| {
        assert!(!is_in_handler.swap(true, Relaxed));
        if get_tag(&packets[0]) == Some(2) {
            let queue = weak_queue.upgrade().unwrap();
            submit_on_another_thread(&queue, 3);
            assert_eq!(queue.read_index(), 2);
        }
        writer.write(packets);
        is_in_handler.store(false, Relaxed);
    });

    acquire_bias(&gpu, &queue);
    submit_on_another_thread(&queue, 1);
    assert_eq!(queue.step(9), 1);

    acquire_bias(&gpu, &queue);
    queue.submit([create_dispatch(2)]);
    assert_eq!((queue.step(9), get_received_tags(&queue)), (2, vec![1, 2, 3]));
    assert!(!queue.is_biased());
}
