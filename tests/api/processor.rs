//! The packet processor's clock, and the ordering guarantees of random scheduling (`unruly`).

use std::time::Duration;

use aqlhook::aql::{Barrier, KernelDispatch, Packet, Signal};
use aqlhook::sim::{Fault, Gpu, Queue, QueueOptions};

fn create_kernel_packet(completion_signal: Signal, barrier: bool) -> Packet {
    let packet = Packet::from(KernelDispatch { completion_signal, ..KernelDispatch::new(0x1000) });
    packet.with_header(packet.header().with_barrier(barrier))
}

fn create_unruly_queue(seed: u64, slots: u32) -> (Gpu, Queue) {
    let gpu = Gpu::new();
    let queue = gpu.queue_with(QueueOptions { slots, unruly: Some(seed), ..Default::default() });
    (gpu, queue)
}

/// Every fifth packet has the barrier bit, and every seventh is a barrier packet.
fn run_mixed_packets(seed: u64, slots: u32) -> Vec<std::ops::Range<u64>> {
    let (gpu, queue) = create_unruly_queue(seed, slots);
    let signals = Vec::from_fn(60, |_| gpu.signal(1));
    let packet = |(index, &completion_signal): (usize, &Signal)| match index % 7 {
        0 => Barrier { completion_signal, ..Barrier::new() }.into(),
        _ => create_kernel_packet(completion_signal, index % 5 == 0),
    };
    let packets: Vec<Packet> = signals.iter().enumerate().map(packet).collect();
    queue.submit(packets.clone());
    gpu.run();
    assert!(queue.received().iter().map(|received| received.packet).eq(packets), "seed {seed}");
    assert!(signals.iter().all(|&signal| gpu.value(signal) == 0), "seed {seed}");
    signals.iter().map(|&signal| gpu.times(signal)).collect()
}

#[test]
fn in_order_kernels_run_back_to_back() {
    let gpu = Gpu::new();
    let kernel_duration = Duration::from_nanos(700);
    let queue = gpu.queue_with(QueueOptions { kernel_duration, ..Default::default() });
    let signals = [gpu.signal(1), gpu.signal(1)];
    gpu.advance(Duration::from_nanos(100));
    queue.submit(signals.map(|signal| create_kernel_packet(signal, false)));
    gpu.run();
    assert_eq!(signals.map(|signal| gpu.times(signal)), [100..800, 800..1500]);
}

#[test]
fn random_scheduling_preserves_hsa_ordering() {
    for (seed, slots) in (0..300).zip([2, 4, 64].into_iter().cycle()) {
        let times = run_mixed_packets(seed, slots);
        for (index, later) in times.iter().enumerate() {
            for (earlier_index, earlier) in times[..index].iter().enumerate() {
                let must_wait = earlier_index % 7 == 0 || (index % 7 != 0 && index % 5 == 0);
                let earliest = if must_wait { earlier.end } else { earlier.start };
                assert!(later.start >= earliest, "seed {seed}: {index} overtook {earlier_index}");
            }
        }
    }
}

#[test]
fn random_scheduling_reorders_completions_deterministically() {
    assert!((0..5).any(|seed| !run_mixed_packets(seed, 64).is_sorted_by_key(|times| times.end)));
    assert_eq!(run_mixed_packets(1, 64), run_mixed_packets(1, 64));
    assert_ne!(run_mixed_packets(1, 64), run_mixed_packets(2, 64));
}

#[test]
fn invalid_packet_faults_after_earlier_packets_complete() {
    for seed in 0..50 {
        let (gpu, queue) = create_unruly_queue(seed, 64);
        let done = gpu.signal(2);
        queue.submit([
            create_kernel_packet(done, false),
            create_kernel_packet(done, false),
            KernelDispatch::new(0).into(),
        ]);
        gpu.run();
        assert_eq!((gpu.value(done), queue.fault()), (0, Some((2, Fault::NullKernel))));
    }
}
