//! `aqlhook report`, on traces that the test writes.

use std::path::Path;
use std::process::Command;

use aqlhook_test_support::requires;
use aqlhook_trace::{Clock, Dispatch, Entry, Gpu, Mark, Process, Reader, Writer};
use tempfile::TempDir;

use crate::support::AQLHOOK;

const INJECTION_NAME: &str = "=cmd|'/C calc'!A0,\"x\"\n\u{1b}[2J";

/// Writes the trace of process 7 on `host`, whose clock began at `epoch`.
fn write_trace(path: &Path, host: &str, epoch: u64, dispatches: &[(&str, u64, u64)]) {
    write_trace_with_run_id(path, "", host, epoch, dispatches);
}

/// A dispatch whose end is 0 is incomplete.
fn write_trace_with_run_id(
    path: &Path,
    run_id: &str,
    host: &str,
    epoch: u64,
    dispatches: &[(&str, u64, u64)],
) {
    let mut writer = Writer::new(Vec::new(), Clock { boot: host.into(), epoch }, 1);
    writer
        .begin_process(
            &Process {
                id: 7,
                name: "train".into(),
                host: host.into(),
                boot: host.into(),
                started: epoch,
            },
            run_id,
        )
        .unwrap();
    for (&(name, start, end), name_key) in dispatches.iter().zip(0..) {
        let (gpu, shape) = (Gpu { index: 0, name: "gfx942", node: 2 }, [1; 3]);
        let dispatch = Dispatch {
            name,
            name_key,
            gpu,
            queue: 1,
            packet_id: name_key,
            thread: 8,
            launched: start - 1,
            start,
            end,
            grid: shape,
            workgroup: shape,
            lds_bytes: 0,
            scratch_bytes: 0,
            call: 0,
        };
        match end {
            0 => _ = writer.mark_dispatch(&dispatch, Mark::Pending, None, String::new).unwrap(),
            _ => writer.dispatch(&dispatch, || "main".into()).unwrap(),
        }
    }
    writer.end(2).unwrap();
    std::fs::write(path, writer.into_inner()).unwrap();
}

/// `a` and `b` share a GPU; `c` is on a machine that started earlier.
fn create_traces() -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    write_trace(
        &directory.path().join("a"),
        "north",
        5000,
        &[("gemm", 100, 400), ("gemm", 200, 300), (INJECTION_NAME, 900, 1000)],
    );
    write_trace(&directory.path().join("b"), "north", 5003, &[("gemm", 350, 550)]);
    write_trace(&directory.path().join("c"), "south", 1000, &[("gemm", 100, 400)]);
    directory
}

/// Returns the exit code, stdout and stderr.
fn run_report(directory: &TempDir, arguments: &str) -> (i32, String, String) {
    let output = Command::new(AQLHOOK)
        .arg("report")
        .args(arguments.split(' '))
        .current_dir(directory)
        .output()
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

#[test]
fn json_aggregates_all_files() {
    let report: serde_json::Value =
        serde_json::from_str(&run_report(&create_traces(), "a b c --format JSON").1).unwrap();
    let gemm = serde_json::json!({
        "name": "gemm", "calls": 4, "total_ns": 900, "mean_ns": 225, "min_ns": 100,
        "p50_ns": 200, "p90_ns": 300, "p99_ns": 300, "max_ns": 300, "share": 0.9,
    });
    let gpus = serde_json::json!([
        {"host": "north", "node": 2, "name": "gfx942", "busy_ns": 550, "span_ns": 900},
        {"host": "south", "node": 2, "name": "gfx942", "busy_ns": 300, "span_ns": 300},
    ]);
    assert_eq!((&report["kernels"][0], &report["gpus"]), (&gemm, &gpus));
    assert_eq!(
        (&report["kernels"][1]["name"], &report["processes"]),
        (&INJECTION_NAME.into(), &3.into())
    );
}

#[test]
fn table_and_csv_escape_kernel_names() {
    let directory = create_traces();
    let table = run_report(&directory, "a").1;
    assert!(
        table.contains(" 80.0% ████████   gemm\n")
            && table.contains("GPU busy: 400 ns of 900 ns (44.4%)"),
        "{table}"
    );
    let csv = run_report(&directory, "a --format csv").1;
    let rows: Vec<_> =
        csv::Reader::from_reader(csv.as_bytes()).into_records().map(Result::unwrap).collect();
    assert_eq!((rows.len(), &rows[0][1], &rows[1][0][..5]), (2, "2", "'=cmd"));
    assert!(!(table + &csv).contains('\u{1b}'));
}

#[test]
fn merge_uses_one_clock_and_gives_same_report() {
    let directory = create_traces();
    let unmerged_report = run_report(&directory, "a b c --merge all").1;
    assert_eq!(run_report(&directory, "all"), (0, unmerged_report.clone(), String::new()));
    assert_eq!(run_report(&directory, "a b c --merge all").1, unmerged_report);
    let (_, with_itself, warnings) = run_report(&directory, "a b c all --merge all");
    assert_eq!((with_itself, warnings.matches("counts once").count()), (unmerged_report, 3));

    let (mut reader, mut starts) = (
        Reader::new(std::fs::File::open(directory.path().join("all")).unwrap()).unwrap(),
        Vec::new(),
    );
    while let Some(entry) = reader.next_entry().unwrap() {
        if let Entry::Dispatch(dispatch, _) = entry {
            starts.push(dispatch.start);
        }
    }
    assert_eq!(starts, [4100, 4200, 4900, 4350, 100]);
}

#[requires(perfetto)]
#[test]
fn merge_conforms_to_perfetto_schema() {
    let directory = create_traces();
    write_trace(&directory.path().join("d"), "west", 1000, &[("hung", 100, 0)]);
    run_report(&directory, "a b c d --merge all");
    let script =
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/scripts/check_perfetto_schema.py");
    let output =
        Command::new("python3").args([script, "all"]).current_dir(&directory).output().unwrap();
    assert_eq!(output.stdout, b"4 5 5\n", "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn invalid_input_is_reported_and_overwrites_no_file() {
    let directory = create_traces();
    let trace_bytes = std::fs::read(directory.path().join("a")).unwrap();
    std::fs::write(directory.path().join("cut"), &trace_bytes[..trace_bytes.len() - 50]).unwrap();
    std::fs::write(directory.path().join("notes"), "some text").unwrap();
    let (status, table, warning) = run_report(&directory, "cut");
    assert!(
        status == 0 && table.contains("dispatches: 2,") && warning.contains("\"cut\" is truncated"),
        "{warning}"
    );

    assert!(run_report(&directory, "a cut").1.contains("dispatches: 3,"));

    for (arguments, expected) in [
        ("a notes --merge a", "\"notes\" is not a trace"),
        ("a missing --merge a", "cannot read \"missing\""),
        ("--merge a b c", "\"a\" exists and is not an earlier merge"),
        ("b --merge notes", "\"notes\" exists and is not an earlier merge"),
        ("cut a", "only a part of a process that is in \"a\""),
        (".", "is a directory"),
        ("b --merge no/such", "cannot write \"no/such\""),
        ("b --merge /dev/full", "No space left"),
    ] {
        let (status, stdout, error) = run_report(&directory, arguments);
        assert!(
            status == 2 && stdout.is_empty() && error.contains(expected),
            "{arguments}: {error}"
        );
    }
    assert_eq!(std::fs::read(directory.path().join("a")).unwrap(), trace_bytes);
}

#[test]
fn incomplete_dispatches_are_named_and_change_no_duration() {
    let directory = tempfile::tempdir().unwrap();
    let dispatches = [("gemm", 100, 400), ("=hung", 500, 0), ("gemm", 600, 0), ("gemm", 700, 0)];
    write_trace(&directory.path().join("a"), "north", 5000, &dispatches);
    let table = run_report(&directory, "a --merge merged").1;
    let expected_end = "\ndispatches that never completed: 3\n    1 =hung\n    2 gemm\n";
    assert!(table.ends_with(expected_end) && table.contains("300 ns of 300 ns"), "{table}");
    assert_eq!(run_report(&directory, "merged").1, table);

    let expected_csv = "name,calls,total_ns,mean_ns,min_ns,p50_ns,p90_ns,p99_ns,max_ns,share,incomplete\n\
        gemm,1,300,300,300,300,300,300,300,1.0,2\n'=hung,0,0,,,,,,,0.0,1\n";
    assert_eq!(run_report(&directory, "a --format csv").1, expected_csv);

    let json: serde_json::Value =
        serde_json::from_str(&run_report(&directory, "a --format json").1).unwrap();
    let expected = serde_json::json!([{"name": "=hung", "count": 1}, {"name": "gemm", "count": 2}]);
    assert_eq!((&json["dispatches"], &json["incomplete_dispatches"]), (&1.into(), &3.into()));
    assert_eq!(json["incomplete"], expected);
}

#[test]
fn mixed_runs_warn_before_and_after_merge() {
    let directory = tempfile::tempdir().unwrap();
    for (run_ids, is_mixed) in [
        (["one", "one"], false),
        (["one", "two"], true),
        (["one", ""], false),
        (["one@0", "two@1"], false),
        (["one@1", "two@1"], true),
        (["one", "two@1"], true),
    ] {
        for (name, run_id) in std::iter::zip(["a", "b"], run_ids) {
            write_trace_with_run_id(
                &directory.path().join(name),
                run_id,
                name,
                5000,
                &[("gemm", 100, 400)],
            );
        }
        for arguments in ["a b --merge merged", "merged"] {
            let (status, _, warnings) = run_report(&directory, arguments);
            assert_eq!(
                (status, warnings.contains("mixes different runs")),
                (0, is_mixed),
                "{run_ids:?}"
            );
        }
    }
}

#[test]
fn file_without_record_is_skipped() {
    let directory = create_traces();
    let trace_bytes = std::fs::read(directory.path().join("a")).unwrap();
    for length in [0, 3, 60] {
        std::fs::write(directory.path().join("short"), &trace_bytes[..length]).unwrap();
        let (status, table, warning) = run_report(&directory, "short a");
        assert_eq!((status, table), (0, run_report(&directory, "a").1));
        assert!(warning.contains("\"short\" is") && warning.contains("skipped"), "{warning}");
        assert_eq!(run_report(&directory, "short").0, 2);
    }
}
