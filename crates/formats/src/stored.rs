//! Matrices from the tensors that they are stored as: their weights, and the scales beside them.
//!
//! The encoding follows from the types and the shapes. A configuration's own list of layers does not
//! always match the tensors' names.

use crate::encoding::{AFFINE_BITS, AFFINE_GROUPS};
use crate::metadata::Scalar;
use crate::tensor::{Element, Named, Tensor, Tensors, same_shape};
use crate::{Encoding, Extent, Float, Matrix, TensorScale, TileScale, Tiles};

/// How the names of scales for activations, keys and values end.
const CALIBRATIONS: [&str; 6] =
    ["input_scale", "input_global_scale", "activation_scale", ".q_scale", ".k_scale", ".v_scale"];

/// Whether `name` only tells another program how to round what is not rounded to FP8 or FP4 here.
pub fn is_calibration(name: &str) -> bool {
    CALIBRATIONS.iter().any(|end| name.ends_with(end))
}

pub(crate) enum Fault<'a> {
    /// The weights do not have the shape that was asked for.
    Shape,
    /// There is no tensor of this name.
    Missing(String),
    /// This tensor of scales has a type or a shape that does not go with the weights.
    Unfit(Named<'a>),
    /// What the weights are stored as.
    Unsupported(String),
}

/// How a tensor's rows are cut into matrices: `count` of them, each in so many equal `parts`.
#[derive(Clone, Copy)]
pub(crate) struct Cut {
    pub count: usize,
    pub parts: usize,
}

/// A tensor of weights, and those that it is read with.
pub(crate) struct Stored<'a> {
    name: &'a str,
    weights: &'a Tensor,
    in_folder: bool,
    scales: Option<Named<'a>>,
    biases: Option<Named<'a>>,
    global: Option<(Named<'a>, TensorScale)>,
    /// What a largest weight is divided by, where a file says so.
    pub denominator: Option<Named<'a>>,
}

impl<'a> Stored<'a> {
    pub fn gather(tensors: &'a Tensors, (name, weights): Named<'a>, in_folder: bool) -> Self {
        let mut stored = Self {
            name,
            weights,
            in_folder,
            scales: None,
            biases: None,
            global: None,
            denominator: None,
        };
        // A stack of experts has no `.weight` in its name, and its scales may.
        let beside = |end: &str| {
            let named = |infix| tensors.named(&format!("{name}{infix}{end}"));
            named("").or_else(|| named("_weight"))
        };
        // As DeepSeek names it.
        let of_module = || tensors.named(&format!("{}.scale", name.strip_suffix(".weight")?));
        match weights.element {
            Element::Packed => {
                let part = |end| tensors.named(&format!("{}.{end}", name.strip_suffix(".weight")?));
                stored.scales = part("scales");
                match stored.scales.is_some_and(|scales| scales.1.is_bytes()) {
                    true => stored.global = part("global_scale").zip(Some(TensorScale::Largest)),
                    false => stored.biases = part("biases"),
                }
            }
            Element::Encoded(Encoding::Fp8(_)) if in_folder => {
                // The shards of a table share their module's scale.
                let shared = || {
                    let (module, _) = name.rsplit_once(".shard_")?;
                    tensors
                        .named(&format!("{module}.weight_scale"))
                        .filter(|it| it.1.elements() == 1)
                };
                stored.scales = beside("_scale_inv").or_else(|| beside("_scale")).or_else(shared);
                stored.scales = stored.scales.or_else(of_module);
            }
            Element::Integer(Scalar::Signed(1)) if in_folder => stored.scales = of_module(),
            _ if weights.is_bytes() => {
                stored.scales = beside("_scale");
                let divisor = || beside("_global_scale").zip(Some(TensorScale::Divisor));
                stored.global = beside("_scale_2").zip(Some(TensorScale::Factor)).or_else(divisor);
                if stored.global.is_none()
                    && let Some(largest) = beside("_amax")
                    && let Some(denominator) = beside("_outer_scale_denominator")
                {
                    stored.global = Some((largest, TensorScale::Largest));
                    stored.denominator = Some(denominator);
                }
            }
            _ => {}
        }
        stored
    }

    pub fn names(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        let others =
            [self.scales, self.biases, self.global.map(|global| global.0), self.denominator];
        others.into_iter().flatten().map(|other| other.0).chain([self.name])
    }

    /// `blocks` are the rows and columns of FP8's tiles that the configuration names.
    pub fn matrices(
        &self,
        shape: &[usize],
        cut: Cut,
        blocks: &[[usize; 2]],
    ) -> Result<Vec<Matrix>, Fault<'a>> {
        let (&columns, outer) = shape.split_last().unwrap_or((&1, &[]));
        let fits = same_shape(&self.weights.shape, shape);
        let rows = || outer.iter().product::<usize>() / cut.count;
        let extent = |tensor: Option<Named>| tensor.map_or(Extent::default(), |it| it.1.extent);
        let mut planes = [self.weights.extent, extent(self.scales), extent(self.biases)];
        let encoding = match &self.weights.element {
            Element::Unsupported(kind) => return Err(Fault::Unsupported(kind.to_string())),
            Element::Packed => self.mlx(outer, columns)?,
            Element::Integer(_) => self.four_bit_floats(outer, columns)?,
            _ if !fits => return Err(Fault::Shape),
            Element::Encoded(Encoding::Fp8(_)) if self.in_folder => {
                Encoding::Fp8(Some(self.tiles([rows(), columns], cut, blocks)?))
            }
            Element::Encoded(encoding) => *encoding,
            Element::Mxfp4 { exponents } => {
                planes[1] = *exponents;
                Encoding::Mxfp4Planar
            }
        };
        if !columns.is_multiple_of(encoding.block_weights()) {
            return Err(Fault::Shape);
        }
        let (first, part_rows) = (Matrix::new(rows(), columns, encoding), rows() / cut.parts);
        let matrix = |number: usize| {
            let (index, part) = (number / cut.parts, number % cut.parts);
            let planes = [0, 1, 2].map(|at| {
                let bytes = first.planes[at].bytes;
                Extent { offset: planes[at].offset + (index * bytes) as u64, bytes, ..planes[at] }
            });
            Matrix { planes, ..first }.slice(part * part_rows..(part + 1) * part_rows)
        };
        let mut matrices = Vec::from_iter((0..cut.count * cut.parts).map(matrix));
        if let (Encoding::Fp8(Some(tiles)), Some(scales)) = (encoding, self.scales)
            && [tiles.row_shift, tiles.column_shift] == [Tiles::WHOLE; 2]
        {
            deal_out(scales, 1, &mut matrices, cut.count)?;
        }
        let is_unfit = |it: &Named| it.1.float() != Some(Float::F32) || it.1.elements() != 1;
        if let Some(denominator) = self.denominator.filter(is_unfit) {
            return Err(Fault::Unfit(denominator));
        }
        match self.global {
            Some((global, _)) if encoding != Encoding::Nvfp4Planar => {
                return Err(Fault::Unfit(global));
            }
            Some((global, kind)) => scale(global, kind, &mut matrices, cut.count)?,
            None => {}
        }
        Ok(matrices)
    }

    /// The bits of a weight, if each element has `element_bits`, and the weights under one scale.
    fn bits_and_group(
        &self,
        scales: &Tensor,
        element_bits: usize,
        (outer, columns): (&[usize], usize),
    ) -> Result<(usize, usize), Fault<'a>> {
        let row_length = |tensor: &Tensor| {
            let (&length, stored_outer) = tensor.shape.split_last()?;
            same_shape(stored_outer, outer).then_some(length)
        };
        let bits =
            row_length(self.weights).and_then(|it| exact(it.checked_mul(element_bits)?, columns));
        let group = row_length(scales).and_then(|groups| exact(columns, groups));
        bits.filter(|bits| (1..=8).contains(bits)).zip(group).ok_or(Fault::Shape)
    }

    fn mlx(&self, outer: &[usize], columns: usize) -> Result<Encoding, Fault<'a>> {
        let stem =
            self.name.strip_suffix(".weight").ok_or_else(|| Fault::Unsupported("U32".into()))?;
        let (_, scales) = self.scales.ok_or_else(|| Fault::Missing(format!("{stem}.scales")))?;
        let (bits, group) = self.bits_and_group(scales, 32, (outer, columns))?;
        let unsupported = || Fault::Unsupported(format!("MLX {bits}-bit in groups of {group}"));
        if scales.is_bytes() {
            return match (bits, group) {
                (4, 16) => Ok(Encoding::Nvfp4Planar),
                (4, 32) => Ok(Encoding::Mxfp4Planar),
                (8, 32) => Ok(Encoding::Fp8(Some(Tiles::MXFP8))),
                _ => Err(unsupported()),
            };
        }
        let (_, biases) = self.biases.ok_or_else(|| Fault::Missing(format!("{stem}.biases")))?;
        let Some(float) = scales.float().filter(|&float| biases.float() == Some(float)) else {
            return Err(Fault::Unsupported("MLX with scales of an unusual type".into()));
        };
        if scales.shape != biases.shape {
            return Err(Fault::Shape);
        }
        let bits = AFFINE_BITS.into_iter().find(|&known| usize::from(known) == bits);
        let group = AFFINE_GROUPS.into_iter().find(|&known| usize::from(known) == group);
        let (bits, group) = bits.zip(group).ok_or_else(unsupported)?;
        Ok(Encoding::Affine { bits, group, float })
    }

    /// Two to a byte, as ModelOpt, compressed-tensors and DeepSeek pack them.
    fn four_bit_floats(&self, outer: &[usize], columns: usize) -> Result<Encoding, Fault<'a>> {
        let scales = self.scales.ok_or_else(|| Fault::Unsupported("plain integers".into()))?;
        let (bits, group) = self.bits_and_group(scales.1, 8, (outer, columns))?;
        let is_e4m3 = matches!(scales.1.element, Element::Encoded(Encoding::Fp8(_)));
        match (bits, group) {
            (4, 16) if is_e4m3 && self.global.is_some() => Ok(Encoding::Nvfp4Planar),
            (4, 16) if is_e4m3 => Err(Fault::Missing(format!("{}_scale_2", self.name))),
            (4, 32) if scales.1.is_bytes() => Ok(Encoding::Mxfp4Planar),
            (4, 16 | 32) => Err(Fault::Unfit(scales)),
            _ => Err(Fault::Unsupported(format!("{bits}-bit numbers in groups of {group}"))),
        }
    }

    /// Those of each of the `cut`'s matrices, which has this `size` before it is cut into parts.
    fn tiles(&self, size: [usize; 2], cut: Cut, blocks: &[[usize; 2]]) -> Result<Tiles, Fault<'a>> {
        let scales = self.scales.ok_or_else(|| Fault::Unsupported("FP8 without a scale".into()))?;
        let exponent = scales.1.is_bytes().then_some(TileScale::Exponent);
        let kind =
            scales.1.float().map(TileScale::Float).or(exponent).ok_or(Fault::Unfit(scales))?;
        let each: &[usize] = match (&*scales.1.shape, self.weights.shape.len()) {
            _ if scales.1.elements() == 1 => &[],
            ([count, each @ ..], 3) if *count == cut.count => each,
            (each, _) if cut.count == 1 => each,
            _ => return Err(Fault::Unfit(scales)),
        };
        let grid = match *each {
            [] => [1, 1],
            [down] => [down, 1],
            [down, across] | [down, 1, across, 1] => [down, across],
            _ => return Err(Fault::Unfit(scales)),
        };
        // Only a configuration can say that the last tiles are partial.
        let covers = |block: &[usize; 2]| [0, 1].map(|at| size[at].div_ceil(block[at])) == grid;
        let tile = match blocks.iter().copied().find(covers) {
            None if grid == [cut.parts, 1] => {
                return Ok(Tiles::new(Tiles::WHOLE, Tiles::WHOLE, kind));
            }
            None => exact(size[0], grid[0]).zip(exact(size[1], grid[1])).map(Into::into),
            named => named,
        };
        let tile: [usize; 2] = tile.ok_or(Fault::Unfit(scales))?;
        let shift = |at: usize, least: usize| match tile[at] {
            _ if grid[at] == 1 => Some(Tiles::WHOLE),
            side => (side.is_power_of_two() && (least..=256).contains(&side))
                .then(|| side.ilog2() as u8),
        };
        let tiles =
            shift(0, 1).zip(shift(1, 32)).map(|(rows, columns)| Tiles::new(rows, columns, kind));
        tiles.ok_or_else(|| {
            Fault::Unsupported(format!("FP8 in blocks of {} x {}", tile[0], tile[1]))
        })
    }
}

/// Makes `numbers` the scales of `matrices`, which are the parts of `count` wholes.
pub(crate) fn scale<'a>(
    numbers: Named<'a>,
    kind: TensorScale,
    matrices: &mut [Matrix],
    count: usize,
) -> Result<(), Fault<'a>> {
    let is_affine = |matrix: &Matrix| matches!(matrix.encoding, Encoding::Affine { .. });
    if numbers.1.float() != Some(Float::F32) || matrices.iter().any(is_affine) {
        return Err(Fault::Unfit(numbers));
    }
    deal_out(numbers, 2, matrices, count)?;
    matrices.iter_mut().for_each(|matrix| matrix.scale = Some(kind));
    Ok(())
}

/// Gives each matrix one of `numbers` as a plane. There is one for all, for each of the `count`
/// wholes, or for each part.
fn deal_out<'a>(
    numbers: Named<'a>,
    plane: usize,
    matrices: &mut [Matrix],
    count: usize,
) -> Result<(), Fault<'a>> {
    let (Tensor { extent, shape, .. }, elements) = (numbers.1, numbers.1.elements());
    let is_by_whole = count == 1 || shape.first() == Some(&count);
    if elements != 1 && !(is_by_whole && [count, matrices.len()].contains(&elements)) {
        return Err(Fault::Unfit(numbers));
    }
    let (bytes, sharers) = (extent.bytes / elements, matrices.len() / elements);
    for (number, matrix) in matrices.iter_mut().enumerate() {
        let offset = extent.offset + (number / sharers * bytes) as u64;
        matrix.planes[plane] = Extent { offset, bytes, ..*extent };
    }
    Ok(())
}

fn exact(total: usize, parts: usize) -> Option<usize> {
    total.checked_div(parts).filter(|each| each * parts == total)
}
