//! Reports each reservation of queue slots, on the reserving thread. No entry is hooked until a
//! listener is installed.

use std::ffi::{CStr, c_void};
use std::mem::transmute;
use std::ptr;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicPtr, Ordering};

use aqlhook::aql::HsaQueue;
use aqlhook::host::PluginSet;
use aqlhook::hsa;
use aqlhook::registry::QueueKey;

use crate::api::detours::PLUGIN_HSA_TABLES;
use crate::api::types::Status;
use crate::process::{ProcessContext, read_environment_flag};
use crate::session::RocrSession;

pub(crate) trait ReservationListener {
    /// Called before packets are published in the slots.
    fn on_slots_reserved(queue: &HsaQueue, first_index: u64, count: u64);
    fn on_queue_destroyed(queue: QueueKey);
}

const ADD_WRITE_INDEX_NAMES: [&CStr; 4] = [
    c"hsa_queue_add_write_index_scacq_screl",
    c"hsa_queue_add_write_index_scacquire",
    c"hsa_queue_add_write_index_relaxed",
    c"hsa_queue_add_write_index_screlease",
];

static NEXT_ADD_WRITE_INDEX: [AtomicPtr<c_void>; 4] =
    [const { AtomicPtr::new(ptr::null_mut()) }; 4];
static NEXT_QUEUE_DESTROY: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

/// Returns the process's plugins, or `None` unless ROCr has loaded this library.
pub(crate) fn get_plugin_set() -> Option<&'static PluginSet> {
    RocrSession::get_current().map(|_| &ProcessContext::get().plugins)
}

/// Installs the process's only listener, which persists across `hsa_shut_down`.
pub(crate) fn install_listener<L: ReservationListener>() {
    let detour = |name: &CStr, function: *const (), next: &'static AtomicPtr<c_void>| {
        // SAFETY: each function has its entry's signature, and forwards through its own `next`.
        // Every supported table has these entries.
        unsafe {
            (PLUGIN_HSA_TABLES.detour)(
                ptr::null(),
                name.as_ptr(),
                function.cast(),
                next.as_ptr().cast(),
            )
        };
    };
    let add_functions = [
        add_write_index::<L, 0>,
        add_write_index::<L, 1>,
        add_write_index::<L, 2>,
        add_write_index::<L, 3>,
    ];
    for ((name, add), next) in
        ADD_WRITE_INDEX_NAMES.into_iter().zip(add_functions).zip(&NEXT_ADD_WRITE_INDEX)
    {
        detour(name, add as _, next);
    }
    detour(c"hsa_queue_destroy", destroy_queue::<L> as _, &NEXT_QUEUE_DESTROY);
}

unsafe extern "C-unwind" fn add_write_index<L: ReservationListener, const INDEX: usize>(
    queue: *mut HsaQueue,
    count: u64,
) -> u64 {
    // SAFETY: the entry's contract requires a live `queue`. All four entries have one signature.
    unsafe {
        let next: hsa::hsa_queue_add_write_index_relaxed =
            transmute(NEXT_ADD_WRITE_INDEX[INDEX].load(Ordering::Relaxed));
        let first_index = next(queue, count);
        if has_stable_packet_indices(queue) {
            L::on_slots_reserved(&*queue, first_index, count);
        }
        first_index
    }
}

/// False if a handler receives whole batches, whose output all has the first packet's index.
#[inline]
fn has_stable_packet_indices(queue: *const HsaQueue) -> bool {
    static HANDLERS_TAKE_BATCHES: LazyLock<bool> =
        LazyLock::new(|| read_environment_flag("AQLHOOK_C_BATCHES"));
    !*HANDLERS_TAKE_BATCHES
        || RocrSession::get_current()
            .and_then(|session| session.with_queue_record(queue, |record| record.accepts_handlers))
            == Some(false)
}

unsafe extern "C-unwind" fn destroy_queue<L: ReservationListener>(queue: *mut HsaQueue) -> Status {
    // SAFETY: `queue` is null or live until `next` destroys it, and `next` has this entry's type.
    unsafe {
        let next: hsa::hsa_queue_destroy = transmute(NEXT_QUEUE_DESTROY.load(Ordering::Relaxed));
        let key = queue.as_ref().map(QueueKey::from_queue);
        let status = next(queue);
        if let Some(key) = key {
            L::on_queue_destroyed(key);
        }
        status
    }
}
