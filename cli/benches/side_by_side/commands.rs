//! The commands that read traces and captures.

use std::ffi::OsStr;
use std::process::{Command, Stdio};
use std::time::Instant;

use crate::AQLHOOK;
use crate::runner::{BenchmarkRunner, Variant};
use crate::tables::{Table, print_heading};

pub const TABLE: Table = ("Commands", bench_commands);

const COMMANDS: [(&str, &str); 6] = [
    ("report", "trace"),
    ("report --merge /dev/null", "trace"),
    ("dump", "capture"),
    ("dump --format jsonl", "capture"),
    ("replay", "capture"),
    ("replay -p trace:out=/dev/null", "capture"),
];

fn bench_commands(runner: &BenchmarkRunner) {
    print_heading(&["", "Records", "Millions a second", "Peak memory, MiB"]);
    for rounds in [500, 5000] {
        let recorders = Variant::with_aqlhook(
            "",
            &[&runner.format_plugin("trace"), &runner.format_plugin("capture")],
        );
        runner.run(&format!("stream ROUNDS={rounds}"), &recorders);
        for (command, input) in COMMANDS {
            // A capture has a dispatch's completion as a record of its own.
            let records = rounds * 2000 * if input == "capture" { 2 } else { 1 };
            let runs =
                (0..3).map(|_| measure_command(command, runner.get_output_path(input).as_os_str()));
            let (seconds, kibibytes) = runs.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
            let (rate, memory) = (f64::from(records) / seconds / 1e6, kibibytes / 1024);
            println!("| `{command}` | {records} | {rate:.1} | {memory} |");
        }
    }
}

/// Returns the command's wall time in seconds and its peak memory in KiB.
#[allow(clippy::zombie_processes, reason = "`wait4` waits for it")]
fn measure_command(arguments: &str, file: &OsStr) -> (f64, i64) {
    let mut command = Command::new(AQLHOOK);
    command.args(arguments.split(' ')).arg(file).stdout(Stdio::null()).stderr(Stdio::null());
    let start = Instant::now();
    let child = command.spawn().unwrap();
    // SAFETY: a zeroed `rusage` is valid, and the call writes only that and the status.
    let (status, usage) = unsafe {
        let (mut status, mut usage) = (-1, std::mem::zeroed());
        libc::wait4(child.id() as i32, &mut status, 0, &mut usage);
        (status, usage)
    };
    assert_eq!(status, 0, "{command:?}");
    (start.elapsed().as_secs_f64(), usage.ru_maxrss)
}
