//! Where everything lies on the card, worked out once for both the plan and the load.

use spillway_ops::{
    Costs, Error, KeyValueBits, Manifest, Mixture, MixtureShape, Remedy, Result, Shares, State,
};
use spillway_scheduler::Caches;

use crate::driver::{Address, PAGE_BYTES};
use crate::kernels::FEW_TOKENS;
use crate::kernels::bindings::{Cursor, Job, SPAN};
use crate::kernels::code::Decoder;
use crate::kernels::experts::{MOST_JOBS, is_plain};
use crate::kernels::latent;
use crate::kernels::product::{MOST_COLUMNS, quantized_bytes};
use crate::kernels::selection::SCORE_BYTES_PER_POSITION;
use crate::queue::TRANSFER_BYTES;
use crate::state::card_bytes;

/// Every matrix and buffer starts on a multiple of this, which suits wide loads and the copy engine.
const ALIGNMENT: usize = 256;

/// Each mapping takes the driver a fraction of a millisecond, and a long chunk moves hundreds of
/// megabytes between these two. What the rounding wastes is planned for.
pub const SLOT_GRAIN_BYTES: usize = 16 << 20;
pub const WORK_GRAIN_BYTES: usize = 16 << 20;

/// The driver's libraries, its buffers, and its compiler on the first run.
const HOST_DRIVER_BYTES: usize = 384 << 20;
/// What the driver keeps for each launch of a graph, on the host and on the card.
const GRAPH_BYTES_PER_LAUNCH: usize = 8 << 10;
/// The launches that are remembered for each matrix and vector: about ten kinds of pass.
const LAUNCHES_PER_WEIGHT: usize = 6;
const FEWEST_LAUNCHES: usize = 1024;

const MAXIMUM_TOKENS: usize = 16_384;
/// Enough blocks of `matmul` for the largest cards.
const BLOCK_TOKENS: usize = 1024;
const POSITION_STEP: usize = 2 * SPAN;
/// The query heads for each key/value head whose partial results have room: those of a token and
/// its drafts. A window has few spans, so it takes less.
const PLANNED_ROWS: usize = 32;
const PLANNED_WINDOW_ROWS: usize = 8;

/// Hands out aligned offsets.
#[derive(Default)]
pub struct Packer {
    pub bytes: usize,
}

impl Packer {
    pub fn take(&mut self, bytes: usize) -> usize {
        let start = self.bytes;
        self.bytes += bytes.next_multiple_of(ALIGNMENT);
        start
    }
}

/// The offsets of the buffers in which a layer's experts work, and their end.
pub fn expert_buffers(shape: &MixtureShape, tokens: usize) -> ([usize; 6], usize) {
    let (mut buffers, picks, gate) =
        (Packer::default(), tokens * shape.per_token, shape.expert.gate);
    let (hidden_bytes, output_bytes) = (picks * gate.rows * 4, picks * gate.columns * 4);
    let quantized = [tokens * quantized_bytes(gate.columns), picks * quantized_bytes(gate.rows)];
    let joined_bytes = if is_plain(shape) { 0 } else { hidden_bytes };
    let sizes =
        [hidden_bytes, hidden_bytes, output_bytes, joined_bytes, quantized[0], quantized[1]];
    (sizes.map(|bytes| buffers.take(bytes)), buffers.bytes)
}

fn partial_bytes_per_position(state: &State) -> usize {
    let of = |rows: usize, width: usize| (rows * (width + 2) * 4).div_ceil(SPAN);
    match *state {
        State::KeyValues { heads, head_width } => of(heads * PLANNED_ROWS, head_width),
        State::Window(window) => of(window.heads * PLANNED_WINDOW_ROWS, window.head_width),
        State::Index { .. } => SCORE_BYTES_PER_POSITION,
        State::Latents { .. } => latent::partial_bytes_per_position(state.latents()),
        State::LatentWindow { .. } | State::Delta(_) | State::History { .. } => 0,
    }
}

/// Offsets in the working memory, which starts with the scratch floats. Only the last one's size
/// depends on the context, so that a decode's graphs outlive its growth.
#[derive(Clone, Copy, Default)]
pub struct Work {
    pub cursors: usize,
    pub jobs: usize,
    /// The logits of a prediction.
    pub predicted: usize,
    pub weights: usize,
    pub picks: usize,
    pub order: usize,
    /// For one operation at a time.
    pub buffers: usize,
    /// Attention's partial results, or a selection's scores.
    pub partials: usize,
    pub end: usize,
}

pub struct Footprint {
    pub caches: Caches,
    pub bits: KeyValueBits,
    /// Each state's offset in a sequence's memory: recurrent states, then position after position.
    pub state_offsets: Vec<usize>,
    pub recurrent_bytes: usize,
    pub position_bytes: usize,
    pub dense_bytes: usize,
    pub remembered_launches: usize,
    buffer_bytes_per_token: usize,
    partial_bytes_per_position: usize,
    fixed_partial_bytes: usize,
    gathering_bytes: usize,
}

impl Footprint {
    pub fn new(manifest: &Manifest, bits: KeyValueBits) -> Result<Self> {
        let experts = || manifest.mixtures.iter().map(|mixture| mixture.experts[0]);
        let matrices = experts()
            .flat_map(|expert| [expert.gate, expert.down])
            .chain(manifest.matrices.iter().copied());
        let columns = matrices.map(|matrix| matrix.columns).fold(0, usize::max);
        if columns > MOST_COLUMNS {
            return Err(Error::device(
                format!(
                    "this model has a matrix of {columns} columns, and the CUDA back end takes at most {MOST_COLUMNS}."
                ),
                [Remedy::Backend("gpu"), Remedy::Backend("cpu")],
            ));
        }
        let mut dense = Packer::default();
        let planes =
            manifest.matrices.iter().flat_map(|matrix| matrix.planes.map(|plane| plane.bytes));
        planes
            .chain(Decoder::all_of(manifest).into_iter().map(|decoder| decoder.grid().len()))
            .chain(manifest.vectors.iter().map(|vector| 4 * vector.floats()))
            .for_each(|bytes| _ = dense.take(bytes));

        let recurrent = manifest.states.iter().filter(|state| state.is_recurrent());
        let recurrent_bytes =
            recurrent.map(|&state| card_bytes(state, bits).next_multiple_of(ALIGNMENT)).sum();
        let (mut recurrent, mut position_end) = (Packer::default(), recurrent_bytes);
        let (mut buffer_bytes, mut partial_bytes) = (quantized_bytes(columns), 0);
        for (groups, columns) in manifest.grouped_inputs() {
            buffer_bytes = buffer_bytes.max(groups * quantized_bytes(columns));
        }
        let mut state_offsets = Vec::new();
        for state in &manifest.states {
            partial_bytes = partial_bytes.max(partial_bytes_per_position(state));
            if let State::Delta(heads) = state {
                buffer_bytes = buffer_bytes.max(4 * heads.channels());
            }
            let bytes = card_bytes(*state, bits);
            state_offsets.push(if state.is_recurrent() {
                recurrent.take(bytes)
            } else {
                position_end += bytes;
                position_end - bytes
            });
        }

        let mixtures = manifest.mixtures.iter();
        // One layer's picks can all be on the card at once.
        let fewest_slots = mixtures.clone().map(|it| it.experts_per_token).fold(1, usize::max);
        let caches = Caches::on_card(manifest, fewest_slots, FEW_TOKENS);
        let buffers = |mixture: &Mixture| expert_buffers(&mixture.shape(), 1).1;
        let weights = manifest.matrices.len() + manifest.vectors.len();
        // Those of a loop are launched in every round.
        let weights = weights * manifest.order().count().max(1) / manifest.mixtures.len().max(1);
        Ok(Self {
            state_offsets,
            recurrent_bytes,
            position_bytes: position_end - recurrent_bytes,
            dense_bytes: dense.bytes.max(1).next_multiple_of(PAGE_BYTES),
            remembered_launches: (LAUNCHES_PER_WEIGHT * weights).max(FEWEST_LAUNCHES),
            buffer_bytes_per_token: mixtures.map(buffers).fold(buffer_bytes, usize::max),
            partial_bytes_per_position: partial_bytes,
            fixed_partial_bytes: manifest
                .states
                .iter()
                .map(latent::fixed_partial_bytes)
                .fold(0, usize::max),
            gathering_bytes: manifest.gathering_bytes(),
            caches,
            bits,
        })
    }

    pub fn sequence_bytes(&self, positions: usize) -> usize {
        if positions == 0 { 0 } else { self.recurrent_bytes + positions * self.position_bytes }
    }

    pub fn work(&self, shares: Shares) -> Work {
        let (mut work, picks) = (Packer::default(), shares.tokens * self.caches.most_per_token);
        let positions: usize = shares.positions.iter().sum();
        work.take(4 * shares.scratch_floats);
        Work {
            cursors: work.take(FEW_TOKENS * size_of::<Cursor>()),
            jobs: work.take(MOST_JOBS * size_of::<Job>()),
            predicted: work.take(4 * self.caches.layout.layer_experts()),
            weights: work.take(4 * picks),
            picks: work.take(4 * picks),
            order: work.take(4 * picks),
            buffers: work.take(shares.tokens * self.buffer_bytes_per_token),
            partials: work
                .take(self.fixed_partial_bytes + positions * self.partial_bytes_per_position),
            end: work.bytes,
        }
    }

    /// On a card whose context takes `context_bytes`, and which has `card_bytes` for it and the rest.
    pub fn costs(&self, card_bytes: usize, context_bytes: usize) -> Costs {
        let Caches { layout, slots, most_per_token: per_token, .. } = &self.caches;
        let graph_bytes = self.remembered_launches * GRAPH_BYTES_PER_LAUNCH;
        let table_bytes = layout.layers() * layout.layer_experts() * size_of::<Address>();
        let pinned_bytes =
            2 * TRANSFER_BYTES + 4 * self.caches.mail_words(MAXIMUM_TOKENS) + table_bytes;
        let fixed_work_bytes = self.work(Shares::default()).end + 8 * ALIGNMENT;
        let rounding_bytes = SLOT_GRAIN_BYTES + WORK_GRAIN_BYTES + slots.excess_bytes();
        Costs {
            card_bytes: Some(card_bytes as u64),
            working_set_bytes: None,
            host_bytes: (HOST_DRIVER_BYTES + graph_bytes + pinned_bytes + self.gathering_bytes)
                as u64
                + self.caches.host_bytes(MAXIMUM_TOKENS),
            overhead_bytes: (context_bytes + graph_bytes + fixed_work_bytes + rounding_bytes)
                as u64,
            dense_bytes: self.dense_bytes as u64,
            recurrent_bytes: (self.recurrent_bytes + PAGE_BYTES) as u64,
            position_bytes: (self.position_bytes + self.partial_bytes_per_position) as u64,
            position_step: POSITION_STEP,
            token_bytes: (self.buffer_bytes_per_token + 12 * per_token) as u64,
            slot_bytes: slots.mean_bytes() as u64,
            host_slot_bytes: self.caches.host_slot_bytes(),
            cpu_share_threads: 0,
            minimum_slots: *per_token,
            maximum_tokens: MAXIMUM_TOKENS,
            // Kernels count floats in 32 bits.
            maximum_scratch_floats: 1 << 30,
            block_tokens: BLOCK_TOKENS,
        }
    }
}

#[cfg(test)]
mod tests {
    use spillway_formats::Encoding;
    use spillway_ops::DeltaHeads;
    use spillway_reference::conformance::Weights;

    use super::*;

    #[test]
    fn the_costs_cover_every_mapping_and_the_buffers_every_chunk() {
        let mut weights = Weights::new(0);
        let expert = weights.expert(96, 32, [Encoding::Q8_0; 3]);
        let mixture = Mixture { interleaved: true, ..Mixture::plain(vec![expert; 5], 3, true) };
        let shape = mixture.shape();
        weights.mixture(mixture);
        weights.state(State::History { rows: 3, width: 7 });
        weights.state(State::KeyValues { heads: 3, head_width: 48 });
        let heads = DeltaHeads {
            key_heads: 1,
            value_heads: 2,
            key_width: 16,
            value_width: 16,
            taps: 2,
            decays_by_channel: false,
        };
        weights.state(State::Delta(heads));
        let footprint = Footprint::new(&weights.manifest, KeyValueBits::Sixteen).unwrap();
        let costs = footprint.costs(0, 0);
        for size in [1, 7, 1000, 16_001] {
            let positions = Shares::positions_for(size % 20, size * POSITION_STEP);
            let shares =
                Shares { positions, tokens: size, scratch_floats: 999 * size, slots: size };
            let work = footprint.work(shares);
            assert!(expert_buffers(&shape, size).1 <= work.partials - work.buffers);
            let sequences = positions
                .map(|positions| footprint.sequence_bytes(positions).next_multiple_of(PAGE_BYTES));
            let mapped = footprint.dense_bytes
                + work.end.next_multiple_of(WORK_GRAIN_BYTES)
                + footprint.caches.slots.bytes(size).next_multiple_of(SLOT_GRAIN_BYTES)
                + sequences.iter().sum::<usize>();
            assert!(
                (mapped + footprint.remembered_launches * GRAPH_BYTES_PER_LAUNCH) as u64
                    <= costs.device_bytes(shares)
            );
        }
    }

    #[test]
    fn a_matrix_that_is_too_wide_is_refused() {
        let mut weights = Weights::new(0);
        weights.dense(1, MOST_COLUMNS, Encoding::Q8_0);
        assert!(Footprint::new(&weights.manifest, KeyValueBits::Sixteen).is_ok());
        weights.dense(1, MOST_COLUMNS + 32, Encoding::Q8_0);
        assert!(
            Footprint::new(&weights.manifest, KeyValueBits::Sixteen)
                .is_err_and(|error| error.to_string().contains("columns"))
        );
    }
}
