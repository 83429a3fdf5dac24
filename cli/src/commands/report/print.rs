//! Prints a report as a table, CSV or JSON.

use std::collections::HashMap;
use std::io::{self, Write};

use aqlhook::Harmless;
use aqlhook_trace::{KernelRow, Table, Time};

use super::aggregate::{GpuRow, TraceReport};

/// The width of the table's columns before the kernel name.
const NUMERIC_COLUMNS_WIDTH: usize = 82;

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum ReportFormat {
    #[default]
    Table,
    Csv,
    Json,
}

pub fn print_report(
    report: &TraceReport,
    format: ReportFormat,
    output: &mut impl Write,
) -> io::Result<()> {
    match format {
        ReportFormat::Table => {
            // Names are truncated only on a terminal.
            let columns = console::Term::stdout()
                .size_checked()
                .map_or(usize::MAX, |(_, columns)| columns.into());
            let table = Table {
                rows: &report.kernels,
                name_width: columns.saturating_sub(NUMERIC_COLUMNS_WIDTH).max(40),
            };
            writeln!(
                output,
                "{table}\ndispatches: {}, kernels: {}, processes: {}",
                report.dispatches,
                report.kernels.len(),
                report.processes
            )?;
            for gpu in &report.gpus {
                writeln!(output, "{}", format_gpu_utilization(gpu))?;
            }
            if !report.incomplete.is_empty() {
                writeln!(
                    output,
                    "\ndispatches that never completed: {}",
                    report.incomplete_dispatches
                )?;
            }
            for row in &report.incomplete {
                writeln!(output, "{:>5} {}", row.count, Harmless(&row.name))?;
            }
        }
        ReportFormat::Csv => {
            output.write_all(&format_csv(report)?)?;
            // GPU utilization goes to stderr, because every CSV row is a kernel.
            for gpu in &report.gpus {
                crate::diagnostic::print_message(format_gpu_utilization(gpu));
            }
        }
        ReportFormat::Json => {
            serde_json::to_writer_pretty(&mut *output, report)?;
            writeln!(output)?;
        }
    }
    output.flush()
}

fn format_csv(report: &TraceReport) -> io::Result<Vec<u8>> {
    let mut csv = csv::WriterBuilder::new().has_headers(false).from_writer(Vec::new());
    csv.write_record([
        "name",
        "calls",
        "total_ns",
        "mean_ns",
        "min_ns",
        "p50_ns",
        "p90_ns",
        "p99_ns",
        "max_ns",
        "share",
        "incomplete",
    ])?;
    let mut incomplete_counts: HashMap<_, _> =
        report.incomplete.iter().map(|row| (&row.name, row.count)).collect();
    for row in &report.kernels {
        let incomplete_count = incomplete_counts.remove(&row.name).unwrap_or(0);
        csv.serialize((
            KernelRow { name: escape_spreadsheet_cell(&row.name), ..row.clone() },
            incomplete_count,
        ))?;
    }
    // A kernel that has never completed has no durations, so those cells are empty.
    for row in report.incomplete.iter().filter(|row| incomplete_counts.contains_key(&row.name)) {
        csv.serialize((escape_spreadsheet_cell(&row.name), 0, 0, [""; 6], 0.0, row.count))?;
    }
    csv.into_inner().map_err(|error| error.into_error())
}

fn format_gpu_utilization(gpu: &GpuRow) -> String {
    let GpuRow { host, node, name, busy_ns, span_ns } = gpu;
    let percent = 100.0 * *busy_ns as f64 / *span_ns.max(&1) as f64;
    format!(
        "GPU busy: {} of {} ({percent:.1}%) on {}, node {node} of {}",
        Time(*busy_ns),
        Time(*span_ns),
        Harmless(name),
        Harmless(host)
    )
}

/// Escapes `name` so that a spreadsheet does not evaluate it as a formula.
fn escape_spreadsheet_cell(name: &str) -> String {
    let is_formula = name.trim_start().starts_with(['=', '+', '-', '@']);
    format!("{}{}", if is_formula { "'" } else { "" }, Harmless(name))
}
