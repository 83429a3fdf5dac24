//! The [`Backend`] trait: the signals, memory, clocks, code loader and threads that the engine
//! needs. ROCr and the simulator implement it. The other types are views of memory that the host
//! and a GPU share.

mod clock;
mod job;
mod memory;
mod ring;
mod signal;

use std::ffi::CString;
use std::sync::Arc;
use std::time::Duration;

use aqlhook_code_object::{LoadInfo, SharedBytes};

use crate::abi::{RawAgent, RawHsaTables};
use crate::aql::{HsaQueue, Signal};

pub(crate) use clock::exclude_stopped_time;
pub use clock::{Stopwatch, read_boot_time};
pub use job::Job;
pub use memory::GpuAllocation;
pub(crate) use memory::GpuMemory;
pub use ring::RingView;
pub(crate) use signal::PooledSignal;
pub use signal::SignalCell;

/// The idle value of a watched signal. When a GPU changes it, the backend restores it and schedules
/// the signal's job. No packet id is negative, so every doorbell changes it.
pub const IDLE_SIGNAL_VALUE: i64 = -1;

pub trait Backend: Send + Sync {
    /// Runs `job` on a worker thread. A job that blocks delays no other job.
    fn enqueue_job(&self, job: Arc<Job>, timing: JobTiming);

    /// The host's clock, in nanoseconds.
    fn now(&self) -> u64;

    /// The same clock, faster, with an error of some tens of nanoseconds.
    fn read_fast_clock(&self) -> u64 {
        self.now()
    }

    /// Whether a timer that expires late shows a stop. False while a simulated clock only jumps.
    fn may_have_been_stopped(&self) -> bool {
        true
    }

    /// The GPUs, by index.
    fn agents(&self) -> &'static [RawAgent];

    /// Converts readings of a GPU's clock to the host's, in place.
    fn convert_ticks(&self, agent: &RawAgent, ticks: &mut [u64]);

    /// Host memory that `agent` sees coherently at the same address, aligned to 64.
    fn allocate(&self, agent: &RawAgent, size: usize) -> Option<GpuAllocation>;

    /// # Safety
    /// `allocation` came from [`Self::allocate`] of this backend, and nothing uses it any more.
    unsafe fn free(&self, allocation: GpuAllocation);

    /// A [`SignalCell`] with the value 0 that raises no interrupt.
    fn create_signal(&self) -> Option<GpuAllocation>;

    /// # Safety
    /// `signal` came from [`Self::create_signal`] of this backend, and nothing uses it any more.
    unsafe fn destroy_signal(&self, signal: GpuAllocation);

    /// Whether the handle, which may be anything, is a signal that the host may access. It makes no
    /// system call in the steady state.
    fn is_user_signal(&self, signal: Signal) -> bool;

    /// Subtracts 1 with release ordering, and wakes the signal's waiters.
    ///
    /// # Safety
    /// `signal` is live.
    unsafe fn decrement_signal(&self, signal: Signal);

    /// Whether a dispatch's arguments, which are not null, may be read in place.
    fn are_kernargs_readable(&self, address: u64, size: usize) -> bool;

    /// Like [`Self::read_mapped_memory`], and fast enough for each packet.
    fn read_kernargs(&self, address: u64, bytes: &mut [u8]) -> bool {
        self.read_mapped_memory(address, bytes)
    }

    /// Whether the producer of `queue` is known to write each dispatch's arguments before it
    /// publishes the packet.
    fn writes_kernargs_before_publishing(&self, _queue: *const HsaQueue) -> bool {
        false
    }

    /// Copies host or device memory. False if there is none at that address.
    fn read_memory(&self, address: u64, bytes: &mut [u8]) -> bool;

    /// Loads a plugin's code object as an executable of its own, with its `extern` variables at the
    /// addresses in `variables`. The caller keeps `bytes` allocated until the unload.
    fn load_code_object(
        &self,
        agent: &RawAgent,
        bytes: &SharedBytes,
        variables: &[(CString, u64)],
    ) -> Result<LoadInfo, String>;

    /// Undoes `load_code_object`.
    fn unload_code_object(&self, executable: u64);

    /// The API tables, if this is ROCr.
    fn hsa_tables(&self) -> Option<&'static RawHsaTables> {
        None
    }

    /// Copies memory that the host has mapped, without a GPU's help.
    fn read_mapped_memory(&self, address: u64, bytes: &mut [u8]) -> bool {
        self.read_memory(address, bytes)
    }

    /// `None` if the handle, which may be anything, is no live signal.
    fn read_signal_value(&self, signal: Signal) -> Option<i64>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobTiming {
    Immediate,
    /// The job polls for something that raises no interrupt. It may run earlier than this.
    Poll(Duration),
    /// The job marks the end of a period.
    Delayed(Duration),
}

/// The queue that a shadow writes through to.
#[derive(Clone, Copy)]
pub struct HardwareQueue {
    pub ring: RingView,
    /// What marker handlers are given as the real queue.
    pub handle: *mut HsaQueue,
    pub doorbell: Signal,
    pub store_signal: unsafe extern "C-unwind" fn(Signal, i64),
    /// Whether others write this ring too, as on a cooperative queue.
    pub is_shared: bool,
    /// Whether the ring or its indices are in device memory. Stores there need
    /// `store_fence`, and loads are slow, so no launch reads a slot
    /// back.
    pub is_in_device_memory: bool,
}

// SAFETY: the pointers name memory that any thread may use while the queue lives.
unsafe impl Send for HardwareQueue {}
