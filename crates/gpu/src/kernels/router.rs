//! A [`Router`] as `experts.wgsl` takes it.

use bytemuck::{Pod, Zeroable};
use spillway_ops::{MOST_EXPERTS, MOST_GROUPS, MOST_PICKS, Router, Score, VectorId};

use super::NONE;
use crate::shaders;

pub fn constants() -> String {
    shaders::constants(&[
        ("MOST_EXPERTS", MOST_EXPERTS),
        ("MOST_GROUPS", MOST_GROUPS),
        ("MOST_PICKS", MOST_PICKS),
        ("SCORE_SOFTMAX", Score::Softmax as usize),
        ("SCORE_SIGMOID", Score::Sigmoid as usize),
        ("SCORE_SQRT_SOFTPLUS", Score::SqrtSoftplus as usize),
    ]) + &format!("const ROUTER_EPSILON = {:e};\n", Router::EPSILON)
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Arguments {
    ranks_logits: u32,
    score: u32,
    selection_bias: u32,
    groups: u32,
    kept_groups: u32,
    summed: u32,
    normalize: u32,
    scale: f32,
    expert_scales: u32,
}

impl Arguments {
    /// `address` says where a vector is.
    pub fn new(router: &Router, address: impl Fn(VectorId) -> u32) -> Self {
        let groups = router.groups.map_or([0; 3], |it| [it.count, it.kept, it.summed]);
        let [groups, kept_groups, summed] = groups.map(|count| count as u32);
        Self {
            ranks_logits: router.ranks_logits().into(),
            score: router.score as u32,
            selection_bias: router.selection_bias.map_or(NONE, &address),
            groups,
            kept_groups,
            summed,
            normalize: router.normalize.into(),
            scale: router.scale,
            expert_scales: router.expert_scales.map_or(NONE, &address),
        }
    }
}
