//! The portable queue: threads that sleep in positioned reads.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};

use crate::queue::{Completion, ReadQueue, Request};
use crate::{Error, Files, Result};

/// A decoded token misses a few experts a layer, each of three or more reads.
pub(crate) const LANES: usize = 8;

struct Queues {
    requests: VecDeque<Request>,
    completions: Vec<Completion>,
    closed: bool,
}

struct Shared {
    queues: Mutex<Queues>,
    submitted: Condvar,
    completed: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Queues> {
        self.queues.lock().expect("no code panics while holding the queues")
    }

    fn serve(&self, files: &Files) {
        loop {
            let idle = |queues: &mut Queues| queues.requests.is_empty() && !queues.closed;
            let mut queues = self.submitted.wait_while(self.lock(), idle).expect("not poisoned");
            let Some(request) = queues.requests.pop_front() else { return };
            drop(queues);
            // SAFETY: the request came from `submit`, and completes on the next line.
            let result = unsafe { request.perform(files) };
            self.lock().completions.push((request.ticket, result));
            self.completed.notify_one();
        }
    }
}

pub(crate) struct Lanes {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

impl Lanes {
    pub fn new(files: &Arc<Files>, depth: usize) -> Result<Self> {
        let queues = Mutex::new(Queues {
            requests: VecDeque::with_capacity(depth),
            completions: Vec::with_capacity(depth),
            closed: false,
        });
        let shared = Shared { queues, submitted: Condvar::new(), completed: Condvar::new() };
        let mut lanes = Self { shared: Arc::new(shared), threads: Vec::new() };
        for _ in 0..LANES {
            let (shared, files) = (lanes.shared.clone(), files.clone());
            let builder = thread::Builder::new().name("read lane".into()).stack_size(64 << 10);
            lanes.threads.push(builder.spawn(move || shared.serve(&files)).map_err(Error::Thread)?);
        }
        Ok(lanes)
    }
}

impl ReadQueue for Lanes {
    unsafe fn submit(&mut self, requests: &[Request]) {
        self.shared.lock().requests.extend(requests);
        requests.iter().take(LANES).for_each(|_| self.shared.submitted.notify_one());
    }

    fn collect(&mut self, wait: bool, completions: &mut Vec<Completion>) {
        let waiting = |queues: &mut Queues| wait && queues.completions.is_empty();
        let queues = self.shared.completed.wait_while(self.shared.lock(), waiting);
        completions.append(&mut queues.expect("not poisoned").completions);
    }
}

impl Drop for Lanes {
    fn drop(&mut self) {
        let mut queues = self.shared.lock();
        queues.requests.clear();
        queues.closed = true;
        drop(queues);
        self.shared.submitted.notify_all();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}
