//! Worker threads that pick up a job within a microsecond while a run lasts, and sleep between runs.
//!
//! A model is hundreds of short steps, each of which ends in a barrier, so a general work-stealing
//! pool would spend more time waking threads than computing. Here each thread starts on its own
//! share of the tasks, which keeps its rows in its own cache from step to step, and then helps with
//! the others' shares. The caller works too, and never waits for a thread that has not yet joined.

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::memory::Workspace;
use crate::fork;

/// How long a worker looks for the next job before it sleeps.
const PATIENCE: Duration = Duration::from_micros(500);

/// `Shared::state` holds the job's number, this flag, and the count of workers inside the job.
const OPEN: u64 = 1 << 31;
const INSIDE: u64 = OPEN - 1;
const NEXT_JOB: u64 = 1 << 32;

type Work<'a> = dyn Fn(usize, &mut Workspace) + Sync + 'a;

/// One thread's tasks, on a cache line of their own.
#[derive(Default)]
#[repr(align(128))]
struct Share {
    /// How many tasks there are, and how many threads have asked for.
    count: AtomicUsize,
    claimed: AtomicUsize,
    /// Its own thread takes tasks from the start and others from the end, so that neighbours stay together.
    start: AtomicUsize,
    end: AtomicUsize,
    asleep: AtomicBool,
}

struct Shared {
    state: AtomicU64,
    /// Written only while the job is closed and empty; read only by workers inside it.
    work: UnsafeCell<Option<&'static Work<'static>>>,
    shares: Box<[Share]>,
    panicked: AtomicBool,
    stopping: AtomicBool,
}

// SAFETY: `state` orders every access to `work`, as its comment says.
unsafe impl Sync for Shared {}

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
            state: AtomicU64::new(0),
            work: UnsafeCell::new(None),
            shares: (0..threads).map(|_| Share::default()).collect(),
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
        let workers = (tasks > 1 && self.threads() > 1).then(|| self.workers.try_lock().ok());
        let Some(mut workers) = workers.flatten() else {
            return (0..tasks).for_each(|task| work(task, workspace));
        };
        self.start(&mut workers);
        let shared = &*self.shared;
        for (thread, share) in shared.shares.iter().enumerate() {
            let [start, end] =
                [thread, thread + 1].map(|cut| (tasks * cut).div_ceil(self.threads()));
            share.count.store(end - start, Relaxed);
            share.claimed.store(0, Relaxed);
            share.start.store(start, Relaxed);
            share.end.store(end, Relaxed);
        }
        // SAFETY: no worker is inside a job now, and none is once this function ends, even by a
        // panic, so the reference does not outlive `work`.
        unsafe {
            *shared.work.get() = Some(std::mem::transmute::<&Work<'_>, &Work<'static>>(work))
        };
        shared.state.fetch_add(NEXT_JOB | OPEN, SeqCst);
        for (worker, share) in workers.iter().zip(&shared.shares[1..]) {
            if share.asleep.load(SeqCst) {
                worker.thread().unpark();
            }
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| shared.drain(0, workspace, work)));
        shared.state.fetch_and(!OPEN, SeqCst);
        let mut spins = 0;
        while shared.state.load(SeqCst) & INSIDE != 0 {
            relax(&mut spins);
        }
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
    fn drain(&self, thread: usize, workspace: &mut Workspace, work: &Work<'_>) {
        let (before, from_own) = self.shares.split_at(thread);
        for (position, share) in from_own.iter().chain(before).enumerate() {
            let (count, mut own) = (share.count.load(Relaxed), share.start.load(Relaxed)..);
            while share.claimed.load(Relaxed) < count && share.claimed.fetch_add(1, Relaxed) < count
            {
                let own = own.next().filter(|_| position == 0);
                work(own.unwrap_or_else(|| share.end.fetch_sub(1, Relaxed) - 1), workspace);
            }
        }
    }

    fn serve(&self, thread: usize) {
        let mut workspace = Workspace::default();
        let mut last_job = 0;
        while let Some(job) = self.enter(thread, last_job) {
            last_job = job;
            // SAFETY: this thread is inside the job, so `work` is set and stays as it is.
            if let Some(work) = unsafe { *self.work.get() } {
                let drain = AssertUnwindSafe(|| self.drain(thread, &mut workspace, work));
                if catch_unwind(drain).is_err() {
                    self.panicked.store(true, Relaxed);
                }
            }
            self.state.fetch_sub(1, SeqCst);
        }
    }

    /// Waits to get inside a job other than `last_job`, and gives its number.
    fn enter(&self, thread: usize, last_job: u64) -> Option<u64> {
        let is_new = |state: u64| state & OPEN != 0 && state / NEXT_JOB != last_job;
        let (mut since, mut spins) = (Instant::now(), 0);
        while !self.stopping.load(SeqCst) {
            let entry = |state| is_new(state).then_some(state + 1);
            if let Ok(state) = self.state.fetch_update(SeqCst, SeqCst, entry) {
                return Some(state / NEXT_JOB);
            }
            if relax(&mut spins) && since.elapsed() > PATIENCE {
                self.shares[thread].asleep.store(true, SeqCst);
                if !is_new(self.state.load(SeqCst)) {
                    thread::park();
                }
                self.shares[thread].asleep.store(false, SeqCst);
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
            while !pool.shared.shares[1].asleep.load(SeqCst) {
                thread::sleep(PATIENCE);
            }
        }
    }
}
