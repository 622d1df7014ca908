//! A rectangle of memory that tasks can divide by rows and by columns.

use std::marker::PhantomData;
use std::ops::Range;

/// An exclusive borrow of `rows` rows of `width` elements, `stride` apart.
pub struct Grid<'a, T = f32> {
    start: *mut T,
    rows: usize,
    width: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: a shared grid gives access only through `part`, whose caller keeps the parts apart.
unsafe impl<T: Send> Sync for Grid<'_, T> {}

impl<'a, T> Grid<'a, T> {
    pub fn new(elements: &'a mut [T], width: usize) -> Self {
        let rows = elements.len().checked_div(width).unwrap_or(0);
        Self { start: elements.as_mut_ptr(), rows, width, stride: width, borrow: PhantomData }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn width(&self) -> usize {
        self.width
    }

    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.rows);
        // SAFETY: the row lies in the borrowed memory, and `&mut self` makes it exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.stride), self.width) }
    }

    /// # Safety
    /// Parts that exist at the same time must not overlap.
    pub unsafe fn part(&self, rows: Range<usize>, columns: Range<usize>) -> Grid<'_, T> {
        assert!(rows.start <= rows.end && rows.end <= self.rows);
        assert!(columns.start <= columns.end && columns.end <= self.width);
        let start = self.start.wrapping_add(rows.start * self.stride + columns.start);
        Grid { start, rows: rows.len(), width: columns.len(), ..*self }
    }

    /// Whole rows, on the terms of [`Self::part`].
    pub unsafe fn band(&self, rows: Range<usize>) -> Grid<'_, T> {
        // SAFETY: passed on to the caller.
        unsafe { self.part(rows, 0..self.width) }
    }
}

/// The `number`th run of `size` in `0..total`; the last may be shorter.
pub fn run(number: usize, size: usize, total: usize) -> Range<usize> {
    (number * size).min(total)..((number + 1) * size).min(total)
}
