//! What the twin keeps of a layer.

use spillway_cpu::parts::Order;
use spillway_ops::{Expert, Manifest, Mixture, MixtureShape, Result, VectorId};
use spillway_store::Files;

use crate::product::traits;

pub struct Layer {
    pub shape: MixtureShape,
    /// Those of the input of gate and up, and of down's.
    pub orders: [Order; 2],
    /// For each expert, those of its gate's rows and then of its up's; or none.
    pub biases: Vec<f32>,
}

impl Layer {
    /// `None` if the layer has no twin.
    pub fn load(manifest: &Manifest, mixture: &Mixture, files: &Files) -> Result<Option<Self>> {
        let (shape, Some(orders)) = (mixture.shape(), orders(mixture)) else { return Ok(None) };
        let read = |vector: VectorId| manifest.vectors[vector.0].read(files);
        let biases = match shape.biases {
            None => Vec::new(),
            Some(biases) if shape.interleaved => read(biases.gate)?,
            Some(biases) => {
                let (gates, ups, rows) =
                    (read(biases.gate)?, read(biases.up)?, shape.expert.gate.rows);
                let mut both = Vec::with_capacity(gates.len() + ups.len());
                gates
                    .chunks(rows)
                    .zip(ups.chunks(rows))
                    .for_each(|(gate, up)| both.extend(gate.iter().chain(up)));
                both
            }
        };
        Ok(Some(Self { shape, orders, biases }))
    }

    pub fn bias_bytes(mixture: &Mixture) -> usize {
        mixture.biases.map_or(0, |_| 4 * mixture.experts.len() * 2 * mixture.experts[0].gate.rows)
    }
}

/// Those of [`Layer::orders`], if the layer has a twin. Gate and up share one input.
pub fn orders(mixture: &Mixture) -> Option<[Order; 2]> {
    let Expert { gate, up, down } = mixture.experts[0];
    let [gate, up, down] =
        [gate, up, down].map(|matrix| traits(matrix.encoding).map(|it| it.order));
    (gate == up).then_some([gate?, down?])
}
