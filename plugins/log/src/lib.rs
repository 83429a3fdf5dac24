//! Writes one line for each packet, with the application's index and the real packet id.
#![forbid(unsafe_code)]

use std::fmt;

use aqlhook::{Host, Info, Needs, Output, Plugin, Queue, Result, Rewriter};

/// The `log` plugin.
pub struct Log {
    output: Output,
}

impl Plugin for Log {
    const INFO: Info = Info::new("log", "Writes one line for each packet")
        .needs(Needs::OUTPUT)
        .needs(Needs::KERNELS);

    fn new(host: &Host) -> Result<Self> {
        Ok(Self { output: host.output() })
    }

    fn rewriter(&mut self, queue: &Queue) -> Rewriter<Self> {
        let (output, queue) = (self.output.clone(), queue.id());
        Rewriter::new(move |batch, out| {
            for input in batch {
                let (output, index, packet) = (output.clone(), input.index(), *input.packet());
                let kernel = input.dispatch().map(|dispatch| dispatch.kernel().clone());
                out.forward(input).marker(move |placement| {
                    let id = placement.packet_id();
                    // The name is the last field, because it may contain spaces.
                    let name = fmt::from_fn(|f| {
                        kernel.as_ref().map_or(Ok(()), |kernel| write!(f, " kernel={kernel}"))
                    });
                    // Unbuffered, so that a crash does not lose the last lines.
                    output.write_now(format_args!(
                        "queue={queue} index={index} id={id} {packet}{name}\n"
                    ));
                });
            }
        })
    }
}
