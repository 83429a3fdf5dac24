//! Asymmetric fences, for a protocol with a frequent side and an infrequent side.
//!
//! A [`light_fence`] and a [`heavy_fence`] order as two sequentially consistent fences do, which is
//! what they are under loom. Once `membarrier` is registered, the light one costs nothing: the
//! heavy one interrupts each running thread of the process, and so puts a real fence wherever that
//! thread is.

use std::sync::atomic::compiler_fence;

use super::atomic::{Ordering, fence};

#[cfg(not(aqlhook_loom))]
mod membarrier_support {
    use std::sync::atomic::{AtomicU8, Ordering};

    use rustix::thread::{
        CpuSet, MembarrierCommand, membarrier, sched_getaffinity, sched_setaffinity,
    };

    const MEMBARRIER_UNREGISTERED: u8 = 0;
    const MEMBARRIER_REGISTERED: u8 = 1;
    const MEMBARRIER_UNAVAILABLE: u8 = 2;

    static MEMBARRIER_STATE: AtomicU8 = AtomicU8::new(MEMBARRIER_UNREGISTERED);

    #[inline(always)]
    pub fn is_membarrier_registered() -> bool {
        MEMBARRIER_STATE.load(Ordering::Relaxed) == MEMBARRIER_REGISTERED
    }

    /// Whether [`register_membarrier`] has yet to be called.
    pub fn needs_membarrier_registration() -> bool {
        MEMBARRIER_STATE.load(Ordering::Relaxed) == MEMBARRIER_UNREGISTERED
    }

    /// Registration takes some milliseconds unless this is the only thread.
    pub fn register_membarrier() {
        let is_registered = membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        let state = if is_registered { MEMBARRIER_REGISTERED } else { MEMBARRIER_UNAVAILABLE };
        let _ = MEMBARRIER_STATE.compare_exchange(
            MEMBARRIER_UNREGISTERED,
            state,
            Ordering::SeqCst,
            Ordering::Relaxed,
        );
    }

    /// The caller has fenced. If it reads no registration here, then a thread that reads the
    /// registration later also sees all that the caller has stored.
    pub fn fence_all_threads() {
        if MEMBARRIER_STATE.load(Ordering::SeqCst) == MEMBARRIER_REGISTERED
            // A seccomp filter that was installed after the registration may deny it.
            && membarrier(MembarrierCommand::PrivateExpedited).is_err()
            && run_on_every_cpu().is_err()
        {
            flush_remote_tlbs();
        }
    }

    /// Preempts whatever runs on each CPU in turn. A context switch is a full fence.
    fn run_on_every_cpu() -> rustix::io::Result<()> {
        let (original, mut every_cpu) = (sched_getaffinity(None)?, CpuSet::new());
        (0..CpuSet::MAX_CPU).for_each(|cpu| every_cpu.set(cpu));
        // The kernel reduces the set to the CPUs that this process's threads may use.
        sched_setaffinity(None, &every_cpu)?;
        let result = sched_getaffinity(None).and_then(|usable| {
            (0..CpuSet::MAX_CPU).filter(|&cpu| usable.is_set(cpu)).try_for_each(|cpu| {
                let mut single = CpuSet::new();
                single.set(cpu);
                sched_setaffinity(None, &single)
            })
        });
        result.and(sched_setaffinity(None, &original))
    }

    /// Unmapping a dirty page interrupts each CPU that runs this process, and no filter can deny
    /// that. It comes last because some AMD processors can flush a remote TLB with no interrupt.
    fn flush_remote_tlbs() {
        if let Ok(mut page) = memmap2::MmapMut::map_anon(1) {
            page[0] = 1;
        }
    }
}

#[cfg(aqlhook_loom)]
mod membarrier_support {
    pub fn is_membarrier_registered() -> bool {
        true
    }
    pub fn needs_membarrier_registration() -> bool {
        false
    }
    pub fn register_membarrier() {}
    pub fn fence_all_threads() {}
}

pub(super) use membarrier_support::is_membarrier_registered;
pub(crate) use membarrier_support::needs_membarrier_registration;
pub use membarrier_support::register_membarrier;

#[inline(always)]
pub fn light_fence() {
    if !is_membarrier_registered() {
        std::hint::cold_path();
        fence(Ordering::SeqCst);
    }
    light_fence_unchecked();
}

/// For a thread that has seen [`is_membarrier_registered`], which stays true.
#[inline(always)]
pub(super) fn light_fence_unchecked() {
    if cfg!(aqlhook_loom) { fence(Ordering::SeqCst) } else { compiler_fence(Ordering::SeqCst) }
}

pub fn heavy_fence() {
    fence(Ordering::SeqCst);
    membarrier_support::fence_all_threads();
}
