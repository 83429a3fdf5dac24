//! The simulator: an in-process GPU for tests. It runs the real shadow queue, and executes no GPU
//! code.
//!
//! It has no threads. The packet processors, and the jobs that worker threads run under ROCr,
//! advance only in calls such as [`Gpu::run`], [`Gpu::step`] and [`Queue::step`]. So a test never
//! sleeps, and the same test runs under loom. Start with [`Gpu`] and [`Queue`]; [`check()`] tests a
//! plugin under a random workload.
//!
//! ```
//! use aqlhook::aql::{Barrier, KernelDispatch, Packet};
//! use aqlhook::sim::Gpu;
//!
//! let gpu = Gpu::new();
//! let (queue, ready) = (gpu.queue(64), gpu.signal(1));
//! queue.submit([Packet::from(Barrier::all([ready])), KernelDispatch::new(0x1000).into()]);
//! gpu.run();
//! assert!(queue.received().is_empty());
//!
//! gpu.store(ready, 0);
//! gpu.run();
//! assert_eq!(queue.received().len(), 2);
//! ```

mod agents;
mod allocations;
mod backend;
mod callback_timeout;
mod check;
mod fault;
mod handler;
mod hardware_queue;
mod kernel;
mod opencl;
#[doc(hidden)]
pub mod processor;
mod queue;
mod random_scheduler;
mod ring_memory;
mod rng;
mod switch;
mod workload;

use std::sync::Arc;
use std::time::Duration;

pub use agents::AgentOptions;
pub use aqlhook_code_object::writer::{KernelImage, Parameter, code_object, code_object_of};
use backend::SimulatorBackend;
pub use check::{CHECK_SEEDS, Violation, check, check_seed, check_start};
pub use fault::Fault;
pub use handler::Writer;
pub use hardware_queue::{FiredMarker, Received, marker};
pub use kernel::{Call, LoadedCode, LoadedKernel};
pub use queue::{Full, Queue, Reserved};
pub use switch::Switch;

use crate::aql::Signal;
use crate::backend::Backend;
use crate::host::{self, Configuration, Definition, PluginSet, RunStart, Spec};
use crate::sync::atomic::Ordering;

/// A GPU with its signals and queues. Clones refer to the same one.
#[derive(Clone)]
pub struct Gpu {
    backend: Arc<SimulatorBackend>,
    plugins: Arc<PluginSet>,
}

impl Default for Gpu {
    fn default() -> Self {
        Self::from_backend(SimulatorBackend::default())
    }
}

impl Gpu {
    /// A GPU with no queues.
    pub fn new() -> Self {
        Self::default()
    }

    /// Like [`Self::new`], with `agents` instead of the two default agents. Their descriptions are
    /// leaked, because a plugin may keep an agent indefinitely.
    pub fn with_agents(agents: &[AgentOptions]) -> Self {
        let mut backend = SimulatorBackend::default();
        backend.custom_agents = Some(agents::build_raw_agents(agents).leak());
        Self::from_backend(backend)
    }

    fn from_backend(backend: SimulatorBackend) -> Self {
        let backend = Arc::new(backend);
        Self { plugins: Arc::new(PluginSet::new(backend.clone())), backend }
    }

    /// A shadowed queue of `slots` slots, with the plugins that have been loaded so far.
    ///
    /// # Panics
    /// Unless `slots` is a power of two from 2 to 131,072. Hardware requires at least 64; smaller
    /// rings reach their corner cases sooner.
    pub fn queue(&self, slots: u32) -> Queue {
        self.queue_with(QueueOptions { slots, ..QueueOptions::default() })
    }

    /// Like [`Self::queue`], with all of [`QueueOptions`].
    pub fn queue_with(&self, options: QueueOptions) -> Queue {
        Queue::new(self.clone(), options)
    }

    /// Starts a plugin for the queues that are created from now on. `options` is `key=value,…`.
    ///
    /// # Errors
    /// A [`host::Error`] if `options` is invalid, the output is not writable, or the plugin's
    /// constructor fails.
    pub fn load<P: crate::Plugin>(&self, options: &str) -> Result<Switch, host::Error> {
        self.start(Configuration::parse(Definition::of::<P>(), options)?)
    }

    /// Like [`Self::load`], for a plugin's library: `PATH[:key=value,…]`.
    pub fn load_library(&self, plugin: &str) -> Result<Switch, host::Error> {
        let spec = Spec::parse_list(plugin)?.into_iter().next().unwrap_or_default();
        self.start(Configuration::resolve(&spec, &[])?)
    }

    /// Like [`Self::load`], for a plugin whose options are already validated.
    pub fn start(&self, plugin: Configuration) -> Result<Switch, host::Error> {
        Ok(Switch::from_plugin(self, self.plugins.start_plugin(plugin, RunStart::Standalone)?))
    }

    /// Runs until idle, and then finishes the loaded plugins as process exit does.
    pub fn finish(&self) {
        self.run();
        for plugin in self.plugins.plugins() {
            plugin.plugin_state.mark_removed();
        }
        self.backend.prune_stages();
        self.plugins.finish_plugins(|| {});
        self.run();
    }

    /// Allocates GPU memory that contains `values` and lives as long as the GPU. Returns its
    /// address.
    pub fn allocate<T: bytemuck::Pod>(&self, values: &[T]) -> u64 {
        let allocation = self.backend.allocate(&self.backend.agents()[0], size_of_val(values));
        let address =
            allocation.expect("cannot allocate simulated GPU memory").start.as_ptr() as u64;
        self.write(address, values);
        address
    }

    /// Reads `count` values from GPU memory, a plugin's buffers included.
    ///
    /// # Panics
    /// If the GPU has no memory there.
    pub fn read<T: bytemuck::Pod>(&self, address: u64, count: usize) -> Vec<T> {
        self.backend.read(address, count)
    }

    /// Writes GPU memory, as a kernel would.
    ///
    /// # Panics
    /// If the GPU has no memory there.
    pub fn write<T: bytemuck::Pod>(&self, address: u64, values: &[T]) {
        self.backend.write(address, values);
    }

    /// Reports a memory fault of the first GPU at `address` to the plugins.
    pub fn raise_memory_fault(&self, address: u64) {
        const PAGE_NOT_PRESENT: u32 = 1;
        self.raise_memory_fault_on(0, address, PAGE_NOT_PRESENT);
    }

    /// Like [`Self::raise_memory_fault`], for any GPU and any `hsa_amd_memory_fault_reason_t` bits.
    pub fn raise_memory_fault_on(&self, agent: u32, address: u64, reasons: u32) {
        let agent = &self.backend.agents()[agent as usize];
        let mut event = host::OwnedEvent::for_agent(crate::abi::EVENT_MEMORY_FAULT, agent);
        (event.raw.address, event.raw.code) = (address, reasons);
        self.plugins.broadcast_event(event);
    }

    /// Reports to the plugins that the driver has reset the first GPU after a hang.
    pub fn raise_gpu_reset(&self) {
        const GPU_HANG: u32 = 1;
        self.raise_gpu_reset_on(0, GPU_HANG);
    }

    /// Like [`Self::raise_gpu_reset`], for any GPU and any `hsa_amd_hw_exception_reset_cause_t` bits.
    pub fn raise_gpu_reset_on(&self, agent: u32, causes: u32) {
        let agent = &self.backend.agents()[agent as usize];
        let mut event = host::OwnedEvent::for_agent(crate::abi::EVENT_GPU_RESET, agent);
        event.raw.code = causes;
        self.plugins.broadcast_event(event);
    }

    /// A new signal. It lives as long as the GPU.
    pub fn signal(&self, value: i64) -> Signal {
        self.backend.create_signal(value)
    }

    /// `hsa_signal_destroy`. As under ROCr, the memory stays mapped, so hardware does not fault.
    pub fn destroy_signal(&self, signal: Signal) {
        self.plugins.shared_state.application_signals.remove(signal);
        self.backend.mark_signal_destroyed(signal);
    }

    /// A signal's value.
    ///
    /// # Panics
    /// If the signal is not one of this GPU's.
    pub fn value(&self, signal: Signal) -> i64 {
        self.backend.expect_signal(signal).value.load(Ordering::Acquire)
    }

    /// When the last packet to complete a signal started and ended, in nanoseconds of the GPU's
    /// clock.
    ///
    /// # Panics
    /// If the signal is not one of this GPU's.
    pub fn times(&self, signal: Signal) -> std::ops::Range<u64> {
        let cell = self.backend.expect_signal(signal);
        cell.start_ticks.load(Ordering::Relaxed)..cell.end_ticks.load(Ordering::Relaxed)
    }

    /// The result of `hsa_amd_profiling_get_dispatch_time` for `signal`. It equals [`Self::times`]
    /// unless a pooled signal replaced `signal` in a timed packet.
    ///
    /// # Panics
    /// If the signal is not one of this GPU's.
    pub fn dispatch_times(&self, signal: Signal) -> std::ops::Range<u64> {
        // SAFETY: `expect_signal` checks that the signal is live.
        unsafe {
            self.plugins
                .shared_state
                .application_signals
                .restore_ticks(self.backend.expect_signal(signal).handle())
        };
        self.times(signal)
    }

    /// Sets a signal, as the host would.
    ///
    /// # Panics
    /// If the signal is not one of this GPU's.
    pub fn store(&self, signal: Signal, value: i64) {
        self.plugins.shared_state.application_signals.prepare_store(signal, value);
        self.backend.expect_signal(signal).value.store(value, Ordering::Release);
    }

    /// Runs packets and worker jobs until none can make progress.
    pub fn run(&self) {
        self.backend.run_until_idle();
    }

    /// Runs one packet on each queue that is not stalled, and the workers' jobs that are ready.
    /// Returns false if there was no progress.
    pub fn step(&self) -> bool {
        self.backend.step_queues(1) | self.backend.run_ready_jobs()
    }

    /// Runs the workers' jobs that are ready, and no packet.
    pub fn run_workers(&self) -> bool {
        self.backend.run_ready_jobs()
    }

    /// The clock, in nanoseconds.
    pub fn now(&self) -> u64 {
        self.backend.now()
    }

    /// Advances the clock by `time`, fires the expired timers, and runs until idle.
    pub fn advance(&self, time: Duration) {
        self.backend.advance_clock(time);
        self.backend.run_until_idle();
    }

    /// Like [`Self::advance`], as if the process were stopped by SIGSTOP or a debugger meanwhile.
    /// [`Host::running_time`](crate::Host::running_time) excludes that time.
    pub fn stop_process_for(&self, time: Duration) {
        self.backend.is_process_stopped.store(true, Ordering::Relaxed);
        self.advance(time);
        self.backend.is_process_stopped.store(false, Ordering::Relaxed);
    }
}

/// The options of a [`Queue`].
#[derive(Clone, Copy, Debug)]
pub struct QueueOptions {
    /// The size of both rings.
    pub slots: u32,
    /// `hsa_queue_t::id`. `None` assigns the next id.
    pub id: Option<u64>,
    /// The index of the queue's GPU.
    pub agent: u32,
    /// The equivalent of `AQLHOOK_C_BATCHES=1` (rule 7).
    pub handlers_take_batches: bool,
    /// The packet processor takes a packet once its header is valid, without waiting for the
    /// doorbell. HSA allows that.
    pub eager: bool,
    /// The hardware ring is treated as having other producers, like that of a cooperative queue.
    pub shared: bool,
    /// How far each kernel advances the GPU clock. No real time passes.
    pub kernel_duration: Duration,
    /// A seed that randomizes the packet processor as far as HSA allows: kernels without the
    /// barrier bit overlap, run longer and complete out of order, the read index advances before or
    /// after a packet completes, and the queue stalls for a step.
    pub unruly: Option<u64>,
}

impl Default for QueueOptions {
    fn default() -> Self {
        Self {
            slots: 64,
            id: None,
            agent: 0,
            handlers_take_batches: false,
            eager: false,
            shared: false,
            kernel_duration: Duration::from_micros(1),
            unruly: None,
        }
    }
}
