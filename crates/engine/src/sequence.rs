//! The tokens that a back end has read, and how to get from them to any others.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use spillway_models::{Pass, Run};
use spillway_ops::{Backend, SequenceId, Shares, State, StateId};
use spillway_store::{Files, Region, Table};

use crate::arena::{Arena, Demand, SCORED_ROWS};
use crate::{Error, ErrorKind, Model, Result, TokenId};

/// Called with the tokens read so far, counting a part of a chunk by its layers. It may stop the read.
pub type Progress<'a> = &'a mut dyn FnMut(usize) -> ControlFlow<()>;

/// The host memory for embedding rows, as floats and in their encoding.
pub fn staging_bytes(model: &Model) -> usize {
    let embedding = model.network().embedding();
    Table::BATCH_ROWS * embedding.columns * 4 + Table::bytes(&embedding)
}

/// Each state that cannot be rewound, with its bytes.
fn recurrent_states(model: &Model) -> impl Iterator<Item = (StateId, usize)> {
    let states = model.network().manifest().states.iter().enumerate();
    states
        .filter(|(_, state)| matches!(state, State::Delta(_)))
        .map(|(id, state)| (StateId(id), state.bytes(0)))
}

pub fn checkpoint_bytes(model: &Model) -> u64 {
    let bytes: usize = recurrent_states(model).map(|(_, bytes)| bytes).sum();
    bytes.next_multiple_of(Region::GRAIN) as u64
}

/// The host memory for the logits of a pass that is scored.
pub fn scored_rows_bytes(model: &Model) -> u64 {
    (SCORED_ROWS * model.vocabulary_size() * 4) as u64
}

pub fn check_length(arena: &Arena, tokens: usize) -> Result<()> {
    let (context, longest) = (arena.context, arena.model.maximum_context());
    if tokens == 0 {
        return Err(Error::new(
            ErrorKind::Request,
            "the prompt is empty. Give at least one token.",
        ));
    }
    if tokens <= context {
        return Ok(());
    }
    let fix = if tokens <= longest {
        format!("Use --context {}, or shorten it", (tokens + 1).next_multiple_of(1024).min(longest))
    } else {
        format!("Shorten it: this model takes at most {longest}")
    };
    let message =
        format!("the prompt has {tokens} tokens, but the context holds {context}. {fix}.");
    Err(Error::new(ErrorKind::Context, message))
}

/// The recurrent state after the first `positions` tokens. Keys and values need no copy.
struct Checkpoint {
    positions: usize,
    bytes: Region,
}

pub struct Sequence {
    pub backend: Box<dyn Backend>,
    pub arena: Arena,
    pub files: Arc<Files>,
    /// Their keys and values are in the back end.
    tokens: Vec<TokenId>,
    /// Whether the recurrent state is that after `tokens`. A pass that stops half way spoils it.
    settled: bool,
    checkpoint: Option<Checkpoint>,
    shares: Shares,
    embedding: Table,
    embedded: Vec<f32>,
}

impl Sequence {
    pub fn new(backend: Box<dyn Backend>, arena: Arena, files: Arc<Files>) -> Result<Self> {
        let embedding = arena.model.network().embedding();
        Ok(Self {
            backend,
            embedding: Table::new(&files, embedding)?,
            files,
            tokens: Vec::with_capacity(arena.context),
            settled: true,
            checkpoint: None,
            shares: Shares::default(),
            embedded: vec![0.0; Table::BATCH_ROWS * embedding.columns],
            arena,
        })
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Whether going back needs a checkpoint.
    pub fn is_recurrent(&self) -> bool {
        recurrent_states(&self.arena.model).next().is_some()
    }

    pub fn check(&self, tokens: &[TokenId]) -> Result<()> {
        check_length(&self.arena, tokens.len())?;
        let size = self.arena.model.vocabulary_size();
        let Some(token) = tokens.iter().find(|&&token| token as usize >= size) else {
            return Ok(());
        };
        let message =
            format!("token {token} is not in this model's vocabulary. Use ids under {size}.");
        Err(Error::new(ErrorKind::Request, message))
    }

    /// Goes back to the longest prefix of `wanted` from which the state can continue.
    pub fn rewind(&mut self, wanted: &[TokenId]) -> Result<()> {
        let common =
            self.tokens.iter().zip(wanted).take_while(|(held, wanted)| held == wanted).count();
        self.checkpoint.take_if(|checkpoint| checkpoint.positions > common);
        let model = &self.arena.model;
        if !self.is_recurrent() || self.settled && common == self.tokens.len() {
            self.tokens.truncate(common);
            return Ok(());
        }
        self.settled = false;
        self.tokens.truncate(self.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.positions));
        if let Some(Checkpoint { positions, bytes }) = &self.checkpoint {
            let mut rest = &bytes[..];
            for (state, size) in recurrent_states(model) {
                self.backend.restore(
                    SequenceId(0),
                    state,
                    0..*positions,
                    rest.split_off(..size).expect("sized alike"),
                )?;
            }
        }
        self.settled = true;
        Ok(())
    }

    /// Keeps the present state, in place of the last checkpoint, for `rewind` to return to.
    pub fn keep_checkpoint(&mut self) -> Result<()> {
        let (size, positions) = (checkpoint_bytes(&self.arena.model) as usize, self.tokens.len());
        self.checkpoint = None;
        let demand = Demand { position: positions - 1, logit_rows: 1, borrowed_bytes: size as u64 };
        self.reserve(self.arena.shares(demand, 1))?;
        let mut bytes = Region::new(size)?;
        let mut rest = &mut bytes[..];
        for (state, size) in recurrent_states(&self.arena.model) {
            self.backend.save(
                SequenceId(0),
                state,
                0..positions,
                rest.split_off_mut(..size).expect("sized alike"),
            )?;
        }
        self.checkpoint = Some(Checkpoint { positions, bytes });
        Ok(())
    }

    /// Reads `tokens` after those held, in as few passes as fit. `after_pass` may ask for up to
    /// `logit_rows` rows of logits at a time. Finished passes are kept if it is stopped or fails.
    pub fn append(
        &mut self,
        mut tokens: &[TokenId],
        logit_rows: usize,
        progress: Progress,
        after_pass: &mut dyn FnMut(&mut Self, Pass) -> Result<()>,
    ) -> Result<ControlFlow<()>> {
        let model = self.arena.model.clone();
        let network = model.network();
        while !tokens.is_empty() {
            let kept_bytes = self.checkpoint.as_ref().map_or(0, |kept| kept.bytes.len() as u64);
            let position = self.tokens.len();
            let scored_bytes = if logit_rows > 1 { scored_rows_bytes(&model) } else { 0 };
            let demand = Demand { position, logit_rows, borrowed_bytes: kept_bytes + scored_bytes };
            let chunk;
            (chunk, tokens) = tokens.split_at(self.arena.chunk_tokens(demand, tokens.len()));
            self.reserve(self.arena.shares(demand, chunk.len()))?;
            self.embed(chunk)?;

            let runs = &[Run { position, tokens: chunk.len(), ..Run::default() }];
            let pass = Pass { runs, block_tokens: self.arena.costs.block_tokens };
            let mut after_layer =
                |layers| progress(position + chunk.len() * layers / network.layers());
            self.settled = false;
            if network.forward(&mut *self.backend, pass, &mut after_layer)?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
            // A device reports a failure only when it is next waited for.
            after_pass(self, pass)?;
            self.settled = true;
            self.tokens.extend(chunk);
        }
        Ok(ControlFlow::Continue(()))
    }

    /// The logits of some of the tokens of the pass that has just run.
    pub fn logits(&mut self, pass: Pass, rows: Range<usize>, out: &mut [f32]) -> Result<()> {
        self.arena.model.network().logits(&mut *self.backend, pass, rows, out)?;
        if out.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
            return Ok(());
        }
        let message = "the model gave logits that are not finite, so its weights are damaged. Download it again.";
        Err(Error::new(ErrorKind::Model, message))
    }

    fn reserve(&mut self, shares: Shares) -> Result<()> {
        if shares != self.shares {
            self.shares = Shares::default();
            self.backend.reserve(shares)?;
            self.shares = shares;
        }
        Ok(())
    }

    /// The table stays in the file: a token needs one row of it.
    fn embed(&mut self, tokens: &[TokenId]) -> Result<()> {
        let network = self.arena.model.network();
        let input = network.input(tokens.len());
        for (number, tokens) in tokens.chunks(Table::BATCH_ROWS).enumerate() {
            let floats = &mut self.embedded[..tokens.len() * input.width];
            self.embedding.read(tokens, floats)?;
            let first = number * Table::BATCH_ROWS;
            self.backend.write(input.slice(first..first + tokens.len()), floats);
        }
        Ok(())
    }
}
