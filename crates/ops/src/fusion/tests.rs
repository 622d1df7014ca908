use fastrand::Rng;

use super::*;
use crate::Operation::{Add, Attend, Mix, Project, RmsNorm, Route, Swiglu};
use crate::{
    Attention, Factor, MatrixId, MixtureId, Norm, Rotation, Rows, Rowwise, SequenceId, StateId,
    VectorId,
};

const FEW_TOKENS: usize = 3;
const ALL: &[Pattern] = &[
    Pattern::NormAndProducts,
    Pattern::ProductAndSum,
    Pattern::ProductAndGatedSum,
    Pattern::ProductBeforeRoute { most_tokens: FEW_TOKENS },
    Pattern::RouteAndSwiglu,
    Pattern::SharedExpertInMix { most_tokens: FEW_TOKENS },
    Pattern::TokenMixerBatch { most_tokens: FEW_TOKENS },
];
const NORM: Norm = Norm { weight: VectorId(0), epsilon: 1e-6 };

fn fuse(patterns: &'static [Pattern], operations: &[Operation]) -> Vec<Vec<Operation>> {
    let (mut fuser, mut groups) = (Fuser::new(patterns), Vec::new());
    operations.iter().for_each(|&operation| fuser.push(operation));
    let drained = fuser.drain(|fused| {
        groups.push(fused.0.to_vec());
        Ok(())
    });
    drained.map(|()| groups).unwrap()
}

fn sizes(patterns: &'static [Pattern], operations: &[Operation]) -> Vec<usize> {
    fuse(patterns, operations).iter().map(Vec::len).collect()
}

fn rows(number: usize, count: usize) -> Rows {
    Rows { start: 2 * number * count, count, width: 2 }
}

/// A layer's second half, with a shared expert.
fn experts(tokens: usize) -> Vec<Operation> {
    let [residual, x, logits, weight, gate, up, down] = std::array::from_fn(|n| rows(n, tokens));
    let project = |out, x, matrix| Project { out, x, matrix: MatrixId(matrix) };
    vec![
        RmsNorm { out: x, x: residual, norm: NORM },
        project(logits, x, 0),
        Route { mixture: MixtureId(0), logits },
        project(weight, x, 1),
        project(gate, x, 2),
        project(up, x, 3),
        Swiglu { gate, up },
        project(down, gate, 4),
        Add { x: residual, y: down, factor: Factor::Gate(weight) },
        Mix { residual, x, scale: 1.0 },
    ]
}

/// The `index`th token of a batch, whose operands are `stride` rows apart.
fn attend(index: usize, stride: usize, sequence: usize, state: usize) -> Operation {
    let [out, queries, keys, values, angles] = std::array::from_fn(|n| rows(stride * n + index, 1));
    let attention = Attention {
        queries,
        keys,
        values,
        angles,
        state: StateId(state),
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
        biases: None,
        picked: None,
    };
    Attend(out, attention)
}

#[test]
fn a_decoded_tokens_experts_take_three_launches() {
    const WITH_SHARED_EXPERT: &[Pattern] = &[ALL[0], ALL[3], ALL[4], ALL[5]];
    let (layer, groups) = (experts(1), fuse(WITH_SHARED_EXPERT, &experts(1)));
    let [products, route, mix] = [0, 1, 2].map(|group| Fused(&groups[group]));
    assert_eq!([products, route, mix].map(Fused::main), [layer[0], layer[2], layer[9]]);
    let outputs = [0, 1, 2, 3].map(|n| Some((rows(2 + n, 1), MatrixId(n))));
    assert_eq!(products.products().outputs, outputs);
    assert_eq!(route.swiglu(), Some([rows(4, 1), rows(5, 1)]));
    let SharedExpert { down, gated } = mix.shared_expert();
    assert_eq!(down.unwrap().outputs[..2], [Some((rows(6, 1), MatrixId(4))), None]);
    assert_eq!(gated, Some((rows(6, 1), rows(3, 1))));
    assert_eq!(sizes(WITH_SHARED_EXPERT, &experts(FEW_TOKENS + 1)), [2, 1, 3, 1, 1, 2]);
}

#[test]
fn a_device_gets_only_the_fusions_that_it_has() {
    assert_eq!(sizes(&[], &experts(1)), [1; 10]);
    assert_eq!(sizes(&ALL[..2], &experts(1)), [2, 1, 3, 1, 1, 1, 1]);
    assert_eq!(sizes(&ALL[..5], &experts(1)), [5, 2, 2, 1]);
}

#[test]
fn a_batch_has_one_layer_and_each_sequence_once() {
    let batch = |calls: &[(usize, usize)]| {
        let calls = calls.iter().enumerate().map(|(index, call)| attend(index, 4, call.0, call.1));
        sizes(ALL, &Vec::from_iter(calls))
    };
    assert_eq!(batch(&[(0, 0), (1, 0), (2, 0), (3, 0)]), [FEW_TOKENS, 1]);
    assert_eq!(batch(&[(0, 0), (1, 0), (0, 0)]), [2, 1]);
    assert_eq!(batch(&[(0, 0), (1, 1), (2, 1)]), [1, 2]);
}

/// Layers whose operations are often replaced by others, on so few rows that many collide.
fn random_program(random: &mut Rng) -> Vec<Operation> {
    let (tokens, stride) = (random.usize(1..=FEW_TOKENS + 1), random.usize(1..5));
    let batch = (0..4).map(|index| attend(index, stride, random.usize(..6), 0));
    let mut program = Vec::from_iter(batch.chain(experts(tokens)).chain(experts(tokens)));
    for _ in 0..random.usize(..12) {
        let mut numbers = Vec::from_iter(0..8);
        random.shuffle(&mut numbers);
        // Shifted rows overlap those of other operations in part.
        let shift = usize::from(random.u8(..8) == 0);
        let [x, y, z] = [0, 1, 2].map(|n| rows(numbers[n], tokens));
        let [x, y, z] = [x, y, z].map(|rows| Rows { start: rows.start + shift, ..rows });
        let place = random.usize(1..program.len());
        // Patterns need an operation to take up the rows of the one before.
        let used = random.choice(Vec::from_iter(program[place - 1].operands())).unwrap();
        let y = if [x, z].iter().any(|rows| rows.overlaps(used)) { y } else { used };
        let operation = match random.u8(..10) {
            0 => RmsNorm { out: x, x: y, norm: NORM },
            1..=3 => Project { out: x, x: y, matrix: MatrixId(random.usize(..)) },
            4 => Add { x, y, factor: Factor::Scale(0.5) },
            5 => Add { x, y, factor: Factor::Gate(z) },
            6 => Swiglu { gate: y, up: x },
            7 => Mix { residual: x, x: y, scale: 1.0 },
            8 => Route { mixture: MixtureId(1), logits: x },
            _ => Operation::Rowwise(x, Rowwise::Add(y)),
        };
        if random.bool() { program[place] = operation } else { program.insert(place, operation) }
    }
    program
}

/// Scratch memory in which each float is a hash of all that went into it.
#[derive(Clone, Debug, PartialEq)]
struct Memory {
    floats: Vec<u64>,
    picks: u64,
}

impl Memory {
    /// Runs operations as one launch does: each sees the memory as it was before the launch, but for
    /// the rows that the pattern hands on. No two may write a float, nor one what another has read.
    fn launch(&mut self, group: &[Operation]) {
        let before = self.clone();
        let mut read_floats = Vec::new();
        for (index, operation) in group.iter().enumerate() {
            let handed_on = match *operation {
                Project { x, .. } | Add { y: x, .. } => x,
                _ => Rows::NONE,
            };
            let mut inputs = Vec::new();
            for rows in operation.operands() {
                let memory = if rows == handed_on { &*self } else { &before };
                inputs.extend_from_slice(&memory.floats[rows.floats()]);
            }
            let picks = matches!(operation, Mix { .. }).then_some(self.picks);
            let result = hash((format!("{operation:?}"), inputs, picks));
            if let Route { .. } = operation {
                self.picks = result;
            }
            for float in operation.writes().flat_map(Rows::floats) {
                assert!(!read_floats.contains(&float), "a race at {index} of {group:?}");
                self.floats[float] = hash((result, float));
            }
            read_floats.extend(operation.operands().flat_map(Rows::floats));
        }
    }

    /// A mix is several launches. Its experts read their input while the shared expert's product
    /// runs, and all the sums come after both.
    fn run(&mut self, group: &[Operation]) {
        let Mix { x, .. } = Fused(group).main() else { return self.launch(group) };
        for operation in group {
            let is_clear = operation.writes().all(|rows| !rows.overlaps(x));
            assert!(is_clear, "a race in {group:?}");
            self.launch(&[*operation]);
        }
    }
}

/// The operations that a back end finds in a group, by asking what it would.
fn as_seen(fused: Fused) -> Vec<Operation> {
    let products = |Products { x, norm, outputs, sum }| {
        let norm = norm.map(|(source, norm)| RmsNorm { out: x, x: source, norm });
        let sum = sum.zip(outputs[0]).map(|((x, factor), (y, _))| Add { x, y, factor });
        let outputs =
            outputs.into_iter().flatten().map(move |(out, matrix)| Project { out, x, matrix });
        norm.into_iter().chain(outputs).chain(sum)
    };
    match fused.main() {
        RmsNorm { .. } | Project { .. } => products(fused.products()).collect(),
        route @ Route { .. } => [route]
            .into_iter()
            .chain(fused.swiglu().map(|[gate, up]| Swiglu { gate, up }))
            .collect(),
        mix @ Mix { residual: x, .. } => {
            let SharedExpert { down, gated } = fused.shared_expert();
            let sum = gated.map(|(y, gate)| Add { x, y, factor: Factor::Gate(gate) });
            down.into_iter().flat_map(products).chain(sum).chain([mix]).collect()
        }
        _ => fused.0.to_vec(),
    }
}

fn hash(value: impl std::hash::Hash) -> u64 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

#[test]
fn fused_operations_leave_the_memory_as_unfused_ones_do() {
    let (mut random, mut launches, mut operations) = (Rng::with_seed(1), 0, 0);
    for _ in 0..3000 {
        let program = random_program(&mut random);
        let patterns = ALL.iter().copied().filter(|_| random.u8(..4) > 0);
        let groups = fuse(Vec::from_iter(patterns).leak(), &program);
        let mut unfused = Memory { floats: Vec::from_iter(0..80), picks: 0 };
        let mut fused = unfused.clone();
        program.iter().for_each(|&operation| unfused.run(&[operation]));
        groups.iter().for_each(|group| fused.run(&as_seen(Fused(group))));
        assert_eq!(fused, unfused, "{groups:?}");
        (launches, operations) = (launches + groups.len(), operations + program.len());
    }
    assert!(4 * launches < 3 * operations, "{launches} launches for {operations} operations");
}

#[test]
fn a_launch_that_fails_empties_the_queue() {
    let (mut fuser, mut launches) = (Fuser::new(ALL), 0);
    experts(1).into_iter().for_each(|operation| fuser.push(operation));
    let mut fail = |_: Fused| {
        launches += 1;
        Err(crate::Error::Device("lost".into()))
    };
    assert!(fuser.drain(&mut fail).is_err() && fuser.drain(&mut fail).is_ok());
    assert_eq!(launches, 1);
}
