//! The highest of a run of scores.

use spillway_ops::Picking;

/// Keeps the best of the scores so far, and thins them whenever twice as many have gathered.
pub struct Highest {
    /// A score above its number. The best rank is the least.
    ranks: [u64; 2 * Picking::MOST_PICKS],
    picks: usize,
    held: usize,
    worst: u64,
}

impl Highest {
    pub fn new(picks: usize) -> Self {
        Self { ranks: [0; _], picks, held: 0, worst: u64::MAX }
    }

    /// The lower number wins a tie.
    pub fn add(&mut self, number: usize, score: f32) {
        // Adding zero makes the two zeros tie.
        let bits = (score + 0.0).to_bits();
        let falling = if bits >> 31 == 0 { !bits & (u32::MAX >> 1) } else { bits };
        let rank = u64::from(falling) << 32 | number as u64;
        if rank < self.worst {
            (self.ranks[self.held], self.held) = (rank, self.held + 1);
        }
        if self.held == 2 * self.picks {
            self.worst = *self.ranks[..self.held].select_nth_unstable(self.picks - 1).1;
            self.held = self.picks;
        }
    }

    /// Their numbers in ascending order. There must have been enough.
    pub fn write(&mut self, out: &mut [f32]) {
        self.ranks[..self.held].select_nth_unstable(self.picks - 1);
        self.ranks[..self.picks].sort_unstable_by_key(|&rank| rank as u32);
        out.iter_mut().zip(&self.ranks).for_each(|(out, &rank)| *out = rank as u32 as f32);
    }
}

/// The picks of a token that has no choice: all these numbers, and then -1.
pub fn write_all(out: &mut [f32], numbers: impl Iterator<Item = usize>) {
    out.fill(-1.0);
    out.iter_mut().zip(numbers).for_each(|(out, number)| *out = number as f32);
}
