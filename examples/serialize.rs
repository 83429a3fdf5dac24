//! Inserts a barrier before each dispatch, and prints the dispatch's hardware queue id from a marker.
#![forbid(unsafe_code)]

use aqlhook::aql::Barrier;
use aqlhook::{Host, Info, Needs, Output, Plugin, Queue, Result, Rewriter};

struct Serialize(Output);

impl Plugin for Serialize {
    const INFO: Info = Info::new("serialize", "Runs each queue's kernels one at a time")
        .needs(Needs::KERNELS)
        .needs(Needs::OUTPUT);

    fn new(host: &Host) -> Result<Self> {
        Ok(Self(host.output()))
    }

    fn rewriter(&mut self, _: &Queue) -> Rewriter<Self> {
        let output = self.0.clone();
        Rewriter::new(move |batch, out| {
            for dispatch in batch.dispatches() {
                let (output, kernel) = (output.clone(), dispatch.kernel().clone());
                out.forward(dispatch).insert_before(Barrier::after_earlier_packets()).marker(
                    move |placement| {
                        writeln!(output, "packet {} is {kernel}", placement.packet_id())
                    },
                );
            }
        })
    }
}

aqlhook::export_plugin!(Serialize);
