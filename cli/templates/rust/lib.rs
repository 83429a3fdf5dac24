//! An aqlhook plugin that counts launches and adds up their GPU time.

use std::time::Duration;

use aqlhook::{Host, Info, Needs, Output, Plugin, Queue, Result, Rewriter};

/// The plugin's state for the whole process.
struct LaunchCounter {
    launches: u64,
    gpu_time: Duration,
    output: Output,
}

impl Plugin for LaunchCounter {
    const INFO: Info = Info::new("PLUGIN_NAME", "Counts launches and their GPU time")
        .needs(Needs::COMPLETION)
        .needs(Needs::OUTPUT)
        .commands("launches  print the number of completed launches");

    fn new(host: &Host) -> Result<Self> {
        Ok(Self { launches: 0, gpu_time: Duration::ZERO, output: host.output() })
    }

    fn rewriter(&mut self, _queue: &Queue) -> Rewriter<Self> {
        // This closure receives each batch of one queue, usually on the thread that launched it.
        Rewriter::<Self>::new(|batch, out| {
            for dispatch in batch.dispatches() {
                // This callback runs later, on another thread, with exclusive access to the plugin.
                out.forward(dispatch).on_complete(|plugin, completion| {
                    plugin.launches += 1;
                    plugin.gpu_time += completion.duration();
                });
            }
        })
    }

    fn command(&mut self, words: &[&str]) -> Result<String> {
        match words {
            ["launches"] => Ok(self.launches.to_string()),
            _ => Err("the only command is `launches`".into()),
        }
    }

    fn finish(&mut self) -> Result {
        let Self { launches, gpu_time, output } = self;
        writeln!(output, "PLUGIN_NAME: {launches} launches took {gpu_time:?}");
        Ok(())
    }
}

aqlhook::export_plugin!(LaunchCounter);

#[cfg(test)]
mod tests {
    use aqlhook::aql::KernelDispatch;
    use aqlhook::sim::{self, Gpu};

    use super::LaunchCounter;

    #[test]
    fn counts_each_launch() {
        let gpu = Gpu::new();
        let plugin = gpu.load::<LaunchCounter>("").unwrap();
        let queue = gpu.queue(64);
        queue.submit([0x1000, 0x2000, 0x3000].map(KernelDispatch::new));
        gpu.run();
        assert_eq!(plugin.command("launches").unwrap(), "3");
    }

    #[test]
    fn obeys_queue_rules() {
        sim::check::<LaunchCounter>("");
    }
}
