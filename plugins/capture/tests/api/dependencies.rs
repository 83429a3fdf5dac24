//! Signal dependencies in a replay: each wait is honoured, and none deadlocks.

use aqlhook::aql::{
    Barrier, BarrierValue, Condition, ExtendedDispatch, KernelDispatch, Packet, Signal,
};
use aqlhook::{Gate, Host, Info, Needs, Plugin, Queue, Result, Rewriter};
use aqlhook_test_support::capture::*;

const NONE: Signal = Signal::NONE;
/// An invalid handle: dereferencing it would crash the test.
const EVENT: Signal = Signal(0x40);

fn get_run_times(observed: &Observations, queue: u64, index: u64) -> std::ops::Range<u64> {
    observed.runs.iter().find(|run| (run.0, run.1) == (queue, index)).unwrap().2.clone()
}

fn create_wait_packets() -> [Packet; 4] {
    let extended = ExtendedDispatch { dependency_signal: EVENT, ..ExtendedDispatch::new(0x1000) };
    let below_one = BarrierValue::new(EVENT, Condition::LT, 1);
    [Barrier::all([EVENT]).into(), Barrier::any([EVENT]).into(), below_one.into(), extended.into()]
}

#[test]
fn each_wait_packet_blocks_its_queue_in_either_submission_order() {
    for (wait, is_wait_first) in
        create_wait_packets().into_iter().flat_map(|wait| [(wait, false), (wait, true)])
    {
        let mut builder = CaptureBuilder::new(2, 64);
        // The same handle in every round, as a program that resets its signal has.
        for round in 0..3 {
            let start = 10_000_000 * round;
            builder.time = start;
            let produce =
                |builder: &mut CaptureBuilder| builder.submit_timed(0, create_dispatch(EVENT));
            if !is_wait_first {
                produce(&mut builder);
            }
            builder.submit_timed(1, wait);
            builder.submit_untimed(1, create_dispatch(NONE));
            builder.time += 2_000_000;
            if is_wait_first {
                produce(&mut builder);
            }
            // Too early, so that only the dependency can put the kernel behind the producer.
            builder.complete(1, 2 * round, builder.time..builder.time);
            builder.complete(0, round, builder.time..start + 5_000_000);
        }
        let (observed, _) = replay(&builder.bytes);
        for round in 0..3 {
            let (producer, consumer) =
                (get_run_times(&observed, 0, round), get_run_times(&observed, 1, 2 * round + 1));
            assert_eq!(consumer.start, producer.end, "{wait} {is_wait_first} {round}");
        }
    }
}

#[test]
fn counter_wait_ends_with_its_last_producer() {
    let mut builder = CaptureBuilder::new(3, 64);
    builder.submit_timed(0, create_dispatch(EVENT));
    builder.submit_timed(1, create_dispatch(EVENT));
    builder.submit_timed(2, Barrier::all([EVENT]));
    builder.submit_untimed(2, create_dispatch(NONE));
    builder.complete(1, 0, 0..2_000_000);
    builder.complete(0, 0, 0..9_000_000);
    assert_eq!(get_run_times(&replay(&builder.bytes).0, 2, 1).start, 9_000_000);
}

#[test]
fn host_signal_is_set_at_the_recorded_time() {
    let at_least = BarrierValue::new(EVENT, Condition::GTE, 5);
    for wait in create_wait_packets().into_iter().chain([at_least.into()]) {
        let mut builder = CaptureBuilder::new(1, 64);
        builder.submit_timed(0, wait);
        builder.submit_untimed(0, create_dispatch(NONE));
        builder.complete(0, 0, 7_000_000..7_000_000);
        assert_eq!(get_run_times(&replay(&builder.bytes).0, 0, 1).start, 7_000_000, "{wait}");
    }
}

#[test]
fn host_signal_wait_ignores_later_reuse_of_the_signal() {
    let (mut builder, other) = (CaptureBuilder::new(2, 64), Signal(0x80));
    builder.submit_timed(0, Barrier::all([EVENT]));
    builder.submit_timed(0, create_dispatch(other));
    builder.time = 500;
    builder.submit_timed(1, Barrier::all([other]));
    builder.submit_timed(1, create_dispatch(EVENT));
    builder.complete(0, 0, 100..100);
    builder.complete(0, 1, 100..600);
    builder.complete(1, 0, 600..600);
    builder.complete(1, 1, 600..700);
    let (observed, _) = replay(&builder.bytes);
    assert_eq!(observed.runs, [(0, 1, 100..600), (1, 1, 600..700)]);
}

#[test]
fn deadlocked_capture_replays_to_completion() {
    let (mut builder, other) = (CaptureBuilder::new(3, 4), Signal(0x80));
    for (queue, awaited, completed) in [(0, EVENT, other), (1, other, EVENT), (2, Signal(8), NONE)]
    {
        builder.submit_timed(queue, Barrier::all([awaited]));
        builder.submit_timed(
            queue,
            BarrierValue { mask: 0, ..BarrierValue::new(awaited, Condition::EQ, 1) },
        );
        (0..30).for_each(|_| builder.submit_timed(queue, create_dispatch(completed)));
    }
    let (observed, outcome) = replay(&builder.bytes);
    assert_eq!((observed.runs.len(), outcome.unfinished, outcome.stopped.len()), (90, 90, 0));
}

#[test]
fn times_survive_completions_that_lag_by_many_rings() {
    let mut builder = CaptureBuilder::new(1, 4);
    (0..3000).for_each(|_| builder.submit_timed(0, create_dispatch(EVENT)));
    let runs = Vec::from_iter(
        (0..3000).map(|index| (0, index, 100 * index + 1..100 * index + 1 + index % 90)),
    );
    runs.iter().rev().for_each(|run| builder.complete(0, run.1, run.2.clone()));
    assert_eq!(replay(&builder.bytes).0.runs, runs);
}

#[test]
fn no_recorded_signal_or_argument_address_reaches_the_gpu() {
    let mut builder = CaptureBuilder::new(1, 64);
    create_wait_packets()
        .into_iter()
        .for_each(|wait| builder.submit_untimed(0, wait.with_completion_signal(EVENT)));
    builder.submit_untimed(
        0,
        KernelDispatch { kernarg_address: 0x7f00_0000_0008, ..create_dispatch(NONE) },
    );
    let (observed, _) = replay(&builder.bytes);
    let mut signals = observed
        .raw
        .iter()
        .flat_map(|packet| packet.dependencies().chain(packet.completion_signal()));
    assert!(signals.all(|signal| signal != EVENT));
    assert_eq!(observed.raw[4].launch().unwrap().kernarg_address(), 0x108);
}

#[test]
fn newer_gpu_packets_run_and_an_invalid_packet_stops_only_its_queue() {
    let mut builder = CaptureBuilder::new(2, 4);
    builder.submit_untimed(
        0,
        Packet::from_bytes(std::array::from_fn(|index| u8::from(index == 2) * 99)),
    );
    builder.submit_untimed(
        0,
        KernelDispatch { group_segment_size: 100 << 10, ..create_dispatch(NONE) },
    );
    builder.submit_untimed(1, KernelDispatch { setup: 0, ..create_dispatch(NONE) });
    (0..20).for_each(|_| builder.submit_untimed(1, create_dispatch(EVENT)));
    builder.submit_timed(0, Barrier::all([EVENT]));
    builder.submit_untimed(0, create_dispatch(NONE));
    let (observed, outcome) = replay(&builder.bytes);
    assert_eq!(
        observed.runs.iter().map(|run| (run.0, run.1)).collect::<Vec<_>>(),
        [(0, 1), (0, 3)]
    );
    let cause = "queue 1 stopped at packet 0: the launch's dimensions do not match its sizes";
    assert_eq!(outcome.stopped, [cause]);
}

/// Puts a kernel of its own before each dispatch, behind a gate that it opens if `OPENS`.
struct GatePlugin<const OPENS: bool>(Vec<Gate>);

impl<const OPENS: bool> Plugin for GatePlugin<OPENS> {
    const INFO: Info = Info::new("gatekeeper", "For tests").needs(Needs::COMPLETION);

    fn new(host: &Host) -> Result<Self> {
        host.tick_every(std::time::Duration::from_secs(5));
        Ok(Self(Vec::new()))
    }

    fn rewriter(&mut self, _: &Queue) -> Rewriter<Self> {
        Rewriter::new(|batch, out| {
            for launch in batch.dispatches() {
                out.forward(launch)
                    .insert_before(KernelDispatch {
                        grid_size: [9, 1, 1],
                        ..KernelDispatch::new(64)
                    })
                    .gate(|plugin: &mut Self, gate| plugin.0.push(gate));
            }
        })
    }

    fn tick(&mut self) -> Result {
        self.0.retain(|_| !OPENS);
        Ok(())
    }
}

#[test]
fn plugin_may_insert_kernels_and_a_closed_gate_times_out() {
    let mut builder = CaptureBuilder::new(1, 4);
    for number in 0..10 {
        builder.submit_timed(0, create_dispatch(NONE));
        builder.complete(0, number, 50 * number..50 * number + 50);
    }
    let (observed, _) = replay_after(&builder.bytes, |gpu| _ = gpu.load::<GatePlugin<true>>(""));
    let durations = Vec::from_iter(observed.runs.iter().map(|run| run.2.end - run.2.start));
    assert_eq!(durations, [1000, 50].repeat(10));
    let (_, outcome) = replay_after(&builder.bytes, |gpu| _ = gpu.load::<GatePlugin<false>>(""));
    assert_eq!(outcome.stopped, ["queue 0 is blocked by a plugin"]);
}

#[test]
fn queues_overlap_as_recorded_unless_serialized() {
    let mut builder = CaptureBuilder::new(2, 64);
    (0..2).for_each(|queue| builder.submit_timed(queue, create_dispatch(NONE)));
    (0..2).for_each(|queue| builder.complete(queue, 0, 100..400));
    let get_run_times =
        |observed: Observations| Vec::from_iter(observed.runs.into_iter().map(|run| run.2));
    assert_eq!(get_run_times(replay(&builder.bytes).0), [100..400, 100..400]);
    let serialize = |gpu: &aqlhook::sim::Gpu| _ = gpu.load::<aqlhook_serialize::Serialize>("");
    assert_eq!(get_run_times(replay_after(&builder.bytes, serialize).0), [100..400, 400..700]);
}
