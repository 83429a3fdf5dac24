//! Times every dispatch, and lists the kernels that took the most GPU time.
#![forbid(unsafe_code)]

use std::{cmp::Reverse, collections::HashMap, time::Duration};

use aqlhook::{Host, Info, Kernel, Needs, Opt, Output, Plugin, Queue, Result, Rewriter};

struct Slowest {
    totals: HashMap<Kernel, Duration>,
    top: usize,
    output: Output,
}

impl Plugin for Slowest {
    const INFO: Info = Info::new("slowest", "Lists the kernels that took the most GPU time")
        .needs(Needs::KERNELS)
        .needs(Needs::COMPLETION)
        .needs(Needs::OUTPUT)
        .options(&[Opt::integer("top", "how many to list").default("10")]);

    fn new(host: &Host) -> Result<Self> {
        Ok(Self { totals: HashMap::new(), top: host.option("top")?, output: host.output() })
    }

    fn rewriter(&mut self, _: &Queue) -> Rewriter<Self> {
        Rewriter::<Self>::new(|batch, out| {
            for dispatch in batch.dispatches() {
                let kernel = dispatch.kernel().clone();
                out.forward(dispatch).on_complete(|plugin, completion| {
                    *plugin.totals.entry(kernel).or_default() += completion.duration();
                });
            }
        })
    }

    fn finish(&mut self) -> Result {
        let mut totals = Vec::from_iter(&self.totals);
        totals.sort_by_key(|(kernel, total)| (Reverse(**total), kernel.id()));
        for (kernel, total) in totals.into_iter().take(self.top) {
            writeln!(self.output, "{total:>10.1?}  {kernel}");
        }
        Ok(())
    }
}

aqlhook::export_plugin!(Slowest);
