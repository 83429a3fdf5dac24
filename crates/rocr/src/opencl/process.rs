//! Connects the OpenCL runtime to this process's plugins and queues.

use std::ffi::c_void;
use std::sync::{Arc, OnceLock};

use aqlhook::abi::NEEDS_OPENCL_CALLS;
use aqlhook::aql::HsaQueue;
use aqlhook::host::opencl::Observer;
use aqlhook::registry::QueueKey;
use opencl_sys::{CL_INVALID_OPERATION, CL_SUCCESS};

use super::agent::{self, AgentError, OpenclAgent};
use super::interface::{AGENT_INTERFACE_VERSION, VdiAgent};
use super::reservations::{self, ReservationListener};

/// Outlives `vdiAgent_OnUnload`, so that no object id is assigned twice.
static OBSERVER: OnceLock<Option<Arc<Observer>>> = OnceLock::new();

/// Attaches as an agent of the runtime, if a plugin has an OpenCL need. Returns an OpenCL status.
///
/// An unsupported runtime is left unmodified, and one warning is logged.
///
/// # Safety
/// `agent` is the one that the runtime passed to `vdiAgent_OnLoad`, and that call is still running.
pub unsafe fn on_load(agent: *const c_void) -> i32 {
    // SAFETY: `agent` is the argument of the running `vdiAgent_OnLoad`.
    match unsafe { load_agent(agent.cast()) } {
        Ok(()) => CL_SUCCESS,
        Err(cause) => {
            tracing::warn!("plugins see OpenCL's packets but not its calls: {cause}");
            CL_INVALID_OPERATION
        }
    }
}

/// # Safety
/// As for [`on_load`].
unsafe fn load_agent(raw: *const VdiAgent) -> Result<(), AgentError> {
    let mut version = 0;
    // SAFETY: `raw` is the runtime's agent. Every version starts with this function, though its
    // struct may be shorter.
    unsafe { ((*raw).get_version_number)(raw, &mut version) };
    if version != AGENT_INTERFACE_VERSION {
        return Err(AgentError::UnsupportedVersion { version });
    }
    // The runtime has called `hsa_init`, so the plugins have started. It loads a library once for
    // each occurrence in `CL_AGENT`.
    let Some(plugins) =
        reservations::get_plugin_set().filter(|_| OpenclAgent::get_current().is_none())
    else {
        return Ok(());
    };
    let Some(observer) = OBSERVER.get_or_init(|| Observer::for_plugins(plugins)) else {
        return Ok(());
    };
    // SAFETY: `raw` has version 1.0, stays valid until `vdiAgent_OnUnload`, and its runtime is
    // starting.
    unsafe { agent::attach_agent(raw, Arc::clone(observer)) }?;
    // A forked child has none of aqlhook's threads, but inherits the locks that they held.
    // SAFETY: the tool library is linked with `-z nodelete`, so the handler stays mapped.
    unsafe { libc::pthread_atfork(None, None, Some(agent::deactivate_agent)) };
    if observer.has_need(NEEDS_OPENCL_CALLS) {
        reservations::install_listener::<CallRecorder>();
    }
    Ok(())
}

struct CallRecorder;

impl ReservationListener for CallRecorder {
    #[inline]
    fn on_slots_reserved(queue: &HsaQueue, first_index: u64, count: u64) {
        if let Some(agent) = OpenclAgent::get_current() {
            agent.observer.on_slots_reserved(queue, first_index, count);
        }
    }

    fn on_queue_destroyed(queue: QueueKey) {
        // The runtime unloads its agents before it destroys its queues.
        if let Some(Some(observer)) = OBSERVER.get() {
            observer.on_queue_destroyed(queue);
        }
    }
}
