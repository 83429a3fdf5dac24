//! The shadow queue. [`ShadowQueue::ring_doorbell`] takes the drain lock, reads the shadow ring
//! (`ring_reader`) and runs the packets through the chain. The submitter (`submitter`,
//! `ring_writer`) writes the result to the hardware queue; packets that cannot be written yet wait
//! in the `backlog`.

mod backlog;
mod bias_heuristic;
mod drain_rate;
mod forwarded;
mod pending_updates;
mod ring_reader;
mod ring_writer;
mod services;
mod submitter;

use std::cell::Cell;
use std::mem::DropGuard;
use std::ops::Range;
use std::ptr;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use crossbeam_utils::CachePadded;

use crate::abi::RawQueue;
use crate::aql::{Packet, Signal};
use crate::backend::{Backend, HardwareQueue, Job, JobTiming, RingView};
use crate::chain::{Chain, ChainUpdate, PacketInput, PluginStage, RegisteredHandler};
use crate::registry::{Origin, get_thread_id};
use crate::shared_state::SharedState;
use crate::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use crate::sync::{
    CellGuard, DrainGuard, DrainLock, Mutex, ThreadToken, UnsafeCell, get_thread_context,
    store_fence,
};
use backlog::HardwareSink;
use bias_heuristic::BiasHeuristic;
use pending_updates::PendingChainUpdates;
use ring_reader::RingReader;
use ring_writer::RingWriter;
use services::QueueServices;
use submitter::{PacketSubmitter, SharedTracker};

/// After this many batches in a row, a thread leaves other threads' packets to a worker.
const MAX_BATCHES_PER_DRAIN: u32 = 64;
/// After this many, another thread is ringing continuously. Then a microsecond between batches lets
/// it keep its cache lines, and both run several times as fast.
const BATCHES_BEFORE_BACKOFF: u32 = 2;
const BACKOFF_SPIN_COUNT: u32 = 64;
/// How long a marker waits for its packet while plugins could still put another before it.
pub const MARKER_TIMEOUT: Duration = Duration::from_millis(100);

/// The queue whose handlers this thread may be in. While there is one, the thread's doorbells go to
/// a worker: a tool that rings under its own lock must not re-enter its handler.
#[inline(always)]
fn get_current_queue() -> &'static Cell<*const ()> {
    &get_thread_context().current_queue
}

/// Sends every doorbell that this thread rings from now on to a worker.
pub fn disable_inline_drain() {
    get_current_queue().set(ptr::dangling());
}

pub struct ShadowQueueConfig {
    pub shadow_ring: RingView,
    pub hardware: HardwareQueue,
    /// A signal that the runtime watches for [`ShadowQueue::wake_up_job`].
    pub wake_up_signal: Signal,
    pub shared_state: Arc<SharedState>,
    pub raw_queue: Arc<RawQueue>,
    pub handlers_take_batches: bool,
    /// How many packets may await their callbacks before the next ones wait.
    pub max_tracked_packets: usize,
}

pub struct ShadowQueue {
    drain_lock: CachePadded<DrainLock>,
    drain_state: UnsafeCell<DrainState>,
    sink: HardwareSink,
    pending_updates: PendingChainUpdates,
    queue_services: QueueServices,
    backend: Arc<dyn Backend>,
    drain_job: Arc<Job>,
    device_doorbell_job: Arc<Job>,
    wake_up_job: Arc<Job>,
    marker_timeout_job: Arc<Job>,
    has_marker_timed_out: AtomicBool,
    is_destroyed: AtomicBool,
    /// Closed when `destroy` has done its work.
    teardown_latch: DrainLock,
}

/// What belongs to the holder of the drain lock.
struct DrainState {
    reader: RingReader,
    chain: Chain,
    bias_heuristic: BiasHeuristic,
    /// The next index when `marker_timeout_job` was scheduled, if it has not been acted on.
    marker_timeout_index: Option<u64>,
}

/// The packets that a drain has taken.
struct DrainInput<'a>(&'a ShadowQueue, &'a mut RingReader);

impl PacketInput for DrainInput<'_> {
    #[inline(always)]
    fn take_packets(&mut self, limit: usize) -> (&mut [Packet], u64) {
        let first_index = self.1.next_index();
        (self.1.consume_packets(limit), first_index)
    }

    #[inline(always)]
    fn has_more(&self) -> bool {
        let Self(ShadowQueue { drain_lock, sink, pending_updates, .. }, reader) = self;
        !(reader.is_empty()
            || drain_lock.is_closed()
            || sink.is_backlogged()
            || pending_updates.is_pending())
    }
}

// SAFETY: `drain_lock` guards `drain_state`, and `HardwareSink` guards its own cell.
unsafe impl Sync for ShadowQueue {}

impl ShadowQueue {
    /// # Safety
    /// Both rings stay valid until [`Self::destroy`] releases them, and this is the only consumer
    /// of the one and, unless it is shared, the only producer of the other. Every marker published
    /// on the shadow ring has a handler that may be called, or none.
    pub unsafe fn new(config: ShadowQueueConfig) -> Arc<Self> {
        let counter = Arc::new(OnceLock::new());
        // SAFETY: the hardware ring stays valid until `destroy` releases it, and `destroy` removes
        // it from the registry first.
        unsafe {
            config.shared_state.hardware_queues.insert(
                &config.raw_queue,
                config.hardware,
                Arc::clone(&counter),
            )
        };
        Arc::new_cyclic(|queue: &Weak<Self>| {
            let job = |function| Job::from_weak(queue.clone(), function);
            let (shared_state, tracker) = (config.shared_state, SharedTracker::default());
            let submitter = PacketSubmitter::new(
                RingWriter::new(config.hardware),
                Arc::clone(&tracker),
                Arc::clone(&counter),
                Arc::clone(&shared_state.executor),
            );
            Self {
                drain_lock: DrainLock::for_queue(config.raw_queue.id).into(),
                drain_state: UnsafeCell::new(DrainState {
                    reader: RingReader::new(config.shadow_ring),
                    chain: Chain::new(config.handlers_take_batches),
                    bias_heuristic: BiasHeuristic::default(),
                    marker_timeout_index: None,
                }),
                sink: HardwareSink::new(
                    config.raw_queue.id,
                    submitter,
                    config.wake_up_signal,
                    Arc::clone(&shared_state),
                    [(); _].map(|()| job(|queue| queue.refill_hardware_queue(false))),
                ),
                pending_updates: PendingChainUpdates::default(),
                backend: Arc::clone(&shared_state.backend),
                queue_services: QueueServices {
                    shared_state,
                    raw_queue: config.raw_queue,
                    shadow_ring: config.shadow_ring,
                    wake_up_signal: if config.hardware.is_shared {
                        Signal::NONE
                    } else {
                        config.wake_up_signal
                    },
                    max_tracked_packets: config.max_tracked_packets,
                    tracker,
                    counter,
                    origins: OnceLock::new(),
                    origin_subscribers: Default::default(),
                    tracker_init_lock: Mutex::default(),
                    plugins: Arc::default(),
                },
                drain_job: job(|queue| queue.try_drain()),
                device_doorbell_job: job(|queue| {
                    // Under the drain lock, which keeps the ring from being freed.
                    if let Some(guard) = queue.drain_lock.try_lock() {
                        queue.queue_services.record_device_doorbell();
                        queue.drain_lock.force_unlock(guard);
                    }
                    queue.try_drain();
                }),
                wake_up_job: job(|queue| {
                    // The barrier behind a packet that blocks the queue completes the same signal.
                    if queue.queue_services.tracker.get().is_some() {
                        queue.queue_services.shared_state.executor.wake();
                    }
                    queue.refill_hardware_queue(true);
                }),
                marker_timeout_job: job(|queue| {
                    queue.has_marker_timed_out.store(true, Ordering::Relaxed);
                    queue.try_drain();
                }),
                has_marker_timed_out: AtomicBool::new(false),
                is_destroyed: AtomicBool::new(false),
                teardown_latch: DrainLock::default(),
            }
        })
    }

    pub fn raw_queue(&self) -> &Arc<RawQueue> {
        &self.queue_services.raw_queue
    }

    /// The job for a doorbell that a GPU has rung.
    pub fn device_doorbell_job(&self) -> Arc<Job> {
        Arc::clone(&self.device_doorbell_job)
    }

    /// The job for a completion of [`ShadowQueueConfig::wake_up_signal`].
    pub fn wake_up_job(&self) -> Arc<Job> {
        Arc::clone(&self.wake_up_job)
    }

    /// The handler gets every packet published after this call.
    pub fn register_handler(&self, handler: RegisteredHandler) {
        self.pending_updates.push(ChainUpdate::RegisterHandler(handler));
    }

    /// The stage gets every packet published after this call.
    pub fn append_stage(&self, stage: PluginStage) {
        match self.queue_services.start_for_plugin(&stage.plugin, &self.drain_job) {
            Some(annotator) => {
                self.pending_updates.push(ChainUpdate::AppendStage(stage, Box::new(annotator)))
            }
            None => {
                stage.plugin.disable_with_error("the runtime has no memory for a queue's signals")
            }
        }
    }

    /// Drops the stages of removed plugins: on this thread if the queue is idle, otherwise soon.
    pub fn prune_stages(&self) {
        self.pending_updates.push(ChainUpdate::PruneStages);
        self.handle_doorbell();
    }

    /// Whether the shadow's write index has passed `id`.
    #[inline(always)]
    pub fn has_reserved(&self, id: u64) -> bool {
        id < self.queue_services.shadow_ring.write_index().load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub fn get_write_index(&self) -> &AtomicU64 {
        self.queue_services.shadow_ring.write_index()
    }

    /// Records that this thread has reserved `indices`. Call it before a drain can see them.
    #[inline(always)]
    pub fn record_reservation(&self, indices: Range<u64>) {
        self.record_reservation_by(get_thread_id, indices);
    }

    /// Like [`Self::record_reservation`], on behalf of another thread.
    #[inline(always)]
    pub fn record_reservation_by(&self, get_thread: impl FnOnce() -> u32, indices: Range<u64>) {
        self.queue_services.record_reservation(get_thread, indices);
    }

    /// The doorbell. `last_index` is the value that it was rung with.
    #[inline(always)]
    pub fn ring_doorbell(&self, last_index: u64) {
        self.queue_services.record_doorbell(last_index);
        self.handle_doorbell();
    }

    /// The doorbell, for packets that another thread launched at another time.
    #[inline]
    pub fn ring_doorbell_with_origin(&self, origin: Origin, last_index: u64) {
        self.queue_services.record_origin(origin, last_index);
        self.handle_doorbell();
    }

    #[inline(always)]
    fn handle_doorbell(&self) {
        let current_queue = get_current_queue();
        if !current_queue.get().is_null() {
            return self.schedule_drain();
        }
        let (_queue_guard, thread_token) = (
            CellGuard::new(current_queue, ptr::from_ref(self).cast()),
            ThreadToken::from_thread_local(current_queue),
        );
        let guard = match self.drain_lock.try_lock_biased(thread_token) {
            Some(guard) if guard.is_biased() => {
                self.drain_lock.try_unlock(self.drain_batch_guarded(guard))
            }
            guard => guard,
        };
        if let Some(guard) = guard {
            self.drain_and_update_bias(thread_token, guard);
        }
    }

    #[inline(never)]
    fn drain_and_update_bias(&self, thread_token: ThreadToken, guard: DrainGuard) {
        self.drain_while_locked(guard, |guard| {
            // SAFETY: this thread holds the drain lock.
            let record_doorbell = |drain: *mut DrainState| unsafe {
                (*drain).bias_heuristic.record_doorbell(thread_token, &*self.backend)
            };
            match self.drain_state.with_mut(record_doorbell) {
                true => self.drain_lock.try_unlock_and_bias(guard, thread_token),
                false => self.drain_lock.try_unlock(guard),
            }
        });
    }

    #[cold]
    fn schedule_drain(&self) {
        store_fence();
        self.drain_job.schedule(&*self.backend, JobTiming::Immediate);
    }

    fn refill_hardware_queue(&self, woken_by_barrier: bool) {
        let _queue_guard = CellGuard::new(get_current_queue(), ptr::from_ref(self).cast());
        if self.sink.refill(woken_by_barrier) {
            // Not here: a handler that blocks would delay the next refill.
            self.schedule_drain();
        }
    }

    fn try_drain(&self) {
        let _queue_guard = CellGuard::new(get_current_queue(), ptr::from_ref(self).cast());
        if let Some(guard) = self.drain_lock.try_lock() {
            self.drain_while_locked(guard, |guard| self.drain_lock.try_unlock(guard));
        }
    }

    #[inline(always)]
    fn drain_while_locked(
        &self,
        mut guard: DrainGuard,
        unlock: impl Fn(DrainGuard) -> Option<DrainGuard>,
    ) {
        for round in 0..MAX_BATCHES_PER_DRAIN {
            if round >= BATCHES_BEFORE_BACKOFF {
                (0..BACKOFF_SPIN_COUNT).for_each(|_| std::hint::spin_loop());
            }
            let Some(reacquired) = unlock(self.drain_batch_guarded(guard)) else { return };
            guard = reacquired;
        }
        self.unlock_and_schedule_drain(guard);
    }

    #[inline(always)]
    fn drain_batch_guarded(&self, guard: DrainGuard) -> DrainGuard {
        // Passes the drain to a worker if a handler throws.
        let unwind_guard = DropGuard::new(guard, |guard| self.unlock_and_schedule_drain(guard));
        self.drain_state.with_mut(
            #[inline(always)]
            // SAFETY: this thread holds the drain lock.
            |drain| self.drain_batch(unsafe { &mut *drain }),
        );
        DropGuard::dismiss(unwind_guard)
    }

    #[cold]
    fn unlock_and_schedule_drain(&self, guard: DrainGuard) {
        // Once the drain lock is free, another thread may destroy the queue.
        let (job, backend) = (Arc::clone(&self.drain_job), Arc::clone(&self.backend));
        self.drain_lock.force_unlock(guard);
        job.schedule(&*backend, JobTiming::Immediate);
    }

    /// Finishes the batch that a backlog interrupted, if any, then takes and runs one more. Packets
    /// published later than that have doorbells of their own.
    #[inline(always)]
    fn drain_batch(&self, drain: &mut DrainState) {
        let mut has_read_batch = false;
        while !self.drain_lock.is_closed() && self.sink.poll_ready() {
            if drain.reader.is_empty() {
                has_read_batch = true;
                drain.reader.read_batch();
            }
            self.pending_updates.apply_to(&mut drain.chain);
            if !drain.reader.is_empty()
                && !drain
                    .chain
                    .process_packets(&mut DrainInput(self, &mut drain.reader), &self.sink)
            {
                break;
            }
            if has_read_batch && drain.reader.is_empty() {
                if drain.chain.has_pending_markers() {
                    self.check_marker_timeout(drain);
                }
                return;
            }
        }
        self.pending_updates.apply_to(&mut drain.chain);
    }

    /// A marker that no packet follows fires after [`MARKER_TIMEOUT`], because a thread may be
    /// waiting for its handler.
    #[cold]
    fn check_marker_timeout(&self, drain: &mut DrainState) {
        let next_index = drain.reader.next_index();
        if self.has_marker_timed_out.swap(false, Ordering::Relaxed)
            && drain.marker_timeout_index.take() == Some(next_index)
        {
            drain.chain.flush_markers(&self.sink);
        } else if drain.marker_timeout_index.is_none() {
            drain.marker_timeout_index = Some(next_index);
            self.marker_timeout_job.schedule(&*self.backend, JobTiming::Delayed(MARKER_TIMEOUT));
        }
    }

    /// Whether a thread has a bias on the drain lock.
    pub fn is_biased(&self) -> bool {
        self.drain_lock.is_biased()
    }

    /// Ignores doorbells from now on. A handler that is running may finish.
    pub fn close(&self) {
        self.drain_lock.close();
    }

    /// Waits for running handlers, drops the chain and what has not reached hardware, and then
    /// calls `release`, which may free the rings. Only the first call does anything.
    ///
    /// One of the queue's own handlers cannot wait for itself, so there a worker does all this.
    pub fn destroy(self: &Arc<Self>, release: impl FnOnce() + Send + 'static) {
        if self.is_destroyed.swap(true, Ordering::Relaxed) {
            return;
        }
        self.drain_lock.close();
        let queue = Arc::clone(self);
        let tear_down = move || {
            // Refills continue meanwhile, since a handler may be waiting for what it wrote.
            queue.drain_lock.wait_until_closed_and_unlocked();
            queue.sink.stop();
            // SAFETY: the drain lock is closed and has no holder, and only one caller gets this
            // far.
            let mut chain =
                queue.drain_state.with_mut(|drain| std::mem::take(unsafe { &mut (*drain).chain }));
            queue.pending_updates.apply_to(&mut chain);
            drop(chain);
            queue.queue_services.shared_state.hardware_queues.remove(queue.raw_queue());
            release();
            if let Some(tracker) = queue.queue_services.tracker.get() {
                tracker.close(&queue.queue_services.shared_state.executor);
            }
            queue.teardown_latch.close();
        };
        match self.is_current_queue() {
            true => Job::from_fn_once(tear_down).schedule(&*self.backend, JobTiming::Immediate),
            false => tear_down(),
        }
    }

    /// Returns once [`Self::destroy`] has done its work, unless this thread is what that waits for.
    pub fn wait_until_released(&self) {
        if !self.is_current_queue() {
            self.teardown_latch.wait_until_closed_and_unlocked();
        }
    }

    fn is_current_queue(&self) -> bool {
        ptr::eq(get_current_queue().get().cast(), self)
    }
}
