//! Identifies processes through `/proc`, and finds the start of a run that has no launcher.

use std::time::{Duration, SystemTime};
use std::{fmt, fs};

/// The process flag for a fork that has not called `exec`.
const PF_FORKNOEXEC: u64 = 0x40;

/// A process id with its start time, which distinguishes it from a later use of that id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ProcessIdentity {
    id: u32,
    /// In clock ticks since the machine started.
    start_ticks: u64,
}

impl ProcessIdentity {
    /// `None` if no process with this `id` is running.
    pub fn from_process_id(id: u32) -> Option<Self> {
        ProcessStat::read(id).filter(|status| !status.has_exited).map(|status| status.identity)
    }

    /// Returns the first process of a run that `aqlhook run` has not started.
    pub fn find_oldest_ancestor() -> Option<Self> {
        let ancestors =
            std::iter::successors(ProcessStat::read("self"), ProcessStat::find_parent_in_run);
        Some(ancestors.last()?.identity)
    }

    /// Parses the format of `Display`.
    pub fn parse(text: &str) -> Option<Self> {
        let (id, start_ticks) = text.split_once('.')?;
        Some(Self { id: id.parse().ok()?, start_ticks: start_ticks.parse().ok()? })
    }

    pub fn is_running(&self) -> bool {
        Self::from_process_id(self.id) == Some(*self)
    }
}

impl fmt::Display for ProcessIdentity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.id, self.start_ticks)
    }
}

struct ProcessStat {
    identity: ProcessIdentity,
    parent_id: u64,
    group_id: u64,
    is_fork_without_exec: bool,
    has_exited: bool,
}

impl ProcessStat {
    fn read(process: impl fmt::Display) -> Option<Self> {
        let text = fs::read(format!("/proc/{process}/stat")).ok()?;
        let text = String::from_utf8_lossy(&text);
        // The command name before these fields may contain any character, including `)`.
        let fields = Vec::from_iter(text.rsplit_once(')')?.1.split_whitespace());
        let field = |index: usize| fields.get(index)?.parse::<u64>().ok();
        let id = text.split_once(' ')?.0.parse().ok()?;
        Some(Self {
            identity: ProcessIdentity { id, start_ticks: field(19)? },
            parent_id: field(1)?,
            group_id: field(2)?,
            is_fork_without_exec: field(6)? & PF_FORKNOEXEC != 0,
            // The state is also Z when only the main thread has exited; field 17 counts threads.
            has_exited: fields[0] == "Z" && field(17)? <= 1,
        })
    }

    /// Returns the parent if it is in the same run: it has the same process group, and either this
    /// process is a fork without `exec` or the parent has `AQLHOOK_PLUGINS`.
    fn find_parent_in_run(&self) -> Option<Self> {
        let has_plugins_variable = || {
            let variables =
                fs::read(format!("/proc/{}/environ", self.parent_id)).unwrap_or_default();
            variables
                .split(|&byte| byte == 0)
                .any(|variable| variable.starts_with(b"AQLHOOK_PLUGINS="))
        };
        Self::read(self.parent_id).filter(|parent| {
            parent.group_id == self.group_id
                && (self.is_fork_without_exec || has_plugins_variable())
        })
    }
}

/// Returns the start of the run's oldest process in nanoseconds since the Unix epoch, rounded up.
pub(crate) fn find_run_start_time() -> Option<i128> {
    let oldest = ProcessIdentity::find_oldest_ancestor()?;
    let tick = Duration::from_secs(1) / rustix::param::clock_ticks_per_second().try_into().ok()?;
    let uptime = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    let boot = SystemTime::UNIX_EPOCH.elapsed().ok()?.checked_sub(uptime.try_into().ok()?)?;
    (boot.as_nanos() + tick.as_nanos() * u128::from(oldest.start_ticks + 1)).try_into().ok()
}
