//! Every shader, put together from the files in `kernels/` and a few constants.

use spillway_formats::Float;
use spillway_ops::{DeltaHeads, Router};

use crate::abilities::Abilities;
use crate::decoders::{Product, Weights};
use crate::kernels::{self, bindings, experts};

macro_rules! files {
    ($($name:literal),*) => { concat!($(include_str!(concat!("kernels/", $name, ".wgsl"))),*) };
}
pub(crate) use files;

/// The shape that attention is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Team {
    pub heads: usize,
    /// A workgroup of the matrix kernel can take two tokens that see the same places.
    pub tokens: usize,
    pub width: usize,
    /// Whether keys and values have eight bits.
    pub in_bytes: bool,
}

/// The same for attention to latents, whose first so many `values` are the value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LatentTeam {
    pub heads: usize,
    pub width: usize,
    pub values: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Shader {
    RmsNorm,
    Add,
    Swiglu,
    Change,
    NormalizeGroups,
    Softmax,
    MatchStreams,
    WeighStreams,
    SumStreams,
    MixStreams,
    Clip,
    AttendStreams,
    Shortlist,
    Ready(Product),
    Matvec(Product),
    Few(Product),
    Matmul(Product),
    Narrow(Product),
    Rotary,
    Attend(Team),
    Merge(Team),
    Remember,
    AttendLatents(LatentTeam),
    MergeLatents(LatentTeam),
    IndexHeads,
    Score,
    Pick,
    PoolGroups,
    KeepPooled,
    ScoreCandidates,
    PickCandidates,
    Rotate,
    Recur(DeltaHeads),
    Finish(DeltaHeads),
    Convolve,
    Route,
    SortPicks,
    Combine,
    Deliver,
    Pulse,
    Receipt,
}

/// What a shader binds besides the common buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binds {
    Nothing,
    Weights,
    State,
}

impl Shader {
    /// The variant's name, in snake case.
    pub fn entry_point(self) -> String {
        let mut name = String::new();
        for letter in format!("{self:?}").chars().take_while(char::is_ascii_alphabetic) {
            name.extend((letter.is_uppercase() && !name.is_empty()).then_some('_'));
            name.push(letter.to_ascii_lowercase());
        }
        name
    }

    pub fn binds(self) -> Binds {
        use Shader::*;
        match self {
            Matmul(Product { weights: Weights::Scratch, .. }) => Binds::State,
            Matvec(_) | Few(_) | Matmul(_) | Narrow(_) | Deliver => Binds::Weights,
            Rotary | Attend(_) | Merge(_) | IndexHeads | Score | Pick => Binds::State,
            PoolGroups | KeepPooled | ScoreCandidates | PickCandidates => Binds::State,
            Rotate => Binds::Nothing,
            Remember | AttendLatents(_) => Binds::State,
            MergeLatents(_) => Binds::Nothing,
            Recur(_) | Finish(_) | Convolve | Route | Receipt => Binds::State,
            RmsNorm | Add | Swiglu | Ready(_) | SortPicks | Combine | Pulse => Binds::Nothing,
            Change | NormalizeGroups | Softmax | MatchStreams | Shortlist => Binds::Nothing,
            WeighStreams | SumStreams | MixStreams => Binds::Nothing,
            Clip | AttendStreams => Binds::Nothing,
        }
    }

    /// Byte products are the faster way for runs with two scales, or with a large codebook: those
    /// leave workgroup memory for only one tile of matrices at a time.
    fn gains_by_matrices(self, abilities: Abilities) -> bool {
        match self {
            Self::Matmul(product) => {
                product.integers && (!abilities.byte_products || product.is_plain())
            }
            _ => matches!(self, Self::Attend(_) | Self::AttendLatents(_)),
        }
    }

    /// Needs no device, so the shaders of any adapter can be made anywhere.
    pub fn source(self, abilities: Abilities) -> String {
        use Shader::*;
        let threads = constants(&[("THREADS", kernels::THREADS)]);
        let floats = [("FLOAT_F32", Float::F32 as usize), ("FLOAT_BF16", Float::Bf16 as usize)];
        let in_threads = |threads, product: Product, kernel: &str| {
            constants(&[("THREADS", threads)]) + &constants(&floats) + &product.source() + kernel
        };
        let around = |product, kernel| in_threads(kernels::THREADS, product, kernel);
        let matrices = abilities.matrix_side.filter(|_| self.gains_by_matrices(abilities));
        let matrices = matrices.map(|side| match side {
            8 => files!("matrices_8"),
            _ => files!("matrices_16"),
        });
        let body = match self {
            RmsNorm | Add | Swiglu => threads + files!("reduce", "elementwise"),
            Change | NormalizeGroups | Softmax | MatchStreams | Shortlist | Clip
            | AttendStreams => threads + files!("reduce", "rowwise"),
            WeighStreams | SumStreams | MixStreams => {
                threads + files!("reduce", "rowwise", "streams")
            }
            // An expert has so few hidden floats that most threads of a full workgroup would idle.
            Ready(product @ Product { weights: Weights::Routed, .. }) => {
                in_threads(64, product, files!("inputs"))
            }
            Ready(product) => around(product, files!("inputs")),
            Few(product) => around(product, files!("inputs", "matvec", "matmul_few")),
            Matvec(product) => around(product, files!("inputs", "matvec")),
            Matmul(product) if matrices.is_some() => {
                in_threads(bindings::product::ROWS, product, files!("matmul_matrices"))
            }
            Matmul(product) if product.integers => {
                around(product, files!("tile", "matmul_integers"))
            }
            Narrow(product) => {
                in_threads(2 * bindings::matmul_narrow::SIDE, product, files!("matmul_narrow"))
            }
            Matmul(product) => around(product, files!("tile", "matmul_floats")),
            Rotary => files!("reduce", "head", "rotary").into(),
            Attend(team) | Merge(team) => {
                let stored = if team.in_bytes { files!("stored_8") } else { files!("stored_16") };
                let shape = constants(&[
                    ("TEAM", team.heads),
                    ("TOKENS", team.tokens),
                    ("WIDTH", team.width),
                ]);
                let span = matrices.map_or(files!("attend_floats"), |_| files!("attend_matrices"));
                shape + stored + files!("attention", "soften") + span
            }
            Remember => files!("reduce", "head", "turn", "remember").into(),
            AttendLatents(LatentTeam { heads, width, values })
            | MergeLatents(LatentTeam { heads, width, values }) => {
                let shape =
                    constants(&[("TEAM", heads), ("WIDTH", width), ("VALUE_WIDTH", values)]);
                let span = matrices.map_or(files!("attend_floats"), |_| files!("attend_matrices"));
                shape + files!("stored_16", "turn", "latent", "soften") + span
            }
            IndexHeads | Score | Pick => threads + files!("reduce", "head", "highest", "selection"),
            PoolGroups | KeepPooled => threads + files!("pooling"),
            ScoreCandidates | PickCandidates => threads + files!("highest", "picking"),
            Rotate => threads + files!("reduce", "rowwise"),
            Recur(heads) | Finish(heads) => {
                let shape = [
                    ("KEY_HEADS", heads.key_heads),
                    ("VALUE_HEADS", heads.value_heads),
                    ("KEY_WIDTH", heads.key_width),
                    ("VALUE_WIDTH", heads.value_width),
                    ("TAPS", heads.taps),
                    ("BY_CHANNEL", heads.decays_by_channel.into()),
                ];
                let is_recur = matches!(self, Recur(_));
                let threads = if is_recur { 8 * bindings::delta::COLUMNS } else { 128 };
                constants(&shape) + &constants(&[("THREADS", threads)]) + files!("reduce", "delta")
            }
            Convolve => threads + files!("convolution"),
            Route | SortPicks | Combine => {
                let epsilon = format!("const ROUTER_EPSILON = {:e};\n", Router::EPSILON);
                threads + &epsilon + files!("reduce", "experts")
            }
            Deliver => threads + files!("deliver"),
            Pulse => threads + files!("pulse"),
            Receipt => threads + files!("receipt"),
        };
        let shuffle =
            if abilities.subgroup_threads > 1 { "subgroupShuffleXor(x, mask)" } else { "x" };
        [
            matrices.map_or("", |_| "enable f16;\nenable wgpu_cooperative_matrix;\n"),
            &constants(&experts::CONSTANTS),
            &constants(&[("SUBGROUP_THREADS", abilities.subgroup_threads)]),
            &flags(&[("BYTE_PRODUCTS", abilities.byte_products)]),
            &format!("fn shuffled(x: f32, mask: u32) -> f32 {{ return {shuffle}; }}\n"),
            files!("common", "lanes"),
            matrices.unwrap_or_default(),
            &body,
        ]
        .concat()
    }
}

pub fn constants(values: &[(&str, usize)]) -> String {
    values.iter().map(|(name, value)| format!("const {name} = {value}u;\n")).collect()
}

pub fn flags(values: &[(&str, bool)]) -> String {
    values.iter().map(|(name, value)| format!("const {name} = {value};\n")).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use naga::back::{hlsl, msl};
    use naga::valid::{Capabilities, ValidationFlags, Validator};
    use spillway_formats::Encoding;

    use super::*;
    use crate::decoders::Decoder;
    use crate::driver::ARGUMENT_BYTES;
    use crate::kernels::attention;

    /// Every decoder and every kind of product, and the extremes of the shapes that a manifest may have.
    fn every_shader() -> HashSet<Shader> {
        use Shader::*;
        let mut shaders = HashSet::from([RmsNorm, Add, Swiglu, Change, NormalizeGroups, Softmax]);
        shaders.extend([MatchStreams, Shortlist, Rotary, IndexHeads, Score, Pick, Convolve]);
        shaders.extend([WeighStreams, SumStreams, MixStreams]);
        shaders.extend([PoolGroups, KeepPooled, ScoreCandidates, PickCandidates, Rotate]);
        shaders.extend([Route, SortPicks, Combine, Deliver, Pulse, Receipt]);
        shaders.extend([Clip, AttendStreams]);
        let product = |weights, encoding, aligned, integers| {
            Product::new(weights, Decoder::new(encoding, aligned), integers)
        };
        for encoding in Encoding::all() {
            shaders.insert(Matmul(product(Weights::Routed, encoding, false, false)));
        }
        let floats = |weights| product(weights, Encoding::Float(Float::F32), true, false);
        shaders.extend([Matmul(floats(Weights::Scratch)), Narrow(floats(Weights::Dense))]);
        // With factors for each run, and for each half of one.
        let in_integers = |encoding| Matmul(product(Weights::Dense, encoding, true, true));
        shaders.extend([Encoding::Q4K, Encoding::Q2K].map(in_integers));
        for weights in [Weights::Dense, Weights::Routed] {
            // With the largest codebook.
            let quants = product(weights, Encoding::Iq1S, true, true);
            let both = quants.with(floats(weights)).expect("one of each kind");
            shaders.extend([Ready(Product::bare(weights, true)), Matvec(both)]);
            shaders.extend([Few(quants), Matmul(quants)]);
        }
        for (heads, width) in [(1, 16), (3, 48), (attention::MOST_TEAM_HEADS, 512)] {
            let teams = [false, true].map(|in_bytes| Team { heads, tokens: 2, width, in_bytes });
            shaders.extend(teams.into_iter().flat_map(|team| [Attend(team), Merge(team)]));
        }
        for (heads, width, values) in [(1, 16, 16), (attention::MOST_TEAM_HEADS, 640, 512)] {
            let team = LatentTeam { heads, width, values };
            shaders.extend([Remember, AttendLatents(team), MergeLatents(team)]);
        }
        for (width, taps, decays_by_channel) in [(16, 2, false), (256, 8, false), (128, 8, true)] {
            let heads = DeltaHeads {
                key_heads: 2,
                value_heads: 6,
                key_width: width,
                value_width: width,
                taps,
                decays_by_channel,
            };
            shaders.extend([Recur(heads), Finish(heads)]);
        }
        shaders
    }

    #[test]
    fn every_shader_translates_to_metal_and_hlsl_within_their_limits() {
        let card = Abilities { byte_products: true, matrix_side: Some(16), ..Abilities::METAL };
        let shaders = every_shader();
        let cases = shaders.iter().flat_map(|&shader| {
            let all = [Abilities::METAL, Abilities::NONE, card];
            all.into_iter()
                .take(if shader.gains_by_matrices(card) { 3 } else { 2 })
                .map(move |it| (shader, it))
        });
        for (shader, abilities) in cases {
            let source = shader.source(abilities);
            let module = naga::front::wgsl::parse_str(&source)
                .unwrap_or_else(|error| panic!("{shader:?}: {}", error.emit_to_string(&source)));
            let is_plain = abilities == Abilities::NONE;
            let allowed = if is_plain { Capabilities::IMMEDIATES } else { Capabilities::all() };
            let info = Validator::new(ValidationFlags::all(), allowed)
                .validate(&module)
                .unwrap_or_else(|error| panic!("{shader:?}: {}", error.emit_to_string(&source)));

            let index = module.entry_points.iter().position(|it| it.name == shader.entry_point());
            let index = index.expect("the entry point");
            let bytes_in = |space| -> usize {
                let used = info.get_entry_point(index);
                let variables = module.global_variables.iter();
                let variables =
                    variables.filter(|&(id, it)| it.space == space && !used[id].is_empty());
                variables
                    .map(|(_, it)| module.types[it.ty].inner.size(module.to_ctx()) as usize)
                    .sum()
            };
            assert!(bytes_in(naga::AddressSpace::WorkGroup) <= crate::device::WORKGROUP_BYTES);
            assert!(bytes_in(naga::AddressSpace::Immediate) <= ARGUMENT_BYTES);

            let options = msl::Options { lang_version: (2, 4), ..Default::default() };
            let (_, translated) = msl::write_string(&module, &info, &options, &Default::default())
                .unwrap_or_else(|error| panic!("{shader:?}: {error}"));
            let entry_point = &translated.entry_point_names[index];
            assert!(entry_point.is_ok(), "{shader:?}: {entry_point:?}");

            if !is_plain {
                continue;
            }
            let immediates_target = Some(hlsl::BindTarget::default());
            let options = hlsl::Options { immediates_target, ..Default::default() };
            hlsl::Writer::new(&mut String::new(), &options, &Default::default())
                .write(&module, &info, None)
                .unwrap_or_else(|error| panic!("{shader:?}: {error}"));
        }
    }
}
