//! The sizes of the expert caches and of the mail, worked out once for both the plan and the load.

use spillway_ops::Manifest;
use spillway_store::{ExpertId, Index, Layout, PARTS, Slots, Store};

use crate::Mailbox;
use crate::picks::Picks;

/// A card's slots start on multiples of this, which suits wide loads and the copy engine.
const SLOT_ALIGNMENT: usize = 256;
/// The widest load of a kernel.
const LOAD_BYTES: usize = 16;

/// Host memory that a card's reads land in even without a cache there: enough to keep a disk busy.
const STAGING_BYTES: usize = 64 << 20;
const STAGING_SLOTS: usize = 32;

/// The system's and the driver's tables take up to this share of the memory that they pin.
const TABLE_SHARE: usize = 256;

#[derive(Clone)]
pub struct Caches {
    pub layout: Layout,
    /// The slots that kernels read.
    pub slots: Slots,
    /// For each layer, and the most of any.
    pub(crate) per_token: Vec<usize>,
    pub most_per_token: usize,
    /// Up to so many tokens, a layer whose experts all have slots is *resident*: it runs without the host.
    pub(crate) few_tokens: usize,
    /// For each layer, where an expert's parts lie in a card's slot.
    card_offsets: Option<Vec<[usize; PARTS]>>,
    /// The host's slots that take any expert.
    pub(crate) fewest_host_slots: usize,
}

impl Caches {
    /// For a GPU that reads the host's slots in place, and has `fewest_slots` or more.
    pub fn shared(manifest: &Manifest, fewest_slots: usize, few_tokens: usize) -> Self {
        let layout = manifest.layout();
        let per_token: Vec<_> = manifest.mixtures.iter().map(|it| it.experts_per_token).collect();
        Self {
            slots: Slots::for_reads(&layout, fewest_slots),
            most_per_token: per_token.iter().copied().fold(1, usize::max),
            card_offsets: None,
            fewest_host_slots: fewest_slots,
            few_tokens,
            per_token,
            layout,
        }
    }

    /// For one with slots of its own. If kernels can read an expert as it lands on the host, it
    /// lies alike on the card, and one copy takes it.
    pub fn on_card(manifest: &Manifest, fewest_slots: usize, few_tokens: usize) -> Self {
        let shared = Self::shared(manifest, 1, few_tokens);
        let parts = |layer: usize| manifest.mixtures[layer].experts[0].parts().map(|it| it.bytes);
        let offsets = |layer| {
            let (landed, mut end) = (shared.layout.offsets(layer, 0), 0);
            if landed.iter().all(|offset| offset % LOAD_BYTES == 0) {
                return landed;
            }
            parts(layer).map(|bytes| {
                end += bytes.next_multiple_of(SLOT_ALIGNMENT);
                end - bytes.next_multiple_of(SLOT_ALIGNMENT)
            })
        };
        let offsets: Vec<_> = (0..manifest.mixtures.len()).map(offsets).collect();
        let slot_bytes = |layer: usize| {
            let ends = offsets[layer].iter().zip(parts(layer)).map(|(start, bytes)| start + bytes);
            ends.fold(1, usize::max).next_multiple_of(SLOT_ALIGNMENT)
        };
        let staging_slots = STAGING_BYTES / shared.slots.largest_bytes().max(1);
        let slots = Slots::new(&shared.layout, fewest_slots, slot_bytes);
        Self { slots, card_offsets: Some(offsets), ..shared }
            .with_staging(staging_slots.clamp(2, STAGING_SLOTS))
    }

    /// With so many slots for a card's reads to land in.
    pub fn with_staging(self, slots: usize) -> Self {
        Self { fewest_host_slots: slots, ..self }
    }

    pub fn is_on_card(&self) -> bool {
        self.card_offsets.is_some()
    }

    /// Where an expert's parts start in the slot that kernels read.
    pub fn offsets(&self, layer: usize, expert: ExpertId) -> [usize; PARTS] {
        let landed = || self.layout.offsets(layer, expert);
        self.card_offsets.as_ref().map_or_else(landed, |offsets| offsets[layer])
    }

    /// Each layer has room in the mail for a prediction and for a few tokens, since a resident one's
    /// picks are received late. The layers of a long chunk of `tokens` take turns in the room after that.
    pub fn mail_words(&self, tokens: usize) -> usize {
        (self.layout.layers() * (1 + self.few_tokens) + tokens) * self.most_per_token
    }

    /// For a layer's router, or with no tokens for its prediction.
    pub(crate) fn mailbox(&self, layer: usize, tokens: usize) -> Mailbox {
        let own = (layer * (1 + self.few_tokens) + tokens.min(1)) * self.most_per_token;
        let start = if tokens <= self.few_tokens { own } else { self.mail_words(0) };
        Mailbox { layer, start, picks: tokens.max(1) * self.per_token[layer] }
    }

    /// The scheduler's host memory in passes of up to `tokens`, besides a cache there.
    pub fn host_bytes(&self, tokens: usize) -> u64 {
        let mut bytes = tokens * self.most_per_token * Picks::BYTES_PER_PICK;
        if self.is_on_card() {
            let host = self.host_slots();
            let staging_bytes = self.fewest_host_slots * host.mean_bytes() + host.excess_bytes();
            bytes += pinned(staging_bytes) + Index::bytes(&self.layout);
        }
        bytes as u64 + Store::overhead_bytes(&self.layout)
    }

    /// What each expert of a card's second cache takes.
    pub fn host_slot_bytes(&self) -> u64 {
        pinned(self.host_slots().mean_bytes()) as u64
    }

    fn host_slots(&self) -> Slots {
        Slots::for_reads(&self.layout, self.fewest_host_slots)
    }
}

fn pinned(bytes: usize) -> usize {
    bytes + bytes.div_ceil(TABLE_SHARE)
}
