//! A loaded model, and the calls that use it one at a time.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use spillway_models::Run;
use spillway_ops::{Device, SequenceId};
use spillway_store::Access;

use crate::archive::Archive;
use crate::arena::Arena;
use crate::conversations::Conversations;
use crate::drafts::{Drafting, Drawer};
use crate::job::{Branches, Job};
use crate::recovery::Recovery;
use crate::runner::Runner;
use crate::writer::{Writer, Writing};
use crate::{
    Answer, Drafts, Error, ErrorKind, Event, FinishReason, Model, Options, Profile, Prompt, Result,
    Sampling, Stats, TokenId,
};

/// A loaded model. Each call is given a whole prompt, and works out how much of it can be reused
/// from earlier ones. After an error it can be used again, unless the model's files have changed.
/// A [`crate::Service`] shares a session among callers.
pub struct Session {
    pub(crate) conversations: Conversations,
    pub(crate) backend: &'static str,
    pub(crate) load_seconds: f64,
    pub(crate) memory_bytes: u64,
    pub(crate) constraints: bool,
    pub(crate) drafting: Drafting,
    pub(crate) recovery: Recovery,
}

impl Session {
    pub(crate) fn load(
        (device, recovery): (Box<dyn Device>, Recovery),
        arena: Arena,
        (options, memory_bytes): (Options, u64),
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Self> {
        let (start, name, numerics) = (Instant::now(), device.backend(), device.numerics());
        let manifest = arena.model.network().manifest();
        let files = Arc::new(crate::copies::open(&arena.model, &options, progress)?);
        let vectors = manifest.vectors.iter().map(|vector| &vector.source);
        let total_bytes =
            manifest.matrices.iter().chain(vectors).map(|matrix| matrix.bytes() as u64).sum();
        let mut done_bytes = 0;
        let backend = device.load(manifest, files.clone(), arena.ceiling(), &mut |bytes| {
            done_bytes += bytes as u64;
            progress(done_bytes, total_bytes);
        })?;
        let mut runner = Runner::new(backend, arena, files)?;
        runner.files.check()?;
        crate::governor::start(&mut runner, name, &options, memory_bytes)?;
        let archive =
            options.state.map(|state| Archive::new(state, &runner, &numerics)).transpose()?;
        Ok(Self {
            conversations: Conversations::new(runner, archive),
            backend: name,
            load_seconds: start.elapsed().as_secs_f64(),
            memory_bytes,
            constraints: options.constraints,
            drafting: Drafting::new(options.drafts),
            recovery,
        })
    }

    /// The model that is loaded.
    pub fn model(&self) -> &Model {
        &self.arena().model
    }

    /// False if the file system refused direct reads. The budget still holds, at some cost in speed.
    pub fn reads_directly(&self) -> bool {
        self.conversations.runner.files.access() != Access::Buffered
    }

    /// Sets who hears of a checkpoint that could not be saved or restored. By default nobody does.
    pub fn on_warning(&mut self, warn: impl Fn(&str) + Send + 'static) {
        if let Some(archive) = &mut self.conversations.archive {
            archive.warn = Box::new(warn);
        }
    }

    /// Answers a prompt, reusing whatever it shares with earlier ones and their answers.
    pub fn generate(
        &mut self,
        prompt: &Prompt,
        sampling: &Sampling,
        mut on_event: impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<Answer> {
        check_constraints(prompt, self.constraints)?;
        let mut writer = Writer::new(self.model(), prompt, sampling, self.arena().context)?;
        self.with_job(prompt, Branches::of(prompt), |session, job| {
            let (flow, mut outcome) =
                (session.read_all(job, prompt.tokens(), &mut on_event)?, None);
            let writing = &mut Writing {
                writer: &mut writer,
                outcome: &mut outcome,
                on_event: &mut on_event,
            };
            if flow.is_continue() {
                writing.draw(session.logits());
            }
            while let (None, Some(&last)) = (&*writing.outcome, writing.writer.tokens().last()) {
                session.decode_alone(job, last, writing)?;
            }
            let reason = outcome.unwrap_or(Ok(FinishReason::Cancelled))?;
            let stats = session.stats(job, session.held(job), writer.tokens().len());
            Ok(writer.finish(reason, stats, &mut |event| _ = on_event(event)))
        })
    }

    /// The logits after a prompt.
    pub fn next_logits(&mut self, prompt: &Prompt) -> Result<&[f32]> {
        let go_on = &mut |_: Event| ControlFlow::Continue(());
        self.with_job(prompt, Branches::default(), |session, job| {
            session.read_all(job, prompt.tokens(), go_on).map(drop)
        })?;
        Ok(self.logits())
    }

    /// Reads `tokens` afresh, and gives `row` each one's position and the logits that follow it.
    pub fn score(&mut self, tokens: &[TokenId], mut row: impl FnMut(usize, &[f32])) -> Result<()> {
        self.arena().check(tokens)?;
        self.forget_all();
        self.recover()?;
        let (runner, sequence) = (&mut self.conversations.runner, SequenceId(0));
        while let position = runner.sequences[0].len()
            && position < tokens.len()
        {
            let demand = runner.demand(usize::MAX);
            let count =
                runner.arena.chunk_tokens(demand, sequence, tokens.len() - position, usize::MAX);
            let (run, chunk) = (
                Run { sequence, position, tokens: count, tentative: 0 },
                &tokens[position..][..count],
            );
            let go_on = &mut |_| ControlFlow::Continue(());
            _ = runner.pass(&[run], chunk, 0..count, go_on, &mut |at, logits| {
                row(position + at, logits)
            })?;
        }
        Ok(())
    }

    /// Times reading a prompt afresh, then decoding with `continuation` in place of sampled tokens.
    /// A fixed number of drafts are made and then all taken to be right, which times their cost.
    pub fn benchmark(
        &mut self,
        prompt: &Prompt,
        continuation: &[TokenId],
        mut on_event: impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<Stats> {
        self.arena().check(&[prompt.tokens(), continuation].concat())?;
        self.forget_all();
        let archive = self.conversations.archive.take();
        let stats = self.with_job(prompt, Branches::default(), |session, job| {
            let flow = session.read_all(job, prompt.tokens(), &mut on_event)?;
            let (start, is_foreseen) =
                (prompt.tokens().len(), session.drafting.wanted != Drafts::Auto);
            let script = &mut Script {
                tokens: continuation,
                start,
                is_foreseen,
                drawn: 0,
                on_event: &mut on_event,
            };
            let mut next = if flow.is_continue() { script.draw(&mut []) } else { None };
            while let Some(token) = next {
                session.decode_alone(job, token, script)?;
                next = continuation[..script.drawn].get(session.held(job) - start).copied();
            }
            Ok(session.stats(job, session.held(job), script.drawn))
        });
        self.conversations.archive = archive;
        stats
    }

    /// Records which experts each token picks from now on, for `spillway replay`.
    pub fn start_trace(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.conversations.runner.start_trace(path.as_ref())
    }

    /// Closes the trace, and reports a write that failed.
    pub fn finish_trace(&mut self) -> Result<()> {
        self.conversations.runner.finish_trace()
    }

    /// Times the phases of every pass from now on.
    pub fn start_profile(&mut self) {
        self.conversations.runner.profile = Some(Profile::default());
    }

    /// Ends that, and gives the result if a profile was started.
    pub fn finish_profile(&mut self) -> Option<Profile> {
        self.conversations.runner.profile.take()
    }

    pub(crate) fn arena(&self) -> &Arena {
        &self.conversations.runner.arena
    }

    /// Takes every conversation out of memory, saving what the disk lacks of them.
    pub(crate) fn forget_all(&mut self) {
        self.conversations.runner.ids().for_each(|id| self.conversations.retire(id));
    }

    fn with_job<T>(
        &mut self,
        prompt: &Prompt,
        branches: Branches,
        work: impl FnOnce(&mut Self, &mut Job) -> Result<T>,
    ) -> Result<T> {
        self.arena().check_prompt(prompt)?;
        let mut job = self.begin(prompt.tokens(), &prompt.images, branches)?;
        let result = work(self, &mut job);
        self.end(&job);
        result
    }
}

/// An answer whose tokens are given.
struct Script<'a> {
    tokens: &'a [TokenId],
    /// The position of the first.
    start: usize,
    /// Whether guesses are right.
    is_foreseen: bool,
    drawn: usize,
    on_event: &'a mut dyn FnMut(Event) -> ControlFlow<()>,
}

impl Drawer for Script<'_> {
    fn guess(&mut self, _: &mut [f32], position: usize) -> TokenId {
        self.tokens
            .get(position - self.start)
            .filter(|_| self.is_foreseen)
            .map_or(0, |&token| token)
    }

    fn draw(&mut self, _: &mut [f32]) -> Option<TokenId> {
        let token = *self.tokens.get(self.drawn)?;
        (self.on_event)(Event::Token(token)).is_continue().then(|| self.drawn += 1).and(Some(token))
    }
}

/// Refuses a prompt whose constraints would take memory that the plan does not have.
pub fn check_constraints(prompt: &Prompt, are_planned: bool) -> Result<()> {
    let message =
        "this session has no memory planned for schemas or tools. Set `Options::constraints`.";
    (are_planned || !prompt.is_constrained())
        .then_some(())
        .ok_or_else(|| Error::new(ErrorKind::Request, message))
}
