//! Swaps that are rejected because the launch could deadlock or overflow its stack.

use std::sync::mpsc;

use aqlhook::aql::{CodeProperties, KernelDescriptor, KernelDispatch, PgmRsrc1};
use aqlhook::sim::{self, Gpu, QueueOptions};
use aqlhook::{Kernel, Rewriter, SideKernel};

/// A kernel with no arguments, and a changed descriptor.
fn define_kernel(gpu: &Gpu, change: impl FnOnce(&mut KernelDescriptor)) -> Kernel {
    let plain = gpu.define("kernel", &[]);
    let mut descriptor = *plain.descriptor().unwrap();
    change(&mut descriptor);
    let image = sim::KernelImage {
        name: "kernel".into(),
        descriptor: zerocopy::transmute!(descriptor),
        metadata: plain.metadata_bytes().into(),
    };
    let file = sim::code_object_of("amdgcn-amd-amdhsa--gfx90a", 5, [&image]);
    Kernel::clone(&gpu.load_code_object(file).kernel("kernel"))
}

#[test]
fn cooperative_launch_rejects_a_clone_that_needs_more_resources() {
    let changes: [fn(&mut KernelDescriptor); 5] = [
        |_| {},
        |descriptor| {
            descriptor.compute_pgm_rsrc1 = PgmRsrc1::new().with_granulated_workitem_vgpr_count(1)
        },
        |descriptor| {
            descriptor.compute_pgm_rsrc1 = PgmRsrc1::new().with_granulated_wavefront_sgpr_count(1)
        },
        |descriptor| descriptor.group_segment_fixed_size = 4,
        |descriptor| descriptor.private_segment_fixed_size = 4,
    ];
    let try_swaps = |shared| {
        changes.map(|change| {
            let (gpu, (sender, receiver)) = (Gpu::new(), mpsc::channel());
            let (original, clone) = (define_kernel(&gpu, |_| {}), define_kernel(&gpu, change));
            let queue = gpu.queue_with(QueueOptions { shared, ..QueueOptions::default() });
            let rewriter = Rewriter::new(move |batch, out| {
                batch
                    .dispatches()
                    .for_each(|launch| sender.send(out.swap(launch, &clone, ()).is_ok()).unwrap())
            });
            queue.add(rewriter.with_swaps(0));
            queue.submit([KernelDispatch::new(original.object())]);
            receiver.try_recv().unwrap()
        })
    };
    assert_eq!(
        (try_swaps(false), try_swaps(true)),
        ([true; 5], [true, false, false, false, false])
    );
}

#[test]
fn prologue_with_a_dynamic_stack_is_rejected() {
    let gpu = Gpu::new();
    let stack = CodeProperties::new().with_uses_dynamic_stack(true);
    let (queue, side_kernel) = (
        gpu.queue(64),
        define_kernel(&gpu, |descriptor| descriptor.kernel_code_properties = stack),
    );
    let rewriter = Rewriter::new(move |batch, out| {
        batch.into_iter().for_each(|packet| {
            _ = out.forward(packet).prologue(SideKernel::new(&side_kernel, 1, 1), ())
        })
    });
    let switch = queue.add(rewriter.with_swaps(0));
    queue.submit([KernelDispatch::new(1)]);
    gpu.run();
    assert!(switch.failure().is_some_and(|cause| cause.contains("dynamic stack")));
    assert_eq!(queue.received().len(), 1);
}
