//! The bytes that a clone receives, on code objects as clang writes them.

use std::sync::{Arc, LazyLock, mpsc};

use aqlhook::aql::{Barrier, ExtendedDispatch, FenceScope, KernelDispatch, Launch, Packet};
use aqlhook::sim::{self, Gpu, LoadedCode, LoadedKernel, Parameter};
use aqlhook::{BUFFER_BYTES_PER_QUEUE, Kernel, Rewriter, SideKernel};
use aqlhook_test_support::clang;
use aqlhook_test_support::requires;

const PRELOAD: [&str; 2] = ["-mllvm", "-amdgpu-kernarg-preload-count=16"];

/// Runs a test for each GPU and code object version, with and without preloaded arguments.
fn with_each_build(test: impl Fn(&Gpu, &LoadedCode)) {
    static BUILDS: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
        let mut builds = Vec::new();
        for isa in ["gfx90a", "gfx942"] {
            for (version, flags) in [(4, &[][..]), (5, &[]), (6, &[]), (5, &PRELOAD)] {
                builds.push(clang::compile(&["clones.cl"], isa, version, flags));
            }
        }
        builds
    });
    for bytes in &*BUILDS {
        let gpu = Gpu::new();
        let code = gpu.load_code_object(bytes.clone());
        println!("{} in version {}", code.isa(), code.version());
        test(&gpu, &code);
    }
}

/// Returns kernarg bytes that are all nonzero, with adjacent bytes distinct.
fn create_kernarg_pattern(kernel: &Kernel) -> Vec<u8> {
    (0..kernel.kernarg_size()).map(|offset| (offset % 251 + 1) as u8).collect()
}

fn create_launch(gpu: &Gpu, kernel: &Kernel) -> KernelDispatch {
    KernelDispatch {
        setup: 3,
        grid_size: [1000, 14, 6],
        workgroup_size: [16, 4, 2],
        group_segment_size: kernel.descriptor().unwrap().group_segment_fixed_size,
        kernarg_address: gpu.allocate(&create_kernarg_pattern(kernel)),
        ..KernelDispatch::new(kernel.object())
    }
}

/// Returns a receiver of each launch of `kernel` and its kernarg bytes.
fn record_launches(kernel: &LoadedKernel) -> mpsc::Receiver<(Launch, Vec<u8>)> {
    let (sender, calls) = mpsc::channel();
    kernel.clone().runs(move |call| _ = sender.send((call.launch(), call.kernargs().to_vec())));
    calls
}

/// Swaps `packet` for `clone`. Returns the clone's launch and kernarg bytes, or why the swap was
/// declined.
fn swap_packet(
    gpu: &Gpu,
    packet: impl Into<Packet>,
    clone: &LoadedKernel,
    extra: &'static [&'static [u8]],
) -> Result<(Launch, Vec<u8>), String> {
    let (queue, calls, packet) = (gpu.queue(64), record_launches(clone), packet.into());
    let (kernel, (sender, reasons)) = (Kernel::clone(clone), mpsc::channel());
    let rewriter = Rewriter::new(move |batch, out| {
        let declined =
            batch.dispatches().filter_map(|launch| out.swap(launch, &kernel, extra).err());
        declined.for_each(|error| sender.send(error.to_string()).unwrap());
    });
    let switch = queue.add(rewriter.with_swaps(0));
    queue.submit([packet]);
    gpu.run();
    assert_eq!(switch.failure(), None);
    calls.try_recv().map_err(|_| {
        assert_eq!(
            Vec::from_iter(queue.received().iter().map(|received| received.packet)),
            [packet]
        );
        reasons.try_recv().unwrap()
    })
}

#[requires(clang)]
#[test]
fn unaligned_arguments_keep_their_offsets_and_missing_geometry_is_computed() {
    with_each_build(|gpu, code| {
        let (original, clone) = (code.kernel("plain"), code.kernel("plain_clone"));
        let (classic, original_bytes) =
            (create_launch(gpu, &original), create_kernarg_pattern(&original));
        assert!(original.arguments().iter().all(|argument| !argument.is_hidden()));
        let extended = ExtendedDispatch {
            setup: 2,
            workgroup_size: [16, 4, 1],
            cluster_size: [2, 3, 1],
            cluster_count_x: 5,
            kernarg_address: classic.kernarg_address,
            ..ExtendedDispatch::new(original.object())
        };
        for (packet, blocks, group_sizes) in [
            (Packet::from(classic), [62u32, 3, 3], [16u16, 4, 2, 8, 2, 0]),
            (extended.into(), [10, 3, 1], [16, 4, 1, 0, 0, 0]),
        ] {
            let (clone_launch, bytes) =
                swap_packet(gpu, packet, &clone, &[&[0xAA], &[0xBB; 8]]).unwrap();
            let mut expected = vec![0; clone.kernarg_size()];
            for range in [0..12, 16..42] {
                expected[range.clone()].copy_from_slice(&original_bytes[range]);
            }
            expected[42] = 0xAA;
            expected[48..56].fill(0xBB);
            let before = packet.launch().unwrap();
            if code.version() > 4 {
                expected[56..68].copy_from_slice(aqlhook::bytemuck::cast_slice(&blocks));
                expected[68..80].copy_from_slice(aqlhook::bytemuck::cast_slice(&group_sizes));
                expected[56 + 64] = before.dimensions();
            }
            assert_eq!(bytes, expected);
            assert_eq!(
                (clone_launch.grid_size(), clone_launch.dimensions()),
                (before.grid_size(), before.dimensions())
            );
            let header = Packet::from(clone_launch).header();
            assert_eq!(header.packet_type(), packet.header().packet_type());
            assert_eq!([header.acquire(), header.release()], [FenceScope::System; 2]);
        }
        assert_eq!(gpu.read::<u8>(classic.kernarg_address, original_bytes.len()), original_bytes);
    });
}

#[requires(clang)]
#[test]
fn preloaded_words_are_all_in_the_buffer() {
    let (sender, preloads) = mpsc::channel();
    with_each_build(|gpu, code| {
        let (original, clone) = (code.kernel("greedy"), code.kernel("greedy_clone"));
        let (_, bytes) =
            swap_packet(gpu, create_launch(gpu, &original), &clone, &[&[7; 8]]).unwrap();
        let preload = clone.descriptor().unwrap().kernarg_preload;
        if preload.length() > 0 {
            let words =
                &bytes[4 * usize::from(preload.offset())..][..4 * usize::from(preload.length())];
            assert_eq!(words, [&create_kernarg_pattern(&original)[..9], &[0; 7], &[7; 8]].concat());
        }
        sender.send(preload.length() > 0).unwrap();
    });
    let preloads = Vec::from_iter(preloads.try_iter());
    assert_eq!(preloads.iter().filter(|&&value| value).count(), preloads.len() / 4);
}

#[requires(clang)]
#[test]
fn hidden_arguments_move_after_the_extra_argument() {
    with_each_build(|gpu, code| {
        let (original, clone) = (code.kernel("greedy"), code.kernel("greedy_clone"));
        let (_, bytes) =
            swap_packet(gpu, create_launch(gpu, &original), &clone, &[&[7; 8]]).unwrap();
        let (original_bytes, mut expected) =
            (create_kernarg_pattern(&original), vec![0; clone.kernarg_size()]);
        expected[..9].copy_from_slice(&original_bytes[..9]);
        expected[16..24].fill(7);
        let hidden = &original.arguments()[2..];
        for argument in hidden.iter().filter(|argument| argument.value_kind() != "hidden_none") {
            let range = argument.range();
            expected[range.start + 8..range.end + 8].copy_from_slice(&original_bytes[range]);
        }
        assert!(hidden.iter().any(|argument| argument.value_kind() == "hidden_hostcall_buffer"));
        assert_eq!(bytes, expected);
    });
}

#[requires(clang)]
#[test]
fn dynamic_lds_follows_static_lds_and_scratch_is_the_maximum() {
    with_each_build(|gpu, code| {
        let clone = code.kernel("tiled_clone");
        let needed = clone.descriptor().unwrap().private_segment_fixed_size;
        assert!(needed >= 400);
        for (private_segment_size, scratch) in [(0, needed), (4096, 4096)] {
            let tiled = create_launch(gpu, &code.kernel("tiled"));
            let packet =
                KernelDispatch { group_segment_size: 256 + 1000, private_segment_size, ..tiled };
            let (clone_launch, _) = swap_packet(gpu, packet, &clone, &[]).unwrap();
            assert_eq!(
                (clone_launch.group_segment_size(), clone_launch.private_segment_size()),
                (400 + 1000, scratch)
            );
        }

        // OpenCL passes the dynamic part's offset, which has to clear the clone's 400 bytes.
        let pointed = create_launch(gpu, &code.kernel("pointed"));
        gpu.write(pointed.kernarg_address + 8, &[256u32]);
        let packet = KernelDispatch { group_segment_size: 256 + 1000, ..pointed };
        let (clone_launch, bytes) =
            swap_packet(gpu, packet, &code.kernel("pointed_clone"), &[]).unwrap();
        assert_eq!(
            (clone_launch.group_segment_size(), &bytes[8..12]),
            (512 + 1000, &512u32.to_le_bytes()[..])
        );
        let clone = code.kernel("pointed_clone");
        let size = clone
            .read_arguments(&bytes)
            .find(|argument| argument.value_kind() == "hidden_dynamic_lds_size");
        assert_eq!(
            size.and_then(|argument| argument.get()),
            (code.version() > 4).then_some(1000u32)
        );
    });
}

#[requires(clang)]
#[test]
fn incompatible_clone_is_declined_and_the_original_runs() {
    with_each_build(|gpu, code| {
        let plain = create_launch(gpu, &code.kernel("plain"));
        let large_lds_dispatch = KernelDispatch { group_segment_size: 25_537, ..plain };
        for (packet, clone, reason) in [
            (plain, "plain_short", "the clone takes 1 arguments, and the original 5"),
            (plain, "plain_other", "argument 1 is by_value of 4 bytes in the clone"),
            (plain, "plain_clone", "expects arguments of [1, 8] bytes"),
            (plain, "plain_greedy", "hidden_hostcall_buffer"),
            (plain, "plain_fixed", "only workgroups of 64x1x1"),
            (plain, "plain_narrow", "allows 64 work-items"),
            (large_lds_dispatch, "plain_large", "40000 bytes of LDS"),
            (KernelDispatch { kernarg_address: 0, ..plain }, "plain_large", "no arguments"),
            (KernelDispatch::new(64), "plain_large", "no readable code object"),
        ] {
            let message = swap_packet(gpu, packet, &code.kernel(clone), &[]).unwrap_err();
            assert!(message.contains(reason), "{clone}: {message}");
        }
        // The same pairs, with launches that just fit.
        let full =
            KernelDispatch { group_segment_size: 25_536, workgroup_size: [64, 1, 1], ..plain };
        for clone in ["plain_large", "plain_fixed", "plain_narrow"] {
            swap_packet(gpu, full, &code.kernel(clone), &[]).unwrap();
        }

        let other_gpu_code = gpu.load_code_object_on(Some(1), code.bytes().to_vec());
        assert!(
            swap_packet(gpu, full, &other_gpu_code.kernel("plain"), &[])
                .unwrap_err()
                .contains("another GPU")
        );
        let unloaded = gpu.load_code_object(code.bytes()).kernel("plain");
        unloaded.unload();
        assert!(swap_packet(gpu, full, &unloaded, &[]).unwrap_err().contains("unloaded"));
    });
}

#[requires(clang)]
#[test]
fn in_flight_swaps_have_separate_buffers_up_to_the_queue_limit() {
    const COUNT: usize = 3000;
    const WORDS: usize = 4096;
    with_each_build(|gpu, code| {
        let clone = code.kernel("greedy_clone").runs(|call| {
            let [out, _, probe]: [u64; 3] =
                aqlhook::bytemuck::pod_read_unaligned(&call.kernargs()[..24]);
            let last = probe + 8 * (WORDS as u64 - 1);
            call.write(last, &[call.read::<u64>(last, 1)[0] + out]);
        });
        let (queue, clone, (sender, results)) =
            (gpu.queue(4096), Kernel::clone(&clone), mpsc::channel());
        let swapped = Arc::new(());
        let in_flight_token = Arc::clone(&swapped);
        let rewriter = Rewriter::new(move |batch, out| {
            for dispatch in batch.dispatches() {
                let probe = out.swap_with_probe::<u64>(dispatch, &clone, (), WORDS).unwrap();
                let (sender, in_flight_token) = (sender.clone(), Arc::clone(&in_flight_token));
                out.forward(dispatch).on_complete(move |(), done| {
                    sender.send(probe.read(done)[WORDS - 1]).unwrap();
                    drop(in_flight_token);
                });
            }
        });
        queue.add(rewriter.with_swaps(8 * WORDS));
        queue.stall();
        let original = code.kernel("greedy");
        queue.submit((0..COUNT as u64).map(|number| original.dispatch((number, 0u8))));
        gpu.run();
        // Each buffer is rounded up to a power of two.
        assert_eq!(Arc::strong_count(&swapped) - 2, BUFFER_BYTES_PER_QUEUE / (16 * WORDS));
        queue.resume();
        gpu.run();
        assert!(results.try_iter().eq(0..COUNT as u64));
    });
}

#[requires(clang)]
#[test]
fn side_kernels_run_in_order_and_the_signal_waits_for_the_epilogue() {
    with_each_build(|gpu, code| {
        let (done, (sender, steps)) = (gpu.signal(1), mpsc::channel());
        let (observer, send_step) = (gpu.clone(), sender.clone());
        let side = code.kernel("side").runs(move |call| {
            let [probe, step]: [u64; 2] =
                aqlhook::bytemuck::pod_read_unaligned(&call.kernargs()[..16]);
            call.write(probe, &[call.read::<u64>(probe, 1)[0] * 10 + step]);
            assert_eq!((call.launch().grid_size(), observer.value(done)), ([130, 1, 1], 1));
            send_step.send(call.kernargs()[16].into()).unwrap();
        });
        let clone = code.kernel("greedy_clone").runs(|call| {
            let probe = aqlhook::bytemuck::pod_read_unaligned(&call.kernargs()[16..24]);
            call.write(probe, &[call.read::<u64>(probe, 1)[0] * 10 + 5]);
        });
        let (queue, side, clone) = (gpu.queue(64), Kernel::clone(&side), Kernel::clone(&clone));
        let rewriter = Rewriter::new(move |batch, out| {
            for dispatch in batch.dispatches() {
                let probe = out.swap_with_probe::<u64>(dispatch, &clone, (), 1).unwrap();
                let (launch, sender) = (SideKernel::new(&side, 130, 64), sender.clone());
                out.forward(dispatch)
                    .epilogue(launch, (probe.address(), 8))
                    .prologue(launch, (probe.address(), 1))
                    .on_complete(move |(), done| sender.send(probe.read(done)[0]).unwrap())
                    .epilogue(launch, (probe.address(), 9));
            }
        });
        queue.add(rewriter.with_swaps(8));
        queue.submit([KernelDispatch {
            completion_signal: done,
            ..create_launch(gpu, &code.kernel("greedy"))
        }]);
        gpu.run();
        let blocks = if code.version() > 4 { 2 } else { 0 };
        assert_eq!(Vec::from_iter(steps.try_iter()), [blocks, blocks, blocks, 1589]);
        assert_eq!(gpu.value(done), 0);
        let headers =
            Vec::from_iter(queue.received().iter().map(|received| received.packet.header()));
        assert!(headers[1..].iter().all(|header| header.barrier()));
        assert!(
            headers[..4]
                .iter()
                .all(|header| [header.acquire(), header.release()] == [FenceScope::System; 2])
        );
        code.unload();
    });
}

/// A queue on which `read(value)` is swapped for a clone that reports `value`.
struct SwappingQueue {
    gpu: Gpu,
    queue: sim::Queue,
    code: LoadedCode,
    switch: sim::Switch,
    clone_values: mpsc::Receiver<u64>,
}

impl SwappingQueue {
    /// The plugin panics at a dispatch of `fail`.
    fn new() -> Self {
        let (gpu, value) = (Gpu::new(), [Parameter::value::<u64>("value")]);
        let kernels = ["read", "clone", "write", "fail"].map(|name| (name, &value[..]));
        let code = gpu.load_code_object(sim::code_object(kernels));
        let (sender, clone_values) = mpsc::channel();
        let clone = code.kernel("clone").runs(move |call| _ = sender.send(call.argument("value")));
        code.kernel("write").runs(|call| call.write(call.argument("value"), &[42u64]));
        let (queue, clone) = (gpu.queue(64), Kernel::clone(&clone));
        let rewriter = Rewriter::new(move |batch, out| {
            for dispatch in batch.dispatches() {
                assert_ne!(dispatch.kernel().name(), "fail");
                if dispatch.kernel().name() == "read" {
                    out.swap(dispatch, &clone, ()).unwrap();
                }
            }
        });
        let switch = queue.add(rewriter.with_swaps(0));
        Self { gpu, queue, code, switch, clone_values }
    }

    /// Submits a kernel that writes 42 to the argument of the `read` after it.
    fn submit_write_and_read(&self) {
        let mut read = self.code.kernel("read").dispatch((1u64,));
        read.header.set_barrier(true);
        self.queue.submit([self.code.kernel("write").dispatch((read.kernarg_address,)), read]);
    }

    fn run_clones(&self) -> Vec<u64> {
        self.gpu.run();
        self.clone_values.try_iter().collect()
    }
}

#[test]
fn clone_gets_arguments_that_an_earlier_kernel_writes() {
    let fixture = SwappingQueue::new();
    fixture.submit_write_and_read();
    assert_eq!(fixture.run_clones(), [42]);
}

#[test]
fn pending_argument_copy_outlives_its_plugin() {
    let fixture = SwappingQueue::new();
    fixture.queue.stall();
    fixture.submit_write_and_read();
    fixture.queue.submit([fixture.code.kernel("fail").dispatch((0u64,))]);
    assert!(fixture.switch.failure().is_some());
    fixture.queue.resume();
    assert_eq!(fixture.run_clones(), [42]);
}

#[test]
fn clone_gets_arguments_that_the_host_writes_before_it_releases_a_signal() {
    for has_barrier_packet in [true, false] {
        let fixture = SwappingQueue::new();
        let (read, ready) = (fixture.code.kernel("read").dispatch((1u64,)), fixture.gpu.signal(1));
        let extended = ExtendedDispatch {
            kernarg_address: read.kernarg_address,
            dependency_signal: ready,
            ..ExtendedDispatch::new(read.kernel_object)
        };
        match has_barrier_packet {
            true => fixture.queue.submit([Packet::from(Barrier::all([ready])), read.into()]),
            false => fixture.queue.submit([extended]),
        };
        assert!(fixture.run_clones().is_empty());
        fixture.gpu.write(read.kernarg_address, &[7u64]);
        fixture.gpu.store(ready, 0);
        assert_eq!(fixture.run_clones(), [7]);
        let received = fixture.queue.received();
        let adds_ordering = received.iter().any(|received| received.packet.header().barrier());
        assert!(!adds_ordering, "{received:?}");
    }
}

#[test]
fn swap_without_dependencies_adds_no_packet() {
    let fixture = SwappingQueue::new();
    fixture.queue.submit([1u64, 2].map(|value| fixture.code.kernel("read").dispatch((value,))));
    assert_eq!(fixture.run_clones(), [1, 2]);
    assert_eq!(fixture.queue.received().len(), 2);
}

#[test]
fn argument_slices_do_not_change_when_the_application_reuses_the_memory() {
    let (gpu, (sender, values)) = (Gpu::new(), mpsc::channel());
    let (queue, application) = (gpu.queue(64), gpu.clone());
    let rewriter = Rewriter::new(move |batch, out| {
        let [first, second] = Vec::from_iter(batch.dispatches()).try_into().unwrap();
        let read_before_flush = first.kernargs();
        let (callback_sender, callback_application) = (sender.clone(), application.clone());
        out.forward(second).before_resume(move |(), done| {
            let kernargs = done.kernargs();
            callback_application.write(done.packet().launch().unwrap().kernarg_address(), &[9u8]);
            callback_sender.send(kernargs[0]).unwrap();
        });
        out.flush();
        for dispatch in [first, second] {
            application.write(dispatch.kernarg_address(), &[3u8]);
        }
        sender.send(read_before_flush[0]).unwrap();
        sender.send(second.kernargs()[0]).unwrap();
    });
    queue.add(rewriter);
    let kernel = gpu.define("kernel", &[Parameter::value::<u8>("value")]);
    queue.submit([1u8, 2].map(|value| kernel.dispatch((value,))));
    gpu.run();
    assert_eq!(Vec::from_iter(values.try_iter()), [1, 2, 3]);
}

#[test]
fn slice_of_a_shared_probe_does_not_change_when_a_later_launch_writes_it() {
    let (gpu, (sender, values)) = (Gpu::new(), mpsc::channel());
    let (original, clone) =
        (gpu.define("original", &[]), gpu.define("clone", &[Parameter::pointer("probe")]));
    let clone = clone.runs(|call| call.write(call.argument("probe"), &[5u8; 9]));
    let (queue, clone, later_launch) = (gpu.queue(64), Kernel::clone(&clone), gpu.clone());
    let rewriter = Rewriter::new(move |batch, out| {
        for dispatch in batch.dispatches() {
            let probe = out.swap_with_shared_probe::<u8>(dispatch, &clone, (), 9).unwrap();
            let (sender, later_launch) = (sender.clone(), later_launch.clone());
            out.forward(dispatch).on_complete(move |(), done| {
                let bytes = done.buffer(probe.address());
                later_launch.write(probe.address(), &[6u8; 9]);
                sender.send([bytes.to_vec(), probe.read(done).collect()]).unwrap();
            });
        }
    });
    queue.add(rewriter.with_swaps(0));
    queue.submit([original.dispatch(())]);
    gpu.run();
    assert_eq!(values.try_recv().unwrap(), [[5; 9], [6; 9]]);
}
