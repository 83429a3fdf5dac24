//! Runs instrumented clones instead of kernels, and sums their counters.
#![forbid(unsafe_code)]

mod counters;
mod swap_statistics;

use std::fmt::Write;
use std::path::PathBuf;
use std::sync::Arc;

use aqlhook::{
    Clones, CodeFile, Completion, Harmless, Host, Info, MAX_BUFFER_BYTES_PER_PACKET, Needs, Opt,
    Output, Plugin, Queue, Result, Rewriter,
};
use counters::{CounterTotals, CounterWidth};
use swap_statistics::{KernelSwapRow, RowIndexCache, SwapStatistics};

/// Leaves room for the arguments, and for other plugins' buffers.
const MAX_BUFFER_BYTES: usize = MAX_BUFFER_BYTES_PER_PACKET / 4;

/// The `instrument` plugin.
pub struct Instrument {
    clones: Clones,
    buffer_bytes: usize,
    counter_width: CounterWidth,
    logs_each_dispatch: bool,
    output: Output,
    statistics: Arc<SwapStatistics>,
    /// Indexed like the rows of `statistics`.
    counter_totals: Vec<CounterTotals>,
}

impl Plugin for Instrument {
    const INFO: Info = Info::new("instrument", "Runs instrumented clones in the place of kernels")
        .needs(Needs::OUTPUT)
        .needs(Needs::KERNELS)
        .needs(Needs::COMPLETION)
        .options(&[
            Opt::path(
                "from",
                "a code object or bundle with the clones, if they are not in the program",
            ),
            Opt::text("clone", "a clone's name; <name> is the kernel's mangled name")
                .default(Clones::DEFAULT_PATTERN),
            Opt::size("buffer", "the zeroed buffer that is a clone's last argument; 0 for none")
                .default("4KiB"),
            Opt::integer("bits", "the width of the counters in that buffer: 32 or 64")
                .default("64"),
            Opt::flag("each", "also write a line with each dispatch's counters"),
        ])
        .commands("report  the swapped kernels and their counters so far");

    fn new(host: &Host) -> Result<Self> {
        let pattern: String = host.option("clone")?;
        if pattern.trim().is_empty() {
            return Err("`clone` is empty; give a name such as `<name>_probed`".into());
        }
        let mut clones = Clones::new(host).named(pattern.trim());
        if let Some(path) = host.option::<Option<PathBuf>>("from")? {
            clones = clones.in_file(CodeFile::open(host, &path)?);
        }
        let counter_width = CounterWidth::from_bits(host.option("bits")?)?;
        let buffer_bytes: usize = host.option("buffer")?;
        if buffer_bytes > MAX_BUFFER_BYTES {
            return Err(format!("`buffer` may be {} MiB at most", MAX_BUFFER_BYTES >> 20).into());
        }
        Ok(Self {
            clones,
            buffer_bytes: buffer_bytes.next_multiple_of(counter_width as usize),
            counter_width,
            logs_each_dispatch: host.option("each")?,
            output: host.output(),
            statistics: Arc::default(),
            counter_totals: Vec::new(),
        })
    }

    fn rewriter(&mut self, _: &Queue) -> Rewriter<Self> {
        let (clones, buffer_bytes) = (self.clones.clone(), self.buffer_bytes);
        let (statistics, mut row_cache) = (Arc::clone(&self.statistics), RowIndexCache::default());
        let rewriter = Rewriter::<Self>::new(move |batch, out| {
            for dispatch in batch.dispatches() {
                let row = row_cache.get_row_index(dispatch.kernel(), &statistics);
                let record = move |plugin: &mut Self, completion: &Completion, probe: &[u8]| {
                    plugin.record_counters(row, completion, probe)
                };
                let outcome = match buffer_bytes {
                    0 => clones
                        .of(dispatch.kernel())
                        .and_then(|clone| out.swap(dispatch, clone, ()))
                        .map(|()| {
                            out.forward(dispatch).on_complete(move |plugin, completion| {
                                record(plugin, completion, &[])
                            });
                        }),
                    _ => out.instrument(dispatch, &clones, buffer_bytes, record),
                };
                if let Err(declined) = outcome {
                    statistics.count_declined(row, declined.reason());
                }
            }
        });
        rewriter.with_swaps(buffer_bytes)
    }

    fn command(&mut self, words: &[&str]) -> Result<String> {
        match words {
            [word] if word.eq_ignore_ascii_case("report") => self.format_report(),
            _ => Err("the only command of instrument is `report`".into()),
        }
    }

    fn finish(&mut self) -> Result {
        write!(self.output, "{}", self.format_report()?);
        Ok(())
    }
}

impl Instrument {
    fn record_counters(&mut self, row: usize, completion: &Completion, probe: &[u8]) {
        if self.counter_totals.len() <= row {
            self.counter_totals.resize_with(row + 1, CounterTotals::default);
        }
        self.counter_totals[row].add_dispatch(self.counter_width.iter_nonzero(probe));
        if self.logs_each_dispatch {
            let counters = std::fmt::from_fn(|f| {
                self.counter_width
                    .iter_nonzero(probe)
                    .try_for_each(|(index, value)| write!(f, " {index}={value}"))
            });
            let (queue, index, name) =
                (completion.queue().id(), completion.index(), self.statistics.get_kernel_name(row));
            writeln!(
                self.output,
                "queue={queue} index={index}{counters} kernel={}",
                Harmless(&name)
            );
        }
    }

    fn format_report(&self) -> Result<String> {
        let (rows, mut text) = (self.statistics.clone_rows(), String::new());
        let format_count =
            |count: u64| format!("{count} dispatch{}", if count == 1 { "" } else { "es" });
        for (KernelSwapRow { name, .. }, counters) in rows.iter().zip(&self.counter_totals) {
            if counters.dispatch_count > 0 {
                writeln!(
                    text,
                    "swapped {}: {}",
                    Harmless(name),
                    format_count(counters.dispatch_count)
                )?;
                write!(text, "{counters}")?;
            }
        }
        for KernelSwapRow { name, declined_counts } in &rows {
            for (reason, count) in declined_counts {
                writeln!(
                    text,
                    "not swapped {}: {}: {reason}",
                    Harmless(name),
                    format_count(*count)
                )?;
            }
        }
        if text.is_empty() {
            text = match rows.is_empty() {
                true => "nothing swapped: no dispatch passed the filter\n".into(),
                false => "no swapped dispatch has completed\n".into(),
            };
        }
        Ok(text)
    }
}
