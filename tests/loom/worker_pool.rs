//! Loom models of jobs and of the threads that run them under ROCr. Loom has no time, so each job
//! is due at once and counts as blocked at once.

use std::sync::Arc;

use aqlhook::backend::{Job, JobTiming};
use aqlhook::executor::WorkerPool;
use aqlhook_test_support::loom_models::*;
use loom::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use loom::sync::mpsc;
use loom::thread;

fn schedule_job(workers: &Arc<WorkerPool>, job: &Arc<Job>) {
    job.schedule_with(|job| workers.enqueue(job, JobTiming::Immediate));
}

/// Returns a job that runs `work`, and a receiver that gets one message per run.
fn create_notifying_job(work: impl Fn() + Send + Sync + 'static) -> (Arc<Job>, mpsc::Receiver<()>) {
    let (sender, receiver) = mpsc::channel();
    let sender = std::sync::Mutex::new(sender);
    let job = Job::new(move || {
        work();
        let sender = sender.lock().unwrap().clone();
        sender.send(()).unwrap();
    });
    (job, receiver)
}

#[test]
fn job_run_observes_writes_before_its_request() {
    explore_schedules(4, || {
        let (requested, seen) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicU64::new(0)));
        let in_job = (Arc::clone(&requested), Arc::clone(&seen));
        let job = Job::new(move || _ = in_job.1.fetch_max(in_job.0.load(Relaxed), Relaxed));
        let mut runner = None;
        job.schedule_with(|job| runner = Some(thread::spawn(move || job.run())));
        requested.store(1, Relaxed);
        job.schedule_with(|job| job.run());
        runner.unwrap().join().unwrap();
        assert_eq!(seen.load(Relaxed), 1);
    });
}

#[test]
fn blocked_job_does_not_delay_other_jobs() {
    explore_schedules(3, || {
        let workers = Arc::new(WorkerPool::default());
        let (second, has_run) = create_notifying_job(|| {});
        let has_run = std::sync::Mutex::new(has_run);
        let (first, is_done) =
            create_notifying_job(move || has_run.lock().unwrap().recv().unwrap());
        schedule_job(&workers, &first);
        schedule_job(&workers, &second);
        is_done.recv().unwrap();
        workers.stop();
    });
}

#[test]
fn job_runs_while_workers_go_idle_and_exit() {
    explore_schedules(2, || {
        let workers = Arc::new(WorkerPool::default());
        let [first, second, third] = [(); 3].map(|()| create_notifying_job(|| {}));
        schedule_job(&workers, &first.0);
        schedule_job(&workers, &second.0);
        [first.1, second.1].iter().for_each(|has_run| has_run.recv().unwrap());
        schedule_job(&workers, &third.0);
        third.1.recv().unwrap();
        workers.stop();
    });
}

#[test]
fn stop_waits_for_a_job_that_has_started() {
    explore_schedules(4, || {
        let (workers, data) =
            (Arc::new(WorkerPool::default()), Arc::new(RaceCheckedCounter::default()));
        let in_job = Arc::clone(&data);
        schedule_job(&workers, &Job::new(move || _ = in_job.add(1)));
        workers.stop();
        data.add(0);
    });
}

#[test]
fn job_dropped_by_stop_can_be_rescheduled() {
    explore_schedules(2, || {
        let (workers, is_late) =
            (Arc::new(WorkerPool::default()), Arc::new(AtomicBool::new(false)));
        let ((notifying_job, has_run), in_job) =
            (create_notifying_job(|| {}), Arc::clone(&is_late));
        let job = Job::new(move || {
            if in_job.load(Relaxed) {
                notifying_job.run();
            }
        });
        let other = (Arc::clone(&workers), Arc::clone(&job));
        let requester = thread::spawn(move || schedule_job(&other.0, &other.1));
        workers.stop();
        requester.join().unwrap();
        workers.stop();

        is_late.store(true, Relaxed);
        schedule_job(&workers, &job);
        has_run.recv().unwrap();
        workers.stop();
    });
}
