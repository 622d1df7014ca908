//! A back end and its sequences: passes through the model, and state in and out.

use std::ops::{ControlFlow, Range};
use std::path::Path;
use std::sync::Arc;

use spillway_models::{ImageSpan, Pass, Run};
use spillway_ops::{Backend, MOST_SEQUENCES, MixtureId, Operations, SequenceId, Shares};
use spillway_store::{Counters, Files};

use crate::arena::{Arena, Demand, LOGIT_ROWS, decoded_rows};
use crate::profile::{Profile, timed};
use crate::sequence::Sequence;
use crate::state::{self, Part};
use crate::tables::Tables;
use crate::vision::Encoded;
use crate::{Error, ErrorKind, Model, Result, TokenId};

/// Hot experts are read so many at a time, which gives each layer several reads in flight.
const WARMING_EXPERTS: usize = 512;

/// Called with the number of layers done. It may stop the pass.
pub type AfterLayer<'a> = &'a mut dyn FnMut(usize) -> ControlFlow<()>;

/// Called with a row of the pass, and the logits after its token.
pub type EachRow<'a> = &'a mut dyn FnMut(usize, &mut [f32]);

/// The host memory for rows of the tables, for state on its way and for the logits of a batch.
pub fn staging_bytes(model: &Model, parallel: usize) -> usize {
    let logit_floats = decoded_rows(model, parallel) * model.vocabulary_size();
    let output_floats = MOST_SEQUENCES * model.network().frame(1).previous.width;
    Tables::bytes(model) + state::layer_bytes(model) + 4 * (logit_floats + output_floats)
}

/// The host memory for the logits of a pass that is scored.
pub fn scored_rows_bytes(model: &Model) -> u64 {
    (LOGIT_ROWS * model.vocabulary_size() * 4) as u64
}

pub struct Runner {
    pub backend: Box<dyn Backend>,
    pub arena: Arena,
    pub files: Arc<Files>,
    pub sequences: Vec<Sequence>,
    pub shares: Shares,
    /// The rows that were last asked for.
    pub logits: Vec<f32>,
    pub profile: Option<Profile>,
    /// The images of the sequences that requests are using.
    pub spans: Arc<[ImageSpan]>,
    pub encoded: Vec<Encoded>,
    tables: Tables,
    layer: Vec<u8>,
}

impl Runner {
    pub fn new(backend: Box<dyn Backend>, arena: Arena, files: Arc<Files>) -> Result<Self> {
        let model = &arena.model;
        model.network().read_constants(|extent, bytes| files.read(extent, bytes))?;
        let sequence = || Sequence {
            tokens: Vec::with_capacity(arena.context),
            output: vec![0.0; model.network().frame(1).previous.width],
            ..Sequence::default()
        };
        Ok(Self {
            backend,
            tables: Tables::new(model, &files)?,
            files,
            sequences: std::iter::repeat_with(sequence).take(arena.sequences()).collect(),
            shares: Shares::default(),
            profile: None,
            spans: Arc::default(),
            encoded: Vec::new(),
            logits: vec![0.0; decoded_rows(model, arena.parallel) * model.vocabulary_size()],
            layer: vec![0; state::layer_bytes(model)],
            arena,
        })
    }

    pub fn ids(&self) -> impl Iterator<Item = SequenceId> + use<> {
        (0..self.sequences.len()).map(SequenceId)
    }

    /// How many checkpoints are in memory, counting one that is shared once.
    pub fn checkpoints(&self) -> usize {
        let all = self.sequences.iter().flat_map(|sequence| &sequence.checkpoints);
        all.map(|kept| (Arc::strong_count(&kept.bytes) as f64).recip()).sum::<f64>().round()
            as usize
    }

    /// What the sequences hold now, for a pass that gives so many rows of logits.
    pub fn demand(&self, logit_rows: usize) -> Demand {
        let model = &self.arena.model;
        let mut positions = [0; MOST_SEQUENCES];
        positions
            .iter_mut()
            .zip(&self.sequences)
            .for_each(|(held, sequence)| *held = sequence.len());
        let is_scoring = logit_rows.min(LOGIT_ROWS) > decoded_rows(model, self.arena.parallel);
        let borrowed_bytes = self.checkpoints() as u64 * self.arena.checkpoint_bytes
            + if is_scoring { scored_rows_bytes(model) } else { 0 };
        Demand { positions, logit_rows: logit_rows.min(LOGIT_ROWS), borrowed_bytes }
    }

    /// Divides the memory for a pass of `tokens`, or with one token for the time between passes.
    pub fn reserve(&mut self, demand: Demand, tokens: usize) -> Result<()> {
        self.divide(demand, self.arena.shares(demand, tokens))
    }

    pub fn divide(&mut self, demand: Demand, shares: Shares) -> Result<()> {
        self.arena.announce(demand, shares);
        if shares != self.shares {
            self.shares = Shares::default();
            self.backend.reserve(shares)?;
            self.shares = shares;
        }
        Ok(())
    }

    /// Adds `tokens` to the ends of the sequences of `runs`, and gives the logits of `rows`. If it
    /// is stopped or fails, the sequences keep only the keys and values that they had.
    pub fn pass(
        &mut self,
        runs: &[Run],
        tokens: &[TokenId],
        rows: Range<usize>,
        after_layer: AfterLayer,
        each_row: EachRow,
    ) -> Result<ControlFlow<()>> {
        let images = &self.spans.clone();
        let pass = Pass { runs, images, block_tokens: self.arena.costs.block_tokens };
        if self.forward(pass, tokens, rows.len(), after_layer)?.is_break() {
            return Ok(ControlFlow::Break(()));
        }
        // A device reports a failure only when it is next waited for, which this does.
        self.give_logits(pass, rows, each_row)?;
        self.settle(pass, tokens, 0)?;
        Ok(ControlFlow::Continue(()))
    }

    /// Reads a token and the drafts after it, and keeps the drafts for as long as `draw` gives them
    /// from the logits before. Says how many it kept.
    pub fn verify(
        &mut self,
        run: Run,
        tokens: &[TokenId],
        draw: &mut dyn FnMut(&mut [f32]) -> Option<TokenId>,
    ) -> Result<usize> {
        let images = &self.spans.clone();
        let (pass, mut accepted) =
            (Pass { runs: &[run], images, block_tokens: self.arena.costs.block_tokens }, 0);
        _ = self.forward(pass, tokens, run.tokens, &mut |_| ControlFlow::Continue(()))?;
        self.give_logits(pass, 0..run.tokens, &mut |row, logits| {
            if row == accepted
                && draw(logits).is_some_and(|token| tokens.get(row + 1) == Some(&token))
            {
                accepted += 1;
            }
        })?;
        self.settle(pass, tokens, run.tentative - accepted)?;
        let network = self.arena.model.network();
        let phases = self.profile.as_mut().map(|profile| profile.of(pass));
        timed(&mut *self.backend, network.manifest(), phases, false, |ops| {
            network.accept(ops, pass, accepted)
        })?;
        // A device does that while the next token's embedding is read.
        self.backend.start();
        Ok(accepted)
    }

    /// The draft head's logits after `token`, unless they are not finite. A run beyond the end of its
    /// sequence follows the last draft. The drafts will take the sequence to so many `positions`.
    pub fn draft(
        &mut self,
        run: Run,
        token: TokenId,
        positions: usize,
    ) -> Result<Option<&mut [f32]>> {
        let mut demand = self.demand(1);
        demand.positions[run.sequence.0] = positions;
        self.reserve(demand, 1)?;
        let (network, sequence) = (self.arena.model.network(), &self.sequences[run.sequence.0]);
        let (frame, is_chained) = (network.frame(1), run.position > sequence.len());
        self.tables.write_embedding(&mut *self.backend, frame, token)?;
        if !is_chained {
            self.backend.write(frame.x, &sequence.output);
        }
        let logits = &mut self.logits[..network.vocabulary_size()];
        network.draft(&mut *self.backend, (run, &self.spans), is_chained, logits)?;
        Ok(are_finite(logits).then_some(logits))
    }

    fn forward(
        &mut self,
        pass: Pass,
        tokens: &[TokenId],
        logit_rows: usize,
        after_layer: AfterLayer,
    ) -> Result<ControlFlow<()>> {
        let (mut demand, encoded) = (self.demand(logit_rows), std::mem::take(&mut self.encoded));
        demand.borrowed_bytes += encoded.iter().map(Encoded::bytes).sum::<u64>();
        for run in pass.runs {
            demand.positions[run.sequence.0] = run.position + run.tokens;
            self.sequences[run.sequence.0].settled = false;
        }
        self.reserve(demand, tokens.len())?;
        self.tables.write(&mut *self.backend, (pass.runs, tokens), &self.sequences)?;
        let network = self.arena.model.network();
        encoded
            .into_iter()
            .for_each(|image| image.write(&mut *self.backend, network.frame(tokens.len())));
        for (number, run) in pass.runs.iter().enumerate().filter(|_| network.has_drafts()) {
            let previous = network.frame(tokens.len()).previous.slice(number..number + 1);
            self.backend.write(previous, &self.sequences[run.sequence.0].output);
        }
        let mut phases = self.profile.as_mut().map(|profile| profile.of(pass));
        phases.iter_mut().for_each(|phases| phases.tokens += tokens.len());
        let forward = |ops: &mut dyn Operations| network.forward(ops, pass, after_layer);
        Ok(timed(&mut *self.backend, network.manifest(), phases, false, forward)?)
    }

    /// Adds a pass's tokens to their sequences, but for the last so many.
    fn settle(&mut self, pass: Pass, tokens: &[TokenId], rejected: usize) -> Result<()> {
        let (network, mut start) = (self.arena.model.network(), 0);
        for run in pass.runs {
            let (sequence, end) =
                (&mut self.sequences[run.sequence.0], start + run.tokens - rejected);
            if network.has_drafts() {
                self.backend.read(
                    network.frame(tokens.len()).x.slice(end - 1..end),
                    &mut sequence.output,
                )?;
            }
            sequence.tokens.extend(&tokens[start..end]);
            (sequence.settled, start) = (true, end);
        }
        Ok(())
    }

    /// Gives `sink` a part of a sequence's state, layer after layer.
    pub fn export<E: From<Error>>(
        &mut self,
        sequence: SequenceId,
        part: &Part,
        mut sink: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        for (id, state) in part.layers(&self.arena.model) {
            let bytes = &mut self.layer[..state.bytes(part.positions().len())];
            self.backend.save(sequence, id, part.positions(), bytes).map_err(Error::from)?;
            sink(bytes)?;
        }
        Ok(())
    }

    /// The inverse of [`Self::export`]. Of keys and values, only those at `wanted` are taken.
    pub fn import<E: From<Error>>(
        &mut self,
        sequence: SequenceId,
        part: &Part,
        wanted: Range<usize>,
        mut source: impl FnMut(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        for (id, state) in part.layers(&self.arena.model) {
            let bytes = &mut self.layer[..state.bytes(part.positions().len())];
            source(bytes)?;
            let skipped = state.bytes(wanted.start - part.positions().start) - state.bytes(0);
            let bytes = &bytes[skipped..][..state.bytes(wanted.len())];
            self.backend.restore(sequence, id, wanted.clone(), bytes).map_err(Error::from)?;
        }
        Ok(())
    }

    pub fn copy(&mut self, from: SequenceId, to: SequenceId, part: &Part) -> Result<()> {
        for (id, state) in part.layers(&self.arena.model) {
            let bytes = &mut self.layer[..state.bytes(part.positions().len())];
            self.backend.save(from, id, part.positions(), bytes)?;
            self.backend.restore(to, id, part.positions(), bytes)?;
        }
        Ok(())
    }

    /// The expert cache's hits and misses so far.
    pub fn counters(&mut self) -> Counters {
        self.backend.store().counters()
    }

    /// For each expert, layer after layer: how hot it is, and whether it is cached.
    pub fn heat(&mut self) -> impl Iterator<Item = (u16, bool)> {
        self.backend.store().heat()
    }

    /// Favours the experts that had this heat in an earlier run.
    pub fn recall_heat(&mut self, heat: impl Iterator<Item = u16>) {
        self.backend.store().recall(heat);
    }

    /// Lets `slots` shrink the expert cache in the middle of a pass.
    pub fn limit_cache(&mut self, slots: impl Fn() -> usize + Send + 'static) {
        self.backend.store().limit_by(slots);
    }

    pub fn start_trace(&mut self, path: &Path) -> Result<()> {
        Ok(self.backend.store().start_trace(path)?)
    }

    pub fn finish_trace(&mut self) -> Result<()> {
        Ok(self.backend.store().finish_trace()?)
    }

    /// Reads the hottest experts into the cache's empty slots, for as long as `go_on` says.
    pub fn warm(&mut self, go_on: &dyn Fn() -> bool) -> Result<()> {
        self.reserve(self.demand(1), 1)?;
        let store = self.backend.store();
        let mut missing = store.missing_favourites();
        missing.truncate(store.slots() - store.heat().filter(|&(_, is_cached)| is_cached).count());
        for round in missing.chunks_mut(WARMING_EXPERTS) {
            round.sort_unstable();
            for layer in round.chunk_by(|a, b| a.0 == b.0).take_while(|_| go_on()) {
                let experts: Vec<_> = layer.iter().map(|&(_, expert)| expert).collect();
                self.backend.preload(MixtureId(layer[0].0), &experts)?;
            }
        }
        Ok(())
    }

    fn give_logits(&mut self, pass: Pass, rows: Range<usize>, each_row: EachRow) -> Result<()> {
        let (network, vocabulary) =
            (self.arena.model.network(), self.arena.model.vocabulary_size());
        // Only scoring needs more rows than a batch has, and it borrows them.
        let (floats, mut borrowed) = (rows.len().min(LOGIT_ROWS) * vocabulary, Vec::new());
        let buffer = if floats > self.logits.len() {
            borrowed.resize(floats, 0.0);
            &mut borrowed
        } else {
            &mut self.logits
        };
        for first in rows.clone().step_by(LOGIT_ROWS) {
            let rows = first..rows.end.min(first + LOGIT_ROWS);
            let logits = &mut buffer[..rows.len() * vocabulary];
            let phases = self.profile.as_mut().map(|profile| profile.of(pass));
            let head = |ops: &mut dyn Operations| network.logits(ops, pass, rows.clone(), logits);
            timed(&mut *self.backend, network.manifest(), phases, true, head)?;
            // Every read of the pass has ended, and nothing of it has been handed out or kept.
            self.files.check()?;
            if !are_finite(logits) {
                let message = "the model gave logits that are not finite, so its weights are damaged. Download it again.";
                return Err(Error::new(ErrorKind::Model, message));
            }
            rows.zip(logits.chunks_exact_mut(vocabulary))
                .for_each(|(row, logits)| each_row(row, logits));
        }
        Ok(())
    }
}

fn are_finite(logits: &[f32]) -> bool {
    logits.iter().fold(true, |finite, logit| finite & logit.is_finite())
}
