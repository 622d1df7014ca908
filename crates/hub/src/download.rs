//! Downloading one file: in pieces over several connections, resumed, and verified.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use crate::client::{Client, header};
use crate::error::excerpt;
use crate::listing::RemoteFile;
use crate::part::Part;
use crate::{Error, Progress, checksum};

const BUFFER_BYTES: usize = 256 << 10;
/// How soon a connection that is waiting notices that another has failed.
const GLANCE: Duration = Duration::from_millis(50);

pub(crate) struct Download<'a> {
    pub client: &'a Client<'a>,
    pub url: String,
    pub remote: &'a RemoteFile,
    pub part: &'a Part,
}

enum News {
    Bytes(usize),
    Pause(Duration, String),
}

/// What a connection has besides the download.
struct Line<'a> {
    news: mpsc::Sender<News>,
    is_stopped: &'a AtomicBool,
}

enum Fault {
    /// The server ignores or refuses ranges.
    NoRanges,
    Failed(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Download<'_> {
    /// Makes the part the whole file, with the right checksum.
    pub fn complete(&self, progress: &mut dyn FnMut(Progress)) -> Result<(), Error> {
        let mut has_old_bytes = self.part.done_bytes() > 0;
        loop {
            // A file of no bytes has to exist too.
            self.part.writer(0).map_err(Error::at(&self.part.path))?;
            self.fetch(self.remote.size_bytes, progress)?;
            if checksum::matches(&self.part.path, self.remote, progress)? {
                return self.part.seal().map_err(Error::at(&self.part.path));
            }
            self.part.discard();
            // What an earlier run left may be the bad part, so the server gets one clean try.
            if !std::mem::take(&mut has_old_bytes) {
                return Err(Error::Mismatch(excerpt(&self.remote.path)));
            }
        }
    }

    /// Gets whatever the part lacks of the first `end` bytes.
    pub fn fetch(&self, end: u64, progress: &mut dyn FnMut(Progress)) -> Result<(), Error> {
        let step = self.client.pace.piece_bytes;
        let cut = move |gap: Range<u64>| {
            let starts = gap.clone().step_by(step as usize);
            starts.map(move |start| start..gap.end.min(start.saturating_add(step)))
        };
        let pieces = self.part.gaps(0..end).into_iter().flat_map(cut);
        let outcome = match self.share(pieces, true, progress) {
            Err(Fault::NoRanges) => self.share(std::iter::once(0..end), false, progress),
            outcome => outcome,
        };
        outcome.map_err(|fault| match fault {
            Fault::NoRanges => Error::BadAnswer("it sends a range that was not asked for".into()),
            Fault::Failed(error) => error,
        })
    }

    /// Hands the pieces out in order, so that the file grows from its start, until one fails.
    fn share(
        &self,
        pieces: impl Iterator<Item = Range<u64>> + Send,
        has_ranges: bool,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<(), Fault> {
        let (file, total_bytes) = (self.remote.path.as_str(), self.remote.size_bytes);
        let (pieces, is_stopped) = (Mutex::new(pieces), AtomicBool::new(false));
        let next = || pieces.lock().expect("cutting pieces does not panic").next();
        let (sender, news) = mpsc::channel();
        let mut done_bytes = self.part.done_bytes();
        progress(Progress::Downloading { file, done_bytes, total_bytes });
        std::thread::scope(|scope| {
            let mut connections = Vec::new();
            for news in std::iter::repeat_n(sender, self.client.pace.connections) {
                let line = Line { news, is_stopped: &is_stopped };
                connections.push(scope.spawn(move || {
                    let mut pieces = std::iter::from_fn(next).take_while(|_| line.goes_on());
                    let outcome =
                        pieces.try_for_each(|piece| self.persist(piece, has_ranges, &line));
                    outcome.inspect_err(|_| line.is_stopped.store(true, Ordering::Relaxed))
                }));
            }
            for news in news {
                match news {
                    News::Bytes(count) => {
                        done_bytes += count as u64;
                        progress(Progress::Downloading { file, done_bytes, total_bytes });
                    }
                    News::Pause(time, cause) => progress(Progress::Pausing { time, cause: &cause }),
                }
            }
            connections.into_iter().try_for_each(|thread| thread.join().expect("it does not panic"))
        })
    }

    /// Tries for as long as that brings the piece further, and a few times more.
    fn persist(&self, piece: Range<u64>, has_ranges: bool, line: &Line) -> Result<(), Fault> {
        let mut failures = 0;
        loop {
            let gaps = self.part.gaps(piece.clone());
            let Some(first) = gaps.first().filter(|_| line.goes_on()) else { return Ok(()) };
            let rest = Some(first.start..piece.end);
            let range = rest.filter(|rest| has_ranges && *rest != (0..self.remote.size_bytes));
            match self.transfer(range, &gaps, line) {
                Err(Fault::Failed(Error::Network { .. }))
                    if self.part.gaps(piece.clone()) != gaps =>
                {
                    failures = 0;
                }
                Err(Fault::Failed(error)) => {
                    failures += 1;
                    let (time, cause) = self.client.pace.pause(error, failures)?;
                    line.pause(time, cause);
                }
                outcome => outcome?,
            }
        }
    }

    /// One request for `range`, or for the whole file, of which `gaps` are kept.
    fn transfer(
        &self,
        range: Option<Range<u64>>,
        gaps: &[Range<u64>],
        line: &Line,
    ) -> Result<(), Fault> {
        let RemoteFile { path: name, size_bytes, .. } = self.remote;
        let response = self.client.get(&self.url, range.clone(), name)?;
        let mut position = range.as_ref().map_or(0, |range| range.start);
        let given = header(&response, "content-range").and_then(parse_range);
        match response.status().as_u16() {
            206 if given == Some((position, *size_bytes)) => {}
            // An error page, or another version of the file, must not get into the part.
            200 if response.body().content_length().is_some_and(|size| size != *size_bytes) => {
                return Err(Error::Mismatch(excerpt(name)).into());
            }
            200 if range.is_none() => {}
            200 | 206 | 416 => return Err(Fault::NoRanges),
            _ => return Err(self.client.refusal(&response, name).into()),
        }
        let mut body = response.into_body().into_reader();
        for gap in gaps {
            self.receive(&mut body, gap.start - position, line, |_| Ok(()))?;
            let mut writer = self.part.writer(gap.start).map_err(Error::at(&self.part.path))?;
            let outcome = self.receive(&mut body, gap.end - gap.start, line, |bytes| {
                writer.append(bytes).map(|()| _ = line.news.send(News::Bytes(bytes.len())))
            });
            writer.save().map_err(Error::at(&self.part.path))?;
            outcome?;
            position = gap.end;
        }
        Ok(())
    }

    /// Gives `sink` the next `bytes` of the body, or fewer if the download is stopped.
    fn receive(
        &self,
        body: &mut impl Read,
        mut bytes: u64,
        line: &Line,
        mut sink: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> Result<(), Error> {
        let (name, mut buffer) = (&self.remote.path, vec![0; BUFFER_BYTES]);
        while bytes > 0 && line.goes_on() {
            let count = match body.read(&mut buffer[..bytes.min(BUFFER_BYTES as u64) as usize]) {
                Ok(0) => return Err(Error::network(name, "the connection closed early")),
                Ok(count) => count,
                Err(error) => return Err(Error::network(name, error)),
            };
            sink(&buffer[..count]).map_err(Error::at(&self.part.path))?;
            bytes -= count as u64;
        }
        Ok(())
    }
}

impl Line<'_> {
    fn goes_on(&self) -> bool {
        !self.is_stopped.load(Ordering::Relaxed)
    }

    fn pause(&self, time: Duration, cause: String) {
        let _ = self.news.send(News::Pause(time, cause));
        let start = Instant::now();
        while start.elapsed() < time && self.goes_on() {
            std::thread::sleep(time.min(GLANCE));
        }
    }
}

/// The first byte and the whole size in `bytes FIRST-LAST/SIZE`.
fn parse_range(text: &str) -> Option<(u64, u64)> {
    let (first, rest) = text.strip_prefix("bytes ")?.split_once('-')?;
    Some((first.parse().ok()?, rest.split_once('/')?.1.parse().ok()?))
}
