//! The experts that a layer is likely to pick, from its router run early.
//!
//! A layer changes the residual stream only a little. So the next layer's router, run when this
//! layer's reads have been asked for, names most of its picks, and the disk goes straight on to those.

use spillway_ops::{
    MOST_EXPERTS, MOST_PICKS, Manifest, MatrixId, MixtureId, MixtureShape, Norm, Rows,
};
use spillway_store::{ExpertId, Store};

use crate::correction::Correction;
use crate::kernels::simd::Isa;
use crate::memory::{carve, room};
use crate::pool::Pool;
use crate::projection::{project, quantized_bytes};
use crate::router::pick;
use crate::weights::Dense;

/// The most tokens of a chunk that are routed early. They name more experts than a disk has time for.
const SAMPLES: usize = 32;

pub fn workspace_bytes(shape: &MixtureShape) -> usize {
    let hidden = shape.expert.gate.columns;
    room::<f32>(SAMPLES * hidden)
        + room::<f32>(SAMPLES * shape.experts)
        + quantized_bytes(SAMPLES, hidden)
}

struct Layer {
    /// Its norm and its router, once a pass has named them.
    router: Option<(Option<Norm>, MatrixId)>,
    correction: Correction,
    /// Its experts are named before the pass, so it is never expected.
    is_foreseen: bool,
}

pub struct Predictor {
    layers: Vec<Layer>,
    /// The present layer, and the residual stream if its router takes that through a norm.
    present: Option<(MixtureId, Option<Rows>)>,
    /// The layer that was predicted last in this pass, until its picks come, and for how many tokens.
    predicted: Option<(MixtureId, usize)>,
}

impl Predictor {
    pub fn new(manifest: &Manifest) -> Self {
        let experts = manifest.mixtures.iter().map(|mixture| mixture.experts.len());
        let layer = |experts| Layer {
            router: None,
            correction: Correction::new(experts),
            is_foreseen: false,
        };
        Self { layers: experts.map(layer).collect(), present: None, predicted: None }
    }

    pub fn begin_pass(&mut self) {
        (self.present, self.predicted) = (None, None);
    }

    /// Says that a layer is routed next, by `router` after any `norm`, from rows much like `x`.
    pub fn expect(&mut self, mixture: MixtureId, x: Rows, norm: Option<Norm>, router: MatrixId) {
        self.layers[mixture.0].router = Some((norm, router));
        // Without a norm, the rows may be a temporary.
        self.present = Some((mixture, norm.map(|_| x)));
    }

    pub fn foresee(&mut self, mixture: MixtureId) {
        self.layers[mixture.0].is_foreseen = true;
    }

    pub fn has_predicted(&self, mixture: MixtureId) -> bool {
        self.predicted.is_some_and(|predicted| predicted.0 == mixture)
    }

    /// The layer `following` one whose experts take `input`, and the rows to predict it from.
    pub fn next(
        &mut self,
        mixture: MixtureId,
        following: MixtureId,
        input: Rows,
    ) -> Option<(MixtureId, Rows)> {
        let residual = match self.present.take() {
            Some((present, residual)) if present == mixture => residual,
            _ if self.layers[mixture.0].is_foreseen => None,
            _ => return None,
        };
        self.layers[following.0].router?;
        Some((following, residual.unwrap_or(input)))
    }

    /// Has the store prefetch for an expected layer, whose router will take rows much like `x`.
    pub fn predict<S: Isa>(
        &mut self,
        (mixture, shape): (MixtureId, &MixtureShape),
        (isa, pool, store, dense): (S, &mut Pool, &mut Store, &Dense),
        mut workspace: &mut [u8],
        x: &[f32],
    ) {
        let Layer { router, correction, .. } = &mut self.layers[mixture.0];
        let (norm, matrix) = router.expect("the layer has been expected");
        let (hidden, tokens) = (shape.expert.gate.columns, x.len() / shape.expert.gate.columns);
        let samples = tokens.min(SAMPLES);
        let [normed, logits] =
            [hidden, shape.experts].map(|width| carve(&mut workspace, samples * width));
        for (sample, row) in normed.chunks_exact_mut(hidden).enumerate() {
            row.copy_from_slice(&x[sample * tokens / samples * hidden..][..hidden]);
            norm.inspect(|&norm| dense.normalize(isa, row, norm));
        }
        project(isa, pool, workspace, (logits, normed), dense.matrix(matrix), || store.poll());
        if tokens == 1 {
            correction.apply(logits);
        }
        let likely = &mut [0; MOST_EXPERTS];
        store.prefetch_likeliest(mixture.0, likeliest(shape, dense, logits, likely), tokens);
        self.predicted = Some((mixture, tokens));
    }

    /// Takes a layer's true logits.
    pub fn learn(&mut self, mixture: MixtureId, logits: &[f32]) {
        if self.predicted.take() == Some((mixture, 1)) {
            self.layers[mixture.0].correction.learn(logits);
        }
    }
}

/// Every token's first pick, then every token's second, and so on, without repeats.
fn likeliest<'a>(
    shape: &MixtureShape,
    dense: &Dense,
    logits: &[f32],
    likely: &'a mut [ExpertId; MOST_EXPERTS],
) -> &'a [ExpertId] {
    let (per_token, weights) = (shape.per_token, &mut [0.0; MOST_PICKS][..shape.per_token]);
    let tokens = &mut [[0; MOST_PICKS]; SAMPLES][..logits.len() / shape.experts];
    for (picks, logits) in tokens.iter_mut().zip(logits.chunks_exact(shape.experts)) {
        pick(&shape.router, dense, logits, &mut picks[..per_token], weights);
    }
    let mut count = 0;
    for expert in (0..per_token).flat_map(|rank| tokens.iter().map(move |picks| picks[rank])) {
        if !likely[..count].contains(&expert) {
            likely[count] = expert;
            count += 1;
        }
    }
    &likely[..count]
}
