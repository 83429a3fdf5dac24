//! A whole plugin: its options, the filter, events, ticks, commands and output.

use std::time::Duration;

use aqlhook::aql::{Barrier, KernelDispatch};
use aqlhook::sim::{Gpu, QueueOptions, Switch};
use aqlhook::{Event, Host, Info, Needs, Opt, Plugin, Queue, Result, Rewriter};
use aqlhook_test_support::packets::*;

/// Logs every callback. The command `log` returns and clears the entries.
struct RecordingPlugin {
    host: Host,
    log: Vec<String>,
    panics_in: Option<String>,
}

impl RecordingPlugin {
    fn record(&mut self, callback: &str, entry: String) {
        assert_ne!(self.panics_in.as_deref(), Some(callback));
        self.log.push(entry);
    }
}

impl Plugin for RecordingPlugin {
    const INFO: Info = Info::new("recorder", "For tests")
        .needs(Needs::OUTPUT)
        .needs(Needs::COMPLETION)
        .options(&[
            Opt::duration("period", "time between ticks").default("0s"),
            Opt::integer("byte", "must fit a byte").default("0"),
            Opt::text("panic", "the callback to panic in"),
        ]);

    fn new(host: &Host) -> Result<Self> {
        host.option::<u8>("byte")?;
        host.tick_every(host.option("period")?);
        let mut plugin =
            Self { host: host.clone(), log: Vec::new(), panics_in: host.option("panic")? };
        plugin.record("new", String::new());
        Ok(Self { log: Vec::new(), ..plugin })
    }

    fn rewriter(&mut self, _: &Queue) -> Rewriter<Self> {
        assert_ne!(self.panics_in.as_deref(), Some("rewriter"));
        Rewriter::new(|batch, out| {
            for packet in batch {
                out.forward(packet).on_complete(|plugin: &mut Self, done| {
                    plugin.record("completion", format!("#{}", done.index()))
                });
            }
        })
    }

    fn event(&mut self, event: Event<'_>) -> Result {
        let entry = match event {
            Event::QueueCreated(queue) => {
                format!("created {} on {}", queue.id(), queue.agent().index())
            }
            Event::QueueDestroyed(queue) => format!("destroyed {}", queue.id()),
            Event::QueueError { queue, status } => format!("error {status:#x} on {}", queue.id()),
            Event::MemoryFault { agent, address, .. } => {
                format!("fault at {address:#x} on {}", agent.name())
            }
            Event::GpuReset { agent, causes } => format!("reset {causes} on {}", agent.index()),
            other => format!("{other:?}"),
        };
        self.record("event", entry);
        Ok(())
    }

    fn tick(&mut self) -> Result {
        self.record("tick", "tick".into());
        Ok(())
    }

    fn command(&mut self, words: &[&str]) -> Result<String> {
        assert_ne!(self.panics_in.as_deref(), Some("command"));
        match words {
            ["log"] => return Ok(std::mem::take(&mut self.log).join(", ")),
            ["write", word] => writeln!(self.host.output(), "{word}"),
            ["count-finding"] => self.host.count_finding(),
            ["read", address] => {
                let mut value = [0u32];
                self.host.read_memory(address.parse()?, &mut value)?;
                return Ok(value[0].to_string());
            }
            _ => return Err("no such command".into()),
        }
        Ok(String::new())
    }

    fn finish(&mut self) -> Result {
        self.record("finish", "finished".into());
        writeln!(self.host.output(), "{}", self.log.join(", "));
        Ok(())
    }
}

fn log(gpu: &Gpu, plugin: &Switch) -> String {
    gpu.run();
    plugin.command("log").unwrap()
}

#[test]
fn events_and_completions_are_delivered_in_order() {
    let gpu = Gpu::new();
    let plugin = gpu.load::<RecordingPlugin>("").unwrap();
    let queue = gpu.queue_with(QueueOptions { agent: 1, ..QueueOptions::default() });
    queue.submit([create_dispatch(1), KernelDispatch::new(0).into()]);
    queue.step(2);
    gpu.raise_memory_fault(0xBAD);
    gpu.raise_gpu_reset_on(1, 2);
    drop(queue);
    assert_eq!(
        log(&gpu, &plugin),
        "created 1 on 1, #0, error 0x1010 on 1, fault at 0xbad on gfx90a, reset 2 on 1, destroyed 1"
    );
}

#[test]
fn filter_counts_dispatches_across_queues() {
    for (filter, expected) in [
        ("", "#0, #1, #2, #3, #4, #0, #1, #2"),
        ("skip=0", "#0, #1, #3, #4, #0, #1, #2"),
        ("skip=5", "#1, #2"),
        ("every=3", "#0, #4, #2"),
        ("skip=1,every=2,count=2", "#1, #4"),
        ("count=0", ""),
        ("agent=1", "#0, #1, #2"),
        ("agent=1,skip=1", "#1, #2"),
        ("kernel=unnamed,count=1", "#0"),
        ("kernel=gemm", ""),
    ] {
        let gpu = Gpu::new();
        let plugin = gpu.load::<RecordingPlugin>(filter).unwrap();
        let queues =
            [0, 1].map(|agent| gpu.queue_with(QueueOptions { agent, ..QueueOptions::default() }));
        log(&gpu, &plugin);
        queues[0].submit([
            create_dispatch(1),
            create_dispatch(2),
            Barrier::new().into(),
            create_dispatch(3),
            create_dispatch(4),
        ]);
        queues[1].submit(create_dispatches(5..=7));
        assert_eq!(log(&gpu, &plugin), expected, "{filter}");
        assert_eq!(
            [get_received_tags(&queues[0]), get_received_tags(&queues[1])].concat(),
            Vec::from_iter(1..=7)
        );
    }
}

#[test]
fn invalid_option_error_names_the_option() {
    for (options, expected) in [
        ("kernel=(", "option kernel: \"(\" is not a regular expression: unclosed group"),
        ("every=0", "option every: 0 is below 1"),
        ("period=soon", "option period: \"soon\" is not a time"),
        ("kernel=a{1,3}", "(quote a value that holds a comma)"),
        ("byte=256", "did not start: `byte=256` is out of range"),
        ("panic=new", "did not start: it panicked"),
    ] {
        let error = Gpu::new().load::<RecordingPlugin>(options).err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn ticks_follow_the_clock_and_coalesce() {
    let gpu = Gpu::new();
    let plugin = gpu.load::<RecordingPlugin>("period=1s").unwrap();
    for (millis, expected) in [(999, ""), (1, "tick"), (60_000, "tick")] {
        gpu.advance(Duration::from_millis(millis));
        assert_eq!(log(&gpu, &plugin), expected);
    }
}

#[test]
fn rejected_command_leaves_the_plugin_enabled() {
    let gpu = Gpu::new();
    let plugin = gpu.load::<RecordingPlugin>("").unwrap();
    let address = gpu.allocate(&[7u32, 8]);
    assert_eq!(plugin.command("unknown"), Err("no such command".into()));
    assert_eq!(plugin.command(&format!("read {}", address + 4)), Ok("8".into()));
    assert!(
        plugin
            .command(&format!("read {}", address + 6))
            .unwrap_err()
            .starts_with("cannot read 4 bytes")
    );
    plugin.command("count-finding").unwrap();
    assert_eq!((plugin.failure(), plugin.findings()), (None, 1));
}

#[test]
fn output_is_flushed_periodically_and_on_finish() {
    let (gpu, file) = (Gpu::new(), tempfile::NamedTempFile::new().unwrap());
    let plugin = gpu.load::<RecordingPlugin>(&format!("out={}", file.path().display())).unwrap();
    let read_output = || std::fs::read_to_string(&file).unwrap();
    plugin.command("write hello").unwrap();
    assert_eq!(read_output(), "");
    gpu.advance(Duration::from_millis(250));
    assert_eq!(read_output(), "hello\n");

    let queue = gpu.queue(64);
    queue.submit([create_dispatch(1)]);
    gpu.finish();
    assert_eq!(read_output(), "hello\ncreated 1 on 0, #0, finished\n");
}

#[test]
fn rule_11_panic_in_any_callback_disables_only_that_plugin() {
    for callback in ["rewriter", "completion", "event", "tick", "command", "finish"] {
        let gpu = Gpu::new();
        let faulty = gpu
            .load::<RecordingPlugin>(&format!("period=1s,out=/dev/null,panic={callback}"))
            .unwrap();
        let healthy = gpu.load::<RecordingPlugin>("out=/dev/null").unwrap();
        let (queue, done) = (gpu.queue(64), gpu.signal(2));
        queue.submit([create_signalling_dispatch(1, done)]);
        gpu.advance(Duration::from_secs(1));
        let _ = faulty.command("log");
        queue.submit([create_signalling_dispatch(2, done)]);
        assert_eq!(log(&gpu, &healthy), "created 1 on 0, #0, #1");
        gpu.finish();
        assert_eq!(
            (get_received_tags(&queue), gpu.value(done), healthy.failure()),
            (vec![1, 2], 0, None)
        );
        assert!(faulty.failure().unwrap().contains(callback), "{callback}");
    }
}

/// Writes each packet's origin and writer.
struct Tracer<const NEEDS_ORIGIN: bool>(Host);

impl<const NEEDS_ORIGIN: bool> Plugin for Tracer<NEEDS_ORIGIN> {
    const INFO: Info = Info::new("tracer", "For tests")
        .needs(Needs::OUTPUT)
        .needs(if NEEDS_ORIGIN { Needs::ORIGIN } else { Needs::OUTPUT });

    fn new(host: &Host) -> Result<Self> {
        Ok(Self(host.clone()))
    }

    fn rewriter(&mut self, _: &Queue) -> Rewriter<Self> {
        let output = self.0.output();
        Rewriter::new(move |batch, out| {
            for packet in batch {
                writeln!(
                    output,
                    "{} {} {:?}",
                    packet.origin().thread,
                    packet.origin().time,
                    packet.writer()
                );
                match packet.dispatch().map(|launch| launch.kernel_object()) {
                    Some(7) => _ = out.forward(packet).insert_after(Barrier::new()),
                    Some(8) => _ = packet.dispatch().unwrap().kernel(),
                    Some(9) => _ = out.forward(packet).on_complete(|_, _| {}),
                    _ => {}
                }
            }
        })
    }
}

#[test]
fn packet_origin_is_independent_of_the_draining_thread() {
    let (gpu, file) = (Gpu::new(), tempfile::NamedTempFile::new().unwrap());
    gpu.load::<Tracer<false>>("out=/dev/null").unwrap();
    gpu.load::<Tracer<true>>(&format!("out={}", file.path().display())).unwrap();
    let queue = gpu.queue(64);
    // SAFETY: `gettid` has no arguments and cannot fail.
    let get_thread_id = || unsafe { libc::gettid() };

    let unpublished_slot = queue.reserve().unwrap();
    gpu.advance(Duration::from_nanos(10));
    let other = std::thread::scope(|scope| {
        scope.spawn(|| (queue.submit(create_dispatches([2, 7])), get_thread_id()).1).join().unwrap()
    });
    gpu.advance(Duration::from_nanos(10));
    let index = unpublished_slot.index();
    unpublished_slot.publish(create_dispatch(1));
    queue.ring_for(index);
    queue.reserve_from_device().unwrap().publish(create_dispatch(3));
    queue.ring_from_device();
    gpu.run_workers();
    gpu.finish();

    let current = get_thread_id();
    let expected = format!(
        "{current} 20 None\n{other} 10 None\n{other} 10 None\n{other} 10 Some(\"tracer\")\n0 20 None\n"
    );
    assert_eq!(std::fs::read_to_string(&file).unwrap(), expected);
}

#[test]
fn packet_origin_keeps_its_thread_when_another_thread_rings_the_doorbell() {
    let (gpu, file) = (Gpu::new(), tempfile::NamedTempFile::new().unwrap());
    gpu.load::<Tracer<true>>(&format!("out={}", file.path().display())).unwrap();
    let queue = gpu.queue(64);
    // SAFETY: `gettid` has no arguments and cannot fail.
    let get_thread_id = || unsafe { libc::gettid() };

    queue.reserve().unwrap().publish(create_dispatch(1));
    let other = std::thread::scope(|scope| {
        scope.spawn(|| (queue.submit([create_dispatch(2)]), get_thread_id()).1).join().unwrap()
    });
    queue.ring_for(0);
    gpu.finish();
    let expected = format!("{} 0 None\n{other} 0 None\n", get_thread_id());
    assert_eq!(std::fs::read_to_string(&file).unwrap(), expected);
}

#[test]
fn using_an_undeclared_service_names_the_missing_need() {
    for (tag, missing) in [(8, "KERNELS"), (9, "COMPLETION")] {
        let gpu = Gpu::new();
        let plugin = gpu.load::<Tracer<false>>("out=/dev/null").unwrap();
        gpu.queue(64).submit([create_dispatch(tag)]);
        assert!(plugin.failure().unwrap().contains(missing));
    }
}
