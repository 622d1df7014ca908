//! The scenes of the operations that make each row from the same row of their inputs.

use spillway_ops::{
    Activation, Factor, MIXED_STREAMS, Operation, Rows, Rowwise, STREAM_WEIGHTS, Transform,
    shortlist,
};

use super::scenes::{OUTPUT, Precision, Scene};

impl Scene {
    pub fn elementwise(&mut self, tokens: usize, width: usize) {
        let name = |operation: &str| format!("{operation} of width {width}");
        let exact = Precision::Float;
        let operands = [(width, 1.0), (width, 1.0)];
        self.add(name("add_scaled"), tokens, &operands, exact, |backend, rows, _| {
            backend.run(Operation::Add { x: rows[0], y: rows[1], factor: Factor::Scale(0.22) })
        });
        // Gates of 100 overflow a careless exponential.
        for bound in [4.0, 100.0] {
            let operands = [(width, bound), (width, 1.0)];
            self.add(name("swiglu"), tokens, &operands, exact, |backend, rows, _| {
                backend.run(Operation::Swiglu { gate: rows[0], up: rows[1] })
            });
            let operands = [(width, 1.0), (width, 1.0), (1, bound)];
            self.add(name("add_gated"), tokens, &operands, exact, |backend, rows, _| {
                backend.run(Operation::Add {
                    x: rows[0],
                    y: rows[1],
                    factor: Factor::Gate(rows[2]),
                })
            });
        }
    }

    pub fn rms_norm(&mut self, tokens: usize, width: usize) {
        let norm = self.weights.norm(width);
        let (name, operands) = (format!("rms_norm of {width}"), [(width, OUTPUT), (width, 3.0)]);
        self.add(name, tokens, &operands, Precision::Float, move |backend, rows, _| {
            backend.run(Operation::RmsNorm { out: rows[0], x: rows[1], norm })
        });
    }

    fn rowwise(
        &mut self,
        tokens: usize,
        operands: &[(usize, f32)],
        operation: impl Fn(&[Rows]) -> Rowwise + 'static,
    ) {
        let rows = operands.iter().map(|&(width, _)| Rows { start: 0, count: tokens, width });
        let name = format!("{:?}", operation(&Vec::from_iter(rows)));
        self.add(name, tokens, operands, Precision::Float, move |backend, rows, _| {
            backend.run(Operation::Rowwise(rows[0], operation(rows)))
        });
    }

    fn mixed_streams(&mut self, tokens: usize, width: usize) {
        // Logits of 100 overflow a careless exponential. A large epsilon shows where it is added.
        for (floats, bound, iterations, epsilon) in [
            (STREAM_WEIGHTS, 3.0, 20, 1e-6),
            (STREAM_WEIGHTS, 3.0, 2, 0.05),
            (STREAM_WEIGHTS, 100.0, 1, 0.05),
            (MIXED_STREAMS, 3.0, 1, 0.05),
        ] {
            let [scales, biases] = [(floats / MIXED_STREAMS).min(3), floats]
                .map(|floats| self.weights.vector(floats, 1, Transform::PlusOne));
            let weigh = Rowwise::WeighStreams { scales, biases, iterations, epsilon };
            self.rowwise(tokens, &[(floats, bound)], move |_| weigh);
        }
        let streams = (MIXED_STREAMS * width, 2.0);
        for floats in [MIXED_STREAMS, STREAM_WEIGHTS] {
            self.rowwise(tokens, &[(width, OUTPUT), streams, (floats, 1.0)], |rows| {
                Rowwise::SumStreams { streams: rows[1], weights: rows[2] }
            });
        }
        self.rowwise(tokens, &[streams, (width, 2.0), (STREAM_WEIGHTS, 1.0)], |rows| {
            Rowwise::MixStreams { from: rows[1], weights: rows[2] }
        });
    }

    /// Every kind, on rows of `streams` times `width`.
    pub fn all_rowwise(&mut self, tokens: usize, streams: usize, width: usize) {
        let all = streams * width;
        let (x, out, one) = ((all, 2.0), (all, OUTPUT), (width, 2.0));
        let [single, short, long] =
            [1, width, all].map(|floats| self.weights.vector(floats, 1, Transform::PlusOne));
        self.rowwise(tokens, &[out], |_| Rowwise::Fill(0.25));
        self.rowwise(tokens, &[x], |_| Rowwise::Scale(-1.5));
        self.rowwise(tokens, &[x], move |_| Rowwise::AddVector(short));
        self.rowwise(tokens, &[x], move |_| Rowwise::MultiplyVector(single));
        self.rowwise(tokens, &[x, x], |rows| Rowwise::Add(rows[1]));
        self.rowwise(tokens, &[x, x], |rows| Rowwise::Multiply(rows[1]));
        for operation in [Rowwise::Add, Rowwise::Multiply] {
            self.rowwise(tokens, &[x, x], move |rows| operation(rows[1].slice(0..1)));
            let case = self.cases.last_mut().expect("a case was just added");
            case.operands[1] = case.operands[1][..all].repeat(tokens);
        }
        self.rowwise(tokens, &[(all, 100.0)], move |_| Rowwise::Softmax { columns: all - 1 });
        for activation in [Activation::Sigmoid, Activation::Silu, Activation::Gelu] {
            for scale in [1.5, 50.0] {
                self.rowwise(tokens, &[x], move |_| Rowwise::Activate { activation, scale });
            }
        }
        self.rowwise(tokens, &[x, (streams * (width + 3), 1.0)], move |rows| Rowwise::Copy {
            from: rows[1],
            parts: streams,
            from_column: 4,
            to_column: 1,
            columns: width - 2,
        });
        self.rowwise(tokens, &[x, x], |rows| Rowwise::ClampedSwiglu { up: rows[1], limit: 1.5 });
        self.mixed_streams(tokens, width);
        self.rowwise(tokens, &[x, (width / 4 * 2, 1.0)], move |rows| Rowwise::Rotate {
            angles: rows[1],
            head_width: width,
        });
        self.rowwise(tokens, &[out, one], |rows| Rowwise::Repeat(rows[1]));
        for (centered, weight) in [(false, Some(long)), (false, Some(short)), (true, None)] {
            self.rowwise(tokens, &[out, x], move |rows| Rowwise::Normalize {
                from: rows[1],
                group: width,
                centered,
                weight,
                epsilon: 1e-2,
            });
        }
        self.rowwise(tokens, &[(width, OUTPUT), x, (all, 4.0)], |rows| Rowwise::MergeStreams {
            streams: rows[1],
            gates: rows[2],
        });
        self.rowwise(tokens, &[x, one, (streams, 8.0)], |rows| Rowwise::AddToStreams {
            from: rows[1],
            gates: rows[2],
            gate_scale: 0.25,
            scale: 2.0,
        });
        self.rowwise(tokens, &[x, (all, 100.0)], |rows| Rowwise::Gate(rows[1]));
        // About half of the runs are longer than this.
        let (group, limit) = (width, (width as f32 * 4.0 / 3.0).sqrt());
        self.rowwise(tokens, &[x], move |_| Rowwise::Clip {
            group,
            limit,
            weight: None,
            factors: None,
        });
        self.rowwise(tokens, &[x, (1, 2.0)], move |rows| Rowwise::Clip {
            group,
            limit,
            weight: Some(long),
            factors: Some(rows[1]),
        });
        self.cases.last_mut().expect("a case was just added").operands[0][..width].fill(0.0);
        for (chosen, has_last, to) in [(0b101_0110_1101, true, 1), (0b110, false, 0), (0, true, 0)]
        {
            self.rowwise(tokens, &[x, (11 * width, 3.0), (width, 0.003)], move |rows| {
                let last = has_last.then_some(rows[2]);
                Rowwise::AttendStreams { streams: rows[1], chosen, last, query: short, to }
            });
        }
        self.rowwise(tokens, &[one, (2 * width, 1.0), (width, 60.0)], |rows| Rowwise::BlendPair {
            pair: rows[1],
            gains: rows[2],
        });
        // With ties, and in classes of unequal lengths. Then with floats that are not finite.
        for odd in [[1.0; 3], [f32::NAN, f32::INFINITY, f32::NEG_INFINITY]] {
            let operands = [(3 * shortlist::ENTRY, OUTPUT), (all + 1, 9.0)];
            self.rowwise(tokens, &operands, |rows| Rowwise::Shortlist(rows[1]));
            let floats = &mut self.cases.last_mut().expect("a case was just added").operands[1];
            floats.iter_mut().for_each(|x| *x = x.ceil() - 0.5);
            floats[4..7].copy_from_slice(&odd);
        }
        self.rowwise(tokens, &[(streams, OUTPUT), x, x], |rows| Rowwise::MatchStreams {
            keys: rows[1],
            queries: rows[2],
        });
        self.cases.last_mut().expect("a case was just added").operands[1][..width].fill(0.0);
    }
}
