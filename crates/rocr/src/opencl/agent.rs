//! aqlhook's OpenCL agent: its capabilities, its callbacks and its dispatch table.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use aqlhook::abi::{self, NEEDS_OPENCL_CALLS, NEEDS_OPENCL_EVENTS, NEEDS_OPENCL_OBJECTS};
use aqlhook::host::opencl::event_queue::EventDetail;
use aqlhook::host::opencl::{Observer, SubmittingThread};
use opencl_sys::{CL_EVENT_COMMAND_QUEUE, CL_QUEUE_PROFILING_ENABLE, CL_QUEUE_PROPERTIES};

use super::detours;
use super::interface::{self, DISPATCH_TABLE_BYTES, Table, VdiAgent, VdiAgentCallbacks};
use super::profiling::ForcedProfiling;

/// Each capability, with its name and the needs that it serves.
const CAPABILITIES: [(u64, &str, u64); 3] = [
    (interface::CONTEXT_EVENTS, "contexts", NEEDS_OPENCL_OBJECTS),
    (interface::COMMAND_QUEUE_EVENTS, "command queues", NEEDS_OPENCL_OBJECTS | NEEDS_OPENCL_CALLS),
    (interface::EVENT_EVENTS, "events", NEEDS_OPENCL_EVENTS | NEEDS_OPENCL_CALLS),
];

static CURRENT_AGENT: AtomicPtr<OpenclAgent> = AtomicPtr::new(ptr::null_mut());

/// Why the agent cannot attach to the OpenCL runtime.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message describes it and its fields")]
pub enum AgentError {
    #[error(
        "its agent interface has version {version}, and this aqlhook supports {}",
        interface::AGENT_INTERFACE_VERSION
    )]
    UnsupportedVersion { version: i32 },
    #[error("its runtime refuses {what} with error {status}")]
    CallFailed { what: &'static str, status: i32 },
}

/// Never freed, because a detour may still be running when the runtime unloads the agent.
pub(super) struct OpenclAgent {
    raw: *const VdiAgent,
    pub observer: Arc<Observer>,
    pub runtime_functions: RuntimeFunctions,
    pub forced_profiling: ForcedProfiling,
    /// Whether the agent has the capability [`interface::EVENT_EVENTS`].
    has_event_capability: AtomicBool,
    /// The host's clock minus the runtime's clock, in nanoseconds.
    clock_offset: u64,
}

/// The runtime's own functions, which bypass every agent's detours.
pub(super) struct RuntimeFunctions {
    pub get_kernel_info: GetInfoFn,
    pub get_memory_info: GetInfoFn,
    get_event_info: GetInfoFn,
    get_queue_info: GetInfoFn,
}

/// The signature of the `clGet…Info` functions.
pub(super) type GetInfoFn =
    Option<unsafe extern "C" fn(*mut c_void, u32, usize, *mut c_void, *mut usize) -> i32>;

/// Queries a parameter of eight bytes, or returns `None` if the runtime fails.
///
/// # Safety
/// `handle` is a live object of the type that `get_info` takes.
pub(super) unsafe fn query_word(
    get_info: GetInfoFn,
    handle: usize,
    parameter: u32,
) -> Option<usize> {
    let mut value = 0usize;
    let (size, address) = (size_of_val(&value), (&raw mut value).cast());
    // SAFETY: `handle` is live, and `address` points to `size` writable bytes.
    let status = unsafe { get_info?(handle as _, parameter, size, address, ptr::null_mut()) };
    (status == 0).then_some(value)
}

impl OpenclAgent {
    #[inline]
    pub fn get_current() -> Option<&'static Self> {
        // SAFETY: the pointer is null or the `OpenclAgent` that `attach_agent` leaked.
        unsafe { CURRENT_AGENT.load(Ordering::Acquire).as_ref() }
    }

    pub fn is_reporting_events(&self) -> bool {
        self.observer.has_need(NEEDS_OPENCL_EVENTS) && self.is_forcing_profiling()
    }

    /// The runtime profiles every command while an agent has event callbacks.
    #[inline]
    pub fn is_forcing_profiling(&self) -> bool {
        self.has_event_capability.load(Ordering::Relaxed)
    }

    /// Whether the properties of `queue` are known to lack `CL_QUEUE_PROFILING_ENABLE`.
    ///
    /// # Safety
    /// `queue` is a live command queue.
    pub unsafe fn is_profiling_disabled(&self, queue: usize) -> bool {
        // SAFETY: `queue` is a live command queue.
        let properties = unsafe {
            query_word(self.runtime_functions.get_queue_info, queue, CL_QUEUE_PROPERTIES)
        };
        properties.is_some_and(|properties| properties as u64 & CL_QUEUE_PROFILING_ENABLE == 0)
    }

    /// Updates `forced_profiling` for a command that no detour sees, as from an extension function.
    ///
    /// # Safety
    /// The runtime is enqueuing the command of `event`.
    #[cold]
    unsafe fn record_undetoured_event(&self, event: usize) {
        // SAFETY: both the event and its queue are live during the enqueue.
        let forced_queue = unsafe {
            query_word(self.runtime_functions.get_event_info, event, CL_EVENT_COMMAND_QUEUE)
                .filter(|&queue| queue != 0 && self.is_profiling_disabled(queue))
        };
        self.forced_profiling.set_forced(event, forced_queue);
    }

    /// Whether the runtime has profiled `event` only because of the agent.
    ///
    /// # Safety
    /// `event` is a live event.
    pub unsafe fn is_profiling_forced(&self, event: usize) -> bool {
        self.forced_profiling.find_queue(event).is_some_and(|recorded_queue| {
            // SAFETY: `event` is live.
            let queue = unsafe {
                query_word(self.runtime_functions.get_event_info, event, CL_EVENT_COMMAND_QUEUE)
            };
            queue.is_none_or(|queue| queue == recorded_queue)
        })
    }

    /// Stops the profiling of every command, unless a plugin has `NEEDS_OPENCL_EVENTS`.
    #[cold]
    fn relinquish_event_capability(&self) {
        if !self.observer.has_need(NEEDS_OPENCL_EVENTS)
            && self.has_event_capability.swap(false, Ordering::Relaxed)
        {
            let (events, action) = (interface::EVENT_EVENTS, interface::RELINQUISH_CAPABILITIES);
            // SAFETY: the runtime is inside a callback of this agent, so `raw` is valid.
            unsafe { ((*self.raw).set_capabilities)(self.raw, &events, action) };
        }
    }
}

/// Attaches the agent, which from now on reports the runtime's calls and events to `observer`.
///
/// # Errors
/// If the runtime rejects the dispatch table or the callbacks. The table is then unchanged.
///
/// # Safety
/// `raw` is an agent of version 1.0 that stays valid until [`on_unload`], and its runtime is
/// starting.
pub unsafe fn attach_agent(
    raw: *const VdiAgent,
    observer: Arc<Observer>,
) -> Result<(), AgentError> {
    let check_status = |what, status| match status {
        0 => Ok(()),
        _ => Err(AgentError::CallFailed { what, status }),
    };
    // SAFETY: `raw` is a valid agent of version 1.0. Every entry of a `Table` may be null, and each
    // pointer is passed with the size of its value.
    unsafe {
        let (runtime, mut next) = (&*raw, std::mem::zeroed::<Table>());
        check_status(
            "its dispatch table",
            (runtime.get_icd_dispatch_table)(raw, &mut next, DISPATCH_TABLE_BYTES),
        )?;
        check_status(
            "the agent's callbacks",
            (runtime.set_callbacks)(raw, &create_callbacks(), size_of::<VdiAgentCallbacks>()),
        )?;
        let table = detours::install_detours(&next, &observer);
        check_status(
            "the agent's detours",
            (runtime.set_icd_dispatch_table)(raw, &table, DISPATCH_TABLE_BYTES),
        )
        .inspect_err(|_| _ = detours::remove_detours(&table))?;

        let granted = request_capabilities(raw, &observer);
        // Use the sample with the shortest round trip, because the first call takes microseconds.
        let samples = (0..4).map(|_| {
            let (before, mut time) = (observer.now(), 0);
            (runtime.get_time)(raw, &mut time);
            (observer.now().wrapping_sub(before), before.wrapping_sub(time as u64))
        });
        let (_, clock_offset) = samples.min().unwrap_or_default();
        let runtime_functions = RuntimeFunctions {
            get_kernel_info: find_runtime_export(runtime, c"clGetKernelInfo")
                .or(next.clGetKernelInfo),
            get_memory_info: find_runtime_export(runtime, c"clGetMemObjectInfo")
                .or(next.clGetMemObjectInfo),
            get_event_info: find_runtime_export(runtime, c"clGetEventInfo").or(next.clGetEventInfo),
            get_queue_info: find_runtime_export(runtime, c"clGetCommandQueueInfo")
                .or(next.clGetCommandQueueInfo),
        };
        let has_event_capability = AtomicBool::new(granted & interface::EVENT_EVENTS != 0);
        let forced_profiling = ForcedProfiling::default();
        let agent = OpenclAgent {
            raw,
            observer,
            runtime_functions,
            forced_profiling,
            has_event_capability,
            clock_offset,
        };
        tracing::debug!(capabilities = format_args!("{granted:#x}"), "attached the OpenCL agent");
        CURRENT_AGENT.store(Box::leak(Box::new(agent)), Ordering::Release);
    }
    Ok(())
}

/// After this call the detours only forward, and the callbacks do nothing.
pub(super) extern "C" fn deactivate_agent() {
    CURRENT_AGENT.store(ptr::null_mut(), Ordering::Release);
}

/// Removes the detours from the runtime's table, so that the runtime can load the agent again.
///
/// # Safety
/// `agent` is the argument of a `vdiAgent_OnUnload` call that is still running.
pub unsafe fn on_unload(agent: *const c_void) {
    let Some(current) = OpenclAgent::get_current().filter(|current| current.raw == agent.cast())
    else {
        return;
    };
    deactivate_agent();
    // SAFETY: `raw` is valid during `vdiAgent_OnUnload`, and `table` has `DISPATCH_TABLE_BYTES`
    // bytes.
    unsafe {
        let (raw, mut table) = (current.raw, std::mem::zeroed::<Table>());
        if ((*raw).get_icd_dispatch_table)(raw, &mut table, DISPATCH_TABLE_BYTES) == 0 {
            ((*raw).set_icd_dispatch_table)(
                raw,
                &detours::remove_detours(&table),
                DISPATCH_TABLE_BYTES,
            );
        }
    }
}

/// Requests the capabilities that `observer` needs, and returns the mask of those granted.
///
/// # Safety
/// As for [`attach_agent`].
unsafe fn request_capabilities(raw: *const VdiAgent, observer: &Observer) -> u64 {
    let (mut potential, mut granted, mut refused) = (0, 0, Vec::new());
    // SAFETY: `raw` is a valid agent, and `potential` is valid for writes.
    unsafe { ((*raw).get_potential_capabilities)(raw, &mut potential) };
    // Request each capability separately, so that a rejection does not affect the others.
    for (capability, name, _) in
        CAPABILITIES.into_iter().filter(|&(_, _, needs)| observer.has_need(needs))
    {
        // SAFETY: `raw` is a valid agent, and the call only reads `capability`.
        let request =
            || unsafe { ((*raw).set_capabilities)(raw, &capability, interface::ADD_CAPABILITIES) };
        match potential & capability != 0 && request() == 0 {
            true => granted |= capability,
            false => refused.push(name),
        }
    }
    if !refused.is_empty() {
        tracing::warn!(
            "OpenCL's runtime refuses to report its {}; plugins continue without those events",
            refused.join(" and its ")
        );
    }
    granted
}

/// Returns a function that the runtime's own library exports. The dispatch table is unsuitable,
/// because an earlier agent may have modified it.
///
/// # Safety
/// `F` is the type of a pointer to that function.
unsafe fn find_runtime_export<F>(runtime: &VdiAgent, name: &CStr) -> Option<F> {
    // SAFETY: `Dl_info` is plain data, `dladdr` takes any address, and `RTLD_NOLOAD` runs no code.
    unsafe {
        let find_library = |address: *const c_void| {
            let mut info: libc::Dl_info = std::mem::zeroed();
            (libc::dladdr(address, &mut info) != 0).then_some((info.dli_fname, info.dli_fbase))
        };
        let (path, base) = find_library(runtime.get_version_number as *const c_void)?;
        let library = ptr::NonNull::new(libc::dlopen(path, libc::RTLD_LAZY | libc::RTLD_NOLOAD))?;
        let function = libc::dlsym(library.as_ptr(), name.as_ptr());
        libc::dlclose(library.as_ptr());
        // `dlsym` also searches dependencies, and the ICD loader's function calls through the
        // table.
        (find_library(function)?.1 == base).then(|| std::mem::transmute_copy(&function))
    }
}

fn create_callbacks() -> VdiAgentCallbacks {
    extern "C" fn on_object_created<const KIND: u32>(_: *const VdiAgent, handle: usize) {
        if let Some(agent) = OpenclAgent::get_current() {
            // While the agent has event callbacks, no entry is stale.
            if KIND == abi::OPENCL_COMMAND_QUEUE && !agent.is_forcing_profiling() {
                agent.forced_profiling.remove_queue(handle);
            }
            agent.observer.on_object_created(KIND, handle, EventDetail::default);
        }
    }
    extern "C" fn on_object_freed(_: *const VdiAgent, handle: usize) {
        if let Some(agent) = OpenclAgent::get_current() {
            agent.observer.on_object_released(handle);
        }
    }
    extern "C" fn on_event_created(_: *const VdiAgent, event: usize, command_type: u32) {
        let Some(agent) = OpenclAgent::get_current() else { return };
        let is_in_detour = agent.observer.on_event_created(event, command_type);
        if !is_in_detour {
            // SAFETY: the runtime calls this function while it enqueues the command.
            unsafe { agent.record_undetoured_event(event) };
        }
    }
    extern "C" fn on_event_freed(_: *const VdiAgent, event: usize) {
        let Some(agent) = OpenclAgent::get_current() else { return };
        agent.forced_profiling.set_forced(event, None);
        if agent.observer.has_need(NEEDS_OPENCL_EVENTS) {
            agent.observer.on_event_freed(event);
        }
    }
    extern "C" fn on_event_status_changed(
        _: *const VdiAgent,
        event: usize,
        status: i32,
        time: i64,
    ) {
        let Some(agent) = OpenclAgent::get_current() else { return };
        let time = agent.clock_offset.wrapping_add(time as u64);
        if agent.observer.on_event_status_changed(event, status, time) == SubmittingThread::Caller {
            agent.relinquish_event_capability();
        }
    }
    VdiAgentCallbacks {
        context_create: Some(on_object_created::<{ abi::OPENCL_CONTEXT }>),
        context_free: Some(on_object_freed),
        command_queue_create: Some(on_object_created::<{ abi::OPENCL_COMMAND_QUEUE }>),
        command_queue_free: Some(on_object_freed),
        event_create: Some(on_event_created),
        event_free: Some(on_event_freed),
        event_status_changed: Some(on_event_status_changed),
    }
}
