//! What an adapter offers to the shaders, beyond plain WGSL.

use wgpu::{CooperativeScalarType, Features};

use crate::platform;

/// The matrix kernels give a subgroup this many rows, one to each thread.
const MATRIX_SUBGROUP_THREADS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Abilities {
    /// Whether it has an instruction for the dot product of four signed bytes.
    pub byte_products: bool,
    /// The fewest threads that a subgroup has. One if shaders cannot use subgroups.
    pub subgroup_threads: usize,
    /// The side of its cooperative matrices, which multiply `f16` and add `f32`: 8 or 16.
    pub matrix_side: Option<usize>,
}

impl Abilities {
    pub const NONE: Self = Self { byte_products: false, subgroup_threads: 1, matrix_side: None };

    /// Those of every Apple Silicon Mac.
    pub const METAL: Self =
        Self { byte_products: false, subgroup_threads: 32, matrix_side: Some(8) };

    pub(crate) fn of(adapter: &wgpu::Adapter) -> Self {
        let has = |features| adapter.features().contains(features);
        let threads = if has(SUBGROUPS) { platform::subgroup_threads(adapter) } else { 1..=1 };
        let kinds = adapter.cooperative_matrix_properties();
        let has_side = |&side: &usize| {
            kinds.iter().any(|kind| {
                [kind.m_size, kind.n_size, kind.k_size] == [side as u32; 3]
                    && kind.ab_type == CooperativeScalarType::F16
                    && kind.cr_type == CooperativeScalarType::F32
            })
        };
        let suits = has(MATRICES) && threads == (MATRIX_SUBGROUP_THREADS..=MATRIX_SUBGROUP_THREADS);
        Self {
            byte_products: platform::has_fast_byte_products(adapter) == Some(true),
            subgroup_threads: *threads.start(),
            matrix_side: [16, 8].into_iter().find(has_side).filter(|_| suits),
        }
    }

    /// What a device must be opened with.
    pub(crate) fn features(self) -> Features {
        let mut features = Features::IMMEDIATES;
        features.set(SUBGROUPS, self.subgroup_threads > 1);
        features.set(MATRICES, self.matrix_side.is_some());
        features
    }

    /// Whether quantized weights are faster against inputs that are rounded to bytes.
    pub(crate) fn favor_integers(self) -> bool {
        self.byte_products || self.matrix_side.is_some()
    }
}

const SUBGROUPS: Features = Features::SUBGROUP;
const MATRICES: Features = Features::EXPERIMENTAL_COOPERATIVE_MATRIX
    .union(Features::SHADER_F16)
    .union(Features::SUBGROUP_BARRIER);
