//! The queue table, and the poller thread that runs every queue.
//!
//! A doorbell write is a plain store, which wakes no thread. The poller therefore polls, with a
//! sleep time that grows with its idle time.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use aqlhook::aql::AmdQueue;
use aqlhook::executor::spawn_thread;
use aqlhook::host::virtual_gpu::print_diagnostic;
use aqlhook::sim::processor::StepResult;
use aqlhook::sync::{CellGuard, Mutex};

use super::compute::ComputeQueue;
use super::memory::DOORBELL_COUNT;
use super::sdma::SdmaQueue;
use super::{Driver, Errno, clock};

/// The value of a doorbell after the poller has read it. 0 is a valid packet id.
const DOORBELL_NOT_RUNG: u64 = u64::MAX;
const STEPS_PER_TIME_SLICE: usize = 64;
/// The poller does not sleep for this long after its last progress.
const BUSY_POLL_DURATION: Duration = Duration::from_micros(200);
const MIN_SLEEP: Duration = Duration::from_micros(40);
const MAX_SLEEP: Duration = Duration::from_millis(10);

thread_local! {
    /// Whether this thread has locked a queue's `engine`, as it has inside a test's callbacks.
    static IS_IN_ENGINE: Cell<bool> = const { Cell::new(false) };
}

/// `kfd_ioctl_create_queue_args`.
#[repr(C)]
pub(super) struct CreateQueueArgs {
    pub ring_base_address: u64,
    pub write_pointer_address: u64,
    pub read_pointer_address: u64,
    doorbell_offset: u64,
    pub ring_size: u32,
    gpu_id: u32,
    queue_type: u32,
    queue_percentage: u32,
    queue_priority: u32,
    queue_id: u32,
}

/// The consumer of a queue's ring.
pub(super) trait QueueEngine: Send {
    fn handle_doorbell(&mut self, doorbell: u64);

    /// Completes one packet at most.
    fn step(&mut self) -> StepResult;

    /// How many packets have completed.
    fn completed_count(&self) -> u64;
}

pub(super) struct KfdQueue {
    /// Also the index of the queue's doorbell.
    id: u32,
    gpu_index: usize,
    doorbell: &'static AtomicU64,
    /// The address of the [`AmdQueue`]. `None` for an SDMA queue.
    amd_queue_address: Option<u64>,
    is_suspended: AtomicBool,
    is_paused: AtomicBool,
    stalled_until: AtomicU64,
    /// `None` once the queue is destroyed and its memory may be unmapped.
    engine: Mutex<Option<Box<dyn QueueEngine>>>,
}

impl KfdQueue {
    fn with_engine<R>(&self, operation: impl FnOnce(&mut dyn QueueEngine) -> R) -> Option<R> {
        let mut engine = self.engine.lock();
        let engine =
            engine.as_deref_mut().filter(|_| !self.is_suspended.load(Ordering::Acquire))?;
        if self.doorbell.load(Ordering::Relaxed) != DOORBELL_NOT_RUNG {
            engine.handle_doorbell(self.doorbell.swap(DOORBELL_NOT_RUNG, Ordering::AcqRel));
        }
        IS_IN_ENGINE.with(|cell| {
            let _guard = CellGuard::new(cell, true);
            Some(operation(engine))
        })
    }

    fn is_paused_or_suspended(&self) -> bool {
        self.is_paused.load(Ordering::Acquire) || self.is_suspended.load(Ordering::Acquire)
    }

    fn run_time_slice(&self) -> StepResult {
        // Also checked before locking, so that a thread that pauses the queue can acquire the lock.
        if self.is_paused_or_suspended() {
            return StepResult::Idle;
        }
        match self.stalled_until.load(Ordering::Relaxed) {
            0 => {}
            until if clock::read_ticks() < until => return StepResult::Busy(until),
            _ => self.stalled_until.store(0, Ordering::Relaxed),
        }
        let run_steps = |engine: &mut dyn QueueEngine| {
            for step_count in
                (0..STEPS_PER_TIME_SLICE).take_while(|_| !self.is_paused_or_suspended())
            {
                match engine.step() {
                    StepResult::Advanced => {}
                    StepResult::Stalled(until) => {
                        self.stalled_until.store(until, Ordering::Relaxed);
                        break;
                    }
                    result if step_count == 0 => return result,
                    _ => break,
                }
            }
            StepResult::Advanced
        };
        self.with_engine(run_steps).unwrap_or(StepResult::Idle)
    }

    /// Blocks until the engine has finished its current step.
    fn wait_for_current_packet(&self) {
        if !IS_IN_ENGINE.get() {
            drop(self.engine.lock());
        }
    }

    pub fn set_paused(&self, is_paused: bool) {
        self.is_paused.store(is_paused, Ordering::Release);
        if is_paused {
            self.wait_for_current_packet();
        }
    }

    /// Completes up to `packet_limit` packets on this thread. Returns `None` inside a callback.
    pub fn run_packets(&self, packet_limit: u64) -> Option<u64> {
        let run = |engine: &mut dyn QueueEngine| {
            let initial_count = engine.completed_count();
            while engine.completed_count() - initial_count < packet_limit {
                match engine.step() {
                    StepResult::Idle => break,
                    StepResult::Busy(until) => thread::sleep(clock::get_time_until(until)),
                    StepResult::Advanced | StepResult::Stalled(_) => {}
                }
            }
            engine.completed_count() - initial_count
        };
        (!IS_IN_ENGINE.get()).then(|| self.with_engine(run).unwrap_or(0))
    }
}

#[derive(Default)]
pub(super) struct KfdQueueTable {
    /// Sorted by id.
    table: Mutex<Vec<Arc<KfdQueue>>>,
    has_changed: AtomicBool,
    created_count: AtomicU64,
    poller: OnceLock<Option<Thread>>,
}

impl KfdQueueTable {
    fn find_by_id(&self, id: u32) -> Result<Arc<KfdQueue>, Errno> {
        self.table.lock().iter().find(|queue| queue.id == id).cloned().ok_or(libc::EINVAL)
    }

    /// Finds a queue by `hsa_queue_t::id`, which ROCr writes after `CREATE_QUEUE` returns.
    pub fn find_by_hsa_id(&self, id: u64) -> Option<Arc<KfdQueue>> {
        // SAFETY: the `AmdQueue` is valid while its queue is in the locked table.
        let has_id = |address| unsafe { (*(address as *const AmdQueue)).hsa_queue.id } == id;
        self.table.lock().iter().find(|queue| queue.amd_queue_address.is_some_and(has_id)).cloned()
    }

    pub fn set_suspended(&self, id: u32, is_suspended: bool) -> Result<(), Errno> {
        let queue = self.find_by_id(id)?;
        queue.is_suspended.store(is_suspended, Ordering::Release);
        if is_suspended {
            queue.wait_for_current_packet()
        } else {
            self.wake_poller()
        }
        Ok(())
    }

    /// Suspends the AQL and SDMA queues of `gpu_index` without waiting, so an engine may call this.
    pub fn suspend_all_on_gpu(&self, gpu_index: usize) {
        for queue in self.table.lock().iter().filter(|queue| queue.gpu_index == gpu_index) {
            queue.is_suspended.store(true, Ordering::Release);
        }
    }

    pub fn destroy(&self, id: u32) -> Result<(), Errno> {
        let queue = self.find_by_id(id)?;
        queue.is_suspended.store(true, Ordering::Release);
        *queue.engine.lock() = None;
        self.table.lock().retain(|other| !Arc::ptr_eq(other, &queue));
        self.has_changed.store(true, Ordering::Release);
        Ok(())
    }

    pub fn wake_poller(&self) {
        if let Some(Some(poller)) = self.poller.get() {
            poller.unpark();
        }
    }

    fn run_poller(&self) {
        // SAFETY: `PR_SET_TIMERSLACK` takes an integer and affects only this thread's timers.
        unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, 1000u64) };
        let (mut queues, mut idle_since) = (Vec::new(), None);
        loop {
            if self.has_changed.swap(false, Ordering::Acquire) {
                queues.clone_from(&self.table.lock());
            }
            let (mut has_advanced, mut next_deadline) = (false, u64::MAX);
            for queue in &queues {
                match queue.run_time_slice() {
                    StepResult::Advanced => has_advanced = true,
                    StepResult::Busy(until) | StepResult::Stalled(until) => {
                        next_deadline = next_deadline.min(until)
                    }
                    StepResult::Idle => {}
                }
            }
            if has_advanced {
                idle_since = None;
            } else if queues.is_empty() {
                thread::park();
            } else {
                back_off(
                    idle_since.get_or_insert_with(Instant::now).elapsed(),
                    clock::get_time_until(next_deadline),
                );
            }
        }
    }
}

/// Spins, yields or sleeps. A sleep delays a doorbell by at most an eighth of `idle_time`.
fn back_off(idle_time: Duration, time_to_deadline: Duration) {
    if time_to_deadline < MIN_SLEEP {
        // Under load a yield costs a whole time slice, which each kernel would pay.
        std::hint::spin_loop();
    } else if idle_time < BUSY_POLL_DURATION && time_to_deadline > MAX_SLEEP {
        thread::yield_now();
    } else {
        let sleep = (idle_time / 8).clamp(MIN_SLEEP, MAX_SLEEP);
        thread::park_timeout(sleep.min(time_to_deadline - MIN_SLEEP / 2));
    }
}

impl Driver {
    /// # Safety
    /// The ring and indices in `arguments` stay valid until the queue is destroyed.
    pub(super) unsafe fn create_queue(
        &'static self,
        arguments: &mut CreateQueueArgs,
    ) -> Result<(), Errno> {
        const PM4: u32 = 0;
        const AQL: u32 = 2;
        let (gpu_index, queues) = (self.find_gpu_index(arguments.gpu_id)?, &self.queues);
        let (engine, amd_queue_address): (Box<dyn QueueEngine>, _) = match arguments.queue_type {
            PM4 => {
                print_diagnostic(format_args!(
                    "PM4 queues are not modelled: CREATE_QUEUE fails with EINVAL"
                ));
                return Err(libc::EINVAL);
            }
            AQL => {
                let queue_number = queues.created_count.fetch_add(1, Ordering::Relaxed);
                let seed =
                    self.options.reordering_seed.map(|seed| seed ^ queue_number.rotate_right(24));
                let amd_queue_address = arguments.read_pointer_address
                    - std::mem::offset_of!(AmdQueue, read_dispatch_id) as u64;
                // SAFETY: the ring and indices outlive the queue, and ROCr stores the indices of an
                // AQL queue in its `AmdQueue`.
                let queue = unsafe {
                    ComputeQueue::new(self, gpu_index, arguments, amd_queue_address, seed)
                }?;
                (Box::new(queue), Some(amd_queue_address))
            }
            _ => (Box::new(SdmaQueue::new(self, gpu_index, arguments)), None),
        };
        let spawn_poller = || {
            spawn_thread("aqlhook-gpu", || queues.run_poller())
                .ok()
                .map(|handle| handle.thread().clone())
        };
        queues.poller.get_or_init(spawn_poller).as_ref().ok_or(libc::EAGAIN)?;

        let mut table = queues.table.lock();
        let is_free = |id: &usize| table.get(*id).is_none_or(|queue| queue.id as usize != *id);
        let id = (0..DOORBELL_COUNT).find(is_free).ok_or(libc::ENOMEM)?;
        let doorbell = &self.memory.doorbells[id];
        doorbell.store(DOORBELL_NOT_RUNG, Ordering::Relaxed);
        (arguments.queue_id, arguments.doorbell_offset) = (id as u32, id as u64 * 8);
        let queue = KfdQueue {
            id: arguments.queue_id,
            gpu_index,
            doorbell,
            amd_queue_address,
            is_suspended: AtomicBool::new(false),
            is_paused: AtomicBool::new(false),
            stalled_until: AtomicU64::new(0),
            engine: Mutex::new(Some(engine)),
        };
        table.insert(id, Arc::new(queue));
        queues.has_changed.store(true, Ordering::Release);
        queues.wake_poller();
        Ok(())
    }
}
