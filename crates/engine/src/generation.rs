//! One prompt on its way through a session: resumed, read in chunks, then decoded.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use spillway_models::Run;
use spillway_ops::SequenceId;
use spillway_store::Counters;

use crate::arena::MINIMUM_CHUNK_TOKENS;
use crate::conversations::{Conversations, Keep};
use crate::drafts::Tally;
use crate::runner::{Memory, Runner};
use crate::vision::{Shown, whole_images};
use crate::{Event, Prompt, Result, Stats, TokenId, machine};

/// A restored conversation waits so long for its hot experts, if the cache is still filling.
const WARMING: Duration = Duration::from_secs(2);

/// A client that gives up on a prompt after so long may have timed out, and try again.
const TIMEOUT: Duration = Duration::from_secs(8);

/// The positions at which a prompt leaves checkpoints; zero for none.
#[derive(Clone, Copy, Default)]
pub struct Branches {
    /// After the system prompt and tools.
    anchor: usize,
    /// After the last image, which another question need not encode again.
    image: usize,
    /// Before the answer, which the next prompt may rewrite.
    turn: usize,
    /// Between chunks, up to here.
    along: usize,
}

impl Branches {
    pub fn of(prompt: &Prompt) -> Self {
        let turn = prompt.stable_tokens.min(prompt.tokens.len().saturating_sub(1));
        let image = prompt.images.last().map_or(0, |last| last.positions.end);
        Self { anchor: prompt.system_tokens.min(turn), image, turn, along: turn }
    }

    /// For a history that no answer follows yet.
    pub fn without_turn(self) -> Self {
        Self { turn: 0, ..self }
    }

    fn stops(self) -> [usize; 3] {
        [self.anchor, self.image, self.turn]
    }
}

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
        let sequence = runner.memory.sequence_mut(id);
        let held = sequence.len();
        sequence.anchor = branches.anchor;
        sequence.turn_start = if branches.turn > 0 { branches.turn } else { held };
        Ok(Self {
            sequence: id,
            branches,
            prompt_tokens: tokens.len(),
            first_difference,
            resumed_tokens: held,
            is_restored: held > 0 && sequence.archived == held,
            start: Mark { time, ..Mark::now(&mut runner.memory, held) },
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

    /// The length of the next chunk of `tokens`, at `most`.
    pub fn chunk_tokens(&self, memory: &Memory, tokens: &[TokenId], most: usize) -> usize {
        let (arena, sequence, held) =
            (memory.arena(), memory.sequence(self.sequence), self.held(memory));
        // Recurrent state can be kept only between passes.
        let stops = self.branches.stops().into_iter().filter(|_| arena.is_recurrent());
        let end = stops.filter(|&stop| stop > held).fold(tokens.len(), usize::min);
        let mut demand = memory.demand(1);
        demand.borrowed_bytes += sequence.image_load.rows_bytes;
        let most = most.min(sequence.patience_tokens.unwrap_or(usize::MAX));
        let count = arena.chunk_tokens(demand, self.sequence, end - held, most);
        whole_images(&sequence.unread_images, held..held + count) - held
    }

    /// Reads the next chunk of `tokens`, of at `most` so many. The last leaves its logits in the
    /// runner. `on_event` may stop it within a layer, which loses that chunk only.
    pub fn read_chunk(
        &mut self,
        runner: &mut Runner,
        conversations: &mut Conversations,
        tokens: &[TokenId],
        most: usize,
        on_event: &mut dyn FnMut(Event) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>> {
        let memory = &mut runner.memory;
        let (sequence, position) = (self.sequence, self.held(memory));
        if memory.arena().is_recurrent()
            && position > 0
            && self.branches.stops().contains(&position)
        {
            conversations.keep(memory, sequence, position, Keep::Branch)?;
        } else if position > self.resumed_tokens && position < self.branches.along {
            conversations.keep(memory, sequence, position, Keep::Along)?;
        }

        let count = self.chunk_tokens(memory, tokens, most);
        let run = Run { sequence, position, tokens: count, tentative: 0 };
        let (layers, cached) =
            (memory.arena().model.network().layers(), self.start.tokens.min(position));
        let (done_tokens, total_tokens) = (position - cached, tokens.len() - cached);
        let in_tower = &mut || on_event(Event::Prefill { done_tokens, total_tokens });
        if runner.encode_images(run, in_tower)?.is_break() {
            return Ok(ControlFlow::Break(()));
        }
        let (mut done_in_chunk, mut stopped) = (0, false);
        let flow = runner.prefill(run, &tokens[position..][..count], &mut |done_layers| {
            done_in_chunk = count * done_layers / layers;
            let done_tokens = done_tokens + done_in_chunk;
            stopped |= on_event(Event::Prefill { done_tokens, total_tokens }).is_break();
            // Finishing costs no more than a token, and keeps the state.
            if stopped && count > 1 && done_layers < layers {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        })?;

        // Shorter chunks let a retry get further each time. They grow back as they succeed.
        let patience = &mut runner.memory.sequence_mut(sequence).patience_tokens;
        *patience = if flow.is_break() && self.start.time.elapsed() > TIMEOUT {
            Some(((position - self.resumed_tokens + done_in_chunk) / 2).max(MINIMUM_CHUNK_TOKENS))
        } else {
            patience.and_then(|tokens| tokens.checked_mul(2))
        };
        if self.held(&runner.memory) == tokens.len() {
            self.finish_prompt(&mut runner.memory, conversations)?;
        }
        Ok(if stopped { ControlFlow::Break(()) } else { flow })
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
        let (start, now) = (self.start, Mark::now(memory, self.held(memory)));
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
