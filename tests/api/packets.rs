//! Packet accessors and formatting, and the simulator's packet validation.

use aqlhook::aql::*;
use aqlhook::sim::{Fault, Gpu};

#[test]
fn each_kind_prints_as_one_line() {
    let header =
        Header::of(PacketType::KERNEL_DISPATCH).with_barrier(true).with_release(FenceScope::System);
    let classic = KernelDispatch {
        header,
        grid_size: [256, 2, 1],
        completion_signal: Signal(0x40),
        ..KernelDispatch::new(0xA0)
    };
    let mut pm4 = [0; 64];
    pm4[..20].copy_from_slice(&[0, 0, 1, 0, 0, 0, 0, 0, 0x10, 0, 0, 0, 2, 0, 0, 0, 7, 0, 0x80, 0]);
    let lines: [(Packet, &str); 9] = [
        (
            classic.into(),
            "dispatch object=0xa0 grid=256x2x1 workgroup=1x1x1 lds=0 scratch=0 kernarg=0x0 barrier=1 release=system signal=0x40",
        ),
        (
            ExtendedDispatch {
                cluster_count_x: 3,
                cluster_size: [2, 1, 1],
                workgroup_size: [64, 1, 1],
                ..ExtendedDispatch::new(0xA0)
            }
            .into(),
            "extended-dispatch object=0xa0 grid=384x1x1 workgroup=64x1x1 lds=0 scratch=0 kernarg=0x0 cluster=2x1x1",
        ),
        (AgentDispatch::new(7).into(), "agent-dispatch function=7 arguments=0x0,0x0,0x0,0x0"),
        (Barrier::all([Signal(1), Signal::NONE, Signal(2)]).into(), "barrier-and waits=0x1,0x2"),
        (Barrier::any([Signal(1)]).into(), "barrier-or waits=0x1"),
        (
            BarrierValue { mask: 0xF, ..BarrierValue::new(Signal(1), Condition::LT, 3) }.into(),
            "barrier-value waits=0x1 mask=0xf condition=LT value=3",
        ),
        (Packet::from_bytes(pm4), "pm4 address=0x200000010 words=7"),
        (Marker::new(None, [0; 6]).into(), "marker handler=0x0"),
        (Packet::from_bytes([0xAB; 64]), &format!("unknown bytes={}", "ab".repeat(64))),
    ];
    for (packet, line) in lines {
        assert_eq!(packet.to_string(), line);
    }
}

#[test]
fn classic_and_extended_dispatches_share_accessors() {
    let classic = KernelDispatch {
        setup: 2,
        workgroup_size: [8, 4, 1],
        grid_size: [48, 20, 1],
        ..KernelDispatch::new(1)
    };
    let extended = ExtendedDispatch {
        setup: 2,
        workgroup_size: [8, 4, 1],
        cluster_count_x: 3,
        cluster_count_y: 5,
        cluster_size: [2, 1, 1],
        ..ExtendedDispatch::new(1)
    };
    let edit = |packet: Packet| {
        let launch = packet.launch().unwrap().with_kernel_object(2).with_kernarg_address(3);
        launch.with_group_segment_size(4).with_private_segment_size(5)
    };
    let (classic, edited) = (edit(classic.into()), edit(extended.into()));
    assert_eq!(
        (classic.to_string(), classic.dimensions()),
        (edited.to_string(), edited.dimensions())
    );
    let expected = ExtendedDispatch {
        kernel_object: 2,
        kernarg_address: 3,
        group_segment_size: 4,
        private_segment_size: 5,
        ..extended
    };
    assert_eq!(Packet::from(edited), expected.into());
}

#[test]
fn simulator_faults_on_invalid_packets() {
    let valid = KernelDispatch::new(1);
    let rejected: [(Packet, Fault); 11] = [
        (AgentDispatch::new(0).into(), Fault::PacketFormat),
        (
            BarrierValue {
                format: VendorFormat(0x77),
                ..BarrierValue::new(Signal::NONE, Condition::EQ, 0)
            }
            .into(),
            Fault::PacketFormat,
        ),
        (KernelDispatch { header: valid.header.with_reserved(1), ..valid }.into(), Fault::Reserved),
        (BarrierValue::new(Signal::NONE, Condition(4), 0).into(), Fault::Reserved),
        (KernelDispatch { setup: 0, ..valid }.into(), Fault::Dimensions),
        (KernelDispatch { grid_size: [1, 2, 1], ..valid }.into(), Fault::Dimensions),
        (KernelDispatch { workgroup_size: [1025, 1, 1], ..valid }.into(), Fault::WorkgroupSize),
        (KernelDispatch { group_segment_size: 65_537, ..valid }.into(), Fault::GroupSegmentSize),
        (KernelDispatch::new(0).into(), Fault::NullKernel),
        (
            KernelDispatch { completion_signal: Signal(8), ..valid }.into(),
            Fault::UnknownSignal(Signal(8)),
        ),
        (Barrier::all([Signal(8)]).into(), Fault::UnknownSignal(Signal(8))),
    ];
    for (packet, fault) in rejected {
        let gpu = Gpu::new();
        let queue = gpu.queue(64);
        queue.submit([valid.into(), packet, valid.into()]);
        gpu.run();
        assert_eq!((queue.fault(), queue.received().len()), (Some((1, fault)), 1), "{packet}");
    }
}

#[test]
fn barriers_wait_for_their_signals() {
    let gpu = Gpu::new();
    let (a, b) = (gpu.signal(1), gpu.signal(0x31));
    let waits: [Packet; 4] = [
        Barrier::all([a, b]).into(),
        Barrier::any([a, b]).into(),
        BarrierValue { mask: 0xF, ..BarrierValue::new(b, Condition::GTE, 2) }.into(),
        ExtendedDispatch { dependency_signal: b, ..ExtendedDispatch::new(1) }.into(),
    ];
    let queues = waits.map(|packet| {
        let queue = gpu.queue(64);
        queue.submit([packet]);
        queue
    });
    let store_and_count_received = |signal, value| {
        gpu.store(signal, value);
        gpu.run();
        queues.each_ref().map(|queue| queue.received().len())
    };
    assert_eq!(store_and_count_received(a, 1), [0, 0, 0, 0]);
    assert_eq!(store_and_count_received(a, 0), [0, 1, 0, 0]);
    assert_eq!(store_and_count_received(b, 2), [0, 1, 1, 0]);
    assert_eq!(store_and_count_received(b, 0), [1, 1, 1, 1]);
}
