//! The highest floats of a long row, which are all that most draws need of the logits.
//!
//! The row's columns are dealt to classes in turn. A shortlist has an entry for each class: its three
//! highest floats, and the columns of the first two. So no float that it leaves out exceeds the
//! highest of the thirds, and it has every float that does.

/// The floats of an entry.
pub const ENTRY: usize = 5;

/// A shortlist falls short of a row's 64 highest once in a hundred times, and of this many once in twelve.
pub const MOST_HIGHEST: usize = 128;

const MOST_CLASSES: usize = 2048;
const FEWEST_IN_A_CLASS: usize = 8;

/// The length of the shortlist of a row of so many `columns`. A very short row has none.
pub fn floats(columns: usize) -> usize {
    ENTRY * (columns / FEWEST_IN_A_CLASS).min(MOST_CLASSES)
}

/// Of equal floats the first goes first. If a class has one that is not finite, its third is
/// `f32::MAX`, so that the shortlist has nothing.
pub fn make(shortlist: &mut [f32], row: &[f32]) {
    let classes = shortlist.len() / ENTRY;
    for (class, entry) in shortlist.as_chunks_mut::<ENTRY>().0.iter_mut().enumerate() {
        *entry = [f32::MIN, f32::MIN, f32::MIN, 0.0, 0.0];
        for (column, &x) in row.iter().enumerate().skip(class).step_by(classes) {
            let [first, second, third, at_first, at_second] = *entry;
            *entry = match x {
                _ if !x.is_finite() => [first, second, f32::MAX, at_first, at_second],
                _ if x > first => [x, first, third.max(second), column as f32, at_first],
                _ if x > second => [first, x, third.max(second), at_first, column as f32],
                _ => [first, second, third.max(x), at_first, at_second],
            };
        }
    }
}

/// The row's floats in some shortlists, for a change that puts none out of order.
pub fn floats_in(shortlists: &mut [f32]) -> impl Iterator<Item = &mut f32> {
    shortlists.chunks_exact_mut(ENTRY).flat_map(|entry| &mut entry[..3])
}

/// Puts in their columns of `row` the floats that exceed all the others, and says how many they are.
pub fn scatter(shortlist: &[f32], row: &mut [f32]) -> usize {
    let (entries, mut count) = (shortlist.as_chunks::<ENTRY>().0, 0);
    let bound = entries.iter().fold(f32::MIN, |bound, entry| bound.max(entry[2]));
    for &[first, second, _, at_first, at_second] in entries {
        for (x, column) in [(first, at_first), (second, at_second)] {
            if x > bound
                && x.is_finite()
                && let Some(place) = row.get_mut(column as usize)
            {
                (*place, count) = (x, count + 1);
            }
        }
    }
    count
}

#[cfg(test)]
mod tests {
    use super::*;

    fn through_a_shortlist(row: &[f32], change: fn(f32) -> f32) -> (Vec<f32>, usize) {
        let (mut shortlist, mut found) = (vec![0.0; floats(row.len())], vec![f32::MIN; row.len()]);
        make(&mut shortlist, row);
        floats_in(&mut shortlist).for_each(|x| *x = change(*x));
        let count = scatter(&shortlist, &mut found);
        (found, count)
    }

    #[test]
    fn what_a_shortlist_gives_exceeds_all_that_it_leaves_out_however_many_are_equal() {
        let mut random = fastrand::Rng::with_seed(5);
        // Rounding makes ties of floats that the device told apart.
        for change in [|x| x, |x: f32| (x * 999.0).round()] {
            let row = Vec::from_iter((0..50_003).map(|_| random.f32()));
            let (found, count) = through_a_shortlist(&row, change);
            let mut ranked = Vec::from_iter(row.iter().map(|&x| change(x)).zip(found));
            ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
            assert!(count > MOST_HIGHEST && ranked[count - 1].0 > ranked[count].0, "{count}");
            assert!(ranked[..count].iter().all(|(x, found)| x == found));
        }
    }

    #[test]
    fn a_row_that_is_not_finite_has_nothing_in_its_shortlist() {
        for odd in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let row = Vec::from_iter((0..99_u8).map(|x| if x == 7 { odd } else { x.into() }));
            assert_eq!(through_a_shortlist(&row, |x| x / 8.0).1, 0);
        }
    }
}
