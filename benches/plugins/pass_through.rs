//! A plugin that reads each packet and forwards it. Benchmarks load it as a library.

use aqlhook::{Host, Info, Plugin, Queue, Result, Rewriter};

struct PassThrough;

impl Plugin for PassThrough {
    const INFO: Info = Info::new("pass-through", "Passes each packet on");

    fn new(_: &Host) -> Result<Self> {
        Ok(Self)
    }

    fn rewriter(&mut self, _: &Queue) -> Rewriter<Self> {
        Rewriter::new(|batch, out| {
            for packet in batch {
                std::hint::black_box(packet.header());
                out.forward(packet);
            }
        })
    }
}
aqlhook::export_plugin!(PassThrough);
