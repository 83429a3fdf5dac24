//! Loom models of the join between OpenCL calls and their packets, and of event delivery to
//! plugins. The models act as the OpenCL runtime.

use std::cell::RefCell;
use std::sync::Arc;

use aqlhook::aql::KernelDispatch;
use aqlhook::host::opencl::Observer;
use aqlhook::sim::{self, Gpu};
use aqlhook::{Event, Host, Info, Needs, OpenclEvent, Plugin, Queue, Result, Rewriter};
use loom::sync::atomic::{AtomicBool, Ordering};
use loom::thread;

const CL_COMPLETE: i32 = 0;
const CL_SUBMITTED: i32 = 2;
const CL_COMMAND_NDRANGE_KERNEL: u32 = 0x11F0;

// All loom threads run on the test's OS thread, so they share these without synchronisation.
std::thread_local! {
    static QUEUE: RefCell<Option<Queue>> = const { RefCell::new(None) };
    static JOINS: RefCell<Vec<(u64, Option<&'static str>)>> = const { RefCell::new(Vec::new()) };
}

/// Logs each dispatch's kernel object with its call, and each call that returns.
struct CallLogger(Host, Vec<&'static str>);

impl Plugin for CallLogger {
    const INFO: Info = Info::new("call-logger", "For tests").needs(Needs::OPENCL_CALLS);

    fn new(host: &Host) -> Result<Self> {
        Ok(Self(host.clone(), Vec::new()))
    }

    fn rewriter(&mut self, queue: &Queue) -> Rewriter<Self> {
        QUEUE.set(Some(queue.clone()));
        let calls = self.0.opencl_calls(queue).unwrap();
        Rewriter::new(move |batch, _| {
            for dispatch in batch.dispatches() {
                let join = (dispatch.kernel_object(), calls.of(dispatch).map(|call| call.name()));
                JOINS.with_borrow_mut(|joins| joins.push(join));
            }
        })
    }

    fn event(&mut self, event: Event<'_>) -> Result {
        if let Event::Opencl(OpenclEvent::Returned { call, .. }) = event {
            self.1.push(call.name());
        }
        Ok(())
    }

    fn command(&mut self, _: &[&str]) -> Result<String> {
        Ok(self.1.concat())
    }
}

fn check_model(body: fn(Gpu, sim::Switch, Arc<Observer>)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(2));
    builder.max_branches = 10_000;
    builder.check(move || {
        JOINS.take();
        let gpu = Gpu::new();
        let plugin = gpu.load::<CallLogger>("").unwrap();
        let observer = gpu.observe_opencl().unwrap();
        body(gpu, plugin, observer);
    });
}

fn write_dispatch(observer: &Observer, queue: &sim::Queue, kernel: u64) {
    let (slot, handle) =
        (queue.reserve().unwrap(), QUEUE.with_borrow(|stored| stored.as_ref().unwrap().handle()));
    let index = slot.index();
    // SAFETY: `handle` points to the descriptor of `queue`, which is borrowed for this call.
    observer.on_slots_reserved(unsafe { &*handle }, index, 1);
    slot.publish(KernelDispatch::new(kernel));
    queue.ring_for(index);
}

fn take_sorted_joins() -> Vec<(u64, Option<&'static str>)> {
    let mut joins = JOINS.take();
    joins.sort();
    joins
}

#[test]
fn packet_keeps_its_call_regardless_of_the_draining_thread() {
    check_model(|gpu, _, observer| {
        let queue = Arc::new(gpu.queue(4));
        let threads = [(1, c"a"), (2, c"b")].map(|(kernel, name)| {
            let (observer, queue) = (Arc::clone(&observer), Arc::clone(&queue));
            thread::spawn(move || {
                _ = observer
                    .trace_call(name, [0; 2], || (write_dispatch(&observer, &queue, kernel), 0))
            })
        });
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        write_dispatch(&observer, &queue, 3);
        gpu.run();
        assert_eq!(take_sorted_joins(), [(1, Some("a")), (2, Some("b")), (3, None)]);
    });
}

#[test]
fn queue_thread_may_submit_early_and_event_handles_may_be_reused() {
    const EVENT: usize = 0x1000;
    check_model(|gpu, _, observer| {
        let queue = Arc::new(gpu.queue(4));
        for (kernel, name) in [(1, c"a"), (2, c"b")] {
            let (thread_observer, queue) = (Arc::clone(&observer), Arc::clone(&queue));
            let (queue_thread, _) = observer.trace_call(name, [0; 2], || {
                observer.on_event_created(EVENT, CL_COMMAND_NDRANGE_KERNEL);
                let submit = move || {
                    thread_observer.on_event_status_changed(EVENT, CL_SUBMITTED, 0);
                    write_dispatch(&thread_observer, &queue, kernel);
                    // A command that belongs to no traced call.
                    thread_observer.on_event_status_changed(2 * EVENT, CL_SUBMITTED, 0);
                    write_dispatch(&thread_observer, &queue, kernel + 2);
                    thread_observer.on_event_status_changed(EVENT, CL_COMPLETE, 0);
                };
                (thread::spawn(submit), 0)
            });
            queue_thread.join().unwrap();
            gpu.run();
        }
        assert_eq!(take_sorted_joins(), [(1, Some("a")), (2, Some("b")), (3, None), (4, None)]);
    });
}

#[test]
fn full_call_log_loses_no_call_for_the_queue_thread() {
    check_model(|gpu, _, observer| {
        let queue = Arc::new(gpu.queue(4));
        let enqueue = |event, name| {
            let create = || (observer.on_event_created(event, CL_COMMAND_NDRANGE_KERNEL), 0);
            observer.trace_call(name, [0; 2], create);
        };
        let submit = |events: &'static [usize]| {
            let (observer, queue) = (Arc::clone(&observer), Arc::clone(&queue));
            thread::spawn(move || {
                for &event in events {
                    observer.on_event_status_changed(event, CL_SUBMITTED, 0);
                    write_dispatch(&observer, &queue, event as u64);
                }
            })
        };
        enqueue(1, c"a");
        enqueue(2, c"b");
        gpu.run();
        let queue_thread = submit(&[2]);
        enqueue(3, c"c");
        queue_thread.join().unwrap();
        submit(&[3, 1]).join().unwrap();
        gpu.run();
        assert_eq!(take_sorted_joins(), [(1, Some("a")), (2, Some("b")), (3, Some("c"))]);
    });
}

#[test]
fn full_event_queue_loses_and_reorders_no_event() {
    check_model(|gpu, plugin, observer| {
        let is_done = Arc::new(AtomicBool::new(false));
        let (has_ended, thread_observer) = (Arc::clone(&is_done), Arc::clone(&observer));
        let caller = thread::spawn(move || {
            for name in [c"a", c"b", c"c", c"d"] {
                thread_observer.trace_call(name, [0; 2], || ((), 0));
            }
            has_ended.store(true, Ordering::Release);
        });
        // No timer runs, so only a full event queue or the command triggers a delivery.
        while !is_done.load(Ordering::Acquire) {
            gpu.run_workers();
            thread::yield_now();
        }
        caller.join().unwrap();
        assert_eq!(plugin.command("").unwrap(), "abcd");
    });
}
