//! Where a model's bytes go on a device. `costs` and `load` both start from this, so they agree.

use spillway_formats::Matrix;
use spillway_ops::{
    Costs, Error, KeyValueBits, Manifest, MixtureShape, Remedy, Result, Shares, State, Window,
};
use spillway_scheduler::Caches;
use spillway_store::Region;

use crate::abilities::Abilities;
use crate::banks::MOST_SMALL_BANKS;
use crate::context::ALLOCATOR_BLOCK_BYTES;
use crate::decoders::{CODEBOOK_WORDS, Decoder, Product, Weights};
use crate::dense::DensePlan;
use crate::kernels::bindings::attention::SPAN;
use crate::kernels::experts::{JOB_WORDS, products};
use crate::kernels::product::{FEW_TOKENS, MOST_ROWS, QUAD_BYTES, RUN, RUN_QUADS};
use crate::kernels::{MOST_WORKGROUPS, attention};
use crate::key_values::{RESTORING_BYTES, stored_bytes};
use crate::platform::IMPORT_ALIGNMENT;
use crate::state::RecurrentPlan;
use crate::stream::{CHUNK_BYTES, UPLOAD_CHUNKS};

/// Host memory of the driver with its shader compiler, and of wgpu. `docs/contributing/gpu.md` has the
/// measurements behind these three.
const DRIVER_HOST_BYTES: usize = 256 << 20;
/// The same for a driver that runs in software, and keeps all its code on the host.
const SOFTWARE_HOST_BYTES: usize = 192 << 20;
/// A card's context, with its code, command buffers and thread stacks.
const CARD_CONTEXT_BYTES: usize = 128 << 20;

/// One wave can run while the next is on its way.
const FEWEST_SLOTS: usize = 2;
/// Working floats that attention has even in decode, so that a short append is one dispatch.
const ATTENTION_FLOATS: usize = 2 << 20;
/// Growing the keys and values copies them, so it should be rare.
const POSITION_STEP: usize = 256;
/// Enough tiles to fill a large card in a product of 2,048 rows.
const BLOCK_TOKENS: usize = 1024;

/// What the layout depends on.
#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    pub card_bytes: Option<u64>,
    pub working_set_bytes: Option<u64>,
    pub software: bool,
    /// Whether the store's slots can be bound as they are.
    pub imports: bool,
    /// Whether the driver imports host memory at all: the mail, and slots to copy from.
    pub pins: bool,
    /// Whether quantized weights meet rounded inputs.
    pub integers: bool,
    pub abilities: Abilities,
    /// The largest buffer that a kernel can bind, and the largest that should hold weights.
    pub binding_bytes: usize,
    pub bank_bytes: usize,
    /// The most that the driver adds to one allocation.
    pub grain_bytes: usize,
    /// The most [work](crate::work) in one submission.
    pub work_limit: usize,
}

/// Where each table starts in the control buffer, in words.
#[derive(Clone, Copy, Debug, Default)]
pub struct ControlLayout {
    /// The weights of a prediction, which nothing reads. The codebooks come before, and then a job
    /// for every expert.
    pub predicted: usize,
    pub weights: usize,
    pub sorted_picks: usize,
    pub jobs: usize,
    pub end: usize,
}

pub struct Footprint {
    pub costs: Costs,
    pub hardware: Hardware,
    pub bits: KeyValueBits,
    pub dense: DensePlan,
    pub recurrent: RecurrentPlan,
    pub caches: Caches,
    /// With the products of each one's gate, up and down.
    pub mixtures: Vec<(MixtureShape, [Product; 3])>,
    /// Slots in a full bank.
    pub bank_slots: usize,
    /// Rounded inputs for each token.
    pub rounded_bytes: usize,
    token_floats: usize,
    position_floats: usize,
    /// One position of the largest layer of keys and values.
    layer_position_bytes: usize,
}

impl Footprint {
    pub fn new(manifest: &Manifest, hardware: Hardware, bits: KeyValueBits) -> Result<Self> {
        let (caches, spare_bytes) = if hardware.imports {
            (Caches::shared(manifest, FEWEST_SLOTS, FEW_TOKENS), 2 * IMPORT_ALIGNMENT)
        } else {
            (Caches::on_card(manifest, FEWEST_SLOTS, FEW_TOKENS), 0)
        };

        let (mut token_floats, mut position_floats, mut layer_position_bytes) = (0, 0, 0);
        for state in &manifest.states {
            match *state {
                State::KeyValues { head_width, .. } | State::Window(Window { head_width, .. }) => {
                    position_floats = position_floats.max(attention::position_floats(head_width));
                }
                State::Latents { width, .. } | State::LatentWindow { width, .. } => {
                    position_floats = position_floats.max(attention::position_floats(width));
                }
                // A score for each group.
                State::Index { .. } => position_floats = position_floats.max(1),
                State::Delta(_) | State::History { .. } => {}
            }
            layer_position_bytes = layer_position_bytes.max(position_bytes(*state, bits));
        }
        let mut rounded_floats = manifest.matrices.iter().map(|it| it.columns).fold(0, usize::max);
        for (groups, columns) in manifest.grouped_inputs() {
            rounded_floats = rounded_floats.max(groups * columns);
        }
        for mixture in &manifest.mixtures {
            let (expert, picks) = (&mixture.experts[0], mixture.experts_per_token);
            if expert.gate.rows.max(expert.down.rows) > MOST_ROWS {
                return Err(too_large("an expert"));
            }
            token_floats = token_floats.max(picks * (2 * expert.gate.rows + expert.down.rows));
            rounded_floats = rounded_floats.max(expert.gate.columns + picks * expert.gate.rows);
        }
        let rounded_runs = if hardware.integers { rounded_floats / RUN } else { 0 };

        let mut footprint = Self {
            costs: Costs::default(),
            hardware,
            bits,
            dense: DensePlan::new(manifest, hardware.bank_bytes)?,
            recurrent: RecurrentPlan::new(&manifest.states, bits, hardware.bank_bytes),
            bank_slots: hardware.bank_bytes.saturating_sub(spare_bytes)
                / caches.slots.largest_bytes().max(1),
            caches,
            mixtures: Vec::new(),
            rounded_bytes: rounded_runs * RUN_QUADS * QUAD_BYTES,
            token_floats,
            position_floats,
            layer_position_bytes,
        };
        let mixtures = manifest.mixtures.iter().map(|it| (it.shape(), products(it, &footprint)));
        footprint.mixtures = mixtures.collect();
        footprint.costs = footprint.count(manifest)?;
        Ok(footprint)
    }

    /// The scratch floats, and the working floats after them. Attention and the experts take
    /// turns in those.
    pub fn arena_floats(&self, shares: Shares) -> usize {
        let attention_floats = ATTENTION_FLOATS + shares.most_positions() * self.position_floats;
        shares.scratch_floats + attention_floats.max(shares.tokens * self.token_floats)
    }

    pub fn dense_product(&self, matrix: &Matrix) -> Product {
        Product::new(Weights::Dense, Decoder::of(matrix, true), self.hardware.integers)
    }

    pub fn control_layout(&self, tokens: usize) -> ControlLayout {
        let Caches { layout, most_per_token, .. } = &self.caches;
        let (predicted, picks) =
            (CODEBOOK_WORDS + layout.experts() * JOB_WORDS, tokens * most_per_token);
        let weights = predicted + most_per_token;
        let (sorted_picks, jobs) = (weights + picks, weights + 2 * picks);
        ControlLayout { predicted, weights, sorted_picks, jobs, end: jobs + picks * JOB_WORDS }
    }

    /// A layer's keys and values are one binding, and its spans one dimension of a grid.
    pub fn check_context(&self, positions: usize) -> Result<()> {
        let bound = self.hardware.binding_bytes / self.layer_position_bytes.max(1);
        let working = (self.half_arena_floats() - ATTENTION_FLOATS) / self.position_floats.max(1);
        let most = bound.min(working).min(MOST_WORKGROUPS * SPAN);
        let most = most / POSITION_STEP * POSITION_STEP;
        (positions <= most).then_some(()).ok_or_else(|| {
            Error::device(
                format!("this GPU can hold at most {most} tokens of this model's context."),
                [Remedy::Context(most), Remedy::Backend("cpu")],
            )
        })
    }

    /// The scratch floats and the working floats may each fill half of a binding.
    fn half_arena_floats(&self) -> usize {
        self.hardware.binding_bytes / 8
    }

    fn count(&self, manifest: &Manifest) -> Result<Costs> {
        let Hardware { card_bytes, software, grain_bytes, binding_bytes, .. } = self.hardware;
        let (recurrent, slots) = (&self.recurrent.buffer_bytes, &self.caches.slots);
        let fixed_control_bytes = 4 * self.control_layout(0).end;
        let token_control_bytes = 4 * self.control_layout(1).end - fixed_control_bytes;
        // A tile holds many picks, so a wave has fewer jobs than a grid has rows.
        let maximum_tokens = (self.half_arena_floats() / self.token_floats.max(1))
            .min(binding_bytes.saturating_sub(fixed_control_bytes) / token_control_bytes.max(1))
            .min(binding_bytes / self.rounded_bytes.max(1))
            .min(MOST_WORKGROUPS / 2);
        if self.bank_slots == 0 || maximum_tokens == 0 {
            return Err(too_large("an expert"));
        }
        if recurrent.iter().chain([&self.dense.vector_bytes]).any(|&bytes| bytes > binding_bytes) {
            return Err(too_large("the state"));
        }

        let growing_layers = manifest.states.iter().filter(|state| !state.is_recurrent());
        let position_bytes =
            manifest.states.iter().map(|&it| position_bytes(it, self.bits)).sum::<usize>();
        // The arena, the control words, the rounded inputs, the vectors, the receipts, and one layer
        // in transit.
        let buffers = 6 + self.dense.bank_bytes.len() + MOST_SMALL_BANKS;
        let sequence_buffers = recurrent.len() + growing_layers.count();
        // Drivers may place these on either side, so both budgets of a card count them.
        let transfer_bytes = (UPLOAD_CHUNKS + 1) * CHUNK_BYTES + 2 * ALLOCATOR_BLOCK_BYTES;
        let card_overhead_bytes = card_bytes.map_or(0, |_| CARD_CONTEXT_BYTES + transfer_bytes);
        let driver_bytes = if software { SOFTWARE_HOST_BYTES } else { DRIVER_HOST_BYTES };
        let loading_bytes = CHUNK_BYTES.max(RESTORING_BYTES) + self.dense.loading_bytes;
        // The host mirrors the control words; their part for each token is in `token_bytes`,
        // except on a card.
        let mirror_bytes =
            fixed_control_bytes + card_bytes.map_or(0, |_| maximum_tokens * token_control_bytes);
        let mail_bytes =
            (4 * self.caches.mail_words(maximum_tokens)).next_multiple_of(Region::GRAIN);
        let host_bytes = driver_bytes + transfer_bytes + loading_bytes + mirror_bytes + mail_bytes;
        let overhead_bytes = card_overhead_bytes
            + buffers * grain_bytes
            + mail_bytes
            + slots.excess_bytes()
            + 4 * ATTENTION_FLOATS
            + fixed_control_bytes;
        Ok(Costs {
            card_bytes,
            working_set_bytes: self.hardware.working_set_bytes,
            host_bytes: host_bytes as u64 + self.caches.host_bytes(maximum_tokens),
            overhead_bytes: overhead_bytes as u64,
            dense_bytes: (self.dense.bank_bytes.iter().sum::<usize>() + self.dense.vector_bytes)
                as u64,
            recurrent_bytes: (recurrent.iter().sum::<usize>() + sequence_buffers * grain_bytes)
                as u64,
            // While a layer is copied to a buffer of its new size it exists twice. The arena is
            // gone at that time, so attention's working floats can have the same room.
            position_bytes: (position_bytes
                + self.layer_position_bytes.max(4 * self.position_floats))
                as u64,
            position_step: POSITION_STEP,
            token_bytes: (4 * self.token_floats + 2 * token_control_bytes + self.rounded_bytes)
                as u64,
            slot_bytes: (slots.mean_bytes() + grain_bytes.div_ceil(self.bank_slots)) as u64,
            host_slot_bytes: card_bytes.map_or(0, |_| self.caches.host_slot_bytes()),
            cpu_share_threads: 0,
            minimum_slots: self.caches.layout.experts().min(FEWEST_SLOTS),
            maximum_tokens,
            maximum_scratch_floats: self.half_arena_floats(),
            block_tokens: if software { BLOCK_TOKENS / 8 } else { BLOCK_TOKENS },
        })
    }
}

fn position_bytes(state: State, bits: KeyValueBits) -> usize {
    (stored_bytes(state, bits, SPAN) - stored_bytes(state, bits, 0)) / SPAN
}

pub fn too_large(what: &str) -> Error {
    Error::device(
        format!("{what} of this model is too large for this GPU."),
        [Remedy::Backend("cpu")],
    )
}
