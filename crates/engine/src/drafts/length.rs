//! Which drafts a step makes: those that give the most tokens a second, by what has been measured.

use std::time::Duration;

use spillway_models::MOST_DRAFTS;

use super::lookup::LONGEST_MATCH;
use crate::options::MOST_HEAD_DRAFTS;

/// Speed changes little from one of these to the next, and a card keeps a graph for each.
const LENGTHS: [usize; 6] = [1, 2, 3, MOST_HEAD_DRAFTS, MOST_DRAFTS / 2, MOST_DRAFTS];

/// Matches from each of these lengths on, and a first estimate of how often they go on.
const MATCHES: [(usize, f64); 8] = [
    (1, 0.15),
    (2, 0.3),
    (3, 0.4),
    (4, 0.5),
    (6, 0.65),
    (8, 0.8),
    (16, 0.9),
    (LONGEST_MATCH, 0.95),
];

/// What is published for draft heads is 0.7 to 0.9.
const FIRST_HEAD_ACCEPTANCE: f64 = 0.7;

/// First estimates, in plain steps, of verifying one draft and of a guess by the head.
const FIRST_DRAFT_COST: f64 = 0.4;
const FIRST_GUESS_COST: f64 = 0.1;

/// Verifying grows as this power of the drafts, since neighbouring tokens share experts.
const COST_EXPONENT: f64 = 0.75;

/// Drafts must promise so many times the plain speed, since the estimates are noisy.
const LEAST_GAIN: f64 = 1.05;

/// Costs are relative to a plain step, so one is timed after so many others.
const STEPS_FOR_A_PLAIN_ONE: u32 = 24;

/// How much of an estimate fades in a step that cannot measure it, so that it is tried again. Its
/// samples fade sooner, so that one bad trial is enough to give up once more.
const VALUE_FADING: f64 = 1.0 / 512.0;
const SAMPLE_FADING: f64 = 1.0 / 16.0;

/// Where a step's drafts come from, and how many it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guesses {
    None,
    Head(usize),
    Context(usize),
}

impl Guesses {
    pub fn drafts(self) -> usize {
        if let Self::Head(drafts) | Self::Context(drafts) = self { drafts } else { 0 }
    }
}

/// A mean of about the last `SAMPLES`.
#[derive(Clone, Copy)]
struct Average<const SAMPLES: u8> {
    value: f64,
    samples: f64,
}

impl<const SAMPLES: u8> Average<SAMPLES> {
    const FIRST_SAMPLES: f64 = SAMPLES as f64 / 4.0;

    fn new(value: f64) -> Self {
        Self { value, samples: Self::FIRST_SAMPLES }
    }

    fn add(&mut self, sample: f64) {
        self.samples = (self.samples + 1.0).min(SAMPLES.into());
        self.value += (sample - self.value) / self.samples;
    }

    /// A stall of the whole machine is no evidence.
    fn add_cost(&mut self, sample: f64) {
        self.add(sample.clamp(0.0, 2.0 * self.value + 0.1));
    }

    fn fade(&mut self, towards: f64) {
        self.value += VALUE_FADING * (towards - self.value);
        self.samples += SAMPLE_FADING * (Self::FIRST_SAMPLES - self.samples);
    }
}

pub struct Length {
    /// How often a draft is right when those before it were: the head's, and for each of [`MATCHES`].
    head_acceptance: Average<24>,
    match_acceptance: [Average<32>; MATCHES.len()],
    draft_cost: Average<6>,
    guess_cost: Average<6>,
    /// Infinite until it is measured.
    plain_seconds: f64,
    steps_until_plain: u32,
}

impl Default for Length {
    fn default() -> Self {
        Self {
            head_acceptance: Average::new(FIRST_HEAD_ACCEPTANCE),
            match_acceptance: MATCHES.map(|(_, acceptance)| Average::new(acceptance)),
            draft_cost: Average::new(FIRST_DRAFT_COST),
            guess_cost: Average::new(FIRST_GUESS_COST),
            plain_seconds: f64::INFINITY,
            steps_until_plain: 0,
        }
    }
}

impl Length {
    /// With at most so many drafts from the head, or so many after a match of `matched` tokens.
    pub fn next(&self, most_guessed: usize, (most_copied, matched): (usize, usize)) -> Guesses {
        let up_to = |most| LENGTHS.into_iter().filter(move |&drafts| drafts <= most);
        let all = up_to(most_guessed).map(Guesses::Head);
        let all = all.chain(up_to(most_copied).map(Guesses::Context));
        all.map(|guesses| (guesses, self.gain(guesses, matched)))
            .filter(|&(_, gain)| gain > LEAST_GAIN && self.steps_until_plain > 0)
            .max_by(|a, b| a.1.total_cmp(&b.1))
            .map_or(Guesses::None, |(guesses, _)| guesses)
    }

    /// Whether the token after a match of so many was the one that had followed before. That is known
    /// without drafting it.
    pub fn record_match(&mut self, matched: usize, is_right: bool) {
        self.match_acceptance[class(matched)].add(is_right.into());
    }

    /// A step kept so many of its drafts, and took these times to make them and to verify them.
    pub fn record(&mut self, guesses: Guesses, accepted: usize, times: [Duration; 2]) {
        let ([making, verifying], plain) = (times.map(|it| it.as_secs_f64()), self.plain_seconds);
        if let Guesses::Head(drafts @ 1..) = guesses {
            (0..drafts.min(accepted + 1))
                .for_each(|draft| self.head_acceptance.add((draft < accepted).into()));
            self.guess_cost.add_cost(making / plain / drafts as f64);
        } else {
            self.head_acceptance.fade(1.0);
            self.guess_cost.fade(FIRST_GUESS_COST);
        }
        if guesses.drafts() > 0 {
            self.draft_cost.add_cost((verifying / plain - 1.0) / growth(guesses.drafts()));
            self.steps_until_plain = self.steps_until_plain.saturating_sub(1);
        } else {
            self.draft_cost.fade(FIRST_DRAFT_COST);
            // A step can be slow by chance, but not fast, so this rises slowly and falls at once.
            let mean = 0.75 * plain + 0.25 * verifying.min(2.0 * plain);
            self.plain_seconds = mean.min(1.25 * verifying).max(1e-9);
            // The first of all finds every cache cold.
            self.steps_until_plain = if plain.is_finite() { STEPS_FOR_A_PLAIN_ONE } else { 0 };
        }
    }

    /// The tokens that a step should give, over the plain steps that it should take.
    fn gain(&self, guesses: Guesses, matched: usize) -> f64 {
        let mut steps = 1.0 + self.draft_cost.value * growth(guesses.drafts());
        let (mut tokens, mut chance) = (1.0, 1.0);
        for ahead in 0..guesses.drafts() {
            if let Guesses::Head(_) = guesses {
                chance *= self.head_acceptance.value;
                steps += self.guess_cost.value;
            } else {
                chance *= self.match_acceptance[class(matched + ahead)].value;
            }
            tokens += chance;
        }
        tokens / steps
    }
}

fn class(matched: usize) -> usize {
    MATCHES.iter().rposition(|&(least, _)| least <= matched).unwrap_or(0)
}

fn growth(drafts: usize) -> f64 {
    (drafts as f64).powf(COST_EXPONENT)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mean drafts and the speed over 2,000 steps, where each draft adds `cost` to a plain step's
    /// time. They come after a match of `matched` tokens, or with none from the head.
    fn simulate(length: &mut Length, matched: usize, acceptance: f64, cost: f64) -> (f64, f64) {
        let mut random = fastrand::Rng::with_seed(1);
        let (most_guessed, most_copied) =
            if matched == 0 { (MOST_HEAD_DRAFTS, 0) } else { (0, MOST_DRAFTS) };
        let (mut drafted, mut tokens, mut steps) = (0, 0, 0.0);
        for step in 0..2000 {
            let guesses = length.next(most_guessed, (most_copied, matched));
            let drafts = guesses.drafts();
            let right = (0..=drafts).take_while(|_| random.f64() < acceptance).count();
            for ahead in (0..=right.min(drafts)).filter(|_| matched > 0) {
                length.record_match(matched + ahead, ahead < right);
            }
            let (spent, stall) =
                (1.0 + cost * drafts as f64, if step % 97 == 0 { 20.0 } else { 1.0 });
            let time = Duration::from_secs_f64(spent * stall * (0.8 + 0.4 * random.f64()));
            length.record(guesses, right.min(drafts), [Duration::ZERO, time]);
            (drafted, tokens, steps) =
                (drafted + drafts, tokens + 1 + right.min(drafts), steps + spent);
        }
        (drafted as f64 / 2000.0, tokens as f64 / steps)
    }

    #[test]
    fn the_heads_length_follows_acceptance_and_cost_down_to_zero_and_back() {
        let length = &mut Length::default();
        assert!(simulate(length, 0, 0.9, 0.1).0 > 3.0);
        assert!(simulate(length, 0, 0.0, 0.5).1 > 0.97);
        assert!(simulate(length, 0, 0.85, 0.1).0 > 2.5);
        assert!(simulate(length, 0, 0.7, 1.0).1 > 0.96);
    }

    #[test]
    fn a_copys_length_follows_acceptance_and_cost_down_to_zero_and_back() {
        let length = &mut Length::default();
        assert!(simulate(length, LONGEST_MATCH, 0.98, 0.15).0 > 12.0);
        assert!(simulate(length, LONGEST_MATCH, 0.1, 0.3).1 > 0.97);
        assert!(simulate(length, LONGEST_MATCH, 0.98, 1.5).1 > 0.9);
        assert!(simulate(length, LONGEST_MATCH, 0.98, 0.15).0 > 12.0);
    }

    #[test]
    fn short_matches_that_fail_do_not_stop_long_ones() {
        let length = &mut Length::default();
        assert!(simulate(length, 1, 0.1, 0.4).0 < 0.01);
        assert_eq!(length.next(0, (MOST_DRAFTS, LONGEST_MATCH)), Guesses::Context(MOST_DRAFTS));
        assert_eq!(length.next(0, (9, LONGEST_MATCH)), Guesses::Context(7));
    }
}
