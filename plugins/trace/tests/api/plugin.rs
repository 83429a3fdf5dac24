//! The plugin on the simulator.

use std::time::Duration;

use aqlhook::aql::{Barrier, ExtendedDispatch, KernelDispatch, Packet};
use aqlhook::sim::{Gpu, Queue, QueueOptions};
use aqlhook_trace::{Entry, Reader, Trace};

#[test]
fn plugin_obeys_the_queue_rules() {
    aqlhook::sim::check::<Trace>("top=0");
}

#[test]
fn every_dispatch_is_recorded_under_backlog_and_random_scheduling() {
    let (gpu, file) = (Gpu::new(), tempfile::NamedTempFile::new().unwrap());
    gpu.load::<Trace>(&format!("top=0,out={}", file.path().display())).unwrap();
    let kernel_duration = Duration::from_micros(5);
    let queue = gpu.queue_with(QueueOptions {
        slots: 8,
        agent: 1,
        kernel_duration,
        unruly: Some(1),
        ..QueueOptions::default()
    });
    for size in 1..=500 {
        let classic = KernelDispatch { grid_size: [size, 1, 1], ..KernelDispatch::new(1) };
        let extended = ExtendedDispatch { cluster_count_x: 500 + size, ..ExtendedDispatch::new(1) };
        queue.submit([Packet::from(classic), Barrier::new().into(), extended.into()]);
    }
    gpu.finish();

    let (mut reader, mut recorded) = (Reader::new(file.reopen().unwrap()).unwrap(), Vec::new());
    while let Some(entry) = reader.next_entry().unwrap() {
        if let Entry::Dispatch(dispatch, _) = entry {
            assert_eq!((dispatch.queue, dispatch.gpu.index), (queue.id(), 1));
            assert!(
                dispatch.thread != 0
                    && dispatch.launched <= dispatch.start
                    && dispatch.start + 5000 <= dispatch.end
            );
            recorded.push((dispatch.packet_id, dispatch.grid));
        }
    }
    recorded.sort_unstable();
    let received: Vec<_> = queue
        .received()
        .iter()
        .filter_map(|received| Some((received.id, received.packet.launch()?.grid_size())))
        .collect();
    assert_eq!((recorded.len(), &recorded), (1000, &received));
}

/// Returns the names of the completed and of the incomplete dispatches, after a flush.
fn read_names(gpu: &Gpu, file: &tempfile::NamedTempFile) -> [Vec<String>; 2] {
    gpu.advance(Duration::from_millis(250));
    let mut reader = Reader::new(file.reopen().unwrap()).unwrap();
    let [mut completed, mut incomplete] = [Vec::new(), Vec::new()];
    while let Some(entry) = reader.next_entry().unwrap() {
        match entry {
            Entry::Dispatch(dispatch, _) => completed.push(dispatch.name.to_owned()),
            Entry::Incomplete(dispatch, _) => incomplete.push(dispatch.name.to_owned()),
            _ => {}
        }
    }
    [completed, incomplete]
}

#[test]
fn dispatch_that_cannot_complete_is_recorded_and_is_a_finding() {
    let causes: [fn(&Gpu, &Queue); 5] = [
        |gpu, _| gpu.finish(),
        |gpu, _| gpu.raise_memory_fault(0),
        |_, queue| queue.raise_error(1),
        |_, queue| queue.inactivate(),
        |_, queue| queue.destroy(),
    ];
    for (index, cause) in causes.into_iter().enumerate() {
        let (gpu, file) = (Gpu::new(), tempfile::NamedTempFile::new().unwrap());
        let plugin = gpu.load::<Trace>(&format!("top=0,out={}", file.path().display())).unwrap();
        let [first, hung, unloaded] =
            ["first", "hung", "unloaded"].map(|name| gpu.define(name, &[]));
        let queue = gpu.queue(64);
        queue.submit([first.dispatch(())]);
        gpu.run();
        queue.stall();
        queue.submit([hung.dispatch(()), unloaded.dispatch(())]);
        unloaded.unload();
        cause(&gpu, &queue);
        gpu.run();
        assert_eq!(plugin.findings(), 1, "cause {index}");
        assert_eq!(
            read_names(&gpu, &file),
            [&["first"][..], &["hung", "unloaded"]],
            "cause {index}"
        );
    }
}

#[test]
fn stalled_dispatch_is_in_the_file_and_counts_once_if_it_completes() {
    let (gpu, file) = (Gpu::new(), tempfile::NamedTempFile::new().unwrap());
    let plugin = gpu.load::<Trace>(&format!("top=0,out={}", file.path().display())).unwrap();
    let (kernel, queue) = (gpu.define("slow", &[]), gpu.queue(64));
    // The second round starts after the ticks have stopped.
    for round in 0..2 {
        queue.stall();
        queue.submit([kernel.dispatch(())]);
        (0..2).for_each(|_| gpu.advance(Duration::from_millis(250)));
        assert_eq!(read_names(&gpu, &file).map(|names| names.len()), [round, 1]);
        queue.resume();
        (0..4).for_each(|_| gpu.advance(Duration::from_millis(250)));
    }
    gpu.finish();
    assert_eq!(read_names(&gpu, &file), [&["slow", "slow"][..], &[]]);
    assert_eq!(plugin.findings(), 0);
}

#[test]
fn first_dispatch_replaces_an_earlier_runs_trace_before_it_completes() {
    let directory = tempfile::tempdir().unwrap();
    let (gpu, path) = (Gpu::new(), directory.path().join("trace"));
    std::fs::write(&path, "earlier run").unwrap();
    let earlier = std::time::SystemTime::now() - Duration::from_secs(3600);
    std::fs::File::open(&path).unwrap().set_modified(earlier).unwrap();
    gpu.load::<Trace>(&format!("top=0,out={}", path.display())).unwrap();
    let queue = gpu.queue(8);
    queue.submit([Barrier::new()]);
    assert_eq!(std::fs::read(&path).unwrap(), b"earlier run");
    queue.submit([KernelDispatch::new(1)]);
    assert_eq!(std::fs::read(&path).unwrap(), b"");
}
