//! An example of a loom model of a plugin, which `docs/plugin-guide/testing.md` explains.

use std::sync::Arc;

use aqlhook::aql::KernelDispatch;
use aqlhook::loom::sync::atomic::{AtomicU64, Ordering::Relaxed};
use aqlhook::loom::{model, thread};
use aqlhook::sim::Gpu;
use aqlhook::{Host, Info, Plugin, Queue, Result, Rewriter};

/// Counts packets across queues, and so shares memory between launching threads.
struct Counter<const IS_ATOMIC: bool>(Arc<AtomicU64>);

impl<const IS_ATOMIC: bool> Plugin for Counter<IS_ATOMIC> {
    const INFO: Info = Info::new("counter", "Counts packets");

    fn new(_: &Host) -> Result<Self> {
        Ok(Self(Arc::default()))
    }

    fn rewriter(&mut self, _: &Queue) -> Rewriter<Self> {
        let count = Arc::clone(&self.0);
        Rewriter::new(move |batch, _| match IS_ATOMIC {
            true => _ = count.fetch_add(batch.len() as u64, Relaxed),
            false => count.store(count.load(Relaxed) + batch.len() as u64, Relaxed),
        })
    }

    fn command(&mut self, _: &[&str]) -> Result<String> {
        Ok(self.0.load(Relaxed).to_string())
    }
}

fn check_concurrent_launches<P: Plugin>() {
    model(|| {
        let gpu = Gpu::new();
        let plugin = gpu.load::<P>("").unwrap();
        let (first, second) = (gpu.queue(2), gpu.queue(2));
        let other = thread::spawn(move || {
            second.submit([KernelDispatch::new(2)]);
            second
        });
        first.submit([KernelDispatch::new(1)]);
        let _second = other.join().unwrap();
        assert_eq!(plugin.command("count").unwrap(), "2", "a packet was not counted");
    });
}

#[test]
fn atomic_increment_is_correct_in_every_schedule() {
    check_concurrent_launches::<Counter<true>>();
}

#[test]
#[should_panic(expected = "a packet was not counted")]
fn loom_detects_a_lost_update() {
    check_concurrent_launches::<Counter<false>>();
}
