//! Attention over depth, and layers that loop.
//!
//! Layers come in blocks, and a block's layers add up their results from zero. A layer's input is
//! what a learned query finds among the embedding, the finished blocks and the sum so far. The sum
//! is the frame's `embedded`, and the others are streams of its `x`, so a paused pass keeps them.
//!
//! A loop is some whole blocks. Each round starts again from the blocks before it, and blends into
//! its inputs messages from the round before: what other queries find among that round's blocks.

use std::ops::Range;

use spillway_formats::Result;
use spillway_ops::{MOST_ATTENDED_STREAMS, Norm, Rows, Rowwise, VectorId};

use super::{MAXIMUM_LAYERS, Projection, layer_count};
use crate::loader::Loader;
use crate::settings::{MAXIMUM_WIDTH, Name, Settings};
use crate::step::Step;

/// A layer's turn in a pass. Sets of streams are bits.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub layer: usize,
    /// The embedding and the finished blocks.
    finished: u32,
    /// The blocks of the round before, if there was one.
    previous: u32,
    /// Whether the sum has anything in it when the layer begins.
    pub has_sum: bool,
    /// The stream that takes the sum, if the layer ends its block.
    closes: Option<usize>,
}

impl Place {
    pub fn has_messages(self) -> bool {
        self.previous != 0
    }

    /// The same once the layer's token mixer has added to the sum.
    pub fn with_sum(self) -> Self {
        Self { has_sum: true, ..self }
    }

    /// Puts what `query` finds for a block of tokens in the first stream of `out`.
    pub fn recall(self, step: &mut Step, out: Rows, block: Range<usize>, query: VectorId) {
        let streams = step.frame.x.slice(block.clone());
        let (chosen, last) =
            (self.finished, self.has_sum.then(|| step.frame.embedded.slice(block)));
        step.ops.rowwise(out, Rowwise::AttendStreams { streams, chosen, last, query, to: 0 });
    }

    /// Ends the layer.
    pub fn close(self, step: &mut Step) {
        let (x, sum) = (step.frame.x, step.frame.embedded);
        if let Some(stream) = self.closes {
            step.copy_columns((x, stream * sum.width), (sum, 0), sum.width);
        }
    }
}

/// Every turn of a pass, and where its blocks lie. A stream is used again once nothing reads it.
#[derive(Debug)]
pub struct Schedule {
    pub places: Vec<Place>,
    pub looped: Range<usize>,
    pub rounds: usize,
    streams: usize,
    /// The finished blocks after the last layer.
    finished: u32,
}

impl Schedule {
    pub fn read(settings: &Settings) -> Result<Self> {
        let layers = layer_count(settings)?;
        let block = settings
            .count(Name("n_layers_per_attn_res_block", "attn_res.block_size"), 1..=layers)?;
        let boundary = |names: [Name; 2], least: usize| {
            let name = settings.first_of(&names);
            let layer = settings.count(name, least..=layers.max(least))?;
            let refusal =
                || settings.invalid(name, format_args!("a multiple of {block}, up to {layers}"));
            (layer.is_multiple_of(block) && layer <= layers).then_some(layer).ok_or_else(refusal)
        };
        let start = boundary(
            [Name("loop_config.core_start", "loop.start"), Name("loop_layer_index_start", "")],
            1,
        )?;
        let end = boundary(
            [Name("loop_config.core_end", "loop.end"), Name("loop_layer_index_end", "")],
            start + 1,
        )?;
        let rounds = [Name("loop_config.num_passes", "loop.count"), Name("loop_num_passes", "")];
        let rounds = settings
            .count(settings.first_of(&rounds), 1..=1 + (MAXIMUM_LAYERS - layers) / (end - start))?;
        // Such a model may also be run with fewer rounds, but is not here.
        settings.flag(Name("loop_config.is_varloop", "loop.varying"), false)?;
        Self::new(layers, block, start..end, rounds).ok_or_else(|| {
            settings.beyond_limits(format_args!(
                "a layer can attend to at most {MOST_ATTENDED_STREAMS} blocks"
            ))
        })
    }

    fn new(layers: usize, block: usize, looped: Range<usize>, rounds: usize) -> Option<Self> {
        let in_loop = (0..rounds)
            .flat_map(|round| looped.clone().map(move |layer| (layer, round + 1 < rounds)));
        let once = |layers: Range<usize>| layers.map(|layer| (layer, false));
        // The embedding is the first stream.
        let (mut finished, mut previous, mut before_loop) = (1_u32, 0, 0);
        let (mut places, mut streams) = (Vec::new(), 1);
        for (layer, returns) in once(0..looped.start).chain(in_loop).chain(once(looped.end..layers))
        {
            let mut place =
                Place { layer, finished, previous, has_sum: layer % block > 0, closes: None };
            if layer == looped.start {
                before_loop = finished;
            }
            if layer + 1 == looped.end {
                previous = 0;
            }
            if (layer + 1).is_multiple_of(block) || layer + 1 == layers {
                let stream = (finished | previous).trailing_ones() as usize;
                place.closes = Some((stream < MOST_ATTENDED_STREAMS).then_some(stream)?);
                (finished, streams) = (finished | 1 << stream, streams.max(stream + 1));
            }
            if layer + 1 == looped.end && returns {
                (finished, previous) = (before_loop, finished & !before_loop);
            }
            places.push(place);
        }
        Some(Self { places, looped, rounds, streams, finished })
    }

    pub fn output(&self, query: VectorId, norm: Norm) -> DepthOutput {
        DepthOutput { streams: self.streams, finished: self.finished, query, norm }
    }
}

/// Makes the head's input of the finished blocks.
#[derive(Debug)]
pub struct DepthOutput {
    pub streams: usize,
    finished: u32,
    query: VectorId,
    norm: Norm,
}

impl DepthOutput {
    pub fn apply(&self, step: &mut Step, streams: Rows) -> Rows {
        let (chosen, query) = (self.finished, self.query);
        let found = step.rows(streams.count, streams.width / self.streams);
        step.ops
            .rowwise(found, Rowwise::AttendStreams { streams, chosen, last: None, query, to: 0 });
        step.rms_norm(found, self.norm)
    }
}

/// Blends a message into one of a looped layer's inputs: `(1 - forget) * input + gain * message`.
#[derive(Debug)]
pub struct MessageGate {
    query: VectorId,
    down: Projection,
    forget: Projection,
    gain: Projection,
    epsilon: f32,
}

impl MessageGate {
    /// Its tensors start with `stem`, and `query` finds its message.
    pub fn load(loader: &mut Loader, stem: Name, query: VectorId) -> Result<Self> {
        let (settings, width) = (loader.settings, loader.width);
        let rank = [Name("loop_config.gate_rank", "loop.gate_rank"), Name("loop_gate_rank", "")];
        let rank = settings.count(settings.first_of(&rank), 1..=MAXIMUM_WIDTH)?;
        loader.within(loader.full_name(stem), |loader| {
            Ok(Self {
                query,
                down: loader.projection(Name("down_weight", "down.weight"), rank, 2 * width)?,
                forget: loader.projection(Name("forget_weight", "forget.weight"), width, rank)?,
                gain: loader.projection(Name("gain_weight", "gain.weight"), width, rank)?,
                epsilon: loader.epsilon,
            })
        })
    }

    /// As [`Place::recall`], with the message blended in.
    pub fn recall(
        &self,
        step: &mut Step,
        place: Place,
        out: Rows,
        block: Range<usize>,
        query: VectorId,
    ) {
        step.scope(|step| {
            let [pair, normed] = [(); 2].map(|()| step.rows(out.count, 2 * out.width));
            let (streams, chosen) = (step.frame.x.slice(block.clone()), place.previous);
            place.recall(step, pair, block, query);
            step.ops.rowwise(
                pair,
                Rowwise::AttendStreams { streams, chosen, last: None, query: self.query, to: 1 },
            );
            let (group, epsilon) = (out.width, self.epsilon);
            step.ops.rowwise(
                normed,
                Rowwise::Normalize { from: pair, group, centered: false, weight: None, epsilon },
            );
            let low = step.project(normed, self.down);
            step.project_into(out, low, self.forget);
            let gains = step.project(low, self.gain);
            step.ops.rowwise(out, Rowwise::BlendPair { pair, gains });
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_loop_has_48_turns_and_keeps_five_streams() {
        let schedule = Schedule::new(24, 6, 6..18, 3).unwrap();
        assert_eq!((schedule.places.len(), schedule.streams, schedule.finished), (48, 5, 0b11111));
        for place in schedule.places {
            assert_eq!(place.finished.count_ones() as usize, 1 + place.layer / 6);
            assert!(
                place.finished & place.previous == 0
                    && [0, 2].contains(&place.previous.count_ones())
            );
        }
    }
}
