//! The launching thread's time for a swapped dispatch with a 4 KiB probe, and for a traced one.
//!
//! The simulator is paused during each timed round, and processes the packets between rounds.

use std::time::{Duration, Instant};

use aqlhook::Plugin;
use aqlhook::sim::{self, Gpu, Parameter};
use criterion::{Bencher, Criterion, criterion_group, criterion_main};

/// Small enough that the buffer pool is never exhausted.
const DISPATCHES_A_ROUND: u64 = 1024;

fn launch<P: Plugin>(bencher: &mut Bencher) {
    let gpu = Gpu::new();
    let plugin = gpu.load::<P>("out=/dev/null").unwrap();
    let queue = gpu.queue(16_384);
    queue.set_recording(false);
    let [x, y, probe] = ["x", "y", "probe"].map(Parameter::pointer);
    let all = [x, y, Parameter::value::<f32>("a"), probe];
    let code = sim::code_object([("saxpy", &all[..3]), ("__amd_crk_saxpyPv", &all)]);
    let packet = gpu.load_code_object(code).kernel("saxpy").dispatch((1u64, 2u64, 3f32)).into();
    let round = |count: u64| {
        let start = Instant::now();
        (0..count).for_each(|_| queue.try_submit(&[packet]).expect("a round fits the ring"));
        let time = start.elapsed();
        gpu.run();
        time
    };
    round(DISPATCHES_A_ROUND);
    bencher.iter_custom(|count| {
        let starts = (0..count).step_by(DISPATCHES_A_ROUND as usize);
        starts.map(|start| round((count - start).min(DISPATCHES_A_ROUND))).sum()
    });
    assert_eq!(plugin.failure(), None);
    assert!(!plugin.command("report").is_ok_and(|report| report.contains("not swapped")));
}

fn dispatches(criterion: &mut Criterion) {
    criterion.bench_function("traced", launch::<aqlhook_trace::Trace>);
    criterion.bench_function("swapped", launch::<aqlhook_instrument::Instrument>);
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(1));
    targets = dispatches
}
criterion_main!(benches);
