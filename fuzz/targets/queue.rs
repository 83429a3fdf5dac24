//! Sequences of operations on the queue, against the reference model.
//!
//! An input is two bytes that choose the queue, and then four for each step.
#![no_main]

mod seeds;

use aqlhook::sim::QueueOptions;
use aqlhook_test_support::reference_model;
use aqlhook_test_support::reference_model::{Await, Behaviour, Extras, Failure, Step};

const MAX_STEPS: usize = 40;
const ADD: u8 = 5;
const SUBMIT: u8 = 9;

fn decode_step([kind, a, b, c]: [u8; 4], salt: u32) -> Step {
    let behaviour = Behaviour {
        every: 1 + u64::from(a % 3),
        salt,
        before: (a >> 2) % 3,
        after: (a >> 5) % 3,
        replacements: Some(b % 8).filter(|&count| count < 3),
        marks: b & 8 != 0,
        splits: b & 16 != 0,
    };
    let awaits = [Await::Completion, Await::BeforeResume, Await::Gate, Await::Buffer];
    let fails =
        [Failure::InRewriter, Failure::InvalidPacket, Failure::InMarker, Failure::InCallback];
    let extras = Extras {
        awaits: awaits.get(usize::from(b >> 5)).copied(),
        fails: fails.get(usize::from(c % 8)).map(|&failure| (failure, c >> 3)),
    };
    let [marked, signalled, from_device] = [1, 2, 4].map(|bit| b & bit != 0);
    match kind % 13 {
        0 => Step::Stall(a & 1 != 0),
        1 => Step::HoldReadIndex(a & 1 != 0),
        2 => Step::RunPackets(a),
        3 => Step::RunWorkers,
        4 => Step::Register(behaviour),
        ADD => Step::Add(behaviour, extras),
        6 => Step::Enable { plugin: usize::from(a % 3), enabled: b & 1 != 0 },
        7 => Step::Remove { plugin: usize::from(a % 3) },
        8 => Step::Settle,
        SUBMIT.. => Step::Submit { count: 1 + a % 8, marked, signalled, from_device },
    }
}

/// A plugin with each kind of callback and each way to fail, and then a step of each kind.
fn write_seeds() {
    seeds::write_seeds((0..25).map(|n| {
        let start = [n, n * 10, ADD, 4, (n / 5) << 5 | 15, 16 | (n % 5)];
        let rest = (0..13).flat_map(|kind| [SUBMIT, n, kind, 0, kind, n, n * 10, n]);
        Vec::from_iter(start.into_iter().chain(rest))
    }));
}

/// The text of a plugin's panic is never freed, by design.
#[unsafe(no_mangle)]
extern "C" fn __lsan_default_suppressions() -> *const std::ffi::c_char {
    c"leak:convert_panic_to_failure".as_ptr()
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |bytes: &[u8]| {
    let Some((&[first, seed], rest)) = bytes.split_first_chunk() else { return };
    let options = QueueOptions {
        slots: 2 << (first % 6),
        handlers_take_batches: first & 32 != 0,
        eager: first & 64 != 0,
        shared: first & 128 != 0,
        unruly: (seed > 127).then_some(seed.into()),
        ..QueueOptions::default()
    };
    let steps = rest.as_chunks().0.iter().take(MAX_STEPS);
    reference_model::check(options, &Vec::from_iter(steps.zip(0..).map(|(&bytes, salt)| decode_step(bytes, salt))));
});
