//! A plugin sees in a replay what it would have seen in the program.

use std::time::Duration;

use aqlhook::aql::{Barrier, KernelDispatch, Packet, Signal};
use aqlhook::sim::{self, AgentOptions, Gpu, Parameter, QueueOptions};
use aqlhook_capture::{Capture, Reader, Record, Replay};
use aqlhook_test_support::capture::*;

/// Runs `program` under the plugin and an `ObserverPlugin`.
fn record_capture(options: &str, program: impl FnOnce(&Gpu)) -> (Vec<u8>, Observations) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let other = AgentOptions { name: "gfx942".into(), compute_units: 304, ..Default::default() };
    let gpu = Gpu::with_agents(&[AgentOptions::default(), other]);
    let plugin =
        gpu.load::<Capture>(&format!("out='{}',{options}", file.path().display())).unwrap();
    gpu.load::<ObserverPlugin>("").unwrap();
    program(&gpu);
    gpu.finish();
    assert_eq!(plugin.failure(), None);
    (std::fs::read(file).unwrap(), OBSERVATIONS.take())
}

fn count_packets(file: &[u8]) -> usize {
    let mut reader = Reader::new(file).unwrap();
    std::iter::from_fn(|| {
        reader.read().unwrap().map(|record| matches!(record, Record::Packet { .. }))
    })
    .filter(|&is_packet| is_packet)
    .count()
}

#[test]
fn plugin_obeys_the_queue_rules() {
    sim::check::<Capture>("");
}

#[test]
fn agents_origins_kernels_arguments_times_and_events_round_trip() {
    let (file, mut live) = record_capture("", |gpu| {
        let parameters = [Parameter::pointer("out"), Parameter::value::<f32>("factor")];
        let queues = [(4, 0), (64, 1)].map(|(slots, agent)| {
            let id = Some(40 + u64::from(agent));
            gpu.queue_with(QueueOptions { slots, agent, id, ..Default::default() })
        });
        // Each load gets the addresses of the one before.
        for (name, micros) in [("_Z5scalePff", 30), ("other\x1b[2J", 7)] {
            let kernel = gpu.define(name, &parameters).takes(Duration::from_micros(micros));
            for round in 0..300u64 {
                let (done, launch) = (gpu.signal(1), kernel.dispatch((round, round as f32 / 2.0)));
                let signalling = KernelDispatch { completion_signal: done, ..launch };
                queues[0].submit([launch, KernelDispatch::new(0x40), signalling]);
                queues[1].submit([Packet::from(Barrier::all([done])), launch.into()]);
            }
            gpu.run();
            kernel.unload();
            gpu.run();
        }
        gpu.raise_memory_fault_on(1, 0xdead_0000, 2);
        gpu.raise_gpu_reset_on(1, 2);
        queues[1].raise_error(0x2a);
        gpu.run();
        drop(queues);
    });
    let (mut replayed, outcome) = replay(&file);
    assert_eq!((outcome.packets, outcome.dispatches, outcome.unfinished), (3000, 2400, 0));
    assert!(live.packets[0].contains(r#"scale(float*, float) ["out=0x0", "factor=0.0"]"#));
    for observed in [&mut live, &mut replayed] {
        observed.runs.sort_by_key(|run| (run.0, run.1));
        // Batches are as they were submitted, which a full ring may join.
        observed.packets.iter_mut().for_each(|text| {
            let length = text.find('/').unwrap();
            text.replace_range(length..length + text[length..].find(' ').unwrap(), "");
        });
        observed.packets.sort();
    }
    assert_eq!(replayed.packets, live.packets);
    assert_eq!(replayed.runs, live.runs);
    assert_eq!(replayed.events, live.events);
    assert_eq!(live.events.len(), 11);
}

#[test]
fn batches_round_trip() {
    let (file, live) = record_capture("", |gpu| {
        let queue = gpu.queue(64);
        (1..=6).for_each(|size| queue.submit(vec![create_dispatch(Signal::NONE); size]));
        gpu.run();
    });
    assert_eq!(replay(&file).0.packets, live.packets);
}

#[test]
fn only_launched_kernels_are_stored() {
    let (file, _) = record_capture("", |gpu| {
        let names = (0..20_000).map(|number| (format!("kernel_{number}"), &[][..]));
        let (code, queue) = (gpu.load_code_object(sim::code_object(names)), gpu.queue(64));
        assert!(code.bytes().len() > 4 << 20);
        queue.submit([code.kernel("kernel_12345").dispatch(()); 3]);
        gpu.run();
    });
    assert!(file.len() < 2000, "{}", file.len());
    assert!(replay(&file).0.packets[2].contains(" kernel_12345 "));
}

#[test]
fn without_times_no_kernel_is_tracked() {
    let (file, _) = record_capture("times=off", |gpu| {
        let queue = gpu.queue(64);
        queue.submit([create_dispatch(Signal::NONE); 5]);
        gpu.run();
    });
    let mut reader = Reader::new(&file[..]).unwrap();
    while let Some(record) = reader.read().unwrap() {
        assert!(!matches!(record, Record::Completion(_)));
    }
    let (observed, outcome) = replay(&file);
    assert_eq!((observed.runs.len(), outcome.unfinished), (5, 0));
}

#[test]
fn killed_process_keeps_packets_up_to_the_last_tick() {
    let (file, gpu) = (tempfile::NamedTempFile::new().unwrap(), Gpu::new());
    gpu.load::<Capture>(&format!("out='{}'", file.path().display())).unwrap();
    let queue = gpu.queue(64);
    gpu.run();
    queue.stall();
    queue.submit([create_dispatch(Signal::NONE); 3]);
    assert_eq!(std::fs::read(&file).unwrap(), b"", "a launch makes no system call");
    gpu.advance(Duration::from_millis(1));

    let file = std::fs::read(&file).unwrap();
    assert!(Replay::prepare(&file[..]).unwrap().is_cut_off());
    let (observed, outcome) = replay(&file);
    assert_eq!((observed.runs.len(), outcome.unfinished), (3, 3));
}

#[test]
fn full_journal_is_written_by_the_launching_thread() {
    let (file, gpu) = (tempfile::NamedTempFile::new().unwrap(), Gpu::new());
    gpu.load::<Capture>(&format!("out='{}',times=off", file.path().display())).unwrap();
    let big = gpu.define("big", &[Parameter::value::<[u64; 4096]>("table")]);
    let queue = gpu.queue(1024);
    queue.submit([big.dispatch(([5u64; 4096],)); 600]);
    assert!(count_packets(&std::fs::read(&file).unwrap()) > 500);
    gpu.finish();
    assert_eq!(count_packets(&std::fs::read(&file).unwrap()), 600);
}

/// The file was made by version 1.0 of the format, and is never made again.
#[test]
fn version_1_0_demo_is_readable() {
    let (observed, outcome) = replay(DEMO);
    assert_eq!((outcome.dispatches, outcome.unfinished, outcome.stopped.len()), (144, 0, 0));
    let attention = "flash_attention(float*, float const*, int, float)";
    let launches = Vec::from_iter(observed.packets.iter().filter(|text| text.contains(attention)));
    assert_eq!(launches.len(), 24);
    assert!(launches[23].contains(r#""519", "0.125"] [4096, 1, 1]"#), "{}", launches[23]);
    assert_eq!(observed.runs.iter().map(|run| run.2.end - run.2.start).sum::<u64>(), 27_387_000);
}
