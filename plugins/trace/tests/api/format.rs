//! Round trips of complete, truncated and corrupt traces.

use aqlhook_trace::{
    BusyTime, Call, Clock, Dispatch, Entry, Error, Gpu, Mark, Process, Reader, Spill, Summary,
    Time, Writer,
};

fn create_dispatch(name: &str, number: u64) -> Dispatch<'_> {
    Dispatch {
        name,
        name_key: number,
        gpu: Gpu { index: number as u32 % 2, name: "gfx90a", node: 4 + number as u32 % 2 },
        queue: number % 3,
        packet_id: number,
        thread: number as u32 % 4,
        launched: 1000 * number,
        start: 1000 * number + 10,
        // Long enough to overlap later ones of its queue.
        end: 1000 * number + 10 + 4000 * (number % 5),
        grid: [number + 1, 2, 1 << 40],
        workgroup: [64, 1, 1],
        lds_bytes: number as u32 % 2,
        scratch_bytes: 7,
        call: create_call(number).map_or(0, |call| call.id),
    }
}

/// The call that comes before every third dispatch.
fn create_call(number: u64) -> Option<Call<'static>> {
    (number % 3 == 1).then(|| Call {
        id: number + 1,
        name: ["clEnqueueTask", "clFinish"][number as usize % 2],
        thread: 1 + number as u32 % 4,
        start: 1000 * number,
        end: 1000 * number + number % 5,
        command_queue: number % 7,
        error: -(number as i32 % 2),
    })
}

fn format_name(number: u64) -> String {
    format!("kernel<{number}>(\"ü\n\")")
}

fn write_trace(dispatches: u64) -> Vec<u8> {
    let mut writer = write_unfinished_trace(dispatches);
    writer.end(6).unwrap();
    writer.into_inner()
}

fn write_unfinished_trace(dispatches: u64) -> Writer<Vec<u8>> {
    let mut writer = Writer::new(Vec::new(), Clock { boot: "b".into(), epoch: 99 }, 5);
    writer
        .process(&Process {
            id: 7,
            name: "train".into(),
            host: "h".into(),
            boot: "b".into(),
            started: 104,
        })
        .unwrap();
    (0..dispatches).for_each(|number| {
        if let Some(call) = &create_call(number) {
            writer.call(call, || "main".into()).unwrap();
        }
        writer.dispatch(&create_dispatch(&format_name(number), number), || "main".into()).unwrap();
    });
    writer
}

/// How many dispatches are read, each as it was written, and whether the file is cut off.
fn read_trace(bytes: &[u8], is_intact: bool) -> Result<(u64, bool), Error> {
    let (mut reader, mut number) = (Reader::new(bytes)?, 0);
    while let Some(entry) = reader.next_entry()? {
        if let Entry::Dispatch(read, _) = entry {
            assert!(
                !is_intact
                    || Dispatch { name_key: number, ..read }
                        == create_dispatch(&format_name(number), number),
                "{read:?}"
            );
            number += 1;
        }
    }
    Ok((number, reader.is_cut_off()))
}

#[test]
fn dispatches_round_trip_across_interning_resets() {
    assert_eq!(read_trace(&write_trace(40_000), true).unwrap(), (40_000, false));
}

#[test]
fn calls_round_trip_across_interning_resets() {
    let (bytes, mut expected) = (write_trace(40_000), (0..40_000).filter_map(create_call));
    let mut reader = Reader::new(bytes.as_slice()).unwrap();
    while let Some(entry) = reader.next_entry().unwrap() {
        if let Entry::Call(read, thread) = entry {
            assert_eq!((Some(read), thread), (expected.next(), "main"));
        }
    }
    assert_eq!(expected.next(), None);
}

#[test]
fn truncated_trace_is_read_up_to_its_last_complete_record() {
    let (bytes, ends) = (
        write_trace(5),
        Vec::from_iter(
            (0..=5).map(|dispatches| write_unfinished_trace(dispatches).into_inner().len()),
        ),
    );
    for length in ends[0]..=bytes.len() {
        let (dispatches, is_cut_off) = read_trace(&bytes[..length], true).unwrap();
        assert_eq!(dispatches as usize + 1, ends.partition_point(|&end| end <= length));
        assert_eq!(is_cut_off, length < bytes.len());
    }
}

#[test]
fn invalid_file_errors_name_the_cause() {
    let mut newer_version = write_trace(1);
    let offset = newer_version.windows(15).position(|window| window == b"aqlhook-trace=2").unwrap();
    newer_version[offset + 14] = b'3';
    let huge_packet =
        [write_trace(1), vec![0x0A, 0xFF, 0xFF, 0xFF, 0xFF, 0x0F], vec![0; 16]].concat();
    let foreign_trace = [0x0A, 2, 0x50, 1, 0x0A, 2, 0x50, 1];
    let cases: [(&[u8], &str); 7] = [
        (b"", "is empty"),
        (&write_trace(1)[..40], "is truncated before its first record"),
        (b"\nname,calls\n", "is not a trace"),
        (b"\x7fELF\x02\x01\x01", "is not a trace"),
        (&foreign_trace, "is not a trace"),
        (&newer_version, "has version 3"),
        (&huge_packet, "is damaged"),
    ];
    for (bytes, expected) in cases {
        let error = read_trace(bytes, false).unwrap_err().to_string();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn prefix_before_the_reported_corruption_is_readable() {
    let complete = write_trace(4);
    for cut in complete.len() - 100..complete.len() {
        let crashed = [&complete[..cut], &[0; 200]].concat();
        let Err(Error::Damaged(intact)) = read_trace(&crashed, false) else { panic!("at {cut}") };
        assert!(
            read_trace(&crashed[..intact as usize], false).is_ok() && intact as usize + 200 > cut
        );
    }
}

#[test]
fn no_flipped_bit_changes_an_entry() {
    for has_end in [true, false] {
        let mut writer = write_unfinished_trace(3);
        writer
            .mark_dispatch(&create_dispatch("hung", 9), Mark::Pending, None, String::new)
            .unwrap();
        if has_end {
            writer.end(6).unwrap();
        }
        let bytes = writer.into_inner();
        let expected = format_entries(&bytes).unwrap();
        for (offset, bit) in
            (0..bytes.len()).flat_map(|offset| (0..8).map(move |bit| (offset, bit)))
        {
            let mut damaged = bytes.clone();
            damaged[offset] ^= 1 << bit;
            if let Ok(actual) = format_entries(&damaged) {
                assert_eq!(actual, expected, "bit {bit} of byte {offset}");
            }
        }
    }
}

/// Returns one line for each entry.
fn format_entries(bytes: &[u8]) -> Result<Vec<String>, Error> {
    let (mut reader, mut lines) = (Reader::new(bytes)?, Vec::new());
    while let Some(entry) = reader.next_entry()? {
        lines.push(match entry {
            Entry::Process(process) => format!("{process:?} {:?}", reader.clock()),
            Entry::Dispatch(record, thread) => {
                format!("complete {} {record:?} {thread}", record.name)
            }
            Entry::Incomplete(record, thread) => {
                format!("incomplete {} {record:?} {thread}", record.name)
            }
            Entry::Call(record, thread) => format!("{record:?} {thread}"),
        });
    }
    Ok(lines)
}

#[test]
fn marked_dispatch_is_incomplete_unless_it_completes_later() {
    let mut writer = write_unfinished_trace(0);
    let dispatches =
        [create_dispatch("slow", 1), create_dispatch("hung", 2), create_dispatch("dropped", 3)];
    let [slow, hung, dropped] = dispatches.map(|record| {
        writer.mark_dispatch(&record, Mark::Pending, None, || "main".into()).unwrap()
    });
    writer.complete_dispatch(&dispatches[0], Some(slow), String::new).unwrap();
    writer.mark_dispatch(&dispatches[1], Mark::Incomplete, Some(hung), String::new).unwrap();
    writer.cancel_mark(dropped, 9000).unwrap();
    writer.process(&Process { id: 8, ..Process::default() }).unwrap();

    let entries = format_entries(&writer.into_inner()).unwrap();
    let launched = dispatches[1].launched;
    let hung = Dispatch { start: launched, end: launched, packet_id: 0, ..dispatches[1] };
    let expected = [
        format!("complete slow {:?} main", dispatches[0]),
        format!("incomplete hung {hung:?} main"),
    ];
    assert_eq!((entries.len(), &entries[1..3]), (4, &expected[..]));
}

#[test]
fn percentiles_are_by_rank_and_within_a_thousandth() {
    let mut summary = Summary::default();
    let with_duration =
        |name, name_key, end| Dispatch { name_key, start: 0, end, ..create_dispatch(name, 0) };
    (1..=100).for_each(|nanoseconds| {
        summary.add(&with_duration("short", 1 + nanoseconds % 2, nanoseconds))
    });
    (1..=100_000).for_each(|step| summary.add(&with_duration("long", 3, step * 1000)));
    let [long, short] = summary.rows().try_into().unwrap();
    assert_eq!((short.calls, short.total_ns, short.mean_ns), (100, 5050, 50));
    assert_eq!(
        [short.min_ns, short.p50_ns, short.p90_ns, short.p99_ns, short.max_ns],
        [1, 50, 90, 99, 100]
    );
    for (actual, exact) in
        [(long.p50_ns, 50_000_000), (long.p99_ns, 99_000_000), (long.max_ns, 100_000_000)]
    {
        assert!((exact..=exact + exact / 1000).contains(&actual), "{actual}");
    }
    assert!((long.share + short.share - 1.0).abs() < 1e-12);
}

#[test]
fn overlapping_kernels_count_once_as_busy_time() {
    let (mut busy, mut spill) = (BusyTime::default(), Spill::default());
    [(30, 40), (35, 38), (60, 70), (10, 20), (15, 32)]
        .into_iter()
        .for_each(|(start, end)| busy.add(start, end, &mut spill).unwrap());
    assert_eq!(busy.busy_and_span(&spill).unwrap(), (40, 60));
}

#[test]
fn times_have_three_digits() {
    let printed = [999, 1000, 9_996, 999_600, 12_340_000, 7_200_000_000_000]
        .map(|time| Time(time).to_string());
    assert_eq!(printed, ["999 ns", "1.00 µs", "10.0 µs", "1.00 ms", "12.3 ms", "7200 s"]);
}
