//! A gate, with which a plugin blocks a queue. It cannot outlast the plugin (rule 11).

use std::sync::{Arc, Weak};

use super::CompletionExecutor;
use crate::abi::RawGate;
use crate::registry::PluginState;
use crate::sync::atomic::{AtomicBool, Ordering};

#[repr(C)]
pub(super) struct GateState {
    /// First, so that a plugin's pointer to it is a pointer to the whole.
    raw: RawGate,
    is_opened: AtomicBool,
    /// Weak, since the plugin's state may own the gate.
    plugin: Weak<PluginState>,
    executor: Weak<CompletionExecutor>,
}

impl GateState {
    pub fn new(plugin: &PluginState, executor: &Arc<CompletionExecutor>) -> Arc<Self> {
        let (plugin, executor) = (plugin.weak_self.clone(), Arc::downgrade(executor));
        Arc::new(Self {
            raw: RawGate { open: open_gate },
            is_opened: AtomicBool::new(false),
            plugin,
            executor,
        })
    }

    /// A counted reference, which `open_gate` releases.
    pub fn clone_into_raw(self: &Arc<Self>) -> *const RawGate {
        Arc::into_raw(Arc::clone(self)).cast()
    }

    pub fn is_open(&self) -> bool {
        self.is_opened.load(Ordering::Acquire)
            || self.plugin.upgrade().is_none_or(|plugin| !plugin.is_active())
    }
}

unsafe extern "C" fn open_gate(gate: *const RawGate) {
    // SAFETY: the plugin passes what `clone_into_raw` returned, once.
    let gate = unsafe { Arc::from_raw(gate.cast::<GateState>()) };
    gate.is_opened.store(true, Ordering::Release);
    if let Some(executor) = gate.executor.upgrade() {
        executor.wake();
    }
}
