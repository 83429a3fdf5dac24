//! Loom models of a callback timeout. The timed-out callback may return at any time.

use aqlhook::sim::Gpu;
use aqlhook::{Host, Info, Needs, Plugin, Queue, Result, Rewriter};
use aqlhook_test_support::packets::*;
use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicBool, Ordering::Relaxed};
use loom::thread;

loom::lazy_static! {
    static ref HAS_RECORDED: AtomicBool = AtomicBool::new(false);
}

/// Records each packet's index before the application resumes. Loom reports overlapping calls as a
/// race.
struct IndexRecorder(UnsafeCell<Vec<u64>>);

impl IndexRecorder {
    fn with_indices<R>(&mut self, access: impl FnOnce(&mut Vec<u64>) -> R) -> R {
        // SAFETY: loom runs one thread at a time, and fails the model on a race.
        self.0.with_mut(|indices| access(unsafe { &mut *indices }))
    }
}

impl Plugin for IndexRecorder {
    const INFO: Info = Info::new("recorder", "For tests").needs(Needs::COMPLETION);

    fn new(_: &Host) -> Result<Self> {
        Ok(Self(UnsafeCell::default()))
    }

    fn rewriter(&mut self, _: &Queue) -> Rewriter<Self> {
        self.with_indices(|_| ());
        Rewriter::new(|batch, out| {
            for packet in batch {
                out.forward(packet).before_resume(|plugin: &mut Self, done| {
                    plugin.with_indices(|indices| indices.push(done.index()));
                    HAS_RECORDED.store(true, Relaxed);
                    thread::yield_now();
                });
            }
        })
    }

    fn command(&mut self, _: &[&str]) -> Result<String> {
        Ok(self.with_indices(|indices| {
            indices.sort();
            format!("{indices:?}")
        }))
    }
}

fn check_model(body: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(2));
    builder.max_branches = 10_000;
    builder.check(body);
}

#[test]
fn timed_out_callback_races_its_replacement_thread() {
    check_model(|| {
        let gpu = Gpu::new();
        let plugins = [(); 2].map(|()| gpu.load::<IndexRecorder>("").unwrap());
        let (queue, done) = (gpu.queue(8), gpu.signal(2));
        gpu.run_workers();
        queue
            .try_submit(&[create_signalling_dispatch(1, done), create_signalling_dispatch(2, done)])
            .unwrap();
        queue.step(2);
        let device = gpu.clone();
        assert!(!HAS_RECORDED.load(Relaxed));
        let worker = thread::spawn(move || device.run());
        while !HAS_RECORDED.load(Relaxed) {
            thread::yield_now();
        }
        gpu.give_up_on_callbacks();
        gpu.run_workers();
        worker.join().unwrap();

        gpu.run();
        assert_eq!((get_received_tags(&queue), gpu.value(done)), (vec![1, 2], 0));
        for plugin in plugins.iter().filter(|plugin| plugin.failure().is_none()) {
            assert_eq!(plugin.command("").unwrap(), "[0, 1]");
        }
    });
}

#[test]
fn concurrent_queue_creation_locks_the_state_or_sees_the_plugin_disabled() {
    check_model(|| {
        let gpu = Gpu::new();
        gpu.load::<IndexRecorder>("").unwrap();
        let creators = [gpu.clone(), gpu.clone()].map(|gpu| thread::spawn(move || gpu.queue(8)));
        gpu.give_up_on_callbacks();
        for queue in creators.map(|creator| creator.join().unwrap()) {
            queue.try_submit(&[create_dispatch(1)]).unwrap();
            gpu.run();
            assert_eq!(get_received_tags(&queue), [1]);
        }
    });
}
