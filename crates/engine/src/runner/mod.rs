//! Passes through the model: tokens go into sequences, and logits come out.

mod images;
mod memory;
mod shortlists;
mod splitter;

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use spillway_models::{Pass, Run};
use spillway_ops::{Backend, MOST_SEQUENCES, Operations, SequenceId, batches};
use spillway_store::Files;

use self::images::{Encoded, Images};
use self::shortlists::Shortlists;
use self::splitter::Splitter;
use crate::arena::{Arena, Demand, LOGIT_ROWS, MOST_PARALLEL, decoded_rows};
use crate::profile::{Profile, timed};
use crate::sampler::ALL_LOGITS;
use crate::sequence::{Checkpoint, Chunk};
use crate::tables::Tables;
use crate::vision::Shown;
use crate::{Error, ErrorKind, Model, Result, TokenId, state};

pub use memory::{Memory, scored_rows_bytes};

/// Called with the number of layers done. It may stop the pass.
pub type AfterLayer<'a> = &'a mut dyn FnMut(usize) -> ControlFlow<()>;

/// Called with a row of the pass, and the logits after its token.
pub type EachRow<'a> = &'a mut dyn FnMut(usize, &mut [f32]);

/// The host memory for rows of the tables, for state on its way and for the logits of a batch.
pub fn staging_bytes(model: &Model, parallel: usize) -> usize {
    let logit_floats = decoded_rows(model, parallel) * model.vocabulary_size();
    let output_floats = MOST_SEQUENCES * model.network().frame(1).previous.width;
    let floats = logit_floats + Shortlists::floats(model, parallel) + output_floats;
    Tables::bytes(model) + state::layer_bytes(model) + 4 * floats
}

pub struct Runner {
    pub memory: Memory,
    tables: Tables,
    images: Images,
    /// The rows that were last asked for.
    logits: Vec<f32>,
    shortlists: Shortlists,
    profile: Option<Profile>,
}

impl Runner {
    pub fn new(backend: Box<dyn Backend>, arena: Arena, files: Arc<Files>) -> Result<Self> {
        let model = &arena.model;
        model.network().read_constants(|extent, bytes| files.read(extent, bytes))?;
        model.network().read_vocabulary(|token| model.token_bytes(token))?;
        Ok(Self {
            tables: Tables::new(model, &files)?,
            images: Images::default(),
            logits: vec![0.0; decoded_rows(model, arena.parallel) * model.vocabulary_size()],
            shortlists: Shortlists::new(&arena, &*backend),
            profile: None,
            memory: Memory::new(backend, arena, files),
        })
    }

    /// The logits that the last pass of a single sequence left.
    pub fn logits(&mut self) -> &mut [f32] {
        &mut self.logits[..self.memory.arena.model.vocabulary_size()]
    }

    /// Starts or ends a profile, and gives the one before.
    pub fn replace_profile(&mut self, profile: Option<Profile>) -> Option<Profile> {
        std::mem::replace(&mut self.profile, profile)
    }

    pub fn is_profiled(&self) -> bool {
        self.profile.is_some()
    }

    /// Says which images a sequence's tokens have, for as long as a request uses it.
    pub fn show(&mut self, sequence: SequenceId, images: &[Shown]) {
        self.images.show(&mut self.memory, sequence, images);
    }

    /// Takes the images of `run` through their tower, for the next pass. `after_layer` may stop it.
    pub fn encode_images(
        &mut self,
        run: Run,
        after_layer: &mut dyn FnMut() -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>> {
        self.images.encode(&mut self.memory, run, after_layer)
    }

    /// Takes `tokens`, a sequence's [chunk](Memory::begin_chunk), through the layers that are left.
    /// At the end it gives the chunk's checkpoints, and leaves the [logits](Self::logits) after it.
    /// If `after_layer` stops it sooner, the chunk is paused if it can be, and otherwise lost.
    pub fn prefill(
        &mut self,
        sequence: SequenceId,
        tokens: &[TokenId],
        after_layer: AfterLayer,
    ) -> Result<ControlFlow<(), Vec<Checkpoint>>> {
        let position = self.memory.sequence(sequence).len();
        let run = Run { sequence, position, tokens: tokens.len(), tentative: 0 };
        let (last_row, mut done_layers) = ((run.tokens - 1..run.tokens, ALL_LOGITS), 0);
        let after_layer = &mut |done| {
            done_layers = done;
            after_layer(done)
        };
        let flow = self.pass(&[run], tokens, last_row, after_layer, &mut |_, _| {});
        let chunk = self.memory.sequence_mut(sequence).chunk.take();
        if flow?.is_continue() {
            images::forget_read(&mut self.memory, sequence);
            return Ok(ControlFlow::Continue(
                chunk.map_or_else(Vec::new, |chunk| chunk.checkpoints),
            ));
        }
        if let Some(mut chunk) = chunk.filter(Chunk::can_pause) {
            let mut rest: &mut [f32] = bytemuck::cast_slice_mut(&mut chunk.rows);
            for rows in self.memory.arena.model.network().frame(run.tokens).carried() {
                let floats = rest.split_off_mut(..rows.floats().len()).expect("sized alike");
                self.memory.backend.read(rows, floats)?;
            }
            self.memory.sequence_mut(sequence).chunk = Some(Chunk { done_layers, ..chunk });
        }
        Ok(ControlFlow::Break(()))
    }

    /// Adds a token to each of some sequences, which have claimed the room, in one pass. Here and
    /// below, all but the `needed` highest logits of a row may be minus infinity.
    pub fn decode(
        &mut self,
        batch: &[(SequenceId, TokenId)],
        needed: usize,
        each_row: EachRow,
    ) -> Result<()> {
        let (mut runs, mut tokens) = ([Run::default(); MOST_PARALLEL], [0; MOST_PARALLEL]);
        for (row, &(sequence, token)) in batch.iter().enumerate() {
            let position = self.memory.sequence(sequence).len();
            (runs[row], tokens[row]) = (Run { sequence, position, tokens: 1, tentative: 0 }, token);
        }
        let (rows, go_on) = (batch.len(), &mut |_| ControlFlow::Continue(()));
        self.pass(&runs[..rows], &tokens[..rows], (0..rows, needed), go_on, each_row).map(drop)
    }

    /// Reads `tokens` into an empty sequence, and gives `each_row` the logits after every one.
    pub fn score(
        &mut self,
        sequence: SequenceId,
        tokens: &[TokenId],
        each_row: EachRow,
    ) -> Result<()> {
        while let position = self.memory.sequence(sequence).len()
            && position < tokens.len()
        {
            let (demand, rest) = (self.memory.demand(usize::MAX), &tokens[position..]);
            let count = self.memory.arena.chunk_tokens(demand, sequence, rest.len(), usize::MAX);
            let run = Run { sequence, position, tokens: count, tentative: 0 };
            let go_on = &mut |_| ControlFlow::Continue(());
            _ = self.pass(
                &[run],
                &rest[..count],
                (0..count, ALL_LOGITS),
                go_on,
                &mut |row, logits| each_row(position + row, logits),
            )?;
        }
        Ok(())
    }

    /// Reads a token and the drafts after it, and keeps the drafts for as long as `draw` gives them
    /// from the logits before. Says how many it kept.
    pub fn verify(
        &mut self,
        (run, tokens): (Run, &[TokenId]),
        demand: Demand,
        needed: usize,
        draw: &mut dyn FnMut(&mut [f32]) -> Option<TokenId>,
    ) -> Result<usize> {
        let images = &self.images.spans.clone();
        let (pass, mut accepted) =
            (Pass { runs: &[run], images, block_tokens: self.memory.arena.costs.block_tokens }, 0);
        _ = self.forward(pass, tokens, demand, &mut |_| ControlFlow::Continue(()))?;
        self.give_logits(pass, (0..run.tokens, needed), &mut |row, logits| {
            accepted = row;
            let is_right = draw(logits).is_some_and(|token| tokens.get(row + 1) == Some(&token));
            if is_right { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        self.settle(pass, tokens, run.tentative - accepted)?;
        let network = self.memory.arena.model.network();
        let phases = self.profile.as_mut().map(|profile| profile.of(pass));
        timed(&mut *self.memory.backend, network.manifest(), phases, false, |ops| {
            network.accept(ops, pass, accepted)
        })?;
        // A device does that while the next token's embedding is read.
        self.memory.backend.start();
        Ok(accepted)
    }

    /// The draft head's logits after `token`, unless they are not finite. Only the first `outputs`
    /// tokens can be drawn from them. A run beyond the end of its sequence follows the last draft.
    pub fn draft(
        &mut self,
        run: Run,
        token: TokenId,
        outputs: usize,
        needed: usize,
    ) -> Result<Option<&mut [f32]>> {
        let (network, sequence) =
            (self.memory.arena.model.network(), &self.memory.sequences[run.sequence.0]);
        let (frame, is_chained) = (network.frame(1), run.position > sequence.len());
        self.tables.write_embedding(&mut *self.memory.backend, frame, token)?;
        if !is_chained {
            self.memory.backend.write(frame.x, &sequence.output);
        }
        let logits = &mut self.logits[..network.vocabulary_size()];
        let (guessable, others) = logits.split_at_mut(outputs);
        others.fill(f32::NEG_INFINITY);
        let backend = &mut *self.memory.backend;
        let made = network.draft(backend, (run, &self.images.spans), is_chained, outputs)?;
        let read = |out: &mut [f32]| network.read_logits(backend, made, out);
        let is_whole = self.shortlists.read(needed, (guessable, outputs), read)?;
        Ok((!is_whole || are_finite(guessable)).then_some(logits))
    }

    /// Adds `tokens` to the ends of the sequences of `runs`, and gives the logits of `rows`. If it
    /// is stopped or fails, the sequences keep only the keys and values that they had.
    fn pass(
        &mut self,
        runs: &[Run],
        tokens: &[TokenId],
        rows: (Range<usize>, usize),
        after_layer: AfterLayer,
        each_row: EachRow,
    ) -> Result<ControlFlow<()>> {
        let images = &self.images.spans.clone();
        let pass = Pass { runs, images, block_tokens: self.memory.arena.costs.block_tokens };
        if self.forward(pass, tokens, self.memory.demand(rows.0.len()), after_layer)?.is_break() {
            return Ok(ControlFlow::Break(()));
        }
        // A device reports a failure only when it is next waited for, which this does.
        self.give_logits(pass, rows, &mut |row, logits| {
            each_row(row, logits);
            ControlFlow::Continue(())
        })?;
        self.settle(pass, tokens, 0)?;
        Ok(ControlFlow::Continue(()))
    }

    fn forward(
        &mut self,
        pass: Pass,
        tokens: &[TokenId],
        mut demand: Demand,
        after_layer: AfterLayer,
    ) -> Result<ControlFlow<()>> {
        let (memory, encoded) = (&mut self.memory, std::mem::take(&mut self.images.encoded));
        demand.borrowed_bytes += encoded.iter().map(Encoded::bytes).sum::<u64>();
        for run in pass.runs {
            demand.positions[run.sequence.0] = run.position + run.tokens;
            memory.sequence_mut(run.sequence).settled = false;
        }
        memory.reserve(demand, tokens.len())?;

        let (backend, network) = (&mut *memory.backend, memory.arena.model.network());
        let frame = network.frame(tokens.len());
        let id = pass.runs[0].sequence.0;
        if let Some(paused) = memory.sequences[id].chunk.as_ref().filter(|it| it.done_layers > 0) {
            let mut rest: &[f32] = bytemuck::cast_slice(&paused.rows);
            for rows in frame.carried() {
                backend.write(rows, rest.split_off(..rows.floats().len()).expect("sized alike"));
            }
        } else {
            // The rows first, or they would wait behind the experts that the routes name.
            self.tables.write(backend, (pass.runs, tokens), &memory.sequences)?;
            self.tables.write_routes(backend, tokens);
        }
        encoded.into_iter().for_each(|image| image.write(backend, frame));
        for (number, run) in pass.runs.iter().enumerate().filter(|_| network.has_drafts()) {
            let output = &memory.sequences[run.sequence.0].output;
            backend.write(frame.previous.slice(number..number + 1), output);
        }
        let chunk = memory.sequences[id].chunk.as_mut();
        let done_layers = chunk.as_ref().map_or(0, |chunk| chunk.done_layers);
        let mut forward =
            |ops: &mut dyn Operations| network.resume(ops, pass, done_layers, after_layer);
        if let Some(Chunk { checkpoints, .. }) = chunk.filter(|chunk| !chunk.checkpoints.is_empty())
        {
            let states = &network.manifest().states;
            return Ok(forward(&mut Splitter { backend, states, checkpoints })?);
        }
        let mut phases = self.profile.as_mut().map(|profile| profile.of(pass));
        phases.iter_mut().for_each(|phases| phases.tokens += tokens.len());
        Ok(timed(backend, network.manifest(), phases, false, forward)?)
    }

    /// The rows after the one at which `each_row` stops may be neither made nor read.
    fn give_logits(
        &mut self,
        pass: Pass,
        (rows, needed): (Range<usize>, usize),
        each_row: &mut dyn FnMut(usize, &mut [f32]) -> ControlFlow<()>,
    ) -> Result<()> {
        let (network, vocabulary) =
            (self.memory.arena.model.network(), self.memory.arena.model.vocabulary_size());
        // Scoring borrows more rows than a batch has. Those of drafts come in turns.
        let (floats, mut borrowed) = (rows.len().min(LOGIT_ROWS) * vocabulary, Vec::new());
        let buffer = if floats > self.logits.len() && pass.runs[0].tentative == 0 {
            borrowed.resize(floats, 0.0);
            &mut borrowed
        } else {
            &mut self.logits
        };
        for first in rows.clone().step_by(LOGIT_ROWS) {
            let rows = first..rows.end.min(first + LOGIT_ROWS);
            let mut made = None;
            for some in batches(rows.len(), buffer.len() / vocabulary) {
                let logits = &mut buffer[..some.len() * vocabulary];
                let is_whole = self.shortlists.read(needed, (logits, vocabulary), |out| {
                    let phases = self.profile.as_mut().map(|profile| profile.of(pass));
                    timed(&mut *self.memory.backend, network.manifest(), phases, true, |ops| {
                        let all =
                            made.map_or_else(|| network.logits(ops, pass, rows.clone()), Ok)?;
                        made = Some(all);
                        network.read_logits(ops, all.slice(some.clone()), out)
                    })
                })?;
                // Every read of the pass has ended, and nothing of it has been handed out or kept.
                self.memory.files().check()?;
                for (row, logits) in some.zip(logits.chunks_exact_mut(vocabulary)) {
                    if is_whole {
                        check_finite(logits)?;
                    }
                    if each_row(first + row, logits).is_break() {
                        return Ok(());
                    }
                }
            }
        }
        Ok(())
    }

    /// Adds a pass's tokens to their sequences, but for the last so many.
    fn settle(&mut self, pass: Pass, tokens: &[TokenId], rejected: usize) -> Result<()> {
        let (network, mut start) = (self.memory.arena.model.network(), 0);
        for run in pass.runs {
            let (sequence, end) =
                (&mut self.memory.sequences[run.sequence.0], start + run.tokens - rejected);
            if network.has_drafts() {
                self.memory.backend.read(
                    network.frame(tokens.len()).x.slice(end - 1..end),
                    &mut sequence.output,
                )?;
            }
            sequence.tokens.extend(&tokens[start..end]);
            (sequence.settled, start) = (true, end);
        }
        Ok(())
    }
}

fn are_finite(logits: &[f32]) -> bool {
    logits.iter().fold(true, |finite, logit| finite & logit.is_finite())
}

fn check_finite(logits: &[f32]) -> Result<()> {
    let message = "the model gave logits that are not finite, so its weights are damaged or the back end is at fault. Download it again if its checksum is not the publisher's, or else use another back end.";
    are_finite(logits).then_some(()).ok_or_else(|| Error::new(ErrorKind::Model, message))
}
