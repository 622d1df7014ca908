//! Every shader, put together from the files in `kernels/` and a few constants.

use spillway_formats::Float;
use spillway_ops::{DeltaHeads, Router};

use crate::decoders::{Product, Weights};
use crate::kernels::{self, experts};

macro_rules! files {
    ($($name:literal),*) => { concat!($(include_str!(concat!("kernels/", $name, ".wgsl"))),*) };
}
pub(crate) use files;

/// The shape that attention is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Team {
    pub heads: usize,
    pub width: usize,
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
    Ready(Product),
    Matvec(Product),
    Matmul(Product),
    Rotary,
    Attend(Team),
    Merge(Team),
    IndexHeads,
    Score,
    Pick,
    Prepare(DeltaHeads),
    Recur(DeltaHeads),
    Finish(DeltaHeads),
    Convolve,
    Route,
    Combine,
    Pulse,
    Receipt,
}

/// What a shader binds besides the common buffers.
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
            Matvec(_) | Matmul(_) => Binds::Weights,
            Rotary | Attend(_) | Merge(_) | IndexHeads | Score | Pick => Binds::State,
            Prepare(_) | Recur(_) | Finish(_) | Convolve | Route | Receipt => Binds::State,
            RmsNorm | Add | Swiglu | Ready(_) | Combine | Pulse => Binds::Nothing,
            Change | NormalizeGroups | Softmax | MatchStreams => Binds::Nothing,
        }
    }

    pub fn source(self) -> String {
        use Shader::*;
        let threads = constants(&[("THREADS", kernels::THREADS)]);
        let floats = [("FLOAT_F32", Float::F32 as usize), ("FLOAT_BF16", Float::Bf16 as usize)];
        let around = |product: Product, kernel| {
            threads.clone() + &constants(&floats) + &product.source() + kernel
        };
        let body = match self {
            RmsNorm | Add | Swiglu => threads + files!("reduce", "elementwise"),
            Change | NormalizeGroups | Softmax | MatchStreams => {
                threads + files!("reduce", "rowwise")
            }
            Ready(product) => around(product, files!("inputs")),
            Matvec(product) => around(product, files!("inputs", "matvec")),
            Matmul(product) if product.integers => {
                around(product, files!("tile", "matmul_integers"))
            }
            Matmul(product) => around(product, files!("tile", "matmul_floats")),
            Rotary => files!("reduce", "head", "rotary").into(),
            Attend(Team { heads, width }) | Merge(Team { heads, width }) => {
                constants(&[("TEAM", heads), ("WIDTH", width)]) + files!("attention")
            }
            IndexHeads | Score | Pick => threads + files!("reduce", "head", "selection"),
            Prepare(heads) | Recur(heads) | Finish(heads) => {
                let shape = [
                    ("KEY_HEADS", heads.key_heads),
                    ("VALUE_HEADS", heads.value_heads),
                    ("KEY_WIDTH", heads.key_width),
                    ("VALUE_WIDTH", heads.value_width),
                    ("TAPS", heads.taps),
                ];
                constants(&shape) + files!("reduce", "delta")
            }
            Convolve => threads + files!("convolution"),
            Route | Combine => {
                let epsilon = format!("const ROUTER_EPSILON = {:e};\n", Router::EPSILON);
                threads + &epsilon + files!("reduce", "experts")
            }
            Pulse => files!("pulse").into(),
            Receipt => files!("receipt").into(),
        };
        constants(&experts::CONSTANTS) + files!("common") + &body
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
    use crate::context::ARGUMENT_BYTES;
    use crate::decoders::Decoder;
    use crate::kernels::attention;

    /// Every decoder and every kind of product, and the extremes of the shapes that a manifest may have.
    fn every_shader() -> HashSet<Shader> {
        use Shader::*;
        let mut shaders = HashSet::from([RmsNorm, Add, Swiglu, Change, NormalizeGroups, Softmax]);
        shaders.extend([MatchStreams, Rotary, IndexHeads, Score, Pick, Convolve]);
        shaders.extend([Route, Combine, Pulse, Receipt]);
        let product = |weights, encoding, aligned, integers| {
            Product::new(weights, Decoder::new(encoding, aligned), integers)
        };
        for encoding in Encoding::all() {
            shaders.insert(Matmul(product(Weights::Routed, encoding, false, false)));
        }
        let floats = |weights| product(weights, Encoding::Float(Float::F32), true, false);
        shaders.insert(Matmul(floats(Weights::Scratch)));
        for weights in [Weights::Dense, Weights::Routed] {
            // With the largest codebook.
            let quants = product(weights, Encoding::Iq1S, true, true);
            let both = quants.with(floats(weights)).expect("one of each kind");
            shaders.extend([Ready(Product::bare(weights, true)), Matvec(both), Matmul(quants)]);
        }
        for (heads, width) in [(1, 16), (3, 48), (attention::MOST_TEAM_HEADS, 512)] {
            shaders.extend([Attend(Team { heads, width }), Merge(Team { heads, width })]);
        }
        for (width, taps) in [(16, 2), (256, 8)] {
            let heads = DeltaHeads {
                key_heads: 2,
                value_heads: 6,
                key_width: width,
                value_width: width,
                taps,
            };
            shaders.extend([Prepare(heads), Recur(heads), Finish(heads)]);
        }
        shaders
    }

    #[test]
    fn every_shader_translates_to_metal_and_hlsl_within_their_limits() {
        for shader in every_shader() {
            let source = shader.source();
            let module = naga::front::wgsl::parse_str(&source)
                .unwrap_or_else(|error| panic!("{shader:?}: {}", error.emit_to_string(&source)));
            let allowed = Capabilities::IMMEDIATES;
            let info = Validator::new(ValidationFlags::all(), allowed)
                .validate(&module)
                .unwrap_or_else(|error| panic!("{shader:?}: {}", error.emit_to_string(&source)));

            let bytes_in = |space| -> usize {
                let variables = module.global_variables.iter().filter(|(_, it)| it.space == space);
                variables
                    .map(|(_, it)| module.types[it.ty].inner.size(module.to_ctx()) as usize)
                    .sum()
            };
            assert!(bytes_in(naga::AddressSpace::WorkGroup) <= crate::device::WORKGROUP_BYTES);
            assert!(bytes_in(naga::AddressSpace::Immediate) <= ARGUMENT_BYTES);

            let options = msl::Options { lang_version: (2, 4), ..Default::default() };
            let (_, translated) = msl::write_string(&module, &info, &options, &Default::default())
                .unwrap_or_else(|error| panic!("{shader:?}: {error}"));
            let index = module.entry_points.iter().position(|it| it.name == shader.entry_point());
            let entry_point = &translated.entry_point_names[index.expect("the entry point")];
            assert!(entry_point.is_ok(), "{shader:?}: {entry_point:?}");

            let immediates_target = Some(hlsl::BindTarget::default());
            let options = hlsl::Options { immediates_target, ..Default::default() };
            hlsl::Writer::new(&mut String::new(), &options, &Default::default())
                .write(&module, &info, None)
                .unwrap_or_else(|error| panic!("{shader:?}: {error}"));
        }
    }
}
