//! The PTX in the binary, and the kernels in it.

use std::marker::PhantomData;

use include_dir::{Dir, include_dir};
use spillway_formats::Encoding;
use spillway_formats::codebooks::{Codebook, iq1};
use spillway_ops::{Manifest, Result};

use super::bindings::{KERNELS, RUN, THREADS};
use crate::driver::{Card, Function, Launch};

/// `general`, and a module for each decoder that is named for its encoding.
static MODULES: Dir = include_dir!("$CARGO_MANIFEST_DIR/ptx");

/// A module's name and its PTX.
fn module(stem: &str) -> Option<(&'static str, &'static str)> {
    let file = MODULES.get_file(format!("{stem}.ptx"))?;
    file.path().to_str().zip(file.contents_utf8())
}

pub fn decodes(encoding: Encoding) -> bool {
    // An affine group is a power of two of runs.
    let has_runs = encoding.block_weights() >= RUN && encoding.block_weights().is_power_of_two();
    Decoder::of(encoding).is_none() || has_runs && module(&encoding.file_stem()).is_some()
}

/// The module of a quantized encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decoder(Encoding);

impl Decoder {
    pub fn of(encoding: Encoding) -> Option<Self> {
        (!encoding.is_float()).then(|| Self(encoding.representative()))
    }

    /// Those that a model needs, each once.
    pub fn all_of(manifest: &Manifest) -> Vec<Self> {
        let mut all = Vec::new();
        for decoder in manifest.encodings().filter_map(Self::of) {
            if !all.contains(&decoder) {
                all.push(decoder);
            }
        }
        all
    }

    /// The table that `grids.cuh` reads. Most decoders have none.
    pub fn grid(self) -> &'static [u8] {
        match (self.0, self.0.format().codebook) {
            (Encoding::Iq1S | Encoding::Iq1M, _) => bytemuck::cast_slice(&iq1::POINTS),
            (_, Some(Codebook::Grid(words))) => bytemuck::cast_slice(words),
            _ => &[],
        }
    }
}

/// A kernel of the general module, which takes an `A`.
pub struct Kernel<A> {
    /// Its place in [`KERNELS`], which has its name and the size of its arguments.
    index: usize,
    threads: usize,
    arguments: PhantomData<A>,
}

impl<A> Kernel<A> {
    pub const fn new(index: usize, threads: usize) -> Self {
        Self { index, threads, arguments: PhantomData }
    }
}

/// The kernels that one model needs.
pub struct Code {
    general: Vec<Function>,
    /// `matvec` and `matmul`, for each of the model's few decoders.
    products: Vec<(Decoder, [Function; 2])>,
}

impl Code {
    pub fn load(card: &Card, manifest: &Manifest, matrix_units: bool) -> Result<Self> {
        let general = module("general").expect("it is in the repository");
        let general = KERNELS.iter().map(|kernel| card.function(general, kernel.0, true));
        let mut code = Self { general: general.collect::<Result<_>>()?, products: Vec::new() };
        for decoder in Decoder::all_of(manifest) {
            let ptx = module(&decoder.0.file_stem()).expect("the device checked the encodings");
            let function = |name| card.function(ptx, name, matrix_units);
            code.products.push((decoder, [function("matvec")?, function("matmul")?]));
        }
        Ok(code)
    }

    /// A launch of `kernel`, as yet with no blocks.
    pub fn general<A>(&self, kernel: Kernel<A>) -> Launch {
        Launch::new(self.general[kernel.index], kernel.threads)
    }

    /// The same for `matvec` and `matmul`.
    pub fn products(&self, decoder: Decoder) -> [Launch; 2] {
        let loaded = self.products.iter().find(|loaded| loaded.0 == decoder);
        loaded.expect("it is in the manifest").1.map(|function| Launch::new(function, THREADS))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::HAS_MATRIX_UNITS;
    use crate::kernels::bindings::Products;

    #[test]
    fn every_kernel_is_shipped_and_takes_the_bytes_that_it_is_given() {
        let products = ["matvec", "matmul"].map(|name| (name, size_of::<Products>()));
        let decoders = Encoding::all().filter_map(Decoder::of);
        let modules = decoders.map(|decoder| (decoder.0.file_stem(), &products[..]));
        for (stem, kernels) in modules.chain([("general".into(), KERNELS)]) {
            let (_, ptx) = module(&stem).expect(&stem);
            assert_eq!(ptx.matches(".entry ").count(), kernels.len(), "{stem}");
            // Otherwise a kernel could overtake the one that makes its input.
            let awaits = |entry: &str| entry.contains("//sm_90 griddepcontrol.wait;");
            assert!(ptx.split(".entry ").skip(1).all(awaits), "{stem}");
            assert_eq!(ptx.contains(HAS_MATRIX_UNITS), stem != "general", "{stem}");
            for (name, bytes) in kernels {
                assert!(ptx.contains(&format!(" {name}_param_0[{bytes}]")), "{name} of {stem}");
            }
        }
    }
}
