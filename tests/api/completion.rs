//! Completions, gates and buffers.

use std::ops::Range;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use aqlhook::aql::{Barrier, FenceScope, Packet};
use aqlhook::sim::{Gpu, Queue, QueueOptions, marker};
use aqlhook::{BUFFER_BYTES_PER_QUEUE, Gate, Rewriter};
use aqlhook_test_support::packets::*;

#[derive(Debug, PartialEq)]
struct TimingRecord {
    tag: Option<u64>,
    id: u64,
    times: Range<u64>,
}

/// Adds a rewriter that times each dispatch whose tag satisfies `should_time`.
fn add_timing_rewriter(queue: &Queue, should_time: fn(u64) -> bool) -> Receiver<TimingRecord> {
    let (sender, reports) = channel();
    queue.add(Rewriter::new(move |batch, out| {
        for launch in batch.dispatches().filter(|launch| should_time(launch.kernel_object())) {
            let sender = sender.clone();
            out.forward(launch).on_complete(move |(), done| {
                sender
                    .send(TimingRecord {
                        tag: get_tag(done.packet()),
                        id: done.packet_id(),
                        times: done.start()..done.end(),
                    })
                    .unwrap();
            });
        }
    }));
    reports
}

fn collect_tags(reports: &Receiver<TimingRecord>) -> Vec<u64> {
    reports.try_iter().filter_map(|timed| timed.tag).collect()
}

/// Adds a rewriter that puts a gate before each dispatch.
fn add_gate_rewriter(queue: &Queue) -> (aqlhook::sim::Switch, Receiver<Gate>) {
    let (sender, gate_receiver) = channel();
    let switch = queue.add(Rewriter::new(move |batch, out| {
        for launch in batch.dispatches() {
            let sender = sender.clone();
            out.forward(launch).gate(move |(), gate| sender.send(gate).unwrap());
        }
    }));
    (switch, gate_receiver)
}

#[test]
fn plugins_share_one_signal_and_one_measurement() {
    let gpu = Gpu::new();
    let queue = gpu.queue_with(QueueOptions {
        kernel_duration: Duration::from_micros(7),
        ..QueueOptions::default()
    });
    let (first, second) =
        (add_timing_rewriter(&queue, |_| true), add_timing_rewriter(&queue, |_| true));
    queue.submit(create_dispatches([1, 2]));
    assert_eq!(queue.step(2), 2);
    assert_eq!(first.try_recv().ok(), None, "no callback runs on the launching thread");

    gpu.run();
    let expected = [
        TimingRecord { tag: Some(1), id: 0, times: 0..7000 },
        TimingRecord { tag: Some(2), id: 1, times: 7000..14_000 },
    ];
    assert_eq!(Vec::from_iter(first.try_iter()), expected);
    assert_eq!(Vec::from_iter(second.try_iter()), expected);
    assert_eq!(queue.received().len(), 2);
}

fn collect_times(reports: &Receiver<TimingRecord>) -> Vec<(u64, Range<u64>)> {
    reports.try_iter().map(|timed| (timed.tag.unwrap(), timed.times)).collect()
}

fn with_barrier_bit(packet: Packet) -> Packet {
    packet.with_header(packet.header().with_barrier(true))
}

#[test]
fn mutually_dependent_timed_kernels_complete() {
    for (is_shared, unruly) in [(false, None), (true, None), (false, Some(1)), (true, Some(2))] {
        let gpu = Gpu::new();
        let queue = gpu.queue_with(QueueOptions { unruly, ..QueueOptions::default() });
        let signals = if is_shared { [gpu.signal(2); 2] } else { [gpu.signal(1), gpu.signal(1)] };
        let reports = add_timing_rewriter(&queue, |_| true);
        queue.set_rendezvous(&[1, 2]);
        queue.submit([create_signalling_dispatch(1, signals[0])]);
        gpu.run();
        assert_eq!((get_received_tags(&queue), collect_tags(&reports)), (vec![1], vec![]));

        queue.submit([create_signalling_dispatch(2, signals[1])]);
        gpu.run();
        assert_eq!(signals.map(|signal| gpu.value(signal)), [0, 0]);
        assert_eq!((queue.received().len(), collect_tags(&reports).len()), (2, 2));
    }
}

#[test]
fn timestamps_survive_signal_reuse_or_destruction_before_a_poll() {
    let gpu = Gpu::new();
    let (queue, done) = (gpu.queue(64), gpu.signal(1));
    let reports = add_timing_rewriter(&queue, |tag| tag != 2);
    for tag in 1..=4 {
        gpu.store(done, 1);
        queue.submit([create_signalling_dispatch(tag, done)]);
        queue.step(1);
        assert_eq!((gpu.value(done), gpu.dispatch_times(done)), (0, (tag - 1) * 1000..tag * 1000));
    }
    gpu.destroy_signal(done);
    gpu.run();
    assert_eq!(collect_times(&reports), [(1, 0..1000), (3, 2000..3000), (4, 3000..4000)]);
    assert!(
        queue.received().iter().all(|received| received.packet.completion_signal() == Some(done))
    );
}

#[test]
fn shared_signal_is_decremented_once_per_kernel_before_the_next_barrier_bit() {
    let gpu = Gpu::new();
    let (queue, shared, last) = (gpu.queue(64), gpu.signal(5), gpu.signal(1));
    let reports = add_timing_rewriter(&queue, |_| true);
    queue.submit([create_signalling_dispatch(1, shared), create_signalling_dispatch(2, shared)]);
    queue.submit([marker(3), with_barrier_bit(create_signalling_dispatch(3, last))]);
    // No worker runs here.
    queue.step(u64::MAX);
    assert_eq!((gpu.value(shared), gpu.value(last)), (3, 0));
    assert_eq!((gpu.dispatch_times(shared), get_reported_ids(&queue)), (1000..2000, vec![(3, 4)]));

    queue.submit([create_signalling_dispatch(4, shared)]);
    gpu.run();
    assert_eq!((gpu.value(shared), gpu.dispatch_times(shared)), (2, 3000..4000));
    let expected = [(1, 0..1000), (2, 1000..2000), (3, 2000..3000), (4, 3000..4000)];
    assert_eq!(collect_times(&reports), expected);
}

#[test]
fn counting_signal_yields_per_kernel_timestamps() {
    for is_second_timed in [true, false] {
        let gpu = Gpu::new();
        let (queue, counter) = (gpu.queue(64), gpu.signal(0));
        let reports =
            add_timing_rewriter(&queue, if is_second_timed { |_| true } else { |tag| tag != 2 });
        for tag in 1..=3 {
            gpu.store(counter, tag as i64);
            queue.submit([with_barrier_bit(create_signalling_dispatch(tag, counter))]);
        }
        gpu.run();
        let mut expected = vec![(1, 0..1000), (2, 1000..2000), (3, 2000..3000)];
        expected.retain(|(tag, _)| is_second_timed || *tag != 2);
        assert_eq!((collect_times(&reports), gpu.value(counter)), (expected, 0));
    }
}

#[test]
fn trailing_barrier_does_not_overwrite_timestamps() {
    for seed in 0..20 {
        let gpu = Gpu::new();
        let queue = gpu.queue_with(QueueOptions { unruly: Some(seed), ..QueueOptions::default() });
        let (sender, reports) = channel();
        queue.add(Rewriter::new(move |batch, out| {
            for packet in batch {
                let sender = sender.clone();
                out.forward(packet)
                    .before_resume(move |(), done| sender.send(done.duration()).unwrap());
            }
        }));
        // More than the pool has records, so that each must be recycled.
        for tag in 1..=200 {
            queue.submit([create_dispatch(tag)]);
            queue.step(u64::MAX);
            gpu.run();
            assert!(reports.try_recv().unwrap() >= Duration::from_micros(1), "seed {seed}");
        }
    }
}

#[test]
fn random_scheduling_preserves_barrier_bit_ordering() {
    for seed in 0..200 {
        let gpu = Gpu::new();
        let queue = gpu.queue_with(QueueOptions {
            slots: 2 << (seed % 4),
            unruly: Some(seed),
            ..QueueOptions::default()
        });
        let reports = add_timing_rewriter(&queue, |tag| tag % 3 != 0);
        let signals: Vec<_> = (1..=40).map(|_| gpu.signal(1)).collect();
        let has_barrier_bit = |index: usize| index % 5 == 4;
        let mut packets = signals.iter().enumerate().map(|(index, &signal)| {
            let packet = create_signalling_dispatch(index as u64 + 1, signal);
            packet.with_header(packet.header().with_barrier(has_barrier_bit(index)))
        });
        while gpu.value(signals[39]) > 0 {
            queue
                .reserve()
                .into_iter()
                .for_each(|slot| slot.publish(packets.next().unwrap_or(Barrier::new().into())));
            queue.ring();
            if !gpu.step() {
                gpu.run();
            }
            let is_done = |index: usize| gpu.value(signals[index]) == 0;
            assert!(
                (0..40)
                    .filter(|&index| has_barrier_bit(index) && is_done(index))
                    .all(|index| (0..index).all(is_done)),
                "seed {seed}"
            );
        }
        gpu.run();
        let mut timed = collect_tags(&reports);
        timed.sort_unstable();
        assert_eq!(timed, Vec::from_iter((1..=40).filter(|tag| tag % 3 != 0)), "seed {seed}");
        assert!(signals.iter().all(|&signal| gpu.value(signal) == 0), "seed {seed}");
    }
}

#[test]
fn blocked_queue_does_not_delay_other_queues() {
    let gpu = Gpu::new();
    let (waiting, running, later) = (gpu.queue(4), gpu.queue(4), gpu.signal(1));
    let (waiting_reports, running_reports) =
        (add_timing_rewriter(&waiting, |_| true), add_timing_rewriter(&running, |_| true));
    waiting.submit([Barrier::all([later]).into(), create_dispatch(1)]);
    running.submit(create_dispatches(1..=100));
    gpu.run();
    assert_eq!(
        (collect_tags(&waiting_reports).len(), collect_tags(&running_reports).len()),
        (0, 100)
    );

    running.submit([create_signalling_dispatch(101, later)]);
    gpu.run();
    assert_eq!(collect_tags(&waiting_reports), [1]);
}

#[test]
fn rule_8_signal_pool_exhaustion_applies_backpressure_and_recovers() {
    let gpu = Gpu::new();
    let queue = gpu.queue(4);
    let reports = add_timing_rewriter(&queue, |_| true);
    let mut next = 1;
    // No worker runs here, so no signal returns to the pool.
    while queue.try_submit(&[marker(next), create_dispatch(next)]).is_ok() {
        queue.step(u64::MAX);
        next += 1;
    }
    assert_eq!(get_received_tags(&queue).len(), 8);
    gpu.run();
    assert_eq!(collect_tags(&reports), Vec::from_iter(1..next));
    assert_eq!(get_reported_ids(&queue), get_hardware_ids(&queue));
}

#[test]
fn completion_callback_tracks_replacements_by_later_plugins() {
    let gpu = Gpu::new();
    let queue = gpu.queue(64);
    let reports = add_timing_rewriter(&queue, |_| true);
    queue.add(Rewriter::new(|batch, out| {
        for launch in batch.dispatches() {
            out.replace(launch, &create_dispatches(10..10 + launch.index()));
        }
    }));
    queue.submit(create_dispatches([1, 2, 3]));
    gpu.run();
    assert_eq!(
        Vec::from_iter(reports.try_iter().map(|timed| timed.tag)),
        [None, Some(10), Some(11)]
    );
}

#[test]
fn before_resume_runs_ahead_of_the_application_and_of_later_packets() {
    for slots in [2, 64] {
        let gpu = Gpu::new();
        let (queue, done, later) = (gpu.queue(slots), gpu.signal(1), gpu.signal(1));
        let (device, (sender, reports)) = (gpu.clone(), channel());
        queue.add(Rewriter::new(move |batch, out| {
            for launch in batch.dispatches().filter(|launch| launch.index() == 0) {
                let (device, sender) = (device.clone(), sender.clone());
                out.forward(launch).before_resume(move |(), completed| {
                    device.run();
                    sender
                        .send((completed.duration(), device.value(done), device.value(later)))
                        .unwrap();
                });
            }
        }));
        queue.submit([create_signalling_dispatch(1, done), create_signalling_dispatch(2, later)]);
        gpu.run();
        assert_eq!(reports.try_recv(), Ok((Duration::from_micros(1), 1, 1)));
        assert_eq!((gpu.value(done), gpu.value(later), gpu.dispatch_times(done)), (0, 0, 0..1000));
        assert_eq!(queue.received()[0].packet.header().release(), FenceScope::System);
    }
}

#[test]
fn rule_11_callback_panic_does_not_block_the_application() {
    let gpu = Gpu::new();
    let (queue, done) = (gpu.queue(64), gpu.signal(2));
    let faulty = queue.add(Rewriter::new(|batch, out| {
        batch
            .into_iter()
            .for_each(|packet| _ = out.forward(packet).before_resume(|(), _| panic!("too late")));
    }));
    queue.submit([create_signalling_dispatch(1, done), create_signalling_dispatch(2, done)]);
    gpu.run();
    assert_eq!(
        (get_received_tags(&queue), gpu.value(done), faulty.failure()),
        (vec![1, 2], 0, Some("it panicked: too late"))
    );
}

#[test]
fn gate_blocks_its_packet_until_opened() {
    let gpu = Gpu::new();
    let queue = gpu.queue(8);
    let (_, gate_receiver) = add_gate_rewriter(&queue);
    queue.submit(create_dispatches(1..=8));
    for passed in 0..8 {
        gpu.run();
        let mut gates = Vec::from_iter(gate_receiver.try_iter());
        assert_eq!((gates.len(), get_received_tags(&queue).len()), (1, passed));
        gates.remove(0).open();
    }
    gpu.run();
    assert_eq!(get_received_tags(&queue), Vec::from_iter(1..=8));
}

#[test]
fn rule_11_pausing_or_removing_a_plugin_opens_its_gates() {
    for should_remove in [false, true] {
        let gpu = Gpu::new();
        let queue = gpu.queue(64);
        let (switch, _never_opened) = add_gate_rewriter(&queue);
        queue.submit(create_dispatches([1, 2]));
        gpu.run();
        assert_eq!(get_received_tags(&queue), [0u64; 0]);
        if should_remove {
            switch.remove()
        } else {
            switch.set_enabled(false)
        }
        gpu.run();
        assert_eq!(get_received_tags(&queue), [1, 2]);
    }
}

#[test]
fn destroying_a_queue_delivers_what_has_completed_and_drops_the_rest() {
    let gpu = Gpu::new();
    let queue = gpu.queue(64);
    let reports = add_timing_rewriter(&queue, |_| true);
    queue.submit(create_dispatches(1..=5));
    queue.step(2);
    queue.destroy();
    gpu.run();
    // Iterating ends, so every sender has been dropped.
    assert_eq!(Vec::from_iter(reports.iter().filter_map(|timed| timed.tag)), [1, 2]);
}

/// Passes each dispatch a buffer as its kernarg segment, and sends its first two bytes on
/// completion.
fn add_buffer_rewriter(queue: &Queue, size: usize) -> Receiver<[u8; 2]> {
    let (sender, reports) = channel();
    let rewriter = Rewriter::new(move |batch, out| {
        for launch in batch.dispatches() {
            let address = out.buffer(launch, size, |bytes| {
                assert_eq!((bytes.len(), bytes[0], bytes[1]), (size, 0, 0));
                bytes[0] = launch.kernel_object() as u8;
            });
            let sender = sender.clone();
            out.edit(launch, launch.with_kernarg_address(address)).on_complete(move |(), done| {
                sender.send(*done.buffer(address).first_chunk().unwrap()).unwrap()
            });
        }
    });
    queue.add(rewriter.with_buffers(size));
    reports
}

fn get_kernarg_address(packet: &Packet) -> u64 {
    packet.launch().unwrap().kernarg_address()
}

#[test]
fn buffer_is_zeroed_and_reused_after_completion() {
    let gpu = Gpu::new();
    let queue = gpu.queue(64);
    let reports = add_buffer_rewriter(&queue, 100);
    for tag in 1..=2 {
        queue.submit([create_dispatch(tag)]);
        queue.step(1);
        gpu.write(get_kernarg_address(&queue.received()[0].packet) + 1, &[9u8]);
        gpu.run();
        assert_eq!(reports.try_recv(), Ok([tag as u8, 9]));
    }
    assert!(get_kernarg_address(&queue.received()[1].packet).is_multiple_of(64));
}

#[test]
fn rule_8_buffer_exhaustion_stalls_only_its_own_queue() {
    let gpu = Gpu::new();
    let (stalled, other) = (gpu.queue(64), gpu.queue(64));
    let (reports, other_reports) = (
        add_buffer_rewriter(&stalled, BUFFER_BYTES_PER_QUEUE / 4),
        add_buffer_rewriter(&other, 64),
    );
    stalled.stall();
    stalled.submit(create_dispatches(1..=10));
    other.submit([create_dispatch(1)]);
    gpu.run();
    assert_eq!((stalled.step(u64::MAX), other_reports.try_iter().count()), (4, 1));

    stalled.resume();
    gpu.run();
    assert_eq!(Vec::from_iter(reports.try_iter().map(|bytes| bytes[0])), Vec::from_iter(1..=10));
}

#[test]
fn exceeding_the_declared_buffer_size_disables_the_plugin() {
    let gpu = Gpu::new();
    let queue = gpu.queue(64);
    let oversized = Rewriter::new(|batch, out| {
        batch.into_iter().for_each(|packet| (0..2).for_each(|_| _ = out.buffer(packet, 40, |_| {})))
    });
    let oversized = queue.add(oversized.with_buffers(64));
    queue.submit([create_dispatch(1)]);
    gpu.run();
    assert_eq!(queue.received()[0].packet, create_dispatch(1));
    assert!(
        oversized
            .failure()
            .unwrap()
            .contains("80 bytes of buffers with one packet; its rewriter declares 64")
    );
}

#[test]
fn replacement_packets_with_a_buffer_acquire_at_system_scope() {
    let gpu = Gpu::new();
    let queue = gpu.queue(64);
    let rewriter = Rewriter::new(|batch, out| {
        for packet in batch {
            out.buffer(packet, 8, |bytes| bytes[0] = 1);
            out.replace(packet, &[create_dispatch(2), create_dispatch(3)]);
        }
    });
    queue.add(rewriter.with_buffers(8));
    queue.submit([create_dispatch(1)]);
    gpu.run();
    let acquires = queue.received().into_iter().map(|received| received.packet.header().acquire());
    assert_eq!(Vec::from_iter(acquires), [FenceScope::System; 2]);
}

#[test]
fn missing_timestamps_yield_an_empty_range_at_the_current_time() {
    let gpu = Gpu::new();
    let queue = gpu.queue(4);
    let reports = add_timing_rewriter(&queue, |_| true);
    gpu.advance(Duration::from_secs(1));
    // More dispatches than the pool has signals, so that signals are reused.
    for tag in 1..=20 {
        queue.submit([create_dispatch(tag)]);
        queue.step_timed(|_, packet| {
            assert_eq!(gpu.times(packet.completion_signal().unwrap()).end, 0);
            Some(if tag < 20 { tag * 10..tag * 10 + 5 } else { 0..0 })
        });
        gpu.run();
    }
    let times = reports.try_iter().last().unwrap().times;
    assert!(times.start >= 1_000_000_000 && times.is_empty(), "{times:?}");
}
