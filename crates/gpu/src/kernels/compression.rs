//! Launches `pooling.wgsl` and `picking.wgsl`. The working floats hold the scores of as many tokens
//! as fit.

use spillway_ops::{Blocks, Picking, Pooling, Rows, State, batches};

use super::bindings::{picking, pooling};
use super::{NONE, THREADS};
use crate::machine::Launcher;
use crate::shaders::Shader;
use crate::work;

impl Launcher<'_> {
    pub fn pool(&mut self, out: Rows, operation: &Pooling) {
        let Pooling { values, gates, bias, group_positions, state, sequence, position } =
            *operation;
        let State::History { rows, width } = self.states.shape(state) else {
            panic!("pooling needs a ring");
        };
        let (tokens, inputs, kept) = (out.count, width / 2, out.count.min(rows));
        let state = Some(&self.states.home(sequence, state, 0).group);
        let vector = |bias| self.footprint.dense.vector(bias, group_positions * inputs);
        let arguments = pooling::Arguments {
            out: self.arena.address(out, tokens, out.width),
            width: out.width as u32,
            values: self.arena.address(values, tokens, inputs),
            gates: self.arena.address(gates, tokens, inputs),
            inputs: inputs as u32,
            bias: bias.map_or(NONE, vector),
            position: position as u32,
            group_positions: group_positions as u32,
            ring_rows: rows as u32,
            first_kept: (tokens - kept) as u32,
        };
        let grid = [out.width.div_ceil(THREADS), tokens, 1];
        self.stream.dispatch(Shader::PoolGroups, state, &arguments, grid, 2 * work::rows(values));
        let (grid, work) = ([inputs.div_ceil(THREADS), kept, 1], work::FLOAT * kept * width);
        self.stream.dispatch(Shader::KeepPooled, state, &arguments, grid, work);
    }

    pub fn pick_rows(&mut self, out: Rows, operation: &Picking) {
        let Picking { queries, weights, blocks, state, sequence, position } = *operation;
        let (shape, heads) = (self.states.shape(state).latents(), weights.width);
        assert!(shape.width <= Picking::MOST_WIDTH && out.width > 0);
        let state = Some(&self.states.home(sequence, state, position + out.count).group);
        let [candidate_groups, block_groups] = blocks.sizes();
        // An earlier token's newest block may be fuller than the last token's.
        let stride = blocks.candidates(shape.visible(position + out.count - 1));
        let stride = stride.next_multiple_of(block_groups);
        let score_work = work::ATTENTION * queries.width * candidate_groups * stride;
        let pick_work = work::FLOAT * stride;
        let batch = self.stream.at_once(score_work.max(pick_work), 1);
        for some in batches(out.count, batch.min(self.arena.work.len() / stride.max(1))) {
            let (count, picked) = (some.len(), blocks.slice(some.clone()).picked());
            let address =
                |rows: Rows, width| self.arena.address(rows.slice(some.clone()), count, width);
            let arguments = picking::Arguments {
                queries: address(queries, heads * shape.width),
                width: shape.width as u32,
                position: (position + some.start) as u32,
                group_positions: shape.group_positions as u32,
                row_words: (shape.row_halves() / 2) as u32,
                out: address(out, out.width),
                picks: out.width as u32,
                heads: heads as u32,
                weights: address(weights, heads),
                keeps_newest: matches!(blocks, Blocks::Pick { .. }).into(),
                candidate_groups: candidate_groups as u32,
                blocks: if picked == Rows::NONE { NONE } else { self.arena.start(picked) },
                block_groups: block_groups as u32,
                block_count: picked.width as u32,
                scores: self.arena.work.start as u32,
                score_stride: stride as u32,
            };
            if stride > out.width {
                let (grid, work) = ([stride.div_ceil(THREADS), count, 1], count * score_work);
                self.stream.dispatch(Shader::ScoreCandidates, state, &arguments, grid, work);
            }
            let (grid, work) = ([1, count, 1], count * pick_work);
            self.stream.dispatch(Shader::PickCandidates, state, &arguments, grid, work);
        }
    }
}
