//! A [`Router`] as `router.cuh` takes it.

use bytemuck::{Pod, Zeroable};
use spillway_ops::{Router, VectorId};

use super::mirrors::Score;
use crate::dense::Dense;
use crate::driver::Address;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Arguments {
    selection_bias: Address,
    expert_scales: Address,
    score: u32,
    ranks_logits: u16,
    normalize: u16,
    groups: u32,
    kept_groups: u32,
    summed: u32,
    scale: f32,
}

impl Arguments {
    pub fn new(router: &Router, dense: &Dense) -> Self {
        let address = |vector: Option<VectorId>| vector.map_or(0, |vector| dense.vector(vector));
        let groups = router.groups.map_or([0; 3], |it| [it.count, it.kept, it.summed]);
        let [groups, kept_groups, summed] = groups.map(|count| count as u32);
        Self {
            selection_bias: address(router.selection_bias),
            expert_scales: address(router.expert_scales),
            score: Score::from(router.score) as u32,
            ranks_logits: router.ranks_logits().into(),
            normalize: router.normalize.into(),
            groups,
            kept_groups,
            summed,
            scale: router.scale,
        }
    }
}
