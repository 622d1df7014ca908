//! Block decoders. To the shared loops, every quantized encoding is
//!
//! ```text
//! weight = scale * multiplier[group] * quant + offset * minimum[group]
//! ```
//!
//! with two floats a block and two small integers a group. A block's products are summed exactly,
//! in integers, so the order of the work inside a block never shows in the result. NVFP4's
//! multipliers are floats, so there it is each group that is exact, and they are added in order.
//!
//! A decoder takes a vector of rows at once, a row to a lane. It transposes their bytes while they
//! are still packed, which costs less than transposing quants.

/// Repeats a body for each of some constants. The compiler would keep a loop this large, and work
/// out its shifts at run time.
macro_rules! unrolled {
    (for $name:ident in [$($value:literal),*] $body:block) => {
        $({ let $name: usize = $value; $body })*
    };
}

mod affine;
mod bits;
mod coded;
mod grids;
mod k_quants;
mod scales;
mod simple;

pub use scales::Scales;
use spillway_formats::{Encoding, Float};

use super::quantize::{Order, Stretch};
use super::simd::{Lanes, MOST_LANES, Shuffles, hidden};

/// Adjacent weights that are decoded together: the smallest group of any encoding.
pub const RUN: usize = 16;

/// What there is one of for each decoder, such as a compiled kernel.
pub trait PerDecoder {
    fn new<B: Decoder>() -> Self;
}

/// The `T` of the decoder for `encoding`, if there is one.
pub fn find<T: PerDecoder>(encoding: Encoding) -> Option<T> {
    simple::find(encoding)
        .or_else(|| k_quants::find(encoding))
        .or_else(|| coded::find(encoding))
        .or_else(|| grids::find(encoding))
        .or_else(|| affine::find(encoding))
}

/// Sixteen bytes of each lane's row. Lane `r` of vector `w` holds bytes `4w..4w + 4` of row `r`.
pub type Words<N> = [<N as Lanes>::I; 4];

/// The same block in each lane's row.
#[derive(Clone, Copy)]
pub struct Blocks {
    /// The first row's block, in each plane.
    pub planes: [*const u8; 3],
    /// From row to row, in each plane.
    pub strides: [usize; 3],
    /// From these rows to those that their lanes take next.
    pub tile_bytes: [usize; 3],
    /// Where each plane ends.
    pub ends: [*const u8; 3],
    /// The type of the scales and biases, if they have planes of their own.
    pub float: Float,
    /// If not, [`Words`] hold whole runs, as [`Shuffles::load_rows`] gives them.
    pub is_transposed: bool,
}

impl Blocks {
    #[inline(always)]
    pub fn advance<B: Decoder>(&mut self) {
        let steps = B::steps(self.float);
        for plane in 0..3 {
            if steps[plane] > 0 {
                self.planes[plane] = self.planes[plane].wrapping_add(hidden(steps[plane]));
            }
        }
    }

    /// The blocks' bytes from `start` on.
    #[inline(always)]
    unsafe fn words<N: Shuffles>(&self, start: usize) -> Words<N> {
        let rows = N::load_rows(self.planes[0].add(start), self.strides[0]);
        if self.is_transposed { N::transpose(rows) } else { rows }
    }

    /// The same for twice as many bytes, which takes fewer instructions than two calls.
    #[inline(always)]
    unsafe fn long_words<N: Shuffles>(&self, start: usize) -> [Words<N>; 2] {
        let [early, late] = N::load_long_rows(self.planes[0].add(start), self.strides[0]);
        if self.is_transposed { [N::transpose(early), N::transpose(late)] } else { [early, late] }
    }

    /// [`Self::words`] in any plane, for bytes that may run on into other rows, or past the last.
    #[inline(always)]
    unsafe fn loose_words<N: Shuffles>(&self, plane: usize, start: usize) -> Words<N> {
        let (from, stride) = (self.planes[plane].add(start), self.strides[plane]);
        let left_bytes = self.ends[plane].offset_from_unsigned(from);
        let copy;
        let (from, stride) = if (N::COUNT - 1) * stride + 16 <= left_bytes {
            (from, stride)
        } else {
            copy = padded(std::slice::from_raw_parts(from, left_bytes), stride);
            (copy.as_ptr().cast(), 16)
        };
        N::transpose(N::load_rows(from, stride))
    }

    /// The `f16` that each block has at `start`, which is even.
    #[inline(always)]
    unsafe fn half<N: Shuffles>(&self, start: usize) -> N::F {
        let first = start.saturating_sub(14);
        N::split_f16(self.words::<N>(first)[(start - first) / 4])[(start - first) / 2 % 2]
    }
}

/// 16 bytes from each of the last rows, with zeros where the plane ends.
#[cold]
#[inline(never)]
fn padded(rest: &[u8], stride: usize) -> [[u8; 16]; MOST_LANES] {
    std::array::from_fn(|row| {
        std::array::from_fn(|byte| rest.get(row * stride + byte).copied().unwrap_or(0))
    })
}

/// What blocks have besides their quants, a row to a lane.
pub struct Header<N: Shuffles> {
    pub scale: N::F,
    pub offset: N::F,
    /// A signed byte for each group, or with [`Shape::FLOAT_ZERO`] a float.
    multipliers: Words<N>,
    minimums: Words<N>,
}

impl<N: Shuffles> Header<N> {
    /// For blocks of one group.
    #[inline(always)]
    unsafe fn plain(scale: N::F, offset: N::F) -> Self {
        Self { scale, offset, multipliers: [N::splat_int(0); 4], minimums: [N::splat_int(0); 4] }
    }

    /// For quants that are centred on `zero`, which makes each minimum its multiplier.
    #[inline(always)]
    unsafe fn centred(scale: N::F, zero: f32, multipliers: Words<N>) -> Self {
        Self { scale, offset: N::mul(scale, N::splat(-zero)), multipliers, minimums: multipliers }
    }

    /// A group's multiplier: a float, or an integer in both halves of each lane.
    #[inline(always)]
    pub unsafe fn multiplier<B: Shape>(&self, group: usize) -> N::I {
        if B::FLOAT_ZERO.is_some() {
            return self.multipliers[group];
        }
        let bytes = N::pick_bytes(self.multipliers[group / 4], [group as u8 % 4; 4]);
        N::high_bytes(bytes)
    }

    /// The minimums of two adjacent groups, in the halves of each lane.
    #[inline(always)]
    pub unsafe fn minimums(&self, pair: usize) -> N::I {
        let first = pair as u8 % 2 * 2;
        N::high_bytes(N::pick_bytes(self.minimums[pair / 2], [first, first, first + 1, first + 1]))
    }
}

/// All that the arithmetic needs to know of an encoding. Those of one shape share compiled loops.
pub trait Shape {
    /// Weights in a block, and in a group. A block of one group has no multiplier or minimum.
    const WEIGHTS: usize;
    const GROUP: usize;
    const GROUPS: usize = Self::WEIGHTS / Self::GROUP;
    /// Quants of 8 bits are signed; the others are not.
    const BITS: usize;
    const HAS_OFFSET: bool;
    /// Where the multipliers are floats, the quant that stands for zero. There are no minimums.
    const FLOAT_ZERO: Option<i16> = None;
}

pub struct Sizes<const WEIGHTS: usize, const GROUP: usize, const BITS: usize, const OFFSET: bool>;

impl<const WEIGHTS: usize, const GROUP: usize, const BITS: usize, const OFFSET: bool> Shape
    for Sizes<WEIGHTS, GROUP, BITS, OFFSET>
{
    const WEIGHTS: usize = WEIGHTS;
    const GROUP: usize = GROUP;
    const BITS: usize = BITS;
    const HAS_OFFSET: bool = OFFSET;
}

pub trait Decoder {
    type Shape: Shape;
    /// Bytes of a block in the first plane.
    const BYTES: usize;

    /// Whether a block is one group, and each byte is decoded alone, so that it need not be
    /// transposed.
    const BYTEWISE: bool = false;

    /// Whether a group is two runs, which come one after the other.
    const PAIRS_RUNS: bool = false;

    /// The order in which the quants come.
    const ORDER: Order = Order::Natural;

    /// Bytes of a block in each plane.
    #[inline(always)]
    fn steps(_: Float) -> [usize; 3] {
        [Self::BYTES, 0, 0]
    }

    /// The blocks of a row must be taken in order, with the same `scales`.
    unsafe fn header<N: Shuffles>(blocks: &Blocks, scales: &mut Scales<N>) -> Header<N>;

    /// Gives `put` the number and the quants, a byte each, of every run. Their order
    /// matters only with float multipliers.
    unsafe fn quants<N: Shuffles>(blocks: &Blocks, put: impl FnMut(usize, Words<N>));
}

/// The upper two bits of a six-bit multiplier that is centred on 32, by those bits or by four times
/// them.
const CENTRED_TOPS: [i8; 16] = [-32, -16, 0, 16, -16, 0, 0, 0, 0, 0, 0, 0, 16, 0, 0, 0];

/// A partial sum with one more vector of products.
#[inline(always)]
pub unsafe fn dot_add<B: Shape, L: Lanes>(partial: L::I, weights: L::I, inputs: L::I) -> L::I {
    if B::BITS == 8 {
        L::dot_add_signed(partial, weights, inputs)
    } else {
        L::dot_add(partial, weights, inputs)
    }
}

/// A [`Header::multiplier`] as [`add_partial`] takes it.
#[inline(always)]
pub unsafe fn prepared<B: Shape, L: Lanes>(multiplier: L::I) -> L::I {
    if B::FLOAT_ZERO.is_some() { multiplier } else { L::multiplier(multiplier) }
}

/// A block's `total` with a partial sum of group number `group` of a stretch. With float
/// multipliers the total is a float's bits, and the partial sum must be the whole group's.
#[inline(always)]
pub unsafe fn add_partial<B: Shape, L: Lanes>(
    [total, partial, multiplier]: [L::I; 3],
    input: *const Stretch,
    group: usize,
) -> L::I {
    if let Some(zero) = B::FLOAT_ZERO {
        let sums = L::splat_int((*input).sums.as_ptr().cast::<i32>().add(group / 2).read());
        let own_half = L::splat_int(i32::from(-zero as u16) << (group % 2 * 16));
        let exact = L::dot_finish(L::pair_dot(L::splat_int(0), sums, own_half), partial);
        L::as_int(L::fma(L::to_float(exact), L::as_float(multiplier), L::as_float(total)))
    } else if B::GROUPS == 1 {
        L::dot_finish(total, partial)
    } else {
        L::dot_finish_scaled(total, partial, multiplier)
    }
}

/// Adds block number `block` of a stretch to some rows' sums, a row to a lane. Decode and prefill
/// share this, and so round alike.
#[inline(always)]
pub unsafe fn accumulate<B: Shape, L: Lanes>(
    sums: L::F,
    mut products: L::I,
    [scale, offset]: [L::F; 2],
    minimums: *const L::I,
    input: &Stretch,
    block: usize,
) -> L::F {
    if B::BITS == 8 && L::SHIFTS_SIGNED {
        products = if B::GROUPS == 1 {
            L::add_int(products, L::splat_int(-128 * i32::from(input.sums[block])))
        } else {
            // With signed quants, each minimum is its multiplier.
            let shift = L::multiplier(L::splat_int(0xff80_ff80_u32 as i32));
            L::dot_finish_scaled(products, weighted_sums::<B, L>(minimums, input), shift)
        };
    }
    let input_scale = L::splat(input.scales[block]);
    let products =
        if B::FLOAT_ZERO.is_some() { L::as_float(products) } else { L::to_float(products) };
    let sums = L::fma(L::mul(scale, input_scale), products, sums);
    if !B::HAS_OFFSET {
        return sums;
    }
    if B::GROUPS == 1 {
        return L::fma(offset, L::splat(input.totals[block]), sums);
    }
    L::fma(L::mul(offset, input_scale), L::to_float(weighted_sums::<B, L>(minimums, input)), sums)
}

/// The total of each group's minimum times its sum of inputs.
#[inline(always)]
unsafe fn weighted_sums<B: Shape, L: Lanes>(minimums: *const L::I, input: &Stretch) -> L::I {
    let mut total = L::splat_int(0);
    for pair in 0..B::GROUPS / 2 {
        let input_sums = input.sums.as_ptr().cast::<i32>().add(pair).read();
        total = L::pair_dot(total, minimums.add(pair).read(), L::splat_int(input_sums));
    }
    total
}
