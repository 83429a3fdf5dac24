//! A biased combining lock: one thread at a time does the work, and no thread waits.
//!
//! `state` counts the callers since the lock was last free. The caller that reads 0 holds the lock;
//! each later increment is a request that the holder repeat the work. The holder unlocks only by
//! exchanging the count that it last read for 0, so it cannot miss a request. Every change is a
//! read-modify-write that acquires and releases, so the holder sees each packet published before a
//! doorbell that it has counted, and all that the previous holder did.
//!
//! Those two read-modify-writes cost more than all the rest of a doorbell, so the lock may be
//! biased to a frequent caller: that thread stays the holder, and only sets flags in `bias_owner`
//! while it works. The bias owner writes `bias_owner`, executes a light fence, and reads `state`.
//! The first requester writes `state`, executes a heavy fence, and reads `bias_owner`. At least one
//! of them sees the other and revokes the bias, which makes it an ordinary holder. Each bias has an
//! epoch, so that a delayed requester cannot revoke a later bias. Only the bias owner clears
//! `bias_owner`, so that a delayed owner cannot set flags on another thread's token.

use std::sync::Arc;

use super::atomic::{AtomicU64, AtomicUsize, Ordering};
use super::{
    Condvar, Mutex, heavy_fence, ignore_poison, is_membarrier_registered, light_fence_unchecked,
    store_fence, yield_now,
};

/// Keeps the count above 0 permanently.
const CLOSED: u64 = 1 << 63;
const BIAS_EPOCH_INCREMENT: u64 = 1 << 40;
/// The bits of the state that hold the bias epoch, or 0.
const BIAS_EPOCH_MASK: u64 = CLOSED - BIAS_EPOCH_INCREMENT;

/// Flags in `bias_owner`.
const OWNER_ACTIVE: usize = 1;
/// The bias owner has finished its work, but still reads the lock.
const OWNER_UNLOCKING: usize = 2;

#[derive(Default)]
pub struct DrainLock {
    state: AtomicU64,
    /// A [`ThreadToken`] with its flags, or 0.
    bias_owner: AtomicUsize,
    /// Never 0 after the first bias. It changes only while `bias_owner` is 0.
    last_bias_epoch: AtomicU64,
    close_latch: Arc<CloseLatch>,
    /// For the bias events. Only the lock of a queue is ever biased.
    queue_id: u64,
}

/// Identifies a running thread.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct ThreadToken(usize);

impl ThreadToken {
    /// `cell` is a thread-local of the calling thread.
    #[inline(always)]
    pub fn from_thread_local<T>(cell: &std::cell::Cell<T>) -> Self {
        const { assert!(align_of::<T>() > OWNER_ACTIVE | OWNER_UNLOCKING) };
        Self(cell.as_ptr().addr())
    }
}

/// Set once the lock is closed and has no holder.
#[derive(Default)]
struct CloseLatch {
    is_set: Mutex<bool>,
    condvar: Condvar,
}

/// Proof of holding the lock. It must be released with [`DrainLock::try_unlock`] or
/// [`DrainLock::force_unlock`].
pub struct DrainGuard {
    observed_state: u64,
}

impl DrainGuard {
    #[inline(always)]
    pub fn is_biased(&self) -> bool {
        self.observed_state & BIAS_EPOCH_MASK != 0
    }
}

#[inline(always)]
fn is_uncontended_bias(state: u64) -> bool {
    state != 0 && state & !BIAS_EPOCH_MASK == 0
}

impl DrainLock {
    pub fn for_queue(queue_id: u64) -> Self {
        Self { queue_id, ..Self::default() }
    }

    /// Acquires the lock, or records a request for its holder.
    #[inline(always)]
    pub fn try_lock(&self) -> Option<DrainGuard> {
        // HIP writes packets with weakly ordered stores, and another thread may act on the request.
        // A bias owner reads its own stores, and the heavy fence makes them visible to the next
        // holder.
        store_fence();
        match self.state.fetch_add(1, Ordering::AcqRel) {
            0 => Some(DrainGuard { observed_state: 1 }),
            state if is_uncontended_bias(state) => self.revoke_bias(state),
            _ => None,
        }
    }

    /// Like [`Self::try_lock`], with no read-modify-write if the lock is biased to `thread_token`.
    #[inline(always)]
    pub fn try_lock_biased(&self, thread_token: ThreadToken) -> Option<DrainGuard> {
        if self.bias_owner.load(Ordering::Relaxed) != thread_token.0 {
            return self.try_lock();
        }
        self.bias_owner.store(thread_token.0 | OWNER_ACTIVE, Ordering::Relaxed);
        light_fence_unchecked();
        match self.state.load(Ordering::Relaxed) {
            state if state == self.last_bias_epoch.load(Ordering::Relaxed) => {
                Some(DrainGuard { observed_state: state })
            }
            state => {
                self.release_bias_ownership(state & BIAS_EPOCH_MASK).or_else(|| self.try_lock())
            }
        }
    }

    /// Releases the lock. Returns a guard instead if a request is pending.
    #[inline(always)]
    pub fn try_unlock(&self, guard: DrainGuard) -> Option<DrainGuard> {
        if !guard.is_biased() {
            return self.try_exchange_state(guard, 0);
        }
        let thread_token = self.bias_owner.load(Ordering::Relaxed) & !OWNER_ACTIVE;
        self.bias_owner.store(thread_token | OWNER_UNLOCKING, Ordering::Release);
        light_fence_unchecked();
        if self.state.load(Ordering::Relaxed) != guard.observed_state {
            return self.release_bias_ownership(guard.observed_state);
        }
        self.bias_owner.store(thread_token, Ordering::Release);
        None
    }

    /// Like [`Self::try_unlock`], but biases the lock to `thread_token` if `bias_owner` is 0 and
    /// `membarrier` is registered.
    #[cold]
    pub fn try_unlock_and_bias(
        &self,
        guard: DrainGuard,
        thread_token: ThreadToken,
    ) -> Option<DrainGuard> {
        if self.bias_owner.load(Ordering::Acquire) != 0 || !is_membarrier_registered() {
            return self.try_unlock(guard);
        }
        let bias_epoch =
            self.last_bias_epoch.load(Ordering::Relaxed) % BIAS_EPOCH_MASK + BIAS_EPOCH_INCREMENT;
        self.last_bias_epoch.store(bias_epoch, Ordering::Relaxed);
        self.bias_owner.store(thread_token.0, Ordering::Release);
        // Once the lock is released, another thread may free it.
        let queue_id = self.queue_id;
        let reacquired = self.try_exchange_state(guard, bias_epoch);
        if reacquired.is_none() {
            tracing::debug!(
                queue_id,
                epoch = bias_epoch / BIAS_EPOCH_INCREMENT,
                "drain lock biased"
            );
        }
        reacquired
    }

    #[inline(always)]
    fn try_exchange_state(&self, guard: DrainGuard, state: u64) -> Option<DrainGuard> {
        let exchanged = self.state.compare_exchange(
            guard.observed_state,
            state,
            Ordering::AcqRel,
            Ordering::Acquire,
        );
        exchanged.err().and_then(|actual| self.create_guard_unless_closed(actual))
    }

    #[inline(always)]
    fn create_guard_unless_closed(&self, state: u64) -> Option<DrainGuard> {
        if state & CLOSED != 0 {
            self.set_close_latch();
        }
        (state & CLOSED == 0).then_some(DrainGuard { observed_state: state })
    }

    /// For the first requester of a biased lock. An active bias owner revokes the bias itself when
    /// it unlocks.
    #[cold]
    fn revoke_bias(&self, bias_epoch: u64) -> Option<DrainGuard> {
        heavy_fence();
        (self.bias_owner.load(Ordering::Acquire) & OWNER_ACTIVE == 0)
            .then(|| self.clear_bias(bias_epoch))?
    }

    #[cold]
    fn release_bias_ownership(&self, bias_epoch: u64) -> Option<DrainGuard> {
        let guard = (bias_epoch != 0).then(|| self.clear_bias(bias_epoch)).flatten();
        self.bias_owner.store(0, Ordering::Release);
        guard
    }

    fn clear_bias(&self, bias_epoch: u64) -> Option<DrainGuard> {
        let clear_epoch =
            |state| (state & BIAS_EPOCH_MASK == bias_epoch).then_some(state & !BIAS_EPOCH_MASK);
        let state = self.state.try_update(Ordering::AcqRel, Ordering::Relaxed, clear_epoch).ok()?;
        tracing::debug!(
            queue_id = self.queue_id,
            epoch = bias_epoch / BIAS_EPOCH_INCREMENT,
            is_closed = state & CLOSED != 0,
            "drain lock bias revoked"
        );
        self.create_guard_unless_closed(state & !BIAS_EPOCH_MASK)
    }

    /// Releases the lock even if requests are pending. The caller must arrange another attempt to
    /// lock it.
    pub fn force_unlock(&self, mut guard: DrainGuard) {
        while let Some(reacquired) = self.try_unlock(guard) {
            guard = reacquired;
        }
    }

    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        self.state.load(Ordering::Relaxed) & CLOSED != 0
    }

    /// Whether the lock has a bias that has not been revoked.
    pub fn is_biased(&self) -> bool {
        self.state.load(Ordering::Relaxed) & BIAS_EPOCH_MASK != 0
    }

    /// Makes every later attempt to lock fail.
    pub fn close(&self) {
        match self.state.fetch_or(CLOSED, Ordering::AcqRel) {
            0 => self.set_close_latch(),
            state if is_uncontended_bias(state) => _ = self.revoke_bias(state),
            _ => {}
        }
    }

    /// Returns once the lock is closed and its last holder has unlocked.
    pub fn wait_until_closed_and_unlocked(&self) {
        let mut is_set = self.close_latch.is_set.lock();
        while !*is_set {
            is_set = ignore_poison(self.close_latch.condvar.wait(is_set));
        }
        drop(is_set);
        while self.bias_owner.load(Ordering::Acquire) & (OWNER_ACTIVE | OWNER_UNLOCKING) != 0 {
            yield_now();
        }
    }

    #[cold]
    fn set_close_latch(&self) {
        // The waiter may free the lock as soon as it sees the flag.
        let latch = Arc::clone(&self.close_latch);
        *latch.is_set.lock() = true;
        latch.condvar.notify_all();
    }
}
