//! A model's tensors by name, whatever the format.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use crate::encoding::{AFFINE_BITS, AFFINE_GROUPS};
use crate::input::read_extent;
use crate::stored::{self, Cut, Fault, Stored};
use crate::tensor::{Element, Named, Tensor, Tensors, same_shape};
use crate::{
    Encoding, Error, Extent, Float, Folder, Matrix, Metadata, OllamaFiles, Result, Stamp,
    TensorScale, draft_heads, folder, gguf,
};

/// Only a few constants and norms are read here.
const MAXIMUM_VALUES: usize = 1 << 20;

/// What describes the model, besides its tensors.
#[derive(Debug)]
pub enum Source {
    Gguf(Metadata),
    Folder(Folder),
}

/// Where a tensor's little-endian integers lie.
#[derive(Clone, Copy, Debug)]
pub struct IntegerTable {
    pub extent: Extent,
    /// 4 or 8.
    pub entry_bytes: usize,
}

/// The headers of a model's files. Every tensor lies inside its file, apart from the others.
///
/// It keeps no file open. A GGUF's vocabulary is in here, so drop it once the model is loaded.
#[derive(Debug)]
pub struct Catalog {
    tensors: Tensors,
    source: Source,
    ollama: Option<OllamaFiles>,
}

impl Catalog {
    /// Opens a GGUF file, any shard of a split set, a folder that holds one such set, or a Hugging
    /// Face or MLX folder (which its `config.json` or a safetensors file may stand for), or the
    /// GGUF that one of Ollama's manifests lists.
    pub fn open(path: &Path) -> Result<Self> {
        let metadata = fs::metadata(path).map_err(|error| Error::io(path, &error))?;
        let ollama = if metadata.is_file() { OllamaFiles::listed_in(path)? } else { None };
        if ollama.as_ref().is_some_and(|files| files.has_adapter) {
            let fix = "Use the model that it was made from";
            return Err(Error::unsupported(path, "lists an adapter, which is not supported", fix));
        }
        let path = ollama.as_ref().map_or(path, |files| &files.model);
        let (tensors, source) = if metadata.is_dir() {
            folder::open(path)?
        } else if folder::is_member(path) {
            let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
            folder::open(parent.unwrap_or(Path::new(".")))?
        } else {
            let (tensors, metadata) = gguf::open(path)?;
            (tensors, Source::Gguf(metadata))
        };
        Ok(Self { tensors, source, ollama })
    }

    /// The files near a GGUF that are named as draft heads.
    pub fn draft_heads(&self) -> Vec<PathBuf> {
        match &self.source {
            Source::Gguf(metadata) => draft_heads::near(metadata.path()),
            Source::Folder(_) => Vec::new(),
        }
    }

    /// Adds the tensors of one of those, and takes them out again unless `check` accepts the whole.
    pub fn add_draft_head<E: From<Error>>(
        &mut self,
        path: &Path,
        check: impl FnOnce(&Self) -> Result<(), E>,
    ) -> Result<(), E> {
        let Source::Gguf(metadata) = &self.source else { return check(self) };
        let files = self.tensors.files.len();
        let added = draft_heads::add(path, metadata, &mut self.tensors);
        added
            .map_err(E::from)
            .and_then(|()| check(self))
            .inspect_err(|_| self.tensors.truncate(files))
    }

    /// The folder, or the first GGUF file.
    pub fn path(&self) -> &Path {
        match &self.source {
            Source::Gguf(metadata) => metadata.path(),
            Source::Folder(folder) => &folder.path,
        }
    }

    /// The weight files, indexed by [`crate::FileId`].
    pub fn files(&self) -> &[PathBuf] {
        &self.tensors.files
    }

    /// Each weight file as it was before its header was read.
    pub fn stamps(&self) -> &[Stamp] {
        &self.tensors.stamps
    }

    pub fn source(&self) -> &Source {
        &self.source
    }

    /// What the manifest lists, if the model was opened by one.
    pub fn ollama(&self) -> Option<&OllamaFiles> {
        self.ollama.as_ref()
    }

    /// Every tensor's name, in alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.by_name.keys().map(|name| &**name)
    }

    /// A tensor's shape as stored, the outermost dimension first.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.by_name.get(name).map(|tensor| &*tensor.shape)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.tensors.by_name.contains_key(name)
    }

    /// The tensor `name`, which must have `shape` (outermost first) but for dimensions of one.
    /// The last dimension gives the columns, and the others together give the rows.
    /// In a folder it comes with the scales and biases that lie beside it.
    pub fn matrix(&self, name: &str, shape: &[usize]) -> Result<Matrix> {
        Ok(self.matrices(name, shape, Cut { count: 1, parts: 1 })?[0])
    }

    /// The matrices of a stack, whose `shape` starts with their count, each cut into so many equal
    /// `parts`. Unlike slices of one matrix, they may have scales of their own.
    pub fn stack(&self, name: &str, shape: [usize; 3], parts: usize) -> Result<Vec<Matrix>> {
        assert!(shape[0] > 0 && parts > 0 && shape[1].is_multiple_of(parts));
        self.matrices(name, &shape, Cut { count: shape[0], parts })
    }

    fn matrices(&self, name: &str, shape: &[usize], cut: Cut) -> Result<Vec<Matrix>> {
        let blocks =
            if let Source::Folder(folder) = &self.source { &folder.blocks[..] } else { &[] };
        let weights = self.named(name)?;
        let matrices = self.stored(weights).matrices(shape, cut, blocks);
        matrices.map_err(|fault| self.explain(fault, weights, shape))
    }

    /// Multiplies `matrices`, which are the parts of `count` wholes, by the tensor `name`. It has one
    /// number for all of them, or for each whole.
    pub fn scale(&self, name: &str, matrices: &mut [Matrix], count: usize) -> Result<()> {
        let numbers = self.named(name)?;
        let scaled = stored::scale(numbers, TensorScale::Factor, matrices, count);
        scaled.map_err(|fault| self.explain(fault, numbers, &[count]))
    }

    /// The names of the tensors that are read for the matrix `name`, its own among them.
    pub fn parts_of<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        self.tensors.named(name).into_iter().flat_map(|weights| self.stored(weights).names())
    }

    /// The name and the place of an `f32` that the matrix `name` has beside its largest weights. The
    /// matrix is read rightly only if that is [`TensorScale::LARGEST_NVFP4`].
    pub fn denominator(&self, name: &str) -> Option<(&str, Extent)> {
        let (name, tensor) = self.stored(self.tensors.named(name)?).denominator?;
        Some((name, tensor.extent))
    }

    fn stored<'a>(&'a self, weights: Named<'a>) -> Stored<'a> {
        Stored::gather(&self.tensors, weights, matches!(self.source, Source::Folder(_)))
    }

    /// Reads the tensor `name`, which must be `count` integers.
    pub fn integers(&self, name: &str, count: usize) -> Result<Vec<i64>> {
        let tensor = self.tensor(name)?;
        if count > MAXIMUM_VALUES || !same_shape(&tensor.shape, &[count]) {
            return Err(self.wrong_shape(name, tensor, &[count.min(MAXIMUM_VALUES)]));
        }
        let file = self.file_of(tensor);
        let integers = match tensor.element {
            Element::Integer(scalar) => scalar.integers(&self.read(tensor.extent)?),
            _ => None,
        };
        integers
            .ok_or_else(|| Error::unexpected(file, format!("tensor `{name}` must hold integers")))
    }

    /// The tensor `name`, which must be integers of this `shape`. It is not read.
    pub fn integer_table(&self, name: &str, shape: &[usize]) -> Result<IntegerTable> {
        let tensor = self.tensor(name)?;
        match tensor.element {
            _ if !same_shape(&tensor.shape, shape) => Err(self.wrong_shape(name, tensor, shape)),
            Element::Integer(scalar) if scalar.bytes() >= 4 => {
                Ok(IntegerTable { extent: tensor.extent, entry_bytes: scalar.bytes() })
            }
            _ => {
                let cause = format!("tensor `{name}` must hold integers of 32 or 64 bits");
                Err(Error::unexpected(self.file_of(tensor), cause))
            }
        }
    }

    /// Reads the tensor `name`, which must be a vector.
    pub fn floats(&self, name: &str) -> Result<Vec<f32>> {
        let count = self.tensor(name)?.shape.last().map_or(1, |&count| count.min(MAXIMUM_VALUES));
        let (matrix, mut floats) = (self.matrix(name, &[count])?, vec![0.0; count]);
        let read = |plane: Extent| if plane.bytes > 0 { self.read(plane) } else { Ok(Vec::new()) };
        let [quants, scales, biases] = matrix.planes.map(read);
        matrix.dequantize([&quants?, &scales?, &biases?], &mut floats);
        Ok(floats)
    }

    fn read(&self, extent: Extent) -> Result<Vec<u8>> {
        let file = extent.file.0 as usize;
        read_extent(&self.files()[file], self.stamps()[file], extent)
    }

    fn named(&self, name: &str) -> Result<Named<'_>> {
        self.tensors.named(name).ok_or_else(|| self.missing(name))
    }

    fn tensor(&self, name: &str) -> Result<&Tensor> {
        Ok(self.named(name)?.1)
    }

    fn explain(&self, fault: Fault, (name, tensor): Named, shape: &[usize]) -> Error {
        match fault {
            Fault::Shape => self.wrong_shape(name, tensor, shape),
            Fault::Missing(other) => self.missing(&other),
            Fault::Unfit((other, scales)) => {
                let cause = format!(
                    "tensor `{other}`, of shape {:?}, has a shape or a type that does not fit its weights",
                    scales.shape
                );
                Error::unexpected(self.file_of(scales), cause)
            }
            Fault::Unsupported(kind) => self.unsupported(name, tensor, kind),
        }
    }

    fn missing(&self, name: &str) -> Error {
        Error::unexpected(self.path(), format_args!("has no tensor `{name}`"))
    }

    fn file_of(&self, tensor: &Tensor) -> &Path {
        &self.files()[tensor.extent.file.0 as usize]
    }

    fn wrong_shape(&self, name: &str, tensor: &Tensor, expected: &[usize]) -> Error {
        let found = &tensor.shape;
        let cause =
            format!("tensor `{name}` has shape {found:?}, but the model needs {expected:?}");
        Error::unexpected(self.file_of(tensor), cause)
    }

    fn unsupported(&self, name: &str, tensor: &Tensor, kind: impl Display) -> Error {
        let fix = match self.source {
            Source::Gguf(_) => {
                let encodings = listed(Encoding::in_gguf());
                format!("Use a quantization made only of {encodings}")
            }
            Source::Folder(_) => {
                let floats = listed(Float::ALL.map(Encoding::Float));
                let (bits, groups) = (listed(AFFINE_BITS), listed(AFFINE_GROUPS));
                format!(
                    "Use {floats} weights, scaled E4M3 FP8, MXFP8, MXFP4, NVFP4, or MLX of {bits} bits in groups of {groups}"
                )
            }
        };
        let cause = format!("tensor `{name}` is stored as {kind}, which is not supported");
        Error::unsupported(self.file_of(tensor), cause, &fix)
    }
}

/// Such as "32, 64 or 128".
fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    let last = items.pop().unwrap_or_default();
    format!("{} or {last}", items.join(", "))
}
