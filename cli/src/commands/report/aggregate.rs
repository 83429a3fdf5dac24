//! Aggregates traces into one report, and optionally merges them into one file.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{BufWriter, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use aqlhook::Harmless;
use aqlhook::host::get_run_id_rank;
use aqlhook_trace::{
    BusyTime, Clock, Dispatch, Entry, Error, KernelRow, Mark, Process, Reader, Spill, Summary,
    Writer,
};

use crate::progress::ReadProgress;

#[derive(serde::Serialize)]
pub struct TraceReport {
    pub processes: usize,
    pub dispatches: u64,
    pub kernels: Vec<KernelRow>,
    pub gpus: Vec<GpuRow>,
    pub incomplete_dispatches: u64,
    /// In the order of their first launches, so that a hung kernel precedes those behind it.
    pub incomplete: Vec<IncompleteRow>,
    pub runs: BTreeSet<String>,
}

/// One kernel's dispatches that never completed.
#[derive(serde::Serialize)]
pub struct IncompleteRow {
    pub name: String,
    pub count: u64,
}

#[derive(serde::Serialize)]
pub struct GpuRow {
    pub host: String,
    pub node: u32,
    pub name: String,
    /// The time during which at least one kernel ran.
    pub busy_ns: u64,
    /// The time from the first kernel's start to the last kernel's end.
    pub span_ns: u64,
}

struct TraceAggregator<'a> {
    clock: Clock,
    /// The offset to add to timestamps, by boot id. It is not computed per file, because
    /// adjustments of the wall clock make the epochs of one boot differ slightly.
    clock_offsets: HashMap<String, u64>,
    /// The dispatch count of each process.
    dispatch_counts: HashMap<Process, u64>,
    summary: Summary,
    /// By kernel name, the first launch time and the count of its incomplete dispatches.
    incomplete_by_kernel: BTreeMap<String, (u64, u64)>,
    /// By run id, the first file that has it.
    first_file_by_run: BTreeMap<String, PathBuf>,
    /// By machine and boot, then by node, with the GPU's name.
    gpus: BTreeMap<(String, String), BTreeMap<u32, (String, BusyTime)>>,
    spill_file: Spill,
    merge_writer: Option<Writer<BufWriter<&'a File>>>,
}

/// The process whose dispatches come next.
enum CurrentProcess<'a> {
    New {
        dispatches: &'a mut u64,
        gpus: &'a mut BTreeMap<u32, (String, BusyTime)>,
    },
    /// The process was in an earlier file, which had `remaining_count` more of its dispatches.
    Duplicate {
        remaining_count: u64,
    },
}

const SPILL_ERROR_MESSAGE: &str =
    "cannot store the GPUs' busy intervals in a temporary file; check TMPDIR";
const MERGE_ERROR_MESSAGE: &str = "cannot write the merged trace";

pub fn aggregate_traces(files: &[PathBuf], merged: Option<&File>) -> anyhow::Result<TraceReport> {
    let (progress, hidden_progress) =
        (ReadProgress::from_paths(files), ReadProgress::from_paths(&[]));
    // Use the clock with the oldest epoch, so that no timestamp becomes negative. Skip pipes, which
    // can be read only once.
    let mut oldest_clock: Option<Clock> = None;
    for path in files.iter().filter(|path| path.is_file()) {
        let Some(reader) = open_trace(&hidden_progress, path, |_| {})? else { continue };
        let clock = reader.clock().clone();
        oldest_clock =
            oldest_clock.filter(|oldest_clock| oldest_clock.epoch <= clock.epoch).or(Some(clock));
    }
    let clock = oldest_clock.unwrap_or_default();
    let mut aggregator = TraceAggregator {
        merge_writer: merged
            .map(|file| Writer::new(BufWriter::with_capacity(1 << 20, file), clock.clone(), 0)),
        clock_offsets: HashMap::from([(clock.boot.clone(), 0)]),
        clock,
        dispatch_counts: HashMap::new(),
        summary: Summary::default(),
        incomplete_by_kernel: BTreeMap::new(),
        first_file_by_run: BTreeMap::new(),
        gpus: BTreeMap::new(),
        spill_file: Spill::default(),
    };
    files.iter().try_for_each(|path| aggregator.read_trace(path, &progress))?;
    ensure!(!aggregator.dispatch_counts.is_empty(), "none of the files has a record");
    if let Some(warning) = describe_mixed_runs(&aggregator.first_file_by_run) {
        progress.print_message(warning);
    }
    aggregator.finish_report()
}

/// Returns `None` for a file without records, as a full disk leaves, and passes the cause to
/// `on_skip`.
fn open_trace<F: FnOnce(Error)>(
    progress: &ReadProgress,
    path: &Path,
    on_skip: F,
) -> anyhow::Result<Option<Reader<impl Read + use<F>>>> {
    match Reader::new(progress.open_file(path)?) {
        Ok(reader) => Ok(Some(reader)),
        Err(cause @ (Error::Empty | Error::CutOffHeader)) => {
            on_skip(cause);
            Ok(None)
        }
        Err(error) => Err(anyhow!("{path:?} {error}")),
    }
}

/// Names two files that are from different runs, if there are any.
fn describe_mixed_runs(runs: &BTreeMap<String, PathBuf>) -> Option<String> {
    // The ranks of a job without an id each have a run id, so only equal ranks are comparable.
    let (mut by_rank, first) = (HashMap::new(), runs.first_key_value()?);
    let is_per_rank = get_run_id_rank(first.0).is_some();
    let [(first_id, first_path), (second_id, second_path)] = runs.iter().find_map(|run| {
        let rank = get_run_id_rank(run.0);
        let other = by_rank.insert(rank, run).or((rank.is_some() != is_per_rank).then_some(first));
        Some([other?, run])
    })?;
    Some(format!(
        "the report mixes different runs: {first_path:?} has run {}, and {second_path:?} has run {}",
        Harmless(first_id),
        Harmless(second_id)
    ))
}

impl TraceAggregator<'_> {
    fn read_trace(&mut self, path: &Path, progress: &ReadProgress) -> anyhow::Result<()> {
        let warn_skipped =
            |cause| progress.print_message(format_args!("{path:?} {cause}; it is skipped"));
        let Some(mut reader) = open_trace(progress, path, warn_skipped)? else { return Ok(()) };
        let Clock { boot, epoch } = reader.clock().clone();
        let clock_offset =
            *self.clock_offsets.entry(boot).or_insert(epoch.saturating_sub(self.clock.epoch));
        let mut current_process = CurrentProcess::Duplicate { remaining_count: 0 };
        while let Some(entry) = reader.next_entry().map_err(|error| anyhow!("{path:?} {error}"))? {
            match (entry, &mut current_process) {
                (Entry::Process(process), _) => {
                    if let Some(&remaining_count) = self.dispatch_counts.get(&process) {
                        progress.print_message(format_args!(
                            "process {} in {path:?} was in an earlier file too, and counts once",
                            process.id
                        ));
                        current_process = CurrentProcess::Duplicate { remaining_count };
                        continue;
                    }
                    self.summary.forget_keys();
                    let run_id = reader.get_run_id();
                    if !run_id.is_empty() {
                        self.first_file_by_run.entry(run_id.into()).or_insert_with(|| path.into());
                    }
                    if let Some(merged) = &mut self.merge_writer {
                        merged.begin_process(&process, run_id).context(MERGE_ERROR_MESSAGE)?;
                    }
                    current_process = CurrentProcess::New {
                        dispatches: self.dispatch_counts.entry(process.clone()).or_default(),
                        gpus: self.gpus.entry((process.host, process.boot)).or_default(),
                    };
                }
                (Entry::Dispatch(dispatch, thread), CurrentProcess::New { dispatches, gpus }) => {
                    let [launched, start, end] = [dispatch.launched, dispatch.start, dispatch.end]
                        .map(|time| time.saturating_add(clock_offset));
                    let dispatch = Dispatch { launched, start, end, ..dispatch };
                    **dispatches += 1;
                    self.summary.add(&dispatch);
                    gpus.entry(dispatch.gpu.node)
                        .or_insert_with(|| (dispatch.gpu.name.into(), BusyTime::default()))
                        .1
                        .add(start, end, &mut self.spill_file)
                        .context(SPILL_ERROR_MESSAGE)?;
                    if let Some(merged) = &mut self.merge_writer {
                        merged
                            .dispatch(&dispatch, || thread.into())
                            .context(MERGE_ERROR_MESSAGE)?;
                    }
                }
                (Entry::Incomplete(dispatch, thread), CurrentProcess::New { .. }) => {
                    let launched = dispatch.launched.saturating_add(clock_offset);
                    let (first_launch, count) = self
                        .incomplete_by_kernel
                        .entry(dispatch.name.into())
                        .or_insert((launched, 0));
                    (*first_launch, *count) = (launched.min(*first_launch), *count + 1);
                    if let Some(merged) = &mut self.merge_writer {
                        let dispatch = Dispatch { launched, ..dispatch };
                        merged
                            .mark_dispatch(&dispatch, Mark::Incomplete, None, || thread.into())
                            .context(MERGE_ERROR_MESSAGE)?;
                    }
                }
                (Entry::Call(call, thread), CurrentProcess::New { .. }) => {
                    if let Some(merged) = &mut self.merge_writer {
                        merged
                            .call(&call.shifted(clock_offset), || thread.into())
                            .context(MERGE_ERROR_MESSAGE)?;
                    }
                }
                (Entry::Call(..) | Entry::Incomplete(..), CurrentProcess::Duplicate { .. }) => {}
                (Entry::Dispatch(..), CurrentProcess::Duplicate { remaining_count: 0 }) => bail!(
                    "an earlier file has only a part of a process that is in {path:?}; list this file first"
                ),
                (Entry::Dispatch(..), CurrentProcess::Duplicate { remaining_count }) => {
                    *remaining_count -= 1
                }
            }
        }
        if reader.is_cut_off() {
            progress
                .print_message(format_args!("{path:?} is truncated, or its process did not exit normally; it was read up to its last complete record"));
        }
        Ok(())
    }

    fn finish_report(self) -> anyhow::Result<TraceReport> {
        if let Some(mut merged) = self.merge_writer {
            merged.end(0).context(MERGE_ERROR_MESSAGE)?;
        }
        let mut gpus = Vec::new();
        for ((host, _), machine_gpus) in self.gpus {
            for (node, (name, busy)) in machine_gpus {
                let (busy_ns, span_ns) =
                    busy.busy_and_span(&self.spill_file).context(SPILL_ERROR_MESSAGE)?;
                gpus.push(GpuRow { host: host.clone(), node, name, busy_ns, span_ns });
            }
        }
        let kernels = self.summary.rows();
        let mut incomplete = Vec::from_iter(self.incomplete_by_kernel);
        incomplete.sort_by_key(|&(_, (first_launch, _))| first_launch);
        let incomplete = Vec::from_iter(
            incomplete.into_iter().map(|(name, (_, count))| IncompleteRow { name, count }),
        );
        Ok(TraceReport {
            incomplete_dispatches: incomplete.iter().map(|row| row.count).sum(),
            incomplete,
            runs: self.first_file_by_run.into_keys().collect(),
            processes: self.dispatch_counts.len(),
            dispatches: kernels.iter().map(|row| row.calls).sum(),
            kernels,
            gpus,
        })
    }
}
