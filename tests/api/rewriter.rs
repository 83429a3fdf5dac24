//! Valid and invalid edits of a batch by a rewriter.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use aqlhook::aql::{Barrier, ExtendedDispatch, FenceScope, Header, Packet, PacketType, Signal};
use aqlhook::sim::{Gpu, Queue, QueueOptions, marker};
use aqlhook::{Batch, Emitter, MAX_ADDED_TO_BATCH, Rewriter};
use aqlhook_test_support::packets::*;

fn get_received_packets(queue: &Queue) -> Vec<Packet> {
    queue.received().iter().map(|received| received.packet).collect()
}

/// Appends a digit to every tag.
fn create_digit_appender(digit: u64) -> Rewriter {
    Rewriter::new(move |batch, out| {
        for launch in batch.dispatches() {
            out.edit(launch, launch.with_kernel_object(launch.kernel_object() * 10 + digit));
        }
    })
}

fn create_barrier_inserter() -> Rewriter {
    Rewriter::new(|batch, out| {
        batch.into_iter().for_each(|packet| _ = out.forward(packet).insert_before(Barrier::new()))
    })
}

/// Returns the hardware queue's packets after a rewriter replaces `original` with `replacement`.
fn run_replacement(gpu: &Gpu, original: Packet, replacement: Vec<Packet>) -> Vec<Packet> {
    let queue = gpu.queue(64);
    queue.add(Rewriter::new(move |batch, out| {
        batch.into_iter().for_each(|packet| _ = out.replace(packet, &replacement))
    }));
    queue.submit([original]);
    gpu.run();
    get_received_packets(&queue)
}

fn with_ordering(
    packet: Packet,
    barrier: bool,
    acquire: FenceScope,
    release: FenceScope,
) -> Packet {
    packet.with_header(
        packet.header().with_barrier(barrier).with_acquire(acquire).with_release(release),
    )
}

#[test]
fn insertions_are_ordered_around_their_packet_regardless_of_call_order() {
    let gpu = Gpu::new();
    let queue = gpu.queue(64);
    let (sender, placements) = mpsc::channel();
    queue.add(Rewriter::new(move |batch, out| {
        let (second, sender) = (batch.into_iter().nth(1).unwrap(), sender.clone());
        out.forward(second)
            .insert_after(create_dispatch(21))
            .marker(move |placement| sender.send(placement.packet_id()).unwrap());
        out.forward(second)
            .insert_before(create_dispatch(18))
            .insert_before(create_dispatch(19))
            .insert_after(create_dispatch(22));
    }));
    queue.submit(create_dispatches([10, 20, 30]));
    gpu.run();
    assert_eq!(get_received_tags(&queue), [10, 18, 19, 20, 21, 22, 30]);
    assert_eq!((placements.try_recv(), queue.doorbells()), (Ok(3), 1));
}

#[test]
fn rule_4_insertion_does_not_separate_a_marker_from_its_packet() {
    let gpu = Gpu::new();
    let queue = gpu.queue(64);
    queue.add(create_barrier_inserter());
    queue.register(|packets, _, writer| writer.write(packets));
    queue.submit([marker(1), create_dispatch(1), marker(2)]);
    gpu.run();
    queue.submit([create_dispatch(2)]);
    gpu.run();
    assert_eq!(get_reported_ids(&queue), [(1, 1), (2, 3)]);
    assert_eq!(get_hardware_ids(&queue), [(1, 1), (2, 3)]);
}

#[test]
fn trailing_marker_fires_after_its_timeout() {
    let gpu = Gpu::new();
    let queue = gpu.queue(64);
    queue.add(create_barrier_inserter());
    queue.submit([marker(1)]);
    gpu.advance(Duration::from_millis(99));
    queue.submit([create_dispatch(1), marker(2)]);
    gpu.advance(Duration::from_millis(99));
    assert_eq!(get_reported_ids(&queue), [(1, 1)]);
    gpu.advance(Duration::from_millis(101));
    assert_eq!(get_reported_ids(&queue), [(1, 1), (2, 258)]);
}

#[test]
fn rule_3_packet_gets_the_id_that_its_marker_reported_before_it_was_published() {
    for slots in [2, 4, 64, 256, 512] {
        let gpu = Gpu::new();
        let queue = gpu.queue(slots);
        queue.add(create_barrier_inserter());
        for tag in 1..=3 {
            queue.submit([marker(tag)]);
            gpu.advance(Duration::from_millis(100));
            gpu.advance(Duration::from_millis(100));
            assert_eq!(get_reported_ids(&queue).len() as u64, tag);
            queue.submit([create_dispatch(tag)]);
            gpu.run();
        }
        assert_eq!(get_reported_ids(&queue), get_hardware_ids(&queue), "{slots} slots");
    }
}

#[test]
fn rule_5_handlers_run_first_and_a_paused_plugin_keeps_its_chain_position() {
    let gpu = Gpu::new();
    let queue = gpu.queue(64);
    let (first, second) =
        (queue.add(create_digit_appender(1)), queue.add(create_digit_appender(2)));
    queue.register(|packets, _, writer| {
        writer.write(&[create_dispatch(get_tag(&packets[0]).unwrap() * 10 + 7)])
    });
    let changes: [&dyn Fn(); 4] =
        [&|| {}, &|| first.set_enabled(false), &|| first.set_enabled(true), &|| second.remove()];
    for change in changes {
        change();
        queue.submit([create_dispatch(9)]);
    }
    gpu.run();
    assert_eq!(get_received_tags(&queue), [9712, 972, 9712, 971]);
}

#[test]
fn rule_6_flush_submits_up_to_the_last_edited_packet_with_one_doorbell() {
    let gpu = Gpu::new();
    let queue = gpu.queue(64);
    queue.add(Rewriter::new(|batch, out| {
        out.forward(batch.into_iter().nth(1).unwrap());
        out.flush();
        out.flush();
    }));
    let (sender, batches) = mpsc::channel();
    queue.add(Rewriter::new(move |batch, _| {
        sender.send(Vec::from_iter(batch.into_iter().map(|packet| packet.index()))).unwrap()
    }));
    queue.submit(create_dispatches(1..=5));
    assert_eq!(Vec::from_iter(batches.try_iter()), [vec![0, 1], vec![2, 3, 4]]);
    assert_eq!(queue.doorbells(), 2);
}

#[test]
fn packets_that_a_batch_handler_passes_in_place_keep_their_indices() {
    let queue = Gpu::new()
        .queue_with(QueueOptions { handlers_take_batches: true, ..QueueOptions::default() });
    let (sender, indices) = mpsc::channel();
    queue.add(Rewriter::new(move |batch, _| {
        batch.into_iter().for_each(|packet| sender.send(packet.index()).unwrap())
    }));
    queue.register(|packets, _, writer| {
        [&packets[1..], &create_dispatches([7, 8])].into_iter().for_each(|run| writer.write(run))
    });
    queue.submit(create_dispatches(1..=3));
    assert_eq!(Vec::from_iter(indices.try_iter()), [1, 2, 0, 0]);
}

#[test]
fn rule_11_dropping_a_packet_preserves_its_signal_barrier_bit_and_fences() {
    let gpu = Gpu::new();
    let done = gpu.signal(1);
    let with_original_fields = |packet| {
        with_ordering(packet, true, FenceScope::Agent, FenceScope::System)
            .with_completion_signal(done)
    };
    assert_eq!(
        run_replacement(&gpu, with_original_fields(create_dispatch(1)), vec![]),
        [with_original_fields(Barrier::new().into())]
    );
    assert_eq!(gpu.value(done), 0);
    assert_eq!(run_replacement(&gpu, create_dispatch(1), vec![]), []);
}

#[test]
fn rule_11_replacement_inherits_ordering_and_completion_signal() {
    use FenceScope::{Agent, None, System};
    let gpu = Gpu::new();
    let (done, own_signal) = (gpu.signal(3), gpu.signal(1));
    let original = with_ordering(create_signalling_dispatch(1, done), true, Agent, System);

    let stripped = run_replacement(&gpu, original, vec![create_dispatch(2)]);
    assert_eq!(stripped, [with_ordering(create_signalling_dispatch(2, done), true, Agent, System)]);

    let copied = run_replacement(
        &gpu,
        original,
        vec![
            create_signalling_dispatch(2, done),
            create_signalling_dispatch(3, done),
            create_dispatch(4),
        ],
    );
    let last = with_ordering(create_signalling_dispatch(4, done), true, None, System);
    assert_eq!(
        copied,
        [with_ordering(create_dispatch(2), true, Agent, None), create_dispatch(3), last]
    );

    let with_own_signal =
        run_replacement(&gpu, original, vec![create_signalling_dispatch(2, own_signal)]);
    let trailing_barrier =
        with_ordering(Barrier::new().into(), true, None, System).with_completion_signal(done);
    assert_eq!(
        with_own_signal,
        [
            with_ordering(create_signalling_dispatch(2, own_signal), true, Agent, None),
            trailing_barrier
        ]
    );
    assert_eq!((gpu.value(done), gpu.value(own_signal)), (0, 0));
}

#[test]
fn rule_11_extended_dispatch_keeps_its_dependency() {
    let gpu = Gpu::new();
    let dependency_signal = gpu.signal(0);
    let original = ExtendedDispatch { dependency_signal, ..ExtendedDispatch::new(1) }.into();
    assert_eq!(
        run_replacement(&gpu, original, vec![create_dispatch(2)]),
        [Barrier::all([dependency_signal]).into(), create_dispatch(2)]
    );
    assert_eq!(run_replacement(&gpu, original, vec![original]), [original]);
}

#[test]
fn rule_11_inserted_copy_does_not_complete_the_applications_signal() {
    let gpu = Gpu::new();
    let (queue, done) = (gpu.queue(64), gpu.signal(1));
    queue.add(Rewriter::new(|batch, out| {
        batch.into_iter().for_each(|packet| {
            _ = out.forward(packet).insert_before(*packet).insert_after(*packet)
        });
    }));
    queue.submit([create_signalling_dispatch(1, done)]);
    gpu.run();
    assert_eq!(
        get_received_packets(&queue),
        [create_dispatch(1), create_signalling_dispatch(1, done), create_dispatch(1)]
    );
}

#[test]
fn rule_11_panic_keeps_flushed_edits_and_forwards_remaining_originals() {
    let gpu = Gpu::new();
    let queue = gpu.queue(64);
    let (captured, (fired, firings)) = (Arc::new(()), mpsc::channel());
    let weak_captured = Arc::downgrade(&captured);
    let faulty = queue.add(Rewriter::new(move |batch, out| {
        for packet in batch {
            let (captured, fired, index) = (weak_captured.upgrade(), fired.clone(), packet.index());
            out.edit(packet, create_dispatch(100 + index))
                .marker(move |_| fired.send((index, captured.is_some())).unwrap());
            match index {
                0 => out.flush(),
                3 => panic!("at index {index}"),
                _ => {}
            }
        }
    }));
    queue.add(create_digit_appender(9));
    queue.submit([
        create_dispatch(1),
        marker(29),
        create_dispatch(2),
        create_dispatch(3),
        create_dispatch(4),
    ]);
    queue.submit([create_dispatch(5)]);
    gpu.run();
    assert_eq!(get_received_tags(&queue), [1009, 29, 39, 49, 59]);
    assert_eq!(get_reported_ids(&queue), [(29, 1)]);
    assert_eq!(Vec::from_iter(firings.try_iter()), [(0, true)]);
    assert_eq!(Arc::strong_count(&captured), 1, "the markers that never fired have been dropped");
    assert_eq!(faulty.failure(), Some("it panicked: at index 3"));
}

#[test]
fn rule_11_panic_in_a_marker_loses_no_packet() {
    let gpu = Gpu::new();
    let queue = gpu.queue(4);
    let faulty = queue.add(Rewriter::new(|batch, out| {
        batch
            .into_iter()
            .for_each(|packet| _ = out.forward(packet).marker(|_| panic!("in a marker")));
    }));
    queue.submit(create_dispatches(1..=9));
    gpu.run();
    assert_eq!(
        (get_received_tags(&queue), faulty.failure()),
        (Vec::from_iter(1..=9), Some("it panicked: in a marker"))
    );
}

#[test]
fn rule_violation_disables_the_plugin_and_names_the_rule() {
    type Violation = fn(Batch<'_>, &mut Emitter<'_>);
    fn insert_before_first(batch: Batch<'_>, out: &mut Emitter<'_>, packet: Packet) {
        out.forward(batch.into_iter().next().unwrap()).insert_before(packet);
    }
    let violations: [(Violation, &str); 5] = [
        (
            |batch, out| {
                Vec::from_iter(batch)
                    .into_iter()
                    .take(2)
                    .rev()
                    .for_each(|packet| _ = out.drop(packet))
            },
            "(rule 1)",
        ),
        (
            |batch, out| {
                insert_before_first(
                    batch,
                    out,
                    create_dispatch(1).with_header(Header::of(PacketType::INVALID)),
                )
            },
            "(rule 2)",
        ),
        (|batch, out| insert_before_first(batch, out, marker(1)), "(rule 4)"),
        (
            |batch, out| {
                (0..=MAX_ADDED_TO_BATCH)
                    .for_each(|_| insert_before_first(batch, out, create_dispatch(7)))
            },
            "(rule 8)",
        ),
        (|batch, out| batch.into_iter().for_each(|packet| _ = out.drop(packet)), "(rule 9)"),
    ];
    for (violation, rule) in violations {
        let gpu = Gpu::new();
        let queue = gpu.queue(64);
        let faulty = queue.add(Rewriter::new(violation));
        queue.submit([create_dispatch(1), create_dispatch(2), Packet::from_bytes([0x42; 64])]);
        gpu.run();
        assert_eq!(get_received_packets(&queue), create_dispatches([1, 2]));
        assert!(faulty.failure().unwrap().ends_with(rule), "{:?}", faulty.failure());
    }
}

#[test]
fn destroying_a_queue_drops_its_rewriters_and_waiting_markers() {
    let queue = Gpu::new().queue(4);
    let captured = Arc::new(Signal::NONE);
    let in_rewriter = Arc::clone(&captured);
    queue.add(Rewriter::new(move |batch, out| {
        for packet in batch {
            let in_marker = Arc::clone(&in_rewriter);
            out.forward(packet).marker(move |_| drop(in_marker));
        }
    }));
    queue.submit(create_dispatches(1..=4));
    assert_eq!(Arc::strong_count(&captured), 3);
    queue.destroy();
    assert_eq!(Arc::strong_count(&captured), 1);
}
