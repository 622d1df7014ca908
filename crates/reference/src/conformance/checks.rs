//! The short self-test: one small case for each kernel that a model needs, all loaded together.

use std::fmt;
use std::panic::{self, AssertUnwindSafe};

use serde::{Deserialize, Serialize};
use spillway_formats::{Encoding, Float, TensorScale};
use spillway_ops::{
    DeltaHeads, Device, Ending, Factor, Gating, Groups, HeadPairing, KeyValueBits, Manifest,
    Mixture, Operation, Router, Score, State, Window,
};

use super::behaviours::{ATTENTION, MIXTURE};
use super::latent::{COMPRESSED, LATENT, LatentShape};
use super::rig::{Rig, Subject, assert_identical};
use super::scenes::{Case, MixtureShape, OUTPUT, Precision, Scene};
use super::token_mixers::{AttentionShape, Sight};
use crate::Reference;

/// A back end may round activations to 8 bits before they meet quantized weights.
pub const QUANTIZED_TOLERANCE: f32 = 0.01;

/// More than any back end takes through its kernels for a few tokens, even after [`LAST_CALLS`].
const TOKENS: usize = 24;
/// Attention merges spans of 128 positions.
const ATTENDED_TOKENS: usize = 135;
/// Each case runs whole, and then with its last tokens in calls of these sizes, as in decoding.
const LAST_CALLS: [usize; 3] = [1, 1, 3];

/// These bound the memory, whatever a model's files say. No published model reaches them.
const MOST_CHECKS_AT_ONCE: usize = 32;
const MOST_DELTA_FLOATS: usize = 1 << 20;

/// Something that a model needs a back end to get right.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Check {
    Rows,
    /// With a vision tower's weights.
    ScratchProducts,
    Products(Listed),
    TensorScales,
    Experts {
        encodings: [Listed; 3],
        #[serde(with = "GatingFields")]
        gating: Gating,
        interleaved: bool,
        biased: bool,
    },
    Routing {
        experts: usize,
        picks: usize,
        #[serde(with = "ScoreFields")]
        score: Score,
        groups: Option<[usize; 3]>,
        normalize: bool,
        selection_bias: bool,
        expert_scales: bool,
    },
    Attention {
        head_width: usize,
        windowed: bool,
    },
    SparseAttention {
        index_width: usize,
    },
    LatentAttention {
        width: usize,
        windowed: bool,
    },
    GroupedProducts(Listed),
    Compression,
    Delta(#[serde(with = "DeltaFields")] DeltaHeads),
    Convolution,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Gating")]
enum GatingFields {
    Silu,
    Gelu,
    Clamped { slope: f32, limit: f32 },
    ClampedSilu { limit: f32 },
    Softcapped { gate_cap: f32, up_cap: f32 },
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Score")]
enum ScoreFields {
    Softmax,
    Sigmoid,
    SqrtSoftplus,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "DeltaHeads")]
struct DeltaFields {
    key_heads: usize,
    value_heads: usize,
    key_width: usize,
    value_width: usize,
    taps: usize,
    #[serde(default)]
    decays_by_channel: bool,
}

/// One of [`Encoding::all`], which is stored by its name.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Listed(pub Encoding);

impl Listed {
    /// `encoding` itself, or else one that has the same decoder.
    pub fn like(encoding: Encoding) -> Self {
        let alike = Encoding::all().filter(|it| it.representative() == encoding.representative());
        Self(alike.max_by_key(|&listed| listed == encoding).unwrap_or(encoding))
    }
}

impl From<Listed> for String {
    fn from(listed: Listed) -> Self {
        listed.0.to_string()
    }
}

impl TryFrom<String> for Listed {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        Encoding::all().find(|encoding| encoding.to_string() == name).map(Self).ok_or(name)
    }
}

/// Why some checks did not pass.
#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    /// A result differs from the reference's, or with the size of the call.
    Wrong(Check, String),
    /// The back end gave an error, or panicked.
    Broken(String),
    /// The cases could not be made, which says nothing about the back end.
    Unprepared(String),
}

impl Check {
    /// What running `manifest` needs, each once.
    pub fn all_for(manifest: &Manifest, reads_images: bool) -> Vec<Self> {
        let dense = distinct(manifest.matrices.iter().map(|matrix| matrix.encoding));
        let experts = manifest.mixtures.iter().map(|mixture| mixture.experts[0].down);
        let has_scales =
            experts.chain(manifest.matrices.iter().copied()).any(|it| it.scale.is_some());
        let grouped = manifest.grouped.iter().map(|it| manifest.matrices[it.matrix.0].encoding);
        let has_groups = (manifest.states.iter())
            .any(|it| matches!(it, State::Latents { group_positions: 2.., .. }));
        let checks = std::iter::once(Self::Rows)
            .chain(reads_images.then_some(Self::ScratchProducts))
            .chain(dense.into_iter().map(|encoding| Self::Products(Listed::like(encoding))))
            .chain(grouped.map(|encoding| Self::GroupedProducts(Listed::like(encoding))))
            .chain(has_scales.then_some(Self::TensorScales))
            .chain(manifest.mixtures.iter().flat_map(Self::of_mixture))
            .chain(has_groups.then_some(Self::Compression))
            .chain(manifest.states.iter().map(Self::of_state));
        distinct(checks)
    }

    fn of_mixture(mixture: &Mixture) -> [Self; 2] {
        let (expert, router) = (mixture.experts[0], mixture.router);
        let experts = Self::Experts {
            encodings: [expert.gate, expert.up, expert.down].map(|it| Listed::like(it.encoding)),
            gating: mixture.gating,
            interleaved: mixture.interleaved,
            biased: mixture.biases.is_some(),
        };
        let routing = Self::Routing {
            experts: mixture.experts.len(),
            picks: mixture.experts_per_token,
            score: router.score,
            groups: router.groups.map(|groups| [groups.count, groups.kept, groups.summed]),
            normalize: router.normalize,
            // A scene makes that vector in rows of four.
            selection_bias: router.selection_bias.is_some()
                && mixture.experts.len().is_multiple_of(4),
            expert_scales: router.expert_scales.is_some(),
        };
        [experts, routing]
    }

    fn of_state(state: &State) -> Self {
        match *state {
            State::KeyValues { head_width, .. } => Self::Attention { head_width, windowed: false },
            State::Window(Window { head_width, .. }) => {
                Self::Attention { head_width, windowed: true }
            }
            State::Index { width } => Self::SparseAttention { index_width: width },
            State::Latents { width, .. } => Self::LatentAttention { width, windowed: false },
            State::LatentWindow { width, .. } => Self::LatentAttention { width, windowed: true },
            State::Delta(heads) if heads.matrix_floats() > MOST_DELTA_FLOATS => {
                Self::Delta(DeltaHeads { key_heads: 1, value_heads: 2, ..heads })
            }
            State::Delta(heads) => Self::Delta(heads),
            State::History { .. } => Self::Convolution,
        }
    }

    /// Runs `checks`, up to the first that fails, on devices from `open` that have those `bits`.
    pub fn run_all(
        checks: &[Self],
        bits: KeyValueBits,
        open: &mut dyn FnMut() -> Result<Box<dyn Device>, String>,
    ) -> Result<(), Failure> {
        let reference = Subject::of(|| Box::new(Reference), QUANTIZED_TOLERANCE);
        for checks in checks.chunks(MOST_CHECKS_AT_ONCE) {
            let (scene, owners, expected) = caught(|| {
                let (scene, owners) = scene_of(checks, bits);
                let mut rig = reference.load(&scene);
                let expected: Vec<_> = scene.cases.iter().map(|case| rig.whole(case)).collect();
                (scene, owners, expected)
            })
            .map_err(Failure::Unprepared)?;
            let device = open().map_err(Failure::Broken)?;
            let mut rig = working(|| Rig::try_new(device, &scene))?;
            for ((case, check), expected) in scene.cases.iter().zip(owners).zip(expected) {
                let whole = working(|| rig.run(case, 0..case.tokens))?;
                let decoded = working(|| as_in_decoding(&mut rig, case))?;
                caught(|| {
                    reference.assert_close(case, &whole, &expected);
                    assert_identical(case, "in decoding", &decoded, &whole);
                })
                .map_err(|message| Failure::Wrong(check, message))?;
            }
        }
        Ok(())
    }

    fn add_to(self, scene: &mut Scene) {
        match self {
            Self::Rows => {
                scene.elementwise(6, 96);
                scene.rms_norm(6, 1056);
                scene.all_rowwise(6, 2, 48);
            }
            Self::ScratchProducts => scene.scratch_product(TOKENS, 37, 96),
            Self::Products(Listed(encoding)) => {
                let columns = 2 * encoding.block_weights().max(64);
                scene.product(TOKENS, 33, columns, encoding);
                add_fused_product(scene, columns, encoding);
            }
            Self::TensorScales => {
                let encodings = [Encoding::Q8_0; 3];
                scene.weights.tensor_scale = Some(TensorScale::Divisor);
                scene.product(TOKENS, 33, 128, encodings[0]);
                scene.mixture(TOKENS, MixtureShape { experts: 3, picks: 2, encodings, ..MIXTURE });
                scene.weights.tensor_scale = None;
            }
            Self::Experts { encodings, gating, interleaved, biased } => {
                let encodings = encodings.map(|listed| listed.0);
                let width = encodings.iter().map(|it| it.block_weights()).fold(64, usize::max);
                let sizes = MixtureShape { experts: 3, picks: 2, width, hidden: width, ..MIXTURE };
                let shape = MixtureShape { encodings, gating, interleaved, biased, ..sizes };
                scene.mixture(TOKENS, shape);
            }
            Self::Routing {
                experts,
                picks,
                score,
                groups,
                normalize,
                selection_bias,
                expert_scales,
            } => {
                let groups = groups.map(|[count, kept, summed]| Groups { count, kept, summed });
                let router = Router { score, groups, ..Router::softmax(normalize) };
                let encodings = [Encoding::Float(Float::F32); 3];
                let sizes = MixtureShape { experts, picks, width: 32, encodings, ..MIXTURE };
                scene.mixture(6, MixtureShape { router, selection_bias, expert_scales, ..sizes });
            }
            Self::Attention { head_width, windowed } => {
                // A manifest does not say how many query heads share a key. Most models have eight.
                let sizes = AttentionShape { key_heads: 1, group: 8, head_width, ..ATTENTION };
                let sight = if windowed { Sight::Window { positions: 20 } } else { Sight::All };
                let shape = AttentionShape { gated: true, normed: true, sinks: true, ..sizes };
                scene.attention(ATTENDED_TOKENS, AttentionShape { sight, ..shape });
                scene.attention(TOKENS, AttentionShape { sight, biases: Some([4, 9]), ..sizes });
            }
            Self::SparseAttention { index_width } => {
                scene.selection(TOKENS, [4, index_width], [3, 4]);
                let sight = Sight::Picked { groups: 3, group_positions: 4 };
                scene.attention(TOKENS, AttentionShape { sight, ..ATTENTION });
            }
            Self::LatentAttention { width, windowed } => {
                let (shape, value_width) =
                    (if windowed { COMPRESSED } else { LATENT }, width.min(512));
                let shape = LatentShape { heads: 8, width, value_width, ..shape };
                scene.latent_attention(ATTENDED_TOKENS, shape);
            }
            Self::GroupedProducts(Listed(encoding)) => {
                scene.grouped_product(TOKENS, [2, 70, encoding.block_weights().max(64)], encoding);
            }
            Self::Compression => {
                let shape = [128, 2];
                scene.pooling(TOKENS, shape, 2, true);
                scene.picking(TOKENS, shape, [33, 3], Some([3, 2]));
            }
            Self::Delta(heads) => scene.delta(TOKENS, heads, HeadPairing::Tiled),
            Self::Convolution => {
                scene.convolution(TOKENS, 96, 3);
                let ending = Ending::Residual { scale: 0.4, adds: true };
                scene.convolution_with(TOKENS, [96, 1], 2, ending);
            }
        }
    }
}

impl fmt::Display for Check {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Rows => formatter.write_str("norms and activations"),
            Self::ScratchProducts => formatter.write_str("products for images"),
            Self::Products(Listed(encoding)) => write!(formatter, "products in {encoding}"),
            Self::TensorScales => formatter.write_str("the scales of whole matrices"),
            Self::Experts { encodings, .. } => {
                write!(formatter, "experts in {}", distinct(encodings.map(String::from)).join(", "))
            }
            Self::Routing { experts, .. } => write!(formatter, "routing among {experts} experts"),
            Self::Attention { windowed: false, .. } => formatter.write_str("attention"),
            Self::Attention { windowed: true, .. } => formatter.write_str("attention in a window"),
            Self::SparseAttention { .. } => formatter.write_str("sparse attention"),
            Self::LatentAttention { .. } => formatter.write_str("attention to latents"),
            Self::GroupedProducts(Listed(encoding)) => {
                write!(formatter, "products by groups in {encoding}")
            }
            Self::Compression => formatter.write_str("compressed attention"),
            Self::Delta(_) => formatter.write_str("the delta rule"),
            Self::Convolution => formatter.write_str("convolutions"),
        }
    }
}

/// With the check that each case belongs to, and is named for.
fn scene_of(checks: &[Check], bits: KeyValueBits) -> (Scene, Vec<Check>) {
    let (mut scene, mut owners) = (Scene::new(30), Vec::new());
    scene.is_tentative = true;
    for &check in checks {
        check.add_to(&mut scene);
        scene.cases[owners.len()..].iter_mut().for_each(|case| case.name = check.to_string());
        owners.resize(scene.cases.len(), check);
    }
    for case in &mut scene.cases {
        // The reference keeps 16 bits, and a softmax magnifies the rounding of its keys.
        if bits == KeyValueBits::Eight && matches!(case.precision, Precision::Half) {
            case.precision = Precision::Quantized { products: 5.0 };
        }
    }
    (scene, owners)
}

/// A norm, a product and a sum, which a GPU takes in one launch.
fn add_fused_product(scene: &mut Scene, columns: usize, encoding: Encoding) {
    const ROWS: usize = 64;
    let (norm, matrix) =
        (scene.weights.norm(columns), scene.weights.dense(ROWS, columns, encoding));
    let operands = [(ROWS, 0.1), (columns, 1.0), (columns, OUTPUT), (ROWS, OUTPUT)];
    // The norm's weights spread the activations, so rounding them costs more.
    let precision = Precision::Quantized { products: 2.0 };
    scene.add(String::new(), TOKENS, &operands, precision, move |backend, rows, _| {
        backend.run(Operation::RmsNorm { out: rows[2], x: rows[1], norm })?;
        backend.run(Operation::Project { out: rows[3], x: rows[2], matrix })?;
        backend.run(Operation::Add { x: rows[0], y: rows[3], factor: Factor::Scale(0.7) })
    });
}

fn as_in_decoding(rig: &mut Rig, case: &Case) -> spillway_ops::Result<Vec<f32>> {
    let mut start = case.tokens - LAST_CALLS.iter().sum::<usize>();
    let mut result = rig.run(case, 0..start)?;
    for tokens in LAST_CALLS {
        result.extend(rig.run(case, start..start + tokens)?);
        start += tokens;
    }
    Ok(result)
}

fn distinct<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for item in items {
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}

fn working<T>(work: impl FnOnce() -> spillway_ops::Result<T>) -> Result<T, Failure> {
    let result = caught(work).and_then(|result| result.map_err(|error| error.to_string()));
    result.map_err(Failure::Broken)
}

/// What `work` gives, or the message of its panic, which is how a behaviour fails.
pub fn caught<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        let text = payload.downcast_ref::<&str>().map(|&text| text.into());
        text.or_else(|| payload.downcast_ref::<String>().cloned()).unwrap_or_default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_is_found_again_by_its_name() {
        for encoding in Encoding::all() {
            assert_eq!(String::from(Listed::like(encoding)).try_into(), Ok(Listed(encoding)));
        }
    }
}
