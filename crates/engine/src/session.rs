//! A loaded model, and the calls that use it one at a time.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, TryRecvError};
use std::time::Instant;

use spillway_ops::{Device, SequenceId};
use spillway_store::Access;

use crate::archive::Archive;
use crate::arena::Arena;
use crate::branches::Branches;
use crate::capacity::Capacity;
use crate::conversations::Conversations;
use crate::drafts::{Drafting, Drawer};
use crate::generation::Generation;
use crate::recovery::Recovery;
use crate::rest::Rest;
use crate::runner::{EachRow, Memory, Runner};
use crate::script::Script;
use crate::vision::{Load, Shown};
use crate::writer::{Writer, Writing};
use crate::{
    Answer, Choice, Drafts, Error, Event, FinishReason, Model, Options, Profile, Prompt, Result,
    Sampling, Stats, TokenId, copies, governor,
};

/// A loaded model. Each call is given a whole prompt, and works out how much of it can be reused
/// from earlier ones. After an error it can be used again, unless the model's files have changed.
/// A [`crate::Service`] shares a session among callers.
pub struct Session {
    runner: Runner,
    conversations: Conversations,
    drafting: Drafting,
    recovery: Recovery,
    capacity: Capacity,
    backend: &'static str,
    choice: Option<Choice>,
    load_seconds: f64,
}

impl Session {
    pub(crate) fn load(
        device: Box<dyn Device>,
        recovery: Recovery,
        capacity: Capacity,
        options: Options,
        choice: Option<Choice>,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Self> {
        let (start, name, arena) = (Instant::now(), device.backend(), &capacity.arena);
        let manifest = arena.model.network().manifest();
        let files = Arc::new(copies::open(&arena.model, &options, progress)?);
        let vectors = manifest.vectors.iter().flat_map(|vector| &vector.sources);
        let total_bytes =
            manifest.matrices.iter().chain(vectors).map(|matrix| matrix.bytes() as u64).sum();
        let mut done_bytes = 0;
        let backend = device.load(manifest, files.clone(), arena.ceiling(), &mut |bytes| {
            done_bytes += bytes as u64;
            progress(done_bytes, total_bytes);
        })?;
        let mut runner = Runner::new(backend, arena.clone(), files)?;
        let memory = &mut runner.memory;
        memory.files().check()?;
        // A card's cache is not in the host's memory, and the host's own is pinned, so there the
        // governor would have nothing to give.
        if options.memory.is_none() && arena.costs.card_bytes.is_none() {
            memory.govern(options.idle_release);
            governor::start(&arena.ration, capacity.budgets.host_bytes)?;
        }
        memory.commit_slots()?;
        let archive = options.state.map(|state| Archive::new(state, memory, &recovery.numerics));
        Ok(Self {
            conversations: Conversations::new(memory, archive.transpose()?),
            runner,
            drafting: Drafting::new(options.drafts),
            recovery,
            capacity,
            backend: name,
            choice,
            load_seconds: start.elapsed().as_secs_f64(),
        })
    }

    /// The model that is loaded.
    pub fn model(&self) -> &Model {
        &self.arena().model
    }

    /// Why it runs where it does. This is the [plan's](crate::Plan::choice), unless that back end
    /// could not load the model.
    pub fn choice(&self) -> Option<&Choice> {
        self.choice.as_ref()
    }

    /// The most tokens in a prompt and its answer. If another back end had to stand in for the
    /// plan's, an automatic context may be shorter than planned.
    pub fn context(&self) -> usize {
        self.arena().context
    }

    /// False if the file system refused direct reads. The budget still holds, at some cost in speed.
    pub fn reads_directly(&self) -> bool {
        self.memory().files().access() != Access::Buffered
    }

    /// Sets who hears of a checkpoint that could not be saved or restored. By default nobody does.
    pub fn on_warning(&mut self, warn: impl Fn(&str) + Send + 'static) {
        self.on_checkpoint_error(move |error| warn(&error.to_string()));
    }

    /// The same, for a caller who words the [fixes](Error::fixes) itself.
    pub fn on_checkpoint_error(&mut self, warn: impl Fn(&Error) + Send + 'static) {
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
        self.capacity.check_constraints(prompt)?;
        let mut writer = Writer::new(self.model(), prompt, sampling, self.arena().context)?;
        self.with_generation(prompt, Branches::of(prompt), |session, generation| {
            let flow = session.read_all(generation, prompt.tokens(), &mut on_event)?;
            let (mut outcome, on_event) = (None, &mut on_event);
            let writing = &mut Writing { writer: &mut writer, outcome: &mut outcome, on_event };
            let mut next = flow.continue_value().and_then(|()| writing.draw(session.logits()));
            while let Some(token) = next {
                session.decode_alone(generation, token, writing)?;
                next = writing.unread();
            }
            let reason = outcome.unwrap_or(Ok(FinishReason::Cancelled))?;
            let stats = session.stats(generation, writer.tokens().len());
            Ok(writer.finish(reason, stats, &mut |event| _ = on_event(event)))
        })
    }

    /// Fills the empty slots of the expert caches, hottest experts first, so that the next prompt
    /// does not start cold. It stops early if other programs need the memory.
    pub fn fill_caches(&mut self) {
        let mut rest = self.begin_rest();
        while rest.is_filling() {
            rest.step(&mut self.runner.memory, &|| false);
        }
        rest.end(self.memory());
    }

    /// Calls `wait`, which may be for the user's next line. Meanwhile another thread does what an
    /// idle [`crate::Service`] does: it fills the caches, and gives their memory back as it must.
    pub fn rest_during<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        let (waiting, ended) = mpsc::channel::<()>();
        let work = move || {
            let mut rest = self.begin_rest();
            let has_ended = || ended.try_recv() != Err(TryRecvError::Empty);
            while ended.recv_timeout(rest.pause(self.memory())) == Err(RecvTimeoutError::Timeout) {
                rest.step(&mut self.runner.memory, &has_ended);
            }
            rest.end(self.memory());
        };
        std::thread::scope(|scope| {
            // Without the thread, the caches only stay as they are.
            let _ = std::thread::Builder::new().name("rest".into()).spawn_scoped(scope, work);
            let _waiting = waiting;
            wait()
        })
    }

    /// The logits after a prompt.
    pub fn next_logits(&mut self, prompt: &Prompt) -> Result<&[f32]> {
        let go_on = &mut |_: Event| ControlFlow::Continue(());
        self.with_generation(prompt, Branches::default(), |session, generation| {
            session.read_all(generation, prompt.tokens(), go_on).map(drop)
        })?;
        Ok(self.logits())
    }

    /// Reads `tokens` afresh, and gives `row` each one's position and the logits that follow it.
    pub fn score(&mut self, tokens: &[TokenId], mut row: impl FnMut(usize, &[f32])) -> Result<()> {
        self.capacity.check(tokens)?;
        self.forget_all();
        self.runner.memory.recover(&self.recovery)?;
        self.runner.score(SequenceId(0), tokens, &mut |position, logits| row(position, logits))
    }

    /// Times reading a prompt afresh, then decoding with `continuation` in place of sampled tokens.
    /// A fixed number of drafts are made and then all taken to be right, which times their cost.
    pub fn benchmark(
        &mut self,
        prompt: &Prompt,
        continuation: &[TokenId],
        mut on_event: impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<Stats> {
        self.capacity.check(&[prompt.tokens(), continuation].concat())?;
        self.forget_all();
        let archive = self.conversations.archive.take();
        let stats = self.with_generation(prompt, Branches::default(), |session, generation| {
            let flow = session.read_all(generation, prompt.tokens(), &mut on_event)?;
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
                session.decode_alone(generation, token, script)?;
                next = continuation[..script.drawn].get(session.held(generation) - start).copied();
            }
            Ok(session.stats(generation, script.drawn))
        });
        self.conversations.archive = archive;
        stats
    }

    /// Records which experts each token picks from now on, for `spillway replay`.
    pub fn start_trace(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.runner.memory.start_trace(path.as_ref())
    }

    /// Closes the trace, and reports a write that failed.
    pub fn finish_trace(&mut self) -> Result<()> {
        self.runner.memory.finish_trace()
    }

    /// Times the phases of every pass from now on.
    pub fn start_profile(&mut self) {
        self.runner.replace_profile(Some(Profile::default()));
    }

    /// Ends that, and gives the result if a profile was started.
    pub fn finish_profile(&mut self) -> Option<Profile> {
        self.runner.replace_profile(None)
    }

    fn with_generation<T>(
        &mut self,
        prompt: &Prompt,
        branches: Branches,
        work: impl FnOnce(&mut Self, &mut Generation) -> Result<T>,
    ) -> Result<T> {
        self.capacity.check_prompt(prompt)?;
        let mut generation = self.begin(prompt.tokens(), &prompt.images, branches)?;
        let result = work(self, &mut generation);
        self.end(&generation);
        result
    }

    /// Reads what the generation lacks of `tokens`.
    fn read_all(
        &mut self,
        generation: &mut Generation,
        tokens: &[TokenId],
        on_event: &mut dyn FnMut(Event) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>> {
        while self.held(generation) < tokens.len() {
            if self.read_chunk(generation, tokens, &|| false, on_event)?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}

/// The steps of a generation, in order. A service takes them for several requests in turn.
impl Session {
    pub(crate) fn can_admit(&self, tokens: usize, images: Load) -> bool {
        self.conversations.can_admit(self.memory(), tokens, images)
    }

    /// The tokens must have been checked, and be admissible. The generation must be [ended](Self::end).
    pub(crate) fn begin(
        &mut self,
        tokens: &[TokenId],
        images: &[Shown],
        branches: Branches,
    ) -> Result<Generation> {
        self.runner.memory.recover(&self.recovery)?;
        Generation::begin(&mut self.runner, &mut self.conversations, tokens, images, branches)
    }

    pub(crate) fn read_chunk(
        &mut self,
        generation: &mut Generation,
        tokens: &[TokenId],
        should_pause: &dyn Fn() -> bool,
        on_event: &mut dyn FnMut(Event) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>> {
        generation.read_chunk(
            &mut self.runner,
            &mut self.conversations,
            tokens,
            should_pause,
            on_event,
        )
    }

    /// Whether a paused chunk fits beside the other requests.
    pub(crate) fn can_resume(&self, generation: &Generation) -> bool {
        self.conversations.can_resume(self.memory(), generation.sequence)
    }

    /// How many of a prompt's tokens neither memory nor the disk has.
    pub(crate) fn unknown_tokens(&mut self, tokens: &[TokenId]) -> usize {
        tokens.len() - self.conversations.known_tokens(&self.runner.memory, tokens)
    }

    /// The logits after the last chunk.
    pub(crate) fn logits(&mut self) -> &mut [f32] {
        self.runner.logits()
    }

    /// Makes room for so many more tokens. It cannot if other requests need it.
    pub(crate) fn claim(&mut self, generation: &Generation, tokens: usize) -> bool {
        let positions = self.held(generation) + tokens;
        self.conversations.claim(&mut self.runner.memory, generation.sequence, positions)
    }

    /// Reads `token` into a generation that runs alone, and draws at least one more.
    pub(crate) fn decode_alone(
        &mut self,
        generation: &mut Generation,
        token: TokenId,
        drawer: &mut dyn Drawer,
    ) -> Result<()> {
        let step = self.drafting.step(self.memory(), (generation.sequence, token), drawer);
        self.claim(generation, step.tokens());
        self.drafting.decode(&mut self.runner, step, drawer, &mut generation.drafts)
    }

    /// Reads one token into each of several, which have claimed the room.
    pub(crate) fn decode_batch(
        &mut self,
        rows: &[(SequenceId, TokenId)],
        needed_logits: usize,
        each_row: EachRow,
    ) -> Result<()> {
        self.runner.decode(rows, needed_logits, each_row)
    }

    pub(crate) fn stats(&mut self, generation: &Generation, generated_tokens: usize) -> Stats {
        generation.stats(&mut self.runner.memory, generated_tokens, self.backend, self.load_seconds)
    }

    pub(crate) fn end(&mut self, generation: &Generation) {
        generation.end(&mut self.runner, &mut self.conversations);
    }
}

/// What a service looks at, and looks after between requests.
impl Session {
    pub(crate) fn backend(&self) -> &'static str {
        self.backend
    }

    pub(crate) fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    pub(crate) fn arena(&self) -> &Arena {
        &self.capacity.arena
    }

    pub(crate) fn archive(&self) -> Option<&Archive> {
        self.conversations.archive.as_ref()
    }

    pub(crate) fn memory(&self) -> &Memory {
        &self.runner.memory
    }

    pub(crate) fn memory_mut(&mut self) -> &mut Memory {
        &mut self.runner.memory
    }

    pub(crate) fn held(&self, generation: &Generation) -> usize {
        generation.held(self.memory())
    }

    /// Until a pass has run, the hottest experts are those of when the model was last used.
    pub(crate) fn begin_rest(&mut self) -> Rest {
        let memory = &mut self.runner.memory;
        if let Some(archive) = &mut self.conversations.archive
            && memory.heat().all(|(heat, _)| heat == 0)
        {
            let _ = archive.recall_latest(memory);
        }
        Rest::begin(memory)
    }

    /// Takes every conversation out of memory, saving what the disk lacks of them.
    pub(crate) fn forget_all(&mut self) {
        self.memory().ids().for_each(|id| self.conversations.retire(&mut self.runner.memory, id));
    }
}
