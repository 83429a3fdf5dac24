//! The records of a trace, and the encoding of the data that Perfetto has no field for.

use std::fmt;

/// The version of the layout in `docs/internals/formats.md`.
pub(crate) const FORMAT_VERSION: u32 = 2;
/// The version that has no checksums.
pub(crate) const FORMAT_WITHOUT_CHECKSUMS: u32 = 1;
const FORMAT_LABEL: &str = "aqlhook-trace";

/// The names of a slice's arguments. Each one's interned id is its index here, plus one.
pub(crate) const ARGUMENT_NAMES: [&str; 7] =
    ["grid", "workgroup", "packet_id", "lds_bytes", "scratch_bytes", "command_queue", "error"];

/// The number of low bits of a call's flow id that contain the call id. The high bits contain the
/// process's sequence id, which also separates these ids from the flow ids of launches.
pub(crate) const CALL_ID_BITS: u32 = 44;

/// The clock that a file's times are on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Clock {
    /// The machine's boot id. Each boot has its own `CLOCK_BOOTTIME`.
    pub boot: String,
    /// The time at which `CLOCK_BOOTTIME` was 0, in nanoseconds since 1970.
    pub epoch: u64,
}

/// A process that was traced.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Process {
    /// The process id.
    pub id: u32,
    /// The program name.
    pub name: String,
    /// The host name.
    pub host: String,
    /// The boot id of the host.
    pub boot: String,
    /// The start time of the trace, in nanoseconds since 1970.
    pub started: u64,
}

impl Process {
    pub(crate) fn to_labels(&self, clock: &Clock, run_id: &str) -> Vec<String> {
        let Self { id, host, boot, started, .. } = self;
        let pairs: [(&str, &dyn fmt::Display); 7] = [
            ("host", host),
            ("pid", id),
            (FORMAT_LABEL, &FORMAT_VERSION),
            ("boot", boot),
            ("clock", &clock.boot),
            ("started", started),
            ("run", &run_id),
        ];
        pairs.map(|(key, value)| format!("{key}={value}")).into()
    }

    /// Returns `None` if aqlhook did not write `labels`.
    pub(crate) fn from_labels(name: String, labels: &[String]) -> Option<(Self, FileLabels)> {
        let get_label = |key: &str| {
            labels
                .iter()
                .find_map(|label| label.strip_prefix(key)?.strip_prefix('='))
                .unwrap_or_default()
        };
        let (id, started) =
            (get_label("pid").parse().unwrap_or(0), get_label("started").parse().unwrap_or(0));
        let process = Self {
            id,
            name,
            host: get_label("host").into(),
            boot: get_label("boot").into(),
            started,
        };
        let (clock_boot, run_id) = (get_label("clock").into(), get_label("run").into());
        Some((
            process,
            FileLabels { format: get_label(FORMAT_LABEL).parse().ok()?, clock_boot, run_id },
        ))
    }
}

/// The labels of a process track that are not part of [`Process`].
pub(crate) struct FileLabels {
    pub format: u32,
    pub clock_boot: String,
    pub run_id: String,
}

/// The state of a dispatch that has no completion in the trace so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Mark {
    /// The queue has stalled. The dispatch may still complete.
    Pending,
    /// The queue has faulted or been destroyed, or the process is exiting.
    Incomplete,
}

impl Mark {
    /// Returns the text after `queue ID` in the name of this mark's track.
    pub(crate) fn get_track_suffix(self) -> &'static str {
        match self {
            Self::Pending => " pending",
            Self::Incomplete => " incomplete",
        }
    }
}

/// A GPU, as one process sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gpu<'a> {
    /// The index among that process's GPUs.
    pub index: u32,
    /// The name of the instruction set.
    pub name: &'a str,
    /// The driver's node number, which is the same in all processes of a machine.
    pub node: u32,
}

impl fmt::Display for Gpu<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {} ({}, node {})", self.index, self.name, self.node)
    }
}

impl<'a> Gpu<'a> {
    pub(crate) fn from_track_name(track_name: &'a str) -> Option<Self> {
        let (index, rest) = track_name.strip_prefix("GPU ")?.strip_suffix(')')?.split_once(" (")?;
        let (name, node) = rest.rsplit_once(", node ")?;
        Some(Self { index: index.parse().ok()?, name, node: node.parse().ok()? })
    }
}

/// One run of a kernel. Times are in nanoseconds of the file's [`Clock`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dispatch<'a> {
    /// The kernel's demangled name.
    pub name: &'a str,
    /// A cache key for `name`: within one process, equal keys imply equal names.
    pub name_key: u64,
    /// The GPU.
    pub gpu: Gpu<'a>,
    /// The queue's id.
    pub queue: u64,
    /// The packet's id on hardware.
    pub packet_id: u64,
    /// The id of the launching thread, or 0 for a launch by a GPU.
    pub thread: u32,
    /// The launch time.
    pub launched: u64,
    /// The start time on the GPU.
    pub start: u64,
    /// The end time on the GPU; at least `start`.
    pub end: u64,
    /// Work-items in the grid.
    pub grid: [u64; 3],
    /// Work-items in a workgroup.
    pub workgroup: [u64; 3],
    /// LDS bytes for each workgroup.
    pub lds_bytes: u32,
    /// Scratch bytes for each work-item.
    pub scratch_bytes: u32,
    /// The id of the [`Call`] that caused it, or 0.
    pub call: u64,
}

/// One call to OpenCL. Times are in nanoseconds of the file's [`Clock`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call<'a> {
    /// Unique within its process, and never 0.
    pub id: u64,
    /// The function's name.
    pub name: &'a str,
    /// The calling thread.
    pub thread: u32,
    /// The time of entry.
    pub start: u64,
    /// The time of return; at least `start`.
    pub end: u64,
    /// The id of its command queue, or 0.
    pub command_queue: u64,
    /// The OpenCL error code, or 0.
    pub error: i32,
}

impl Call<'_> {
    /// Returns this call with `offset` added to its times.
    pub fn shifted(self, offset: u64) -> Self {
        Self {
            start: self.start.saturating_add(offset),
            end: self.end.saturating_add(offset),
            ..self
        }
    }
}
