//! Copies a swapped dispatch's arguments in queue order: a barrier ahead of the dispatch blocks the
//! queue while a worker copies them.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::{Arc, LazyLock};

use aqlhook_abi::KernelRef;

use super::emitter::Emitter;
use crate::abi::{Failure, RawCompletion};
use crate::aql::{Barrier, Launch};
use crate::backend::Backend;
use crate::completion::{CallbackData, CompletionFunction};
use crate::registry::PluginState;
use crate::swap::LaunchPlan;

/// Not the plugin: a dispatch that has been forwarded needs its copy even if the plugin has ended.
static INTERNAL_PLUGIN: LazyLock<Arc<PluginState>> = LazyLock::new(|| PluginState::new("swap", 0));

pub(super) struct DeferredCopy {
    /// Owns `plan`.
    pub _original: KernelRef,
    pub plan: *const LaunchPlan,
    pub backend: Arc<dyn Backend>,
    /// The clone's argument buffer. The swapped dispatch keeps it until it has completed.
    pub buffer: *mut u8,
    pub source_address: u64,
}

impl DeferredCopy {
    /// Adds the barrier ahead of the current input, which is `launch`. The barrier waits for
    /// exactly what `launch` waits for.
    pub fn schedule(self, emitter: &mut Emitter<'_>, launch: &Launch) {
        let mut barrier = Barrier::all([launch.dependency_signal()]);
        barrier.header.set_barrier(emitter.current_packet().header().barrier());
        let copy = ManuallyDrop::new(self);
        let (data, size) = (ptr::from_ref(&*copy).cast(), size_of::<Self>());
        let callback_data = CallbackData { discard: Some(discard_copy), data, size };
        // SAFETY: `callback_data` moves a `DeferredCopy` to the two functions, and any thread may
        // use one.
        unsafe {
            emitter.add_barrier(
                barrier,
                &INTERNAL_PLUGIN,
                CompletionFunction::BeforeResume(run_copy),
                callback_data,
            )
        };
    }
}

unsafe extern "C-unwind" fn run_copy(
    _: *mut c_void,
    data: *mut c_void,
    _: *const RawCompletion,
) -> Failure {
    // SAFETY: `data` holds the `DeferredCopy` from `schedule`, and is passed once.
    let copy = unsafe { data.cast::<DeferredCopy>().read() };
    // SAFETY: `_original` owns the plan. The barrier blocks the dispatch, so its buffer of
    // `plan.buffer_size()` bytes is neither recycled nor read by the GPU.
    let (plan, buffer) = unsafe {
        (&*copy.plan, std::slice::from_raw_parts_mut(copy.buffer, (*copy.plan).buffer_size()))
    };
    let mut kernargs = vec![0; plan.source_size()];
    // If the application has freed them, the clone keeps the values from the time of the swap.
    if copy.backend.read_kernargs(copy.source_address, &mut kernargs) {
        plan.copy_arguments(&kernargs, buffer);
    }
    ptr::null()
}

unsafe extern "C-unwind" fn discard_copy(data: *mut c_void) -> Failure {
    // SAFETY: `data` holds the `DeferredCopy` from `schedule`, and is passed once.
    unsafe { data.cast::<DeferredCopy>().drop_in_place() };
    ptr::null()
}
