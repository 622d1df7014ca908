//! Every shader, put together from the files in `kernels/` and a few constants.

use spillway_formats::{Encoding, Float};
use spillway_ops::DeltaHeads;

use crate::kernels::{attention, experts, matmul, matvec, product};

macro_rules! files {
    ($($name:literal),*) => { concat!($(include_str!(concat!("kernels/", $name, ".wgsl"))),*) };
}

/// A block decoder, and how it may load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Decoder {
    encoding: Encoding,
    aligned: bool,
}

impl Decoder {
    /// `aligned` says whether every plane starts at a multiple of sixteen bytes.
    pub fn new(encoding: Encoding, aligned: bool) -> Self {
        let run_bytes = encoding.row_bytes(encoding.block_weights().max(32))[0];
        let encoding = match encoding {
            // One shader serves every group size and float type.
            Encoding::Affine { bits, .. } => {
                Encoding::Affine { bits, group: 32, float: Float::F32 }
            }
            other => other,
        };
        Self { encoding, aligned: aligned && run_bytes.is_multiple_of(16) }
    }

    fn source(self) -> String {
        let (flag, set, decoder) = match self.encoding {
            Encoding::Float(Float::F32) => ("", false, files!("blocks/f32")),
            Encoding::Float(float) => ("BRAIN", float == Float::Bf16, files!("blocks/f16")),
            Encoding::Q8_0 => ("", false, files!("blocks/q8_0")),
            Encoding::Q4_0 => ("", false, files!("blocks/q4_0")),
            Encoding::Q5_0 => ("MINIMUM", false, files!("blocks/q5")),
            Encoding::Q5_1 => ("MINIMUM", true, files!("blocks/q5")),
            Encoding::Q4K => ("FIFTH_BITS", false, files!("blocks/q4_k")),
            Encoding::Q5K => ("FIFTH_BITS", true, files!("blocks/q4_k")),
            Encoding::Q6K => ("", false, files!("blocks/q6_k")),
            Encoding::Affine { bits, .. } => ("NIBBLES", bits == 4, files!("blocks/affine")),
        };
        let flag = if flag.is_empty() { String::new() } else { format!("const {flag} = {set};\n") };
        let loads =
            if self.aligned { files!("blocks/aligned") } else { files!("blocks/unaligned") };
        [&flag, &constants(&product::CONSTANTS), files!("product"), loads, decoder].concat()
    }
}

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
    Matvec(Decoder),
    Matmul(Decoder),
    Rotary,
    Attend(Team),
    Merge(Team),
    Prepare(DeltaHeads),
    Recur(DeltaHeads),
    Finish(DeltaHeads),
    Route,
    Combine,
}

/// What a shader binds besides the common buffers.
pub enum Binds {
    Nothing,
    Weights,
    State,
}

impl Shader {
    pub fn entry_point(self) -> &'static str {
        match self {
            Self::RmsNorm => "rms_norm",
            Self::Add => "add",
            Self::Swiglu => "swiglu",
            Self::Matvec(_) => "matvec",
            Self::Matmul(_) => "matmul",
            Self::Rotary => "rotary",
            Self::Attend(_) => "attend",
            Self::Merge(_) => "merge",
            Self::Prepare(_) => "prepare",
            Self::Recur(_) => "recur",
            Self::Finish(_) => "finish",
            Self::Route => "route",
            Self::Combine => "combine",
        }
    }

    pub fn binds(self) -> Binds {
        match self {
            Self::RmsNorm | Self::Add | Self::Swiglu | Self::Route | Self::Combine => {
                Binds::Nothing
            }
            Self::Matvec(_) | Self::Matmul(_) => Binds::Weights,
            Self::Rotary | Self::Attend(_) | Self::Merge(_) => Binds::State,
            Self::Prepare(_) | Self::Recur(_) | Self::Finish(_) => Binds::State,
        }
    }

    pub fn source(self) -> String {
        let body = match self {
            Self::RmsNorm | Self::Add | Self::Swiglu => files!("reduce", "elementwise").into(),
            Self::Matvec(decoder) => {
                constants(&matvec::CONSTANTS) + &decoder.source() + files!("matvec")
            }
            Self::Matmul(decoder) => {
                constants(&matmul::CONSTANTS) + &decoder.source() + files!("matmul")
            }
            Self::Rotary => files!("reduce", "rotary").into(),
            Self::Attend(Team { heads, width }) | Self::Merge(Team { heads, width }) => {
                constants(&[("TEAM", heads), ("WIDTH", width), ("SPAN", attention::SPAN)])
                    + files!("attention")
            }
            Self::Prepare(heads) | Self::Recur(heads) | Self::Finish(heads) => {
                let shape = [
                    ("KEY_HEADS", heads.key_heads),
                    ("VALUE_HEADS", heads.value_heads),
                    ("KEY_WIDTH", heads.key_width),
                    ("VALUE_WIDTH", heads.value_width),
                    ("TAPS", heads.taps),
                ];
                constants(&shape) + files!("reduce", "delta")
            }
            Self::Route | Self::Combine => files!("reduce", "experts").into(),
        };
        constants(&experts::JOB_CONSTANTS) + files!("common") + &body
    }
}

fn constants(values: &[(&str, usize)]) -> String {
    values.iter().map(|(name, value)| format!("const {name} = {value}u;\n")).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use naga::back::{hlsl, msl};
    use naga::valid::{Capabilities, ValidationFlags, Validator};

    use super::*;
    use crate::context::ARGUMENT_BYTES;

    /// Every decoder, and the extremes of the shapes that a manifest may have.
    fn every_shader() -> HashSet<Shader> {
        use Shader::*;
        let mut shaders = HashSet::from([RmsNorm, Add, Swiglu, Rotary, Route, Combine]);
        for encoding in spillway_reference::conformance::encodings() {
            for decoder in [true, false].map(|aligned| Decoder::new(encoding, aligned)) {
                shaders.extend([Matvec(decoder), Matmul(decoder)]);
            }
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
