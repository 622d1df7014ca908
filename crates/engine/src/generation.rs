//! One prompt on its way through a session: resumed, read in chunks, then decoded.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use spillway_models::Run;
use spillway_ops::SequenceId;
use spillway_store::Counters;

use crate::archive::Archive;
use crate::branches::Branches;
use crate::conversations::{Conversations, Keep};
use crate::drafts::Tally;
use crate::runner::{Memory, Runner};
use crate::sequence::Chunk;
use crate::vision::Shown;
use crate::{Event, Result, Stats, TokenId, machine};

/// A restored conversation waits so long for its hot experts, if the cache is still filling.
const WARMING: Duration = Duration::from_secs(2);

pub struct Generation {
    pub sequence: SequenceId,
    branches: Branches,
    prompt_tokens: usize,
    first_difference: Option<usize>,
    /// Before the first token is read, and after the prompt's last.
    start: Mark,
    end: Option<Mark>,
    /// Where it was last resumed.
    resumed_tokens: usize,
    is_restored: bool,
    pub drafts: Tally,
}

impl Generation {
    /// Resumes as much of `tokens` as is known. They must have been checked, and be admissible.
    pub fn begin(
        runner: &mut Runner,
        conversations: &mut Conversations,
        tokens: &[TokenId],
        images: &[Shown],
        branches: Branches,
    ) -> Result<Self> {
        let time = Instant::now();
        let (id, first_difference) = conversations.resume(&mut runner.memory, tokens)?;
        runner.show(id, images);
        conversations.claim(&mut runner.memory, id, tokens.len());
        let read_tokens = runner.memory.read_tokens(id);
        let sequence = runner.memory.sequence_mut(id);
        let held = sequence.len();
        sequence.anchor = branches.anchor;
        sequence.turn_start = if branches.turn > 0 { branches.turn } else { held };
        Ok(Self {
            sequence: id,
            branches: branches.resumed_at(held),
            prompt_tokens: tokens.len(),
            first_difference,
            resumed_tokens: held,
            is_restored: held > 0 && sequence.archived == held,
            start: Mark { time, ..Mark::now(&mut runner.memory, read_tokens) },
            end: None,
            drafts: Tally::default(),
        })
    }

    /// Takes over the figures of the same request's generation that was ended for lack of room.
    pub fn continuing(self, earlier: Self) -> Self {
        let Self { prompt_tokens, first_difference, start, end, drafts, .. } = earlier;
        Self { prompt_tokens, first_difference, start, end, drafts, ..self }
    }

    pub fn cached_tokens(&self) -> usize {
        self.start.tokens
    }

    /// The tokens that its sequence holds.
    pub fn held(&self, memory: &Memory) -> usize {
        memory.sequence(self.sequence).len()
    }

    /// Reads the next chunk of `tokens`, or the rest of a paused one. The last leaves its logits in
    /// the runner. `on_event` may stop it within a layer, which pauses the chunk or loses it. It is
    /// also paused, if it can be, once `should_pause` holds.
    pub fn read_chunk(
        &mut self,
        runner: &mut Runner,
        conversations: &mut Conversations,
        tokens: &[TokenId],
        should_pause: &dyn Fn() -> bool,
        on_event: &mut dyn FnMut(Event) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>> {
        let (id, position) = (self.sequence, self.held(&runner.memory));
        let cached = self.start.tokens.min(runner.memory.read_tokens(id));
        let mut report = |read_tokens: usize| {
            let (done_tokens, total_tokens) = (read_tokens - cached, tokens.len() - cached);
            on_event(Event::Prefill { done_tokens, total_tokens })
        };
        let count = if let Some(paused) = &runner.memory.sequence(id).chunk {
            let count = paused.tokens.len();
            conversations.make_room_to_resume(&mut runner.memory, id);
            count
        } else {
            match self.begin_chunk(runner, conversations, tokens, &mut || report(position))? {
                ControlFlow::Continue(count) => count,
                ControlFlow::Break(()) => return Ok(ControlFlow::Break(())),
            }
        };

        let can_pause = runner.memory.sequence(id).chunk.as_ref().is_some_and(Chunk::can_pause);
        let (layers, mut flow) =
            (runner.memory.arena().model.network().layers(), ControlFlow::Continue(()));
        let outcome = runner.prefill(id, &tokens[position..][..count], &mut |done_layers| {
            if report(position + count * done_layers / layers).is_break() {
                flow = ControlFlow::Break(());
            }
            // Finishing a single token costs little, and keeps the state.
            let leaves = flow.is_break() && count > 1 || can_pause && should_pause();
            if leaves && done_layers < layers {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        })?;
        if let ControlFlow::Continue(checkpoints) = outcome {
            conversations.adopt(&mut runner.memory, id, checkpoints)?;
        }
        if self.held(&runner.memory) == tokens.len() {
            self.finish_prompt(&mut runner.memory, conversations)?;
        }
        Ok(flow)
    }

    /// Keeps the state so far, cuts the next chunk, and takes its images through their tower. Gives
    /// its length.
    fn begin_chunk(
        &self,
        runner: &mut Runner,
        conversations: &mut Conversations,
        tokens: &[TokenId],
        in_tower: &mut dyn FnMut() -> ControlFlow<()>,
    ) -> Result<ControlFlow<(), usize>> {
        let (is_profiled, memory) = (runner.is_profiled(), &mut runner.memory);
        let (id, position, branches) = (self.sequence, self.held(memory), self.branches);
        let has_state = memory.arena().is_recurrent() && position > 0;
        assert!(!has_state || memory.sequence(id).settled, "the recurrent state was spoilt");
        conversations.drop_idle_chunks(memory);
        // Another request's chunk may have been paused since this one's claim.
        conversations.claim(memory, id, tokens.len());
        if has_state && branches.stops().contains(&position) {
            conversations.keep(memory, id, position, Keep::Branch)?;
        } else if position > self.resumed_tokens && position < branches.along {
            conversations.keep(memory, id, position, Keep::Along)?;
        }

        // A profile times whole operations.
        let most = if is_profiled { 0 } else { conversations.spare_checkpoints(memory) };
        let mut cut = branches.cut(memory, id, tokens.len(), most);
        if !conversations.archive.as_ref().is_some_and(Archive::must_economize) {
            branches.space(memory, id, &mut cut, most);
        }
        let run = Run { sequence: id, position, tokens: cut.tokens, tentative: 0 };
        let flow = runner.encode_images(run, in_tower)?;
        if flow.is_continue() {
            runner.memory.begin_chunk(id, &tokens[position..][..cut.tokens], &cut.checkpoints)?;
        }
        Ok(flow.map_continue(|()| cut.tokens))
    }

    /// Gives up its sequence. A paused chunk goes to the disk, unless it was only read ahead.
    pub fn end(&self, runner: &mut Runner, conversations: &mut Conversations) {
        if self.branches.turn > 0 {
            conversations.put_chunk_away(&mut runner.memory, self.sequence);
        }
        runner.show(self.sequence, &[]);
        conversations.release(&mut runner.memory, self.sequence);
    }

    fn finish_prompt(
        &mut self,
        memory: &mut Memory,
        conversations: &mut Conversations,
    ) -> Result<()> {
        if !memory.arena().is_recurrent() && self.branches.turn > 0 {
            conversations.keep(memory, self.sequence, self.branches.turn, Keep::Branch)?;
        }
        if self.is_restored {
            let deadline = Instant::now() + WARMING;
            memory.warm(&|| Instant::now() < deadline)?;
        }
        self.end.get_or_insert(Mark::now(memory, self.held(memory)));
        Ok(())
    }

    /// What it has cost so far, in a session of this back end that took so long to load.
    pub fn stats(
        &self,
        memory: &mut Memory,
        generated_tokens: usize,
        backend: &'static str,
        load_seconds: f64,
    ) -> Stats {
        let (start, now) = (self.start, Mark::now(memory, memory.read_tokens(self.sequence)));
        let end = self.end.unwrap_or(now);
        Stats {
            backend,
            prompt_tokens: self.prompt_tokens,
            cached_tokens: start.tokens,
            first_difference: self.first_difference,
            generated_tokens,
            load_seconds,
            prefill_tokens_per_second: end.tokens_per_second_since(start),
            decode_tokens_per_second: now.tokens_per_second_since(end),
            expert_hits: now.experts.hits - end.experts.hits,
            expert_misses: now.experts.misses - end.experts.misses,
            disk_bytes_read: now.disk_bytes - start.disk_bytes,
            decode_disk_bytes_read: now.disk_bytes - end.disk_bytes,
            drafted_tokens: self.drafts.drafted,
            accepted_drafts: self.drafts.accepted,
            draft_seconds: self.drafts.time.as_secs_f64(),
            peak_memory_bytes: machine::peak_resident_bytes(),
        }
    }
}

/// The clock and the counters at one moment of a call.
#[derive(Clone, Copy)]
struct Mark {
    time: Instant,
    /// That the call's sequence holds.
    tokens: usize,
    experts: Counters,
    disk_bytes: u64,
}

impl Mark {
    fn now(memory: &mut Memory, tokens: usize) -> Self {
        let (experts, disk_bytes) = (memory.counters(), memory.files().bytes_read());
        Self { time: Instant::now(), tokens, experts, disk_bytes }
    }

    fn tokens_per_second_since(self, earlier: Self) -> f64 {
        let seconds = (self.time - earlier.time).max(Duration::from_nanos(1)).as_secs_f64();
        self.tokens.saturating_sub(earlier.tokens) as f64 / seconds
    }
}
