//! Manifold-constrained hyper-connections: four residual streams. A block reads their weighted sum
//! and adds its result to each, while a doubly stochastic matrix mixes them.

use std::ops::Range;

use spillway_formats::Result;
use spillway_ops::{MIXED_STREAMS, Norm, Rows, Rowwise, STREAM_WEIGHTS, Transform};

use super::{FeedForward, Projection};
use crate::loader::Loader;
use crate::settings::Setting::Number;
use crate::settings::{Name, Settings};
use crate::step::Step;

/// Published models have 20.
const MAXIMUM_ITERATIONS: usize = 256;

/// How a connection's tensors start.
const AROUND_MIXER: Name = Name("hc_attn_", "hc_attn_");
const AROUND_FEED_FORWARD: Name = Name("hc_ffn_", "hc_ffn_");
const BEFORE_HEAD: Name = Name("hc_head_", "output_hc_");

#[derive(Clone, Copy, Debug)]
pub struct SinkhornConfig {
    merge: Merge,
    iterations: usize,
    epsilon: f32,
}

/// How the streams become one before the head.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Merge {
    Mean,
    /// By weights from a projection of its own.
    Learned,
    /// The head and every block read by the weights of the block before. The first reads one stream.
    Lagged,
}

impl SinkhornConfig {
    pub fn read(settings: &Settings, merge: Merge) -> Result<Self> {
        let streams = Name("hc_mult", "hyper_connection.count");
        settings.refuse("other than 4 streams", streams, &[Number(MIXED_STREAMS as f64)])?;
        let iterations = Name("hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations");
        Ok(Self {
            merge,
            iterations: settings.optional_count(iterations, 1..=MAXIMUM_ITERATIONS)?.unwrap_or(20),
            epsilon: settings.positive(Name("hc_eps", "hyper_connection.epsilon"), 1e-6)?,
        })
    }

    /// A layer's connections around its token mixer and its feed-forward, which have those `norms`.
    pub fn load_pair(self, loader: &mut Loader, norms: [Name; 2]) -> Result<[Sinkhorn; 2]> {
        let mut load = |stem, norm| -> Result<Sinkhorn> {
            Ok(Sinkhorn {
                weigher: self.weigher(loader, stem, STREAM_WEIGHTS)?,
                norm: loader.norm(norm, loader.width)?,
                lags: self.merge == Merge::Lagged,
            })
        };
        Ok([load(AROUND_MIXER, norms[0])?, load(AROUND_FEED_FORWARD, norms[1])?])
    }

    pub fn load_output(self, loader: &mut Loader, norm: Name) -> Result<Merged> {
        let is_learned = self.merge == Merge::Learned;
        let weigher = is_learned.then(|| self.weigher(loader, BEFORE_HEAD, MIXED_STREAMS));
        let (weigher, lags) = (weigher.transpose()?, self.merge == Merge::Lagged);
        Ok(Merged { weigher, lags, norm: loader.norm(norm, loader.width)? })
    }

    fn weigher(self, loader: &mut Loader, stem: Name, weights: usize) -> Result<Weigher> {
        let (Self { iterations, epsilon, .. }, matrix) = (self, Name("fn", "fn.weight"));
        loader.within(loader.full_name(stem), |loader| {
            let parts = (weights / MIXED_STREAMS).min(3);
            let scales = loader.vector(Name("scale", "scale.weight"), &[parts], Transform::None)?;
            let biases = loader.vector(Name("base", "base.weight"), &[weights], Transform::None)?;
            Ok(Weigher {
                projection: loader.projection(matrix, weights, MIXED_STREAMS * loader.width)?,
                norm_epsilon: loader.epsilon,
                finish: Rowwise::WeighStreams { scales, biases, iterations, epsilon },
            })
        })
    }
}

/// Makes each token's weights from all its streams.
#[derive(Debug)]
struct Weigher {
    projection: Projection,
    norm_epsilon: f32,
    finish: Rowwise,
}

impl Weigher {
    fn weigh(&self, step: &mut Step, x: Rows, weights: Rows) {
        let (normed, epsilon) = (step.rows(x.count, x.width), self.norm_epsilon);
        let norm =
            Rowwise::Normalize { from: x, group: x.width, centered: false, weight: None, epsilon };
        step.ops.rowwise(normed, norm);
        step.project_into(weights, normed, self.projection);
        step.ops.rowwise(weights, self.finish);
    }
}

/// The connection around one block, with the block's norm.
#[derive(Debug)]
pub struct Sinkhorn {
    weigher: Weigher,
    norm: Norm,
    lags: bool,
}

impl Sinkhorn {
    /// For the whole pass: the block's input before its norm, and the weights for [`Self::write`].
    fn read(&self, step: &mut Step, x: Rows) -> [Rows; 2] {
        let all = [x.width / MIXED_STREAMS, STREAM_WEIGHTS].map(|width| step.rows(x.count, width));
        step.for_each_block(|step, block| {
            let [x, input, own] = [x, all[0], all[1]].map(|all| all.slice(block.clone()));
            self.weigher.weigh(step, x, own);
            let weights = if self.lags { step.frame.read_weights_of(x) } else { own };
            step.ops.rowwise(input, Rowwise::SumStreams { streams: x, weights });
            if self.lags {
                step.copy_columns((weights, 0), (own, 0), MIXED_STREAMS);
            }
        });
        all
    }

    fn write(&self, step: &mut Step, x: Rows, from: Rows, weights: Rows) {
        step.ops.rowwise(x, Rowwise::MixStreams { from, weights });
    }

    /// `mixer` is given each block's input after the norm, and the layer's feed-forward comes `next`.
    pub fn mix_tokens(
        &self,
        step: &mut Step,
        x: Rows,
        next: &FeedForward,
        mut mixer: impl FnMut(&mut Step, Rows, Range<usize>) -> Rows,
    ) {
        let [input, weights] = self.read(step, x);
        if let FeedForward::Routed(experts) = next {
            // Without a norm, since the input is gone by the time that the layer is routed.
            experts.prefetch(step, input, None);
        }
        step.for_each_block(|step, block| {
            let [x, input, weights] = [x, input, weights].map(|all| all.slice(block.clone()));
            let normed = step.rms_norm(input, self.norm);
            let mixed = mixer(step, normed, block);
            self.write(step, x, mixed, weights);
        });
    }

    pub fn feed_forward(&self, step: &mut Step, x: Rows, feed_forward: &FeedForward) {
        let experts = match feed_forward {
            FeedForward::Routed(experts) => experts,
            FeedForward::Dense(mlp) => {
                return self.mix_tokens(step, x, feed_forward, |step, x, _| mlp.forward(step, x));
            }
        };
        let [input, weights] = self.read(step, x);
        let normed = step.rows(input.count, input.width);
        experts.route(step, |step, block| {
            step.rms_norm_into(normed.slice(block.clone()), input.slice(block.clone()), self.norm);
            normed.slice(block)
        });
        // The input's rows are free by now, and take the experts' sum.
        step.ops.rowwise(input, Rowwise::Fill(0.0));
        experts.add_to(step, input, normed, 1.0);
        self.write(step, x, input, weights);
    }
}

/// The streams as one, under the last norm.
#[derive(Debug)]
pub struct Merged {
    weigher: Option<Weigher>,
    lags: bool,
    norm: Norm,
}

impl Merged {
    pub fn lags(&self) -> bool {
        self.lags
    }

    /// Sets the weights that the first block reads by, where they [lag](Merge::Lagged).
    pub fn read_first_stream(step: &mut Step) {
        let weights = step.frame.read_weights;
        step.scope(|step| {
            let ones = step.rows(weights.count, 1);
            step.ops.rowwise(ones, Rowwise::Fill(1.0));
            step.ops.rowwise(weights, Rowwise::Fill(0.0));
            step.copy_columns((weights, 0), (ones, 0), 1);
        });
    }

    pub fn apply(&self, step: &mut Step, x: Rows) -> Rows {
        let sum = step.rows(x.count, x.width / MIXED_STREAMS);
        let mut weights = step.rows(x.count, MIXED_STREAMS);
        match &self.weigher {
            Some(weigher) => weigher.weigh(step, x, weights),
            None if self.lags => weights = step.frame.read_weights_of(x),
            None => step.ops.rowwise(weights, Rowwise::Fill((MIXED_STREAMS as f32).recip())),
        }
        step.ops.rowwise(sum, Rowwise::SumStreams { streams: x, weights });
        step.rms_norm(sum, self.norm)
    }
}
