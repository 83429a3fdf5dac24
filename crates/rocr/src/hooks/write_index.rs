//! The hooks of the entries that advance a write index. They record which thread reserved each
//! slot.
//!
//! A doorbell cannot identify that thread, because it also publishes the packets of threads that
//! have not rung yet.

use std::sync::atomic::Ordering;

use aqlhook::aql::HsaQueue;
use aqlhook::queue::ShadowQueue;

use crate::api::entries::*;
use crate::api::tables::ApiTables;
use crate::signal::doorbell_table;

/// # Safety
/// `queue` is live for `'a`.
#[inline(always)]
unsafe fn find_shadow<'a>(queue: *const HsaQueue) -> Option<&'a ShadowQueue> {
    // SAFETY: the caller guarantees that `queue` is live, and a shadow keeps its doorbell.
    unsafe { doorbell_table::find_shadow_queue((*queue).doorbell_signal) }
}

pub(crate) fn install_hooks(tables: &ApiTables) {
    macro_rules! hook_adds {
        ($($entry:ident),*) => {$({
            /// `DIRECT` skips ROCr's function, which offsets the cost of the hook.
            unsafe extern "C-unwind" fn add<const DIRECT: bool>(queue: *mut HsaQueue, count: u64) -> u64 {
                // SAFETY: the entry's contract requires a live `queue`.
                unsafe {
                    let Some(shadow) = find_shadow(queue) else { return $entry.next()(queue, count) };
                    let first_index = match DIRECT {
                        true => shadow.get_write_index().fetch_add(count, Ordering::AcqRel),
                        false => $entry.next()(queue, count),
                    };
                    shadow.record_reservation(first_index..first_index.saturating_add(count));
                    first_index
                }
            }
            let is_direct = tables.is_rocr_function($entry.next() as usize);
            $entry.install_hook(tables, if is_direct { add::<true> } else { add::<false> });
        })*};
    }
    macro_rules! hook_exchanges {
        ($($entry:ident),*) => {$({
            unsafe extern "C-unwind" fn exchange(queue: *mut HsaQueue, expected: u64, index: u64) -> u64 {
                // SAFETY: the entry's contract requires a live `queue`.
                unsafe {
                    let previous = $entry.next()(queue, expected, index);
                    if previous == expected && let Some(shadow) = find_shadow(queue) {
                        shadow.record_reservation(previous..index);
                    }
                    previous
                }
            }
            $entry.install_hook(tables, exchange);
        })*};
    }
    macro_rules! hook_stores {
        ($($entry:ident),*) => {$({
            unsafe extern "C-unwind" fn store(queue: *mut HsaQueue, index: u64) {
                // SAFETY: the entry's contract requires a live `queue`.
                unsafe {
                    // Before the store, since the packets may have been published already.
                    if let Some(shadow) = find_shadow(queue) {
                        shadow.record_reservation(shadow.get_write_index().load(Ordering::Relaxed)..index);
                    }
                    $entry.next()(queue, index);
                }
            }
            $entry.install_hook(tables, store);
        })*};
    }
    hook_adds!(
        ADD_WRITE_INDEX,
        ADD_WRITE_INDEX_ACQUIRE,
        ADD_WRITE_INDEX_RELEASE,
        ADD_WRITE_INDEX_ACQ_REL
    );
    hook_exchanges!(
        CAS_WRITE_INDEX,
        CAS_WRITE_INDEX_ACQUIRE,
        CAS_WRITE_INDEX_RELEASE,
        CAS_WRITE_INDEX_ACQ_REL
    );
    hook_stores!(STORE_WRITE_INDEX, STORE_WRITE_INDEX_RELEASE);
}
