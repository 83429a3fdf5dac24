//! Any records are refused as a capture, or replayed to their end under a plugin that reads all.
//!
//! An input is a list of records, each a byte for its kind, two for its size, and its body. They are
//! framed here, since no mutation would get past the checksums.
#![no_main]

mod seeds;

use aqlhook::aql::{Barrier, BarrierValue, Condition, ExtendedDispatch, Signal};
use aqlhook_capture::format::{self, Event, write_header, write_record};
use aqlhook_capture::{Reader, Record, Replay};
use aqlhook_test_support::capture::{
    CaptureBuilder, DEMO, OBSERVATIONS, ObserverPlugin, create_dispatch,
};

const FRAME_BYTES: usize = 12;

/// The first few records of each kind, and small rings, since those run faster.
fn strip_frames(file: &[u8], limit_per_kind: usize) -> Vec<u8> {
    let (mut reader, mut input) = (Reader::new(file).unwrap(), Vec::new());
    let (mut start, mut counts) = (reader.offset() as usize, [0; 256]);
    while let Some(record) = reader.read().unwrap() {
        let mut bytes = Vec::new();
        if let Record::Event(event) = record
            && let Event::Queue(queue) = *event
        {
            format::Queue { slots: 4, ..queue }.write(&mut bytes);
        } else {
            bytes.extend(&file[start..reader.offset() as usize]);
        }
        let (frame, body) = bytes.split_at(FRAME_BYTES);
        let (kind, count) = (frame[4], &mut counts[usize::from(frame[4])]);
        (start, *count) = (reader.offset() as usize, *count + 1);
        if *count <= limit_per_kind {
            input.extend([kind, frame[0], frame[1]].iter().chain(body));
        }
    }
    input
}

fn add_frames(mut input: &[u8]) -> Vec<u8> {
    let mut file = Vec::new();
    write_header(&mut file);
    while let Some((&[kind, low, high], rest)) = input.split_first_chunk() {
        let body;
        (body, input) = rest.split_at(rest.len().min(u16::from_le_bytes([low, high]).into()));
        write_record(&mut file, kind.into(), |out| out.extend(body));
    }
    file
}

/// What the demo lacks: queues that wait for each other, faults, and work that never ends.
fn create_fault_capture() -> Vec<u8> {
    let (mut builder, [first, second]) = (CaptureBuilder::new(2, 4), [Signal(0x40), Signal(0x80)]);
    builder.submit_timed(0, create_dispatch(first));
    builder.submit_untimed(1, Barrier::all([first]));
    builder.submit_timed(1, create_dispatch(second));
    builder.submit_timed(0, BarrierValue::new(second, Condition::LT, 1));
    builder.submit_timed(
        0,
        ExtendedDispatch { dependency_signal: first, ..ExtendedDispatch::new(0x1000) },
    );
    builder.submit_untimed(1, Barrier::any([first, second]));
    builder.complete(0, 0, 10..20);
    builder.complete(1, 1, 20..30);
    format::MemoryFault { agent: 0, address: 0x1000, reasons: 1 }.write(&mut builder.bytes);
    format::QueueError { queue: 1, status: 0x1009 }.write(&mut builder.bytes);
    format::QueueDestroyed { queue: 1 }.write(&mut builder.bytes);
    builder.bytes
}

fn write_seeds() {
    let demo_seeds = [2, 4, 8].map(|count| strip_frames(DEMO, count));
    seeds::write_seeds(
        demo_seeds.into_iter().chain([strip_frames(&create_fault_capture(), usize::MAX)]),
    );
}

/// A replay's agents are never freed, by design.
#[unsafe(no_mangle)]
extern "C" fn __lsan_default_suppressions() -> *const std::ffi::c_char {
    c"leak:with_agents".as_ptr()
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| {
    // The raw input exercises the reader's frame validation.
    let _ = Replay::prepare([&DEMO[..FRAME_BYTES], input].concat().as_slice());

    let file = add_frames(input);
    let Ok(replay) = Replay::prepare(file.as_slice()) else { return };
    let observer = replay.gpu().load::<ObserverPlugin>("").unwrap();
    let outcome = replay.play(file.as_slice()).expect("it has been read once").finish();
    let observed = OBSERVATIONS.take();
    assert_eq!(observer.failure(), None);
    assert!(observed.runs.len() as u64 <= outcome.dispatches);
});
