//! Routing, and the experts. They are read straight from the files, so that a fault in the store
//! cannot hide in both sides of a comparison.

use spillway_ops::{ExpertBiases, MixtureId, Result, Rows, VectorId};

use crate::backend::Scalar;
use crate::device::read_floats;
use crate::{math, router};

/// Each token's experts and their weights, in router order.
pub struct Route {
    mixture: MixtureId,
    picks: Vec<Vec<(usize, f32)>>,
}

impl Scalar {
    pub(crate) fn pick_experts(&self, mixture: MixtureId, logits: Rows) -> Route {
        let layer = &self.manifest.mixtures[mixture.0];
        assert_eq!(logits.width, layer.experts.len());
        let pick = |token| {
            let logits = self.row(logits, token);
            router::pick(&layer.router, &self.vectors, &logits, layer.experts_per_token)
        };
        let picks = (0..logits.count).map(pick).collect();
        Route { mixture, picks }
    }

    pub(crate) fn add_experts(
        &mut self,
        route: &Route,
        residual: Rows,
        x: Rows,
        scale: f32,
    ) -> Result<()> {
        assert_eq!(route.picks.len(), x.count);
        let mut outputs: Vec<_> =
            route.picks.iter().map(|picks| vec![vec![]; picks.len()]).collect();
        let mixture = &self.manifest.mixtures[route.mixture.0];
        for (index, expert) in mixture.experts.iter().enumerate() {
            let rank = |token: usize| route.picks[token].iter().position(|pick| pick.0 == index);
            let users: Vec<_> =
                (0..x.count).filter_map(|token| Some((token, rank(token)?))).collect();
            if users.is_empty() {
                continue;
            }
            let gate = read_floats(&self.files, &expert.gate)?;
            let up = read_floats(&self.files, &expert.up)?;
            let down = read_floats(&self.files, &expert.down)?;
            for (token, rank) in users {
                let x = self.row(x, token);
                let biased = |mut row: Vec<f32>, bias: fn(ExpertBiases) -> VectorId| {
                    if let Some(biases) = mixture.biases {
                        let biases = &self.vectors[bias(biases).0][index * row.len()..];
                        row.iter_mut().zip(biases).for_each(|(x, bias)| *x += bias);
                    }
                    row
                };
                let (gates, ups) = (math::project(&gate, &x), math::project(&up, &x));
                let pairs: Vec<_> = if mixture.interleaved {
                    let both = biased([gates, ups].concat(), |biases| biases.gate);
                    both.chunks(2).map(|pair| (pair[0], pair[1])).collect()
                } else {
                    let gates = biased(gates, |biases| biases.gate);
                    gates.into_iter().zip(biased(ups, |biases| biases.up)).collect()
                };
                let gated = |(gate, up)| math::gate(mixture.gating, gate, up);
                let hidden = Vec::from_iter(pairs.into_iter().map(gated));
                outputs[token][rank] = biased(math::project(&down, &hidden), |biases| biases.down);
            }
        }
        for (token, (picks, outputs)) in route.picks.iter().zip(&outputs).enumerate() {
            for (column, residual) in self.row_mut(residual, token).iter_mut().enumerate() {
                let terms = picks.iter().zip(outputs).map(|(pick, output)| pick.1 * output[column]);
                *residual += scale * terms.sum::<f32>();
            }
        }
        Ok(())
    }
}
