//! A loaded model, and the one conversation that it holds.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use spillway_models::Pass;
use spillway_ops::Device;
use spillway_store::{Access, Counters, Files};

use crate::arena::{Arena, SCORED_ROWS};
use crate::sequence::{Progress, Sequence};
use crate::{Event, Model, Prompt, Result, TokenId, machine};

/// A loaded model. Each call is given all the tokens that the session should hold, and works out
/// how many it can reuse. After an error it can be used again.
pub struct Session {
    pub(crate) sequence: Sequence,
    /// Of the last token read.
    pub(crate) logits: Vec<f32>,
    backend: &'static str,
    load_seconds: f64,
}

/// What one call cost.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// `cpu` or `gpu`.
    pub backend: &'static str,
    /// All the prompt's tokens.
    pub prompt_tokens: usize,
    /// Those of them that did not have to be read again.
    pub cached_tokens: usize,
    /// The answer's tokens.
    pub generated_tokens: usize,
    /// The time that reading the dense weights took, once for the session.
    pub load_seconds: f64,
    /// Prompt tokens read, over the time until the first logits.
    pub prefill_tokens_per_second: f64,
    /// Single-token passes, over the time after the first logits.
    pub decode_tokens_per_second: f64,
    /// Experts that decoding found in the cache.
    pub expert_hits: u64,
    /// Experts that decoding had to read.
    pub expert_misses: u64,
    /// Bytes read from the model's files, in prefill and decode.
    pub disk_bytes_read: u64,
    /// The part of them that was read in decode.
    pub decode_disk_bytes_read: u64,
    /// The most memory that the process has had resident.
    pub peak_memory_bytes: u64,
}

/// The clock and the counters at one moment of a call.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    time: Instant,
    tokens: usize,
    experts: Counters,
    disk_bytes: u64,
}

/// A prompt that has been read, or stopped on the way.
#[derive(Clone, Copy)]
pub(crate) struct Prefill {
    pub flow: ControlFlow<()>,
    prompt_tokens: usize,
    start: Mark,
    end: Mark,
}

impl Session {
    pub(crate) fn load(
        device: Box<dyn Device>,
        arena: Arena,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Self> {
        let (start, name) = (Instant::now(), device.backend());
        let manifest = arena.model.network().manifest();
        let files = Arc::new(Files::open(arena.model.files())?);
        let vectors = manifest.vectors.iter().map(|vector| &vector.source);
        let total_bytes =
            manifest.matrices.iter().chain(vectors).map(|matrix| matrix.bytes() as u64).sum();
        let mut done_bytes = 0;
        let backend = device.load(manifest, files.clone(), arena.ceiling(), &mut |bytes| {
            done_bytes += bytes as u64;
            progress(done_bytes, total_bytes);
        })?;
        Ok(Self {
            logits: vec![0.0; arena.model.vocabulary_size()],
            sequence: Sequence::new(backend, arena, files)?,
            backend: name,
            load_seconds: start.elapsed().as_secs_f64(),
        })
    }

    /// The model that is loaded.
    pub fn model(&self) -> &Model {
        &self.sequence.arena.model
    }

    /// False if the file system refused direct reads. The budget still holds, at some cost in speed.
    pub fn reads_directly(&self) -> bool {
        self.sequence.files.access() == Access::Direct
    }

    /// The logits after a prompt.
    pub fn next_logits(&mut self, prompt: &Prompt) -> Result<&[f32]> {
        self.prefill(prompt, &mut |_| ControlFlow::Continue(()))?;
        Ok(&self.logits)
    }

    /// Reads `tokens` afresh, and gives `row` each one's position and the logits that follow it.
    pub fn score(&mut self, tokens: &[TokenId], mut row: impl FnMut(usize, &[f32])) -> Result<()> {
        self.sequence.check(tokens)?;
        self.sequence.rewind(&[])?;
        let (vocabulary, mut logits) = (self.logits.len(), Vec::new());
        let mut after_pass = |sequence: &mut Sequence, pass: Pass| {
            for first in (0..pass.tokens()).step_by(SCORED_ROWS) {
                let rows = first..pass.tokens().min(first + SCORED_ROWS);
                logits.resize(rows.len() * vocabulary, 0.0);
                sequence.logits(pass, rows, &mut logits)?;
                (pass.runs[0].position + first..)
                    .zip(logits.chunks_exact(vocabulary))
                    .for_each(|(at, logits)| row(at, logits));
            }
            Ok(())
        };
        let go_on = &mut |_| ControlFlow::Continue(());
        self.sequence.append(tokens, SCORED_ROWS, go_on, &mut after_pass).map(drop)
    }

    /// Times reading a prompt afresh, then decoding with `continuation` in place of sampled tokens.
    pub fn benchmark(
        &mut self,
        prompt: &Prompt,
        continuation: &[TokenId],
        mut on_event: impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<Stats> {
        self.sequence.check(&[prompt.tokens(), continuation].concat())?;
        self.sequence.rewind(&[])?;
        let prefill = self.prefill(prompt, &mut on_event)?;
        let mut decoded = 0;
        while prefill.flow.is_continue()
            && let Some(&token) = continuation.get(decoded)
            && on_event(Event::Token(token)).is_continue()
        {
            self.decode(token)?;
            decoded += 1;
        }
        Ok(self.stats(&prefill, decoded))
    }

    /// Records which experts each token picks from now on, for `spillway replay`.
    pub fn start_trace(&mut self, path: impl AsRef<Path>) -> Result<()> {
        Ok(self.sequence.backend.store().start_trace(path.as_ref())?)
    }

    /// Closes the trace, and reports a write that failed.
    pub fn finish_trace(&mut self) -> Result<()> {
        Ok(self.sequence.backend.store().finish_trace()?)
    }

    /// Reads what the session lacks of a prompt, and leaves its last token's logits.
    pub(crate) fn prefill(
        &mut self,
        prompt: &Prompt,
        on_event: &mut dyn FnMut(Event) -> ControlFlow<()>,
    ) -> Result<Prefill> {
        let tokens = prompt.tokens();
        self.sequence.check(tokens)?;
        let time = Instant::now();
        // The last token is always read, for its logits.
        self.sequence.rewind(&tokens[..tokens.len() - 1])?;
        let start = Mark { time, ..self.mark() };
        let total_tokens = tokens.len() - start.tokens;
        let mut progress =
            |held| on_event(Event::Prefill { done_tokens: held - start.tokens, total_tokens });

        // A template may rewrite this turn once it is history, so the next prompt resumes before it.
        let history = Some(prompt.stable_tokens).filter(|&stable| stable < tokens.len());
        let mut flow = ControlFlow::Continue(());
        if let Some(history) =
            history.filter(|&history| history > start.tokens && self.sequence.is_recurrent())
        {
            flow = self.append(&tokens[start.tokens..history], &mut progress)?;
            if flow.is_continue() {
                self.sequence.keep_checkpoint()?;
            }
        }
        if flow.is_continue() {
            flow = self.append(&tokens[self.sequence.len()..], &mut progress)?;
        }
        Ok(Prefill { flow, prompt_tokens: tokens.len(), start, end: self.mark() })
    }

    /// Reads one more token, for which the context has room.
    pub(crate) fn decode(&mut self, token: TokenId) -> Result<()> {
        self.append(&[token], &mut |_| ControlFlow::Continue(())).map(drop)
    }

    pub(crate) fn stats(&mut self, prefill: &Prefill, generated_tokens: usize) -> Stats {
        let (Prefill { start, end, prompt_tokens, .. }, now) = (*prefill, self.mark());
        let speed = |from: Mark, to: Mark| {
            (to.tokens - from.tokens) as f64
                / (to.time - from.time).max(Duration::from_nanos(1)).as_secs_f64()
        };
        Stats {
            backend: self.backend,
            prompt_tokens,
            cached_tokens: start.tokens,
            generated_tokens,
            load_seconds: self.load_seconds,
            prefill_tokens_per_second: speed(start, end),
            decode_tokens_per_second: speed(end, now),
            expert_hits: now.experts.hits - end.experts.hits,
            expert_misses: now.experts.misses - end.experts.misses,
            disk_bytes_read: now.disk_bytes - start.disk_bytes,
            decode_disk_bytes_read: now.disk_bytes - end.disk_bytes,
            peak_memory_bytes: machine::peak_resident_bytes(),
        }
    }

    fn append(&mut self, tokens: &[TokenId], progress: Progress) -> Result<ControlFlow<()>> {
        self.sequence.append(tokens, 1, progress, &mut |sequence, pass| {
            sequence.logits(pass, pass.tokens() - 1..pass.tokens(), &mut self.logits)
        })
    }

    fn mark(&mut self) -> Mark {
        Mark {
            time: Instant::now(),
            tokens: self.sequence.len(),
            experts: self.sequence.backend.store().counters(),
            disk_bytes: self.sequence.files.bytes_read(),
        }
    }
}
