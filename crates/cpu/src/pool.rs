//! Threads that spin, then park. A token has hundreds of barriers, too many to sleep through.

use std::cell::UnsafeCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::grid::{Grid, run};

/// Longer than the serial work between two operations, and shorter than most waits for the disk.
const SPIN: Duration = Duration::from_micros(300);

/// The deepest kernel takes under a third of this, unoptimised.
pub const STACK_BYTES: usize = 512 << 10;

/// Elements of light work that are worth a task of their own.
const TASK_ELEMENTS: usize = 16 << 10;

type Work<'a> = &'a (dyn Fn(usize) + Sync);

struct Shared {
    /// The work and its number of tasks. Written only while no task is unclaimed or running.
    job: UnsafeCell<(Work<'static>, usize)>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    parked: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
}

// SAFETY: `job` is read only by a thread that holds a claimed task, and written only when none does.
unsafe impl Sync for Shared {}

impl Shared {
    /// Runs tasks until none is unclaimed.
    fn help(&self) {
        let claim = |unclaimed: usize| unclaimed.checked_sub(1);
        while let Ok(left) =
            self.unclaimed.fetch_update(Ordering::Acquire, Ordering::Relaxed, claim)
        {
            // SAFETY: this task is unfinished, so `Pool::run` has not returned.
            let (work, tasks) = unsafe { *self.job.get() };
            if panic::catch_unwind(AssertUnwindSafe(|| work(tasks - left))).is_err() {
                self.panicked.store(true, Ordering::Relaxed);
            }
            self.unfinished.fetch_sub(1, Ordering::Release);
        }
    }

    fn serve(&self) {
        let called =
            || self.unclaimed.load(Ordering::SeqCst) > 0 || self.closed.load(Ordering::Relaxed);
        while !self.closed.load(Ordering::Relaxed) {
            self.help();
            if !spin_until(called) {
                self.parked.fetch_add(1, Ordering::SeqCst);
                if !called() {
                    thread::park();
                }
                self.parked.fetch_sub(1, Ordering::SeqCst);
            }
        }
    }
}

/// Whether `condition` came true within [`SPIN`].
fn spin_until(condition: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while start.elapsed() < SPIN {
        for _ in 0..64 {
            if condition() {
                return true;
            }
            std::hint::spin_loop();
        }
    }
    false
}

/// The calling thread is one of the pool's. Tasks go to whichever thread is free, so one that is
/// asleep or on a slow core holds nothing up.
pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl Pool {
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let shared = Arc::new(Shared {
            job: UnsafeCell::new((&|_| {}, 0)),
            unclaimed: AtomicUsize::new(0),
            unfinished: AtomicUsize::new(0),
            parked: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        });
        let mut pool = Self { shared, workers: Vec::new() };
        for _ in 1..threads {
            let shared = pool.shared.clone();
            let builder = thread::Builder::new().name("compute".into()).stack_size(STACK_BYTES);
            pool.workers.push(builder.spawn(move || shared.serve())?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `work` once with each number under `tasks`, and returns when all are done.
    pub fn run(&mut self, tasks: usize, work: impl Fn(usize) + Sync) {
        self.run_beside(tasks, work, || {});
    }

    /// The same, but the calling thread first does `errand` while the others start.
    pub fn run_beside(&mut self, tasks: usize, work: impl Fn(usize) + Sync, errand: impl FnOnce()) {
        if tasks <= 1 || self.workers.is_empty() {
            errand();
            return (0..tasks).for_each(work);
        }
        let shared = &*self.shared;
        // SAFETY: the last job is finished, so nobody reads `job`. `work` outlives its use, because
        // this function waits for every task, even if one of them or the errand panics.
        unsafe { *shared.job.get() = (std::mem::transmute::<Work, Work<'static>>(&work), tasks) };
        shared.unfinished.store(tasks, Ordering::Relaxed);
        shared.unclaimed.store(tasks, Ordering::SeqCst);
        if shared.parked.load(Ordering::SeqCst) > 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
        let errand = panic::catch_unwind(AssertUnwindSafe(errand));
        shared.help();
        let finished = || shared.unfinished.load(Ordering::Acquire) == 0;
        if !spin_until(finished) {
            // The last task's thread may be waiting for this core.
            while !finished() {
                thread::yield_now();
            }
        }
        let panicked = shared.panicked.swap(false, Ordering::Relaxed);
        assert!(errand.is_ok() && !panicked, "a compute task panicked");
    }

    /// Calls `work` with the number and the contents of each row, which stands for about
    /// `row_elements` of light work.
    pub fn for_each_row<T: Send>(
        &mut self,
        grid: Grid<T>,
        row_elements: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let size = TASK_ELEMENTS.div_ceil(row_elements.max(1));
        self.run(grid.rows().div_ceil(size), |task| {
            let rows = run(task, size, grid.rows());
            // SAFETY: each task has its own run of rows.
            let mut band = unsafe { grid.band(rows.clone()) };
            rows.enumerate().for_each(|(within, row)| work(row, band.row(within)));
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, Ordering::SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_whether_the_workers_spin_or_sleep() {
        let mut pool = Pool::new(4).unwrap();
        for round in 0..500 {
            let runs: Vec<_> = (0..round % 37).map(|_| AtomicUsize::new(0)).collect();
            pool.run(runs.len(), |task| _ = runs[task].fetch_add(1, Ordering::Relaxed));
            assert!(runs.iter().all(|count| count.load(Ordering::Relaxed) == 1));
            if round % 100 == 0 {
                thread::sleep(3 * SPIN);
            }
        }
    }

    #[test]
    #[should_panic(expected = "a compute task panicked")]
    fn a_panic_in_a_task_reaches_the_caller() {
        Pool::new(3).unwrap().run(64, |task| assert_ne!(task, 40));
    }
}
