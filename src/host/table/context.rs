//! The host's state for one plugin, and the [`HostTable`] that exposes it.

use std::ffi::{CStr, CString, c_char, c_void};
use std::io::Write;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use aqlhook_abi::text::to_c_string;

use super::tick_clock::TickClock;
use super::{code_files, inspect};
use crate::abi::{
    HostTable, NEEDS_OPENCL_CALLS, RawAgent, RawHost, RawHsaTables, RawOpenclCall, RawQueue,
    RawValue,
};
use crate::backend::{Backend, Job, JobTiming};
use crate::executor::TaskOrder;
use crate::host::output::file::OutputFile;
use crate::host::{Configuration, Stderr, get_run_id};
use crate::registry::{OpenclCallTable, PluginState, QueueKey, is_in_plugin_call};
use crate::shared_state::SharedState;
use crate::sync::ignore_poison;

/// The maximum time that output from a launching thread stays buffered.
const FLUSH_DELAY: Duration = Duration::from_millis(250);

/// The state behind a plugin's `RawHost`. Always in an `Arc`, which `retain` and `release` count.
#[repr(C)]
pub(crate) struct HostContext {
    /// The first field, so that a `RawHost` pointer is also a `HostContext` pointer.
    raw: RawHost,
    pub configuration: Configuration,
    pub(super) code_files: code_files::CodeFileStore,
    output: Mutex<OutputFile>,
    delayed_flush_job: Arc<Job>,
    this: Weak<Self>,
    tick_clock: Mutex<TickClock>,
    run_id: OnceLock<CString>,
    tick_job: Arc<Job>,
    pub backend: Arc<dyn Backend>,
    /// `Some` with `NEEDS_OPENCL_CALLS`.
    opencl_calls: Option<Arc<OpenclCallTable>>,
    // Weak to avoid a cycle: both own the plugin's state, which owns this context.
    pub plugin_state: Weak<PluginState>,
    shared_state: Weak<SharedState>,
}

// SAFETY: the only raw pointer, `raw.table`, points to an immutable static.
unsafe impl Send for HostContext {}
// SAFETY: as for `Send`.
unsafe impl Sync for HostContext {}

impl HostContext {
    pub fn new(
        configuration: Configuration,
        output: OutputFile,
        plugin_state: &Arc<PluginState>,
        shared_state: &Arc<SharedState>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|context: &Weak<Self>| Self {
            raw: RawHost { table: &HOST_TABLE },
            configuration,
            code_files: code_files::CodeFileStore::default(),
            output: Mutex::new(output),
            delayed_flush_job: Job::from_weak(context.clone(), |context| {
                context.write_output(&[], true)
            }),
            this: context.clone(),
            run_id: OnceLock::new(),
            tick_clock: Mutex::default(),
            tick_job: Job::from_weak(context.clone(), Self::post_tick),
            backend: Arc::clone(&shared_state.backend),
            opencl_calls: (plugin_state.needs & NEEDS_OPENCL_CALLS != 0)
                .then(|| Arc::clone(&shared_state.opencl_calls)),
            plugin_state: Arc::downgrade(plugin_state),
            shared_state: Arc::downgrade(shared_state),
        })
    }

    pub fn as_raw(self: &Arc<Self>) -> *const RawHost {
        Arc::as_ptr(self).cast()
    }

    pub fn shared_state(&self) -> Option<Arc<SharedState>> {
        self.shared_state.upgrade()
    }

    pub fn write_output(&self, bytes: &[u8], flush: bool) {
        if !ignore_poison(self.output.lock()).write(bytes, flush) {
            return;
        }
        // A callback's output is flushed after its batch of completions, on the same thread. The
        // simulator, which has no HSA tables, runs a batch for every packet and cannot crash.
        if is_in_plugin_call()
            && self.backend.hsa_tables().is_some()
            && let Some(shared_state) = self.shared_state()
        {
            let context = self.this.clone();
            shared_state.executor.try_append_task(move || {
                if let Some(context) = context.upgrade() {
                    context.write_output(&[], true);
                }
            });
        }
        // For other threads, and in case a later callback of the batch blocks.
        self.delayed_flush_job.schedule(&*self.backend, JobTiming::Delayed(FLUSH_DELAY));
    }

    /// Warns if the plugin wrote nothing, because the path may still contain an earlier run's file.
    pub fn report_unused_output(&self) {
        let Some(path) = ignore_poison(self.output.lock()).get_unclaimed_path() else { return };
        let name = self.configuration.definition.name();
        tracing::warn!("{name}: this process recorded nothing, and did not write {path:?}");
    }

    fn read_running_time(&self) -> Duration {
        ignore_poison(self.tick_clock.lock()).update_running_time(&*self.backend)
    }

    fn get_tick_period(&self) -> Option<Duration> {
        ignore_poison(self.tick_clock.lock()).get_period()
    }

    fn schedule_tick(&self) {
        self.read_running_time();
        if let Some(period) = self.get_tick_period() {
            self.tick_job.schedule(&*self.backend, JobTiming::Delayed(period));
        }
    }

    /// Queues a tick. The next is scheduled when it returns, so ticks never accumulate.
    fn post_tick(self: &Arc<Self>) {
        self.read_running_time();
        let (context, states) =
            (Arc::clone(self), self.shared_state().zip(self.plugin_state.upgrade()));
        let (Some((shared_state, plugin_state)), Some(tick)) =
            (states, self.configuration.definition.raw().tick)
        else {
            return;
        };
        shared_state.post_task(TaskOrder::AfterCompletions, move |_| {
            let is_enabled = context.get_tick_period().is_some();
            // SAFETY: `state` is this plugin's, and `tick` returns null or a C string.
            if is_enabled && unsafe { plugin_state.call_with_state(|state| tick(state)) } {
                context.schedule_tick();
            }
        });
    }

    /// # Safety
    /// `host` came from [`Self::as_raw`], and is valid for `'a`.
    pub unsafe fn from_raw<'a>(host: *const RawHost) -> &'a Self {
        // SAFETY: `as_raw` returned `host`, so it points to a `HostContext` that lives for `'a`.
        unsafe { &*host.cast() }
    }
}

/// # Safety
/// `start` points to `size` bytes that are valid for `'a`. It may be null if `size` is 0.
pub(crate) unsafe fn borrow_bytes<'a>(start: *const c_void, size: usize) -> &'a [u8] {
    // SAFETY: `size` is not 0, so `start` points to `size` bytes that are valid for `'a`.
    if size == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start.cast(), size) } }
}

static HOST_TABLE: HostTable = HostTable {
    size: size_of::<HostTable>(),
    retain,
    release,
    option,
    option_matches,
    write,
    format_packet: super::format::format_packet,
    format_argument: super::format::format_argument,
    warn,
    count_finding,
    tick_every,
    now,
    agent,
    gpu_ticks_to_time,
    read_memory,
    output_path,
    hsa_tables,
    open_code: code_files::open_code,
    load_kernel: code_files::load_kernel,
    find_clone: code_files::find_clone,
    queue_indices: inspect::queue_indices,
    signal_value: inspect::signal_value,
    peek_memory: inspect::peek_memory,
    code_object_at: inspect::code_object_at,
    is_paused: inspect::is_paused,
    has_opencl_calls,
    opencl_call,
    running_time,
    incomplete_count: inspect::incomplete_count,
    write_stderr,
    run_id,
};

unsafe extern "C" fn retain(host: *const RawHost) {
    // SAFETY: `host` came from `Arc::as_ptr`, and the plugin's reference keeps it live.
    unsafe { Arc::increment_strong_count(host.cast::<HostContext>()) }
}

unsafe extern "C" fn release(host: *const RawHost) {
    // SAFETY: the ABI requires that each `release` matches an earlier `retain`.
    unsafe { Arc::decrement_strong_count(host.cast::<HostContext>()) }
}

unsafe extern "C" fn option(
    host: *const RawHost,
    name: *const c_char,
    value: *mut RawValue,
) -> bool {
    // SAFETY: the ABI requires a live `host`, a C string `name` and a writable `value`.
    let (context, name, value) =
        unsafe { (HostContext::from_raw(host), CStr::from_ptr(name), &mut *value) };
    let found = context.configuration.get_option_value(&name.to_string_lossy());
    *value = match found.flatten() {
        Some(found) => RawValue { text: found.text.as_ptr(), number: found.number },
        None => RawValue { text: std::ptr::null(), number: 0 },
    };
    found.is_some()
}

unsafe extern "C" fn option_matches(
    host: *const RawHost,
    name: *const c_char,
    text: *const c_char,
) -> bool {
    // SAFETY: the ABI requires a live `host`, and C strings `name` and `text`.
    let (context, name, text) =
        unsafe { (HostContext::from_raw(host), CStr::from_ptr(name), CStr::from_ptr(text)) };
    let value = context.configuration.get_option_value(&name.to_string_lossy()).flatten();
    let pattern = value.and_then(|value| value.pattern.as_ref());
    pattern.is_some_and(|pattern| pattern.is_match(&text.to_string_lossy()))
}

unsafe extern "C" fn write(host: *const RawHost, start: *const c_void, size: usize, flush: bool) {
    // SAFETY: the ABI requires a live `host`, and `size` bytes at `start`.
    unsafe { HostContext::from_raw(host).write_output(borrow_bytes(start, size), flush) }
}

unsafe extern "C" fn output_path(host: *const RawHost) -> *const c_char {
    // SAFETY: `host` came from `HostContext::as_raw`, and the plugin's reference keeps it valid.
    let context = unsafe { HostContext::from_raw(host) };
    ignore_poison(context.output.lock()).claim_path().map_or(std::ptr::null(), CStr::as_ptr)
}

unsafe extern "C" fn warn(host: *const RawHost, text: *const c_char) {
    // SAFETY: the ABI requires a live `host` and a C string `text`.
    let (context, text) =
        unsafe { (HostContext::from_raw(host), CStr::from_ptr(text).to_string_lossy()) };
    tracing::warn!(
        "{}: {}",
        context.configuration.definition.name(),
        text.trim_end().replace(char::is_control, " ")
    );
}

unsafe extern "C" fn count_finding(host: *const RawHost) {
    // SAFETY: `host` came from `HostContext::as_raw`, and the plugin's reference keeps it valid.
    if let Some(plugin_state) = unsafe { HostContext::from_raw(host) }.plugin_state.upgrade() {
        plugin_state.record_finding();
    }
}

unsafe extern "C" fn tick_every(host: *const RawHost, nanoseconds: u64) {
    // SAFETY: `host` came from `HostContext::as_raw`, and the plugin's reference keeps it valid.
    let context = unsafe { HostContext::from_raw(host) };
    let period = Duration::from_nanos(nanoseconds);
    ignore_poison(context.tick_clock.lock()).set_period(&*context.backend, period);
    context.schedule_tick();
}

unsafe extern "C" fn now(host: *const RawHost) -> u64 {
    // SAFETY: `host` came from `HostContext::as_raw`, and the plugin's reference keeps it valid.
    unsafe { HostContext::from_raw(host) }.backend.now()
}

unsafe extern "C" fn running_time(host: *const RawHost) -> u64 {
    // SAFETY: `host` came from `HostContext::as_raw`, and the plugin's reference keeps it valid.
    unsafe { HostContext::from_raw(host) }.read_running_time().as_nanos() as u64
}

unsafe extern "C" fn write_stderr(_: *const RawHost, bytes: *const c_void, size: usize) {
    // SAFETY: the interface requires `size` readable bytes at `bytes`.
    let _ = Stderr.write_all(unsafe { borrow_bytes(bytes, size) });
}

unsafe extern "C" fn run_id(host: *const RawHost) -> *const c_char {
    // SAFETY: `host` came from `HostContext::as_raw`, and the plugin's reference keeps it valid.
    let context = unsafe { HostContext::from_raw(host) };
    context.run_id.get_or_init(|| to_c_string(&get_run_id())).as_ptr()
}

unsafe extern "C" fn agent(host: *const RawHost, index: u32) -> *const RawAgent {
    // SAFETY: `host` came from `HostContext::as_raw`, and the plugin's reference keeps it valid.
    unsafe { HostContext::from_raw(host) }
        .backend
        .agents()
        .get(index as usize)
        .map_or(std::ptr::null(), std::ptr::from_ref)
}

unsafe extern "C" fn gpu_ticks_to_time(
    host: *const RawHost,
    agent: *const RawAgent,
    ticks: u64,
) -> u64 {
    let mut time = [ticks];
    // SAFETY: the ABI requires a live `host` and an `agent` of that host.
    unsafe { HostContext::from_raw(host).backend.convert_ticks(&*agent, &mut time) };
    time[0]
}

unsafe extern "C" fn read_memory(
    host: *const RawHost,
    address: u64,
    destination: *mut c_void,
    size: usize,
) -> bool {
    // SAFETY: the ABI requires a live `host`, and `size` writable bytes at `destination`.
    size == 0
        || unsafe {
            HostContext::from_raw(host)
                .backend
                .read_memory(address, std::slice::from_raw_parts_mut(destination.cast(), size))
        }
}

unsafe extern "C" fn hsa_tables(host: *const RawHost) -> *const RawHsaTables {
    // SAFETY: `host` came from `HostContext::as_raw`, and the plugin's reference keeps it valid.
    unsafe { HostContext::from_raw(host) }
        .backend
        .hsa_tables()
        .map_or(std::ptr::null(), std::ptr::from_ref)
}

unsafe extern "C" fn has_opencl_calls(host: *const RawHost) -> bool {
    // SAFETY: `host` came from `HostContext::as_raw`, and the plugin's reference keeps it valid.
    unsafe { HostContext::from_raw(host) }
        .opencl_calls
        .as_ref()
        .is_some_and(|calls| calls.is_enabled())
}

unsafe extern "C" fn opencl_call(
    host: *const RawHost,
    queue: *const RawQueue,
    index: u64,
    call: *mut RawOpenclCall,
) -> bool {
    // SAFETY: the ABI requires a live `host`, a readable `queue` and a writable `call`.
    unsafe {
        let queue = QueueKey { handle: (*queue).handle.addr(), id: (*queue).id };
        let found = HostContext::from_raw(host)
            .opencl_calls
            .as_ref()
            .and_then(|calls| calls.find_call(queue, index));
        let Some(found) = found else { return false };
        call.write(found);
        true
    }
}
