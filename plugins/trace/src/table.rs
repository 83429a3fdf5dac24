//! Formats kernel statistics as a text table.

use std::fmt;

use aqlhook::Harmless;

use crate::KernelRow;

const BAR_CELLS: usize = 10;

/// Prints a heading, and a line for each kernel.
pub struct Table<'a> {
    /// The kernels.
    pub rows: &'a [KernelRow],
    /// The maximum width of a name. Longer names are truncated in the middle.
    pub name_width: usize,
}

/// A time in nanoseconds, printed with three significant digits and a unit.
pub struct Time(pub u64);

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(1e9, "s"), (1e6, "ms"), (1e3, "µs")];
        let Some((scale, unit)) =
            units.into_iter().find(|(scale, _)| self.0 as f64 >= scale * 0.9995)
        else {
            return f.pad(&format!("{} ns", self.0));
        };
        let value = self.0 as f64 / scale;
        let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
        f.pad(&format!("{value:.decimals$} {unit}"))
    }
}

impl fmt::Display for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let calls_width =
            self.rows.iter().map(|row| row.calls.to_string().len()).fold("calls".len(), usize::max);
        write!(f, "{:>calls_width$}", "calls")?;
        ["total", "mean", "p50", "p90", "p99", "max"]
            .iter()
            .try_for_each(|heading| write!(f, " {heading:>8}"))?;
        writeln!(f, " {:>6} {:BAR_CELLS$} kernel", "share", "")?;
        for row in self.rows {
            write!(f, "{:>calls_width$}", row.calls)?;
            let times = [row.total_ns, row.mean_ns, row.p50_ns, row.p90_ns, row.p99_ns, row.max_ns];
            times.into_iter().try_for_each(|time| write!(f, " {:>8}", Time(time)))?;
            let name = truncate_middle(&row.name, self.name_width);
            writeln!(
                f,
                " {:>5.1}% {:BAR_CELLS$} {}",
                row.share * 100.0,
                render_bar(row.share),
                Harmless(&name)
            )?;
        }
        Ok(())
    }
}

fn render_bar(share: f64) -> String {
    let eighths = (share * 8.0 * BAR_CELLS as f64).round() as usize;
    "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8]
}

/// Keeps both ends, because template instances with a common prefix differ in their last arguments.
fn truncate_middle(name: &str, width: usize) -> String {
    let length = name.chars().count();
    if length <= width {
        return name.into();
    }
    let tail_length = width / 4;
    name.chars()
        .take(width - tail_length - 1)
        .chain(['…'])
        .chain(name.chars().skip(length - tail_length))
        .collect()
}
