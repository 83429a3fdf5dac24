//! The `capture` plugin under HIP, and `aqlhook dump` and `aqlhook replay`.

use std::fs;
use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};

use aqlhook::sim::{Gpu, Parameter};
use aqlhook_test_support::requires;
use serde_json::{Value, json};

use crate::support::{AQLHOOK, Run, get_rocm_installations};

const DEMO: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/demo.aqlcap");

/// Returns the exit code, stdout and stderr.
fn run_aqlhook(directory: impl AsRef<Path>, arguments: &[&str]) -> (i32, String, String) {
    let mut command = Command::new(AQLHOOK);
    command.current_dir(directory).env_remove("AQLHOOK_PLUGINS").env_remove("AQLHOOK_LOG");
    let output = command.args(arguments).output().unwrap();
    let decode = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), decode(output.stdout), decode(output.stderr))
}

fn dump_records(directory: impl AsRef<Path>, file: &str) -> Vec<Value> {
    let (status, stdout, stderr) = run_aqlhook(directory, &["dump", file, "--format", "JSONL"]);
    assert!(status == 0 && stdout.is_ascii(), "{stderr}");
    stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[requires(rocm, hipcc)]
#[test]
fn replay_preserves_hip_dispatches_arguments_and_durations() {
    for rocm in get_rocm_installations() {
        let program = rocm.build_program("hip_kernels.hip");
        let directory = tempfile::tempdir().unwrap();
        let plugin = format!("capture:out='{}/first'", directory.path().display());
        let run =
            Run::new(AQLHOOK, &program).arguments(["threads_share_queues"]).gpu_options("unruly");
        let outcome = run.plugin(&plugin).assert_success();
        let (status, _, stderr) =
            run_aqlhook(&directory, &["replay", "first", "-p", "capture:out=second"]);
        assert_eq!(status, 0, "{stderr}");

        let [first, second] = ["first", "second"].map(|file| {
            let records = dump_records(&directory, file);
            let fields = ["queue", "packet", "thread", "time", "type", "kernargs", "kernel"];
            let packets = records.iter().filter(|record| record["record"] == "packet");
            let mut packets =
                Vec::from_iter(packets.map(|record| fields.map(|key| record[key].to_string())));
            packets.sort();
            (packets, records.iter().filter_map(|record| record["duration"].as_u64()).max())
        });
        assert!(outcome.stderr.contains(&format!("wrote {} packets", first.0.len())), "{outcome}");
        assert_eq!(first.0.iter().filter(|packet| packet[6] == "\"append_digit\"").count(), 10_500);
        assert!(first == second);
    }
}

#[test]
fn demo_is_replayed_under_trace() {
    let directory = tempfile::tempdir().unwrap();
    let (status, _, stderr) =
        run_aqlhook(&directory, &["replay", DEMO, "-p", " Trace : OUT = t.pftrace"]);
    assert!(
        status == 0 && stderr.contains("144") && stderr.contains("flash_attention"),
        "{stderr}"
    );
    let (status, _, stderr) = run_aqlhook(&directory, &["replay", "t.pftrace"]);
    assert!(status == 2 && stderr.contains("\"t.pftrace\" is not a capture"), "{stderr}");
}

#[test]
fn both_formats_have_line_for_each_record() {
    let (records, (_, text, stderr)) = (dump_records(".", DEMO), run_aqlhook(".", &["dump", DEMO]));
    assert_eq!((text.lines().count(), stderr.as_str()), (records.len(), ""));
    let index = records.iter().position(|record| record["grid"] == json!([1024, 1, 1])).unwrap();
    assert_eq!(records[index]["kernel"], "rms_norm(float*, float const*, int, float)");
    assert_eq!(records[index]["arguments"][3], "1e-6");
    assert!(text.lines().nth(index).unwrap().contains(",1024,1e-6] kernel=rms_norm("));
    let dependency_signal = &records[index + 1]["waits"][0];
    assert!(
        dependency_signal.is_string()
            && records[..index].iter().any(|record| record["signal"] == *dependency_signal)
    );
}

#[test]
fn dump_escapes_kernel_names() {
    let (directory, gpu) = (tempfile::tempdir().unwrap(), Gpu::new());
    let name = "a\"\\\n\x1b[2J\u{9b}\u{202e}😀";
    gpu.load::<aqlhook_capture::Capture>(&format!("out='{}/c'", directory.path().display()))
        .unwrap();
    let queue = gpu.queue(64);
    queue.submit([gpu.define(name, &[Parameter::value::<i32>(name)]).dispatch((-5,))]);
    gpu.finish();
    let records = dump_records(&directory, "c");
    assert_eq!(records.iter().filter(|record| record["kernel"] == name).count(), 2);
    let (_, text, _) = run_aqlhook(&directory, &["dump", "c"]);
    assert_eq!(text.lines().count(), records.len());
    assert!(!text.contains(['\x1b', '\u{9b}', '\u{202e}']), "{text}");
}

#[test]
fn dump_exits_silently_on_closed_pipe() {
    let mut dump = Command::new(AQLHOOK);
    dump.args(["dump", DEMO, "--format=jsonl"]).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut dump = dump.spawn().unwrap();
    dump.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let output = dump.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &[][..]));
}

#[test]
fn dump_and_replay_report_invalid_files() {
    let (directory, mut demo) = (tempfile::tempdir().unwrap(), fs::read(DEMO).unwrap());
    fs::write(directory.path().join("empty"), "").unwrap();
    fs::write(directory.path().join("cut"), &demo[..20_000]).unwrap();
    demo[20_000] ^= 1;
    fs::write(directory.path().join("damaged"), demo).unwrap();
    for command in ["dump", "replay"] {
        for (file, expected, message) in [
            ("empty", 2, "is empty, not a capture"),
            (".", 2, "is a directory"),
            ("missing", 2, "No such file"),
            ("damaged", 2, "is not an intact capture: the record at byte 19"),
            ("cut", 0, "is truncated"),
        ] {
            let (status, _, stderr) = run_aqlhook(&directory, &[command, file]);
            assert!(status == expected && stderr.contains(message), "{command} {file}: {stderr}");
        }
    }
}

#[test]
fn replay_exit_code_reports_invalid_options_plugin_errors_and_full_disk() {
    let (directory, gpu) = (tempfile::tempdir().unwrap(), Gpu::new());
    gpu.load::<aqlhook_capture::Capture>(&format!("out='{}/c'", directory.path().display()))
        .unwrap();
    let queue = gpu.queue(64);
    queue.submit([gpu.define("append_digit", &[]).dispatch(())]);
    gpu.finish();
    let library = aqlhook_test_support::artifacts::get_example_library("rewrite_fixture");
    let [panics, logs_events] =
        ["panic", "log-events"].map(|action| format!("'{}':action={action}", library.display()));
    for (options, expected, message) in [
        (&["-p", &logs_events][..], 0, ""),
        (&["-p", &panics], 1, "rewrite_fixture was disabled after an error: it panicked"),
        (&["-p", &panics, "--error-exitcode=9"], 9, "was disabled after an error"),
        (&["-p", "log:out=/dev/full"], 1, "has stopped"),
        (&["-p", "log:out=no/directory"], 2, "cannot write"),
        (&["-p", "log:colour=red"], 2, "has no option"),
    ] {
        let (status, _, stderr) = run_aqlhook(&directory, &[&["replay", "c"], options].concat());
        assert!(status == expected && stderr.contains(message), "{options:?}: {status} {stderr}");
    }
}

#[test]
fn replay_never_overwrites_its_capture() {
    let directory = tempfile::tempdir().unwrap();
    let copy = directory.path().join("aqlhook.aqlcap");
    fs::copy(DEMO, &copy).unwrap();
    let (status, _, stderr) =
        run_aqlhook(&directory, &["replay", "aqlhook.aqlcap", "-p", "capture"]);
    assert!(status == 0 && fs::read(copy).unwrap() == fs::read(DEMO).unwrap(), "{stderr}");
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 2);
}

#[test]
fn filter_accepts_literal_name_and_warns_without_match() {
    let directory = tempfile::tempdir().unwrap();
    for (filter, expected, warns) in [
        ("kernel='silu(float*, int)'", "dispatches: 24,", false),
        ("kernel=SILU", "no launched kernel matched the regular expression \"SILU\"", true),
        ("agent=0", "dispatches: 144,", false),
        ("agent=5", "made no queue on GPU 5", true),
    ] {
        let plugin = format!("trace:{filter}");
        let messages = run_aqlhook(&directory, &["replay", DEMO, "-p", &plugin]).2;
        assert!(messages.contains(expected) && messages.contains(" no ") == warns, "{messages}");
    }
}
