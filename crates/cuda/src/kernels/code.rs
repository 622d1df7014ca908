//! The PTX in the binary, and the kernels in it.

use spillway_formats::Encoding;
use spillway_ops::{Manifest, Result};

use crate::driver::{Card, Function};

macro_rules! modules {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../ptx/", $name, ".ptx")))),*]
    };
}

static GENERAL: [(&str, &str); 1] = modules!("general");
static DECODERS: [(&str, &str); 16] = modules!(
    "q8_0",
    "q4_0",
    "q5_0",
    "q5_1",
    "q2_k",
    "q3_k",
    "q4_k",
    "q5_k",
    "q6_k",
    "iq3_s",
    "iq4_nl",
    "iq4_xs",
    "mxfp4",
    "mxfp4_planar",
    "affine4",
    "affine8"
);

/// The module of a quantized format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decoder(usize);

impl Decoder {
    pub fn of(encoding: Encoding) -> Option<Self> {
        Some(Self(match encoding {
            Encoding::Float(_) => return None,
            Encoding::Q8_0 => 0,
            Encoding::Q4_0 => 1,
            Encoding::Q5_0 => 2,
            Encoding::Q5_1 => 3,
            Encoding::Q2K => 4,
            Encoding::Q3K => 5,
            Encoding::Q4K => 6,
            Encoding::Q5K => 7,
            Encoding::Q6K => 8,
            Encoding::Iq3S => 9,
            Encoding::Iq4Nl => 10,
            Encoding::Iq4Xs => 11,
            Encoding::Mxfp4 => 12,
            Encoding::Mxfp4Planar => 13,
            Encoding::Affine { bits: 4, .. } => 14,
            Encoding::Affine { .. } => 15,
        }))
    }
}

macro_rules! kernels {
    ($($kernel:ident $name:literal $arguments:ty),*) => {
        /// The kernels of the general module.
        #[derive(Clone, Copy)]
        pub enum Kernel { $($kernel),* }

        /// Their names, and the sizes of their arguments.
        const KERNELS: &[(&str, usize)] = &[$(($name, size_of::<$arguments>())),*];
    };
}

kernels!(
    Attend "attend" super::attention::Arguments,
    Combine "combine" super::experts::Combine,
    Convolve "convolve" super::convolution::Arguments,
    ConvolveDelta "convolve_delta" super::delta::Arguments,
    Copy "copy" super::elementwise::Transfer,
    Elementwise "elementwise" super::elementwise::Elementwise,
    FinishDelta "finish_delta" super::delta::Arguments,
    Floats "floats" super::product::Arguments,
    Group "group" super::experts::Group,
    IndexKeys "index_keys" super::selection::Arguments,
    Join "join" super::experts::Join,
    Merge "merge" super::attention::Arguments,
    MoveHistory "move_history" super::convolution::Arguments,
    PickGroups "pick_groups" super::selection::Arguments,
    Quantize "quantize" super::product::Quantize,
    Recur128 "recur_128" super::delta::Arguments,
    Recur256 "recur_256" super::delta::Arguments,
    RmsNorm "rms_norm" super::product::Quantize,
    Rotate "rotate" super::attention::Arguments,
    Route "route" super::experts::RouteArguments,
    Rowwise "rowwise" super::rowwise::Arguments,
    RowwiseRuns "rowwise_runs" super::rowwise::Arguments,
    ScoreGroups "score_groups" super::selection::Arguments,
    ScratchProduct "scratch_product" super::scratch_product::Arguments
);

/// The kernels that one model needs.
pub struct Code {
    general: Vec<Function>,
    products: [[Function; 2]; DECODERS.len()],
}

impl Code {
    pub fn load(card: &Card, manifest: &Manifest) -> Result<Self> {
        let general = KERNELS.iter().map(|kernel| card.function(GENERAL[0], kernel.0));
        let mut code =
            Self { general: general.collect::<Result<_>>()?, products: Default::default() };
        let experts = manifest.mixtures.iter().map(|mixture| mixture.experts[0]);
        let matrices = experts
            .flat_map(|expert| [expert.gate, expert.up, expert.down])
            .chain(manifest.matrices.iter().copied());
        for (index, &module) in DECODERS.iter().enumerate() {
            if matrices.clone().any(|matrix| Decoder::of(matrix.encoding) == Some(Decoder(index))) {
                code.products[index] =
                    [card.function(module, "matvec")?, card.function(module, "matmul")?];
            }
        }
        Ok(code)
    }

    pub fn general(&self, kernel: Kernel) -> Function {
        self.general[kernel as usize]
    }

    pub fn matvec(&self, decoder: Decoder) -> Function {
        self.products[decoder.0][0]
    }

    pub fn matmul(&self, decoder: Decoder) -> Function {
        self.products[decoder.0][1]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_is_shipped_and_takes_the_bytes_that_it_is_given() {
        let products = ["matvec", "matmul"]
            .map(|name| (name, size_of::<crate::kernels::product::Arguments>()));
        let modules = DECODERS.iter().map(|module| (module, &products[..]));
        for ((module, ptx), kernels) in modules.chain([(&GENERAL[0], KERNELS)]) {
            assert_eq!(ptx.matches(".entry ").count(), kernels.len(), "{module}");
            // Otherwise a kernel could overtake the one that makes its input.
            let awaits = |entry: &str| entry.contains("//sm_90 griddepcontrol.wait;");
            assert!(ptx.split(".entry ").skip(1).all(awaits), "{module}");
            for (name, bytes) in kernels {
                assert!(ptx.contains(&format!(" {name}_param_0[{bytes}]")), "{name} of {module}");
            }
        }
    }
}
