//! How many threads suit a processor whose cores differ. No such processor has been timed with this
//! engine, so the rule follows from how the pool works and from what peers have measured.

/// Physical cores. A core's second hardware thread adds nothing to kernels that already fill its
/// multipliers.
///
/// Cores with under half the speed of the fastest, such as Apple's efficiency cores, are in neither
/// count: at each of a token's hundreds of barriers, the others would wait for their last task.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cores {
    pub fast: usize,
    /// Those of about half the speed, such as Intel's E-cores.
    pub slow: usize,
}

/// Slow cores that stay free for the reads and the system. A thread that loses its core holds a
/// barrier up. Where two cores are slower still, the system's scheduler leaves those out.
const SPARE_SLOW_CORES: usize = 2;

/// Slow cores are taken only up to so many threads. Decoding is bound by memory before that, and
/// more slow threads only lengthen its barriers.
const MOST_MIXED_THREADS: usize = 12;

/// Tasks go to whichever thread is free, so a slow core takes fewer and still helps. `allowed` is
/// the hardware threads within the process's affinity and its container's quota.
pub fn count(Cores { fast, slow }: Cores, allowed: usize) -> usize {
    let mixed = (fast + slow.saturating_sub(SPARE_SLOW_CORES)).min(MOST_MIXED_THREADS);
    fast.max(mixed).clamp(1, allowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn real_processors_get_their_fast_cores_and_some_slow_ones() {
        for (name, fast, slow, allowed, threads) in [
            ("Core i5-1235U", 2, 8, 12, 8),
            ("Core i5-12450H", 4, 4, 12, 6),
            ("Core i7-13700H", 6, 8, 20, 12),
            ("Core i9-13900K", 8, 16, 32, 12),
            ("Core Ultra 5 125U, with two low-power cores", 2, 10, 14, 10),
            ("Core Ultra 7 155H, with two low-power cores", 6, 10, 22, 12),
            ("Core Ultra 7 258V", 4, 4, 8, 6),
            ("Ryzen 7 7840U", 8, 0, 16, 8),
            ("EPYC 9654", 96, 0, 192, 96),
            ("Apple M5 Max", 18, 0, 18, 18),
            ("Core i9-13900K, in a container with three processors", 8, 16, 3, 3),
        ] {
            assert_eq!(count(Cores { fast, slow }, allowed), threads, "{name}");
        }
    }
}
