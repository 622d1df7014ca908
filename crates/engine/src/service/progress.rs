//! How far each request has got. None of this is a conversation's text.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

/// What is being done with a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RequestState {
    /// It waits for a place.
    #[default]
    Queued,
    /// Its prompt is being read.
    Reading,
    /// Its answer is being decoded.
    Answering,
}

/// A request that is queued or running.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Progress {
    /// Its place in the order of arrival, from one. Its [`crate::Ticket`] has the same.
    pub id: u64,
    /// What is being done with it.
    pub state: RequestState,
    /// All the prompt's tokens.
    pub prompt_tokens: usize,
    /// Those of them that need no reading. This is zero until it has started.
    pub cached_tokens: usize,
    /// Those of the others that have been read, counting a part of a chunk by its layers.
    pub read_tokens: usize,
    /// The answer's tokens so far.
    pub generated_tokens: usize,
    /// The time since it arrived.
    pub seconds: f64,
    /// While its prompt is being read: how long the rest should take, at the pace so far.
    pub seconds_left: Option<f64>,
}

/// A request's progress, which the engine's thread writes and any other reads.
pub struct Meter {
    arrived_at: Instant,
    /// Whether it has been cancelled or answered.
    is_over: AtomicBool,
    marks: Mutex<Marks>,
}

struct Marks {
    progress: Progress,
    /// When its reading began, and when that last advanced.
    started_at: Instant,
    read_at: Instant,
}

impl Meter {
    pub fn new(id: u64, prompt_tokens: usize) -> Self {
        let (progress, now) =
            (Progress { id, prompt_tokens, ..Progress::default() }, Instant::now());
        let marks = Mutex::new(Marks { progress, started_at: now, read_at: now });
        Self { arrived_at: now, is_over: AtomicBool::new(false), marks }
    }

    pub fn id(&self) -> u64 {
        self.marks().progress.id
    }

    pub fn end(&self) {
        self.is_over.store(true, Ordering::Relaxed);
    }

    pub fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Relaxed)
    }

    pub fn start(&self, cached_tokens: usize) {
        let Marks { progress, started_at, .. } = &mut *self.marks();
        (progress.state, progress.cached_tokens) = (RequestState::Reading, cached_tokens);
        (progress.read_tokens, *started_at) = (0, Instant::now());
    }

    pub fn set_state(&self, state: RequestState) {
        self.marks().progress.state = state;
    }

    pub fn set_read(&self, tokens: usize) {
        let Marks { progress, read_at, .. } = &mut *self.marks();
        (progress.read_tokens, *read_at) = (tokens, Instant::now());
    }

    pub fn set_generated(&self, tokens: usize) {
        let progress = &mut self.marks().progress;
        (progress.state, progress.generated_tokens) = (RequestState::Answering, tokens);
    }

    pub fn progress(&self) -> Progress {
        let Marks { progress, started_at, read_at } = *self.marks();
        let Progress { state, prompt_tokens, cached_tokens, read_tokens, .. } = progress;
        let seconds_left = (state == RequestState::Reading && read_tokens > 0).then(|| {
            let unread = prompt_tokens.saturating_sub(cached_tokens + read_tokens);
            let rest = (read_at - started_at).mul_f64(unread as f64 / read_tokens as f64);
            rest.saturating_sub(read_at.elapsed()).as_secs_f64()
        });
        Progress { seconds: self.arrived_at.elapsed().as_secs_f64(), seconds_left, ..progress }
    }

    fn marks(&self) -> MutexGuard<'_, Marks> {
        self.marks.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
