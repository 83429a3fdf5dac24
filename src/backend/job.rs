//! A function whose scheduling requests are coalesced: it is queued at most once at a time.

use std::sync::{Arc, Weak};

use super::{Backend, JobTiming};
use crate::sync::Mutex;
use crate::sync::atomic::{AtomicBool, Ordering};

pub struct Job {
    is_queued: AtomicBool,
    function: Box<dyn Fn() + Send + Sync>,
}

impl Job {
    pub fn new(function: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { is_queued: AtomicBool::new(false), function: Box::new(function) })
    }

    /// A job that does nothing once `target` has been dropped.
    pub fn from_weak<T: Send + Sync + 'static>(
        target: Weak<T>,
        function: fn(&Arc<T>),
    ) -> Arc<Self> {
        Self::new(move || {
            if let Some(target) = target.upgrade() {
                function(&target);
            }
        })
    }

    pub fn from_fn_once(function: impl FnOnce() + Send + 'static) -> Arc<Self> {
        let function = Mutex::new(Some(function));
        Self::new(move || {
            if let Some(function) = function.lock().take() {
                function();
            }
        })
    }

    /// Makes sure that a run starts after this call, and sees all that happened before it.
    pub fn schedule(self: &Arc<Self>, backend: &dyn Backend, timing: JobTiming) {
        self.schedule_with(|job| backend.enqueue_job(job, timing));
    }

    /// Calls `enqueue` unless the job is queued already.
    pub fn schedule_with(self: &Arc<Self>, enqueue: impl FnOnce(Arc<Self>)) {
        if !self.is_queued.swap(true, Ordering::AcqRel) {
            enqueue(Arc::clone(self));
        }
    }

    /// For a backend that drops the job without running it. The next request queues it again.
    pub(crate) fn cancel(&self) {
        self.is_queued.store(false, Ordering::Relaxed);
    }

    pub fn run(&self) {
        // A swap, not a store: it acquires from every request that found the job queued.
        self.is_queued.swap(false, Ordering::AcqRel);
        (self.function)();
    }
}
