//! Detects that one thread rings all of a queue's doorbells, so that biasing the drain lock is
//! faster.

use crate::backend::{Backend, Job, JobTiming};
use crate::sync::{ThreadToken, needs_membarrier_registration, register_membarrier};

/// Revoking a bias costs about what 500 doorbells save. Under loom, models must get this far.
const BIAS_DOORBELL_THRESHOLD: u32 = if cfg!(aqlhook_loom) { 2 } else { 4096 };

#[derive(Default)]
pub(super) struct BiasHeuristic {
    last_thread: ThreadToken,
    consecutive_count: u32,
    doorbell_count: u32,
}

impl BiasHeuristic {
    /// Counts a doorbell. True if `thread_token` has reached the threshold for a bias.
    #[inline(always)]
    pub fn record_doorbell(&mut self, thread_token: ThreadToken, backend: &dyn Backend) -> bool {
        self.doorbell_count = self.doorbell_count.wrapping_add(1);
        if self.doorbell_count == BIAS_DOORBELL_THRESHOLD / 4 {
            schedule_membarrier_registration(backend);
        }
        self.consecutive_count = if self.last_thread == thread_token {
            self.consecutive_count % BIAS_DOORBELL_THRESHOLD + 1
        } else {
            1
        };
        self.last_thread = thread_token;
        self.consecutive_count == BIAS_DOORBELL_THRESHOLD
    }
}

/// Registers `membarrier` lazily: registration takes milliseconds and blocks process exit.
#[cold]
fn schedule_membarrier_registration(backend: &dyn Backend) {
    if needs_membarrier_registration() {
        Job::from_fn_once(register_membarrier).schedule(backend, JobTiming::Immediate);
    }
}
