//! The hooks of the four signal stores. A store to the doorbell of a shadow queue calls
//! [`ShadowQueue::ring_doorbell`]; any other store is forwarded to ROCr.

use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};

use aqlhook::abi::NEEDS_COMPLETION;
use aqlhook::aql::{AmdQueue, HsaQueue, Signal};
use aqlhook::queue::ShadowQueue;

use crate::api::entries::*;
use crate::api::tables::ApiTables;
use crate::api::types::QUEUE_FEATURE_KERNEL_DISPATCH;
use crate::hooks::get_shared_state;
use crate::process::ProcessContext;
use crate::queue::backing::find_doorbell_hardware_queue;
use crate::session::RocrSession;
use crate::signal::doorbell_table;

pub(crate) fn install_hooks(tables: &ApiTables, process: &ProcessContext) {
    // An unknown table entry may create queues that bypass aqlhook.
    let checks_unshadowed = process.needs.is_some() && tables.has_unknown_entries();
    let tracks_signals = process.has_need(NEEDS_COMPLETION);
    macro_rules! hook_stores {
        ($($entry:ident),*) => {$({
            unsafe extern "C-unwind" fn store<const CHECK_UNSHADOWED: bool, const TRACK_SIGNALS: bool>(
                signal: Signal,
                value: i64,
            ) {
                // SAFETY: `signal` is live, and the application does not destroy a queue while it
                // rings that queue's doorbell.
                unsafe {
                    if let Some(queue) = doorbell_table::find_shadow_queue(signal) {
                        return ring_doorbell(queue, value as u64);
                    }
                    if CHECK_UNSHADOWED && let Some(queue) = find_doorbell_hardware_queue(signal) {
                        report_if_unshadowed(queue);
                    }
                    if TRACK_SIGNALS && let Some(shared_state) = get_shared_state() {
                        shared_state.application_signals.prepare_store(signal, value);
                    }
                    $entry.next()(signal, value);
                }
            }
            $entry.install_hook(tables, match (checks_unshadowed, tracks_signals) {
                (false, false) => store::<false, false>,
                (false, true) => store::<false, true>,
                (true, false) => store::<true, false>,
                (true, true) => store::<true, true>,
            });
        })*};
    }
    hook_stores!(STORE_RELAXED, STORE_RELEASE, SILENT_STORE_RELAXED, SILENT_STORE_RELEASE);
}

/// Not inlined, so that a store to an ordinary signal saves no registers.
///
/// # Safety
/// `queue` has not been destroyed.
#[inline(never)]
unsafe fn ring_doorbell(queue: &ShadowQueue, last_packet_id: u64) {
    if !queue.has_reserved(last_packet_id) {
        // SAFETY: `queue` has not been destroyed, so its handle is live.
        unsafe { sync_write_index(queue.raw_queue().handle) };
    }
    queue.ring_doorbell(last_packet_id);
}

/// # Safety
/// `queue` is a ROCr queue that stays live for `'a`.
#[inline(always)]
unsafe fn get_write_index<'a>(queue: *mut HsaQueue) -> &'a AtomicU64 {
    // SAFETY: `queue` is an `AmdQueue` that is live for `'a`, whose index is accessed atomically.
    unsafe { AtomicU64::from_ptr(&raw mut (*queue.cast::<AmdQueue>()).write_dispatch_id) }
}

/// Copies the write index from the outermost tool. The queue interposition of rocprofiler-sdk keeps
/// a private write index for each queue, and stores it only at a hardware doorbell, so a shadow
/// queue would never see the packets.
///
/// # Safety
/// `shadow` is live.
#[cold]
unsafe fn sync_write_index(shadow: *mut HsaQueue) {
    static REPORT_ONCE: Once = Once::new();
    let Some(session) = RocrSession::get_current() else { return };
    // SAFETY: `shadow` is a live ROCr queue.
    let is_tool_index_ahead = unsafe {
        let tool_write_index = LOAD_WRITE_INDEX.get_outermost(&session.tables)(shadow);
        get_write_index(shadow).fetch_max(tool_write_index, Ordering::Relaxed) < tool_write_index
    };
    if is_tool_index_ahead {
        REPORT_ONCE.call_once(|| {
            tracing::warn!(
                "another tool keeps a private write index for a queue, and will not see its packets; for rocprofiler-sdk, set ROCPROFILER_QUEUE_INTERPOSITION=0"
            );
        });
    }
}

/// # Safety
/// `queue` is live.
#[cold]
unsafe fn report_if_unshadowed(queue: *mut HsaQueue) {
    static REPORT_ONCE: Once = Once::new();
    if !REPORT_ONCE.is_completed()
        // SAFETY: `queue` is live, and `features` never changes.
        && unsafe { (*queue).features } & QUEUE_FEATURE_KERNEL_DISPATCH != 0
    {
        REPORT_ONCE.call_once(|| {
            tracing::error!(
                "plugins do not see queue {}: this ROCr is newer than aqlhook, and may create queues through an unknown API entry",
                // SAFETY: `queue` is live, and `id` never changes.
                unsafe { (*queue).id }
            );
        });
    }
}
