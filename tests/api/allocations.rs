//! Rule 12: in the steady state, the launching thread allocates nothing.

use aqlhook::aql::{Barrier, Packet};
use aqlhook::sim::{self, Gpu, Parameter};
use aqlhook::{Clones, Host, Info, Needs, Plugin, Queue, Result, Rewriter};
use aqlhook_test_support::allocator;
use aqlhook_test_support::packets::*;

/// Uses every service on every dispatch, and counts what has completed.
struct AllServicesPlugin(u64);

impl Plugin for AllServicesPlugin {
    const INFO: Info = Info::new("busy", "For tests")
        .needs(Needs::KERNELS)
        .needs(Needs::COMPLETION)
        .needs(Needs::ORIGIN);

    fn new(_: &Host) -> Result<Self> {
        Ok(Self(0))
    }

    fn rewriter(&mut self, _: &Queue) -> Rewriter<Self> {
        let rewriter = Rewriter::new(|batch, out| {
            for launch in batch.dispatches() {
                let captured = [launch.kernel().name().len() as u64; 12];
                let address = out.buffer(launch, 4096, |bytes| bytes[0] = 1);
                out.edit(launch, launch.with_kernarg_address(address))
                    .insert_before(Barrier::new())
                    .marker(move |_| _ = std::hint::black_box(captured))
                    .on_complete(move |plugin: &mut Self, _| {
                        plugin.0 += u64::from(captured[0] > 0)
                    });
            }
        });
        rewriter.with_buffers(4096)
    }

    fn command(&mut self, _: &[&str]) -> Result<String> {
        Ok(self.0.to_string())
    }
}

/// Gives each dispatch's clone a 4 KiB probe, and counts the bytes that come back.
struct SwapPlugin(Clones, usize);

impl Plugin for SwapPlugin {
    const INFO: Info = AllServicesPlugin::INFO;

    fn new(host: &Host) -> Result<Self> {
        Ok(Self(Clones::new(host), 0))
    }

    fn rewriter(&mut self, _: &Queue) -> Rewriter<Self> {
        let clones = self.0.clone();
        let rewriter = Rewriter::<Self>::new(move |batch, out| {
            for launch in batch.dispatches() {
                out.instrument::<u8>(launch, &clones, 4096, |plugin, _, probe| {
                    plugin.1 += probe.len()
                })
                .unwrap();
            }
        });
        rewriter.with_swaps(4096)
    }

    fn command(&mut self, _: &[&str]) -> Result<String> {
        Ok(self.1.to_string())
    }
}

/// Submits `batch` 50 times. Only the first 5 submissions may allocate.
fn assert_no_allocations_after_warmup(gpu: &Gpu, queue: &sim::Queue, batch: &[Packet]) {
    let count_round_allocations = || {
        let before = allocator::get_allocation_count();
        queue.try_submit(batch).unwrap();
        let allocations = allocator::get_allocation_count() - before;
        gpu.run();
        allocations
    };
    let rounds = Vec::from_fn(50, |_| count_round_allocations());
    assert!(rounds[0] > 0, "the counter works");
    assert_eq!(rounds[5..], [0; 45]);
}

#[test]
fn swap_does_not_allocate_after_warmup() {
    let (gpu, parameters) = (Gpu::new(), [Parameter::pointer("out"), Parameter::pointer("probe")]);
    let plugin = gpu.load::<SwapPlugin>("").unwrap();
    let code = gpu.load_code_object(sim::code_object([
        ("k", &parameters[..1]),
        ("__amd_crk_kPv", &parameters),
    ]));
    assert_no_allocations_after_warmup(
        &gpu,
        &gpu.queue(64),
        &[code.kernel("k").dispatch((0u64,)).into(); 40],
    );
    assert_eq!(plugin.command("").unwrap(), (2000 * 4096).to_string());
}

#[test]
fn launch_does_not_allocate_after_warmup() {
    // The smaller ring overflows into the backlog in every round.
    for slots in [64, 1024] {
        let gpu = Gpu::new();
        let plugins = [
            gpu.load::<AllServicesPlugin>("").unwrap(),
            gpu.load::<AllServicesPlugin>("kernel=unnamed,every=1").unwrap(),
        ];
        let (queue, done) = (gpu.queue(slots), gpu.signal(1000));
        queue.register(|packets, _, writer| writer.write(packets));
        let batch =
            [create_dispatches(1..=39), vec![create_signalling_dispatch(40, done)]].concat();
        assert_no_allocations_after_warmup(&gpu, &queue, &batch);
        assert_eq!(plugins.map(|plugin| plugin.command("").unwrap()), ["2000", "2000"]);
    }
}
