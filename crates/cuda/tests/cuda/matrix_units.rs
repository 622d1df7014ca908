//! Cards without matrix units.

use spillway_cuda::Cuda;
use spillway_ops::{Device, Operation, Rows, Shares};
use spillway_reference::conformance::{Weights, usual_encodings};

#[test]
#[ignore = "needs an NVIDIA card or the emulated driver"]
fn products_have_the_same_bits_without_matrix_units() {
    const ROWS: usize = 19;
    const MOST_TOKENS: usize = 67;
    let mut weights = Weights::new(1);
    let quantized = usual_encodings().filter(|encoding| !encoding.is_float());
    let matrices = Vec::from_iter(quantized.map(|encoding| {
        let columns = 288_usize.next_multiple_of(encoding.block_weights());
        (encoding, columns, weights.dense(ROWS, columns, encoding))
    }));
    let (inputs, files) = (weights.floats(MOST_TOKENS * 512, 1.0), weights.open());
    let scratch_floats = inputs.len() + MOST_TOKENS * ROWS;
    let shares = Shares { tokens: MOST_TOKENS, scratch_floats, ..Shares::default() };
    let mut backends = [crate::cuda(), crate::cuda().without_matrix_units()].map(|cuda: Cuda| {
        let backend = Box::new(cuda).load(&weights.manifest, files.clone(), shares, &mut |_| ());
        let mut backend = backend.unwrap();
        backend.reserve(shares).unwrap();
        backend
    });
    for (encoding, columns, matrix) in matrices {
        for count in [1, 7, MOST_TOKENS] {
            let x = Rows { start: 0, count, width: columns };
            let out = Rows { start: inputs.len(), count, width: ROWS };
            let [with, without] = backends.each_mut().map(|backend| {
                let mut floats = vec![0.0; count * ROWS];
                backend.write(x, &inputs[x.floats()]);
                backend.run(Operation::Project { out, x, matrix }).unwrap();
                backend.read(out, &mut floats).unwrap();
                assert!(floats.iter().all(|float| float.is_normal()), "{encoding}");
                floats
            });
            assert_eq!(with, without, "{count} tokens and {encoding}");
        }
    }
}
