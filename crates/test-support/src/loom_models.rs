//! Helpers for loom models.

use std::cell::Cell;
use std::sync::Arc;

use aqlhook::aql::KernelDispatch;
use aqlhook::loom::cell::UnsafeCell;
use aqlhook::loom::{self, thread};
use aqlhook::sim::{Gpu, Queue, QueueOptions};

// Loom runs all of a model's threads on the test's own.
thread_local!(static FAILURE_COUNT: Cell<usize> = const { Cell::new(0) });

/// Returns the number of plugins that were disabled after an error since the last call.
pub fn take_failures() -> usize {
    FAILURE_COUNT.take()
}

/// Explores every schedule with up to `preemptions` forced switches.
pub fn explore_schedules(preemptions: usize, body: impl Fn() + Send + Sync + 'static) {
    aqlhook::host::set_finding_listener(|| FAILURE_COUNT.set(FAILURE_COUNT.get() + 1));
    FAILURE_COUNT.set(0);
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(preemptions));
    builder.max_branches = 10_000;
    builder.check(move || {
        body();
        // The framework catches a panic in a plugin's code, and so would hide what loom found there.
        assert_eq!(take_failures(), 0, "a plugin was disabled after an error");
    });
}

/// Like [`explore_schedules`], on a simulator with one queue.
pub fn check_queue_model(preemptions: usize, options: QueueOptions, body: fn(&Gpu, &Arc<Queue>)) {
    explore_schedules(preemptions, move || {
        let gpu = Gpu::new();
        body(&gpu, &Arc::new(gpu.queue_with(options)));
    });
}

pub fn options_with_slots(slots: u32) -> QueueOptions {
    QueueOptions { slots, ..QueueOptions::default() }
}

pub fn spawn_with_queue(
    queue: &Arc<Queue>,
    work: impl FnOnce(&Queue) + 'static,
) -> thread::JoinHandle<()> {
    let queue = Arc::clone(queue);
    thread::spawn(move || work(&queue))
}

/// A thread that runs the workers' jobs that are ready.
pub fn spawn_worker(gpu: &Gpu) -> thread::JoinHandle<()> {
    let gpu = gpu.clone();
    thread::spawn(move || _ = gpu.run_workers())
}

pub fn submit_dispatch(queue: &Queue, tag: u64) {
    queue.try_submit(&[KernelDispatch::new(tag).into()]).unwrap();
}

/// A counter on which loom reports a data race if two threads access it without synchronisation.
#[derive(Default)]
pub struct RaceCheckedCounter(UnsafeCell<u64>);

// SAFETY: loom runs one thread at a time, and fails the model on a race.
unsafe impl Sync for RaceCheckedCounter {}

impl RaceCheckedCounter {
    pub fn add(&self, amount: u64) -> u64 {
        // SAFETY: loom runs one thread at a time, and `with_mut` fails the model on a race.
        self.0.with_mut(|value| unsafe {
            *value += amount;
            *value
        })
    }
}
