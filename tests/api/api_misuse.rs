//! Handlers with unbounded output, and emitters that are used after `rewrite` returns.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use aqlhook::MAX_ADDED_TO_BATCH;
use aqlhook::sim::Gpu;
use aqlhook_test_support::c_plugins::Library;
use aqlhook_test_support::packets::*;

#[test]
fn rule_8_unbounded_handler_writes_are_truncated_and_the_original_runs_once() {
    let gpu = Gpu::new();
    let (queue, done) = (gpu.queue(4096), gpu.signal(2));
    let packet_count = Arc::new(AtomicUsize::new(0));
    let handler_packet_count = Arc::clone(&packet_count);
    // This handler runs second, and counts the excess packets instead of forwarding them.
    queue.register(move |packets, _, writer| match packets.len() {
        1 => writer.write(packets),
        count => _ = handler_packet_count.fetch_add(count, Ordering::Relaxed),
    });
    queue.register(|packets, _, writer| {
        let excess_packets = create_dispatches([9; 1024]);
        (0..MAX_ADDED_TO_BATCH / 1024 + 10).for_each(|_| writer.write(&excess_packets));
        (0..2).for_each(|_| writer.write(packets));
    });
    queue.submit([create_signalling_dispatch(1, done), create_signalling_dispatch(2, done)]);
    gpu.run();
    assert_eq!((get_received_tags(&queue), gpu.value(done)), (vec![1, 2], 0));
    assert_eq!(packet_count.load(Ordering::Relaxed), MAX_ADDED_TO_BATCH);
}

#[test]
fn rule_11_using_an_emitter_outside_its_call_disables_the_plugin() {
    let library = Library::build("tests/fixtures/plugins/escaped_emitter.c", &["-pthread"]);
    for call_site in ["nowhere", "marker", "thread", "command"] {
        let gpu = Gpu::new();
        let plugin =
            gpu.load_library(&format!("{}:in={call_site}", library.path.display())).unwrap();
        let queue = gpu.queue(64);
        queue.submit(create_dispatches([1, 2]));
        let _ = plugin.command("anything");
        gpu.run();
        let expected_cause =
            "`aqlhook_emitter` was used after `rewrite()` returned, or from another thread";
        assert_eq!(
            plugin.failure(),
            (call_site != "nowhere").then_some(expected_cause),
            "{call_site}"
        );
        assert_eq!(get_received_tags(&queue), [1, 2]);
    }
}
