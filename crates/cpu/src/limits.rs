//! What this processor's threads can do together, measured in a moment.

use std::time::Instant;

use crate::Cpu;
use crate::kernels::probe;

/// About a tenth of a second.
const ROUNDS: usize = 40_000_000;

/// How fast so many threads read `bytes`, which should be far larger than the caches.
pub fn memory_bytes_per_second(threads: usize, bytes: &[u8]) -> f64 {
    let start = Instant::now();
    std::thread::scope(|scope| {
        for part in bytes.chunks(bytes.len().div_ceil(threads).max(1)) {
            scope.spawn(|| probe::read(part));
        }
    });
    bytes.len() as f64 / start.elapsed().as_secs_f64()
}

impl Cpu {
    /// How fast the threads multiply bytes when they do nothing else.
    pub fn multiply_adds_per_second(&self) -> f64 {
        let (start, multiply) =
            (Instant::now(), |rounds| (self.kernels.multiply)(self.instruction_set, rounds));
        let done = std::thread::scope(|scope| {
            for _ in 1..self.threads {
                scope.spawn(|| multiply(ROUNDS));
            }
            multiply(ROUNDS)
        });
        (done * self.threads) as f64 / start.elapsed().as_secs_f64()
    }
}
