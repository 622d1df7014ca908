//! Where each layer's state lies, and the other sizes that both the plan and the allocation follow from.

use std::ops::Range;

use spillway_ops::{KeyValueBits, Manifest, Mixture, Shares, State, Window};

use crate::attention;
use crate::experts;
use crate::kernels::attention::SPAN;
use crate::key_values::KeyValues;
use crate::latent::LatentCache;
use crate::memory::room;
use crate::prediction;
use crate::projection::{BLOCK_TOKENS, TASK_TOKENS, quantized_bytes};
use crate::selection::Index;

/// Where a layer's state lies in a sequence's region. That has the recurrent state first, and then
/// span after span of the rest, so the memory in use is always a prefix of it.
#[derive(Clone)]
pub enum Place {
    KeyValues(KeyValues),
    Index(Index),
    Latents(LatentCache),
    Floats(State, Range<usize>),
}

pub struct Sizes {
    pub places: Vec<Place>,
    pub recurrent_bytes: usize,
    /// The 16-bit words in one span of every layer.
    pub span_words: usize,
    pub workspace_bytes: usize,
    pub workspace_bytes_per_token: usize,
    pub picks_per_token: usize,
}

impl Sizes {
    pub fn of(manifest: &Manifest, bits: KeyValueBits) -> Self {
        let (mut recurrent_bytes, mut span_words) = (0, 0);
        let place = |&state: &State| match state {
            State::KeyValues { heads, head_width: width } => {
                let layer =
                    KeyValues { heads, width, bits, offset: span_words, stride: 0, window: None };
                span_words += layer.words_per_span();
                Place::KeyValues(layer)
            }
            State::Window(window @ Window { heads, head_width: width, .. }) => {
                let offset = recurrent_bytes / 2;
                let layer =
                    KeyValues { heads, width, bits, offset, stride: 0, window: Some(window) };
                recurrent_bytes +=
                    room::<u16>(window.ring_positions() / SPAN * layer.words_per_span());
                Place::KeyValues(KeyValues { stride: layer.words_per_span(), ..layer })
            }
            State::Index { width } => {
                span_words += SPAN * width;
                Place::Index(Index { width, offset: span_words - SPAN * width, stride: 0 })
            }
            State::Latents { .. } => {
                let cache = LatentCache { rows: state.latents(), offset: span_words, stride: 0 };
                span_words += room::<u8>(state.bytes(SPAN)) / 2;
                Place::Latents(cache)
            }
            State::LatentWindow { width, .. } => {
                let offset = recurrent_bytes / 2;
                recurrent_bytes += room::<u8>(state.bytes(0));
                Place::Latents(LatentCache { rows: state.latents(), offset, stride: SPAN * width })
            }
            State::Delta(_) | State::History { .. } => {
                let start = recurrent_bytes / 4;
                recurrent_bytes += room::<u8>(state.bytes(0));
                Place::Floats(state, start..start + state.bytes(0) / 4)
            }
        };
        let mut places: Vec<_> = manifest.states.iter().map(place).collect();
        for place in &mut places {
            if let Place::KeyValues(KeyValues { offset, stride, window: None, .. })
            | Place::Index(Index { offset, stride, .. })
            | Place::Latents(LatentCache { offset, stride: stride @ 0, .. }) = place
            {
                (*offset, *stride) = (*offset + recurrent_bytes / 2, span_words);
            }
        }
        let layers = || manifest.mixtures.iter().map(Mixture::shape);
        let projections =
            manifest.matrices.iter().map(|m| quantized_bytes(BLOCK_TOKENS, m.columns));
        let grouped = manifest.grouped_inputs();
        let grouped =
            grouped.map(|(groups, columns)| quantized_bytes(TASK_TOKENS * groups, columns));
        let waves = layers().map(|shape| experts::workspace_bytes(&shape).0);
        let predictions = layers().map(|shape| prediction::workspace_bytes(&shape));
        let convolved = manifest.states.iter().map(|state| match state {
            State::Delta(heads) => room::<f32>(heads.channels()),
            _ => 0,
        });
        Self {
            places,
            recurrent_bytes,
            span_words,
            workspace_bytes: projections
                .chain(grouped)
                .chain(waves)
                .chain(predictions)
                .fold(attention::workspace_bytes(), usize::max),
            workspace_bytes_per_token: layers()
                .map(|shape| experts::workspace_bytes(&shape).1)
                .chain(convolved)
                .fold(0, usize::max),
            picks_per_token: layers().map(|shape| shape.per_token).fold(0, usize::max),
        }
    }

    pub fn sequence_bytes(&self, positions: usize) -> usize {
        match positions {
            0 => 0,
            _ => self.recurrent_bytes + positions.div_ceil(SPAN) * 2 * self.span_words,
        }
    }

    /// The bytes of scratch, and of workspace.
    pub fn bytes(&self, shares: Shares) -> [usize; 2] {
        [
            shares.scratch_floats * 4,
            self.workspace_bytes + shares.tokens * self.workspace_bytes_per_token,
        ]
    }
}
