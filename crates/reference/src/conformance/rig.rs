//! Runs cases on a back end, and compares results.

use std::ops::Range;

use spillway_ops::{Backend, Costs, Device, Operation, Result, Rows, SequenceId, Shares};

use super::scenes::{Case, Precision, Scene};
use crate::Reference;

/// Written between the rows of a call, where nothing may change it.
const FENCE: f32 = -12345.0;
const FENCE_FLOATS: usize = 3;

/// The back end under test.
pub struct Subject {
    factory: Box<dyn Fn() -> Box<dyn Device>>,
    quantized_tolerance: f32,
}

impl Subject {
    pub fn of(factory: impl Fn() -> Box<dyn Device> + 'static, quantized_tolerance: f32) -> Self {
        Self { factory: Box::new(factory), quantized_tolerance }
    }

    pub(super) fn device(&self) -> Box<dyn Device> {
        (self.factory)()
    }

    pub(super) fn load(&self, scene: &Scene) -> Rig {
        Rig::new(self.device(), scene)
    }

    /// Checks every case against the reference in one call, and against that call in pieces.
    pub(super) fn check(&self, scene: &Scene) {
        let mut reference = Rig::new(Box::new(Reference), scene);
        let mut rig = self.load(scene);
        for case in &scene.cases {
            let whole = rig.whole(case);
            self.assert_close(case, &whole, &reference.whole(case));
            let uneven = rig.pieces(case, &[1, 2, 3, 4, 6, 7, 33, 1, 130]);
            assert_identical(case, "in uneven pieces", &uneven, &whole);
            // One at a time: the first tokens, and then the last ones, which see the longest past.
            let mut singles = vec![1; 12];
            singles.push(case.tokens.saturating_sub(20).max(1));
            assert_identical(case, "one at a time", &rig.pieces(case, &singles), &whole);
        }
    }

    /// Checks every case against the reference, both in calls of `sizes`.
    pub(super) fn check_calls(&self, scene: &Scene, sizes: &[usize]) {
        let (mut rig, mut reference) = (self.load(scene), Rig::new(Box::new(Reference), scene));
        for case in &scene.cases {
            self.assert_close(case, &rig.pieces(case, sizes), &reference.pieces(case, sizes));
        }
    }

    pub(super) fn assert_close(&self, case: &Case, actual: &[f32], expected: &[f32]) {
        let tolerance = f64::from(match case.precision {
            Precision::Float => 1e-4,
            Precision::Half => 1e-3,
            Precision::Quantized { products } => self.quantized_tolerance * products + 1e-4,
        });
        let errors: Vec<f32> = actual.iter().zip(expected).map(|(a, b)| a - b).collect();
        let size = root_mean_square(expected);
        assert!(size > 1e-3, "{}: the reference gives a result of size {size}", case.name);
        let relative = root_mean_square(&errors) / size;
        assert!(relative <= tolerance, "{}: relative error {relative}", case.name);
        // The mean could hide one wrong float.
        for (index, (&actual, &expected)) in actual.iter().zip(expected).enumerate() {
            let allowed = 8.0 * tolerance * size.max(f64::from(expected.abs()));
            let close = f64::from((actual - expected).abs()) <= allowed;
            assert!(close, "{}: {} is {actual}, not {expected}", case.name, case.locate(index));
        }
    }
}

fn root_mean_square(floats: &[f32]) -> f64 {
    (crate::math::dot(floats, floats) / floats.len() as f64).sqrt()
}

pub fn assert_identical(case: &Case, how: &str, actual: &[f32], expected: &[f32]) {
    assert_eq!(actual.len(), expected.len());
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let same = actual.to_bits() == expected.to_bits() && actual.is_finite();
        assert!(same, "{}, {how}: {} is {actual}, not {expected}", case.name, case.locate(index));
    }
}

/// A scene loaded on one back end, with everything reserved.
pub struct Rig {
    pub backend: Box<dyn Backend>,
    pub costs: Costs,
    pub ceiling: Shares,
    /// The sequence that cases run in.
    pub sequence: SequenceId,
    /// Calls so far, which shift the rows through every alignment.
    calls: usize,
}

impl Rig {
    fn new(device: Box<dyn Device>, scene: &Scene) -> Self {
        Self::try_new(device, scene).unwrap()
    }

    pub fn try_new(device: Box<dyn Device>, scene: &Scene) -> Result<Self> {
        let manifest = &scene.weights.manifest;
        let costs = device.costs(manifest)?;
        let ceiling = ceiling(scene, &costs);
        let mut backend = device.load(manifest, scene.weights.open(), ceiling, &mut |_| ())?;
        backend.reserve(ceiling)?;
        Ok(Self { backend, costs, ceiling, sequence: SequenceId(0), calls: 0 })
    }

    /// Reserves the least that lets `tokens` run in one call.
    pub fn reserve_for(&mut self, case: &Case, tokens: Range<usize>, slots: usize) {
        let shares = Shares {
            positions: Shares::positions_for(
                self.sequence.0 + 1,
                tokens.end.next_multiple_of(self.costs.position_step),
            ),
            tokens: tokens.len(),
            scratch_floats: scratch_floats(case, tokens.len()),
            slots,
        };
        self.backend.reserve(shares).unwrap();
    }

    pub fn whole(&mut self, case: &Case) -> Vec<f32> {
        self.run(case, 0..case.tokens).unwrap()
    }

    /// All tokens, in calls whose sizes cycle through `sizes`.
    pub fn pieces(&mut self, case: &Case, sizes: &[usize]) -> Vec<f32> {
        let (mut result, mut start) = (Vec::new(), 0);
        for size in sizes.iter().cycle() {
            let end = case.tokens.min(start + size);
            result.extend(self.run(case, start..end).unwrap());
            start = end;
            if start == case.tokens {
                break;
            }
        }
        result
    }

    /// Writes the operands of `tokens`, each between two fences.
    pub fn stage(&mut self, case: &Case, tokens: Range<usize>) -> Vec<Rows> {
        self.calls += 1;
        let mut floats = vec![FENCE; FENCE_FLOATS + self.calls % 4];
        let mut operands = Vec::new();
        for operand in &case.operands {
            let width = operand.len() / case.tokens;
            operands.push(Rows { start: floats.len(), count: tokens.len(), width });
            floats.extend(&operand[tokens.start * width..tokens.end * width]);
            floats.extend([FENCE; FENCE_FLOATS]);
        }
        self.backend.write(Rows { start: 0, count: 1, width: floats.len() }, &floats);
        operands
    }

    /// One call. Gives the rows of the first operand.
    pub fn run(&mut self, case: &Case, tokens: Range<usize>) -> Result<Vec<f32>> {
        let operands = self.stage(case, tokens.clone());
        self.backend.run(Operation::BeginPass { tokens: tokens.len() })?;
        (case.apply)(self.backend.as_mut(), &operands, (self.sequence, tokens.start))?;
        self.backend.run(Operation::EndPass)?;
        let end = operands[operands.len() - 1].floats().end + FENCE_FLOATS;
        let mut floats = vec![0.0; end];
        self.backend.read(Rows { start: 0, count: 1, width: end }, &mut floats)?;
        for rows in &operands {
            let (before, after) = (rows.start - FENCE_FLOATS, rows.floats().end);
            for fence in [before, after].map(|start| &floats[start..][..FENCE_FLOATS]) {
                assert_eq!(fence, [FENCE; FENCE_FLOATS], "{}: wrote beside {rows:?}", case.name);
            }
        }
        Ok(floats[operands[0].floats()].to_vec())
    }
}

/// Room for the largest case in three sequences, and for every expert.
pub fn ceiling(scene: &Scene, costs: &Costs) -> Shares {
    let tokens = scene.cases.iter().map(|case| case.tokens).max().unwrap_or(1);
    let floats = scene.cases.iter().map(|case| scratch_floats(case, case.tokens));
    let mixtures = &scene.weights.manifest.mixtures;
    let experts: usize = mixtures.iter().map(|mixture| mixture.experts.len()).sum();
    Shares {
        positions: Shares::positions_for(3, tokens.next_multiple_of(costs.position_step)),
        tokens,
        scratch_floats: floats.max().unwrap_or(0),
        slots: experts.max(costs.minimum_slots),
    }
}

fn scratch_floats(case: &Case, tokens: usize) -> usize {
    let floats = case.operands.iter().map(|operand| operand.len() / case.tokens * tokens);
    floats.sum::<usize>() + (case.operands.len() + 1) * FENCE_FLOATS + 3
}
