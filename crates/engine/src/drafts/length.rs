//! How many tokens to draft: as many as give the most tokens a second, by what has been measured.

use std::time::Duration;

use spillway_models::MOST_DRAFTS;

/// What is published for these heads is 0.7 to 0.9.
const FIRST_ACCEPTANCE: f64 = 0.7;
/// The weights of the latest draft in the acceptance, and of the latest step in a time.
const ACCEPTANCE_WEIGHT: f64 = 1.0 / 16.0;
const TIME_WEIGHT: f64 = 1.0 / 2.0;
/// One step in so many tries a length next to the best.
const STEPS_FOR_A_TRIAL: u32 = 16;

pub struct Length {
    /// How often a draft is right when those before it were.
    acceptance: f64,
    /// A step's time with each number of drafts, their making included; zero until it is measured.
    seconds: [f64; MOST_DRAFTS + 1],
    steps: u32,
}

impl Default for Length {
    fn default() -> Self {
        Self { acceptance: FIRST_ACCEPTANCE, seconds: Default::default(), steps: 0 }
    }
}

impl Length {
    pub fn next(&self) -> usize {
        let (best, trial) = (self.best(), self.steps / STEPS_FOR_A_TRIAL);
        let longer = (best + 1).min(MOST_DRAFTS);
        if let Some(unknown) = (0..=longer).find(|&drafts| self.seconds[drafts] == 0.0) {
            unknown
        } else if !self.steps.is_multiple_of(STEPS_FOR_A_TRIAL) {
            best
        } else if trial.is_multiple_of(2) {
            longer
        } else {
            best.saturating_sub(1)
        }
    }

    /// A step had so many drafts, of which the first `accepted` were right.
    pub fn record(&mut self, drafts: usize, accepted: usize, time: Duration) {
        let (seconds, known) = (time.as_secs_f64().max(1e-9), self.seconds[drafts]);
        // A stall of the whole machine is no evidence.
        let factor = 1.0 + TIME_WEIGHT * ((seconds / known).min(2.0) - 1.0);
        if known == 0.0 {
            self.seconds[drafts] = seconds;
        } else if drafts == self.best() {
            // What slows the usual step, such as a longer context, slows them all.
            self.seconds.iter_mut().for_each(|seconds| *seconds *= factor);
        } else {
            self.seconds[drafts] *= factor;
        }
        for draft in 0..drafts.min(accepted + 1) {
            self.acceptance +=
                ACCEPTANCE_WEIGHT * (f64::from(u8::from(draft < accepted)) - self.acceptance);
        }
        self.steps = self.steps.wrapping_add(1);
    }

    fn best(&self) -> usize {
        let tokens = |drafts: usize| {
            (0..=drafts as i32).map(|ahead| self.acceptance.powi(ahead)).sum::<f64>()
        };
        let speed = |&drafts: &usize| tokens(drafts) / self.seconds[drafts];
        let measured = (0..=MOST_DRAFTS).filter(|&drafts| self.seconds[drafts] > 0.0);
        measured.max_by(|a, b| speed(a).total_cmp(&speed(b))).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mean length over 1,000 steps, where a draft adds so much to a plain step's time.
    fn mean_length(length: &mut Length, acceptance: f64, cost: f64) -> f64 {
        let mut random = fastrand::Rng::with_seed(1);
        let step = |_| {
            let drafts = length.next();
            let accepted = (0..drafts).take_while(|_| random.f64() < acceptance).count();
            let seconds = (1.0 + cost * drafts as f64) * (0.9 + 0.2 * random.f64());
            length.record(drafts, accepted, Duration::from_secs_f64(seconds));
            drafts
        };
        (0..1000).map(step).sum::<usize>() as f64 / 1000.0
    }

    #[test]
    fn the_length_follows_acceptance_and_cost_down_to_zero_and_back() {
        let mut length = Length::default();
        assert!(mean_length(&mut length, 0.9, 0.1) > 3.0);
        assert!(mean_length(&mut length, 0.0, 0.1) < 0.2);
        assert!(mean_length(&mut length, 0.85, 0.1) > 2.5);
        assert!(mean_length(&mut length, 0.7, 1.0) < 0.6);
    }
}
