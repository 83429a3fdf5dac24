//! What a plugin gets as its emitter. It lives as long as the rewriter, so a use after the call or
//! from another thread disables the plugin and corrupts nothing.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

use super::emitter::Emitter;
use super::emitter_table::EMITTER_TABLE;
use crate::abi::RawEmitter;
use crate::registry::PluginState;
use crate::sync::get_thread_context;

#[repr(C)]
pub(super) struct EmitterHandle {
    /// First, so that a plugin's pointer to it is a pointer to the whole.
    raw: RawEmitter,
    /// Null between calls. Relaxed ordering is sufficient: a thread finds itself here only after
    /// its own store.
    bound_thread: AtomicPtr<()>,
    emitter: AtomicPtr<()>,
    plugin: Arc<PluginState>,
}

// SAFETY: `raw` points at a static table.
unsafe impl Send for EmitterHandle {}
// SAFETY: as for `Send`.
unsafe impl Sync for EmitterHandle {}

#[inline(always)]
fn get_thread_context_pointer() -> *mut () {
    ptr::from_ref(get_thread_context()).cast_mut().cast()
}

impl EmitterHandle {
    pub fn new(plugin: Arc<PluginState>) -> Arc<Self> {
        let (bound_thread, emitter) = Default::default();
        Arc::new(Self { raw: RawEmitter { table: &EMITTER_TABLE }, bound_thread, emitter, plugin })
    }

    /// Directs this thread's calls to `emitter`, until [`Self::unbind_emitter`].
    #[inline(always)]
    pub fn bind_emitter(&self, emitter: &mut Emitter<'_>) -> *mut RawEmitter {
        self.emitter.store(ptr::from_mut(emitter).cast(), Ordering::Relaxed);
        self.bound_thread.store(get_thread_context_pointer(), Ordering::Relaxed);
        ptr::from_ref(self).cast_mut().cast()
    }

    #[inline(always)]
    pub fn unbind_emitter(&self) {
        self.bound_thread.store(ptr::null_mut(), Ordering::Relaxed);
    }

    /// Unbinds the emitter during `function`, in which the plugin's markers may fire.
    pub fn run_unbound<T>(&self, function: impl FnOnce() -> T) -> T {
        let bound_thread = self.bound_thread.swap(ptr::null_mut(), Ordering::Relaxed);
        let outcome = function();
        self.bound_thread.store(bound_thread, Ordering::Relaxed);
        outcome
    }

    /// # Safety
    /// `raw` came from [`Self::bind_emitter`], and its rewriter has not been dropped.
    #[inline(always)]
    pub unsafe fn from_raw<'a>(raw: *mut RawEmitter) -> &'a Self {
        // SAFETY: `bind_emitter` returned `raw`, so it points to a handle that the live stage owns.
        unsafe { &*raw.cast() }
    }

    /// Valid until the rewriter returns.
    #[inline(always)]
    pub fn get_bound_emitter<'a>(&self) -> Option<*mut Emitter<'a>> {
        if self.bound_thread.load(Ordering::Relaxed) != get_thread_context_pointer() {
            self.plugin.disable_with_error(
                "`aqlhook_emitter` was used after `rewrite()` returned, or from another thread",
            );
            return None;
        }
        Some(self.emitter.load(Ordering::Relaxed).cast())
    }
}
