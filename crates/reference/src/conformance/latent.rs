//! Attention to latents and products by groups: their scenes, and their tests.

use spillway_formats::{Encoding, Float};
use spillway_ops::{
    Gathered, Grouped, LatentAttention, Latents, MatrixId, Operation, Picked, Rows, State,
    Transform,
};

use super::rig::Subject;
use super::scenes::{OUTPUT, Precision, Scene};
use super::token_mixers::{make_angles, make_picks};
use super::weights::usual_encodings;

#[derive(Clone, Copy, Debug)]
pub struct LatentShape {
    pub heads: usize,
    pub width: usize,
    pub value_width: usize,
    pub angles: usize,
    pub sinks: bool,
    pub window: Option<usize>,
    /// Those of the compressed rows if there is a window, and otherwise of the picks. Zero is none.
    pub group_positions: usize,
    pub picks: Option<usize>,
}

pub(super) const LATENT: LatentShape = LatentShape {
    heads: 3,
    width: 48,
    value_width: 32,
    angles: 8,
    sinks: false,
    window: None,
    group_positions: 0,
    picks: None,
};

/// A window beside compressed rows, whose values are whole rows.
pub(super) const COMPRESSED: LatentShape = LatentShape {
    width: 32,
    angles: 3,
    sinks: true,
    window: Some(20),
    group_positions: 4,
    ..LATENT
};

impl Scene {
    /// Its state comes first, and then any of compressed rows.
    pub fn latent_attention(&mut self, tokens: usize, shape: LatentShape) {
        let LatentShape { heads, width, value_width, angles, window, group_positions, .. } = shape;
        let state = self.weights.state(match window {
            Some(positions) => State::LatentWindow { width, positions },
            None => State::Latents { width, group_positions: 1 },
        });
        let compressed = (window.is_some() && group_positions > 0)
            .then(|| self.weights.state(State::Latents { width, group_positions }));
        let sinks = shape.sinks.then(|| self.weights.vector(heads, 1, Transform::PlusOne));
        let norm = Some(self.weights.norm(value_width));
        let operands = [
            (heads * value_width, OUTPUT),
            (heads * value_width, 2.0),
            (heads * (width - value_width + 5), 2.0),
            (width, 2.0),
            (2 * angles.max(1), 3.0),
            (shape.picks.unwrap_or(1), 1.0),
            (width, 2.0),
        ];
        let name = format!("{shape:?}");
        let case = self.add(name, tokens, &operands, Precision::Half, move |backend, rows, at| {
            let (angles, (sequence, position)) =
                (if angles > 0 { rows[4] } else { Rows::NONE }, at);
            let latents = Latents { rows: rows[3], norm, angles, state, sequence, position };
            if let Some(state) = compressed {
                let latents = Latents { rows: rows[6], norm: None, state, ..latents };
                backend.run(Operation::Remember(latents))?;
            }
            let attention = LatentAttention {
                latents,
                queries: rows[1],
                query_tails: if value_width < width { rows[2] } else { Rows::NONE },
                heads,
                scale: 1.0 / (width as f32).sqrt(),
                sinks,
                compressed,
                picked: shape.picks.map(|_| Picked { groups: rows[5], group_positions }),
            };
            backend.run(Operation::AttendLatents(rows[0], attention))
        });
        make_angles(&mut case.operands[4], angles.max(1));
        if let Some(picks) = shape.picks {
            make_picks(&mut case.operands[5], picks, Some(group_positions));
        }
    }

    /// So many `groups` of so many rows.
    pub fn grouped_product(&mut self, tokens: usize, shape: [usize; 3], encoding: Encoding) {
        let [groups, rows, columns] = shape;
        let matrix = self.weights.dense(groups * rows, columns, encoding);
        self.add_grouped(tokens, Grouped { matrix, groups, gathered: None });
    }

    /// Some rows of each of three groups, as they are and transposed.
    fn gathered_products(&mut self, tokens: usize, encoding: Encoding) {
        self.weights.dense(3 * 50, 64, encoding);
        let source = self.weights.manifest.matrices.pop().expect("it was just added");
        for (first_row, rows, transposed) in [(32, 18, false), (0, 32, true)] {
            let gathered = Gathered { source, groups: 3, first_row, rows, transposed };
            let matrix = MatrixId(self.weights.manifest.matrices.len());
            self.weights.manifest.matrices.push(gathered.matrix());
            self.add_grouped(tokens, Grouped { matrix, groups: 3, gathered: Some(gathered) });
        }
    }

    fn add_grouped(&mut self, tokens: usize, grouped @ Grouped { matrix, groups, .. }: Grouped) {
        self.weights.manifest.grouped.push(grouped);
        let shape = self.weights.manifest.matrices[matrix.0];
        let operands = [(shape.rows, OUTPUT), (groups * shape.columns, 1.0)];
        let name = format!("{groups} groups in {} rows of {:?}", shape.rows, shape.encoding);
        let precision = super::scenes::precision(&[shape.encoding], 1.0);
        self.add(name, tokens, &operands, precision, move |backend, rows, _| {
            backend.run(Operation::ProjectGroups { out: rows[0], x: rows[1], matrix })
        });
    }
}

pub fn latent_attention_matches_the_reference_in_any_pieces(subject: &Subject) {
    let mut scene = Scene::new(40);
    scene.latent_attention(290, LATENT);
    // The widths of GLM-4.7-Flash; then more heads than any kernel takes at once.
    let wide = LatentShape { heads: 20, width: 576, value_width: 512, angles: 32, ..LATENT };
    scene.latent_attention(18, wide);
    scene.latent_attention(19, LatentShape { heads: 35, ..COMPRESSED });
    let picked = LatentShape { width: 32, angles: 0, group_positions: 4, ..LATENT };
    scene.latent_attention(180, LatentShape { picks: Some(33), ..picked });
    subject.check(&scene);
}

pub fn compressed_latents_match_the_reference_in_any_pieces(subject: &Subject) {
    let mut scene = Scene::new(41);
    let shape = |group_positions, picks| LatentShape { group_positions, picks, ..COMPRESSED };
    scene.latent_attention(40, shape(0, None));
    scene.latent_attention(60, shape(4, Some(5)));
    scene.latent_attention(150, shape(1, Some(130)));
    // Both go round their rings.
    scene.latent_attention(290, shape(2, None));
    scene.latent_attention(400, LatentShape { window: Some(130), ..shape(128, None) });
    subject.check(&scene);
}

pub fn products_by_groups_match_the_reference_in_any_pieces(subject: &Subject) {
    let mut scene = Scene::new(42);
    let affine = Encoding::Affine { bits: 4, group: 64, float: Float::Bf16 };
    let tiled = usual_encodings().find(|encoding| matches!(encoding, Encoding::Fp8(Some(_))));
    scene.grouped_product(70, [3, 70, 96], Encoding::Q8_0);
    scene.grouped_product(20, [2, 33, 256], Encoding::Q4K);
    scene.grouped_product(20, [5, 7, 64], affine);
    scene.grouped_product(20, [3, 100, 160], tiled.expect("FP8 has tiles"));
    scene.gathered_products(20, Encoding::Float(Float::Bf16));
    scene.gathered_products(20, Encoding::Q8_0);
    subject.check(&scene);
}
