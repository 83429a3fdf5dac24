//! The `trace` plugin, which writes every dispatch to a Perfetto trace, and a reader for such
//! traces. `docs/internals/formats.md` describes the format.
#![forbid(unsafe_code)]

mod busy_time;
mod checksum;
mod outstanding;
mod packet_reader;
mod plugin;
mod proto;
mod reader;
mod record;
mod recorder;
mod summary;
mod table;
mod track_event;
mod writer;

pub use busy_time::{BusyTime, Spill};
pub use plugin::Trace;
pub use reader::{Entry, Error, Reader};
pub use record::{Call, Clock, Dispatch, Gpu, Mark, Process};
pub use summary::{KernelRow, Summary};
pub use table::{Table, Time};
pub use writer::Writer;
