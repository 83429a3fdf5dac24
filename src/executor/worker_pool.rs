//! The threads that run jobs. There is one for each job that blocks, plus two.

use std::collections::VecDeque;
use std::sync::Arc;
#[cfg(not(aqlhook_loom))]
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, mem, ptr};

#[cfg(aqlhook_loom)]
use loom::thread::{self, JoinHandle};

use crate::backend::{Job, JobTiming};
use crate::sync::{Condvar, Mutex, MutexGuard, ignore_poison};

/// A job that has run this long counts as blocked, and the next one starts beside it. Loom has no
/// time, and few threads.
const BLOCKED_JOB_THRESHOLD: Duration =
    Duration::from_millis(if cfg!(aqlhook_loom) { 0 } else { 1 });
const MAX_IDLE_THREADS: usize = if cfg!(aqlhook_loom) { 1 } else { 2 };
/// The kernel's timer slack would double a shorter sleep.
const MIN_SLEEP_DURATION: Duration = Duration::from_micros(if cfg!(aqlhook_loom) { 0 } else { 40 });

#[derive(Default)]
pub struct WorkerPool {
    state: Mutex<WorkerPoolState>,
    state_changed: Condvar,
}

#[derive(Default)]
struct WorkerPoolState {
    /// Sorted by when each is due.
    jobs: VecDeque<(Instant, Arc<Job>)>,
    /// When the newest job started, if it is still running.
    latest_job_start: Option<Instant>,
    idle_count: usize,
    threads: Vec<JoinHandle<()>>,
    is_stopped: bool,
}

impl WorkerPool {
    /// Starts a thread unless there is one, so that a lack of threads is an error here instead of a
    /// queue that stalls later. It does not wait for the thread to run.
    pub fn start(self: &Arc<Self>) -> io::Result<()> {
        let mut state = self.state.lock();
        if state.threads.is_empty() { self.spawn_worker(&mut state) } else { Ok(()) }
    }

    pub fn enqueue(self: &Arc<Self>, job: Arc<Job>, timing: JobTiming) {
        let mut state = self.state.lock();
        if state.is_stopped {
            return job.cancel();
        }
        let due = match timing {
            JobTiming::Immediate => Instant::now(),
            JobTiming::Poll(delay) | JobTiming::Delayed(delay) => Instant::now() + delay,
        };
        let index = state.jobs.partition_point(|(other, _)| *other <= due);
        state.jobs.insert(index, (due, job));
        self.ensure_idle_worker(&mut state);
        drop(state);
        if index == 0 {
            self.state_changed.notify_one();
        }
    }

    /// Drops the jobs that have not started, and ends the threads once theirs are done. Later jobs
    /// start new threads.
    pub fn stop(&self) {
        let mut state = self.state.lock();
        state.is_stopped = true;
        let (jobs, threads) = (mem::take(&mut state.jobs), mem::take(&mut state.threads));
        drop(state);
        jobs.into_iter().for_each(|(_, job)| job.cancel());
        self.state_changed.notify_all();
        for worker in threads {
            if worker.thread().id() != thread::current().id() {
                // A job's panic has been printed already.
                let _ = worker.join();
            }
        }
        self.state.lock().is_stopped = false;
    }

    fn ensure_idle_worker(self: &Arc<Self>, state: &mut WorkerPoolState) {
        if state.idle_count == 0
            && let Err(error) = self.spawn_worker(state)
        {
            tracing::error!("cannot start a worker thread: {error}");
        }
    }

    fn spawn_worker(self: &Arc<Self>, state: &mut WorkerPoolState) -> io::Result<()> {
        #[cfg(not(aqlhook_loom))]
        state.threads.retain(|worker| !worker.is_finished());
        let pool = Arc::clone(self);
        state.threads.push(spawn_thread("aqlhook-worker", move || pool.run_worker())?);
        state.idle_count += 1;
        Ok(())
    }

    fn run_worker(self: &Arc<Self>) {
        let mut state = self.state.lock();
        while !state.is_stopped {
            let now = Instant::now();
            let blocked_deadline =
                state.latest_job_start.map_or(now, |start| start + BLOCKED_JOB_THRESHOLD);
            let next_start = state.jobs.front().map(|(due, _)| blocked_deadline.max(*due));
            state = match next_start {
                Some(start) if start <= now => self.run_next_job(state, now),
                _ if state.idle_count > MAX_IDLE_THREADS => break,
                Some(start)
                    if start - now < MIN_SLEEP_DURATION && state.latest_job_start.is_none() =>
                {
                    drop(state);
                    thread::yield_now();
                    self.state.lock()
                }
                Some(start) => ignore_poison(self.state_changed.wait_timeout(state, start - now)).0,
                None => ignore_poison(self.state_changed.wait(state)),
            };
        }
        state.idle_count -= 1;
        // Another thread has to wait for the start time of the next job.
        self.state_changed.notify_one();
    }

    fn run_next_job<'a>(
        self: &'a Arc<Self>,
        mut state: MutexGuard<'a, WorkerPoolState>,
        now: Instant,
    ) -> MutexGuard<'a, WorkerPoolState> {
        let (_, job) = state.jobs.pop_front().expect("the caller saw a job");
        state.latest_job_start = Some(now);
        state.idle_count -= 1;
        if !state.jobs.is_empty() {
            self.ensure_idle_worker(&mut state);
            self.state_changed.notify_one();
        }
        drop(state);
        job.run();
        drop(job);

        let mut state = self.state.lock();
        state.idle_count += 1;
        state.latest_job_start.take_if(|start| *start == now);
        state
    }
}

/// Starts a thread on which none of the application's signal handlers can run.
pub fn spawn_thread(
    name: &str,
    function: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    // Handlers written for ROCr's threads expect the usual stack of a C program.
    let builder = thread::Builder::new().name(name.into()).stack_size(8 << 20);
    // SAFETY: a zeroed `sigset_t` is valid, and the calls touch only these two sets and this
    // thread's mask, which the new thread inherits.
    unsafe {
        let (mut blocked, mut previous) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut blocked);
        // A fault must still reach the application's crash handler.
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL] {
            libc::sigdelset(&mut blocked, fault);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &blocked, &mut previous);
        let spawned = builder.spawn(function);
        libc::pthread_sigmask(libc::SIG_SETMASK, &previous, ptr::null_mut());
        spawned
    }
}

#[cfg(all(test, not(aqlhook_loom)))]
mod tests {
    use std::sync::{Barrier, mpsc};

    use super::*;

    #[test]
    fn blocked_jobs_do_not_delay_other_jobs() {
        let pool = Arc::new(WorkerPool::default());
        let all_running = Arc::new(Barrier::new(9));
        let (sender, receiver) = mpsc::channel();
        for number in 0..8 {
            let (all_running, sender) = (Arc::clone(&all_running), sender.clone());
            let job = Job::new(move || {
                all_running.wait();
                sender.send(number).unwrap();
            });
            pool.enqueue(job, JobTiming::Immediate);
        }
        all_running.wait();
        assert_eq!(receiver.iter().take(8).sum::<u32>(), 28);
        pool.stop();
    }

    #[test]
    fn due_job_runs_before_delayed_job() {
        let pool = Arc::new(WorkerPool::default());
        let (sender, receiver) = mpsc::channel();
        for (name, delay) in [("tomorrow", 86_400), ("now", 0)] {
            let sender = sender.clone();
            pool.enqueue(
                Job::new(move || sender.send(name).unwrap()),
                JobTiming::Delayed(Duration::from_secs(delay)),
            );
        }
        drop(sender);
        assert_eq!(receiver.recv(), Ok("now"));
        pool.stop();
        assert_eq!(receiver.recv().ok(), None);
    }
}
