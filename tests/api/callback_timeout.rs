//! A plugin callback that blocks past its timeout. The test drives all other threads.

use std::cell::OnceCell;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use aqlhook::sim::{Gpu, Switch};
use aqlhook::{Completion, Event, Host, Info, Needs, Opt, Plugin, Queue, Result, Rewriter};
use aqlhook_test_support::packets::*;

thread_local! {
    /// The thread waits on this barrier twice: to report that it is blocked, and to be released.
    static BLOCKING_BARRIER: OnceCell<Arc<Barrier>> = const { OnceCell::new() };
}

struct BlockingPlugin {
    blocking_callback: Option<String>,
    completed: Vec<u64>,
    event_count: usize,
}

impl BlockingPlugin {
    fn block_if_selected(&self, callback: &str) {
        if self.blocking_callback.as_deref() == Some(callback) {
            BLOCKING_BARRIER.with(|cell| {
                if let Some(barrier) = cell.get() {
                    barrier.wait();
                    barrier.wait();
                }
            });
        }
    }

    fn complete(&mut self, done: &Completion) {
        self.block_if_selected("completion");
        self.completed.push(done.index());
    }
}

impl Plugin for BlockingPlugin {
    const INFO: Info = Info::new("blocking", "For tests")
        .needs(Needs::COMPLETION)
        .options(&[Opt::text("in", "the callback that does not return")]);

    fn new(host: &Host) -> Result<Self> {
        host.tick_every(Duration::from_nanos(1));
        Ok(Self { blocking_callback: host.option("in")?, completed: Vec::new(), event_count: 0 })
    }

    fn rewriter(&mut self, _: &Queue) -> Rewriter<Self> {
        self.block_if_selected("rewriter");
        let callback = self.blocking_callback.clone();
        Rewriter::new(move |batch, out| {
            for packet in batch.dispatches() {
                let edit = out.forward(packet).on_complete(Self::complete);
                match callback.as_deref() {
                    Some("resume") => edit
                        .before_resume(|plugin: &mut Self, _| plugin.block_if_selected("resume")),
                    Some("gate") => {
                        edit.gate(|plugin: &mut Self, _| plugin.block_if_selected("gate"))
                    }
                    _ => edit,
                };
            }
        })
    }

    fn event(&mut self, _: Event<'_>) -> Result {
        self.block_if_selected("event");
        self.event_count += 1;
        Ok(())
    }

    fn tick(&mut self) -> Result {
        self.block_if_selected("tick");
        Ok(())
    }

    fn command(&mut self, _: &[&str]) -> Result<String> {
        Ok(format!("{} {:?}", self.event_count, self.completed))
    }
}

/// Runs `concurrent_work` while another thread is blocked in `blocking_work`, then releases that
/// thread.
fn run_while_blocked(blocking_work: impl FnOnce() + Send, concurrent_work: impl FnOnce() + Send) {
    let barrier = Arc::new(Barrier::new(2));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            BLOCKING_BARRIER.with(|cell| cell.set(Arc::clone(&barrier))).unwrap();
            blocking_work();
        });
        barrier.wait();
        let outcome = scope.spawn(concurrent_work).join();
        barrier.wait();
        outcome.unwrap();
    });
}

fn load_plugin(gpu: &Gpu, callback: &str) -> Switch {
    gpu.load::<BlockingPlugin>(&format!("in={callback}")).unwrap()
}

#[test]
fn blocked_callback_stalls_neither_packets_nor_other_plugins() {
    for callback in ["completion", "resume", "gate", "event", "tick"] {
        let gpu = Gpu::new();
        let (blocked, healthy) = (load_plugin(&gpu, callback), load_plugin(&gpu, "nothing"));
        let (queue, done) = (gpu.queue(4), gpu.signal(40));
        queue.submit([create_signalling_dispatch(1, done)]);
        let check = || {
            let expected = format!("1 {:?}", Vec::from_iter(0..40));
            assert_eq!(healthy.command("").unwrap(), expected, "{callback}");
            assert_eq!(
                (get_received_tags(&queue), gpu.value(done)),
                (Vec::from_iter(1..=40), 0),
                "{callback}"
            );
        };
        run_while_blocked(
            || gpu.advance(Duration::from_secs(1)),
            || {
                gpu.give_up_on_callbacks();
                for tag in 2..=40 {
                    queue.submit([create_signalling_dispatch(tag, done)]);
                    gpu.run();
                }
                check();
            },
        );
        check();
        assert_eq!((blocked.failure().is_some(), healthy.failure()), (true, None));
    }
}

#[test]
fn queue_creation_waits_for_a_blocked_plugin_only_until_it_is_disabled() {
    let gpu = Gpu::new();
    let (_blocked, healthy) = (load_plugin(&gpu, "rewriter"), load_plugin(&gpu, "nothing"));
    run_while_blocked(
        || drop(gpu.queue(4)),
        || {
            let queue = std::thread::scope(|scope| {
                let waiting = scope.spawn(|| gpu.queue(4));
                gpu.give_up_on_callbacks();
                waiting.join().unwrap()
            });
            queue.submit([create_dispatch(1)]);
            gpu.run();
            assert_eq!(healthy.command("").unwrap(), "1 [0]");
        },
    );
}
