//! Runs a program's cases under `trace` and `capture`, and reads their output files.

use std::fs::{self, File};
use std::io::BufReader;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::support::{AQLHOOK, Outcome, Rocm, Run, get_rocm_installations, lock_cpu};

/// The number of dispatches that `run_workload` of `lifecycle.h` submits.
pub const DISPATCH_COUNT: usize = 100;

/// The outputs of `trace` and `capture`.
pub struct Outputs(pub TempDir);

#[derive(Debug, PartialEq)]
pub struct RecordCounts {
    pub traced: usize,
    pub captured: usize,
    pub is_complete: bool,
}

pub fn create_complete_counts(dispatches: usize) -> RecordCounts {
    RecordCounts { traced: dispatches, captured: dispatches, is_complete: true }
}

impl Outputs {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn add_plugins(&self, run: Run) -> Run {
        let plugin = |name| format!("{name}:out={}/{name}", self.0.path().display());
        run.plugin(&plugin("capture"))
            .plugin(&plugin("trace"))
            .env("OUTPUT_DIRECTORY", self.0.path())
    }

    /// Returns the record counts of each process.
    pub fn read_counts(&self) -> Vec<RecordCounts> {
        let names = fs::read_dir(&self.0).unwrap().map(|entry| entry.unwrap().file_name());
        let suffixes =
            names.filter_map(|name| Some(name.to_str()?.strip_prefix("trace")?.to_owned()));
        let path = |name: &str, suffix: &str| self.0.path().join([name, suffix].concat());
        suffixes
            .map(|suffix| {
                count_records(&path("trace", &suffix), &path("capture", &suffix)).unwrap()
            })
            .collect()
    }

    /// Asserts that one process wrote complete files, with at least `DISPATCH_COUNT` dispatches.
    #[track_caller]
    pub fn assert_complete(&self, outcome: &Outcome) {
        let all_counts = self.read_counts();
        let is_complete = |counts: &RecordCounts| {
            counts.is_complete && counts.traced.min(counts.captured) >= DISPATCH_COUNT
        };
        assert!(
            matches!(&all_counts[..], [counts] if is_complete(counts)),
            "{all_counts:?}\n{outcome}"
        );
    }
}

pub fn count_records(trace: &Path, capture: &Path) -> aqlhook::Result<RecordCounts> {
    let mut trace = aqlhook_trace::Reader::new(BufReader::new(File::open(trace)?))?;
    let mut capture = aqlhook_capture::Reader::new(BufReader::new(File::open(capture)?))?;
    let (mut traced, mut captured) = (0, 0);
    while let Some(entry) = trace.next_entry()? {
        traced += usize::from(matches!(entry, aqlhook_trace::Entry::Dispatch(..)));
    }
    while let Some(record) = capture.read()? {
        if let aqlhook_capture::Record::Packet { submission, .. } = record {
            captured += usize::from(submission.packet.launch().is_some());
        }
    }
    Ok(RecordCounts { traced, captured, is_complete: !trace.is_cut_off() && !capture.is_cut_off() })
}

pub struct Program {
    pub rocm: Rocm,
    pub path: PathBuf,
}

impl Program {
    pub fn build_for_each_runtime(source: &str) -> impl Iterator<Item = Self> {
        let build = |rocm: Rocm| Self { path: rocm.build_program(source), rocm };
        get_rocm_installations().into_iter().map(build)
    }

    pub fn create_run(&self, name: &str) -> Run {
        Run::new(AQLHOOK, &self.path)
            .arguments([name])
            .env("TEST_TOOL", self.rocm.build_library("api_table_tool.c"))
    }

    /// Runs a case of `callbacks.cpp`, with `callback_plugin.cpp` ahead of `trace` and `capture`,
    /// whose outputs must be complete.
    pub fn run_with_callback_plugin(
        &self,
        case: &str,
        callback: &str,
        options: &str,
    ) -> (Outcome, Outputs) {
        // Exceeds the run's timeout, unless the case tests the callback timeout.
        let timeout = if ["hang", "slow_callbacks"].contains(&case) { "2s" } else { "1h" };
        self.run_with_callback_timeout(case, callback, options, timeout)
    }

    /// An empty `timeout` leaves the default.
    pub fn run_with_callback_timeout(
        &self,
        case: &str,
        callback: &str,
        options: &str,
        timeout: &str,
    ) -> (Outcome, Outputs) {
        let callback_plugin =
            format!("{}:{options}", self.rocm.build_library("callback_plugin.cpp").display());
        let run = self
            .create_run(case)
            .plugin(&callback_plugin)
            .env("CALLBACK_NAME", callback)
            .env("AQLHOOK_PATIENCE", timeout);
        let outputs = Outputs::new();
        let outcome = outputs.add_plugins(run).execute();
        outputs.assert_complete(&outcome);
        (outcome, outputs)
    }
}

/// Runs `test` on 8 cases at a time, since most cases spend their time blocked.
pub fn run_in_parallel<T: Sync>(cases: &[T], test: impl Fn(&T) + Sync) {
    let _cpu_lock = lock_cpu();
    for chunk in cases.chunks(8) {
        std::thread::scope(|scope| {
            for case in chunk {
                scope.spawn(|| test(case));
            }
        });
    }
}
