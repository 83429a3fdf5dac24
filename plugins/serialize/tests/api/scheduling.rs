//! The order in which kernels run under `serialize`.

use std::ops::Range;
use std::time::Duration;

use aqlhook::aql::{Barrier, ExtendedDispatch, KernelDispatch, Packet, Signal};
use aqlhook::sim::{self, Gpu, Queue, QueueOptions, Switch};
use aqlhook_serialize::Serialize;
use aqlhook_test_support::unloading;

fn load_plugin(options: &str) -> (Gpu, Switch) {
    let gpu = Gpu::new();
    let switch = gpu.load::<Serialize>(options).unwrap();
    (gpu, switch)
}

fn create_queue_on(gpu: &Gpu, agent: u32) -> Queue {
    gpu.queue_with(QueueOptions { agent, ..QueueOptions::default() })
}

/// Submits a kernel, and returns its signal.
fn launch_kernel(gpu: &Gpu, queue: &Queue, object: u64) -> Signal {
    let completion_signal = gpu.signal(1);
    queue.submit([KernelDispatch { completion_signal, ..KernelDispatch::new(object) }]);
    completion_signal
}

/// A queue whose kernel has been given the turn, and does not end until the queue is resumed.
fn create_running_queue(gpu: &Gpu, object: u64) -> Queue {
    let queue = gpu.queue(64);
    queue.stall();
    launch_kernel(gpu, &queue, object);
    queue.step(u64::MAX);
    gpu.run();
    queue
}

#[test]
fn plugin_obeys_the_queue_rules() {
    sim::check::<Serialize>("patience=0");
    sim::check::<Serialize>("scope=process,patience=0");
    sim::check::<Serialize>("patience=20ms,every=2");
}

/// How many kernels start before another has ended, on four unruly queues that wait for each other.
fn count_overlaps(seed: u64, is_enabled: bool) -> usize {
    let (gpu, switch) = load_plugin("scope=process,patience=0");
    switch.set_enabled(is_enabled);
    let unruly = |queue_index: u64| QueueOptions {
        slots: 16,
        agent: queue_index as u32 % 2,
        unruly: Some(4 * seed + queue_index),
        ..QueueOptions::default()
    };
    let queues = [0, 1, 2, 3].map(|queue_index| gpu.queue_with(unruly(queue_index)));
    let mut signals: Vec<Signal> = Vec::new();
    for number in 0..36 {
        let queue = &queues[number / 3 % 4];
        if number % 7 == 6 {
            queue.submit([Barrier::all([signals[signals.len() - 8]])]);
        }
        let burst = Vec::from_iter((0..=number % 3).map(|_| gpu.signal(1)));
        queue.submit(
            burst
                .iter()
                .map(|&signal| Packet::from(KernelDispatch::new(1)).with_completion_signal(signal)),
        );
        signals.extend(burst);
    }
    gpu.run();
    assert!(signals.iter().all(|&signal| gpu.value(signal) == 0), "seed {seed}");
    let mut times: Vec<Range<u64>> =
        signals.iter().map(|&signal| gpu.dispatch_times(signal)).collect();
    assert!(times.iter().all(|time| !time.is_empty()));
    times.sort_by_key(|time| time.start);
    times.windows(2).filter(|pair| pair[1].start < pair[0].end).count()
}

#[test]
fn kernels_never_overlap_under_random_scheduling() {
    for seed in 0..16 {
        assert_eq!(count_overlaps(seed, true), 0, "seed {seed}");
        assert!(count_overlaps(seed, false) > 0, "seed {seed} proves nothing");
    }
}

#[test]
fn scope_selects_whether_other_gpus_wait() {
    for (options, value_on_other_gpu) in [("", 0), ("scope= Process ", 1)] {
        let (gpu, _) = load_plugin(options);
        let (holder, same_gpu, other_gpu) =
            (create_running_queue(&gpu, 1), create_queue_on(&gpu, 0), create_queue_on(&gpu, 1));
        let signals = [launch_kernel(&gpu, &same_gpu, 2), launch_kernel(&gpu, &other_gpu, 3)];
        gpu.run();
        assert_eq!(signals.map(|signal| gpu.value(signal)), [1, value_on_other_gpu]);
        holder.resume();
        gpu.run();
        assert_eq!(signals.map(|signal| gpu.value(signal)), [0, 0]);
    }
    let error = Gpu::new().load::<Serialize>("scope=node").err().unwrap().to_string();
    assert!(error.contains("scope must be gpu or process, not \"node\""), "{error}");
}

#[test]
fn busy_queues_run_round_robin() {
    let (gpu, _) = load_plugin("burst=1");
    let queues = [(); 3].map(|()| gpu.queue(64));
    let mut starts = Vec::new();
    for (queue_index, queue) in queues.iter().enumerate() {
        starts.extend((0..4).map(|_| (launch_kernel(&gpu, queue, 1), queue_index)));
    }
    gpu.run();
    starts.sort_by_key(|(signal, _)| gpu.dispatch_times(*signal).start);
    assert_eq!(
        Vec::from_iter(starts.iter().map(|(_, queue_index)| *queue_index)),
        [0, 1, 2].repeat(4)
    );
}

#[test]
fn kernel_with_an_unmet_dependency_does_not_block_others() {
    let waits: [fn(Signal, Signal) -> Vec<Packet>; 2] = [
        |ready, completion_signal| {
            let kernel = KernelDispatch { completion_signal, ..KernelDispatch::new(1) };
            vec![Barrier::all([ready]).into(), kernel.into()]
        },
        |dependency_signal, completion_signal| {
            let kernel = ExtendedDispatch::new(1);
            vec![ExtendedDispatch { dependency_signal, completion_signal, ..kernel }.into()]
        },
    ];
    for wait in waits {
        let (gpu, _) = load_plugin("");
        let (first, second) = (gpu.queue(64), gpu.queue(64));
        let (ready, done) = (gpu.signal(1), gpu.signal(1));
        first.submit(wait(ready, done));
        gpu.run();
        second.submit([KernelDispatch { completion_signal: ready, ..KernelDispatch::new(2) }]);
        gpu.run();
        assert_eq!(gpu.value(done), 0);
    }
}

#[test]
fn terminated_queue_releases_the_turn_and_leaves_the_wait_queue() {
    let ends: [fn(&Gpu, &Queue); 4] = [
        |gpu, _| gpu.raise_gpu_reset(),
        |_, queue| queue.destroy(),
        |_, queue| queue.inactivate(),
        |gpu, _| gpu.raise_memory_fault(0x7000),
    ];
    for end in ends {
        let (gpu, _) = load_plugin("scope=process");
        let (running, waiting, last) = (
            create_running_queue(&gpu, 1),
            create_running_queue(&gpu, 2),
            create_queue_on(&gpu, 1),
        );
        let done = launch_kernel(&gpu, &last, 3);
        gpu.run();
        assert_eq!(gpu.value(done), 1);
        end(&gpu, &waiting);
        end(&gpu, &running);
        gpu.run();
        assert_eq!(gpu.value(done), 0);
    }
}

#[test]
fn faulting_kernel_releases_the_turn() {
    let (gpu, _) = load_plugin("");
    let (faulty, other) = (gpu.queue(64), gpu.queue(64));
    launch_kernel(&gpu, &faulty, 0);
    let done = launch_kernel(&gpu, &other, 1);
    gpu.run();
    assert!(faulty.fault().is_some());
    assert_eq!(gpu.value(done), 0);
}

#[test]
fn pause_releases_waiters_and_resume_waits_for_running_kernels() {
    let (gpu, switch) = load_plugin("");
    let (first, second, third) =
        (create_running_queue(&gpu, 1), create_running_queue(&gpu, 2), gpu.queue(64));
    let during = launch_kernel(&gpu, &third, 3);
    gpu.run();
    switch.set_enabled(false);
    gpu.run();
    assert_eq!(gpu.value(during), 0);

    switch.set_enabled(true);
    let after = launch_kernel(&gpu, &third, 3);
    for still_running in [&second, &first] {
        gpu.run();
        assert_eq!(gpu.value(after), 1);
        still_running.resume();
    }
    gpu.run();
    assert_eq!(gpu.value(after), 0);
    assert_eq!(switch.command("status").unwrap(), "no serialized kernel is running\n");
}

#[test]
fn exempt_kernels_neither_wait_nor_block() {
    let (gpu, switch) = load_plugin("except=^all_reduce");
    let [exempt, hip_internal, plain] =
        ["_Z10all_reducev", "__amd_rocclr_streamOpsWait", "a\x1b[2J"]
            .map(|name| gpu.define(name, &[]).object());
    let (_spinning, _running) =
        (create_running_queue(&gpu, exempt), create_running_queue(&gpu, plain));
    let queue = gpu.queue(64);
    let signals = [exempt, hip_internal, plain].map(|object| launch_kernel(&gpu, &queue, object));
    gpu.run();
    assert_eq!(signals.map(|signal| gpu.value(signal)), [0, 0, 1]);
    assert_eq!(
        switch.command("status").unwrap(),
        "queue 2 on GPU 0 runs: a\\u{1b}[2J\nqueue 3 on GPU 0 waits: a\\u{1b}[2J\n"
    );
}

#[test]
fn kernels_of_every_rccl_release_are_exempt() {
    let exempt = [
        "_Z27ncclAllReduceKernel_sum_f32P11ncclDevComm",
        "_Z42ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_tP11ncclDevCommmP8ncclWork",
        "_Z16rccl_main_kernelP11ncclDevCommmP8ncclWork",
        "_Z23ncclDevKernel_Generic_4P11ncclDevComm12channelMasksP8ncclWork",
        "_Z17rcclGenericKernelILi2ELb0EEv24ncclDevKernelArgsStorageILm4096EE",
        "_Z29ncclSymDevKernel_AllGather_LL14ncclSymDevArgs",
        "_Z30mscclKernel_Sum_float_LL_falseP11ncclDevCommP9mscclAlgoP9mscclWork",
        "_Z10allreduce7IfEvPT_S1_S1_PN7mscclpp21SmChannelDeviceHandleE",
    ];
    let serialized = ["_Z11myNcclStagev", "_Z13my_ncclKernelv", "_Z8nccl_sumP6Kernel", "allreduce"];
    let (gpu, _) = load_plugin("");
    let _running = create_running_queue(&gpu, 1);
    for name in exempt.into_iter().chain(serialized) {
        let queue = gpu.queue(64);
        let done = launch_kernel(&gpu, &queue, gpu.define(name, &[]).object());
        gpu.run();
        assert_eq!(gpu.value(done) == 0, exempt.contains(&name), "{name}");
    }
}

#[test]
fn kernel_that_never_ends_keeps_the_turn_unless_a_timeout_is_set() {
    for (options, value) in [("patience=10s", 0), ("patience=0", 1), ("", 1)] {
        let (gpu, _) = load_plugin(options);
        let (_holder, queue) = (create_running_queue(&gpu, 1), gpu.queue(64));
        // The timeout counts only the time during which another kernel waits.
        gpu.advance(Duration::from_secs(60));
        let done = launch_kernel(&gpu, &queue, 2);
        gpu.run();
        gpu.advance(Duration::from_secs(8));
        assert_eq!(gpu.value(done), 1);
        for seconds in [3, 3600] {
            gpu.advance(Duration::from_secs(seconds));
            assert_eq!(gpu.value(done), value);
        }
    }
}

#[test]
fn launches_of_one_kernel_share_a_turn() {
    for (options, expected) in [("", "aaabbbab"), ("burst=2", "aabbabab"), ("burst=1", "abababab")]
    {
        let (gpu, _) = load_plugin(options);
        let (queues, mut starts) = ([gpu.queue(64), gpu.queue(64)], Vec::new());
        for (queue, name) in queues.iter().zip(['a', 'b']) {
            queue.submit([1, 1, 1, 2].map(|object| {
                let completion_signal = starts.push_mut((gpu.signal(1), name)).0;
                KernelDispatch { completion_signal, ..KernelDispatch::new(object) }
            }));
        }
        gpu.run();
        starts.sort_by_key(|(signal, _)| gpu.dispatch_times(*signal).start);
        assert_eq!(String::from_iter(starts.iter().map(|(_, name)| name)), expected);
    }
}

#[test]
fn turn_ends_at_a_barrier_even_if_a_filter_hides_it() {
    for options in ["patience=0", "patience=0,every=1"] {
        let (gpu, _) = load_plugin(options);
        let (first, second, ready) = (gpu.queue(64), gpu.queue(64), gpu.signal(1));
        let kernel = Packet::from(KernelDispatch::new(1));
        first.submit([kernel, Barrier::all([ready]).into(), kernel]);
        gpu.run();
        second.submit([kernel.with_completion_signal(ready)]);
        gpu.run();
        assert_eq!(gpu.value(ready), 0);
    }
}

#[test]
fn timeout_applies_to_each_launch_of_a_burst() {
    let (gpu, _) = load_plugin("patience=10s");
    let (slow, other) = (gpu.queue(64), gpu.queue(64));
    slow.stall();
    let kernel = KernelDispatch::new(1);
    slow.submit([KernelDispatch { header: kernel.header.with_barrier(true), ..kernel }; 8]);
    // Through the gate, the first launch, and the barriers behind that.
    for limit in [u64::MAX, u64::MAX, 1] {
        slow.step(limit);
        gpu.run();
    }
    let done = launch_kernel(&gpu, &other, 2);
    for _ in 0..6 {
        slow.step(1);
        gpu.run();
        gpu.advance(Duration::from_secs(6));
        assert_eq!(gpu.value(done), 1);
    }
}

#[test]
fn launch_cannot_join_a_finished_burst() {
    let (gpu, _) = load_plugin("");
    let queue = gpu.queue(64);
    launch_kernel(&gpu, &queue, 1);
    gpu.run();
    let _holder = create_running_queue(&gpu, 2);
    let again = launch_kernel(&gpu, &queue, 1);
    gpu.run();
    assert_eq!(gpu.value(again), 1);
}

#[test]
fn process_suspension_does_not_count_toward_the_timeout() {
    let (gpu, _) = load_plugin("patience=10s");
    let (_holder, queue) = (create_running_queue(&gpu, 1), gpu.queue(64));
    let done = launch_kernel(&gpu, &queue, 2);
    gpu.run();
    gpu.stop_process_for(Duration::from_secs(60));
    gpu.advance(Duration::from_secs(8));
    assert_eq!(gpu.value(done), 1);
    gpu.advance(Duration::from_secs(3));
    assert_eq!(gpu.value(done), 0);
}

#[test]
fn unloaded_code_objects_are_freed_after_a_deep_queue() {
    let (gpu, _) = load_plugin("");
    let queue = gpu.queue(1024);
    // Each of these leaves a free completion record.
    queue.submit([KernelDispatch::new(1); 200]);
    gpu.run();
    unloading::assert_unloaded_modules_are_freed(&gpu, &queue);
}
