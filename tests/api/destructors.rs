//! A panic in any of a plugin's destructors does not reach the application.

use std::cell::Cell;

use aqlhook::sim::Gpu;
use aqlhook::{Host, Info, Needs, Opt, Plugin, Queue, Result, Rewriter};
use aqlhook_test_support::packets::*;

thread_local!(static PANIC_COUNT: Cell<usize> = const { Cell::new(0) });

/// Panics on drop if its field is true.
struct PanicOnDrop(bool);

impl Drop for PanicOnDrop {
    fn drop(&mut self) {
        if self.0 {
            PANIC_COUNT.set(PANIC_COUNT.get() + 1);
            panic!("dropped");
        }
    }
}

struct DestructorPlugin {
    panic_site: String,
    _guard: PanicOnDrop,
}

impl Plugin for DestructorPlugin {
    const INFO: Info = Info::new("destructors", "For tests")
        .needs(Needs::COMPLETION)
        .options(&[Opt::text("in", "whose destructor panics")]);

    fn new(host: &Host) -> Result<Self> {
        let panic_site: String = host.option("in")?;
        Ok(Self { _guard: PanicOnDrop(panic_site == "plugin"), panic_site })
    }

    fn rewriter(&mut self, _: &Queue) -> Rewriter<Self> {
        let (panic_site, guard) =
            (self.panic_site.clone(), PanicOnDrop(self.panic_site == "rewriter"));
        Rewriter::new(move |batch, out| {
            let _ = &guard;
            for packet in batch {
                let [marker, completion, gate] =
                    ["marker", "completion", "gate"].map(|name| PanicOnDrop(panic_site == name));
                out.forward(packet)
                    .marker(move |_| std::mem::forget(marker))
                    .on_complete(move |_: &mut Self, _| std::mem::forget(completion))
                    .gate(move |_: &mut Self, _| std::mem::forget(gate));
            }
        })
    }
}

#[test]
fn destructor_panics_during_queue_destruction_are_contained() {
    for panic_site in ["rewriter", "marker", "completion", "gate", "plugin"] {
        PANIC_COUNT.set(0);
        let gpu = Gpu::new();
        let plugin = gpu.load::<DestructorPlugin>(&format!("in={panic_site}")).unwrap();
        gpu.queue(4).submit(create_dispatches(1..=4));
        gpu.run();
        assert_eq!(
            plugin.failure(),
            (panic_site != "plugin").then_some("it panicked: dropped"),
            "{panic_site}"
        );

        let queue = gpu.queue(4);
        queue.submit(create_dispatches(1..=4));
        gpu.finish();
        assert_eq!(get_received_tags(&queue), [1, 2, 3, 4]);
        drop((queue, plugin, gpu));
        assert!(PANIC_COUNT.get() > 0, "{panic_site}");
    }
}
