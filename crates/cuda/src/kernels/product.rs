//! Launches matrix products, and deals their rows and tokens out to blocks. No choice here changes
//! a result.

use spillway_formats::{Encoding, Float, Matrix, TensorScale, TileScale};
use spillway_ops::{Factor, MOST_PRODUCTS, MatrixId, Norm, Products, Rows};

use super::bindings::{
    self, Element, FLOAT_ROWS, FLOAT_TOKENS, Input, MANY_TOKENS, Part, Quantize, RUN, SEGMENT,
    Selection, Storage, TILE, WARPS,
};
use super::code::{Decoder, Kernel};
use super::{FEW_TOKENS, Launcher};
use crate::driver::{Address, Launch};

/// One token's input and partial sums must fit in `MATVEC_SHARED_BYTES`.
pub const MOST_COLUMNS: usize = 24_576;

const SEGMENT_BYTES: usize = size_of::<spillway_twin::Segment>();

/// What `matvec` leaves of the oldest cards' shared memory.
const MATVEC_SHARED_BYTES: usize = 40 << 10;
/// The blocks of `matvec` that a multiprocessor holds.
const MATVEC_BLOCKS: usize = 3;
/// The most segments of tiles for each warp. More would only lengthen the last blocks.
const DEEPEST: usize = 8;

const MATMUL_ROWS: usize = 128;
const MATMUL_SHARED_BYTES: usize = MANY_TOKENS * (SEGMENT_BYTES + 32);

/// One row of input, rounded to bytes.
pub fn quantized_bytes(columns: usize) -> usize {
    columns.div_ceil(SEGMENT) * SEGMENT_BYTES
}

/// A matrix on the card, or in any slot.
#[derive(Clone, Copy)]
pub struct Weights {
    pub planes: [Address; 3],
    pub rows: usize,
    pub columns: usize,
    encoding: Encoding,
    scale: Option<TensorScale>,
}

impl Weights {
    pub fn new(matrix: &Matrix, planes: [Address; 3]) -> Self {
        let Matrix { rows, columns, encoding, scale, .. } = *matrix;
        Self { planes, rows, columns, encoding, scale }
    }

    pub(super) fn decoder(&self) -> Option<Decoder> {
        Decoder::of(self.encoding)
    }

    /// What a part says of its matrix.
    fn part(&self) -> Part {
        let element = |float| match float {
            Float::F32 => Element::F32,
            Float::F16 => Element::F16,
            Float::Bf16 => Element::BF16,
        };
        let part = Part {
            planes: self.planes,
            rows: self.rows as u32,
            storage: Storage::QUANTS,
            constant: self.scale.map_or(0.0, TensorScale::constant),
            divides: (self.scale == Some(TensorScale::Divisor)).into(),
            ..Part::default()
        };
        let fp8 = Part { storage: Storage::EIGHT_BIT_FLOATS, element: Element::ABSENT, ..part };
        match self.encoding {
            Encoding::Float(float) => {
                Part { storage: Storage::FLOATS, element: element(float), ..part }
            }
            Encoding::Affine { group, float, .. } => {
                Part { element: element(float), group_shift: group.ilog2() - RUN.ilog2(), ..part }
            }
            Encoding::Fp8(None) => fp8,
            Encoding::Fp8(Some(tiles)) => Part {
                element: match tiles.scale {
                    TileScale::Float(float) => element(float),
                    TileScale::Exponent => Element::EXPONENT,
                },
                group_shift: u32::from(tiles.column_shift) - RUN.ilog2(),
                row_shift: tiles.row_shift.into(),
                lead: tiles.lead.into(),
                ..fp8
            },
            _ => part,
        }
    }
}

impl Input {
    pub fn new(x: Address, columns: usize) -> Self {
        Self { x, columns: columns as u32, ..Self::default() }
    }
}

impl Quantize {
    pub fn new(jobs: Jobs, input: Input, out: Address) -> Self {
        Self { selection: jobs.selection, input, out }
    }

    pub fn job_blocks(&self) -> usize {
        let segments = (self.input.columns as usize).div_ceil(SEGMENT);
        (self.selection.job_rows as usize * segments).div_ceil(WARPS)
    }
}

/// Some jobs' rows, or a dense matrix's as one job for each group.
#[derive(Clone, Copy)]
pub struct Jobs {
    pub selection: Selection,
    pub count: usize,
}

impl Jobs {
    pub fn dense(tokens: usize) -> Self {
        let selection = Selection { jobs: 0, order: 0, job_rows: tokens as u32, divisor: 1 };
        Self { selection, count: 1 }
    }
}

/// A product that is ready to be launched.
#[derive(Clone, Copy)]
pub struct Product {
    pub weights: Weights,
    pub jobs: Jobs,
    pub input: Input,
    /// Where the input has been quantized, or zero.
    pub quantized: Address,
    pub out: Address,
    pub sum: Option<(Address, f32)>,
}

impl Product {
    pub fn new(weights: Weights, jobs: Jobs, input: Input, out: Address) -> Self {
        Self { weights, jobs, input, quantized: 0, out, sum: None }
    }

    fn part(&self, block_rows: usize, block_tokens: usize) -> Part {
        let Self { weights, jobs: Jobs { selection, count }, input, quantized, out, sum } = *self;
        let token_blocks = (selection.job_rows as usize).div_ceil(block_tokens);
        let (sum, sum_scale) = sum.unwrap_or_default();
        Part {
            selection,
            input,
            quantized,
            out,
            sum,
            sum_scale,
            blocks: (weights.rows.div_ceil(block_rows) * token_blocks * count) as u32,
            block_rows: block_rows as u32,
            block_tokens: block_tokens as u32,
            groups: if selection.jobs == 0 { count as u32 } else { 1 },
            group_rows: if selection.jobs == 0 { weights.rows as u32 } else { 0 },
            ..weights.part()
        }
    }

    /// Its part of a `matvec` with `depth` segments for each warp, and its shared memory.
    fn matvec_part(&self, depth: usize, beside_quantized: bool) -> (Part, usize) {
        let (segments, quantized) =
            (self.weights.columns.div_ceil(SEGMENT), self.weights.decoder().is_some());
        // A float tile has several times the bytes, and would be the last to finish.
        let (tile_rows, depth) =
            if beside_quantized && !quantized { (TILE / 2, 1) } else { (TILE, depth) };
        let tiles = (depth * WARPS / segments).clamp(1, self.weights.rows.div_ceil(tile_rows));
        let input_bytes = if quantized { quantized_bytes(self.weights.columns) + 32 } else { 0 };
        let token_bytes = 4 * tiles * tile_rows * segments + input_bytes;
        let most_tokens = if quantized { 8 } else { 32 };
        let tokens = (MATVEC_SHARED_BYTES / token_bytes)
            .min(most_tokens)
            .min(self.jobs.selection.job_rows as usize)
            .max(1);
        (self.part(tiles * tile_rows, tokens), tokens * token_bytes)
    }
}

/// Up to a launch's worth of products.
pub type Batch = [Option<Product>; MOST_PRODUCTS];

impl Launcher {
    pub fn products(&mut self, products: &Products) {
        let (tokens, mut batch) = (products.x.count, self.batch(products));
        let plain = Input::new(self.rows(products.x), products.x.width);
        let normed = products.norm.map(|(source, norm)| {
            assert_eq!((source.count, source.width), (tokens, products.x.width));
            self.normed(Input { x: self.rows(source), normed: plain.x, ..plain }, norm)
        });
        // Each block readies a lone token for itself. For more, a launch that does it once is quicker.
        if tokens == 1 && batch[0].is_some() {
            for (index, product) in batch.iter_mut().flatten().enumerate() {
                let normed = normed
                    .map(|input| Input { normed: if index == 0 { plain.x } else { 0 }, ..input });
                product.input = normed.unwrap_or(plain);
            }
            return self.matvec(batch);
        }
        let is_quantized =
            batch.iter().flatten().any(|product| product.weights.decoder().is_some());
        let (jobs, quantized) =
            (Jobs::dense(tokens), if is_quantized { self.memory.at(self.work.buffers) } else { 0 });
        match normed {
            Some(input) => self.launch(
                Kernel::RMS_NORM,
                [tokens, 1, 1],
                &Quantize::new(jobs, input, quantized),
            ),
            None if is_quantized => self.quantize(jobs, plain, quantized),
            None => {}
        }
        batch.iter_mut().flatten().for_each(|product| product.quantized = quantized);
        if tokens <= FEW_TOKENS {
            return self.matvec(batch);
        }
        self.matmul(batch.map(|product| product.map(|product| Product { sum: None, ..product })));
        if let Some(((x, factor), (y, _))) = products.sum.zip(products.outputs[0]) {
            self.add(x, y, factor);
        }
    }

    pub fn project_groups(&mut self, out: Rows, x: Rows, matrix: MatrixId) {
        let weights = self.dense.matrices[matrix.0];
        let (tokens, groups) = (x.count, x.width / weights.columns);
        assert_eq!((out.count, out.width), (tokens, weights.rows));
        let input = Input::new(self.rows(x), weights.columns);
        let jobs = Jobs { count: groups, ..Jobs::dense(tokens) };
        let weights = Weights { rows: weights.rows / groups, ..weights };
        let mut product = Product::new(weights, jobs, input, self.rows(out));
        if tokens > 1 && weights.decoder().is_some() {
            product.quantized = self.memory.at(self.work.buffers);
            self.quantize(Jobs::dense(tokens * groups), input, product.quantized);
        }
        let batch = [Some(product), None, None, None];
        if tokens <= FEW_TOKENS { self.matvec(batch) } else { self.matmul(batch) }
    }

    pub(super) fn normed(&self, input: Input, norm: Norm) -> Input {
        Input { norm: self.dense.vector(norm.weight), epsilon: norm.epsilon, ..input }
    }

    /// The products, without their norm.
    pub(super) fn batch(&self, products: &Products) -> Batch {
        products.outputs.map(|output| {
            let (out, weights) =
                output.map(|(out, matrix)| (out, self.dense.matrices[matrix.0]))?;
            assert_eq!((out.count, products.x.width), (products.x.count, weights.columns));
            assert!(out.width <= weights.rows);
            let weights = Weights { rows: out.width, ..weights };
            let input = Input::new(self.rows(products.x), products.x.width);
            let sum = products.sum.map(|(x, factor)| match factor {
                Factor::Scale(scale) => (self.rows(x), scale),
                Factor::Gate(_) => unreachable!("no gated sum joins a product here"),
            });
            Some(Product {
                sum,
                ..Product::new(weights, Jobs::dense(out.count), input, self.rows(out))
            })
        })
    }

    pub(super) fn quantize(&mut self, jobs: Jobs, input: Input, out: Address) {
        let arguments = Quantize::new(jobs, input, out);
        self.launch(Kernel::QUANTIZE, [arguments.job_blocks(), jobs.count, 1], &arguments);
    }

    /// One launch for each quantized encoding. Float matrices go with the first, but only the
    /// kernel for floats takes those of eight bits.
    pub(super) fn matvec(&mut self, mut batch: Batch) {
        while batch.iter().any(Option::is_some) {
            let decoder = batch.iter().flatten().find_map(|product| product.weights.decoder());
            let now = take(&mut batch, |weights| {
                weights.decoder() == decoder || matches!(weights.encoding, Encoding::Float(_))
            });
            let parts = |depth| {
                now.iter()
                    .flatten()
                    .map(move |product| product.matvec_part(depth, decoder.is_some()))
            };
            // As few segments for each warp as lets all blocks start at once.
            let room = (MATVEC_BLOCKS * self.queue.stream.card.multiprocessors) as u32;
            let fits = |&depth: &usize| parts(depth).map(|part| part.0.blocks).sum::<u32>() <= room;
            let many = now
                .iter()
                .flatten()
                .any(|product| product.jobs.selection.job_rows as usize > FEW_TOKENS);
            let deepest = if many { 2 } else { DEEPEST };
            let parts = parts((1..deepest).find(fits).unwrap_or(deepest));
            let floats = self.code.general(Kernel::FLOATS);
            let launch = decoder.map_or(floats, |it| self.code.products(it)[0]);
            self.launch_parts(launch, decoder, parts);
        }
    }

    /// The input of a quantized matrix must have been quantized.
    pub(super) fn matmul(&mut self, mut batch: Batch) {
        while let Some(decoder) =
            batch.iter().flatten().find_map(|product| product.weights.decoder())
        {
            let now = take(&mut batch, |weights| weights.decoder() == Some(decoder))
                .into_iter()
                .flatten();
            let parts =
                now.map(|product| (product.part(MATMUL_ROWS, MANY_TOKENS), MATMUL_SHARED_BYTES));
            self.launch_parts(self.code.products(decoder)[1], Some(decoder), parts);
        }
        // Fewer rows are done sooner if the warps share out their segments.
        let tall = take(&mut batch, |weights| weights.rows >= FLOAT_ROWS).into_iter().flatten();
        let parts = tall.map(|product| (product.part(FLOAT_ROWS, FLOAT_TOKENS), 0));
        self.launch_parts(self.code.general(Kernel::FLOAT_TILES), None, parts);
        self.matvec(batch);
    }

    fn launch_parts(
        &mut self,
        mut launch: Launch,
        decoder: Option<Decoder>,
        parts: impl Iterator<Item = (Part, usize)>,
    ) {
        let grid = decoder.map_or(0, |decoder| self.dense.grid(decoder));
        let mut arguments = bindings::Products::default();
        for (place, (part, shared_bytes)) in arguments.parts.iter_mut().zip(parts) {
            *place = Part { grid, ..part };
            launch.blocks[0] += part.blocks as usize;
            launch.shared_bytes = launch.shared_bytes.max(shared_bytes);
        }
        self.queue.push(launch, &arguments);
    }
}

fn take(batch: &mut Batch, wanted: impl Fn(&Weights) -> bool) -> Batch {
    batch.each_mut().map(|product| product.take_if(|product| wanted(&product.weights)))
}
