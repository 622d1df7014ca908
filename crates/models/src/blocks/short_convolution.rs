//! A short causal convolution with a residual, whose weights may also depend on the token.

use std::ops::Range;

use spillway_formats::Result;
use spillway_ops::{Convolution, Ending, Operation, Rows, State, Transform, VectorId};

use super::Projection;
use super::recurrence::{Recurrence, Target};
use crate::loader::Loader;
use crate::settings::Name;
use crate::step::Step;

/// A convolution's last inputs. Each round of a loop has its own.
pub type History = Recurrence<1>;

#[derive(Debug)]
pub struct ShortConvolution {
    channels: usize,
    taps: usize,
    weights: VectorId,
    /// Makes a token's own weights, for each group of channels.
    own: Option<Projection>,
}

impl ShortConvolution {
    /// Its tensors start with `stem`. If it has `groups`, each token adds weights for them.
    pub fn load(
        loader: &mut Loader,
        stem: Name,
        channels: usize,
        groups: Option<usize>,
    ) -> Result<Self> {
        let settings = loader.settings;
        let taps = [Name("sconv_kernel_size", "shortconv.l_cache"), Name("conv_kernel_size", "")];
        let taps = settings.count(settings.first_of(&taps), 2..=8)?;
        loader.within(loader.full_name(stem), |loader| {
            let weights = if groups.is_some() && !loader.is_gguf() {
                loader.vector(Name(".static_w", ""), &[taps, channels], Transform::RowsReversed)?
            } else {
                loader.vector(
                    Name(".weight", ".weight"),
                    &[channels, taps],
                    Transform::Transposed,
                )?
            };
            let own = Name(".weight_proj", "_proj.weight");
            let own = groups.map(|groups| loader.projection(own, groups * taps, loader.width));
            Ok(Self { channels, taps, weights, own: own.transpose()? })
        })
    }

    pub fn history(&self, loader: &mut Loader) -> History {
        let shape = State::History { rows: self.taps - 1, width: self.channels };
        Recurrence::new(loader, shape, [self.channels])
    }

    /// The weights that the tokens `x` add, in rows that have no width if there are none.
    pub fn own_weights(&self, step: &mut Step, x: Rows) -> Rows {
        self.own.map_or(Rows::empty(x.count), |projection| step.project(x, projection))
    }

    /// Puts the result for a block in `out`, or `adds` it. `input` is from [`History::inputs`].
    pub fn apply(
        &self,
        step: &mut Step,
        (history, block): (&History, Range<usize>),
        [out, input, own_weights]: [Rows; 3],
        adds: bool,
    ) {
        for (target, rows) in history.targets(step, block) {
            self.run(
                step,
                target,
                [out, input, own_weights].map(|it| it.slice(rows.clone())),
                adds,
            );
        }
    }

    /// Only the history is wanted, and that does not depend on the weights.
    pub fn accept(&self, step: &mut Step, history: &History, tokens: usize) {
        let (target, [input]) = history.accepted(step, tokens);
        step.scope(|step| {
            let out = step.rows(tokens, input.width);
            self.run(step, target, [out, input, Rows::empty(tokens)], false);
        });
    }

    fn run(
        &self,
        step: &mut Step,
        target: Target,
        [out, input, own_weights]: [Rows; 3],
        adds: bool,
    ) {
        let Target { state, sequence, position, tentative } = target;
        let terms = 1 + self.taps * if self.own.is_some() { 2 } else { 1 };
        let convolution = Convolution {
            input,
            weights: self.weights,
            own_weights,
            ending: Ending::Residual { scale: (terms as f32).sqrt().recip(), adds },
            dilation: 1,
            state,
            sequence,
            position,
            tentative,
        };
        step.ops.run(Operation::Convolve(out, convolution));
    }
}
