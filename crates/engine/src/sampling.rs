//! From logits to a token.

use crate::{Error, ErrorKind, Logprobs, Result, TokenId};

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

/// Draws the tokens of one answer.
pub struct Sampler {
    settings: Sampling,
    seed: u64,
    /// For each token, `None` if it has not occurred, or else its uses in the answer.
    uses: Vec<Option<u32>>,
    occurred: Vec<TokenId>,
    /// Logits, and later weights, with their tokens.
    candidates: Vec<(f32, TokenId)>,
}

impl Sampler {
    /// The memory of a sampler, of the logits that it is given, and of their copy for logprobs.
    pub fn bytes(vocabulary: usize) -> usize {
        vocabulary * (8 + 4 + 8 + 4 + 4)
    }

    /// Every token of the biases is in the vocabulary. Those of `prompt` that are not are an image's.
    pub fn new(settings: &Sampling, vocabulary: usize, prompt: &[TokenId]) -> Self {
        let random = || std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0);
        let mut sampler = Self {
            settings: settings.clone(),
            seed: settings.seed.unwrap_or_else(random),
            uses: vec![None; vocabulary],
            occurred: Vec::with_capacity(vocabulary),
            candidates: Vec::with_capacity(vocabulary),
        };
        let text = prompt.iter().filter(|&&token| (token as usize) < vocabulary);
        text.for_each(|&token| sampler.note(token, 0));
        sampler
    }

    /// The token at `position`. `logits` get the biases and the penalties. At least one is finite,
    /// and the others are minus infinity.
    pub fn draw(&mut self, logits: &mut [f32], position: usize) -> TokenId {
        let token = self.peek(logits, position);
        self.note(token, 1);
        token
    }

    /// The same, but it does not count the token as drawn.
    pub fn peek(&mut self, logits: &mut [f32], position: usize) -> TokenId {
        self.settings.logit_bias.iter().for_each(|&(token, bias)| logits[token as usize] += bias);
        self.penalize(logits);
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.settings;
        match if temperature == 0.0 { 1 } else { top_k } {
            0 => {
                self.candidates.clear();
                self.candidates.extend(logits.iter().copied().zip(0..));
            }
            count => self.keep_likeliest(logits, count),
        }
        let top = self.candidates.iter().fold(f32::NEG_INFINITY, |top, &(logit, _)| top.max(logit));
        for (value, _) in &mut self.candidates {
            *value = if *value == top { 1.0 } else { ((*value - top) / temperature).exp() };
        }
        if top_p < 1.0 {
            // All that lie under this together could not fill the tail, so they need no sorting.
            let (total, top_p) = (self.total_weight(), f64::from(top_p));
            let floor = (1.0 - top_p) * total / self.candidates.len() as f64;
            self.candidates.retain(|&(weight, _)| f64::from(weight) >= floor);
            self.candidates.sort_unstable_by(highest_first);
            self.candidates.truncate(self.first_reaching(top_p * total) + 1);
        }
        self.candidates.retain(|&(weight, _)| weight >= min_p && weight > 0.0);
        let drawn = self.first_reaching(uniform(self.seed, position) * self.total_weight());
        self.candidates[drawn].1
    }

    /// The log-probabilities of `token`, and of the `count` likeliest tokens, under `logits`.
    pub fn logprobs(&mut self, logits: &[f32], token: TokenId, count: usize) -> Logprobs {
        self.keep_likeliest(logits, count.max(1));
        let top = self.candidates[0].0;
        let weight: f64 = logits.iter().map(|logit| f64::from((logit - top).exp())).sum();
        let logprob = |logit: f32| logit - top - weight.ln() as f32;
        let alternatives =
            self.candidates.iter().take(count).map(|&(logit, token)| (token, logprob(logit)));
        Logprobs {
            token,
            logprob: logprob(logits[token as usize]),
            alternatives: alternatives.collect(),
        }
    }

    /// A number that the seed and these tokens decide.
    pub fn fingerprint(&self, tokens: &[TokenId]) -> u64 {
        tokens.iter().fold(scramble(self.seed), |sum, &token| {
            scramble(sum.wrapping_add(u64::from(token) + 1))
        })
    }

    fn note(&mut self, token: TokenId, uses: u32) {
        *self.uses[token as usize].get_or_insert_with(|| {
            self.occurred.push(token);
            0
        }) += uses;
    }

    fn penalize(&self, logits: &mut [f32]) {
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } =
            self.settings;
        for &token in &self.occurred {
            let (logit, uses) =
                (&mut logits[token as usize], self.uses[token as usize].unwrap_or(0));
            *logit = if *logit > 0.0 {
                *logit / repetition_penalty
            } else {
                *logit * repetition_penalty
            };
            *logit -= presence_penalty * uses.min(1) as f32 + frequency_penalty * uses as f32;
        }
    }

    /// Leaves the `count` highest logits as the candidates, highest first.
    fn keep_likeliest(&mut self, logits: &[f32], count: usize) {
        let count = count.min(logits.len());
        let mut floor = f32::NEG_INFINITY;
        self.candidates.clear();
        for (token, &logit) in logits.iter().enumerate() {
            if logit >= floor {
                self.candidates.push((logit, token as TokenId));
                // Pruning now and then lets nearly all of a large vocabulary fail one comparison.
                if self.candidates.len() == 2 * count + 64 {
                    floor = self.candidates.select_nth_unstable_by(count - 1, highest_first).1.0;
                    self.candidates.truncate(count);
                }
            }
        }
        self.candidates.sort_unstable_by(highest_first);
        self.candidates.truncate(count);
    }

    fn total_weight(&self) -> f64 {
        self.candidates.iter().map(|&(weight, _)| f64::from(weight)).sum()
    }

    /// The first candidate at which the running weight reaches `left`.
    fn first_reaching(&self, mut left: f64) -> usize {
        let reached = self.candidates.iter().position(|&(weight, _)| {
            left -= f64::from(weight);
            left <= 0.0
        });
        reached.unwrap_or(self.candidates.len() - 1)
    }
}

fn highest_first(a: &(f32, TokenId), b: &(f32, TokenId)) -> std::cmp::Ordering {
    b.0.total_cmp(&a.0).then(a.1.cmp(&b.1))
}

/// A number in `[0, 1)`: output number `position` of SplitMix64, started from the scrambled seed.
fn uniform(seed: u64, position: usize) -> f64 {
    let state =
        scramble(seed).wrapping_add((position as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    (scramble(state) >> 11) as f64 / (1_u64 << 53) as f64
}

fn scramble(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 4] = [0.15, 0.5, 0.05, 0.3];

    fn neutral() -> Sampling {
        Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, seed: Some(7), ..Sampling::default() }
    }

    fn assert_shares(settings: Sampling, weights: [f32; 4]) {
        const DRAWS: usize = 20_000;
        let mut sampler = Sampler::new(&settings, 4, &[]);
        let mut counts = [0; 4];
        for position in 0..DRAWS {
            counts[sampler.draw(&mut PROBABILITIES.map(f32::ln), position) as usize] += 1;
        }
        for (count, weight) in counts.into_iter().zip(weights) {
            let (share, expected) =
                (count as f32 / DRAWS as f32, weight / weights.iter().sum::<f32>());
            assert!(
                (share - expected).abs() < 0.012 && (count == 0) == (weight == 0.0),
                "{counts:?}"
            );
        }
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        assert_shares(neutral(), PROBABILITIES);
        assert_shares(Sampling { temperature: 0.5, ..neutral() }, PROBABILITIES.map(|p| p * p));
        assert_shares(Sampling { temperature: 0.0, ..neutral() }, [0.0, 1.0, 0.0, 0.0]);
        assert_shares(Sampling { top_k: 3, ..neutral() }, [0.15, 0.5, 0.0, 0.3]);
        assert_shares(Sampling { top_p: 0.6, ..neutral() }, [0.0, 0.5, 0.0, 0.3]);
        assert_shares(Sampling { top_p: 0.0, ..neutral() }, [0.0, 1.0, 0.0, 0.0]);
        assert_shares(Sampling { min_p: 0.2, ..neutral() }, [0.15, 0.5, 0.0, 0.3]);
    }

    #[test]
    fn top_k_of_a_large_vocabulary_is_the_head_of_its_sorted_logits() {
        let mut random = fastrand::Rng::with_seed(3);
        let logits: Vec<f32> = (0..5000).map(|_| random.u32(0..2000) as f32).collect();
        let mut sorted: Vec<_> = logits.iter().copied().zip(0..).collect();
        sorted.sort_by(|a, b| b.0.total_cmp(&a.0));
        for count in [1, 20, 3000, 9000] {
            let mut sampler = Sampler::new(&neutral(), logits.len(), &[]);
            sampler.keep_likeliest(&logits, count);
            assert_eq!(sampler.candidates, sorted[..count.min(logits.len())]);
        }
    }

    #[test]
    fn repetition_counts_the_prompt_and_the_other_penalties_only_the_answer() {
        let settings = Sampling {
            repetition_penalty: 2.0,
            presence_penalty: 1.0,
            frequency_penalty: 0.25,
            ..neutral()
        };
        let mut sampler = Sampler::new(&settings, 4, &[0, 1, 1]);
        (0..2).for_each(|_| sampler.note(2, 1));
        let mut logits = [4.0, -1.0, 8.0, 3.0];
        sampler.penalize(&mut logits);
        assert_eq!(logits, [2.0, -2.0, 2.5, 3.0]);
    }

    #[test]
    fn settings_out_of_range_are_refused() {
        for temperature in [-1.0, f32::NAN, f32::INFINITY] {
            assert!(Sampling { temperature, ..neutral() }.check().is_err());
        }
        assert!(Sampling { repetition_penalty: 0.0, ..neutral() }.check().is_err());
    }
}
