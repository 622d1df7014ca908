//! The kernels' arguments, enums and constants, which `build.rs` reads from their source.

use bytemuck::{Pod, Zeroable};
use spillway_ops as ops;

use super::FEW_TOKENS;
use super::code::Kernel;
use crate::driver::Address;

include!(concat!(env!("OUT_DIR"), "/bindings.rs"));

// The PTX is compiled apart from the crates that set these.
const _: () = {
    assert!(MOST_EXPERTS == ops::MOST_EXPERTS && MOST_GROUPS == ops::MOST_GROUPS);
    assert!(FEW_PICKS == FEW_TOKENS * ops::MOST_PICKS && ROUTER_EPSILON == ops::Router::EPSILON);
    assert!(MOST_LATENT_WIDTH == ops::MOST_LATENT_WIDTH);
    assert!(VALUE_TURNS * BLOCK_WIDTH == ops::MOST_LATENT_VALUES);
    assert!(SEGMENT == spillway_twin::SEGMENT);
    assert!(size_of::<Products>() == ops::MOST_PRODUCTS * size_of::<Part>());
};

impl From<ops::Activation> for Activation {
    fn from(activation: ops::Activation) -> Self {
        match activation {
            ops::Activation::Sigmoid => Self::SIGMOID,
            ops::Activation::Silu => Self::SILU,
            ops::Activation::Gelu => Self::GELU,
        }
    }
}
