//! Tensors as their files describe them, and the checks that every format shares.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::{Path, PathBuf};

use crate::metadata::Scalar;
use crate::{Encoding, Error, Extent, FileId, Float, Result, Stamp};

/// Tensors in one model. The largest published models have about 140,000, stored expert by expert.
pub(crate) const MAXIMUM_TENSORS: usize = 500_000;
/// Files in one model. The largest published models have a few hundred.
pub(crate) const MAXIMUM_FILES: usize = 4096;
pub(crate) const MAXIMUM_DIMENSIONS: usize = 8;
pub(crate) const MAXIMUM_NAME_BYTES: usize = 512;
/// One file's header. A GGUF with a vocabulary of 250,000 tokens has about 11 MB.
pub(crate) const MAXIMUM_HEADER_BYTES: u64 = 100_000_000;

#[derive(Debug)]
pub(crate) struct Tensor {
    /// The outermost dimension first.
    pub shape: Box<[usize]>,
    pub element: Element,
    pub extent: Extent,
}

#[derive(Debug)]
pub(crate) enum Element {
    Encoded(Encoding),
    /// Words of MLX quants, whose scales and biases are tensors of their own.
    Packed,
    Integer(Scalar),
    /// [`Encoding::Mxfp4Planar`], whose exponents were a tensor of their own.
    Mxfp4 {
        exponents: Extent,
    },
    /// The file's name for the type.
    Unsupported(Box<str>),
}

impl Tensor {
    pub fn is_bytes(&self) -> bool {
        matches!(self.element, Element::Integer(Scalar::Unsigned(1)))
    }

    pub fn float(&self) -> Option<Float> {
        if let Element::Encoded(Encoding::Float(float)) = self.element { Some(float) } else { None }
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().fold(1, |count, &size| count.saturating_mul(size))
    }

    /// The bytes that the shape calls for, if the element's size is known; or what is wrong with it.
    pub fn shape_bytes(&self) -> Result<Option<usize>, &'static str> {
        let (block_weights, block_bytes) = match self.element {
            Element::Encoded(encoding) => (encoding.block_weights(), encoding.block_bytes()[0]),
            Element::Packed => (1, 4),
            Element::Integer(scalar) => (1, scalar.bytes()),
            Element::Mxfp4 { .. } => (32, 16),
            Element::Unsupported(_) => return Ok(None),
        };
        if !self.shape.last().unwrap_or(&1).is_multiple_of(block_weights) {
            return Err("has rows that end inside a block");
        }
        // An empty dimension does not excuse the others: a row's size must be known too.
        let mut sizes = self.shape.iter().map(|&size| size.max(1));
        let blocks = sizes.try_fold(1, usize::checked_mul).map(|all| all.div_ceil(block_weights));
        let bytes = blocks.and_then(|blocks| blocks.checked_mul(block_bytes));
        let bytes = bytes.ok_or("has an impossibly large shape")?;
        Ok(Some(if self.shape.contains(&0) { 0 } else { bytes }))
    }
}

/// Formats disagree on where dimensions of one go, and they do not change the bytes.
pub(crate) fn same_shape(left: &[usize], right: &[usize]) -> bool {
    left.iter().filter(|&&size| size != 1).eq(right.iter().filter(|&&size| size != 1))
}

pub(crate) type Named<'a> = (&'a str, &'a Tensor);

/// A model's weight files and the tensors in them.
#[derive(Debug, Default)]
pub(crate) struct Tensors {
    pub files: Vec<PathBuf>,
    pub stamps: Vec<Stamp>,
    pub by_name: BTreeMap<Box<str>, Tensor>,
}

impl Tensors {
    pub fn named(&self, name: &str) -> Option<Named<'_>> {
        self.by_name.get_key_value(name).map(|(name, tensor)| (&**name, tensor))
    }

    /// Adds a file's tensors, whose offsets count from `data_start`.
    pub fn add_file(
        &mut self,
        path: &Path,
        stamp: Stamp,
        data_start: u64,
        mut tensors: Vec<(Box<str>, Tensor)>,
    ) -> Result<()> {
        let file_bytes = stamp.bytes;
        let damaged = |cause: String| Err(Error::damaged(path, cause));
        if self.by_name.len() + tensors.len() > MAXIMUM_TENSORS {
            let cause = format!("takes the model over the limit of {MAXIMUM_TENSORS} tensors");
            return Err(Error::unexpected(path, cause));
        }
        tensors.sort_unstable_by_key(|(_, tensor)| (tensor.extent.offset, tensor.extent.bytes));
        let mut previous_end = 0;
        for (name, mut tensor) in tensors {
            let start = data_start.saturating_add(tensor.extent.offset);
            let end = start.saturating_add(tensor.extent.bytes as u64);
            if end > file_bytes {
                return damaged(format!(
                    "is truncated: it has {file_bytes} bytes, but tensor `{name}` ends at {end}"
                ));
            }
            if start < previous_end {
                return damaged(format!("tensor `{name}` overlaps another"));
            }
            previous_end = end;
            tensor.extent.file = FileId(self.files.len() as u32);
            tensor.extent.offset = start;
            match self.by_name.entry(name) {
                Entry::Vacant(entry) => entry.insert(tensor),
                Entry::Occupied(entry) => {
                    return damaged(format!("tensor `{}` appears twice in the model", entry.key()));
                }
            };
        }
        self.files.push(path.to_owned());
        self.stamps.push(stamp);
        Ok(())
    }

    /// Keeps only the first so many files.
    pub fn truncate(&mut self, files: usize) {
        self.by_name.retain(|_, tensor| (tensor.extent.file.0 as usize) < files);
        self.files.truncate(files);
        self.stamps.truncate(files);
    }

    /// Calls each `NAME.weight_packed` of compressed-tensors `NAME.weight`, unless there is one.
    pub fn rename_packed(&mut self) {
        let packed = self.by_name.keys().filter(|name| name.ends_with(".weight_packed"));
        for name in packed.cloned().collect::<Vec<_>>() {
            let plain = name.trim_end_matches("_packed");
            if !self.by_name.contains_key(plain) {
                let tensor = self.by_name.remove(&name);
                self.by_name.extend(tensor.map(|tensor| (plain.into(), tensor)));
            }
        }
    }

    /// Makes one tensor `NAME` of each `NAME_blocks` and `NAME_scales`, which is how transformers
    /// stores MXFP4. Their shapes are `[.., blocks, 16]` and `[.., blocks]`.
    pub fn join_mxfp4(&mut self) -> Result<()> {
        let bytes = self.by_name.iter().filter(|(_, tensor)| tensor.is_bytes());
        let stems = bytes.filter_map(|(name, _)| name.strip_suffix("_blocks"));
        for stem in stems.map(Box::<str>::from).collect::<Vec<_>>() {
            let [quants, exponents] =
                ["blocks", "scales"].map(|part| self.by_name.remove(&*format!("{stem}_{part}")));
            let Some(quants) = quants else { continue };
            let joined = exponents.filter(Tensor::is_bytes).and_then(|exponents| {
                let mut shape = exponents.shape;
                (quants.shape.split_last()? == (&16, &*shape)).then_some(())?;
                *shape.last_mut()? = shape.last()?.checked_mul(32)?;
                let element = Element::Mxfp4 { exponents: exponents.extent };
                Some(Tensor { shape, element, extent: quants.extent })
            });
            let cause = match joined {
                Some(_) if self.by_name.contains_key(&stem) => {
                    format!("tensor `{stem}` appears twice in the model")
                }
                Some(tensor) => {
                    self.by_name.insert(stem, tensor);
                    continue;
                }
                None => format!("tensor `{stem}_blocks` has no `{stem}_scales` that fits it"),
            };
            return Err(Error::unexpected(&self.files[quants.extent.file.0 as usize], cause));
        }
        Ok(())
    }
}
