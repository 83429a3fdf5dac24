//! Schedules a job, from ROCr's async thread, when the GPU changes a watched signal.
//!
//! A dedicated thread would need `hsa_amd_signal_wait_any`, which in the runtimes from early 2025
//! to July 2026 overflows a heap block whenever a signal other than the first ends the wait.
//!
//! HIP runs the application's callbacks on the async thread, and a callback may wait for a queue.
//! So backlogs and completions do not depend on that thread: a timer also polls both.
//!
//! `cancel_watch` clears the job and then changes the signal. The handler resets the signal and
//! then reads the job, so either the current handler call finds no job, or another call follows.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use aqlhook::aql::{Condition, Signal};
use aqlhook::backend::{Backend, IDLE_SIGNAL_VALUE, Job, JobTiming, SignalCell};
use aqlhook::sync::Mutex;

use crate::api::entries::{SIGNAL_ASYNC_HANDLER, SIGNAL_CREATE, SIGNAL_DESTROY, STORE_RELEASE};
use crate::api::types::Status;

/// How long `hsa_shut_down` waits for the async thread to release the watched signals.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

/// An interrupt signal whose initial value is [`IDLE_SIGNAL_VALUE`].
pub(crate) struct OwnedSignal(Signal);

impl OwnedSignal {
    pub fn new() -> Result<Arc<Self>, Status> {
        let mut signal = Signal::NONE;
        // SAFETY: the consumer list is empty, and `signal` is valid for writes.
        unsafe { SIGNAL_CREATE.next()(IDLE_SIGNAL_VALUE, 0, ptr::null(), &mut signal) }.ok()?;
        Ok(Arc::new(Self(signal)))
    }

    pub fn handle(&self) -> Signal {
        self.0
    }
}

impl Drop for OwnedSignal {
    fn drop(&mut self) {
        // SAFETY: `self` owns the signal, and this is its last use.
        let _ = unsafe { SIGNAL_DESTROY.next()(self.0) };
    }
}

/// The async handler owns one `Arc` reference, from its registration until it finds no job.
struct SignalWatch {
    signal: Arc<OwnedSignal>,
    job: Mutex<Option<Arc<Job>>>,
    backend: Arc<dyn Backend>,
    _liveness_sender: mpsc::Sender<()>,
}

pub(crate) struct SignalWatcher {
    backend: Arc<dyn Backend>,
    watches: Mutex<Vec<Arc<SignalWatch>>>,
    /// Carries no message: the channel disconnects when the last watch is dropped.
    liveness_channel: Option<(mpsc::Sender<()>, mpsc::Receiver<()>)>,
}

impl SignalWatcher {
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        Self { backend, watches: Mutex::default(), liveness_channel: Some(mpsc::channel()) }
    }

    pub fn add_watches(&self, watches: impl IntoIterator<Item = (Arc<OwnedSignal>, Arc<Job>)>) {
        let Some((liveness_sender, _)) = &self.liveness_channel else { return };
        for (signal, job) in watches {
            let handle = signal.handle();
            let watch = Arc::new(SignalWatch {
                signal,
                job: Mutex::new(Some(job)),
                backend: Arc::clone(&self.backend),
                _liveness_sender: liveness_sender.clone(),
            });
            let data = Arc::into_raw(Arc::clone(&watch)).cast_mut().cast();
            // SAFETY: `data` is the `Arc` reference that `on_signal_changed` expects. ROCr rejects
            // only a signal that it did not create.
            let _ = unsafe {
                SIGNAL_ASYNC_HANDLER.next()(
                    handle,
                    Condition::NE,
                    IDLE_SIGNAL_VALUE,
                    Some(on_signal_changed),
                    data,
                )
            };
            self.watches.lock().push(watch);
        }
    }

    /// Cancels the watches of `signals`. Each signal stays alive until its handler has run once
    /// more.
    pub fn remove_watches(&self, signals: &[Signal]) {
        let should_remove = |watch: &mut Arc<SignalWatch>| signals.contains(&watch.signal.handle());
        self.watches.lock().extract_if(.., should_remove).for_each(cancel_watch);
    }
}

impl Drop for SignalWatcher {
    fn drop(&mut self) {
        self.watches.lock().drain(..).for_each(cancel_watch);
        if let Some((liveness_sender, liveness_receiver)) = self.liveness_channel.take() {
            drop(liveness_sender);
            let _ = liveness_receiver.recv_timeout(SHUTDOWN_TIMEOUT);
        }
    }
}

fn cancel_watch(watch: Arc<SignalWatch>) {
    *watch.job.lock() = None;
    // SAFETY: `watch` keeps the signal alive.
    unsafe { STORE_RELEASE.next()(watch.signal.handle(), 0) };
}

/// Returns true to stay registered with ROCr.
unsafe extern "C-unwind" fn on_signal_changed(_: i64, data: *mut c_void) -> bool {
    // SAFETY: `data` is the `Arc` reference from `add_watches`, which keeps the signal alive. Only
    // the last call releases it.
    unsafe {
        let watch = &*data.cast::<SignalWatch>();
        SignalCell::from_handle(watch.signal.handle()).reset_to_idle();
        let job = watch.job.lock().clone();
        match &job {
            Some(job) => job.schedule(&*watch.backend, JobTiming::Immediate),
            None => Arc::decrement_strong_count(data.cast::<SignalWatch>()),
        }
        job.is_some()
    }
}
