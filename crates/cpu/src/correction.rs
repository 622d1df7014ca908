//! What a router's early logits lack, learned from the tokens before.
//!
//! An expert's logit is taken to be its recent mean, plus a weighted sum of three departures from
//! their means: its early logit's, and the last token's early and true ones. The weights are a
//! running least-squares fit over the layer's experts. So the early logits may have any scale.

/// The tokens that the means and the fit remember.
const MEMORY_TOKENS: f32 = 32.0;

/// The weights move little from one token to the next, so few rounds of Gauss-Seidel keep up.
const ROUNDS: usize = 8;

/// One expert's logits. A pair is the early one and the true one.
#[derive(Clone, Copy, Default)]
struct History {
    early: f32,
    last: [f32; 2],
    means: [f32; 2],
}

impl History {
    fn departures(&self) -> [f32; 3] {
        [self.early - self.means[0], self.last[0] - self.means[0], self.last[1] - self.means[1]]
    }
}

pub struct Correction {
    experts: Vec<History>,
    tokens: f32,
    /// The normal equations: each departure's products with the three, and with the true one.
    equations: [([f32; 3], f32); 3],
    weights: [f32; 3],
}

impl Correction {
    pub const BYTES_PER_EXPERT: usize = size_of::<History>();

    pub fn new(experts: usize) -> Self {
        Self {
            experts: vec![History::default(); experts],
            tokens: 0.0,
            equations: Default::default(),
            weights: [1.0, 0.0, 0.0],
        }
    }

    /// Corrects a token's early logits.
    pub fn apply(&mut self, logits: &mut [f32]) {
        for (expert, logit) in self.experts.iter_mut().zip(logits) {
            expert.early = *logit;
            *logit = expert.means[1] + dot(expert.departures(), self.weights);
        }
    }

    /// Takes the true logits of the token that was corrected last.
    pub fn learn(&mut self, logits: &[f32]) {
        if self.tokens > 0.0 {
            self.fit(logits);
        }
        self.tokens = MEMORY_TOKENS.min(self.tokens + 1.0);
        let rate = self.tokens.recip();
        for (History { early, last, means }, &logit) in self.experts.iter_mut().zip(logits) {
            *last = [*early, logit];
            *means = [0, 1].map(|kind| means[kind] + rate * (last[kind] - means[kind]));
        }
    }

    fn fit(&mut self, logits: &[f32]) {
        let kept = 1.0 - MEMORY_TOKENS.recip();
        let mut equations = self.equations.map(|(row, sum)| (row.map(|x| x * kept), sum * kept));
        for (expert, logit) in self.experts.iter().zip(logits) {
            let departures = expert.departures();
            for ((row, sum), own) in equations.iter_mut().zip(departures) {
                row.iter_mut().zip(departures).for_each(|(product, other)| *product += own * other);
                *sum += own * (logit - expert.means[1]);
            }
        }
        self.equations = equations;
        for term in (0..3 * ROUNDS).map(|step| step % 3) {
            let (row, sum) = equations[term];
            if row[term] > 0.0 {
                self.weights[term] += (sum - dot(row, self.weights)) / row[term];
            }
        }
    }
}

fn dot(a: [f32; 3], b: [f32; 3]) -> f32 {
    a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
}

#[cfg(test)]
mod tests {
    use super::*;

    const EXPERTS: usize = 64;

    /// The early logits are 45 times too large, as Gemma's are. They lack a bias, and a part that
    /// keeps four fifths of itself from one token to the next.
    #[test]
    fn a_scale_a_bias_and_a_drift_are_learned() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut noise = || [(); EXPERTS].map(|()| random.f32() - 0.5);
        let (mut correction, bias, mut drift) = (Correction::new(EXPERTS), noise(), noise());
        let (mut missing, mut left) = (0.0, 0.0);
        for token in 0..100 {
            let (seen, news) = (noise(), noise());
            drift = std::array::from_fn(|expert| 0.8 * drift[expert] + 0.6 * news[expert]);
            let logits: [f32; EXPERTS] =
                std::array::from_fn(|expert| seen[expert] + bias[expert] + drift[expert]);
            let mut early = seen.map(|logit| 45.0 * logit);
            correction.apply(&mut early);
            correction.learn(&logits);
            for expert in (0..EXPERTS).filter(|_| token >= 20) {
                missing += (logits[expert] - seen[expert]).powi(2);
                left += (logits[expert] - early[expert]).powi(2);
            }
        }
        // The news, which nothing can predict, is 18% of what is missing.
        assert!(left < 0.22 * missing, "{left} of {missing}");
    }
}
