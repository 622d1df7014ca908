//! Launches the pooling and picking of groups of positions.

use spillway_ops::{Blocks, Picking, Pooling, Rows, State, batches};

use super::Launcher;
use super::bindings::{self, THREADS};
use super::code::Kernel;

impl Launcher {
    pub fn pool(&mut self, out: Rows, pooling: &Pooling) {
        let Pooling { values, gates, bias, group_positions, state, sequence, position } = *pooling;
        let (State::History { rows, width }, offset) = self.states.layer(state) else {
            panic!("pooling needs a ring");
        };
        assert_eq!(width, values.width + gates.width);
        let kept = out.count.min(rows);
        let arguments = bindings::Pooling {
            values: self.rows(values),
            gates: self.rows(gates),
            bias: bias.map_or(0, |bias| self.dense.vector(bias)),
            out: self.rows(out),
            cursor: self.point_cursors([(sequence, position)], out.count),
            state_offset: offset as u64,
            tokens: out.count as u32,
            width: out.width as u32,
            inputs: values.width as u32,
            group_positions: group_positions as u32,
            ring_rows: rows as u32,
            first_kept: (out.count - kept) as u32,
        };
        self.launch(Kernel::POOL_GROUPS, [out.floats().len().div_ceil(THREADS), 1, 1], &arguments);
        self.launch(
            Kernel::KEEP_POOLED,
            [(kept * values.width).div_ceil(THREADS), 1, 1],
            &arguments,
        );
    }

    pub fn pick_rows(&mut self, out: Rows, picking: &Picking) {
        let Picking { queries, weights, blocks, state, sequence, position } = *picking;
        let shape = self.states.layer(state).0.latents();
        assert!(shape.width <= Picking::MOST_WIDTH && queries.width == weights.width * shape.width);
        let cursor = self.point_cursors([(sequence, position)], out.count);
        // Rounded, so that a decode's graph changes seldom.
        let stride = blocks.candidates(shape.visible(position + out.count - 1).next_power_of_two());
        let stride = stride.next_multiple_of(blocks.sizes()[1]);
        let [candidate_groups, block_groups] = blocks.sizes().map(|groups| groups as u32);
        let at_once = (self.work.end - self.work.partials) / (4 * stride);
        for tokens in batches(out.count, at_once) {
            let picked = blocks.slice(tokens.clone()).picked();
            let arguments = bindings::Picking {
                state: self.latent_state(state),
                cursor,
                width: shape.width as u32,
                queries: self.rows(queries.slice(tokens.clone())),
                weights: self.rows(weights.slice(tokens.clone())),
                blocks: if picked == Rows::NONE { 0 } else { self.rows(picked) },
                scores: self.memory.at(self.work.partials),
                out: self.rows(out.slice(tokens.clone())),
                skipped: tokens.start as u32,
                heads: weights.width as u32,
                picks: out.width as u32,
                score_stride: stride as u64,
                keeps_newest: matches!(blocks, Blocks::Pick { .. }).into(),
                candidate_groups,
                block_groups,
                block_count: picked.width as u32,
            };
            if stride > out.width {
                let grid = [stride.div_ceil(THREADS), tokens.len(), 1];
                self.launch(Kernel::SCORE_CANDIDATES, grid, &arguments);
            }
            self.launch(Kernel::PICK_CANDIDATES, [tokens.len(), 1, 1], &arguments);
        }
    }
}
