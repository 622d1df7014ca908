//! The settings by which an answer's tokens are drawn.

use crate::{Error, ErrorKind, Result, TokenId};

const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_ALTERNATIVES: usize = 20;
const MAX_BIASES: usize = 1024;

/// How an answer's tokens are drawn. The steps apply in the order of the fields: penalties,
/// temperature, top-k, top-p, min-p. Start from [`crate::Model::sampling`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the positive logit, and multiplies the negative one, of each token in the prompt
    /// or the answer. 1 is off.
    pub repetition_penalty: f32,
    /// Subtracted from the logit of each token that the answer has used.
    pub presence_penalty: f32,
    /// Subtracted once for each such use.
    pub frequency_penalty: f32,
    /// 0 always takes the likeliest token.
    pub temperature: f32,
    /// Keeps so many of the likeliest tokens. 0 is off.
    pub top_k: usize,
    /// Keeps the fewest likeliest tokens whose probabilities reach this. 1 is off.
    pub top_p: f32,
    /// Drops the tokens less likely than this times the likeliest. 0 is off.
    pub min_p: f32,
    /// A draw depends only on the seed and the token's position. By default each answer has its own.
    pub seed: Option<u64>,
    /// The answer ends here, or at the end of the context if that comes first.
    pub max_tokens: Option<usize>,
    /// The answer ends before the first of these that its text contains. At most 64, of at most
    /// 1,024 bytes each.
    pub stop: Vec<String>,
    /// Reports each token's log-probability, with so many of the likeliest tokens': 0 to 20.
    pub logprobs: Option<usize>,
    /// Added to the logits of these tokens before any other step: -100 to 100, for at most 1,024.
    pub logit_bias: Vec<(TokenId, f32)>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            temperature: 0.7,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.0,
            seed: None,
            max_tokens: None,
            stop: Vec::new(),
            logprobs: None,
            logit_bias: Vec::new(),
        }
    }
}

impl Sampling {
    /// Refuses a setting that is out of its range.
    pub fn check(&self) -> Result<()> {
        let longest_stop = self.stop.iter().map(String::len).max().unwrap_or(0);
        for (name, count, most) in [
            ("stop strings", self.stop.len(), MAX_STOP_STRINGS),
            ("bytes in a stop string", longest_stop, MAX_STOP_BYTES),
            ("alternatives in logprobs", self.logprobs.unwrap_or(0), MAX_ALTERNATIVES),
            ("logit biases", self.logit_bias.len(), MAX_BIASES),
        ] {
            if count > most {
                let message = format!("{count} {name} are too many. Use at most {most}.");
                return Err(Error::new(ErrorKind::Request, message));
            }
        }
        let biases = self.logit_bias.iter().map(|&(_, bias)| ("logit bias", bias, -100.0, 100.0));
        let settings = [
            ("temperature", self.temperature, 0.0, 100.0),
            ("top-p", self.top_p, 0.0, 1.0),
            ("min-p", self.min_p, 0.0, 1.0),
            ("repetition penalty", self.repetition_penalty, 0.01, 100.0),
            ("presence penalty", self.presence_penalty, -100.0, 100.0),
            ("frequency penalty", self.frequency_penalty, -100.0, 100.0),
        ];
        for (name, value, lowest, highest) in settings.into_iter().chain(biases) {
            if !(lowest..=highest).contains(&value) {
                let message =
                    format!("a {name} of {value} is out of range. Use {lowest} to {highest}.");
                return Err(Error::new(ErrorKind::Request, message));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_out_of_range_are_refused() {
        for temperature in [-1.0, f32::NAN, f32::INFINITY] {
            assert!(Sampling { temperature, ..Sampling::default() }.check().is_err());
        }
        assert!(Sampling { repetition_penalty: 0.0, ..Sampling::default() }.check().is_err());
    }
}
