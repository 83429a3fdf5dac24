//! The reports of the `watchdog` plugin, and the cases that produce none.

use std::time::Duration;

use aqlhook::aql::{Barrier, BarrierValue, Condition, KernelDispatch, Packet, Signal};
use aqlhook::sim::{self, Gpu, LoadedKernel, Parameter, Queue, QueueOptions, Switch};
use aqlhook::{Host, Info, Needs, Plugin, Rewriter};
use aqlhook_watchdog::Watchdog;
use tempfile::NamedTempFile;

struct Fixture {
    gpu: Gpu,
    switch: Switch,
    scale: LoadedKernel,
    output: NamedTempFile,
}

impl Fixture {
    fn new(options: &str) -> Self {
        Self::with_gpu(Gpu::new(), options)
    }

    fn with_gpu(gpu: Gpu, options: &str) -> Self {
        let output = NamedTempFile::new().unwrap();
        let options = format!("out={},{options}", output.path().display());
        let switch = gpu.load::<Watchdog>(&options).unwrap();
        let scale = gpu.define("scale", &[Parameter::pointer("x"), Parameter::value::<i32>("n")]);
        Self { gpu, switch, scale, output }
    }

    /// A launch as HIP writes it: with the barrier bit and no signal.
    fn scale(&self, n: i32) -> Packet {
        let launch = self.scale.dispatch((0x7000_0000u64, n));
        KernelDispatch { header: launch.header.with_barrier(true), ..launch }.into()
    }

    /// Advances the clock by `seconds` in steps of one second, and returns the whole output.
    fn advance_and_read(&self, seconds: u32) -> String {
        (0..seconds).for_each(|_| self.gpu.advance(Duration::from_secs(1)));
        assert_eq!(self.switch.failure(), None);
        let text = std::fs::read_to_string(self.output.path()).unwrap();
        text.replace(&format!(" (process {})", std::process::id()), "")
    }

    fn create_stalled_queue(&self, slots: u32) -> Queue {
        let queue = self.gpu.queue(slots);
        queue.stall();
        queue
    }
}

/// The lines under a heading.
fn extract_section(report: &str, heading: &str) -> String {
    let lines = report.lines().skip_while(|line| *line != format!("  {heading}:")).skip(1);
    lines.take_while(|line| line.starts_with("    ")).flat_map(|line| [line.trim(), "\n"]).collect()
}

#[test]
fn plugin_obeys_the_queue_rules() {
    sim::check::<Watchdog>("");
    sim::check::<Watchdog>("timeout=10ms,context=0");
    sim::check::<Watchdog>("timeout=10ms,every=3");
}

#[test]
fn stall_and_recovery_are_each_reported_once() {
    let fixture = Fixture::new("context=1");
    let (queue, done) = (fixture.create_stalled_queue(64), fixture.gpu.signal(1));
    let packets = [0, 1, 2, 3, 4].map(|n| fixture.scale(n));
    queue.submit([packets[0], packets[1].with_completion_signal(done)]);
    queue.submit(packets[2..].to_vec());
    queue.step(2);
    assert_eq!(fixture.advance_and_read(29), "");

    let launch = |n: usize| packets[n].launch().unwrap();
    let report = format!(
        "watchdog: no progress for 30s
queue 1 on GPU 0: read index 2, write index 5
  known to have completed:
    packet 1: scale
  may be running:
    packet 2: scale
      at the read index: it has started, or is the next to start
      {}
      arguments: x=0x70000000, n=2
  not known to have started:
    packet 3: scale
      {}
      arguments: x=0x70000000, n=3
    1 not shown
Arguments are read now. Those of a kernel that has in fact completed may have been overwritten.
",
        launch(2),
        launch(3)
    );
    assert_eq!(fixture.advance_and_read(3), report);
    assert_eq!(fixture.advance_and_read(100), report);

    queue.step(1);
    let later = fixture.advance_and_read(40).split_off(report.len());
    assert!(later.starts_with("watchdog: queue 1 resumed after 132.0s\nwatchdog: no"), "{later}");
    assert_eq!(fixture.switch.findings(), 2);
}

#[test]
fn hardware_gets_the_programs_packets_with_one_counting_signal() {
    let fixture = Fixture::new("");
    let (queue, own_signal) = (fixture.gpu.queue(8), fixture.gpu.signal(1));
    let unordered = Packet::from(fixture.scale.dispatch((0u64, 2)));
    let ordered = fixture.scale(1);
    let signalled = unordered.with_completion_signal(own_signal);
    queue.submit([ordered, unordered, signalled, Barrier::new().into()]);
    fixture.gpu.run();
    let received = Vec::from_iter(queue.received().iter().map(|received| received.packet));
    let counter = received[0].completion_signal().unwrap();
    let [first, second, last] = [ordered, unordered, Barrier::new().into()]
        .map(|packet| packet.with_completion_signal(counter));
    assert!(counter.is_some());
    assert_eq!(received, [first, second, signalled, last]);
}

/// Requests the times of every dispatch, as `trace` does.
struct Timer(Vec<Duration>);

impl Plugin for Timer {
    const INFO: Info = Info::new("timer", "For tests").needs(Needs::COMPLETION);

    fn new(_: &Host) -> aqlhook::Result<Self> {
        Ok(Self(Vec::new()))
    }

    fn rewriter(&mut self, _: &aqlhook::Queue) -> Rewriter<Self> {
        Rewriter::new(|batch, out| {
            for dispatch in batch.dispatches() {
                out.forward(dispatch)
                    .on_complete(|plugin: &mut Self, done| plugin.0.push(done.duration()));
            }
        })
    }

    fn command(&mut self, _: &[&str]) -> aqlhook::Result<String> {
        Ok(format!("{:?}", self.0))
    }
}

#[derive(Clone, Copy, Debug)]
enum TimerPosition {
    Absent,
    BeforeWatchdog,
    AfterWatchdog,
}

fn start_with_timer(position: TimerPosition) -> (Fixture, Option<Switch>) {
    let gpu = Gpu::new();
    let load_timer = |gpu: &Gpu| gpu.load::<Timer>("").unwrap();
    let before = matches!(position, TimerPosition::BeforeWatchdog).then(|| load_timer(&gpu));
    let fixture = Fixture::with_gpu(gpu, "timeout=5s");
    let after = matches!(position, TimerPosition::AfterWatchdog).then(|| load_timer(&fixture.gpu));
    (fixture, before.or(after))
}

#[test]
fn hung_last_kernel_without_a_signal_is_reported() {
    use TimerPosition::*;
    for position in [Absent, BeforeWatchdog, AfterWatchdog] {
        let mut empty_ring_count = 0;
        for seed in 0..40 {
            let (fixture, _timer) = start_with_timer(position);
            let queue =
                fixture.gpu.queue_with(QueueOptions { unruly: Some(seed), ..Default::default() });
            queue.submit([fixture.scale(6), fixture.scale(7)]);
            assert_eq!(fixture.advance_and_read(10), "");
            // The second may start and leave the ring before the first completes.
            queue.stall();
            queue.submit([fixture.scale(8), fixture.scale.dispatch((0u64, 9)).into()]);
            queue.step(1);
            let report = fixture.advance_and_read(10);
            assert!(report.starts_with("watchdog: no progress for 5s\n"), "{position:?}: {report}");
            assert_eq!(fixture.switch.findings(), 1);
            if report.contains("read index 4, write index 4") {
                empty_ring_count += 1;
                let running = extract_section(&report, "may be running");
                assert!(
                    running.starts_with("packet 2: scale\nlaunched; of the 2 such"),
                    "{report}"
                );
                assert!(running.ends_with("n=9\n"), "{report}");
            }

            queue.resume();
            assert!(
                fixture.advance_and_read(20)[report.len()..]
                    .starts_with("watchdog: queue 1 resumed")
            );
            assert!(fixture.switch.command("report").unwrap().ends_with(", idle\n"));
        }
        assert!(empty_ring_count > 0, "{position:?}");
    }
}

#[test]
fn another_plugin_gets_each_kernels_own_times() {
    for position in [TimerPosition::BeforeWatchdog, TimerPosition::AfterWatchdog] {
        let (fixture, timer) = start_with_timer(position);
        let queue = fixture.gpu.queue(8);
        let define = |micros| fixture.gpu.define("k", &[]).takes(Duration::from_micros(micros));
        queue.submit([3, 5, 7].map(|micros| define(micros).dispatch(())));
        fixture.gpu.run();
        assert_eq!(timer.unwrap().command("times").unwrap(), "[3µs, 5µs, 7µs]");
        assert_eq!(queue.received().len(), 3);
    }
}

#[test]
fn process_suspension_is_not_a_stall() {
    let fixture = Fixture::new("timeout=5s");
    let queue = fixture.create_stalled_queue(64);
    queue.submit([fixture.scale(1)]);
    assert_eq!(fixture.advance_and_read(3), "");
    (0..20).for_each(|_| fixture.gpu.stop_process_for(Duration::from_secs(60)));
    assert_eq!(fixture.advance_and_read(1), "");
    assert!(fixture.advance_and_read(3).starts_with("watchdog: no progress for 5s\n"));
}

#[test]
fn unloaded_kernel_keeps_its_name() {
    let fixture = Fixture::new("");
    let (queue, unloaded) = (fixture.gpu.queue(64), fixture.gpu.define("gone\x1b", &[]));
    queue.submit([unloaded.dispatch(())]);
    fixture.gpu.run();
    unloaded.unload();
    queue.stall();
    queue.submit([fixture.scale(1)]);
    assert_eq!(
        extract_section(&fixture.advance_and_read(35), "known to have completed"),
        "packet 0: gone\\u{1b}\n"
    );
}

#[test]
fn idle_and_slow_queues_are_not_reported() {
    let fixture = Fixture::new("timeout=5s");
    let [unused, unsignalled, reused, lagging, inactive] = [(); 5].map(|()| fixture.gpu.queue(64));
    let [again, done, destroyed] = [(); 3].map(|()| fixture.gpu.signal(1));
    unsignalled.submit([fixture.scale(1).with_completion_signal(destroyed), fixture.scale(2)]);
    reused.submit([fixture.scale(1).with_completion_signal(again)]);
    lagging.hold_read_index(true);
    lagging.submit([fixture.scale(1), fixture.scale(2).with_completion_signal(done)]);
    inactive.submit([fixture.scale(1)]);
    inactive.inactivate();
    fixture.advance_and_read(1);
    fixture.gpu.store(again, 1);
    fixture.gpu.destroy_signal(destroyed);

    let slow = fixture.create_stalled_queue(64);
    slow.submit((0..10).map(|n| fixture.scale(n)));
    while slow.step(1) == 1 {
        assert_eq!(fixture.advance_and_read(4), "");
    }
    // Idle time does not count toward the next kernel's timeout.
    assert_eq!(fixture.advance_and_read(60), "");
    unused.stall();
    unused.submit([fixture.scale(1)]);
    assert_eq!(fixture.advance_and_read(4), "");
}

/// An unruly queue whose only kernel has left the ring and has not completed.
fn create_empty_ring_fixture(seed: u64) -> Option<(Fixture, Queue)> {
    let fixture = Fixture::new("timeout=5s");
    let queue = fixture.gpu.queue_with(QueueOptions { unruly: Some(seed), ..Default::default() });
    let done = fixture.gpu.signal(1);
    let launches = [fixture.scale(7), fixture.scale.dispatch((0u64, 8)).into()];
    queue.submit([launches[0].with_completion_signal(done), launches[1]]);
    queue.stall();
    queue.step(1);
    let report = fixture.switch.command("report").unwrap();
    (fixture.gpu.value(done) == 1 && report.contains("read index 2")).then_some((fixture, queue))
}

#[test]
fn kernel_below_the_read_index_with_a_pending_signal_is_reported() {
    let (fixture, queue) = (0..200).find_map(create_empty_ring_fixture).unwrap();
    let report = fixture.advance_and_read(10);
    assert!(report.starts_with("watchdog: possibly no progress for 5s\n"), "{report}");
    let running = extract_section(&report, "may be running");
    assert!(running.starts_with("packet 0: scale\nlaunched, and its signal 0x"), "{report}");
    assert!(running.ends_with("n=7\n"), "{report}");
    assert_eq!(extract_section(&report, "known to have completed"), "packet 1: scale\n");
    assert_eq!(fixture.switch.findings(), 0);

    queue.submit([Barrier::after_earlier_packets()]);
    assert_eq!(fixture.advance_and_read(10), report, "it is still the same stall");
}

#[test]
fn running_kernel_is_never_reported_complete_under_random_scheduling() {
    for seed in 0..30 {
        let fixture = Fixture::new("context=100");
        let queue =
            fixture.gpu.queue_with(QueueOptions { unruly: Some(seed), ..Default::default() });
        let (ended, have_ended) = std::sync::mpsc::channel();
        let kernel = fixture.gpu.define("k", &[Parameter::value::<u64>("id")]);
        let kernel = kernel.runs(move |call| ended.send(call.argument::<u64>("id")).unwrap());
        queue.submit((0..30u64).map(|id| {
            let launch = kernel.dispatch((id,));
            let completion_signal = if id % 4 == 1 { fixture.gpu.signal(1) } else { Signal::NONE };
            let header = launch.header.with_barrier(id % 7 == 0);
            KernelDispatch { header, completion_signal, ..launch }
        }));
        let mut ended = Vec::new();
        while queue.step(1) == 1 {
            ended.extend(have_ended.try_iter().map(|id| format!("packet {id}: k")));
            let report = fixture.switch.command("report").unwrap();
            let completed = extract_section(&report, "known to have completed");
            assert!(completed.lines().all(|line| ended.contains(&line.into())), "{seed}: {report}");
        }
        assert_eq!((ended.len(), fixture.advance_and_read(40)), (30, String::new()));
    }
}

#[test]
fn stalled_kernel_is_identified_after_ring_wraparound_and_insertions() {
    let fixture = Fixture::new("");
    let queue = fixture.gpu.queue(2048);
    queue.add(Rewriter::new(|batch, out| {
        for input in batch.into_iter().filter(|input| input.index() % 100 == 0) {
            out.forward(input).insert_before(Barrier::after_earlier_packets());
        }
    }));
    let completion_signal = fixture.gpu.signal(1);
    fixture.gpu.destroy_signal(completion_signal);
    let filler =
        KernelDispatch { completion_signal, ..fixture.gpu.define("filler", &[]).dispatch(()) };
    queue.submit(vec![filler; 5000]);
    fixture.gpu.run();
    queue.stall();
    queue.submit([fixture.scale(42)]);
    queue.step(1);
    for _ in 0..3 {
        queue.submit(vec![filler; 2000]);
    }
    let id = queue.received().last().unwrap().id + 1;
    let running = extract_section(&fixture.advance_and_read(35), "may be running");
    assert!(
        running.contains(&format!("packet {id} (the program's 5000): scale\nat the read index")),
        "{running}"
    );
    // Earlier kernels with unknown completion must not displace the stalled one from the report.
    let (_, rest) = running.split_once("n=42\n").unwrap();
    let not_shown: usize = rest.strip_suffix(" not shown\n").unwrap().parse().unwrap();
    assert!((1024..2048).contains(&not_shown), "{running}");
}

#[test]
fn blocked_barrier_report_names_its_signal_and_producer() {
    let fixture = Fixture::new("timeout=5s");
    let [first, second, third] = [(); 3].map(|()| fixture.gpu.queue(64));
    let [a, b, met, host_signal] = [1, 1, 0, 3].map(|value| fixture.gpu.signal(value));
    first.submit([Barrier::all([met, a]).into(), fixture.scale(1).with_completion_signal(b)]);
    second.submit([Barrier::any([b]).into(), fixture.scale(2).with_completion_signal(a)]);
    third.submit([BarrierValue::new(host_signal, Condition::GTE, 4)]);
    let report = fixture.advance_and_read(20);
    assert_eq!(report.matches("watchdog:").count(), 1, "{report}");
    let waits =
        Vec::from_iter(report.lines().filter_map(|line| line.trim().strip_prefix("waits for ")));
    assert_eq!(
        waits,
        [
            format!("signal {a}, which is 1; queue 2 completes it with packet 1: scale"),
            format!("signal {b}, which is 1; queue 1 completes it with packet 1: scale"),
            format!(
                "signal {host_signal}, which is 3; no packet that the watchdog has seen completes it, \
                 so the host, a copy or a kernel must"
            ),
        ]
    );
}

#[test]
fn waiting_for_a_progressing_queue_is_not_a_stall() {
    let fixture = Fixture::new("timeout=5s");
    let (last, middle, busy) =
        (fixture.gpu.queue(64), fixture.gpu.queue(64), fixture.create_stalled_queue(64));
    let (a, b) = (fixture.gpu.signal(1), fixture.gpu.signal(1));
    busy.submit((0..10).map(|n| fixture.scale(n)));
    busy.submit([fixture.scale(10).with_completion_signal(a)]);
    middle.submit([Barrier { completion_signal: b, ..Barrier::all([a]) }]);
    last.submit([Barrier::all([b])]);
    for _ in 0..8 {
        assert_eq!(fixture.advance_and_read(3), "");
        busy.step(1);
    }
    assert_eq!(fixture.advance_and_read(10).matches("on GPU 0").count(), 3);
}

#[test]
fn memory_fault_lists_that_gpus_kernels_and_the_nearest_pointer() {
    let fixture = Fixture::new("");
    let (near, _idle) = (fixture.create_stalled_queue(64), fixture.gpu.queue(64));
    let far = fixture.gpu.queue_with(QueueOptions { agent: 1, ..Default::default() });
    far.stall();
    far.submit([fixture.scale(1)]);
    let copy =
        fixture.gpu.define("copy\x1b[2J\n", &[Parameter::pointer("a"), Parameter::pointer("b")]);
    near.submit([copy.dispatch((0x1000u64, 0x5000u64))]);
    copy.unload();
    fixture.gpu.raise_memory_fault(0x7000);
    let report = fixture.advance_and_read(1);
    assert!(report.starts_with("watchdog: memory fault on GPU 0 at 0x7000: page not present\n"));
    let running = extract_section(&report, "may be running");
    assert!(running.starts_with("packet 0: copy\\u{1b}[2J\\n\n"), "{report}");
    let end = "its code object has been unloaded\narguments: a=0x1000, b=0x5000\n\
               the fault is 0x2000 bytes past where argument 2 points\n";
    assert!(running.ends_with(end), "{report}");
    assert!(report.contains("queue 2 on GPU 0: read index 0, write index 0, idle\n"), "{report}");
    assert!(!report.contains("GPU 1"), "{report}");
    assert_eq!(fixture.switch.findings(), 1);
}

#[test]
fn reset_lists_that_gpus_kernels_and_is_no_stall_afterwards() {
    let fixture = Fixture::new("timeout=5s");
    let (hung, idle) = (fixture.create_stalled_queue(64), fixture.create_stalled_queue(64));
    let _other_gpu = fixture.gpu.queue_with(QueueOptions { agent: 1, ..Default::default() });
    hung.submit([fixture.scale(7)]);
    fixture.gpu.raise_gpu_reset();
    let report = fixture.advance_and_read(1);
    assert!(report.starts_with("watchdog: the driver has reset GPU 0: GPU hang\n"), "{report}");
    assert!(extract_section(&report, "may be running").ends_with("n=7\n"), "{report}");
    assert!(!report.contains("GPU 1"), "{report}");
    idle.submit([fixture.scale(8)]);
    assert_eq!((fixture.advance_and_read(20), fixture.switch.findings()), (report, 1));
}

#[test]
fn queue_error_names_the_packet_and_is_no_stall_afterwards() {
    let fixture = Fixture::new("");
    let queue = fixture.gpu.queue(64);
    let bad = KernelDispatch { setup: 0, kernarg_address: 8, ..fixture.scale.dispatch((0u64, 0)) };
    queue.submit([bad]);
    let report = fixture.advance_and_read(100);
    let title =
        "watchdog: queue 1 has stopped: a dispatch has invalid dimensions (HSA status 0x100d)";
    assert!(report.starts_with(title) && report.matches("watchdog:").count() == 1, "{report}");
    assert!(
        extract_section(&report, "may be running")
            .ends_with("arguments: the host cannot read 0x8\n")
    );
}

#[test]
fn paused_plugin_is_silent_and_later_reports_unseen_packets() {
    let fixture = Fixture::new("timeout=5s");
    let queue = fixture.create_stalled_queue(64);
    fixture.switch.set_enabled(false);
    queue.submit([fixture.scale(1)]);
    assert_eq!(fixture.advance_and_read(20), "");
    fixture.switch.set_enabled(true);
    assert!(
        fixture.advance_and_read(10).contains("packet 0 is next, and the watchdog has not seen it")
    );
}

#[test]
fn destroyed_queue_history_is_cleared_before_reuse() {
    let fixture = Fixture::new("timeout=0");
    fixture.create_stalled_queue(64).submit([fixture.scale(1), fixture.scale(2)]);
    fixture.advance_and_read(1);
    let queue = fixture.create_stalled_queue(64);
    queue.submit([fixture.scale(3)]);
    assert_eq!(fixture.advance_and_read(100), "");
    let report = fixture.switch.command("Report").unwrap();
    assert_eq!((report.matches("queue ").count(), report.matches(" n=").count()), (1, 1));
    assert!(extract_section(&report, "may be running").ends_with("n=3\n"), "{report}");
    assert_eq!(fixture.switch.command("dump").unwrap_err(), "the only command is `report`");
}
