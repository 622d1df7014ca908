//! The tests of scales that several rows share: those of FP8's tiles, and of whole tensors.

use spillway_formats::Encoding::{self, Fp8, Nvfp4, Nvfp4Planar, Q8_0};
use spillway_formats::{Float, TensorScale, TileScale, Tiles};
use spillway_ops::Gating;

use super::behaviours::MIXTURE;
use super::rig::Subject;
use super::scenes::{MixtureShape, Scene};

const BF16: TileScale = TileScale::Float(Float::Bf16);
const BLOCKS: Tiles = Tiles::new(7, 7, BF16);
/// The second half of a fused matrix may start inside a tile.
const SLICED: Encoding = Fp8(Some(Tiles { lead: 96, ..BLOCKS }));

pub fn fp8_products_match_the_reference_in_any_pieces(subject: &Subject) {
    let mut scene = Scene::new(16);
    let others = [SLICED, Fp8(Some(Tiles::new(5, 6, TileScale::Exponent)))];
    for encoding in Encoding::all().filter(|encoding| matches!(encoding, Fp8(_))).chain(others) {
        for (rows, columns) in [(1, 160), (3, 2208), (161, 288)] {
            scene.product(70, rows, columns, encoding);
        }
    }
    subject.check(&scene);
}

pub fn fp8_experts_match_the_reference_in_any_pieces(subject: &Subject) {
    let mut scene = Scene::new(17);
    let shape = MixtureShape { experts: 5, picks: 2, width: 160, hidden: 96, ..MIXTURE };
    let [blocks, mxfp8, rows, whole] = [
        BLOCKS,
        Tiles::MXFP8,
        Tiles::new(0, Tiles::WHOLE, BF16),
        Tiles::new(Tiles::WHOLE, Tiles::WHOLE, BF16),
    ]
    .map(|tiles| Fp8(Some(tiles)));
    for encodings in [[blocks, SLICED, blocks], [mxfp8, rows, whole], [Fp8(None), Q8_0, mxfp8]] {
        scene.mixture(40, MixtureShape { encodings, ..shape });
    }
    subject.check(&scene);
}

pub fn tensor_scales_match_the_reference_in_any_pieces(subject: &Subject) {
    let mut scene = Scene::new(18);
    let shape = MixtureShape { experts: 5, picks: 2, width: 128, hidden: 64, ..MIXTURE };
    // The scale comes before the biases, and inside the clamp.
    let gating = Gating::Clamped { slope: 1.702, limit: 1.0 };
    for (scale, encodings, shape) in [
        (
            TensorScale::Factor,
            [Nvfp4, Q8_0, Fp8(None)],
            MixtureShape { biased: true, gating, ..shape },
        ),
        (TensorScale::Divisor, [Nvfp4Planar; 3], shape),
        (TensorScale::Largest, [Q8_0; 3], shape),
    ] {
        scene.weights.tensor_scale = Some(scale);
        scene.product(70, 37, 192, encodings[0]);
        scene.product(70, 37, 192, Fp8(None));
        scene.mixture(40, MixtureShape { encodings, ..shape });
    }
    subject.check(&scene);
}
