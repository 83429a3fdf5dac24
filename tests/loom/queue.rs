//! Loom models of the shipped queue, on rings of two and four slots.

use std::sync::Arc;

use aqlhook::Rewriter;
use aqlhook::sim::{Queue, QueueOptions, marker};
use aqlhook_test_support::loom_models::*;
use aqlhook_test_support::packets::*;
use loom::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

#[test]
fn concurrent_producers_lose_no_doorbell() {
    check_queue_model(4, options_with_slots(4), |gpu, queue| {
        let rewritten = Arc::new(RaceCheckedCounter::default());
        let in_rewriter = Arc::clone(&rewritten);
        queue.add(Rewriter::new(move |batch, _| _ = in_rewriter.add(batch.len() as u64)));
        let other = spawn_with_queue(queue, |queue| submit_dispatch(queue, 3));
        submit_dispatch(queue, 1);
        submit_dispatch(queue, 2);
        other.join().unwrap();

        assert_eq!(rewritten.add(0), 3, "no packet waits for a further doorbell");
        gpu.run();
        assert!(
            [[1, 2, 3], [1, 3, 2], [3, 1, 2]].iter().any(|order| get_received_tags(queue) == order)
        );
    });
}

#[test]
fn shadow_slot_is_reused_only_after_the_drain_has_read_it() {
    check_queue_model(3, options_with_slots(2), |gpu, queue| {
        create_dispatches([1, 2])
            .into_iter()
            .for_each(|packet| queue.reserve().unwrap().publish(packet));
        let drain = spawn_with_queue(queue, Queue::ring);
        let was_submitted = queue.try_submit(&[create_dispatch(3)]).is_ok();
        drain.join().unwrap();

        gpu.run();
        assert_eq!(get_received_tags(queue), Vec::from_iter(1..=2 + u64::from(was_submitted)));
    });
}

#[test]
fn refill_races_a_doorbell() {
    check_queue_model(3, options_with_slots(4), |gpu, queue| {
        queue.submit(create_dispatches(1..=4));
        let device = gpu.clone();
        let worker = spawn_with_queue(queue, move |queue| {
            queue.step(4);
            device.run_workers();
        });
        submit_dispatch(queue, 5);
        worker.join().unwrap();

        gpu.run();
        assert_eq!(get_received_tags(queue), [1, 2, 3, 4, 5]);
    });
}

#[test]
fn refill_races_a_handler_that_is_still_writing() {
    check_queue_model(3, options_with_slots(2), |gpu, queue| {
        queue.register(|_, _, writer| {
            (1..=3).for_each(|tag| writer.write(&[marker(tag), create_dispatch(tag)]))
        });
        let device = gpu.clone();
        let worker = spawn_with_queue(queue, move |queue| {
            queue.step(2);
            device.run_workers();
        });
        submit_dispatch(queue, 9);
        worker.join().unwrap();

        gpu.run();
        assert_eq!(get_received_tags(queue), [1, 2, 3]);
        assert_eq!(get_reported_ids(queue), get_hardware_ids(queue));
    });
}

#[test]
fn marker_fires_before_hardware_can_see_its_packet() {
    check_queue_model(4, QueueOptions { eager: true, ..options_with_slots(4) }, |_, queue| {
        let reported = Arc::new([AtomicU64::new(u64::MAX), AtomicU64::new(u64::MAX)]);
        let in_rewriter = Arc::clone(&reported);
        queue.add(Rewriter::new(move |batch, out| {
            for packet in batch {
                let (reported, index) = (Arc::clone(&in_rewriter), packet.index() as usize);
                out.forward(packet)
                    .marker(move |placement| reported[index].store(placement.packet_id(), Relaxed));
            }
        }));
        let hardware = spawn_with_queue(queue, move |queue| {
            for id in 0..queue.step(2) {
                assert_eq!(reported[id as usize].load(Relaxed), id);
            }
        });
        queue.submit(create_dispatches([1, 2]));
        hardware.join().unwrap();
    });
}

fn create_tag_incrementer() -> Rewriter {
    Rewriter::new(|batch, out| {
        batch
            .dispatches()
            .for_each(|launch| _ = out.edit(launch, create_dispatch(launch.kernel_object() + 10)))
    })
}

#[test]
fn rewriter_added_during_a_drain_gets_every_later_packet() {
    check_queue_model(4, options_with_slots(4), |gpu, queue| {
        let drain = spawn_with_queue(queue, |queue| submit_dispatch(queue, 1));
        let slot = queue.reserve().unwrap();
        queue.add(create_tag_incrementer());
        slot.publish(create_dispatch(2));
        queue.ring();
        drain.join().unwrap();

        gpu.run();
        let mut tags = get_received_tags(queue);
        tags.sort_unstable();
        assert!(tags == [1, 12] || tags == [11, 12], "{tags:?}");
    });
}

#[test]
fn rewriter_removed_during_a_drain_gets_no_later_packet() {
    check_queue_model(3, options_with_slots(4), |gpu, queue| {
        let switch = queue.add(create_tag_incrementer());
        let drain = spawn_with_queue(queue, |queue| submit_dispatch(queue, 1));
        switch.remove();
        submit_dispatch(queue, 2);
        drain.join().unwrap();

        gpu.run();
        let mut tags = get_received_tags(queue);
        tags.sort_unstable();
        assert!(tags == [1, 2] || tags == [2, 11], "{tags:?}");
    });
}

#[test]
fn destroy_waits_for_a_drain() {
    check_queue_model(4, options_with_slots(4), |_, queue| {
        let (handlers_data, is_freed) =
            (Arc::new(RaceCheckedCounter::default()), Arc::new(AtomicBool::new(false)));
        let in_handler = (Arc::clone(&handlers_data), Arc::clone(&is_freed));
        queue.register(move |packets, _, writer| {
            writer.write(packets);
            assert!(!in_handler.1.load(Relaxed), "a handler ran after destroy had returned");
            in_handler.0.add(1);
        });
        let drain = spawn_with_queue(queue, |queue| queue.submit(create_dispatches([1, 2])));
        queue.destroy();
        is_freed.store(true, Relaxed);
        handlers_data.add(0);
        drain.join().unwrap();
    });
}

#[test]
fn destroy_waits_for_a_refill() {
    check_queue_model(4, options_with_slots(2), |gpu, queue| {
        let markers_data = Arc::new(RaceCheckedCounter::default());
        let in_rewriter = Arc::clone(&markers_data);
        queue.add(Rewriter::new(move |batch, out| {
            for packet in batch {
                let in_marker = Arc::clone(&in_rewriter);
                out.forward(packet).marker(move |_| _ = in_marker.add(1));
            }
        }));
        queue.submit(create_dispatches([1, 2]));
        queue.step(2);
        let worker = spawn_worker(gpu);
        queue.destroy();
        let (fired, doorbells) = (markers_data.add(0), queue.doorbells());
        worker.join().unwrap();
        assert_eq!((markers_data.add(0), queue.doorbells()), (fired, doorbells));
    });
}

/// Adds a rewriter that counts completions in a race-checked counter.
fn add_completion_counter(queue: &Queue, before_resume: bool) -> Arc<RaceCheckedCounter> {
    let completions = Arc::new(RaceCheckedCounter::default());
    let in_rewriter = Arc::clone(&completions);
    queue.add(Rewriter::new(move |batch, out| {
        for packet in batch {
            let completions = Arc::clone(&in_rewriter);
            let count = move |(): &mut (), done: &aqlhook::Completion| {
                assert_eq!(done.duration().as_micros(), 1);
                completions.add(1);
            };
            if before_resume {
                out.forward(packet).before_resume(count)
            } else {
                out.forward(packet).on_complete(count)
            };
        }
    }));
    completions
}

#[test]
fn launch_races_the_end_of_polling() {
    check_queue_model(2, options_with_slots(4), |gpu, queue| {
        let completions = add_completion_counter(queue, false);
        submit_dispatch(queue, 1);
        // So that one poll is all that is left to run: any other job would hide a missing poll.
        gpu.run_workers();
        queue.step(1);
        let launcher = spawn_with_queue(queue, |queue| submit_dispatch(queue, 2));
        gpu.run();
        launcher.join().unwrap();

        gpu.run();
        assert_eq!(completions.add(0), 2);
    });
}

#[test]
fn completion_callback_races_hardware_and_reads_valid_timestamps() {
    check_queue_model(2, options_with_slots(4), |gpu, queue| {
        let (completions, done) = (add_completion_counter(queue, false), gpu.signal(1));
        queue.try_submit(&[create_signalling_dispatch(1, done)]).unwrap();
        let worker = spawn_worker(gpu);
        queue.step(2);
        assert_eq!((gpu.value(done), gpu.dispatch_times(done)), (0, 0..1000));
        worker.join().unwrap();

        gpu.run();
        assert_eq!(completions.add(0), 1);
    });
}

#[test]
fn reuse_of_a_signal_races_the_poll_that_reads_its_times() {
    check_queue_model(2, options_with_slots(4), |gpu, queue| {
        let (completions, done) = (add_completion_counter(queue, false), gpu.signal(1));
        queue.try_submit(&[create_signalling_dispatch(1, done)]).unwrap();
        queue.step(1);
        let worker = spawn_worker(gpu);
        gpu.store(done, 1);
        queue.try_submit(&[create_signalling_dispatch(2, done)]).unwrap();
        queue.step(1);
        worker.join().unwrap();

        gpu.run();
        assert_eq!((completions.add(0), gpu.value(done)), (2, 0));
    });
}

#[test]
fn deferred_decrement_happens_exactly_once() {
    check_queue_model(2, options_with_slots(4), |gpu, queue| {
        let (completions, shared) = (add_completion_counter(queue, false), gpu.signal(5));
        queue.try_submit(&[create_signalling_dispatch(1, shared)]).unwrap();
        queue.step(1);
        let worker = spawn_worker(gpu);
        let ordered =
            create_dispatch(2).with_header(create_dispatch(2).header().with_barrier(true));
        queue.try_submit(&[ordered]).unwrap();
        queue.step(2);
        assert_eq!(gpu.value(shared), 4);
        worker.join().unwrap();

        gpu.run();
        assert_eq!((completions.add(0), gpu.value(shared)), (2, 4));
    });
}

#[test]
fn application_resumes_after_the_callback() {
    check_queue_model(2, options_with_slots(8), |gpu, queue| {
        let (completions, done) = (add_completion_counter(queue, true), gpu.signal(1));
        queue.try_submit(&[create_signalling_dispatch(1, done)]).unwrap();
        queue.step(2);
        let device = gpu.clone();
        let application = spawn_with_queue(queue, move |queue| {
            queue.step(2);
            if device.value(done) == 0 {
                assert_eq!(completions.add(0), 1);
            }
        });
        gpu.run_workers();
        application.join().unwrap();

        gpu.run();
        assert_eq!(gpu.value(done), 0);
    });
}

#[test]
fn freed_buffer_resumes_the_batch_that_waits_for_it() {
    check_queue_model(2, options_with_slots(4), |gpu, queue| {
        let rewriter = Rewriter::new(|batch, out| {
            batch.into_iter().for_each(|packet| _ = out.buffer(packet, 1, |_| {}))
        });
        queue.add(rewriter.with_buffers(aqlhook::BUFFER_BYTES_PER_QUEUE));
        submit_dispatch(queue, 1);
        queue.step(1);
        let worker = spawn_worker(gpu);
        submit_dispatch(queue, 2);
        worker.join().unwrap();

        gpu.run();
        assert_eq!(get_received_tags(queue), [1, 2]);
    });
}

#[test]
fn semaphore_waits_for_packets_that_another_thread_is_forwarding() {
    check_queue_model(2, options_with_slots(4), |_, queue| {
        queue.reserve().unwrap().publish(create_dispatch(1));
        let drain = spawn_with_queue(queue, Queue::ring);
        assert!(queue.wait_until_forwarded());
        assert_eq!(queue.step(1), 1);
        drain.join().unwrap();
    });
}
