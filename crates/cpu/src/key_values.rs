//! The key/value cache. It is `[span][layer][head]`, and a window has a ring of its own,
//! `[span][head]`.

use std::ops::Range;

use spillway_ops::{KeyValueBits, Window};

use crate::kernels::attention::{SPAN, key_index, scale_offsets, span_words, value_index};

/// Where one layer's keys and values lie in the cache, in 16-bit words.
#[derive(Clone, Copy)]
pub struct KeyValues {
    pub heads: usize,
    pub width: usize,
    pub bits: KeyValueBits,
    /// From the start of the cache to this layer, and from span to span.
    pub offset: usize,
    pub stride: usize,
    pub window: Option<Window>,
}

impl KeyValues {
    pub fn words_per_span(&self) -> usize {
        self.heads * span_words(self.width, self.bits)
    }

    pub fn span(&self, span: usize, head: usize) -> Range<usize> {
        let words = span_words(self.width, self.bits);
        let span = self.window.map_or(span, |window| span % (window.ring_positions() / SPAN));
        let start = span * self.stride + self.offset + head * words;
        start..start + words
    }

    /// A saved head has the room of sixteen bits. At eight, its scales follow it, and then zeros.
    pub fn save(self, positions: Range<usize>, cache: &[u8], saved: &mut [u8]) {
        if self.bits == KeyValueBits::Eight {
            saved.fill(0);
            return self.each_element::<1>(positions, |at, index| saved[at] = cache[index]);
        }
        let (cache, saved) = (cache.as_chunks::<2>().0, saved.as_chunks_mut().0);
        self.each_element::<2>(positions, |at, index| saved[at] = cache[index]);
    }

    pub fn restore(self, positions: Range<usize>, cache: &mut [u8], saved: &[u8]) {
        if self.bits == KeyValueBits::Eight {
            return self.each_element::<1>(positions, |at, index| cache[index] = saved[at]);
        }
        let (cache, saved) = (cache.as_chunks_mut::<2>().0, saved.as_chunks().0);
        self.each_element::<2>(positions, |at, index| cache[index] = saved[at]);
    }

    /// Calls `visit` with each element's place when saved, and in the cache, counted in elements.
    fn each_element<const BYTES: usize>(
        self,
        positions: Range<usize>,
        mut visit: impl FnMut(usize, usize),
    ) {
        let positions = self.window.map_or(positions, |window| 0..window.ring_positions());
        let heads =
            positions.flat_map(|position| (0..self.heads).map(move |head| (position, head)));
        for (number, (position, head)) in heads.enumerate() {
            let start = self.span(position / SPAN, head).start * 2 / BYTES;
            let (within, saved) = (position % SPAN, number * 4 * self.width / BYTES);
            for element in 0..self.width {
                visit(saved + element, start + key_index(self.width, within, element));
                visit(
                    saved + self.width + element,
                    start + value_index(self.width, within, element),
                );
            }
            if BYTES == 1 {
                let scales =
                    scale_offsets(self.width, within).into_iter().flat_map(|at| at..at + 4);
                (saved + 2 * self.width..)
                    .zip(scales)
                    .for_each(|(at, index)| visit(at, start + index));
            }
        }
    }
}
