//! YaRN, which stretches a rotation over a longer context: slow pairs are slowed by a factor, fast
//! ones are kept, and those on a ramp between them are blended.

use std::f64::consts::TAU;

use spillway_formats::Result;

use crate::settings::Setting::{Absent, Null, Number, Text};
use crate::settings::{Name, Settings};

pub const ATTENTION_FACTOR: Name = Name("", "rope.scaling.attn_factor");

/// transformers 5 renamed the section.
macro_rules! name {
    ($settings:ident, $key:literal, $gguf:literal) => {
        $settings.first_of(&[
            Name(concat!("rope_parameters.", $key), $gguf),
            Name(concat!("rope_scaling.", $key), ""),
        ])
    };
}

/// What holds where the settings are silent.
#[derive(Clone, Copy)]
pub struct Yarn {
    pub is_implied: bool,
    /// Whether the ends of the ramp are rounded to whole pairs.
    pub rounds: bool,
}

impl Yarn {
    pub const USUAL: Self = Self { is_implied: false, rounds: true };

    /// The setting that names the kind of scaling.
    pub fn kind(settings: &Settings) -> Name {
        settings.first_of(&[
            name!(settings, "rope_type", "rope.scaling.type"),
            name!(settings, "type", ""),
        ])
    }

    pub(super) fn is_on(self, settings: &Settings) -> bool {
        let kind = settings.get(Self::kind(settings));
        kind == Text("yarn") || kind == Absent && self.is_implied
    }

    /// Slows the `frequencies`. Gives the factor on the cosines and sines, and the context reached.
    pub(super) fn stretch(
        self,
        settings: &Settings,
        base: f32,
        frequencies: &mut [f32],
    ) -> Result<(f32, usize)> {
        settings.refuse("another form of YaRN", ATTENTION_FACTOR, &[Number(1.0)])?;
        for unusual in [
            name!(settings, "mscale", "rope.scaling.yarn_ext_factor"),
            name!(settings, "attention_factor", "rope.scaling.yarn_attn_factor"),
        ] {
            settings.refuse("another form of YaRN", unusual, &[Null])?;
        }
        let factor = name!(settings, "factor", "rope.scaling.factor");
        let factor = settings.require(factor).and_then(|()| settings.positive(factor, 1.0))?;
        let original = settings.first_of(&[
            Name("original_max_position_embeddings", "rope.scaling.original_context_length"),
            name!(settings, "original_max_position_embeddings", ""),
        ]);
        let name =
            settings.first_of(&[original, Name("max_position_embeddings", "context_length")]);
        let context = settings.count(name, 1..=u32::MAX as usize)? as f64;
        let width = 2.0 * frequencies.len() as f64;
        // The pair that turns so many times in the original context.
        let pair = |name, default| -> Result<f64> {
            let turns =
                if settings.is_set(name) { settings.scale(name, default)? } else { default };
            Ok(width * (context / (f64::from(turns) * TAU)).ln() / (2.0 * f64::from(base).ln()))
        };
        let fast = pair(name!(settings, "beta_fast", "rope.scaling.yarn_beta_fast"), 32.0)?;
        let slow = pair(name!(settings, "beta_slow", "rope.scaling.yarn_beta_slow"), 1.0)?;
        let rounds = settings
            .flag(name!(settings, "truncate", "rope.scaling.yarn_truncate"), self.rounds)?;
        let (fast, slow) = if rounds { (fast.floor(), slow.ceil()) } else { (fast, slow) };
        let (fast, slow) = (fast.max(0.0), slow.min(width - 1.0));
        for (pair, frequency) in frequencies.iter_mut().enumerate() {
            let slowed = ((pair as f64 - fast) / (slow - fast).max(1e-3)).clamp(0.0, 1.0) as f32;
            *frequency = *frequency / factor * slowed + *frequency * (1.0 - slowed);
        }
        Ok((1.0 + 0.1 * factor.max(1.0).ln(), (context * f64::from(factor)) as usize))
    }
}
