//! The child's side: one thread runs the requests, and the main one watches the time.

use std::alloc::System;
use std::io::{self, BufRead};
use std::process::{self, ExitStatus};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use cpu_time::ProcessTime;
use minijinja::Value;

use super::request::{Interpreter, Request};
use super::{GLANCE, write_line};
use crate::Error;

/// An allocation beyond its limit aborts the process. Only a child sets one.
pub type Allocator = cap::Cap<System>;

/// Half of what the engine's threads have, so that a grammar that compiles here compiles there.
const STACK_BYTES: usize = 4 << 20;
/// For all of a child's requests together, and more for each of their bytes. A short prompt takes a few
/// milliseconds.
const BASE_TIME: Duration = Duration::from_millis(500);
const BYTE_TIME: Duration = Duration::from_micros(4);
const OUT_OF_TIME: i32 = 100;
/// What a program exits with when it does not know its argument, and a child on a garbled request.
const MISUNDERSTOOD: i32 = 2;

pub(super) fn serve(allocator: &'static Allocator) -> ! {
    forbid_core_dumps();
    let (credits, next_credit) = mpsc::channel();
    let work = move || {
        let mut interpreter = Interpreter::default();
        for line in io::stdin().lock().split(b'\n') {
            let line = line?;
            _ = credits.send(BYTE_TIME * line.len() as u32);
            let request: Request<Value> = serde_json::from_slice(&line)?;
            let allowance_bytes = request.allowance_bytes(line.len());
            drop(line);
            _ = allocator.set_limit(allocator.allocated() + allowance_bytes);
            let answer = interpreter.run(request);
            _ = allocator.set_limit(usize::MAX);
            write_line(io::stdout().lock(), &answer)?;
        }
        io::Result::Ok(())
    };
    let Ok(worker) = thread::Builder::new().stack_size(STACK_BYTES).spawn(work) else {
        process::exit(MISUNDERSTOOD)
    };
    // Processor time, so that a busy machine refuses no more than an idle one.
    let (start, mut time) = (ProcessTime::now(), BASE_TIME);
    loop {
        match next_credit.recv_timeout(GLANCE) {
            Ok(credit) => time += credit,
            Err(RecvTimeoutError::Timeout) if start.elapsed() > time => process::exit(OUT_OF_TIME),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    process::exit(worker.join().map_or(1, |result| result.map_or(MISUNDERSTOOD, |()| 0)))
}

/// Why a child ended without answering `request`.
pub(super) fn cause_of_end(status: ExitStatus, request: &Request) -> Error {
    let cause = match status.code() {
        Some(MISUNDERSTOOD) => return Error::Sandbox("it did not take the request".into()),
        Some(OUT_OF_TIME) => "takes too much time",
        _ => "takes too much memory or recurses without end",
    };
    match request {
        Request::Render(_) => Error::Unusable(format!("it {cause}")),
        Request::TryGrammar(_) | Request::TrySchema(_) => {
            Error::Schema(format!("compiling it {cause}"))
        }
    }
}

/// A child is expected to abort, and its memory holds a conversation.
fn forbid_core_dumps() {
    #[cfg(unix)]
    {
        use rustix::process::{Resource, Rlimit, setrlimit};
        _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    }
    // A handler that dumps are piped to is not bound by that limit.
    #[cfg(target_os = "linux")]
    {
        use rustix::process::{DumpableBehavior, set_dumpable_behavior};
        _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
    }
}
