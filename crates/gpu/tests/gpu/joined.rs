//! Operations that share a launch, against the same operations apart.

use spillway_formats::{Encoding, Float};
use spillway_ops::{Backend, Device, Factor, Mixture, Operation, Rows, Shares};
use spillway_reference::conformance::Weights;

use crate::gpu;

const F32: Encoding = Encoding::Float(Float::F32);
/// More than one stretch of `matvec`.
const WIDTH: usize = 2080;
const MOST_TOKENS: usize = 11;

#[test]
#[ignore = "needs a GPU adapter"]
fn a_layer_writes_the_same_bits_whether_or_not_its_operations_are_joined() {
    let mut weights = Weights::new(3);
    let norm = weights.norm(WIDTH);
    let experts = (0..2).map(|_| weights.expert(WIDTH, 32, [Encoding::Q8_0; 3])).collect();
    let mixture = weights.mixture(Mixture::plain(experts, 2, true));
    let inward = [(2, F32), (1, F32), (32, Encoding::Q8_0), (32, Encoding::Q8_0)];
    let inward = inward.map(|(rows, encoding)| weights.dense(rows, WIDTH, encoding));
    let outward = weights.dense(WIDTH, 32, Encoding::Q8_0);
    let widths = [WIDTH, WIDTH, 2, 1, 32, 32, WIDTH];
    let floats = weights.floats(MOST_TOKENS * widths.iter().sum::<usize>(), 1.0);
    let all = Rows { start: 0, count: 1, width: floats.len() };

    let layer = |backend: &mut dyn Backend, tokens: usize, apart: bool| {
        let mut end = 0;
        let [residual, x, logits, weight, gate, up, down] = widths.map(|width| {
            end += tokens * width;
            Rows { start: end - tokens * width, count: tokens, width }
        });
        let operations = [
            Operation::BeginPass { tokens },
            Operation::RmsNorm { out: x, x: residual, norm },
            Operation::Project { out: logits, x, matrix: inward[0] },
            Operation::Route { mixture, logits },
            Operation::Project { out: weight, x, matrix: inward[1] },
            Operation::Project { out: gate, x, matrix: inward[2] },
            Operation::Project { out: up, x, matrix: inward[3] },
            Operation::Swiglu { gate, up },
            Operation::Project { out: down, x: gate, matrix: outward },
            Operation::Add { x: residual, y: down, factor: Factor::Gate(weight) },
            Operation::Mix { residual, x, scale: 0.5 },
            Operation::Project { out: down, x: up, matrix: outward },
            Operation::Add { x: residual, y: down, factor: Factor::Scale(0.3) },
            Operation::EndPass,
        ];
        backend.write(all, &floats);
        for operation in operations {
            backend.run(operation).unwrap();
            if apart {
                backend.read(Rows { width: 1, ..all }, &mut [0.0]).unwrap();
            }
        }
        let mut result = vec![0.0; all.width];
        backend.read(all, &mut result).unwrap();
        assert!(result.iter().all(|float| float.is_finite()) && result != floats);
        result
    };

    let shares =
        Shares { tokens: MOST_TOKENS, scratch_floats: all.width, slots: 2, ..Shares::default() };
    for integers in [false, true] {
        let gpu = Box::new(gpu().like(|it| it.integers = integers));
        let mut backend = gpu.load(&weights.manifest, weights.open(), shares, &mut |_| ()).unwrap();
        backend.reserve(shares).unwrap();
        // After the first pass the experts are resident.
        for tokens in [MOST_TOKENS, 1, 3] {
            let [joined, apart] = [false, true].map(|apart| layer(&mut *backend, tokens, apart));
            assert!(joined == apart, "{tokens} tokens, in integers: {integers}");
        }
    }
}
