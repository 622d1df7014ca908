//! The server's log on standard error. A thread of its own writes it, so that a full pipe or a
//! paused terminal costs lines and holds up no request.

use std::fmt::{Debug, Write as _};
use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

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
        tracing::subscriber::set_global_default(Lines).expect("there is one log");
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

/// Makes a line of each of the server's events. It has no spans.
struct Lines;

impl Subscriber for Lines {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && metadata.target().starts_with("spillway")
    }

    fn event(&self, event: &Event) {
        let mut line = Line(format!("{:.0}", Timestamp::now()));
        event.record(&mut line);
        write(line.0);
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

struct Line(String);

impl Visit for Line {
    /// A string's `Debug` quotes it, and escapes all that is not printable.
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        let _ = match field.name() {
            "message" => write!(self.0, " {value:?}"),
            name => write!(self.0, " {name}={value:?}"),
        };
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.record_debug(field, &format_args!("{value:.2}"));
    }
}
