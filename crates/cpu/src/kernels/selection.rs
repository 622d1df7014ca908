//! The keys by which sparse attention picks its positions. Each is a run of `f16`, of whole vectors.

use super::simd::{Isa, Lanes};

pub fn to_halves<S: Isa>(isa: S, halves: &mut [u16], floats: &[f32]) {
    assert_eq!(halves.len(), floats.len());
    let pairs = halves.chunks_exact_mut(S::Wide::COUNT).zip(floats.chunks_exact(S::Wide::COUNT));
    isa.enter(
        #[inline(always)]
        || {
            for (halves, floats) in pairs {
                // SAFETY: `isa` vouches for the instructions, and each chunk is one vector.
                unsafe { S::Wide::store_f16(halves.as_mut_ptr(), S::Wide::load(floats.as_ptr())) };
            }
        },
    );
}

pub fn add_halves<S: Isa>(isa: S, sums: &mut [f32], halves: &[u16]) {
    assert_eq!(sums.len(), halves.len());
    let pairs = sums.chunks_exact_mut(S::Wide::COUNT).zip(halves.chunks_exact(S::Wide::COUNT));
    isa.enter(
        #[inline(always)]
        || {
            for (sums, halves) in pairs {
                // SAFETY: `isa` vouches for the instructions, and each chunk is one vector.
                unsafe {
                    let (sum, more) =
                        (S::Wide::load(sums.as_ptr()), S::Wide::load_f16(halves.as_ptr()));
                    S::Wide::store(sums.as_mut_ptr(), S::Wide::add(sum, more));
                }
            }
        },
    );
}

/// `Σ max(0, query · key)` over the queries.
pub fn score<S: Isa>(isa: S, queries: &[f32], key: &[u16]) -> f32 {
    #[inline(always)]
    unsafe fn dot<L: Lanes>(query: &[f32], key: &[u16]) -> f32 {
        let mut sums = L::splat(0.0);
        for (query, key) in query.chunks_exact(L::COUNT).zip(key.chunks_exact(L::COUNT)) {
            sums = L::fma(L::load(query.as_ptr()), L::load_f16(key.as_ptr()), sums);
        }
        L::sum(sums)
    }
    isa.enter(
        #[inline(always)]
        || {
            let mut score = 0.0;
            for query in queries.chunks_exact(key.len()) {
                // SAFETY: `isa` vouches for the instructions, and only whole vectors are loaded.
                score += unsafe { dot::<S::Wide>(query, key) }.max(0.0);
            }
            score
        },
    )
}
