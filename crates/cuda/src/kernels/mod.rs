//! The kernels. A `.cuh` file has the arithmetic and declares the arguments, and the `.rs` file
//! beside it has the launch. After a change to the former, run `tools/make_ptx.py`.

mod attention;
pub mod bindings;
pub mod code;
mod compression;
mod convolution;
mod delta;
pub mod elementwise;
pub mod experts;
pub mod latent;
pub mod product;
mod rowwise;
mod scratch_product;
pub mod selection;
pub mod share;

use std::sync::Arc;

use bytemuck::Pod;
use spillway_ops::{Manifest, Mixture, MixtureShape, Result, Rows, SequenceId, Shares};
use spillway_store::Files;

use self::bindings::{Cursor, Job, SPAN};
use self::code::{Code, Kernel};
use crate::dense::Dense;
use crate::driver::{Address, Card, Launch, Span};
use crate::experts::Experts;
use crate::footprint::{Footprint, WORK_GRAIN_BYTES, Work};
use crate::queue::Queue;
use crate::share::Share;
use crate::state::States;

/// Up to this many tokens go through the kernels of decoding.
pub const FEW_TOKENS: usize = 16;

/// Everything that a launch refers to.
pub struct Launcher {
    // First, so that the card is done before the memory goes.
    pub queue: Queue,
    pub experts: Experts,
    pub share: Option<Share>,
    pub states: States,
    pub footprint: Footprint,
    /// Those of the launch that is being made.
    pub jobs: Vec<Job>,
    shapes: Vec<MixtureShape>,
    code: Code,
    dense: Dense,
    memory: Span,
    work: Work,
    shares: Shares,
    /// What the card's cursors will hold once the pending launches have run.
    cursors: Vec<Cursor>,
}

impl Launcher {
    pub fn new(
        card: &Arc<Card>,
        code: Code,
        manifest: &Manifest,
        footprint: Footprint,
        files: &Files,
        ceiling: Shares,
        progress: &mut dyn FnMut(usize),
    ) -> Result<Self> {
        let queue = Queue::new(card, code.general(Kernel::COPY), footprint.remembered_launches)?;
        Ok(Self {
            dense: Dense::load(&queue.stream, manifest, files, footprint.dense_bytes, progress)?,
            queue,
            experts: Experts::new(card, &footprint.caches, ceiling)?,
            share: None,
            jobs: Vec::with_capacity(experts::MOST_JOBS),
            shapes: manifest.mixtures.iter().map(Mixture::shape).collect(),
            states: States::new(card, manifest, &footprint, ceiling)?,
            code,
            memory: Span::new(card, footprint.work(ceiling).end, WORK_GRAIN_BYTES)?,
            work: Work::default(),
            shares: Shares::default(),
            cursors: Vec::with_capacity(FEW_TOKENS),
            footprint,
        })
    }

    /// The card must be idle.
    pub fn divide(&mut self, shares: Shares) -> Result<()> {
        let footprint = &self.footprint;
        (self.work, self.shares) = (footprint.work(shares), Shares::default());
        self.cursors.clear();
        let slot_bytes = footprint.caches.slots.bytes(shares.slots);
        self.experts.memory.shrink(slot_bytes)?;
        self.states.shrink(footprint, shares)?;
        self.memory.shrink(self.work.end)?;
        self.memory.grow(self.work.end)?;
        self.states.grow(footprint, shares)?;
        self.experts.memory.grow(slot_bytes)?;
        self.shares = shares;
        Ok(())
    }

    /// Starts the pending launches of a pass of so many tokens.
    pub fn submit(&mut self, tokens: usize) {
        if tokens <= FEW_TOKENS { self.queue.submit_recurring() } else { self.queue.submit() }
    }

    /// The address of any floats of the scratch memory.
    pub fn floats(&self, rows: Rows) -> Address {
        assert!(rows.floats().end <= self.shares.scratch_floats, "{rows:?} were not reserved");
        self.memory.at(4 * rows.start)
    }

    /// The address of an operand, for whose tokens there must also be working memory.
    fn rows(&self, rows: Rows) -> Address {
        assert!(rows.count <= self.shares.tokens, "more rows than were reserved");
        self.floats(rows)
    }

    fn launch<A: Pod>(&mut self, kernel: Kernel<A>, blocks: [usize; 3], arguments: &A) {
        self.queue.push(Launch { blocks, ..self.code.general(kernel) }, arguments);
    }

    /// Points the card's cursors at `tokens` tokens from each place on, and gives their address. All
    /// layers of a decode have the same ones.
    fn point_cursors(
        &mut self,
        places: impl IntoIterator<Item = (SequenceId, usize)>,
        tokens: usize,
    ) -> Address {
        let (mut cursors, mut count, mut spans) = ([Cursor::default(); FEW_TOKENS], 0, 0);
        for (sequence, position) in places {
            let state = self.states.start(sequence, position + tokens);
            cursors[count] = Cursor { state, position: position as u32, first_span: spans };
            count += 1;
            spans += (position / SPAN + 1) as u32;
        }
        let (cursors, address) = (&cursors[..count], self.memory.at(self.work.cursors));
        if self.cursors != cursors {
            cursors.clone_into(&mut self.cursors);
            self.queue.upload(address, bytemuck::cast_slice(cursors));
        }
        address
    }
}
