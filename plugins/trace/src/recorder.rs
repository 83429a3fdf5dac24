//! Records the dispatches and calls of the running process, and summarizes them.

use std::collections::BTreeMap;
use std::io;
use std::time::SystemTime;

use aqlhook::aql::Launch;
use aqlhook::{Agent, CodeObject, Completion, Harmless, Host, Kernel, Origin, Output};
use rustc_hash::FxHashMap;

use crate::outstanding::OutstandingDispatch;
use crate::{Call, Clock, Dispatch, Gpu, Mark, Process, Summary, Table, Time, Writer};

/// The maximum number of incomplete kernels in the summary. `aqlhook report` lists all of them.
const MAX_LISTED_NAMES: usize = 10;
/// The name that `Kernel::name` returns for a kernel in no loaded code object.
const UNNAMED_KERNEL: &str = "(unnamed)";

pub struct TraceRecorder {
    host: Host,
    writer: Writer<Output>,
    /// The process and its run id, until the first record. No file is touched before that.
    unwritten_header: Option<(Process, String)>,
    summary: Summary,
    /// By kernel name, the first launch time and the count of its incomplete dispatches.
    incomplete_counts: BTreeMap<String, (u64, u64)>,
}

/// Returns an empty string if `path` cannot be read, for example after a thread has exited.
fn read_trimmed_file(path: &str) -> String {
    std::fs::read_to_string(path).unwrap_or_default().trim_end().into()
}

fn read_thread_name(thread: u32) -> String {
    read_trimmed_file(&format!("/proc/self/task/{thread}/comm"))
}

/// Returns a dispatch that starts and ends at its launch.
#[inline(always)]
fn describe_launch<'a>(
    kernel: Option<&'a Kernel>,
    (agent, queue): (&'a Agent, u64),
    launch: &Launch,
    origin: Origin,
) -> Dispatch<'a> {
    Dispatch {
        name: kernel.map_or(UNNAMED_KERNEL, Kernel::name),
        name_key: kernel.map_or(0, Kernel::id),
        gpu: Gpu { index: agent.index(), name: agent.name(), node: agent.node() },
        queue,
        packet_id: 0,
        thread: origin.thread,
        launched: origin.time,
        start: origin.time,
        end: origin.time,
        grid: launch.grid_size(),
        workgroup: launch.workgroup_size().map(u64::from),
        lds_bytes: launch.group_segment_size(),
        scratch_bytes: launch.private_segment_size(),
        call: 0,
    }
}

/// Caches kernels by id, so that each id needs at most one search of a code object.
#[derive(Default)]
struct KernelByIdCache(FxHashMap<u64, Option<Kernel>>);

impl KernelByIdCache {
    fn resolve_kernel(
        &mut self,
        dispatch: &mut OutstandingDispatch,
        find_code_object: impl FnOnce(u64) -> Option<CodeObject>,
    ) {
        let (id, address) = (dispatch.record.kernel_id, dispatch.record.launch.kernel_object());
        if dispatch.kernel.is_none() {
            let search = || find_code_object(address)?.kernels().find(|kernel| kernel.id() == id);
            dispatch.kernel = self.0.entry(id).or_insert_with(search).clone();
        }
    }
}

impl TraceRecorder {
    pub fn new(host: &Host) -> aqlhook::Result<Self> {
        let (now, started) = (host.now(), SystemTime::UNIX_EPOCH.elapsed()?.as_nanos() as u64);
        let boot = read_trimmed_file("/proc/sys/kernel/random/boot_id");
        let clock = Clock { boot: boot.clone(), epoch: started.saturating_sub(now) };
        let (name, host_name) =
            (read_trimmed_file("/proc/self/comm"), read_trimmed_file("/proc/sys/kernel/hostname"));
        let process = Process { id: std::process::id(), name, host: host_name, boot, started };
        Ok(Self {
            host: host.clone(),
            writer: Writer::new(host.output(), clock, now),
            unwritten_header: Some((process, host.run_id().into())),
            summary: Summary::default(),
            incomplete_counts: BTreeMap::new(),
        })
    }

    #[inline]
    fn get_writer(&mut self) -> io::Result<&mut Writer<Output>> {
        if self.unwritten_header.is_some() {
            self.write_header()?;
        }
        Ok(&mut self.writer)
    }

    #[cold]
    fn write_header(&mut self) -> io::Result<()> {
        let Some((process, run_id)) = self.unwritten_header.take() else { return Ok(()) };
        self.writer.begin_process(&process, &run_id)
    }

    pub fn record_call(&mut self, call: &Call<'_>) -> io::Result<()> {
        self.get_writer()?.call(call, || read_thread_name(call.thread))
    }

    /// `marked` is the outstanding dispatch, if the trace contains a mark for it.
    #[inline]
    pub fn record_completion(
        &mut self,
        completion: &Completion,
        call: u64,
        marked: Option<Box<OutstandingDispatch>>,
    ) -> io::Result<()> {
        let flow_id = marked.and_then(|marked| self.retract_mark(&marked));
        // A later plugin may have dropped the dispatch.
        let Some((kernel, launch)) = completion.kernel().zip(completion.packet().launch()) else {
            return flow_id
                .map_or(Ok(()), |flow_id| self.writer.cancel_mark(flow_id, completion.end()));
        };
        let queue = (completion.queue().agent(), completion.queue().id());
        let dispatch = Dispatch {
            packet_id: completion.packet_id(),
            start: completion.start(),
            end: completion.end().max(completion.start()),
            call,
            ..describe_launch(Some(kernel), queue, &launch, completion.origin())
        };
        self.summary.add(&dispatch);
        self.get_writer()?
            .complete_dispatch(&dispatch, flow_id, || read_thread_name(dispatch.thread))
    }

    /// Returns the flow id of the dispatch's launch.
    #[cold]
    fn retract_mark(&mut self, dispatch: &OutstandingDispatch) -> Option<u64> {
        let (mark, flow_id) = dispatch.mark?;
        if mark == Mark::Incomplete {
            let name = dispatch.kernel.as_ref().map_or(UNNAMED_KERNEL, Kernel::name);
            self.incomplete_counts.get_mut(name).expect("`record_marks` has counted it").1 -= 1;
        }
        Some(flow_id)
    }

    /// Writes `mark` for each of a queue's `dispatches` that does not have that or a later one.
    pub fn record_marks<'a>(
        &mut self,
        agent: &Agent,
        queue: u64,
        dispatches: impl Iterator<Item = &'a mut OutstandingDispatch>,
        mark: Mark,
    ) -> io::Result<()> {
        let (mut kernels, mut has_marked) = (KernelByIdCache::default(), false);
        for outstanding in
            dispatches.filter(|dispatch| dispatch.mark.is_none_or(|(last, _)| last < mark))
        {
            kernels.resolve_kernel(outstanding, |address| self.host.code_object_at(address));
            let OutstandingDispatch { record, kernel, mark: last_mark } = outstanding;
            let dispatch =
                describe_launch(kernel.as_ref(), (agent, queue), &record.launch, record.origin);
            let flow_id = last_mark.map(|(_, flow_id)| flow_id);
            let flow_id = (self.get_writer()?)
                .mark_dispatch(&dispatch, mark, flow_id, || read_thread_name(dispatch.thread))?;
            (*last_mark, has_marked) = (Some((mark, flow_id)), true);
            if mark == Mark::Incomplete {
                let entry = self.incomplete_counts.entry(dispatch.name.into());
                let (first_launch, count) = entry.or_insert((u64::MAX, 0));
                (*first_launch, *count) = (dispatch.launched.min(*first_launch), *count + 1);
            }
        }
        if has_marked && mark == Mark::Incomplete {
            self.host.count_finding();
        }
        Ok(())
    }

    /// Clears the name caches when `code` is unloaded. First resolves the kernels of the
    /// `dispatches` that were launched from `code`.
    pub fn evict_code_object<'a>(
        &mut self,
        code: &CodeObject,
        dispatches: impl Iterator<Item = &'a mut OutstandingDispatch>,
    ) {
        let (mut kernels, addresses) = (KernelByIdCache::default(), code.load_range());
        for dispatch in dispatches.filter(|dispatch| dispatch.mark.is_none()) {
            if addresses.contains(&dispatch.record.launch.kernel_object()) {
                kernels.resolve_kernel(dispatch, |_| Some(code.clone()));
            }
        }
        self.summary.forget_keys();
        self.writer.forget_names();
    }

    pub fn evict_queue(&mut self, agent: &Agent, queue: u64) {
        self.writer.forget_queue(agent.index(), queue);
    }

    /// Ends the file, and returns a summary of at most `top_kernel_count` kernels. Returns `None`
    /// if nothing was recorded.
    pub fn finish(&mut self, top_kernel_count: usize) -> io::Result<Option<String>> {
        if self.unwritten_header.is_some() {
            return Ok(None);
        }
        self.writer.end(self.host.now())?;
        let rows = self.summary.rows();
        let (calls, total) = rows.iter().fold((0, 0u64), |(calls, total), row| {
            (calls + row.calls, total.saturating_add(row.total_ns))
        });
        let mut text = format!(
            "aqlhook: trace: dispatches: {calls}, kernels: {}, GPU time: {}\n",
            rows.len(),
            Time(total)
        );
        if top_kernel_count > 0 && !rows.is_empty() {
            text += &Table { rows: &rows[..top_kernel_count.min(rows.len())], name_width: 60 }
                .to_string();
        }
        self.incomplete_counts.retain(|_, (_, count)| *count > 0);
        if !self.incomplete_counts.is_empty() {
            let total: u64 = self.incomplete_counts.values().map(|(_, count)| count).sum();
            text += &format!("aqlhook: trace: dispatches that never completed: {total}\n");
            // In launch order, so that a hung kernel precedes those that wait behind it.
            let mut counts = Vec::from_iter(&self.incomplete_counts);
            counts.sort_by_key(|&(_, (first_launch, _))| first_launch);
            for (name, (_, count)) in counts.into_iter().take(MAX_LISTED_NAMES) {
                text += &format!("{count:>5} {}\n", Harmless(name));
            }
        }
        Ok(Some(text))
    }
}
