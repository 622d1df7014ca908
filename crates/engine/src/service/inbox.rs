//! What callers and the engine's thread share.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use super::Status;
use super::progress::Meter;
use super::request::Request;
use crate::Prompt;

/// Expected prompts that are remembered: a main thread's, and those of a few side requests.
pub const MOST_EXPECTED: usize = 4;

#[derive(Default)]
pub struct Mail {
    /// First come, first served.
    pub queue: VecDeque<Request>,
    pub expected: VecDeque<Prompt>,
    pub is_closed: bool,
    /// How many requests have been accepted, and the meters of those that have not finished.
    pub accepted: u64,
    pub meters: Vec<Weak<Meter>>,
}

impl Mail {
    /// Whether there is something to do, or nothing ever will be.
    pub fn has_work(&self) -> bool {
        !self.queue.is_empty() || !self.expected.is_empty() || self.is_closed
    }
}

pub struct Inbox {
    mail: Mutex<Mail>,
    pub arrival: Condvar,
    status: Mutex<Status>,
}

impl Inbox {
    pub fn new(status: Status) -> Self {
        Self { mail: Mutex::default(), arrival: Condvar::new(), status: Mutex::new(status) }
    }

    pub fn mail(&self) -> MutexGuard<'_, Mail> {
        self.mail.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Drops the requests that nobody waits for. That tells their listeners, so it holds no lock then.
    pub fn sweep(&self) {
        let mut mail = self.mail();
        if mail.queue.iter().any(Request::is_cancelled) {
            let cancelled: VecDeque<_>;
            (cancelled, mail.queue) = mail.queue.drain(..).partition(Request::is_cancelled);
            drop(mail);
            drop(cancelled);
        }
    }

    /// Sleeps until there is something to do, or nothing ever will be. False if `time` ran out first.
    pub fn wait(&self, time: Duration) -> bool {
        let woken = self.arrival.wait_timeout_while(self.mail(), time, |mail| !mail.has_work());
        !woken.is_ok_and(|(_, outcome)| outcome.timed_out())
    }

    /// Refuses further requests, and fails those that wait.
    pub fn close(&self) {
        let waiting = {
            let mut mail = self.mail();
            mail.is_closed = true;
            std::mem::take(&mut mail.queue)
        };
        self.arrival.notify_all();
        drop(waiting);
    }
}
