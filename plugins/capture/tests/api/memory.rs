//! A launch under `capture` allocates nothing, and a replay's memory does not grow with the file.

use aqlhook::aql::{Barrier, Packet, Signal};
use aqlhook::sim::{Gpu, Parameter};
use aqlhook_capture::{Capture, Replay};
use aqlhook_test_support::allocator;
use aqlhook_test_support::capture::*;

#[test]
fn launch_does_not_allocate_after_warmup() {
    let gpu = Gpu::new();
    gpu.load::<Capture>("out=/dev/null").unwrap();
    let launch = gpu.define("fill", &[Parameter::pointer("out")]).dispatch((0u64,));
    let (queue, ready) = (gpu.queue(256), gpu.signal(0));
    let batch = [Packet::from(launch), Barrier::all([ready]).into()].repeat(40);
    let count_round_allocations = || {
        let before = allocator::get_allocation_count();
        queue.try_submit(&batch).unwrap();
        let allocations = allocator::get_allocation_count() - before;
        gpu.run();
        allocations
    };
    let rounds = Vec::from_fn(100, |_| count_round_allocations());
    assert!(rounds[0] > 0, "the counter works");
    assert_eq!(rounds[5..], [0; 95]);
}

#[test]
fn replay_memory_is_independent_of_packet_count() {
    let measure_peak = |rounds: u64| {
        let mut builder = CaptureBuilder::new(2, 64);
        for round in 0..rounds {
            let signal = Signal(64 + 64 * (round % 32));
            builder.submit_timed(0, create_dispatch(signal));
            builder.submit_timed(1, Barrier::all([signal]));
            (0..2).for_each(|queue| builder.complete(queue, round, round..round + 1));
        }
        allocator::measure_peak_bytes(|| {
            let replay = Replay::prepare(&builder.bytes[..]).unwrap();
            assert_eq!(replay.play(&builder.bytes[..]).unwrap().finish().dispatches, rounds);
        })
    };
    let (short, long) = (measure_peak(2_000), measure_peak(20_000));
    assert!(short > 0 && long <= short + short / 10, "{short} {long}");
}
