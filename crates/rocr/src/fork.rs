//! Removes the hooks in a forked child, which has none of aqlhook's threads but inherits the locks
//! that they held.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Once};

use aqlhook::{host, hsa};
use arc_swap::ArcSwapOption;

use crate::api::tables::{ApiTables, TableOffset};
use crate::process::ProcessContext;
use crate::session::RocrSession;

static SAVED_ENTRIES: ArcSwapOption<TableSnapshot> = ArcSwapOption::const_empty();

/// The contents of ROCr's tables before any hook was installed.
pub(super) struct TableSnapshot {
    tables: ApiTables,
    original_entries: Vec<(TableOffset, usize)>,
}

impl TableSnapshot {
    pub fn capture(tables: ApiTables) -> Self {
        let read = |(_, offset)| Some((offset, tables.get_slot(offset)?.load(Ordering::Relaxed)));
        Self { tables, original_entries: hsa::iter_entries().filter_map(read).collect() }
    }

    /// Retains only the entries that have changed, and restores them in each forked child. Must be
    /// called after the hooks and the plugins' detours are installed.
    pub fn register_fork_handler(mut self) {
        static REGISTER_ONCE: Once = Once::new();
        let mut current_entries = Self::capture(self.tables).original_entries.into_iter();
        self.original_entries.retain(|&(_, original)| {
            current_entries.next().is_some_and(|(_, current)| current != original)
        });
        SAVED_ENTRIES.store(Some(Arc::new(self)));
        REGISTER_ONCE.call_once(|| {
            // SAFETY: the tool library is linked with `-z nodelete`, so the handler stays mapped.
            unsafe { libc::pthread_atfork(None, None, Some(reset_after_fork)) };
        });
    }
}

extern "C" fn reset_after_fork() {
    // Dropping the session would wait for threads that do not exist in the child.
    if let Some(_session) = RocrSession::get_current().map(std::mem::ManuallyDrop::new)
        && let Some(snapshot) = &*SAVED_ENTRIES.load()
    {
        for &(offset, original) in &snapshot.original_entries {
            if let Some(slot) = snapshot.tables.get_slot(offset) {
                slot.store(original, Ordering::Relaxed);
            }
        }
    }
    ProcessContext::get().mark_inherited();
    host::close_descriptors_in_child();
    aqlhook::sync::release_other_thread_slots();
    aqlhook::registry::reset_thread_id();
}
