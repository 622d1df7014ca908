//! Joins operations as they are queued. A decoded token's kernels are so short that their number
//! decides its time. Every row that an operation should write is still written, with the same bits.

use spillway_ops::{
    Attention, Convolution, GatedDelta, MatrixId, Norm, Rows, Rowwise, Selection, SequenceId,
};

use crate::kernels::FEW_TOKENS;
use crate::kernels::elementwise::Change;
use crate::kernels::experts::Route;
use crate::kernels::product::MOST_PARTS;

/// A norm of `source` into `x`, products with `x`, or both.
#[derive(Clone, Copy, Debug)]
pub struct Products {
    pub x: Rows,
    pub norm: Option<(Rows, Norm)>,
    pub outputs: [Option<(Rows, MatrixId)>; MOST_PARTS],
    /// Rows to which a multiple of the only output is added.
    pub sum: Option<(Rows, f32)>,
}

impl Products {
    fn new(x: Rows, norm: Option<(Rows, Norm)>) -> Self {
        Self { x, norm, outputs: [None; MOST_PARTS], sum: None }
    }

    pub fn only_output(&self) -> Option<Rows> {
        self.outputs[0].filter(|_| self.outputs[1].is_none()).map(|output| output.0)
    }

    fn touches(&self, rows: Rows) -> bool {
        let outputs = self.outputs.iter().flatten().map(|output| output.0);
        let mut all = outputs.chain([self.x]).chain(self.norm.map(|norm| norm.0));
        all.any(|own| own.overlaps(rows))
    }
}

/// The sequences and positions of calls that differ in nothing else, and whose rows follow on.
#[derive(Clone, Copy, Debug)]
pub struct Calls {
    places: [(SequenceId, usize); FEW_TOKENS],
    count: usize,
}

impl Calls {
    pub fn one(sequence: SequenceId, position: usize) -> Self {
        Self { places: [(sequence, position); FEW_TOKENS], count: 1 }
    }

    pub fn places(&self) -> &[(SequenceId, usize)] {
        &self.places[..self.count]
    }

    /// Adds a call if its rows, `next`, continue those of the calls so far, which start at `first`.
    fn join(&mut self, first: [Rows; 5], next: [Rows; 5], place: (SequenceId, usize)) -> bool {
        let all = first.map(|rows| Rows { count: self.count + 1, ..rows });
        let joins = self.count < FEW_TOKENS
            && first[0].count == 1
            && all.map(|rows| rows.slice(self.count..rows.count)) == next
            && (0..all.len()).all(|a| (0..a).all(|b| !all[a].overlaps(all[b])))
            && self.places().iter().all(|earlier| earlier.0 != place.0);
        if joins {
            self.places[self.count] = place;
            self.count += 1;
        }
        joins
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Task {
    Products(Products),
    Change(Change),
    Rowwise(Rows, Rowwise),
    ScratchProduct {
        out: Rows,
        x: Rows,
        weights: Rows,
    },
    Select(Rows, Selection),
    Convolve(Rows, Convolution),
    Attend(Rows, Attention, Calls),
    Delta(Rows, GatedDelta, Calls),
    /// Perhaps with an unrelated change, which shares its launch.
    Route(Route, Option<Change>),
}

/// What a mixture takes over from the shared expert before it.
#[derive(Default)]
pub struct Shared {
    /// A product that can wait for the routed experts' last one.
    pub down: Option<Products>,
    /// Rows and their gate, to be added to the residual first.
    pub gated: Option<(Rows, Rows)>,
}

#[derive(Default)]
pub struct Tasks(pub Vec<Task>);

impl Tasks {
    pub fn rms_norm(&mut self, out: Rows, x: Rows, norm: Norm) {
        self.0.push(Task::Products(Products::new(out, Some((x, norm)))));
    }

    pub fn project(&mut self, out: Rows, x: Rows, matrix: MatrixId) {
        let earlier = match self.0.as_mut_slice() {
            [.., Task::Products(earlier)] => Some(earlier),
            // A long chunk's picks go first: the host sorts them while the products run.
            [.., Task::Products(earlier), Task::Route(route, None)]
                if x.count <= FEW_TOKENS && !route.logits.overlaps(out) =>
            {
                Some(earlier)
            }
            _ => None,
        };
        let joins = |earlier: &&mut Products| {
            earlier.x == x && earlier.sum.is_none() && !earlier.touches(out)
        };
        match earlier
            .filter(joins)
            .and_then(|earlier| earlier.outputs.iter_mut().find(|output| output.is_none()))
        {
            Some(vacant) => *vacant = Some((out, matrix)),
            None => {
                let mut products = Products::new(x, None);
                products.outputs[0] = Some((out, matrix));
                self.0.push(Task::Products(products));
            }
        }
    }

    pub fn change(&mut self, change: Change) {
        match (self.0.last_mut(), change) {
            (Some(Task::Products(last)), Change::AddScaled { x, y, scale })
                if last.only_output() == Some(y) && last.sum.is_none() && !last.touches(x) =>
            {
                last.sum = Some((x, scale));
            }
            (Some(Task::Route(route, rider @ None)), Change::Swiglu { gate, .. })
                if !route.logits.overlaps(gate) =>
            {
                *rider = Some(change);
            }
            _ => self.0.push(Task::Change(change)),
        }
    }

    pub fn attend(&mut self, out: Rows, next: &Attention) {
        let rows = |out, of: &Attention| [out, of.queries, of.keys, of.values, of.angles];
        let rest = |of: &Attention| {
            (
                of.state,
                of.heads,
                of.gated,
                of.query_norm,
                of.key_norm,
                of.rotation,
                of.scale,
                of.sinks,
            )
        };
        let joins =
            |first: &Attention| rest(first) == rest(next) && first.picked.or(next.picked).is_none();
        let joined = match self.0.last_mut() {
            Some(Task::Attend(first_out, first, calls)) if joins(first) => {
                calls.join(rows(*first_out, first), rows(out, next), (next.sequence, next.position))
            }
            _ => false,
        };
        if !joined {
            self.0.push(Task::Attend(out, *next, Calls::one(next.sequence, next.position)));
        }
    }

    pub fn gated_delta(&mut self, out: Rows, next: &GatedDelta) {
        let rows = |out, of: &GatedDelta| [out, of.mixed, of.gate, of.alpha, of.beta];
        let rest = |of: &GatedDelta| {
            (
                of.state,
                of.convolution,
                of.decay_rate,
                of.decay_bias,
                of.norm,
                of.pairing,
                of.activation,
            )
        };
        let joined = match self.0.last_mut() {
            Some(Task::Delta(first_out, first, calls)) if rest(first) == rest(next) => {
                calls.join(rows(*first_out, first), rows(out, next), (next.sequence, next.position))
            }
            _ => false,
        };
        if !joined {
            self.0.push(Task::Delta(out, *next, Calls::one(next.sequence, next.position)));
        }
    }

    /// Takes the last tasks, if experts that read `x` and add to `residual` can do them on the way.
    pub fn take_shared(&mut self, residual: Rows, x: Rows) -> Shared {
        let mut shared = Shared::default();
        if let Some(&Task::Change(Change::AddGated { x: target, y, gate })) = self.0.last()
            && target == residual
        {
            shared.gated = Some((y, gate));
            self.0.pop();
        }
        if let Some(&Task::Products(down @ Products { norm: None, sum: None, .. })) = self.0.last()
            && down.x.count <= FEW_TOKENS
            && down.only_output().is_some_and(|out| !out.overlaps(x))
        {
            shared.down = Some(down);
            self.0.pop();
        }
        shared
    }
}

#[cfg(test)]
mod tests {
    use spillway_ops::{Rotation, StateId, VectorId};

    use super::*;

    const NORM: Norm = Norm { weight: VectorId(0), epsilon: 1e-6 };

    fn row(number: usize) -> Rows {
        Rows { start: 32 * number, count: 1, width: 32 }
    }

    #[test]
    fn a_router_and_a_shared_expert_take_two_launches_of_their_own() {
        let [residual, x, logits, weight, gate, up, down] = std::array::from_fn(row);
        let mut tasks = Tasks::default();
        tasks.rms_norm(x, residual, NORM);
        tasks.project(logits, x, MatrixId(0));
        let route =
            Route { logits, per_token: 1, normalize: true, scales: None, mailbox: 0, slots: 0 };
        tasks.0.push(Task::Route(route, None));
        [weight, gate, up].into_iter().for_each(|out| tasks.project(out, x, MatrixId(1)));
        tasks.change(Change::Swiglu { gate, up });
        tasks.project(down, gate, MatrixId(2));
        tasks.change(Change::AddGated { x: residual, y: down, gate: weight });
        let shared = tasks.take_shared(residual, x);
        assert!(shared.down.is_some() && shared.gated == Some((down, weight)));
        assert!(matches!(tasks.0[..], [Task::Products(_), Task::Route(_, Some(_))]));
    }

    #[test]
    fn nothing_joins_a_launch_that_reads_what_it_writes() {
        for (target, launches) in [(3, 1), (0, 2), (1, 2)] {
            let mut tasks = Tasks::default();
            tasks.rms_norm(row(1), row(0), NORM);
            tasks.project(row(2), row(1), MatrixId(0));
            tasks.change(Change::AddScaled { x: row(target), y: row(2), scale: 1.0 });
            assert_eq!(tasks.0.len(), launches, "adding to row {target}");
        }
        let mut tasks = Tasks::default();
        tasks.rms_norm(row(1), row(0), NORM);
        tasks.project(row(0), row(1), MatrixId(0));
        assert_eq!(tasks.0.len(), 2);
    }

    #[test]
    fn rows_of_different_sequences_share_a_launch_and_those_of_one_do_not() {
        for (sequences, launches) in [([0, 1, 2], 1), ([0, 1, 0], 2), ([0, 0, 0], 3)] {
            let mut tasks = Tasks::default();
            for (index, sequence) in sequences.into_iter().enumerate() {
                let [out, queries, keys, values, angles] =
                    std::array::from_fn(|at| row(3 * at + index));
                let attention = Attention {
                    queries,
                    keys,
                    values,
                    angles,
                    state: StateId(0),
                    sequence: SequenceId(sequence),
                    position: index,
                    heads: 1,
                    gated: false,
                    query_norm: None,
                    key_norm: None,
                    rotation: Rotation::Halves,
                    scale: 1.0,
                    causal: true,
                    sinks: None,
                    picked: None,
                };
                tasks.attend(out, &attention);
            }
            assert_eq!(tasks.0.len(), launches, "{sequences:?}");
        }
    }
}
