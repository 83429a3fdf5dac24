//! The output format of the `log` plugin.

use aqlhook::Rewriter;
use aqlhook::aql::{Barrier, KernelDispatch};
use aqlhook::sim::Gpu;

#[test]
fn each_line_has_the_shadow_index_and_the_hardware_id() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("packets, so far.txt");
    let gpu = Gpu::new();
    gpu.load::<aqlhook_log::Log>(&format!("out='{}'", path.display())).unwrap();
    let queue = gpu.queue(4);
    queue.add(Rewriter::new(|batch, out| {
        batch.into_iter().for_each(|packet| _ = out.forward(packet).insert_before(Barrier::new()))
    }));
    let kernel = gpu.define("a\nb", &[]);
    queue.submit((0..10).map(|index| KernelDispatch::new(kernel.object() + index % 2)));
    gpu.run();

    let launches =
        queue.received().into_iter().filter(|received| received.packet.launch().is_some());
    let expected: String = launches
        .enumerate()
        .map(|(index, received)| {
            let name = [r"a\nb", "(unnamed)"][index % 2];
            format!("queue=1 index={index} id={} {} kernel={name}\n", received.id, received.packet)
        })
        .collect();
    assert_eq!(expected.lines().count(), 10);
    assert_eq!(std::fs::read_to_string(path).unwrap(), expected);
}
