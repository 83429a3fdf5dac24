//! Files that are truncated, corrupt, of a newer version, or not captures.

use std::assert_matches;

use std::ops::Range;

use aqlhook::aql::{Marker, Signal};
use aqlhook_capture::format::{self, write_record};
use aqlhook_capture::{Error, Reader, Record, Replay};
use aqlhook_test_support::capture::*;

/// Returns the byte range of each record, and whether `file` is truncated.
fn read_records(file: &[u8]) -> Result<(Vec<Range<usize>>, bool), Error> {
    let (mut reader, mut records) = (Reader::new(file)?, Vec::new());
    let mut start = reader.offset() as usize;
    while reader.read()?.is_some() {
        records.push(start..reader.offset() as usize);
        start = reader.offset() as usize;
    }
    Ok((records, reader.is_cut_off()))
}

#[track_caller]
fn assert_rejected(file: &[u8], cause: &str) {
    let error = Replay::prepare(file).err().expect("the file is refused").to_string();
    assert!(error.contains(cause), "{error}");
}

#[test]
fn truncated_file_is_read_up_to_its_last_complete_record() {
    let (records, is_cut_off) = read_records(DEMO).unwrap();
    assert!(!is_cut_off);
    for end in (12..1500).chain(DEMO.len() - 40..DEMO.len()) {
        let complete = Vec::from_iter(records.iter().filter(|record| record.end <= end).cloned());
        assert_eq!(read_records(&DEMO[..end]).unwrap(), (complete, true));
    }
}

#[test]
fn invalid_file_errors_name_the_cause() {
    assert_rejected(b"", "is empty, not a capture");
    assert_rejected(b"queue=1 index=6 id=6 dispatch\n", "is not a capture");
    assert_rejected(&DEMO[..9], "is not a capture");
    assert_rejected(&[&DEMO[..8], &[2, 0, 3, 0]].concat(), "version 2.3, and this aqlhook reads");
    assert_rejected(&DEMO.repeat(2), &format!("byte {} follows the capture's end", DEMO.len()));
    let gigabytes = [0, 0, 0, 0xf0, 1, 0, 0xfe, 0x0f, 0, 0, 0, 0];
    assert_rejected(&[&DEMO[..12], &gigabytes].concat(), "claims 4026531840 bytes");
    assert!(matches!(Reader::new(std::io::repeat(0)), Err(Error::Foreign)));
}

#[test]
fn inconsistent_records_are_rejected() {
    let assert_script_rejected = |write: fn(&mut CaptureBuilder), cause| {
        let mut builder = CaptureBuilder::new(1, 64);
        write(&mut builder);
        assert_rejected(&builder.bytes, cause);
    };
    assert_script_rejected(
        |builder| builder.submit_timed(5, create_dispatch(Signal::NONE)),
        "names queue 5, which is not open",
    );
    assert_script_rejected(|builder| builder.complete(0, 0, 0..1), "has not been submitted");
    assert_script_rejected(
        |builder| builder.submit_timed(0, Marker { callback: 8, ..Marker::new(None, [0; 6]) }),
        "a marker",
    );
    assert_script_rejected(
        |builder| write_record(&mut builder.bytes, 1, |body| body.push(0)),
        "too short",
    );
    assert_script_rejected(
        |builder| write_record(&mut builder.bytes, 6, |body| body.push(0x80)),
        "lacks the fields",
    );
    assert_rejected(&CaptureBuilder::new(1, 63).bytes, "a queue of 63 slots");
    assert_rejected(&CaptureBuilder::new(33, 1 << 17).bytes, "more than 4194304 slots at once");
    assert_rejected(&CaptureBuilder::new(5000, 2).bytes, "more than 4096 queues at once");
}

#[test]
fn later_minor_version_is_read() {
    let mut file = [&DEMO[..10], &[9, 0]].concat();
    for record in read_records(DEMO).unwrap().0 {
        write_record(&mut file, 999, |body| body.extend([1, 2, 3]));
        write_record(&mut file, DEMO[record.start + 4].into(), |body| {
            let start = body.len();
            body.extend(&DEMO[record.start + 12..record.end]);
            // One more entry in a map, or more bytes behind fixed fields.
            body[start] += u8::from(DEMO[record.start + 4] > 2);
            body.extend(b"\xa3new\x92\x01\x02");
        });
    }
    let mut reader = Reader::new(&file[..]).unwrap();
    assert_eq!(reader.read().unwrap(), Some(Record::Unknown { kind: 999, size: 3 }));
    assert_eq!(replay(&file).0.packets, replay(DEMO).0.packets);
}

#[test]
fn any_corrupt_byte_is_detected() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let (mut file, index) = (DEMO.to_vec(), rng.usize(12..DEMO.len()));
        file[index] ^= rng.u8(1..);
        assert_matches!(read_records(&file), Err(Error::Damaged { offset, .. }) if offset <= index as u64);
    }
}

/// Checksums are recomputed, so that the changes reach the parser and the player.
#[test]
fn mutated_capture_is_rejected_or_replays_to_completion() {
    let (records, mut replay_count) = (read_records(DEMO).unwrap().0, 0);
    for seed in 0..150 {
        let (mut rng, mut file) = (fastrand::Rng::with_seed(seed), Vec::new());
        format::write_header(&mut file);
        let mut records = records.clone();
        for _ in 0..rng.usize(..3) {
            let (one, other) = (rng.usize(..records.len() - 1), rng.usize(..records.len() - 1));
            records[one] = records[other].clone();
        }
        for record in records {
            write_record(&mut file, DEMO[record.start + 4].into(), |body| {
                let start = body.len();
                body.extend(&DEMO[record.start + 12..record.end]);
                let is_rare = DEMO[record.start + 4] > 2;
                if rng.u32(..if is_rare { 12 } else { 60 }) == 0 {
                    let index = rng.usize(start..body.len());
                    body[index] = [0, 0xff, rng.u8(..), body[index] ^ 1][rng.usize(..4)];
                }
            });
        }
        if Replay::prepare(&file[..]).is_ok() {
            let (observed, outcome) = replay(&file);
            let is_whole = observed.packets.len() as u64 == outcome.packets;
            assert!(is_whole || !outcome.stopped.is_empty(), "seed {seed}");
            replay_count += 1;
        }
    }
    assert!((15..135).contains(&replay_count), "{replay_count}");
}
