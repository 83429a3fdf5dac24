//! The queue against a reference model, under random chains, batches, failures and stalls.

use aqlhook::sim::QueueOptions;
use aqlhook_test_support::reference_model;
use aqlhook_test_support::reference_model::{Await, Behaviour, Extras, Failure, Step};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn generate_behaviour() -> impl Strategy<Value = Behaviour> {
    (
        1..4u64,
        any::<u32>().no_shrink(),
        0..3u8,
        prop::option::weighted(0.3, 0..3u8),
        0..3u8,
        any::<bool>(),
        any::<bool>(),
    )
        .prop_map(|(every, salt, before, replacements, after, marks, splits)| Behaviour {
            every,
            salt,
            before,
            replacements,
            after,
            marks,
            splits,
        })
}

fn generate_extras() -> impl Strategy<Value = Extras> {
    let awaits =
        prop::sample::select(&[Await::Completion, Await::BeforeResume, Await::Gate, Await::Buffer]);
    let fails = prop::sample::select(&[
        Failure::InRewriter,
        Failure::InvalidPacket,
        Failure::InMarker,
        Failure::InCallback,
    ]);
    (prop::option::of(awaits), prop::option::weighted(0.4, (fails, 0..12u8)))
        .prop_map(|(awaits, fails)| Extras { awaits, fails })
}

fn generate_step() -> impl Strategy<Value = Step> {
    prop_oneof![
        8 => (1..12u8, any::<[bool; 3]>()).prop_map(|(count, [marked, signalled, from_device])| Step::Submit { count, marked, signalled, from_device }),
        2 => any::<bool>().prop_map(Step::Stall),
        2 => any::<bool>().prop_map(Step::HoldReadIndex),
        4 => (1..20u8).prop_map(Step::RunPackets),
        4 => Just(Step::RunWorkers),
        1 => generate_behaviour().prop_map(Step::Register),
        1 => Just(Step::Settle),
        2 => (generate_behaviour(), generate_extras()).prop_map(|(behaviour, extras)| Step::Add(behaviour, extras)),
        1 => (0..3usize, any::<bool>()).prop_map(|(plugin, enabled)| Step::Enable { plugin, enabled }),
        1 => (0..6usize).prop_map(|plugin| Step::Remove { plugin }),
    ]
}

fn generate_options() -> impl Strategy<Value = QueueOptions> {
    (1..7u32, any::<bool>(), any::<bool>(), prop::bool::weighted(0.1), any::<Option<u64>>())
        .prop_map(|(log2, handlers_take_batches, eager, shared, unruly)| QueueOptions {
            slots: 1 << log2,
            handlers_take_batches,
            eager,
            shared,
            unruly,
            ..QueueOptions::default()
        })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]
    #[test]
    fn queue_matches_the_reference_model(options in generate_options(), steps in prop::collection::vec(generate_step(), 1..50)) {
        reference_model::check(options, &steps);
    }
}
