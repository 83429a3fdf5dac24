//! Loom models of the drain lock's bias. Under loom, two consecutive doorbells from one thread
//! acquire it.

use std::sync::Arc;

use aqlhook::sim::Queue;
use aqlhook_test_support::loom_models::*;

/// Biases the drain lock to this thread. Returns a race-checked count of the packets that reach a
/// handler.
fn acquire_bias(queue: &Queue) -> Arc<RaceCheckedCounter> {
    let handled = Arc::new(RaceCheckedCounter::default());
    let in_handler = Arc::clone(&handled);
    queue.register(move |packets, _, _| _ = in_handler.add(packets.len() as u64));
    (0..2).for_each(|_| queue.ring());
    assert!(queue.is_biased());
    handled
}

#[test]
fn bias_revocation_loses_no_doorbell() {
    check_queue_model(4, options_with_slots(4), |_, queue| {
        let handled = acquire_bias(queue);
        let other = spawn_with_queue(queue, |queue| submit_dispatch(queue, 3));
        submit_dispatch(queue, 1);
        other.join().unwrap();
        assert_eq!(handled.add(0), 2);
    });
}

#[test]
fn late_revocation_does_not_revoke_the_next_bias() {
    check_queue_model(3, options_with_slots(4), |_, queue| {
        let handled = acquire_bias(queue);
        let other = spawn_with_queue(queue, Queue::ring);
        (0..2).for_each(|_| queue.ring());
        submit_dispatch(queue, 1);
        other.join().unwrap();
        assert_eq!(handled.add(0), 1);
    });
}

#[test]
fn worker_and_producer_race_the_bias_owner() {
    check_queue_model(2, options_with_slots(4), |gpu, queue| {
        let handled = acquire_bias(queue);
        queue.ring_from_device();
        let others =
            [spawn_with_queue(queue, |queue| submit_dispatch(queue, 2)), spawn_worker(gpu)];
        submit_dispatch(queue, 1);
        others.into_iter().for_each(|other| other.join().unwrap());
        assert_eq!(handled.add(0), 2);
    });
}

#[test]
fn destroy_waits_for_the_bias_owner_only_while_it_drains() {
    check_queue_model(4, options_with_slots(4), |_, queue| {
        let handled = acquire_bias(queue);
        queue.reserve().unwrap().publish(aqlhook::aql::KernelDispatch::new(1));
        let destroyer_count = Arc::clone(&handled);
        let destroyer = spawn_with_queue(queue, move |queue| {
            queue.destroy();
            destroyer_count.add(10);
        });
        queue.ring();
        destroyer.join().unwrap();
        assert!([10, 11].contains(&handled.add(0)));
    });
}
