//! The functions that aqlhook installs in ROCr's API tables. `doorbell` handles doorbell stores,
//! and `queue_creation` and `counted_queues` create shadow queues. This file hooks queue
//! destruction, signal waits, and the entries that need a shadow queue's backing queue.
//!
//! Each hook has the contract of the entry that it replaces.

mod counted_queues;
mod doorbell;
pub(crate) mod events;
pub(crate) mod notifier;
pub(crate) mod queue_creation;
mod queue_replacement;
mod semaphores;
mod write_index;

use std::ffi::c_void;
use std::sync::Arc;

use aqlhook::abi::{EVENT_QUEUE_INACTIVATED, NEEDS_COMPLETION, NEEDS_ORIGIN};
use aqlhook::aql::{AmdQueue, Condition, HsaQueue, Signal};
use aqlhook::host::OwnedEvent;
use aqlhook::hsa::Times;
use aqlhook::shared_state::SharedState;

use crate::api::entries::*;
use crate::api::tables::ApiTables;
use crate::api::types::{Agent, Status};
use crate::process::ProcessContext;
use crate::session::RocrSession;

pub(crate) fn install_hooks(tables: &ApiTables, process: &ProcessContext) {
    doorbell::install_hooks(tables, process);
    queue_creation::install_hooks(tables, process);
    semaphores::install_hooks(tables);
    if process.needs.is_some() {
        counted_queues::install_hooks(tables);
    }
    if process.has_need(NEEDS_COMPLETION) {
        GET_DISPATCH_TIME.install_hook(tables, get_dispatch_time);
        SHUT_DOWN.install_hook(tables, shut_down);
        SIGNAL_DESTROY.install_hook(tables, destroy_signal);
        WAIT_RELAXED.install_hook(tables, wait_for_signal::<false>);
        WAIT_ACQUIRE.install_hook(tables, wait_for_signal::<true>);
    }
    if process.has_need(NEEDS_ORIGIN) {
        write_index::install_hooks(tables);
    }
    QUEUE_DESTROY.install_hook(tables, destroy_queue);
    QUEUE_INACTIVATE.install_hook(tables, inactivate_queue);
    SET_PROFILER_ENABLED.install_hook(tables, set_profiler_enabled);
    SET_PRIORITY.install_hook(tables, set_priority);
    CU_SET_MASK.install_hook(tables, set_cu_mask);
    CU_GET_MASK.install_hook(tables, get_cu_mask);
    QUEUE_GET_INFO.install_hook(tables, get_queue_info);
}

/// Returns the backing queue's handle if `queue` is a shadow queue, and otherwise `queue` itself.
pub(crate) fn get_rocr_handle(queue: *mut HsaQueue) -> *mut HsaQueue {
    let find_handle = |session: Arc<RocrSession>| match session.counted_queues.find_target(queue) {
        Some(counted) => Some(counted.rocr_handle),
        None => session.with_queue_record(queue, |record| record.backing_queue.handle),
    };
    RocrSession::get_current().and_then(find_handle).unwrap_or(queue)
}

/// Delivers pending completions before a `hsa_shut_down` that may be the last. Current ROCr rejects
/// all calls by the time of `OnUnload`, and then ticks can no longer be converted.
unsafe extern "C-unwind" fn shut_down() -> Status {
    ProcessContext::get().plugins.flush_callbacks();
    // SAFETY: the hook has the entry's contract, and forwards its arguments unchanged.
    unsafe { SHUT_DOWN.next()() }
}

unsafe extern "C-unwind" fn destroy_queue(queue: *mut HsaQueue) -> Status {
    let session = RocrSession::get_current();
    // ROCr would free the hardware queue under its other users, and again at its shutdown.
    if session.as_ref().is_some_and(|session| session.counted_queues.find_target(queue).is_some()) {
        return Status::INVALID_QUEUE;
    }
    // SAFETY: the hook has the entry's contract, and forwards its arguments unchanged.
    unsafe {
        if session.is_some() {
            queue_replacement::record_destruction(queue);
        }
        if session.is_some_and(|session| session.destroy_shadow_queue(queue)) {
            return Status::SUCCESS;
        }
        QUEUE_DESTROY.next()(queue)
    }
}

unsafe extern "C-unwind" fn inactivate_queue(queue: *mut HsaQueue) -> Status {
    let shadow = RocrSession::get_current()
        .and_then(|session| session.with_queue_record(queue, |record| Arc::clone(&record.queue)));
    if let Some(shadow) = &shadow {
        shadow.close();
    }
    // SAFETY: `get_rocr_handle` returns a live queue, and the other arguments are unchanged.
    let status = unsafe { QUEUE_INACTIVATE.next()(get_rocr_handle(queue)) };
    if let Some(shadow) = shadow {
        let event = OwnedEvent::for_queue(EVENT_QUEUE_INACTIVATED, shadow.raw_queue());
        ProcessContext::get().plugins.broadcast_event(event);
    }
    status
}

unsafe extern "C-unwind" fn set_profiler_enabled(queue: *mut HsaQueue, enable: i32) -> Status {
    let rocr_handle = get_rocr_handle(queue);
    // SAFETY: `queue` and `rocr_handle` are live, and every ROCr queue is an `AmdQueue`.
    unsafe {
        let needs_timestamps =
            rocr_handle != queue && ProcessContext::get().has_need(NEEDS_COMPLETION);
        let status = SET_PROFILER_ENABLED.next()(rocr_handle, enable | i32::from(needs_timestamps));
        if status == Status::SUCCESS && rocr_handle != queue {
            (*queue.cast::<AmdQueue>()).queue_properties.set_enable_profiling(enable != 0);
        }
        status
    }
}

unsafe extern "C-unwind" fn get_dispatch_time(
    agent: Agent,
    signal: Signal,
    times: *mut Times,
) -> Status {
    // SAFETY: the entry's contract requires a live `signal`, and the arguments are forwarded
    // unchanged.
    unsafe {
        if let Some(shared_state) = get_shared_state() {
            shared_state.application_signals.restore_ticks(signal);
        }
        GET_DISPATCH_TIME.next()(agent, signal, times)
    }
}

/// `None` in a forked child, where another thread of the parent may have held their locks.
#[inline]
pub(crate) fn get_shared_state() -> Option<&'static SharedState> {
    let process = ProcessContext::get();
    (!process.is_inherited()).then(|| &*process.plugins.shared_state)
}

unsafe extern "C-unwind" fn destroy_signal(signal: Signal) -> Status {
    if let Some(shared_state) = get_shared_state() {
        shared_state.application_signals.remove(signal);
    }
    // SAFETY: the hook has the entry's contract, and forwards its arguments unchanged.
    unsafe { SIGNAL_DESTROY.next()(signal) }
}

unsafe extern "C-unwind" fn wait_for_signal<const ACQUIRE: bool>(
    signal: Signal,
    condition: Condition,
    compare_value: i64,
    timeout: u64,
    wait_state: u32,
) -> i64 {
    let wait = if ACQUIRE { WAIT_ACQUIRE.next() } else { WAIT_RELAXED.next() };
    // SAFETY: the hook has the entry's contract, and forwards its arguments unchanged.
    let value = unsafe { wait(signal, condition, compare_value, timeout, wait_state) };
    if condition.holds(value, compare_value) == Some(true)
        && let Some(shared_state) = get_shared_state()
    {
        shared_state.executor.resume_stalled_polling();
    }
    value
}

unsafe extern "C-unwind" fn set_priority(queue: *mut HsaQueue, priority: u32) -> Status {
    // SAFETY: `get_rocr_handle` returns a live queue, and the other arguments are unchanged.
    unsafe { SET_PRIORITY.next()(get_rocr_handle(queue), priority) }
}

unsafe extern "C-unwind" fn set_cu_mask(
    queue: *mut HsaQueue,
    bit_count: u32,
    mask: *const u32,
) -> Status {
    // SAFETY: `get_rocr_handle` returns a live queue, and the other arguments are unchanged.
    unsafe { CU_SET_MASK.next()(get_rocr_handle(queue), bit_count, mask) }
}

unsafe extern "C-unwind" fn get_cu_mask(
    queue: *mut HsaQueue,
    bit_count: u32,
    mask: *mut u32,
) -> Status {
    // SAFETY: `get_rocr_handle` returns a live queue, and the other arguments are unchanged.
    unsafe { CU_GET_MASK.next()(get_rocr_handle(queue), bit_count, mask) }
}

unsafe extern "C-unwind" fn get_queue_info(
    queue: *mut HsaQueue,
    attribute: u32,
    value: *mut c_void,
) -> Status {
    let rocr_handle = get_rocr_handle(queue);
    // SAFETY: the entry's contract requires that `value` points to the type of `attribute`.
    unsafe {
        let query = || QUEUE_GET_INFO.next()(rocr_handle, attribute, value);
        let status = match attribute {
            _ if rocr_handle == queue => return query(),
            // The agent, the use count, the id, the metadata ring, properties, faults, the engine.
            0 | 2..=14 => query().ok(),
            // The hardware queue's doorbell or indices, which would bypass the shadow queue.
            _ => Err(Status::INVALID_ARGUMENT),
        };
        // A metadata ring is indexed by hardware slots, which differ from the shadow queue's. So a
        // shadow queue reports that it has no such ring, and the hardware's ring stays as ROCr
        // initialized it, with every entry invalid. The call succeeds, because HIP ignores the
        // status.
        match (status, attribute) {
            (Ok(()), 4..=7) => *value.cast::<u8>() = 0xFF,
            (Ok(()), 8) => value.cast::<u64>().write_unaligned(0),
            _ => {}
        }
        status.err().unwrap_or(Status::SUCCESS)
    }
}
