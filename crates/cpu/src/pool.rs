//! Threads that spin, then park. A token has hundreds of barriers, too many to sleep through.
//!
//! Each thread is dealt a run of adjacent tasks, so what one task prefetches is what the next one
//! reads, and threads do not compete for one counter. One that finishes early steals from the others.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering, fence};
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

/// Alone in a pair of cache lines, which processors fetch together.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

/// One thread's unclaimed tasks: the first in the low half, and their end in the high half.
#[derive(Default)]
struct Queue(Padded<AtomicU64>);

impl Queue {
    fn pack(tasks: Range<usize>) -> u64 {
        tasks.start as u64 | (tasks.end as u64) << 32
    }

    fn unpack(bits: u64) -> Range<usize> {
        bits as u32 as usize..(bits >> 32) as usize
    }

    fn fill(&self, tasks: Range<usize>) {
        self.0.0.store(Self::pack(tasks), Ordering::Release);
    }

    fn is_empty(&self) -> bool {
        Self::unpack(self.0.0.load(Ordering::SeqCst)).is_empty()
    }

    /// `split` divides the tasks into those to take and those to leave.
    fn claim(&self, split: impl Fn(Range<usize>) -> [Range<usize>; 2]) -> Option<Range<usize>> {
        let leave = |bits| {
            let tasks = Self::unpack(bits);
            (!tasks.is_empty()).then(|| split(tasks)).map(|[_, left]| Self::pack(left))
        };
        let bits = self.0.0.fetch_update(Ordering::Acquire, Ordering::Relaxed, leave).ok()?;
        let [taken, _] = split(Self::unpack(bits));
        Some(taken)
    }

    fn pop(&self) -> Option<Range<usize>> {
        self.claim(|Range { start, end }| [start..start + 1, start + 1..end])
    }

    /// Takes one of so many `parts` from the end, away from what the owner is prefetching.
    fn steal(&self, parts: usize) -> Option<Range<usize>> {
        self.claim(|Range { start, end }| {
            let middle = end - (end - start).div_ceil(parts);
            [middle..end, start..middle]
        })
    }
}

struct Shared {
    /// Written only while no task is unclaimed or running.
    work: Padded<UnsafeCell<Work<'static>>>,
    queues: Box<[Queue]>,
    unfinished: Padded<AtomicUsize>,
    parked: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
}

// SAFETY: `work` is read only by a thread that holds a claimed task, and written only when none does.
unsafe impl Sync for Shared {}

impl Shared {
    /// Runs a thread's own tasks, and then the others', until none is unclaimed.
    fn help(&self, thread: usize) {
        self.drain(|| self.queues[thread].pop());
        for queue in self.queues[thread + 1..].iter().chain(&self.queues[..thread]) {
            self.drain(|| queue.steal(self.queues.len()));
        }
    }

    fn drain(&self, claim: impl FnMut() -> Option<Range<usize>>) {
        let mut finished = 0;
        for task in std::iter::from_fn(claim).flatten() {
            // SAFETY: this task is unfinished, so `Pool::run` has not returned.
            let work = unsafe { *self.work.0.get() };
            if panic::catch_unwind(AssertUnwindSafe(|| work(task))).is_err() {
                self.panicked.store(true, Ordering::Relaxed);
            }
            finished += 1;
        }
        if finished > 0 {
            self.unfinished.0.fetch_sub(finished, Ordering::Release);
        }
    }

    fn serve(&self, thread: usize) {
        let called = || !self.queues[thread].is_empty() || self.closed.load(Ordering::Relaxed);
        while !self.closed.load(Ordering::Relaxed) {
            self.help(thread);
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

/// The calling thread is one of the pool's. Any thread can take any task, so one that is asleep or
/// on a slow core holds nothing up.
pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl Pool {
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let shared = Arc::new(Shared {
            work: Padded(UnsafeCell::new(&|_| {})),
            queues: (0..threads).map(|_| Queue::default()).collect(),
            unfinished: Padded::default(),
            parked: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        });
        let mut pool = Self { shared, workers: Vec::new() };
        for thread in 1..threads {
            let shared = pool.shared.clone();
            let builder = thread::Builder::new().name("compute".into()).stack_size(STACK_BYTES);
            pool.workers.push(builder.spawn(move || shared.serve(thread))?);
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
        assert!(u32::try_from(tasks).is_ok());
        let (shared, threads) = (&*self.shared, self.threads());
        // SAFETY: the last tasks are finished, so nobody reads this. `work` outlives its use, because
        // this function waits for every task, even if one of them or the errand panics.
        unsafe { *shared.work.0.get() = std::mem::transmute::<Work, Work<'static>>(&work) };
        shared.unfinished.0.store(tasks, Ordering::Relaxed);
        let first = |thread: usize| (thread * tasks).div_ceil(threads);
        for (thread, queue) in shared.queues.iter().enumerate() {
            queue.fill(first(thread)..first(thread + 1));
        }
        // A worker that is about to park either sees its tasks, or is counted here.
        fence(Ordering::SeqCst);
        if shared.parked.load(Ordering::SeqCst) > 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
        let errand = panic::catch_unwind(AssertUnwindSafe(errand));
        shared.help(0);
        let finished = || shared.unfinished.0.load(Ordering::Acquire) == 0;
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
    fn the_tasks_of_a_thread_that_is_held_up_are_stolen() {
        let (mut pool, finished) = (Pool::new(3).unwrap(), AtomicUsize::new(0));
        let deadline = Instant::now() + Duration::from_secs(60);
        let wait = || {
            while finished.load(Ordering::Relaxed) < 90 {
                assert!(Instant::now() < deadline, "the caller's tasks were left to it");
                thread::yield_now();
            }
        };
        pool.run_beside(90, |_| _ = finished.fetch_add(1, Ordering::Relaxed), wait);
    }

    #[test]
    #[should_panic(expected = "a compute task panicked")]
    fn a_panic_in_a_task_reaches_the_caller() {
        Pool::new(3).unwrap().run(64, |task| assert_ne!(task, 40));
    }
}
