//! The queue rules for C handlers and for forwarding from the shadow queue to the hardware queue.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc};

use aqlhook::aql::{Marker, Packet};
use aqlhook::sim::{Fault, Full, Gpu, Queue, QueueOptions, marker};
use aqlhook_test_support::packets::*;

/// A queue whose handler turns any packet into the dispatches 1 to `count`, each with a marker.
fn create_expanding_queue(gpu: &Gpu, options: QueueOptions, count: u64) -> Queue {
    let queue = gpu.queue_with(options);
    let marked: Vec<Packet> =
        (1..=count).flat_map(|tag| [marker(tag), create_dispatch(tag)]).collect();
    queue.register(move |_, _, writer| writer.write(&marked));
    queue
}

fn options_with_slots(slots: u32) -> QueueOptions {
    QueueOptions { slots, ..QueueOptions::default() }
}

#[test]
fn rule_1_small_write_never_overtakes_a_deferred_one() {
    let gpu = Gpu::new();
    let queue = gpu.queue(64);
    queue.register(|_, _, writer| {
        [1..=60, 61..=65, 66..=66].map(create_dispatches).iter().for_each(|run| writer.write(run))
    });
    queue.submit([create_dispatch(9)]);
    gpu.run();
    assert_eq!(get_received_tags(&queue), Vec::from_iter(1..=66));
}

#[test]
fn rules_2_and_3_hold_for_a_rewrite_larger_than_any_ring() {
    for (size, shared) in [(2, false), (4, false), (64, false), (2, true), (64, true)] {
        let gpu = Gpu::new();
        let queue =
            create_expanding_queue(&gpu, QueueOptions { shared, ..options_with_slots(size) }, 200);
        queue.submit([create_dispatch(9)]);
        gpu.run();
        assert_eq!(get_received_tags(&queue), Vec::from_iter(1..=200));
        assert_eq!(get_reported_ids(&queue), get_hardware_ids(&queue));
    }
}

#[test]
fn rule_2_lagging_read_index_does_not_stall_the_backlog() {
    let gpu = Gpu::new();
    let queue = create_expanding_queue(&gpu, options_with_slots(8), 20);
    queue.hold_read_index(true);
    queue.submit([create_dispatch(9)]);
    gpu.run();
    assert_eq!(get_received_tags(&queue).len(), 7);

    queue.hold_read_index(false);
    gpu.run();
    assert_eq!(get_received_tags(&queue), Vec::from_iter(1..=20));
}

#[test]
fn rule_2_unpublished_slot_blocks_later_packets_until_its_doorbell() {
    let gpu = Gpu::new();
    let queue = gpu.queue(64);
    let unpublished_slot = queue.reserve().unwrap();
    queue.submit([create_dispatch(2)]);
    gpu.run();
    assert_eq!((get_received_tags(&queue), queue.doorbells()), (vec![], 0));

    unpublished_slot.publish(create_dispatch(1));
    queue.ring_from_device();
    gpu.run();
    assert_eq!(get_received_tags(&queue), [1, 2]);
}

#[test]
fn rule_3_trailing_marker_reserves_the_last_slot_for_its_packet() {
    for filled in 0..8 {
        let gpu = Gpu::new();
        let queue = gpu.queue(8);
        queue.submit(create_dispatches(1..=filled));
        queue.submit([marker(50)]);
        queue.submit(create_dispatches(50..53));
        gpu.run();
        assert_eq!(get_reported_ids(&queue), [get_hardware_ids(&queue)[filled as usize]]);
    }
}

#[test]
fn rule_3_marker_with_a_null_handler_is_skipped() {
    let gpu = Gpu::new();
    let queue = gpu.queue(64);
    queue.submit([Marker::new(None, [0; 6]).into(), create_dispatch(1)]);
    gpu.run();
    assert_eq!(get_hardware_ids(&queue), [(1, 0)]);
}

#[test]
fn rule_5_last_handler_registered_runs_first_and_all_get_the_applications_index() {
    let gpu = Gpu::new();
    let queue = gpu.queue(64);
    for digit in 1..=3 {
        queue.register(move |packets, index, writer| {
            assert_eq!(index, 0);
            writer.write(&[create_dispatch(get_tag(&packets[0]).unwrap() * 10 + digit)]);
        });
    }
    queue.submit([create_dispatch(9)]);
    gpu.run();
    assert_eq!(get_received_tags(&queue), [9321]);
}

#[test]
fn rule_6_batch_costs_one_doorbell() {
    let queue = Gpu::new().queue(512);
    queue.submit(create_dispatches(1..=300));
    assert_eq!(queue.doorbells(), 1);
}

#[test]
fn rule_7_handler_receives_single_packets_unless_batching_is_enabled() {
    for (handlers_take_batches, expected) in
        [(false, vec![(0, 1), (1, 1), (2, 1)]), (true, vec![(0, 3)])]
    {
        let queue = Gpu::new()
            .queue_with(QueueOptions { handlers_take_batches, ..QueueOptions::default() });
        let (sender, calls) = mpsc::channel();
        queue.register(move |packets, index, _| sender.send((index, packets.len())).unwrap());
        queue.submit(create_dispatches(1..=3));
        assert_eq!(Vec::from_iter(calls.try_iter()), expected);
    }
}

#[test]
fn rule_7_write_larger_than_the_ring_runs_while_its_handler_waits() {
    let gpu = Gpu::new();
    let (queue, done, waiter) = (gpu.queue(8), gpu.signal(1), gpu.clone());
    queue.register(move |_, _, writer| {
        writer.write(
            &[create_dispatches(1..50), vec![create_signalling_dispatch(50, done)]].concat(),
        );
        waiter.run();
        assert_eq!(waiter.value(done), 0);
    });
    queue.submit([create_dispatch(9)]);
    assert_eq!(get_received_tags(&queue).len(), 50);
}

#[test]
fn rule_8_backlog_stops_the_drain_even_within_a_batch() {
    let gpu = Gpu::new();
    let queue = gpu.queue(8);
    let (sender, calls) = mpsc::channel();
    queue.register(move |packets, index, writer| {
        sender.send(index).unwrap();
        writer.write(&[packets[0]; 100]);
    });
    queue.stall();
    queue.submit(create_dispatches(1..=16));
    gpu.run();
    assert_eq!(calls.try_iter().count(), 1);
    assert_eq!(queue.try_submit(&[create_dispatch(17)]), Err(Full));

    queue.resume();
    gpu.run();
    assert_eq!(get_received_tags(&queue), Vec::from_iter((1..=16).flat_map(|tag| [tag; 100])));
}

#[test]
fn rule_9_unknown_packet_faults_on_hardware() {
    let gpu = Gpu::new();
    let queue = gpu.queue(64);
    queue.submit([create_dispatch(1), Packet::from_bytes([0x42; 64])]);
    gpu.run();
    assert_eq!(queue.fault(), Some((1, Fault::PacketFormat)));
}

#[test]
fn rule_12_stalled_queue_schedules_no_job() {
    let gpu = Gpu::new();
    let queue = create_expanding_queue(&gpu, options_with_slots(8), 100);
    queue.stall();
    queue.submit([create_dispatch(9)]);
    let doorbells = queue.doorbells();
    gpu.advance(std::time::Duration::from_secs(3600));
    assert!(!gpu.step());
    assert_eq!(queue.doorbells(), doorbells);
}

#[test]
fn doorbells_from_a_handler_are_processed_after_it_returns() {
    let gpu = Gpu::new();
    let (queue, other) = (Arc::new(gpu.queue(4)), Arc::new(gpu.queue(4)));
    let handler_lock = Arc::new(Mutex::new(()));
    for handled in [&queue, &other] {
        let (queue, other, handler_lock) =
            (Arc::downgrade(&queue), Arc::downgrade(&other), handler_lock.clone());
        handled.register(move |packets, _, writer| {
            let _locked = handler_lock.try_lock().expect("no handler runs inside another");
            if get_tag(&packets[0]) == Some(1) {
                other.upgrade().unwrap().try_submit(&[create_dispatch(7)]).unwrap();
                queue
                    .upgrade()
                    .unwrap()
                    .try_submit(&[create_dispatch(5)])
                    .expect("the batch has left the full ring");
            }
            writer.write(packets);
        });
    }
    queue.submit(create_dispatches(1..=4));
    gpu.run();
    assert_eq!(
        (get_received_tags(&queue), get_received_tags(&other)),
        (vec![1, 2, 3, 4, 5], vec![7])
    );
}

#[test]
fn queue_continues_after_a_handler_unwinds() {
    let gpu = Gpu::new();
    let queue = gpu.queue(64);
    queue.register(|packets, index, writer| match index {
        1 => std::panic::resume_unwind(Box::new(())),
        _ => writer.write(packets),
    });
    assert!(catch_unwind(AssertUnwindSafe(|| queue.submit(create_dispatches(1..=3)))).is_err());
    gpu.run();
    assert_eq!(get_received_tags(&queue), [1, 3]);
}

#[test]
fn handler_may_destroy_its_own_queue() {
    let gpu = Gpu::new();
    let queue = Arc::new(gpu.queue(64));
    let (own_queue, (sender, calls)) = (Arc::downgrade(&queue), mpsc::channel());
    queue.register(move |_, index, _| {
        own_queue.upgrade().unwrap().destroy();
        sender.send(index).unwrap();
    });
    queue.submit(create_dispatches(1..=3));
    gpu.run();
    // The channel has closed, so the handler has been dropped.
    assert_eq!(Vec::from_iter(calls), [0]);
}

#[test]
fn inactive_queue_ignores_doorbells() {
    let queue = Gpu::new().queue(64);
    queue.inactivate();
    queue.submit([create_dispatch(1)]);
    assert_eq!((queue.read_index(), queue.doorbells()), (0, 0));
}

#[test]
fn concurrent_producers_preserve_per_producer_order() {
    const PACKETS_PER_PRODUCER: u64 = 5_000;
    let gpu = Gpu::new();
    let queue = gpu.queue(16);
    std::thread::scope(|threads| {
        for producer in 1..=4 {
            let (gpu, queue) = (&gpu, &queue);
            threads.spawn(move || {
                for number in 0..PACKETS_PER_PRODUCER {
                    while queue.try_submit(&[create_dispatch(producer << 32 | number)]).is_err() {
                        gpu.run();
                        std::thread::yield_now();
                    }
                }
            });
        }
    });
    gpu.run();
    for producer in 1..=4 {
        let own_tags = get_received_tags(&queue).into_iter().filter(|tag| tag >> 32 == producer);
        assert!(own_tags.eq((0..PACKETS_PER_PRODUCER).map(|number| producer << 32 | number)));
    }
}
