//! Loom models of what the framework does for plugins: names, origins, the filter, pools, gates,
//! and the plugin's own state.

use std::cell::RefCell;
use std::sync::Arc;

use aqlhook::aql::Barrier;
use aqlhook::sim::{Gpu, Queue, Switch};
use aqlhook::{Event, Gate, Host, Info, Needs, Origin, Plugin, Result, Rewriter};
use aqlhook_test_support::loom_models::*;
use aqlhook_test_support::packets::*;
use loom::sync::Mutex;

thread_local!(static LOG: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) });

/// Appends `text` to `LOG`, which adds no synchronisation to the model.
fn append_log(text: impl ToString) {
    LOG.with_borrow_mut(|entries| entries.push(text.to_string()));
}

/// Logs each dispatch's kernel and origin.
struct OriginLogger;

impl Plugin for OriginLogger {
    const INFO: Info = Info::new("reader", "").needs(Needs::KERNELS).needs(Needs::ORIGIN);

    fn new(_: &Host) -> Result<Self> {
        Ok(Self)
    }

    fn rewriter(&mut self, _: &aqlhook::Queue) -> Rewriter<Self> {
        Rewriter::new(|batch, _| {
            for dispatch in batch.dispatches() {
                let Origin { thread, time } = dispatch.input().origin();
                append_log(format_args!("{} {thread} {time}", dispatch.kernel()));
            }
        })
    }
}

/// Inserts a barrier after each dispatch, and logs completions and queue destruction. Its rewriter
/// panics on tag 13.
struct CompletionLogger(RaceCheckedCounter);

impl Plugin for CompletionLogger {
    const INFO: Info = Info::new("follower", "").needs(Needs::COMPLETION);

    fn new(_: &Host) -> Result<Self> {
        Ok(Self(RaceCheckedCounter::default()))
    }

    fn rewriter(&mut self, _: &aqlhook::Queue) -> Rewriter<Self> {
        self.0.add(1);
        Rewriter::new(|batch, out| {
            for dispatch in batch.dispatches() {
                let tag = dispatch.kernel_object();
                out.forward(dispatch).insert_after(Barrier::new()).on_complete(
                    move |plugin: &mut Self, _| {
                        plugin.0.add(1);
                        append_log(tag);
                    },
                );
                if tag == 13 {
                    std::panic::resume_unwind(Box::new(()));
                }
            }
        })
    }

    fn event(&mut self, event: Event<'_>) -> Result {
        self.0.add(1);
        if let Event::QueueDestroyed(_) = event {
            append_log("destroyed");
        }
        Ok(())
    }
}

/// Like [`check_queue_model`], with a plugin `P` that has received `QueueCreated`.
fn check_with_plugin<P: Plugin>(
    preemptions: usize,
    options: &'static str,
    body: fn(&Gpu, &Arc<Queue>, &Switch),
) {
    explore_schedules(preemptions, move || {
        LOG.take();
        let gpu = Gpu::new();
        let switch = gpu.load::<P>(options).unwrap();
        let queue = Arc::new(gpu.queue(8));
        gpu.run();
        body(&gpu, &queue, &switch);
    });
}

/// Schedules the completion poll, as every `set_enabled` call does.
fn schedule_completion_poll(switch: &Switch) {
    switch.set_enabled(true);
}

fn launch_from(queue: &Queue, thread: u32, object: u64) {
    let origin = Origin { thread, time: u64::from(thread) * 10 };
    queue.try_submit_from(origin, &[create_dispatch(object)]).unwrap();
}

#[test]
fn packet_origin_has_its_own_thread_and_a_valid_doorbell_time() {
    check_with_plugin::<OriginLogger>(3, "", |_, queue, _| {
        let other = spawn_with_queue(queue, |queue| launch_from(queue, 2, 7));
        launch_from(queue, 1, 7);
        other.join().unwrap();

        let entries = LOG.take();
        let mut threads = Vec::from_iter(entries.iter().map(|entry| {
            let [_, thread, time] = Vec::from_iter(entry.split(' '))[..] else { panic!() };
            assert!(["10", "20"].contains(&time), "{entries:?}");
            thread
        }));
        threads.sort_unstable();
        assert_eq!(threads, ["1", "2"]);
    });
}

#[test]
fn kernel_loaded_during_a_drain_resolves_in_later_drains() {
    check_with_plugin::<OriginLogger>(3, "", |gpu, queue, _| {
        let old = gpu.define("old", &[]);
        let object = old.object();
        launch_from(queue, 1, object);
        // The racing drain must find a registry change, so that it refreshes its cache.
        gpu.define("other", &[]);
        let drain = spawn_with_queue(queue, move |queue| launch_from(queue, 1, object));
        old.unload();
        assert_eq!(gpu.define("new", &[]).object(), object);
        drain.join().unwrap();

        launch_from(queue, 1, object);
        assert_eq!(LOG.take().last().unwrap(), "new 1 10");
    });
}

#[test]
fn filter_counts_across_queues() {
    check_with_plugin::<OriginLogger>(2, "count=1", |gpu, queue, _| {
        let second = gpu.queue(2);
        let other = spawn_with_queue(queue, |queue| launch_from(queue, 1, 7));
        launch_from(&second, 2, 7);
        other.join().unwrap();
        assert_eq!(LOG.take().len(), 1);
    });
}

#[test]
fn plugin_state_access_is_exclusive() {
    check_with_plugin::<CompletionLogger>(2, "", |gpu, queue, switch| {
        submit_dispatch(queue, 1);
        queue.step(1);
        schedule_completion_poll(switch);
        let worker = spawn_worker(gpu);
        let _second = gpu.queue(2);
        worker.join().unwrap();

        gpu.run();
        assert_eq!(LOG.take(), ["1"]);
    });
}

#[test]
fn plugin_that_fails_on_one_queue_loses_no_packet_of_another() {
    check_with_plugin::<CompletionLogger>(2, "", |gpu, queue, _| {
        let second = Arc::new(gpu.queue(8));
        let other_launcher =
            spawn_with_queue(&second, |queue| queue.submit(create_dispatches([1, 2])));
        submit_dispatch(queue, 13);
        other_launcher.join().unwrap();
        submit_dispatch(&second, 3);

        gpu.run();
        assert_eq!(
            (get_received_tags(queue), get_received_tags(&second), take_failures()),
            (vec![13], vec![1, 2, 3], 1)
        );
        // A batch is changed as a whole or not at all, and none is after the failure.
        assert!([3, 5].contains(&second.received().len()), "{:?}", second.received());
    });
}

#[test]
fn enabling_a_plugin_does_not_clear_its_failure() {
    check_with_plugin::<CompletionLogger>(2, "", |gpu, queue, switch| {
        let failing = spawn_with_queue(queue, |queue| submit_dispatch(queue, 13));
        switch.set_enabled(true);
        failing.join().unwrap();
        submit_dispatch(queue, 1);

        gpu.run();
        assert_eq!((queue.received().len(), take_failures()), (2, 1));
    });
}

#[test]
fn completion_callback_precedes_the_queue_destroyed_event() {
    check_with_plugin::<CompletionLogger>(2, "", |gpu, queue, switch| {
        submit_dispatch(queue, 1);
        schedule_completion_poll(switch);
        let worker = spawn_worker(gpu);
        queue.step(1);
        queue.destroy();
        worker.join().unwrap();

        gpu.run();
        assert_eq!(LOG.take(), ["1", "destroyed"]);
    });
}

#[test]
fn launch_races_the_return_of_the_last_signal() {
    check_queue_model(2, options_with_slots(2), |gpu, queue| {
        LOG.take();
        queue.add(Rewriter::new(|batch, out| {
            for dispatch in batch.dispatches() {
                let tag = dispatch.kernel_object();
                out.forward(dispatch).on_complete(move |(), done| {
                    assert_eq!(get_tag(done.packet()), Some(tag));
                    append_log(tag);
                });
            }
        }));
        for tag in 1..=4 {
            submit_dispatch(queue, tag);
            queue.step(1);
        }
        let worker = spawn_worker(gpu);
        submit_dispatch(queue, 5);
        worker.join().unwrap();

        gpu.run();
        assert_eq!(LOG.take(), ["1", "2", "3", "4", "5"]);
    });
}

#[test]
fn buffer_is_zeroed_before_reuse() {
    check_queue_model(2, options_with_slots(4), |gpu, queue| {
        LOG.take();
        let rewriter = Rewriter::new(|batch, out| {
            for packet in batch {
                let address = out.buffer(packet, 1, |bytes| bytes[0] += 1);
                out.forward(packet)
                    .on_complete(move |(), done| append_log(done.buffer(address)[0]));
            }
        });
        queue.add(rewriter.with_buffers(1));
        submit_dispatch(queue, 1);
        queue.step(1);
        let worker = spawn_worker(gpu);
        submit_dispatch(queue, 2);
        worker.join().unwrap();

        gpu.run();
        assert_eq!(LOG.take(), ["1", "1"]);
    });
}

#[test]
fn opening_a_gate_happens_before_its_packet_starts() {
    check_queue_model(2, options_with_slots(8), |gpu, queue| {
        let gate_slot = Arc::new(Mutex::new(None::<Gate>));
        let in_rewriter = Arc::clone(&gate_slot);
        let switch = queue.add(Rewriter::new(move |batch, out| {
            for packet in batch {
                let gate_slot = Arc::clone(&in_rewriter);
                out.forward(packet).gate(move |(), gate| *gate_slot.lock().unwrap() = Some(gate));
            }
        }));
        submit_dispatch(queue, 1);
        gpu.run();
        let (gate, data) = (gate_slot.lock().unwrap().take().unwrap(), Arc::default());
        let in_opener: Arc<RaceCheckedCounter> = Arc::clone(&data);
        let opener = loom::thread::spawn(move || {
            in_opener.add(1);
            gate.open();
        });
        gpu.run();
        if get_received_tags(queue) == [1] {
            data.add(0);
        }
        opener.join().unwrap();

        gpu.run_workers();
        queue.step(2);
        assert_eq!(
            (get_received_tags(queue), switch.failure()),
            (vec![1], None),
            "no poll is needed"
        );
    });
}

#[test]
fn device_doorbell_races_the_worker_handling_the_previous_one() {
    check_queue_model(3, options_with_slots(4), |gpu, queue| {
        let ring = |queue: &Queue, tag| {
            queue.reserve().unwrap().publish(create_dispatch(tag));
            queue.ring_from_device();
        };
        ring(queue, 1);
        let worker = spawn_worker(gpu);
        ring(queue, 2);
        worker.join().unwrap();

        gpu.run();
        assert_eq!(get_received_tags(queue), [1, 2]);
    });
}
