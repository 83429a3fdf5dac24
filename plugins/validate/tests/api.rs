//! The findings of the `validate` plugin and their format.

use aqlhook::aql::{
    AgentDispatch, Barrier, BarrierValue, Condition, ExtendedDispatch, FenceScope, KernelDispatch,
    Packet, Signal,
};
use aqlhook::sim::{self, Gpu, LoadedKernel, Parameter, Queue, Switch};
use aqlhook::{Host, Info, Plugin, Result, Rewriter};
use aqlhook_test_support::allocator::CountingAllocator;
use aqlhook_test_support::unloading;
use aqlhook_validate::Validate;
use tempfile::NamedTempFile;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

struct Fixture {
    gpu: Gpu,
    switch: Switch,
    /// Stalled, so that each finding is read before the packet processor consumes its packet.
    queue: Queue,
    kernel: LoadedKernel,
    output: NamedTempFile,
}

impl Fixture {
    fn with_gpu(gpu: Gpu, options: &str) -> Self {
        let output = NamedTempFile::new().unwrap();
        let options = format!("out={},{options}", output.path().display());
        let (switch, queue) = (gpu.load::<Validate>(&options).unwrap(), gpu.queue(8192));
        queue.stall();
        let kernel = gpu.define("scale\x1b", &[Parameter::pointer("x")]);
        Self { gpu, switch, queue, kernel, output }
    }

    fn new(options: &str) -> Self {
        Self::with_gpu(Gpu::new(), options)
    }

    fn create_valid_dispatch(&self) -> KernelDispatch {
        self.kernel.dispatch((0u64,))
    }

    fn read_output(&self) -> String {
        assert_eq!(self.switch.failure(), None);
        std::fs::read_to_string(self.output.path()).unwrap()
    }

    /// The first line of each finding for this packet.
    fn findings(&self, packet: impl Into<Packet>) -> String {
        let before = self.read_output().len();
        self.queue.submit([packet]);
        let new = self.read_output().split_off(before);
        Vec::from_iter(new.lines().filter_map(|line| line.strip_prefix("validate: "))).join("\n")
    }
}

#[test]
fn plugin_obeys_the_queue_rules() {
    sim::check::<Validate>("");
}

#[test]
fn correct_packets_get_no_finding() {
    let fixture = Fixture::new("");
    let (valid, live) = (fixture.create_valid_dispatch(), fixture.gpu.signal(1));
    let unreadable = fixture.gpu.load_code_object(create_empty_code_object()).load_range().start;
    let KernelDispatch { kernel_object, kernarg_address, .. } = valid;
    let extended = ExtendedDispatch::new(kernel_object);
    fixture.queue.submit::<Packet>([
        KernelDispatch { reserved2: 77, completion_signal: live, ..valid }.into(),
        KernelDispatch { setup: 3, workgroup_size: [16, 8, 8], grid_size: [9; 3], ..valid }.into(),
        KernelDispatch { group_segment_size: 64 << 10, ..valid }.into(),
        KernelDispatch::new(fixture.gpu.define("no_arguments", &[]).object()).into(),
        KernelDispatch::new(unreadable).into(),
        ExtendedDispatch { dependency_signal: live, kernarg_address, ..extended }.into(),
        Barrier::new().into(),
        Barrier::any([Signal::NONE, live]).into(),
        BarrierValue { reserved1: [7; 5], ..BarrierValue::new(live, Condition::EQ, 0) }.into(),
    ]);
    fixture.gpu.finish();
    assert_eq!((fixture.read_output().as_str(), fixture.switch.findings()), ("", 0));
}

fn create_empty_code_object() -> Vec<u8> {
    sim::code_object::<'static>([] as [(&str, &[Parameter]); 0])
}

#[test]
fn each_fault_of_a_dispatch_has_its_rule() {
    type Edit = fn(&mut KernelDispatch);
    let cases: [(Edit, &str); 14] = [
        (|dispatch| dispatch.reserved0 = 4, "[reserved] reserved0 is 0x4, and must be 0"),
        (|dispatch| dispatch.setup = 0x101, "[reserved] the reserved part of setup is 0x100"),
        (
            |dispatch| dispatch.header.set_reserved(1),
            "[reserved] the reserved part of the header is 0x1",
        ),
        (
            |dispatch| dispatch.header.set_release(FenceScope::Reserved),
            "[reserved] the release fence has",
        ),
        (|dispatch| dispatch.setup = 0, "[dimensions] the number of dimensions is 0"),
        (|dispatch| dispatch.grid_size[1] = 2, "[dimensions] each size past dimension 1 must be 1"),
        (|dispatch| dispatch.grid_size[0] = 0, "[empty-grid] the grid has no work-items"),
        (
            |dispatch| dispatch.workgroup_size[0] = 0,
            "[workgroup-size] the workgroup has 0 work-items",
        ),
        (
            |dispatch| dispatch.workgroup_size[0] = 1025,
            "[workgroup-size] the workgroup has 1025 work-items",
        ),
        (
            |dispatch| dispatch.group_segment_size = 65537,
            "[lds-limit] the LDS size is 65537; the GPU has 65536",
        ),
        (|dispatch| dispatch.kernel_object = 0, "[kernel] the kernel object is null"),
        (
            |dispatch| dispatch.kernel_object = 64,
            "[kernel] the kernel object 0x40 is in no code object",
        ),
        (
            |dispatch| dispatch.kernarg_address = 0,
            "[kernarg] the kernarg address is null; the kernel takes 8",
        ),
        (
            |dispatch| dispatch.kernarg_address = 8,
            "[kernarg] the kernarg address 0x8 is not aligned to 16",
        ),
    ];
    for (edit, expected) in cases {
        let fixture = Fixture::new("");
        let mut dispatch = fixture.create_valid_dispatch();
        edit(&mut dispatch);
        let actual = fixture.findings(dispatch);
        assert!(
            actual.starts_with(expected) && actual.lines().count() == 1,
            "{expected}\n{actual}"
        );
    }
}

#[test]
fn each_fault_of_another_packet_has_its_rule() {
    let wait = BarrierValue::new(Signal::NONE, Condition::EQ, 0);
    let cases: [(Packet, &str); 7] = [
        (AgentDispatch::new(1).into(), "[packet-type] the packet type AGENT_DISPATCH is not valid"),
        (Packet::from_bytes([0x42; 64]), "[packet-type] the packet type PacketType(0x42)"),
        (Packet::from_bytes([0; 64]), "[vendor-format] the vendor format 0 is unknown"),
        (Barrier { reserved2: 1, ..Barrier::new() }.into(), "[reserved] reserved2 is 0x1"),
        (Barrier::any([]).into(), "[endless-barrier] a barrier-OR with no signal never ends"),
        (BarrierValue { condition: Condition(4), ..wait }.into(), "[reserved] the condition is 4"),
        (BarrierValue { signal: Signal(8), ..wait }.into(), "[signal] the awaited signal 0x8 has"),
    ];
    for (packet, expected) in cases {
        let actual = Fixture::new("").findings(packet);
        assert!(
            actual.starts_with(expected) && actual.lines().count() == 1,
            "{expected}\n{actual}"
        );
    }
}

#[test]
fn destroyed_signal_is_detected_in_each_field() {
    let fixture = Fixture::new("");
    let destroyed = fixture.gpu.signal(0);
    fixture.gpu.destroy_signal(destroyed);
    let extended = ExtendedDispatch::new(fixture.gpu.define("none", &[]).object());
    for (packet, role) in [
        (
            Packet::from(fixture.create_valid_dispatch()).with_completion_signal(destroyed),
            "completion",
        ),
        (Barrier::all([Signal::NONE, destroyed]).into(), "awaited"),
        (ExtendedDispatch { dependency_signal: destroyed, ..extended }.into(), "dependency"),
    ] {
        let problem =
            format!("the {role} signal {destroyed} has been destroyed, or never was a signal");
        assert_eq!(fixture.findings(packet), format!("[signal] {problem}"));
    }
}

#[test]
fn unloaded_kernel_and_non_descriptor_address_are_diagnosed() {
    let fixture = Fixture::new("");
    let launch = fixture.create_valid_dispatch();
    fixture.kernel.unload();
    fixture.gpu.run();
    assert!(fixture.findings(launch).ends_with(r"has been unloaded; it was scale\u{1b}"));

    let fixture = Fixture::new("");
    let stray = KernelDispatch::new(fixture.kernel.object() + 8);
    assert!(fixture.findings(stray).ends_with("but is no kernel's descriptor"));
}

/// Sets each dispatch's kernarg address to null.
struct KernargClearer;

impl Plugin for KernargClearer {
    const INFO: Info = Info::new("clearer", "For tests");

    fn new(_: &Host) -> Result<Self> {
        Ok(Self)
    }

    fn rewriter(&mut self, _: &aqlhook::Queue) -> Rewriter<Self> {
        Rewriter::new(|batch, out| {
            batch
                .dispatches()
                .for_each(|launch| _ = out.edit(launch, launch.with_kernarg_address(0)));
        })
    }
}

#[test]
fn finding_names_the_packet_and_its_writer() {
    let gpu = Gpu::new();
    gpu.load::<KernargClearer>("skip=1").unwrap();
    let fixture = Fixture::with_gpu(gpu, "");
    let null = KernelDispatch { kernarg_address: 0, ..fixture.create_valid_dispatch() };
    fixture.queue.submit([null, fixture.create_valid_dispatch()]);
    let finding = |index, author| {
        format!(
            "validate: [kernarg] the kernarg address is null; the kernel takes 8 bytes\n  \
             packet {index} of queue 1 on GPU 0, written by {author}\n  \
             kernel: scale\\u{{1b}}\n  {null}\n"
        )
    };
    assert_eq!(
        fixture.read_output(),
        finding(0, "the application") + &finding(1, "plugin clearer")
    );
}

#[test]
fn fault_that_repeats_is_shown_once_and_always_counted() {
    let fixture = Fixture::new("limit=3");
    fixture
        .queue
        .submit([KernelDispatch { reserved0: 1, ..fixture.create_valid_dispatch() }; 1000]);
    let kernels = (0..5).map(|number| fixture.gpu.define(&format!("k{number}"), &[]).dispatch(()));
    fixture.queue.submit(kernels.map(|launch| KernelDispatch { setup: 0, ..launch }));
    let summary = "validate: 1000 findings of [reserved], 1 shown\n\
                   validate: 5 findings of [dimensions], 3 shown\n";
    assert_eq!(fixture.switch.command("summary").unwrap(), summary);
    fixture.gpu.finish();
    assert_eq!(fixture.read_output().matches("written by").count(), 4);
    assert!(fixture.read_output().ends_with(summary));
    assert_eq!(fixture.switch.findings(), 1005);
}

#[test]
fn rules_can_be_ignored_by_name() {
    let fixture = Fixture::new("ignore= Empty_Grid + reserved");
    let bad = KernelDispatch {
        reserved0: 1,
        grid_size: [0, 1, 1],
        setup: 0,
        ..fixture.create_valid_dispatch()
    };
    assert!(fixture.findings(bad).starts_with("[dimensions]"));
    assert_eq!(fixture.switch.findings(), 1);
    let error = Gpu::new().load::<Validate>("ignore=grid").err().unwrap().to_string();
    assert!(error.contains("there is no rule \"grid\"; the choices are packet-type, "), "{error}");
}

#[test]
fn random_packets_do_not_fail_the_plugin() {
    let fixture = Fixture::new("");
    let mut state = 1u64;
    let mut byte = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 56) as u8
    };
    for number in 0..4000 {
        let mut bytes = [(); 64].map(|()| byte());
        (bytes[0], bytes[2]) = ([0, 2, 3, 4, 5][number % 5], bytes[2] % 5);
        if number % 3 == 0 {
            bytes[32..40].copy_from_slice(&fixture.kernel.object().to_le_bytes());
        }
        fixture.queue.submit([Packet::from_bytes(bytes)]);
    }
    assert!(fixture.read_output().lines().count() < 400 && fixture.switch.findings() >= 4000);
}

#[test]
fn unloaded_code_objects_are_freed() {
    let gpu = Gpu::new();
    gpu.load::<Validate>("").unwrap();
    unloading::assert_unloaded_modules_are_freed(&gpu, &gpu.queue(64));
}
