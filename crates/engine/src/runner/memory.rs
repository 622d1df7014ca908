//! What a back end holds between passes: the sequences, and the expert cache that gives way to them.
//! This is all that conversations and the archive see of a runner.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use spillway_ops::{Backend, MOST_SEQUENCES, SequenceId, Shares};
use spillway_store::{Counters, Files, Region};

use crate::arena::{Arena, Demand, LOGIT_ROWS, decoded_rows, paused_bytes};
use crate::filling::Filling;
use crate::recovery::Recovery;
use crate::sequence::{Checkpoint, Chunk, Sequence};
use crate::state::{self, Part};
use crate::{Error, Model, Result, TokenId};

/// The host memory for the logits of a pass that is scored.
pub fn scored_rows_bytes(model: &Model) -> u64 {
    (LOGIT_ROWS * model.vocabulary_size() * 4) as u64
}

pub struct Memory {
    pub(super) backend: Box<dyn Backend>,
    pub(super) arena: Arena,
    pub(super) sequences: Vec<Sequence>,
    files: Arc<Files>,
    shares: Shares,
    /// One layer's state, on its way in or out.
    layer: Vec<u8>,
}

impl Memory {
    pub(super) fn new(backend: Box<dyn Backend>, arena: Arena, files: Arc<Files>) -> Self {
        let sequence = || Sequence {
            tokens: Vec::with_capacity(arena.context),
            output: vec![0.0; arena.model.network().frame(1).previous.width],
            ..Sequence::default()
        };
        Self {
            backend,
            sequences: std::iter::repeat_with(sequence).take(arena.sequences()).collect(),
            files,
            shares: Shares::default(),
            layer: vec![0; state::layer_bytes(&arena.model)],
            arena,
        }
    }

    pub fn arena(&self) -> &Arena {
        &self.arena
    }

    pub fn files(&self) -> &Arc<Files> {
        &self.files
    }

    pub fn sequences(&self) -> &[Sequence] {
        &self.sequences
    }

    pub fn sequence(&self, id: SequenceId) -> &Sequence {
        &self.sequences[id.0]
    }

    pub fn sequence_mut(&mut self, id: SequenceId) -> &mut Sequence {
        &mut self.sequences[id.0]
    }

    pub fn ids(&self) -> impl Iterator<Item = SequenceId> + use<> {
        (0..self.sequences.len()).map(SequenceId)
    }

    /// How many checkpoints are in memory, counting one that is shared once.
    pub fn checkpoints(&self) -> usize {
        let all = self.sequences.iter().flat_map(|sequence| &sequence.checkpoints);
        let whole: f64 = all.map(|kept| (Arc::strong_count(&kept.bytes) as f64).recip()).sum();
        whole.round() as usize + self.chunks().map(|chunk| chunk.checkpoints.len()).sum::<usize>()
    }

    /// The chunks that are paused or being read.
    pub fn chunks(&self) -> impl Iterator<Item = &Chunk> {
        self.sequences.iter().filter_map(|sequence| sequence.chunk.as_ref())
    }

    /// The slots that are left while a sequence reads so many tokens, with so many more host bytes.
    pub fn chunk_slots(&self, id: SequenceId, tokens: usize, host_bytes: u64) -> usize {
        let (mut demand, sequence) = (self.demand(1), self.sequence(id));
        demand.positions[id.0] = sequence.len() + tokens;
        demand.borrowed_bytes += sequence.image_load.rows_bytes + host_bytes;
        self.arena.shares(demand, tokens).slots
    }

    /// Whether a new chunk with so many checkpoints has the room to be paused, even once other
    /// requests have grown to their claims. One at a time is.
    pub fn can_pause(&self, id: SequenceId, tokens: usize, checkpoints: usize) -> bool {
        let (arena, ceiling) = (&self.arena, self.arena.ceiling());
        let rows_bytes = paused_bytes(&arena.model, tokens);
        let bytes = rows_bytes + checkpoints as u64 * arena.checkpoint_bytes;
        let running = || self.sequences.iter().filter(|sequence| !sequence.is_idle());
        let claim = |held: &Sequence| arena.sequence_bytes(held.claimed).max(held.image_bytes);
        let claimed_bytes = running().map(claim).sum::<u64>() + arena.lent_bytes(bytes);
        rows_bytes > 0
            && (running().count() == 1 || claimed_bytes <= arena.conversation_bytes())
            && self.chunks().next().is_none()
            && tokens <= ceiling.tokens
            && arena.shares(self.demand(1), tokens).scratch_floats <= ceiling.scratch_floats
            && self.chunk_slots(id, tokens, bytes) >= arena.costs.minimum_slots
    }

    /// Gives a sequence a chunk, with checkpoints at `positions`. Their pages are not touched yet.
    /// One that has none and cannot be paused needs no record, and so no call of the allocator.
    pub fn begin_chunk(
        &mut self,
        id: SequenceId,
        tokens: &[TokenId],
        positions: &[usize],
    ) -> Result<()> {
        let (model, can_pause) =
            (&self.arena.model, self.can_pause(id, tokens.len(), positions.len()));
        if !can_pause && positions.is_empty() {
            return Ok(());
        }
        let rows =
            Region::new(if can_pause { 4 * state::paused_floats(model, tokens.len()) } else { 0 })?;
        let checkpoint = |&position: &usize| {
            Ok(Checkpoint { position, bytes: Arc::new(Region::new(Part::Recurrent.bytes(model))?) })
        };
        let checkpoints = positions.iter().map(checkpoint).collect::<Result<_>>()?;
        self.sequences[id.0].chunk =
            Some(Chunk { tokens: tokens.into(), done_layers: 0, rows, checkpoints });
        Ok(())
    }

    /// How many of a sequence's tokens have been read, counting a paused chunk by its layers.
    pub fn read_tokens(&self, id: SequenceId) -> usize {
        let (sequence, layers) = (self.sequence(id), self.arena.model.network().layers());
        let share = |chunk: &Chunk| chunk.tokens.len() * chunk.done_layers / layers;
        sequence.len() + sequence.chunk.as_ref().map_or(0, share)
    }

    /// What the sequences hold now, for a pass that gives so many rows of logits.
    pub fn demand(&self, logit_rows: usize) -> Demand {
        let model = &self.arena.model;
        let mut positions = [0; MOST_SEQUENCES];
        positions
            .iter_mut()
            .zip(&self.sequences)
            .for_each(|(held, sequence)| *held = sequence.positions());
        let is_scoring = logit_rows.min(LOGIT_ROWS) > decoded_rows(model, self.arena.parallel);
        let borrowed_bytes = self.checkpoints() as u64 * self.arena.checkpoint_bytes
            + self.chunks().map(Chunk::rows_bytes).sum::<u64>()
            + if is_scoring { scored_rows_bytes(model) } else { 0 };
        Demand { positions, logit_rows: logit_rows.min(LOGIT_ROWS), drafts: 0, borrowed_bytes }
    }

    /// Divides the memory for a pass of `tokens`, or with one token for the time between passes.
    pub fn reserve(&mut self, demand: Demand, tokens: usize) -> Result<()> {
        self.divide(demand, self.arena.shares(demand, tokens))
    }

    /// Takes the first pages of a new expert cache.
    pub fn commit_slots(&mut self) -> Result<()> {
        let demand = self.demand(1);
        let shares = self.arena.shares(demand, 1);
        self.arena.announce(demand, shares);
        Ok(self.backend.commit_slots(shares.slots)?)
    }

    pub(super) fn divide(&mut self, demand: Demand, shares: Shares) -> Result<()> {
        self.arena.announce(demand, shares);
        if shares != self.shares {
            self.shares = Shares::default();
            self.backend.reserve(shares)?;
            self.shares = shares;
        }
        Ok(())
    }

    /// Loads the model again if its device has failed, unless a request is still using it. The
    /// checkpoints on the disk stay, since a failed device gives nothing to save.
    pub fn recover(&mut self, recovery: &Recovery) -> Result<()> {
        let is_in_use = self.sequences.iter().any(|sequence| !sequence.is_idle());
        if is_in_use || self.backend.check().is_ok() {
            return Ok(());
        }
        self.sequences.iter_mut().for_each(|sequence| sequence.truncate(0));
        self.shares = Shares::default();
        recovery.reload(&mut self.backend, &self.arena, &self.files)
    }

    /// Gives `sink` a part of a sequence's state, layer after layer.
    pub fn export<E: From<Error>>(
        &mut self,
        sequence: SequenceId,
        part: &Part,
        mut sink: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        for (id, state) in part.layers(&self.arena.model) {
            let bytes = &mut self.layer[..state.bytes_in(part.positions())];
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
            let bytes = &mut self.layer[..state.bytes_in(part.positions())];
            source(bytes)?;
            let skipped = state.bytes(wanted.start) - state.bytes(part.positions().start);
            let bytes = &bytes[skipped..][..state.bytes_in(wanted.clone())];
            self.backend.restore(sequence, id, wanted.clone(), bytes).map_err(Error::from)?;
        }
        Ok(())
    }

    pub fn copy(&mut self, from: SequenceId, to: SequenceId, part: &Part) -> Result<()> {
        for (id, state) in part.layers(&self.arena.model) {
            let bytes = &mut self.layer[..state.bytes_in(part.positions())];
            self.backend.save(from, id, part.positions(), bytes)?;
            self.backend.restore(to, id, part.positions(), bytes)?;
        }
        Ok(())
    }

    /// Whether the expert cache has room for every expert.
    pub fn holds_every_expert(&self) -> bool {
        self.shares.slots >= self.arena.most_slots()
    }

    /// The expert cache's hits and misses so far.
    pub fn counters(&mut self) -> Counters {
        self.backend.index().counters()
    }

    /// For each expert, layer after layer: how hot it is, and whether it is cached.
    pub fn heat(&mut self) -> impl Iterator<Item = (u16, bool)> {
        self.backend.index().heat()
    }

    /// Favours the experts that had this heat in an earlier run.
    pub fn recall_heat(&mut self, heat: impl Iterator<Item = u16>) {
        self.backend.index().recall(heat);
    }

    /// Makes the expert cache follow the governor.
    pub fn govern(&mut self, idle_release: Option<Duration>) {
        let (ration, costs) = (self.arena.ration.clone(), self.arena.costs);
        ration.govern(idle_release);
        self.backend.limit_slots(Box::new(move || ration.most_slots(&costs)));
    }

    pub fn start_trace(&mut self, path: &Path) -> Result<()> {
        Ok(self.backend.index().start_trace(path)?)
    }

    pub fn finish_trace(&mut self) -> Result<()> {
        Ok(self.backend.index().finish_trace()?)
    }

    /// Reads the hottest experts into the cache's empty slots, for as long as `go_on` says.
    pub fn warm(&mut self, go_on: &dyn Fn() -> bool) -> Result<()> {
        self.reserve(self.demand(1), 1)?;
        Filling::of_favourites(&mut *self.backend).run(&mut *self.backend, go_on).map(drop)
    }

    /// Gives the caches all the room that there is between passes, and lists what would fill it.
    pub fn begin_filling(&mut self) -> Result<Filling> {
        self.files.check()?;
        self.reserve(self.demand(1), 1)?;
        Ok(Filling::of_all(&mut *self.backend))
    }

    /// Goes on with that for as long as `go_on` says, and says whether it came to the end.
    pub fn fill(&mut self, filling: &mut Filling, go_on: &dyn Fn() -> bool) -> Result<bool> {
        filling.run(&mut *self.backend, go_on)
    }
}
