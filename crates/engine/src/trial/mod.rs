//! Work on a back end that is not trusted yet, where a hang or a crash is only a finding.

mod child;
pub mod hardware;
mod task;

pub use self::child::enter;
pub use self::task::{Fault, Findings, Probe, Task};

use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use spillway_store::pages;
use tempfile::TempDir;

use self::task::Job;
use crate::{Backend, Options};

/// No file of a trial is longer.
const FILE_BYTES: u64 = 64 << 20;
/// That of a main thread. Shader compilers recurse.
const STACK_BYTES: usize = 8 << 20;

/// How tasks are run on one back end.
#[derive(Clone, Copy)]
pub struct Trial<'a> {
    /// Not `auto`.
    pub backend: Backend,
    /// Only the threads and the bits count, and whether the back end was asked for by name.
    pub options: &'a Options,
    /// A task that takes longer has hung.
    pub patience: Duration,
    /// Whether the budget has room for a second process. Without that, or without
    /// [`crate::sandbox!`], a task runs on a thread: a crash then ends the program.
    pub has_room: bool,
}

impl Trial<'_> {
    /// Waits for `task` to end, one way or another.
    pub fn run(&self, task: Task) -> Result<Findings, Fault> {
        let folder = if task == Task::Describe { None } else { Some(temporary_folder()?) };
        let job = Job::new(self.backend, self.options, task);
        match child::program().filter(|_| self.has_room) {
            Some(program) => child::run(program, &job, folder.as_ref(), self.patience),
            None => on_a_thread(move || job.run(), self.patience),
        }
    }
}

/// A lack of room for files is no fault of a back end's, so it is found first.
fn temporary_folder() -> Result<TempDir, Fault> {
    if pages::file_limit_bytes() < FILE_BYTES {
        return Err(Fault::Untried("this process may write only very small files".into()));
    }
    tempfile::Builder::new().prefix(child::FOLDER_PREFIX).tempdir().map_err(|cause| {
        Fault::Untried(format!("{:?} cannot be written: {}", env::temp_dir(), cause.kind()))
    })
}

/// A thread that hangs cannot be ended, so it is left behind.
fn on_a_thread(
    work: impl FnOnce() -> Result<Findings, Fault> + Send + 'static,
    patience: Duration,
) -> Result<Findings, Fault> {
    let (sender, answer) = mpsc::channel();
    let worker = thread::Builder::new().stack_size(STACK_BYTES);
    worker.spawn(move || _ = sender.send(work())).map_err(Fault::untried)?;
    answer.recv_timeout(patience).unwrap_or(Err(Fault::Hung { seconds: patience.as_secs() }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_never_answers_has_hung() {
        let (_until_the_end, never) = mpsc::channel();
        let outcome = on_a_thread(move || never.recv().map_err(Fault::untried), Duration::ZERO);
        assert_eq!(outcome, Err(Fault::Hung { seconds: 0 }));
    }
}
