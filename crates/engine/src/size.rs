//! Amounts of memory, as people write them.

use std::fmt;
use std::str::FromStr;

use crate::{Error, ErrorKind};

/// An amount of memory. It parses from `2.5GB`, `2560MiB`, `8g` or `50%`, in any letter case; G is
/// 10⁹ and Gi is 2³⁰. A bare number is refused as ambiguous.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Size {
    /// So many bytes.
    Bytes(u64),
    /// A share, from 0 to 100, of the machine's or container's memory, or of the card's free memory.
    Percent(f64),
}

impl Size {
    pub(crate) fn bytes_of(self, whole_bytes: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => (whole_bytes as f64 * percent / 100.0) as u64,
        }
    }
}

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let refuse = |cause: &str| {
            let message = format!("{text:?} {cause}. Write a size such as 2.5GB, 2560MiB or 50%.");
            Error::new(ErrorKind::Request, message)
        };
        let lower = text.trim().to_ascii_lowercase();
        let digits = lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len());
        let number: f64 = lower[..digits].parse().map_err(|_| refuse("is not a size"))?;
        let unit = match lower[digits..].trim_start() {
            "" => return Err(refuse("has no unit")),
            "%" if number > 100.0 => return Err(refuse("is more than all of the memory")),
            "%" => return Ok(Self::Percent(number)),
            unit => unit.strip_suffix('b').unwrap_or(unit),
        };
        let (prefix, base) =
            unit.strip_suffix('i').map_or((unit, 1000_f64), |prefix| (prefix, 1024.0));
        let power = ["", "k", "m", "g", "t"].iter().position(|&known| known == prefix);
        let power = power.filter(|_| unit != "i").ok_or_else(|| refuse("has an unknown unit"))?;
        Ok(Self::Bytes((number * base.powi(power as i32)).round() as u64))
    }
}

/// Shows bytes in decimal units, to three figures, in a form that parses as a [`Size`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes(pub u64);

impl Bytes {
    /// The smallest amount that is shown exactly and is not less than this one.
    #[must_use]
    pub fn rounded_up(self) -> Self {
        Self(self.0.next_multiple_of(10_u64.pow(self.0.max(1).ilog10().saturating_sub(2))))
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let digits = self.0.max(1).ilog10().min(14) as usize;
        let value = self.0 as f64 / 1000_f64.powi(digits as i32 / 3);
        let number: f64 = format!("{value:.*}", 2 - digits % 3).parse().unwrap_or(value);
        formatter.pad(&format!("{number}{}", ["B", "kB", "MB", "GB", "TB"][digits / 3]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_in_every_spelling() {
        for (text, bytes) in [
            ("2.5GB", 2_500_000_000),
            ("2560MiB", 2560 << 20),
            ("8g", 8_000_000_000),
            ("1Gi", 1 << 30),
            (" 700 mb ", 700_000_000),
            ("4096B", 4096),
        ] {
            assert_eq!(text.parse::<Size>().unwrap(), Size::Bytes(bytes), "{text}");
        }
        assert_eq!("50%".parse::<Size>().unwrap().bytes_of(8000), 4000);
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "8", "2.5", "GB", "-1GB", "1.2.3GB", "1e9", "101%", "3iB", "2GBs", "nanGB"]
        {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_suggested_size_parses_back_to_enough() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let bytes = random.u64(1..1 << 44) >> random.u32(0..30);
            let shown = Bytes(bytes).rounded_up().to_string();
            let parsed = shown.parse::<Size>().unwrap().bytes_of(0);
            assert!(parsed >= bytes && parsed <= bytes + bytes / 100 + 1, "{bytes} as {shown}");
        }
    }
}
