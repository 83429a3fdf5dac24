//! A chain of two rewriters with markers, on the simulator. It needs no ROCm.

use aqlhook::Rewriter;
use aqlhook::aql::{Barrier, KernelDispatch};
use aqlhook::sim::Gpu;

fn main() {
    let gpu = Gpu::new();
    let queue = gpu.queue(64);

    // The first rewriter reports the hardware queue id of each dispatch.
    queue.add(Rewriter::new(|batch, out| {
        for dispatch in batch.dispatches() {
            let index = dispatch.index();
            out.forward(dispatch).marker(move |placement| {
                println!("marker: packet {index} gets id {}", placement.packet_id())
            });
        }
    }));
    // The second inserts barriers, which change those ids. The markers report the final ids.
    queue.add(Rewriter::new(|batch, out| {
        for dispatch in batch.dispatches() {
            out.forward(dispatch).insert_before(Barrier::after_earlier_packets());
        }
    }));

    queue.submit([0x1000, 0x2000, 0x3000].map(KernelDispatch::new));
    gpu.run();
    for received in queue.received() {
        println!("hardware: id {} {}", received.id, received.packet);
    }
}
