//! The times of a packet that shares its completion signal with packets that are not timed.

use std::ops::Range;
use std::sync::mpsc::{Receiver, channel};

use aqlhook::Rewriter;
use aqlhook::sim::{Gpu, Queue};
use aqlhook_test_support::packets::*;

/// Dispatches with a smaller tag are timed.
const UNTIMED_TAG: u64 = 100;
/// The dispatch with this tag blocks its queue until its callback has run.
const BLOCKING_TAG: u64 = 200;

fn add_timing_rewriter(queue: &Queue) -> Receiver<(u64, Range<u64>)> {
    let (sender, receiver) = channel();
    queue.add(Rewriter::new(move |batch, out| {
        for launch in batch.dispatches() {
            let (tag, sender) = (launch.kernel_object(), sender.clone());
            if tag == BLOCKING_TAG {
                out.forward(launch).before_resume(|(), _| {});
            } else if tag < UNTIMED_TAG {
                out.forward(launch).on_complete(move |(), completion| {
                    sender.send((tag, completion.start()..completion.end())).unwrap();
                });
            }
        }
    }));
    receiver
}

#[test]
fn blocking_packet_neither_waits_for_nor_overwrites_a_running_packet_with_its_signal() {
    let gpu = Gpu::new();
    let (timed_queue, blocking_queue, signal) = (gpu.queue(64), gpu.queue(64), gpu.signal(1));
    let times = add_timing_rewriter(&timed_queue);
    let _no_times = add_timing_rewriter(&blocking_queue);
    timed_queue.stall();
    timed_queue.submit([create_signalling_dispatch(1, signal)]);
    gpu.store(signal, 2);
    blocking_queue
        .submit([create_signalling_dispatch(BLOCKING_TAG, signal), create_dispatch(UNTIMED_TAG)]);
    gpu.run();
    assert_eq!(
        (get_received_tags(&blocking_queue), gpu.value(signal)),
        (vec![BLOCKING_TAG, UNTIMED_TAG], 1)
    );
    assert_eq!(times.try_recv().ok(), None);

    let start = gpu.now();
    timed_queue.resume();
    gpu.run();
    assert_eq!((times.try_recv(), gpu.value(signal)), (Ok((1, start..start + 1000)), 0));
}

#[test]
fn untimed_packets_neither_wait_nor_overwrite_times_while_the_record_pool_is_exhausted() {
    let gpu = Gpu::new();
    // A queue of 4 slots has 8 records. No worker runs before `gpu.run()`, so none is recycled.
    let (queue, signal) = (gpu.queue(4), gpu.signal(1));
    let times = add_timing_rewriter(&queue);
    for tag in 1..=7 {
        queue.submit([create_dispatch(tag)]);
        queue.step(1);
    }
    queue.submit([create_signalling_dispatch(8, signal)]);
    gpu.store(signal, 3);
    queue.submit([
        create_signalling_dispatch(UNTIMED_TAG, signal),
        create_signalling_dispatch(UNTIMED_TAG, signal),
    ]);
    assert_eq!(queue.step(u64::MAX), 3);
    gpu.run();
    assert_eq!(times.try_iter().last(), Some((8, 7000..8000)));
    assert_eq!((gpu.value(signal), gpu.dispatch_times(signal)), (0, 9000..10_000));
}

#[test]
fn earlier_untimed_packets_with_the_signal_do_not_complete_a_timed_packet() {
    for untimed_count in 1..=2 {
        let gpu = Gpu::new();
        let (queue, signal) = (gpu.queue(64), gpu.signal(untimed_count as i64));
        let times = add_timing_rewriter(&queue);
        queue.submit((0..untimed_count).map(|_| create_signalling_dispatch(UNTIMED_TAG, signal)));
        queue.step(untimed_count - 1);
        queue.submit([create_signalling_dispatch(1, signal)]);
        queue.step(1);
        gpu.run_workers();
        assert_eq!(times.try_recv().ok(), None);

        let start = gpu.now();
        gpu.run();
        assert_eq!((times.try_recv(), gpu.value(signal)), (Ok((1, start..start + 1000)), -1));
    }
}
