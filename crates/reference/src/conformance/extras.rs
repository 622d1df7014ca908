//! The scenes of the operations that only some families use.

use spillway_ops::{
    Activation, Convolution, Operation, Rows, Rowwise, Selection, State, Transform,
};

use super::scenes::{Precision, Scene, make_angles};

/// An operand that is only written.
const OUTPUT: f32 = f32::NAN;

impl Scene {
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
        self.rowwise(tokens, &[(streams, OUTPUT), x, x], |rows| Rowwise::MatchStreams {
            keys: rows[1],
            queries: rows[2],
        });
        self.cases.last_mut().expect("a case was just added").operands[1][..width].fill(0.0);
    }

    /// The last operand only makes room: the input and the weights are put there, aligned.
    pub fn scratch_product(&mut self, tokens: usize, outputs: usize, columns: usize) {
        let floats = self.weights.floats(outputs * columns, 0.2);
        let operands = [(outputs, OUTPUT), (columns, 1.0), ((outputs + 1) * columns + 16, 1.0)];
        let name = format!("{outputs} x {columns} in scratch");
        self.add(name, tokens, &operands, Precision::Float, move |backend, rows, _| {
            let x = Rows { start: rows[2].start.next_multiple_of(16), ..rows[1] };
            let weights = Rows { start: x.floats().end, count: outputs, width: columns };
            backend.run(Operation::Rowwise(x, Rowwise::Repeat(rows[1])))?;
            backend.write(weights, &floats);
            backend.run(Operation::Product { out: rows[0], x, weights })
        });
    }

    pub fn convolution(&mut self, tokens: usize, width: usize, dilation: usize) {
        const TAPS: usize = 4;
        let state = self.weights.state(State::History { rows: (TAPS - 1) * dilation, width });
        let weights = self.weights.vector(width, TAPS, Transform::None);
        let operands = [(width, OUTPUT), (width, 2.0)];
        let name = format!("convolution of {width}, dilated by {dilation}");
        self.add_recurrent(name, tokens, &operands, move |backend, rows, place, tentative| {
            let (input, (sequence, position)) = (rows[1], place);
            let convolution =
                Convolution { input, weights, dilation, state, sequence, position, tentative };
            backend.run(Operation::Convolve(rows[0], convolution))
        });
    }

    /// `heads` heads of `width` pick so many `groups` of so many positions.
    pub fn selection(&mut self, tokens: usize, [heads, width]: [usize; 2], groups: [usize; 2]) {
        let ([picks, group_positions], angles) = (groups, width / 4);
        let state = self.weights.state(State::Index { width });
        let [query_norm, key_norm] = [(); 2].map(|()| self.weights.norm(width));
        let operands = [
            (picks, OUTPUT),
            (heads * width, 2.0),
            (width, 2.0),
            (2 * angles, 3.0),
            (2 * angles, 3.0),
        ];
        let name = format!("selection of {groups:?} by {heads} heads of {width}");
        let case = self.add(name, tokens, &operands, Precision::Float, move |backend, rows, at| {
            let selection = Selection {
                queries: rows[1],
                keys: rows[2],
                angles: rows[3],
                group_angles: rows[4],
                state,
                sequence: at.0,
                position: at.1,
                query_norm,
                key_norm,
                group_positions,
            };
            backend.run(Operation::Select(rows[0], selection))
        });
        case.operands[3..].iter_mut().for_each(|rows| make_angles(rows, angles));
    }
}
