//! From logits to a token.

mod sweeps;

use crate::{Logprobs, Sampling, TokenId};

/// Top-k may raise its floor after so many tokens, so that nearly all of a large vocabulary is below it.
const PRUNING_TOKENS: usize = 256;

/// As a number of highest logits, all of them.
pub const ALL_LOGITS: usize = usize::MAX;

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

    /// How many of the highest logits decide a draw, whatever the lower ones are.
    pub fn deciding_logits(&self) -> usize {
        match self.settings {
            _ if self.has_penalties() || !self.settings.logit_bias.is_empty() => ALL_LOGITS,
            Sampling { temperature: 0.0, .. } => 1,
            Sampling { top_k: 0, .. } => ALL_LOGITS,
            Sampling { top_k, .. } => top_k,
        }
    }

    /// The token at `position`. `logits` are overwritten. At least one is finite, and the others are
    /// minus infinity.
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
        let chance = uniform(self.seed, position);
        let total = match if temperature == 0.0 { 1 } else { top_k } {
            0 => {
                let total = sweeps::weigh(logits, temperature);
                if top_p == 1.0 && min_p == 0.0 {
                    return sweeps::first_reaching(logits, chance * total);
                }
                // All that lie under this together could not fill the tail that top-p cuts off.
                let floor = (1.0 - top_p) * total as f32 / logits.len() as f32;
                self.candidates.clear();
                sweeps::gather(logits, 0, floor.max(min_p).next_down(), &mut self.candidates);
                if top_p < 1.0 {
                    self.candidates.sort_unstable_by(highest_first);
                }
                total
            }
            count => {
                self.keep_likeliest(logits, count);
                let top = self.candidates[0].0;
                for (value, _) in &mut self.candidates {
                    *value = if *value == top { 1.0 } else { ((*value - top) / temperature).exp() };
                }
                self.total_weight()
            }
        };
        if top_p < 1.0 {
            self.candidates.truncate(self.first_reaching(f64::from(top_p) * total) + 1);
        }
        self.candidates.retain(|&(weight, _)| weight >= min_p && weight > 0.0);
        let drawn = self.first_reaching(chance * self.total_weight());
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

    fn has_penalties(&self) -> bool {
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } =
            self.settings;
        (repetition_penalty, presence_penalty, frequency_penalty) != (1.0, 0.0, 0.0)
    }

    fn penalize(&self, logits: &mut [f32]) {
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } =
            self.settings;
        if !self.has_penalties() {
            return;
        }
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
        self.candidates.extend(logits[..count].iter().copied().zip(0..));
        for first in (count..logits.len()).step_by(PRUNING_TOKENS) {
            let stretch = &logits[first..logits.len().min(first + PRUNING_TOKENS)];
            sweeps::gather(stretch, first as TokenId, floor, &mut self.candidates);
            if self.candidates.len() >= 2 * count {
                floor = self.candidates.select_nth_unstable_by(count - 1, highest_first).1.0;
                self.candidates.truncate(count);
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

/// Adding zero makes the two zeros a tie, as they are for a floor.
fn highest_first(a: &(f32, TokenId), b: &(f32, TokenId)) -> std::cmp::Ordering {
    (b.0 + 0.0).total_cmp(&(a.0 + 0.0)).then(a.1.cmp(&b.1))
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
    fn only_the_deciding_logits_change_a_draw() {
        let mut random = fastrand::Rng::with_seed(4);
        let logits: Vec<f32> = (0..3000).map(|_| random.u32(0..300) as f32 / 99.0).collect();
        let mut sorted = logits.clone();
        sorted.sort_by(|a, b| b.total_cmp(a));
        let few = Sampling { top_k: 25, ..neutral() };
        for (settings, deciding) in [
            (Sampling { temperature: 0.0, ..neutral() }, 1),
            (Sampling { top_p: 0.9, ..few.clone() }, 25),
            (Sampling { presence_penalty: 9.0, ..few.clone() }, ALL_LOGITS),
            (Sampling { logit_bias: vec![(7, 9.0)], ..few }, ALL_LOGITS),
            (neutral(), ALL_LOGITS),
        ] {
            let mut samplers = [(); 2].map(|()| Sampler::new(&settings, logits.len(), &[]));
            assert_eq!(samplers[0].deciding_logits(), deciding);
            let floor = sorted[deciding.min(sorted.len()) - 1];
            let kept =
                logits.iter().map(|&logit| if logit < floor { f32::NEG_INFINITY } else { logit });
            for position in 0..50 {
                let expected = samplers[0].draw(&mut logits.clone(), position);
                assert_eq!(samplers[1].draw(&mut Vec::from_iter(kept.clone()), position), expected);
            }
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
}
