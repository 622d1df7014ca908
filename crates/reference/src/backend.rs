//! The loaded reference. It panics where a caller breaks the interface's rules.

use std::ops::Range;
use std::sync::Arc;

use half::f16;
use spillway_ops::{
    Backend, Factor, Manifest, MixtureId, Operation, Operations, Result, Rows, SequenceId, Shares,
    State, StateId,
};
use spillway_store::{ExpertId, Files, Index};

use crate::experts::Route;
use crate::math;

pub struct Scalar {
    pub manifest: Manifest,
    pub files: Arc<Files>,
    /// Only there to be handed out: it stays empty.
    pub index: Index,
    pub matrices: Vec<Vec<f32>>,
    pub vectors: Vec<Vec<f32>>,
    /// By sequence, then by layer.
    pub states: Vec<Vec<Vec<f32>>>,
    pub scratch: Vec<f32>,
    pub shares: Shares,
    pub ceiling: Shares,
    /// The tokens of the pass that has begun and not ended.
    pub pass_tokens: Option<usize>,
    pub route: Option<Route>,
}

impl Scalar {
    pub fn row(&self, rows: Rows, token: usize) -> Vec<f32> {
        self.scratch[rows.slice(token..token + 1).floats()].to_vec()
    }

    pub fn row_mut(&mut self, rows: Rows, token: usize) -> &mut [f32] {
        assert!(rows.count <= self.shares.tokens, "more rows than were reserved");
        &mut self.scratch[rows.slice(token..token + 1).floats()]
    }

    /// Replaces each float of `x` by `change(token, x, y)`.
    fn combine(&mut self, x: Rows, y: Rows, change: impl Fn(usize, f32, f32) -> f32) {
        assert_eq!((x.count, x.width), (y.count, y.width));
        for token in 0..x.count {
            let y = self.row(y, token);
            for (x, y) in self.row_mut(x, token).iter_mut().zip(y) {
                *x = change(token, *x, y);
            }
        }
    }
}

impl Operations for Scalar {
    fn run(&mut self, operation: Operation) -> Result<()> {
        match operation {
            Operation::BeginPass { tokens } => {
                (self.pass_tokens, self.route) = (Some(tokens), None)
            }
            Operation::EndPass => assert!(self.pass_tokens.take().is_some(), "no pass has begun"),
            Operation::RmsNorm { out, x, norm } => {
                for token in 0..x.count {
                    let mut row = self.row(x, token);
                    math::rms_norm(&mut row, &self.vectors[norm.weight.0], norm.epsilon);
                    self.row_mut(out, token).copy_from_slice(&row);
                }
            }
            Operation::Project { out, x, matrix } => {
                assert_eq!(x.width, self.manifest.matrices[matrix.0].columns);
                for token in 0..x.count {
                    let weights = &self.matrices[matrix.0][..out.width * x.width];
                    let row = math::project(weights, &self.row(x, token));
                    self.row_mut(out, token).copy_from_slice(&row);
                }
            }
            Operation::ProjectGroups { out, x, matrix } => {
                let grouped = self.manifest.grouped.iter().find(|it| it.matrix == matrix);
                let groups = grouped.expect("the manifest lists its groups").groups;
                for token in 0..x.count {
                    let (weights, x) = (&self.matrices[matrix.0], self.row(x, token));
                    let parts =
                        weights.chunks(weights.len() / groups).zip(x.chunks(x.len() / groups));
                    let row =
                        Vec::from_iter(parts.flat_map(|(weights, x)| math::project(weights, x)));
                    self.row_mut(out, token).copy_from_slice(&row);
                }
            }
            Operation::Product { out, x, weights } => {
                assert_eq!(x.width, weights.width);
                for token in 0..x.count {
                    let row = math::project(&self.scratch[weights.floats()], &self.row(x, token));
                    self.write(out.slice(token..token + 1), &row);
                }
            }
            Operation::Add { x, y, factor: Factor::Scale(scale) } => {
                self.combine(x, y, |_, x, y| x + scale * y);
            }
            Operation::Add { x, y, factor: Factor::Gate(gate) } => {
                let gates = self.scratch[gate.floats()].to_vec();
                self.combine(x, y, |token, x, y| x + math::sigmoid(gates[token]) * y);
            }
            Operation::Swiglu { gate, up } => {
                self.combine(gate, up, |_, gate, up| math::silu(gate) * up);
            }
            Operation::Rowwise(x, rowwise) => {
                for token in 0..x.count {
                    let row = self.changed_row(x, token, rowwise);
                    self.write(x.slice(token..token + 1), &row);
                }
            }
            Operation::Select(out, selection) => self.selection(out, &selection),
            Operation::Pool(out, pooling) => self.pool(out, &pooling),
            Operation::Pick(out, picking) => self.pick(out, &picking),
            Operation::Attend(out, attention) => self.attention(out, &attention),
            Operation::Remember(latents) => self.remember_latents(&latents),
            Operation::AttendLatents(out, attention) => self.attend_latents(out, &attention),
            Operation::GatedDelta(out, delta) => self.delta(out, &delta),
            Operation::Convolve(out, convolution) => self.convolution(out, &convolution),
            Operation::Prefetch { x, .. } => assert_eq!(self.pass_tokens, Some(x.count)),
            Operation::Route { mixture, logits } => {
                assert_eq!(self.pass_tokens, Some(logits.count), "a whole pass is routed at once");
                self.route = Some(self.pick_experts(mixture, logits));
            }
            Operation::Mix { residual, x, scale } => {
                let route = self.route.take().expect("a route comes before a mix");
                self.add_experts(&route, residual, x, scale)?;
            }
        }
        Ok(())
    }

    fn write(&mut self, rows: Rows, floats: &[f32]) {
        self.scratch[rows.floats()].copy_from_slice(floats);
    }

    fn read(&mut self, rows: Rows, floats: &mut [f32]) -> Result<()> {
        floats.copy_from_slice(&self.scratch[rows.floats()]);
        Ok(())
    }
}

impl Backend for Scalar {
    fn reserve(&mut self, shares: Shares) -> Result<()> {
        let fields =
            |of: Shares| of.positions.into_iter().chain([of.tokens, of.scratch_floats, of.slots]);
        let fits = fields(shares).zip(fields(self.ceiling)).all(|(a, b)| a <= b);
        assert!(fits, "{shares:?} exceeds {:?}", self.ceiling);
        self.shares = shares;
        // NaN exposes a caller that relies on scratch memory that it has not written.
        self.scratch = vec![f32::NAN; shares.scratch_floats];
        for (layers, positions) in self.states.iter_mut().zip(shares.positions) {
            for (floats, state) in layers.iter_mut().zip(&self.manifest.states) {
                let bytes = if positions == 0 { 0 } else { state.bytes(positions) };
                floats.resize(bytes / element_bytes(state), f32::NAN);
            }
        }
        Ok(())
    }

    fn save(
        &mut self,
        sequence: SequenceId,
        state: StateId,
        positions: Range<usize>,
        bytes: &mut [u8],
    ) -> Result<()> {
        let shape = &self.manifest.states[state.0];
        let floats = &self.states[sequence.0][state.0][first_element(shape, positions.start)..];
        assert_eq!(bytes.len(), shape.bytes_in(positions));
        for (index, bytes) in bytes.chunks_mut(element_bytes(shape)).enumerate() {
            match bytes.len() {
                2 => bytes.copy_from_slice(&f16::from_f32(floats[index]).to_le_bytes()),
                _ => bytes.copy_from_slice(&floats[index].to_le_bytes()),
            }
        }
        Ok(())
    }

    fn restore(
        &mut self,
        sequence: SequenceId,
        state: StateId,
        positions: Range<usize>,
        bytes: &[u8],
    ) -> Result<()> {
        let shape = &self.manifest.states[state.0];
        let floats = &mut self.states[sequence.0][state.0][first_element(shape, positions.start)..];
        assert_eq!(bytes.len(), shape.bytes_in(positions));
        for (index, bytes) in bytes.chunks(element_bytes(shape)).enumerate() {
            floats[index] = match *bytes {
                [a, b, c, d] => f32::from_le_bytes([a, b, c, d]),
                _ => f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            };
        }
        Ok(())
    }

    fn preload(&mut self, _: MixtureId, _: &[ExpertId]) -> Result<()> {
        Ok(())
    }

    fn index(&mut self) -> &mut Index {
        &mut self.index
    }
}

fn first_element(state: &State, position: usize) -> usize {
    (state.bytes(position) - state.bytes(0)) / element_bytes(state)
}

fn element_bytes(state: &State) -> usize {
    match state {
        State::KeyValues { .. } | State::Window(_) | State::Index { .. } => 2,
        State::Latents { .. } | State::LatentWindow { .. } => 2,
        State::Delta(_) | State::History { .. } => 4,
    }
}
