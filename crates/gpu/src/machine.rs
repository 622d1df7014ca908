//! What a model has on the device, and how that memory is divided.
#![allow(unsafe_code)]

use std::ops::Range;

use spillway_ops::{Manifest, Products, Result, Rows, Shares, State};
use spillway_scheduler::Scheduler;
use spillway_store::Files;

use crate::context::Context;
use crate::decoders::codebooks;
use crate::dense::Dense;
use crate::driver::{BindGroup, Buffer};
use crate::experts::Experts;
use crate::footprint::{ControlLayout, Footprint};
use crate::kernels::product::Kind;
use crate::mail::Mail;
use crate::shaders::Shader;
use crate::state::States;
use crate::stream::Stream;

/// The activations: the model's scratch floats, then the back end's working floats.
#[derive(Clone)]
pub struct Arena {
    pub buffer: Buffer,
    /// The buffer as a state, for weights that lie in it.
    pub group: BindGroup,
    pub shares: Shares,
    pub work: Range<usize>,
    /// That of the control buffer, which has codebooks, weights of picks, and jobs.
    pub layout: ControlLayout,
}

impl Arena {
    /// Where `rows` start. Kernels do not check their addresses, so this does.
    pub fn address(&self, rows: Rows, count: usize, width: usize) -> u32 {
        assert_eq!((rows.count, rows.width), (count, width));
        assert!(count <= self.shares.tokens, "more rows than were reserved");
        self.start(rows)
    }

    /// The same for rows that need not be tokens.
    pub fn start(&self, rows: Rows) -> u32 {
        (self.byte_offset(rows) / 4) as u32
    }

    pub fn byte_offset(&self, rows: Rows) -> usize {
        assert!(rows.floats().end <= self.shares.scratch_floats, "{rows:?} are not reserved");
        4 * rows.start
    }
}

/// Everything that a launch needs.
pub struct Launcher<'a> {
    pub stream: &'a mut Stream,
    pub arena: &'a Arena,
    pub footprint: &'a Footprint,
    pub dense: &'a Dense,
    pub states: &'a States,
    pub mail: &'a Mail,
}

pub struct Machine {
    pub stream: Stream,
    pub footprint: Footprint,
    states: States,
    pub experts: Experts,
    pub mail: Mail,
    dense: Dense,
    /// Absent until a reservation succeeds.
    arena: Option<Arena>,
    /// The last launch, if it was of products.
    pub last_products: Option<Products>,
    /// Those of this pass so far.
    pub resident_layers: usize,
}

impl Machine {
    pub fn load(
        mut stream: Stream,
        footprint: Footprint,
        manifest: &Manifest,
        files: &Files,
        ceiling: Shares,
        progress: &mut dyn FnMut(usize),
    ) -> Result<Self> {
        let experts = Experts::new(&stream.context, &footprint);
        compile_early(&mut stream.context, manifest, &footprint)?;
        let dense = Dense::load(&mut stream, &footprint.dense, manifest, files, progress)?;
        let states = States::new(&manifest.states, footprint.bits, footprint.recurrent.clone());
        let words = footprint.caches.mail_words(ceiling.tokens);
        let mail = Mail::new(&stream.context, words, footprint.hardware.pins)?;
        let (arena, last_products, resident_layers) = (None, None, 0);
        Ok(Self {
            stream,
            footprint,
            states,
            experts,
            mail,
            dense,
            arena,
            last_products,
            resident_layers,
        })
    }

    pub fn launcher(&mut self) -> (Launcher<'_>, &mut Experts) {
        let Self { stream, footprint, states, experts, mail, dense, arena, .. } = self;
        let arena = arena.as_ref().expect("memory is reserved before a pass");
        (Launcher { stream, arena, footprint, dense, states, mail }, experts)
    }

    /// The device must be idle.
    pub fn divide(&mut self, shares: Shares, scheduler: &mut Scheduler) -> Result<()> {
        let Self { stream, footprint, experts, .. } = self;
        (self.arena, stream.common) = (None, None);
        experts.forget_tables();
        let slots = shares.slots.min(footprint.caches.layout.experts());
        experts.banks.trim(slots);
        // The host's own slots keep their experts while they are imported again.
        let host = footprint.hardware.imports.then(|| scheduler.host().memory());
        scheduler.resize(host.map_or(experts.banks.capacity(), |_| slots))?;

        self.states.resize(stream, shares.positions)?;
        let work = shares.scratch_floats..footprint.arena_floats(shares);
        let (context, layout) = (&stream.context, footprint.control_layout(shares.tokens));
        let buffer = context.allocate(4 * work.end)?;
        let control = context.allocate(4 * layout.end)?;
        let rounded = context.allocate(shares.tokens * footprint.rounded_bytes)?;
        // SAFETY: the scheduler outlives its machine, and gives up slots only above, after their banks.
        unsafe { experts.banks.extend(context, host, slots) }?;
        scheduler.resize(slots)?;

        let group = context.bind_state(&buffer, 0, 4 * work.end)?;
        let common = context.bind_common([&buffer, &control, &rounded, &self.dense.vectors])?;
        stream.upload(&control, 0, bytemuck::cast_slice(&codebooks()));
        stream.common = Some((common, [buffer.clone(), control]));
        self.arena = Some(Arena { buffer, group, shares, work, layout });
        stream.check()
    }
}

impl Drop for Machine {
    /// The device may still be reading the host's slots.
    fn drop(&mut self) {
        self.stream.take_held();
        let _ = self.stream.finish();
    }
}

/// Compiled now, kernels fail before the long read and do not delay the first token. Attention's
/// depend on the number of query heads, which only its first call tells.
fn compile_early(context: &mut Context, manifest: &Manifest, footprint: &Footprint) -> Result<()> {
    let dense = || manifest.matrices.iter().map(|matrix| footprint.dense_product(matrix));
    let routed = || footprint.mixtures.iter().flat_map(|mixture| mixture.1);
    // Matrices that share a launch are neighbours.
    let joined = dense().zip(dense().skip(1)).filter_map(|(first, next)| first.with(next));
    let mut shaders = Vec::from_iter(dense().chain(joined).chain(routed()).map(Shader::Matvec));
    shaders.extend(routed().map(Shader::Matmul));
    shaders.extend(routed().filter(|product| product.integers).map(Shader::Few));
    for (matrix, product) in manifest.matrices.iter().zip(dense()) {
        shaders.push(Kind::for_many_tokens(matrix).shader(product));
    }
    for state in &manifest.states {
        if let State::Delta(heads) = *state {
            shaders.extend([Shader::Recur(heads), Shader::Finish(heads)]);
        }
    }
    shaders.into_iter().try_for_each(|shader| context.pipeline(shader).map(drop))
}
