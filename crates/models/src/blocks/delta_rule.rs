//! The delta rule's state and what follows it, whichever way a layer makes its inputs.

use std::ops::Range;

use spillway_ops::{
    Activation, DeltaHeads, GatedDelta, HeadPairing, Norm, Operation, Rows, State, VectorId,
};

use super::Projection;
use super::recurrence::{Recurrence, Target};
use crate::loader::Loader;
use crate::step::Step;

/// As in [`GatedDelta`], with the projection of its result.
#[derive(Clone, Copy, Debug)]
pub struct DeltaWeights {
    pub convolution: VectorId,
    pub decay_rate: VectorId,
    pub decay_bias: VectorId,
    pub decay_floor: f32,
    pub norm: Norm,
    pub pairing: HeadPairing,
    pub activation: Activation,
    pub output: Projection,
}

#[derive(Debug)]
pub struct DeltaRule {
    pub heads: DeltaHeads,
    weights: DeltaWeights,
    state: Recurrence<3>,
}

impl DeltaRule {
    pub fn new(loader: &mut Loader, heads: DeltaHeads, weights: DeltaWeights) -> Self {
        let inputs = [heads.channels(), heads.decays(), heads.value_heads];
        Self { heads, weights, state: Recurrence::new(loader, State::Delta(heads), inputs) }
    }

    /// `fill` makes the block's `mixed`, `gate`, `alpha` and `beta`.
    pub fn forward(
        &self,
        step: &mut Step,
        block: Range<usize>,
        fill: impl FnOnce(&mut Step, [Rows; 4]),
    ) -> Rows {
        let [mixed, alpha, beta] = self.state.inputs(step, block.len());
        let [gate, recalled] = self.value_rows(step, block.len());
        step.scope(|step| fill(step, [mixed, gate, alpha, beta]));
        for (target, rows) in self.state.targets(step, block) {
            let rows = [recalled, gate, mixed, alpha, beta].map(|all| all.slice(rows.clone()));
            self.recur(step, target, rows);
        }
        step.project(recalled, self.weights.output)
    }

    /// Only the state is wanted, so the gate is left undefined.
    pub fn accept(&self, step: &mut Step, tokens: usize) {
        let (target, [mixed, alpha, beta]) = self.state.accepted(step, tokens);
        let [out, gate] = self.value_rows(step, tokens);
        self.recur(step, target, [out, gate, mixed, alpha, beta]);
    }

    fn value_rows(&self, step: &mut Step, tokens: usize) -> [Rows; 2] {
        [(); 2].map(|()| step.rows(tokens, self.heads.value_heads * self.heads.value_width))
    }

    fn recur(&self, step: &mut Step, target: Target, [out, gate, mixed, alpha, beta]: [Rows; 5]) {
        let Target { state, sequence, position, tentative } = target;
        let DeltaWeights {
            convolution,
            decay_rate,
            decay_bias,
            decay_floor,
            norm,
            pairing,
            activation,
            ..
        } = self.weights;
        let delta = GatedDelta {
            mixed,
            gate,
            alpha,
            beta,
            state,
            sequence,
            position,
            tentative,
            convolution,
            decay_rate,
            decay_bias,
            decay_floor,
            norm,
            pairing,
            activation,
        };
        step.ops.run(Operation::GatedDelta(out, delta));
    }
}
