//! Changes to a chain, waiting for the drain that owns it.

use crate::chain::{Chain, ChainUpdate};
use crate::sync::Mutex;
use crate::sync::atomic::{AtomicBool, Ordering};

#[derive(Default)]
pub(super) struct PendingChainUpdates {
    /// Relaxed ordering is sufficient. The drain reads it after it has acquired a packet's header,
    /// so it sees every change made before that packet was published; the lock orders the rest.
    is_pending: AtomicBool,
    pending: Mutex<Vec<ChainUpdate>>,
}

impl PendingChainUpdates {
    pub fn push(&self, update: ChainUpdate) {
        let mut pending = self.pending.lock();
        pending.push(update);
        self.is_pending.store(true, Ordering::Relaxed);
    }

    #[inline(always)]
    pub fn is_pending(&self) -> bool {
        self.is_pending.load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub fn apply_to(&self, chain: &mut Chain) {
        if self.is_pending() {
            self.apply_pending(chain);
        }
    }

    #[cold]
    fn apply_pending(&self, chain: &mut Chain) {
        let updates = {
            let mut pending = self.pending.lock();
            self.is_pending.store(false, Ordering::Relaxed);
            std::mem::take(&mut *pending)
        };
        for update in updates {
            chain.apply_update(update);
        }
    }
}
