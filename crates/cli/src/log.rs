//! The server's log on standard error. A thread of its own writes it, so that a full pipe or a
//! paused terminal costs lines and holds up no request.

use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;

const QUEUED_LINES: usize = 256;
/// How long the last lines may hold up the end of the program.
const FLUSH_TIME: Duration = Duration::from_secs(1);

static QUEUE: Mutex<Option<SyncSender<String>>> = Mutex::new(None);
static DROPPED_LINES: AtomicUsize = AtomicUsize::new(0);

/// The log is on until this is dropped.
pub struct Log {
    written: Receiver<()>,
}

impl Log {
    pub fn start() -> Result<Self> {
        let ((sender, lines), (writing, written)) =
            (mpsc::sync_channel(QUEUED_LINES), mpsc::channel());
        std::thread::Builder::new().name("log".into()).spawn(move || {
            for line in lines {
                write_now(line);
                if let dropped @ 1.. = DROPPED_LINES.swap(0, Ordering::Relaxed) {
                    write_now(format!(
                        "warning: {dropped} lines were dropped while the log was not read."
                    ));
                }
            }
            drop(writing);
        })?;
        *queue() = Some(sender);
        tracing_subscriber::fmt()
            .with_level(false)
            .with_target(false)
            .with_writer(|| Events)
            .init();
        Ok(Self { written })
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        *queue() = None;
        let _ = self.written.recv_timeout(FLUSH_TIME);
    }
}

fn queue() -> MutexGuard<'static, Option<SyncSender<String>>> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn is_on() -> bool {
    queue().is_some()
}

/// A line on standard error. While the log is on, this never waits.
pub fn write(line: String) {
    let Some(sender) = queue().clone() else { return write_now(line) };
    DROPPED_LINES.fetch_add(sender.try_send(line).is_err().into(), Ordering::Relaxed);
}

fn write_now(line: String) {
    let _ = io::stderr().write_all((line + "\n").as_bytes());
}

/// Each write is one whole event.
struct Events;

impl Write for Events {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        write(String::from_utf8_lossy(event).trim_end().into());
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
