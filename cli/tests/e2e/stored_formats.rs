//! Files that release 0.1.0 (commit c1b133d) wrote must give the same figures in every release.
//!
//! The trace and the capture in `formats/` come from one run of `examples/demo.hip`. `report.json`
//! is that release's report of the trace. Never regenerate them; add a file for a new version.

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::AQLHOOK;

const TRACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/formats/trace-1.pftrace");
const CAPTURE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/formats/capture-1.0.aqlcap");

/// Returns stdout and stderr.
#[track_caller]
fn run_aqlhook(arguments: &[&str]) -> (String, String) {
    let output = Command::new(AQLHOOK).args(arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[track_caller]
fn get_report(trace: &str) -> Value {
    let (stdout, stderr) = run_aqlhook(&["report", "--format=json", trace]);
    assert_eq!(stderr, "");
    serde_json::from_str(&stdout).unwrap()
}

fn get_expected_report() -> Value {
    serde_json::from_str(include_str!("../fixtures/formats/report.json")).unwrap()
}

/// Asserts equality, except that the objects of `actual` may have more keys.
#[track_caller]
fn assert_superset(actual: &Value, expected: &Value) {
    match (actual, expected) {
        (_, Value::Object(expected)) => {
            for (key, value) in expected {
                assert_superset(&actual[key], value);
            }
        }
        (Value::Array(actual), Value::Array(expected)) => {
            assert_eq!(actual.len(), expected.len());
            for (actual, expected) in std::iter::zip(actual, expected) {
                assert_superset(actual, expected);
            }
        }
        _ => assert_eq!(actual, expected),
    }
}

#[test]
fn trace_format_1_gives_same_report_before_and_after_merge() {
    assert_superset(&get_report(TRACE), &get_expected_report());

    let directory = tempfile::tempdir().unwrap();
    let merged = format!("{}/merged.pftrace", directory.path().display());
    run_aqlhook(&["report", TRACE, "--merge", &merged]);
    assert_superset(&get_report(&merged), &get_expected_report());
}

#[test]
fn capture_format_1_0_dumps_every_record() {
    let (stdout, stderr) = run_aqlhook(&["dump", "--format=jsonl", CAPTURE]);
    assert_eq!(stderr, "");
    let records: Vec<Value> =
        stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let mut counts = BTreeMap::new();
    for record in &records {
        let kind = record.get("type").unwrap_or(&record["record"]);
        *counts.entry(kind.as_str().unwrap()).or_insert(0) += 1;
    }
    let expected_counts = json!({
        "start": 1, "agent": 1, "queue": 2, "load": 2, "kernel": 6, "dispatch": 144,
        "barrier-and": 39, "barrier-value": 48, "completion": 175, "end": 1,
    });
    assert_eq!(json!(counts), expected_counts);
    let total_duration: u64 = records.iter().filter_map(|record| record["duration"].as_u64()).sum();
    assert_eq!(total_duration, 26_833_510);

    let name = "void gemm<64, 256>(float*, float const*, float const*, int, int, int)";
    let first_gemm =
        records.iter().find(|record| record["record"] == "packet" && record["kernel"] == name);
    let expected = json!({
        "queue": 1, "index": 1, "thread": 14090, "time": 1_189_003_042_879_u64,
        "grid": [3072, 1, 1], "workgroup": [256, 1, 1], "lds": 16384,
        "arguments": ["0x7f3538800000", "0x7f3538200000", "0x7f352ba00000", "1", "3072", "1024"],
    });
    assert_superset(first_gemm.unwrap(), &expected);
}

#[test]
fn capture_format_1_0_replays_with_recorded_durations() {
    let directory = tempfile::tempdir().unwrap();
    let trace = format!("{}/replayed.pftrace", directory.path().display());
    run_aqlhook(&["replay", CAPTURE, "-p", &format!("trace:out={trace}")]);
    assert_superset(&get_report(&trace)["kernels"], &get_expected_report()["kernels"]);
}
