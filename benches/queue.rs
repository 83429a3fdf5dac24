//! The launching thread's time for each packet, through the Rust interface.
//!
//! The simulator does not run during the timed section, and drains the queue between rounds.

use std::hint::black_box;
use std::time::{Duration, Instant};

use aqlhook::Rewriter;
use aqlhook::aql::{Barrier, KernelDispatch, Packet};
use aqlhook::sim::{Gpu, Queue, QueueOptions};
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};

/// HIP's ring size.
const SLOTS: u32 = 16_384;
/// Small enough that a chain may triple it and still fit the ring.
const PACKETS_PER_ROUND: u64 = 4096;

/// Builds a plugin's library, so that it is called as a user's would be.
fn build_pass_through_library() -> String {
    format!("'{}'", aqlhook_test_support::artifacts::get_example_library("pass_through").display())
}

fn create_edit_rewriter() -> Rewriter {
    Rewriter::new(|batch, out| {
        batch.dispatches().for_each(|launch| _ = out.edit(launch, launch.with_kernel_object(2)))
    })
}

fn create_marker_rewriter() -> Rewriter {
    Rewriter::new(|batch, out| {
        batch.into_iter().for_each(|packet| {
            _ = out.forward(packet).marker(|placement| _ = black_box(placement.packet_id()))
        });
    })
}

fn create_barrier_rewriter() -> Rewriter {
    Rewriter::new(|batch, out| {
        for packet in batch {
            let bracketed =
                out.forward(packet).insert_before(Barrier::new()).insert_after(Barrier::new());
            bracketed.marker(|placement| _ = black_box(placement.packet_id()));
        }
    })
}

fn create_completion_rewriter() -> Rewriter {
    Rewriter::new(|batch, out| {
        batch.into_iter().for_each(|packet| {
            _ = out.forward(packet).on_complete(|(), done| _ = black_box(done.duration()))
        });
    })
}

fn create_buffer_rewriter() -> Rewriter {
    let rewriter = Rewriter::new(|batch, out| {
        for launch in batch.dispatches() {
            let address = out.buffer(launch, 4096, |bytes| bytes[0] = 1);
            out.edit(launch, launch.with_kernarg_address(address));
        }
    });
    rewriter.with_buffers(4096)
}

fn time_submissions(gpu: &Gpu, queue: &Queue, batch: &[Packet], mut batches: u64) -> Duration {
    let mut total = Duration::ZERO;
    while batches > 0 {
        let round = batches.min(PACKETS_PER_ROUND / batch.len() as u64);
        let start = Instant::now();
        for _ in 0..round {
            queue.try_submit(batch).expect("a round fits the ring");
        }
        total += start.elapsed();
        batches -= round;
        gpu.run();
    }
    total
}

fn bench_chains(criterion: &mut Criterion) {
    let library = build_pass_through_library();
    // Each with how many copies of the loaded plugin come first.
    type Added = Option<fn() -> Rewriter>;
    let chains: [(&str, usize, Added); 8] = [
        ("empty", 0, None),
        ("loaded pass-through", 1, None),
        ("4 loaded pass-throughs", 4, None),
        ("edit", 0, Some(create_edit_rewriter)),
        ("marker", 0, Some(create_marker_rewriter)),
        ("marker and 2 barriers", 0, Some(create_barrier_rewriter)),
        ("completion", 0, Some(create_completion_rewriter)),
        ("4 KiB buffer", 0, Some(create_buffer_rewriter)),
    ];
    let mut group = criterion.benchmark_group("submit");
    for batch_size in [1, 256] {
        group.throughput(Throughput::Elements(batch_size as u64));
        let batch = vec![Packet::from(KernelDispatch::new(1)); batch_size];
        for (name, loaded, added) in chains {
            let gpu = Gpu::new();
            (0..loaded).for_each(|_| _ = gpu.load_library(&library).unwrap());
            let queue = gpu.queue(SLOTS);
            queue.set_recording(false);
            if let Some(rewriter) = added {
                queue.add(rewriter());
            }
            group.bench_function(BenchmarkId::new(name, batch_size), |bencher| {
                bencher.iter_custom(|batches| time_submissions(&gpu, &queue, &batch, batches));
            });
            assert_eq!(queue.fault(), None);
        }
    }
}

/// From submission to completion, which bounds how fast tests and replays can go.
fn bench_simulator(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("simulator");
    group.throughput(Throughput::Elements(PACKETS_PER_ROUND));
    let round = vec![Packet::from(KernelDispatch::new(1)); PACKETS_PER_ROUND as usize];
    for (name, unruly) in [("orderly", None), ("unruly", Some(1))] {
        let gpu = Gpu::new();
        let queue = gpu.queue_with(QueueOptions { slots: SLOTS, unruly, ..Default::default() });
        queue.set_recording(false);
        group.bench_function(name, |bencher| {
            bencher.iter(|| {
                queue.try_submit(&round).expect("a round fits the ring");
                gpu.run();
            });
        });
        assert_eq!(queue.fault(), None);
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(1));
    targets = bench_chains, bench_simulator
}
criterion_main!(benches);
