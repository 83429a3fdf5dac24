//! A loom model of the history.
#![cfg(aqlhook_loom)]

use std::sync::Arc;

use aqlhook::Rewriter;
use aqlhook::aql::Barrier;
use aqlhook::sim::Gpu;
use aqlhook_test_support::loom_models::*;
use aqlhook_watchdog::Watchdog;

#[test]
fn report_during_a_launch_shows_no_wrong_id() {
    explore_schedules(3, || {
        let gpu = Gpu::new();
        let switch = gpu.load::<Watchdog>("timeout=0s").unwrap();
        let (queue, kernel) = (Arc::new(gpu.queue(4)), gpu.define("suspect", &[]).object());
        // The watchdog does not see this barrier, so the kernel's id is not the one it expects.
        queue.add(Rewriter::new(|batch, out| {
            batch
                .into_iter()
                .for_each(|packet| _ = out.forward(packet).insert_before(Barrier::new()))
        }));
        gpu.run();

        let launcher = spawn_with_queue(&queue, move |queue| submit_dispatch(queue, kernel));
        let report = switch.command("report").unwrap();
        launcher.join().unwrap();
        assert!(!report.contains("packet 0:"), "{report}");
        if report.contains("write index 2") {
            assert!(report.contains("packet 1 (the program's 0): suspect"), "{report}");
        }
    });
}
