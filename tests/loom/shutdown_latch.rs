//! A loom model of the latch between the threads that end a process and the monitor thread.

use aqlhook::host::shutdown_latch::{ExitKind, ShutdownLatch};
use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;

/// Two threads call `request` with their numbers, while the monitor runs `check_request` and writes
/// the output. Each thread must see that output once the latch is done, and the same signal.
fn check_model(
    request: fn(&ShutdownLatch, usize),
    check_request: fn(&ShutdownLatch),
    check_end: fn(&ShutdownLatch),
) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(3));
    builder.check(move || {
        let shared = Arc::new((ShutdownLatch::default(), UnsafeCell::new(false)));
        let threads = [1, 2].map(|number| {
            let shared = Arc::clone(&shared);
            thread::spawn(move || {
                let (latch, is_written) = &*shared;
                request(latch, number);
                // SAFETY: loom runs one thread at a time, and fails the model on a race.
                assert!(!latch.is_done() || is_written.with(|flag| unsafe { *flag }));
                latch.get_signal()
            })
        });
        let (latch, is_written) = &*shared;
        while !latch.is_requested() {
            thread::yield_now();
        }
        check_request(latch);
        // SAFETY: loom runs one thread at a time, and fails the model on a race.
        is_written.with_mut(|flag| unsafe { *flag = true });
        latch.set_done();

        let [first, second] = threads.map(|thread| thread.join().unwrap());
        assert!(first == second && latch.is_immediate());
        check_end(latch);
    });
}

#[test]
fn monitor_sees_which_thread_is_exiting() {
    check_model(
        |latch, number| {
            latch.request_exit([ExitKind::Normal, ExitKind::Immediate][number - 1], number)
        },
        |latch| assert!(latch.is_exiting(1) || latch.is_exiting(2)),
        |latch| assert!(latch.is_exiting(1) && latch.is_exiting(2) && latch.get_signal().is_none()),
    );
}

#[test]
fn all_threads_agree_on_the_first_signal() {
    check_model(
        |latch, number| latch.request_termination(number as i32),
        |latch| assert!(latch.get_signal().is_some() && latch.is_immediate()),
        |latch| assert!(!latch.is_exiting(1) && !latch.is_exiting(2)),
    );
}
