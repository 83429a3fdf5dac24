//! The engine's [`Backend`] trait, implemented on ROCr: agents, clocks, memory and signals. The
//! process has one `RocrBackend`, which outlives `hsa_shut_down`.

mod agents;
mod clock;

use std::ffi::CString;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::{Arc, RwLock};

use aqlhook::abi::{RawAgent, RawHsaTables};
use aqlhook::aql::{AmdSignal, HsaQueue, Signal, SignalKind};
use aqlhook::backend::{Backend, GpuAllocation, Job, JobTiming, SignalCell, read_boot_time};
use aqlhook::executor::WorkerPool;
use aqlhook::hsa::Executable;
use aqlhook::sync::{Mutex, ignore_poison};
use aqlhook_code_object::{LoadInfo, SharedBytes};

use crate::api::entries::{CONVERT_TICK, MEMORY_COPY, SUBTRACT_RELEASE};
use crate::api::types::{Agent, Region, Status};
use crate::loader::plugin_code;
use crate::memory::{allocations, get_pointer_info, kernargs, readable_pages};
use crate::signal::pool::PooledSignals;
use agents::GpuAgent;

pub(crate) struct RocrBackend {
    pub workers: Arc<WorkerPool>,
    /// Read-locked during each call to ROCr, so that `close` waits for those calls.
    state: RwLock<RocrBackendState>,
    pooled_signals: Mutex<PooledSignals>,
    /// Whether clr, the runtime of HIP and OpenCL, created the given shadow queue.
    is_clr_queue: fn(*const HsaQueue) -> bool,
}

#[derive(Default)]
struct RocrBackendState {
    agents: &'static [RawAgent],
    /// One for each agent, and none while the runtime is shut down.
    kernarg_regions: Vec<Region>,
    generation: u64,
}

impl RocrBackendState {
    fn is_initialized(&self) -> bool {
        !self.kernarg_regions.is_empty()
    }
}

impl RocrBackend {
    pub fn new(is_clr_queue: fn(*const HsaQueue) -> bool) -> Self {
        Self {
            workers: Arc::default(),
            state: RwLock::default(),
            pooled_signals: Mutex::default(),
            is_clr_queue,
        }
    }

    /// Must be called when the API table is usable.
    pub fn open(&self) {
        let (agents, kernarg_regions): (Vec<_>, _) = agents::enumerate_gpus()
            .into_iter()
            .map(|GpuAgent { raw, kernarg_region }| (raw, kernarg_region))
            .unzip();
        let state = &mut *ignore_poison(self.state.write());
        // Leaked, because plugins may keep references to agents until the process exits.
        (state.agents, state.kernarg_regions) = (agents.leak(), kernarg_regions);
    }

    /// Makes `free` ignore all existing allocations, which the GPU may use until ROCr shuts down.
    pub fn leak_existing_allocations(&self) {
        ignore_poison(self.state.write()).generation += 1;
    }

    pub fn close(&self) {
        let state = &mut *ignore_poison(self.state.write());
        allocations::clear_allocations();
        self.pooled_signals.lock().destroy_free_signals();
        *state = RocrBackendState {
            agents: state.agents,
            generation: state.generation + 1,
            ..RocrBackendState::default()
        };
    }

    /// Whether `signal` came from [`Backend::create_signal`].
    pub fn is_pooled_signal(&self, signal: Signal) -> bool {
        self.pooled_signals.lock().contains(signal)
    }

    pub fn find_agent(&self, handle: Agent) -> Option<&'static RawAgent> {
        self.agents().iter().find(|agent| agent.handle == handle.0)
    }

    pub fn get_kernarg_region(&self, agent: &RawAgent) -> Option<Region> {
        ignore_poison(self.state.read()).kernarg_regions.get(agent.index as usize).copied()
    }
}

impl Backend for RocrBackend {
    fn enqueue_job(&self, job: Arc<Job>, timing: JobTiming) {
        self.workers.enqueue(job, timing);
    }

    #[inline]
    fn now(&self) -> u64 {
        read_boot_time()
    }

    fn read_fast_clock(&self) -> u64 {
        clock::estimate_boot_time()
    }

    fn agents(&self) -> &'static [RawAgent] {
        ignore_poison(self.state.read()).agents
    }

    fn hsa_tables(&self) -> Option<&'static RawHsaTables> {
        Some(&crate::api::detours::PLUGIN_HSA_TABLES)
    }

    fn load_code_object(
        &self,
        agent: &RawAgent,
        bytes: &SharedBytes,
        variables: &[(CString, u64)],
    ) -> Result<LoadInfo, String> {
        plugin_code::load_code_object(Agent(agent.handle), bytes, variables)
            .map_err(|status| status.to_string())
    }

    fn unload_code_object(&self, executable: u64) {
        plugin_code::unload_executable(Executable(executable));
    }

    fn convert_ticks(&self, agent: &RawAgent, ticks: &mut [u64]) {
        let state = ignore_poison(self.state.read());
        let live_agent = state.agents.get(agent.index as usize).filter(|_| state.is_initialized());
        for tick in ticks {
            let mut system_time = 0;
            if let Some(agent) = live_agent {
                // SAFETY: ROCr is initialized, and `system_time` is valid for writes.
                let _ =
                    unsafe { CONVERT_TICK.next()(Agent(agent.handle), *tick, &mut system_time) };
            }
            // The driver counts in nanoseconds, whatever frequency ROCr reports.
            *tick = system_time;
        }
    }

    fn allocate(&self, agent: &RawAgent, size: usize) -> Option<GpuAllocation> {
        let state = ignore_poison(self.state.read());
        let region = *state.kernarg_regions.get(agent.index as usize)?;
        // SAFETY: `kernarg_regions` is non-empty, so ROCr is initialized, and `region` is from it.
        let start = unsafe { kernargs::allocate_memory(region, state.agents, size) }?;
        Some(GpuAllocation { start, generation: state.generation })
    }

    unsafe fn free(&self, allocation: GpuAllocation) {
        let state = ignore_poison(self.state.read());
        if allocation.generation == state.generation {
            // SAFETY: nothing uses `allocation`, and its generation shows that its runtime is still
            // initialized.
            let _ = unsafe { allocations::free_memory(allocation.start.as_ptr().cast()) };
        }
    }

    fn create_signal(&self) -> Option<GpuAllocation> {
        let state =
            Some(ignore_poison(self.state.read())).filter(|state| state.is_initialized())?;
        // SAFETY: ROCr is initialized, and `state` delays its shutdown.
        let signal = unsafe { self.pooled_signals.lock().acquire() }?;
        Some(GpuAllocation {
            start: ptr::NonNull::new(signal.0 as _)?,
            generation: state.generation,
        })
    }

    unsafe fn destroy_signal(&self, allocation: GpuAllocation) {
        let state = ignore_poison(self.state.read());
        if allocation.generation == state.generation {
            // SAFETY: nothing uses the signal, and its generation shows that its runtime is still
            // initialized.
            unsafe { self.pooled_signals.lock().release(Signal(allocation.start.as_ptr() as u64)) };
        }
    }

    fn is_user_signal(&self, signal: Signal) -> bool {
        signal.0.is_multiple_of(align_of::<AmdSignal>() as u64)
            && self.are_kernargs_readable(signal.0, size_of::<AmdSignal>())
            // SAFETY: the address is aligned and readable.
            && unsafe { SignalCell::from_handle(signal) }.is_user_signal()
    }

    unsafe fn decrement_signal(&self, signal: Signal) {
        let state = ignore_poison(self.state.read());
        if state.is_initialized() {
            // SAFETY: ROCr is initialized, and the caller guarantees that `signal` is live.
            unsafe { SUBTRACT_RELEASE.next()(signal, 1) };
        }
    }

    #[inline]
    fn are_kernargs_readable(&self, address: u64, size: usize) -> bool {
        readable_pages::is_range_readable(address, size, |byte| {
            self.read_mapped_memory(byte, &mut [0])
        })
    }

    #[inline]
    fn read_kernargs(&self, address: u64, bytes: &mut [u8]) -> bool {
        allocations::copy_if_registered(address, bytes) || {
            let state = ignore_poison(self.state.read());
            state.is_initialized()
                && allocations::register_if_readable(address, || {
                    self.read_mapped_memory(address, bytes)
                })
        }
    }

    fn writes_kernargs_before_publishing(&self, queue: *const HsaQueue) -> bool {
        (self.is_clr_queue)(queue)
    }

    fn read_mapped_memory(&self, address: u64, bytes: &mut [u8]) -> bool {
        // `write` accesses memory through this thread's page tables, so unlike `process_vm_readv`
        // it can read mapped device memory. An invalid address fails with `EFAULT` and raises no
        // signal.
        let Ok((mut reader, writer)) = std::io::pipe() else { return false };
        bytes.chunks_mut(libc::PIPE_BUF).enumerate().all(|(index, chunk)| {
            let source = address.wrapping_add((index * libc::PIPE_BUF) as u64);
            // SAFETY: the kernel validates `source`, and only reads from it.
            let written = unsafe { libc::write(writer.as_raw_fd(), source as _, chunk.len()) };
            written == chunk.len() as isize && reader.read_exact(chunk).is_ok()
        })
    }

    fn read_signal_value(&self, signal: Signal) -> Option<i64> {
        // ROCr marks the memory of a destroyed signal as invalid, and keeps it mapped for reuse.
        let mut bytes = [0; size_of::<AmdSignal>()];
        let is_read = signal.0.is_multiple_of(align_of::<AmdSignal>() as u64)
            && self.read_memory(signal.0, &mut bytes);
        let AmdSignal { kind, value, .. } = zerocopy::transmute!(bytes);
        (is_read && kind == SignalKind::USER).then_some(value)
    }

    fn read_memory(&self, address: u64, bytes: &mut [u8]) -> bool {
        let state = ignore_poison(self.state.read());
        // The kernel validates `address`, and reads any ordinary host memory.
        let local = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        let remote = libc::iovec { iov_base: address as *mut _, ..local };
        // SAFETY: the call writes only `bytes`.
        let is_read = unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &remote, 1, 0) }
            == bytes.len() as isize;
        if is_read || !state.is_initialized() {
            return is_read;
        }
        let is_in_allocation = get_pointer_info(address).is_some_and(|info| {
            let offset = address.checked_sub(info.agent_base);
            let end = offset.and_then(|offset| offset.checked_add(bytes.len() as u64));
            end.is_some_and(|end| end <= info.size_in_bytes)
        });
        // SAFETY: ROCr is initialized, and one of its allocations contains the source range.
        is_in_allocation
            && unsafe { MEMORY_COPY.next()(local.iov_base, remote.iov_base, bytes.len()) }
                == Status::SUCCESS
    }
}
