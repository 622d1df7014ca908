//! How the card sums each encoding, as in `blocks/`. Its quants are signed, and the CPU's are not.

use spillway_formats::Encoding;
use spillway_formats::Float::{Bf16, F16};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// The card's quant is the decoder's less this.
    Centred(i16),
    /// It is twice the decoder's less this, under half the scale.
    Doubled(i16),
    /// It is the decoder's, and a run has an offset.
    Offset,
    /// It includes its multiplier, and the minimums make a second sum.
    Minimums,
}

impl Form {
    /// `None` where there is no twin.
    pub fn of(encoding: Encoding) -> Option<Self> {
        use Encoding::*;
        Some(match encoding {
            Q8_0 | Iq4Nl | Iq4Xs => Self::Centred(0),
            Q2_0 => Self::Centred(1),
            Q3K => Self::Centred(4),
            Q4_0 => Self::Centred(8),
            Iq1S | Iq1M => Self::Centred(9),
            Mxfp4 | Mxfp4Planar | Nvfp4 | Nvfp4Planar => Self::Centred(12),
            Q5_0 => Self::Centred(16),
            Iq3Xxs => Self::Centred(31),
            Q6K => Self::Centred(32),
            Iq2Xxs | Iq2Xs | Iq2S => Self::Centred(43),
            Iq3S => Self::Doubled(15),
            Q2K => Self::Minimums,
            // The card cuts a scale of `f32` to 22 bits.
            Q4_1 | Q5_1 | Q4K | Q5K | Affine { float: F16 | Bf16, .. } => Self::Offset,
            _ => return None,
        })
    }

    pub fn zero(self) -> i16 {
        match self {
            Self::Centred(zero) | Self::Doubled(zero) => zero,
            Self::Offset | Self::Minimums => 0,
        }
    }

    /// The bits of the quants in a panel, if the decoder's have so many.
    pub fn bits(self, decoded: usize) -> usize {
        match self {
            Self::Centred(_) | Self::Offset => decoded,
            Self::Doubled(_) => decoded + 1,
            // Up to 3 times 15.
            Self::Minimums => 6,
        }
    }
}
