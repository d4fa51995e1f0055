//! Worker threads that pick up a job within a microsecond while a run lasts, and sleep between runs.
//!
//! A model is hundreds of short steps, each of which ends in a barrier, so a general work-stealing
//! pool would spend more time waking threads than computing. Here each thread starts on its own
//! share of the tasks, which keeps its rows in its own cache from step to step, and then helps with
//! the others' shares. The caller works too, and never waits for a thread that has not yet joined.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::memory::Workspace;
use crate::fork;

/// How long a worker looks for the next job before it sleeps.
const PATIENCE: Duration = Duration::from_micros(500);

/// `Job::state` goes up by one as each job opens and as it closes, so it has this bit in between.
const OPEN: u64 = 1;

/// `Share::taken` counts from each end. So that neither count overflows, a job has at most `MOST_TASKS`.
const FROM_END: u64 = 1 << 32;
const MOST_TASKS: usize = 1 << 31;

type Work<'a> = dyn Fn(usize, &mut Workspace) + Sync + 'a;

/// One of `count` nearly equal parts of `0..length`, cut at multiples of `unit`.
pub fn part(length: usize, unit: usize, position: usize, count: usize) -> Range<usize> {
    let cut = |position: usize| (length.div_ceil(unit) * position / count * unit).min(length);
    cut(position)..cut(position + 1)
}

/// One thread's tasks, on a cache line of their own. No line is written by all threads.
#[derive(Default)]
#[repr(align(128))]
struct Share {
    /// Its own thread takes tasks from the start and others from the end, so that neighbours stay together.
    taken: AtomicU64,
    is_inside: AtomicBool,
}

#[repr(align(128))]
struct Job {
    state: AtomicU64,
    /// With the number of tasks. Written only while the job is closed and empty; read only by workers inside it.
    work: UnsafeCell<Option<(usize, &'static Work<'static>)>>,
}

// SAFETY: `state` and `Share::is_inside` order every access to `work`, as its comment says.
unsafe impl Sync for Job {}

struct Shared {
    job: Job,
    shares: Box<[Share]>,
    asleep: Box<[AtomicBool]>,
    panicked: AtomicBool,
    stopping: AtomicBool,
}

pub struct Pool {
    shared: Arc<Shared>,
    /// Started by the first job that can use them. The lock gives them to one caller at a time.
    workers: Mutex<Vec<JoinHandle<()>>>,
    /// The [`fork::generation`] that the workers belong to.
    generation: AtomicUsize,
}

impl Pool {
    pub fn new(threads: usize) -> Self {
        let shared = Shared {
            job: Job { state: AtomicU64::new(0), work: UnsafeCell::new(None) },
            shares: (0..threads).map(|_| Share::default()).collect(),
            asleep: (0..threads).map(|_| AtomicBool::new(false)).collect(),
            panicked: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
        };
        Self {
            shared: Arc::new(shared),
            workers: Mutex::default(),
            generation: fork::generation().into(),
        }
    }

    /// The number of threads, the caller's included.
    pub fn threads(&self) -> usize {
        self.shared.shares.len()
    }

    /// Calls `work` once for each of `0..tasks`. While another caller has the workers, this one
    /// does all its tasks itself.
    pub fn run(&self, tasks: usize, workspace: &mut Workspace, work: &Work<'_>) {
        let is_shared = (2..=MOST_TASKS).contains(&tasks) && self.threads() > 1;
        let workers = is_shared.then(|| self.workers.try_lock().ok());
        let Some(mut workers) = workers.flatten() else {
            return (0..tasks).for_each(|task| work(task, workspace));
        };
        self.start(&mut workers);
        let shared = &*self.shared;
        // SAFETY: no worker is inside a job now, and none is once this function ends, even by a
        // panic, so the reference does not outlive `work`.
        unsafe {
            let work = std::mem::transmute::<&Work<'_>, &Work<'static>>(work);
            *shared.job.work.get() = Some((tasks, work));
        }
        shared.job.state.fetch_add(1, SeqCst);
        for (worker, asleep) in workers.iter().zip(&shared.asleep[1..]) {
            if asleep.load(SeqCst) {
                worker.thread().unpark();
            }
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| shared.drain(0, tasks, workspace, work)));
        shared.job.state.fetch_add(1, SeqCst);
        let mut spins = 0;
        while shared.shares.iter().any(|share| share.is_inside.load(SeqCst)) {
            relax(&mut spins);
        }
        shared.shares.iter().for_each(|share| share.taken.store(0, Relaxed));
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(!shared.panicked.load(Relaxed), "a worker thread panicked");
    }

    /// Where the system refuses a thread, the others take its share.
    fn start(&self, workers: &mut Vec<JoinHandle<()>>) {
        self.forget_inherited(workers);
        while workers.len() + 1 < self.threads() {
            let (shared, number) = (self.shared.clone(), workers.len() + 1);
            let builder = thread::Builder::new().name(format!("hipwright-{number}"));
            let Ok(worker) = builder.spawn(move || shared.serve(number)) else { return };
            workers.push(worker);
        }
    }

    /// A fork copies the workers' handles, but not their threads.
    fn forget_inherited(&self, workers: &mut Vec<JoinHandle<()>>) {
        let generation = fork::generation();
        if self.generation.load(Relaxed) != generation {
            self.generation.store(generation, Relaxed);
            std::mem::forget(std::mem::take(workers));
            self.shared.shares.iter().for_each(|share| share.is_inside.store(false, SeqCst));
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stopping.store(true, SeqCst);
        let mut workers = self.workers.get_mut().map(std::mem::take).unwrap_or_default();
        self.forget_inherited(&mut workers);
        for worker in workers {
            worker.thread().unpark();
            // A worker's panic was reported by the job in which it happened.
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn drain(&self, thread: usize, tasks: usize, workspace: &mut Workspace, work: &Work<'_>) {
        let threads = self.shares.len();
        for owner in (thread..threads).chain(0..thread) {
            let [start, end] = [owner, owner + 1].map(|cut| (tasks * cut).div_ceil(threads));
            let taken = &self.shares[owner].taken;
            let left = |taken: u64| {
                start + (taken % FROM_END) as usize..end.saturating_sub((taken / FROM_END) as usize)
            };
            while start < end && !left(taken.load(Relaxed)).is_empty() {
                let task = match owner == thread {
                    true => left(taken.fetch_add(1, Relaxed)).next(),
                    false => left(taken.fetch_add(FROM_END, Relaxed)).next_back(),
                };
                task.into_iter().for_each(|task| work(task, workspace));
            }
        }
    }

    fn serve(&self, thread: usize) {
        let (mut workspace, is_inside) = (Workspace::default(), &self.shares[thread].is_inside);
        let mut last_job = 0;
        while let Some(job) = self.wait(thread, last_job) {
            last_job = job;
            // Either the caller sees this, or this thread sees that the job has closed.
            is_inside.store(true, SeqCst);
            if self.job.state.load(SeqCst) == job
                // SAFETY: this thread is inside the job, so `work` is set and stays as it is.
                && let Some((tasks, work)) = unsafe { *self.job.work.get() }
            {
                let drain = AssertUnwindSafe(|| self.drain(thread, tasks, &mut workspace, work));
                if catch_unwind(drain).is_err() {
                    self.panicked.store(true, Relaxed);
                }
            }
            is_inside.store(false, Release);
        }
    }

    /// Waits for a job other than `last_job` to open, and gives its state.
    fn wait(&self, thread: usize, last_job: u64) -> Option<u64> {
        let new_job = || {
            Some(self.job.state.load(SeqCst))
                .filter(|&state| state & OPEN != 0 && state != last_job)
        };
        let (mut since, mut spins) = (Instant::now(), 0);
        while !self.stopping.load(SeqCst) {
            if let Some(job) = new_job() {
                return Some(job);
            }
            if relax(&mut spins) && since.elapsed() > PATIENCE {
                self.asleep[thread].store(true, SeqCst);
                if new_job().is_none() {
                    thread::park();
                }
                self.asleep[thread].store(false, SeqCst);
                since = Instant::now();
            }
        }
        None
    }
}

/// Pauses a waiting loop. Now and then it offers the core to another thread, and says so.
fn relax(spins: &mut u32) -> bool {
    *spins = spins.wrapping_add(1);
    let yields = spins.is_multiple_of(512);
    if yields {
        thread::yield_now();
    } else {
        std::hint::spin_loop();
    }
    yields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_even_with_several_callers() {
        let pool = Pool::new(3);
        let call = || {
            for tasks in 0..60 {
                let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                pool.run(tasks, &mut Workspace::default(), &|task, _| {
                    runs[task].fetch_add(1, Relaxed);
                });
                assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
            }
        };
        thread::scope(|scope| {
            scope.spawn(call);
            call();
        });
    }

    #[test]
    fn idle_workers_go_to_sleep_and_wake_for_the_next_job() {
        let pool = Pool::new(2);
        for _ in 0..2 {
            // Neither task ends until both have begun, which takes both threads.
            let both = std::sync::Barrier::new(2);
            pool.run(2, &mut Workspace::default(), &|_, _| {
                both.wait();
            });
            while !pool.shared.asleep[1].load(SeqCst) {
                thread::sleep(PATIENCE);
            }
        }
    }
}
