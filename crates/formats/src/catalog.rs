//! A model's tensors by name, whatever the format.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use crate::encoding::{AFFINE_BITS, AFFINE_GROUPS};
use crate::input::read_extent;
use crate::tensor::{Element, Tensor, Tensors};
use crate::{
    Encoding, Error, Extent, Float, Folder, Matrix, Metadata, OllamaFiles, Result, Stamp,
    draft_heads, folder, gguf,
};

/// Only a few constants and norms are read here.
const MAXIMUM_VALUES: usize = 1 << 20;

/// What describes the model, besides its tensors.
#[derive(Debug)]
pub enum Source {
    Gguf(Metadata),
    Folder(Folder),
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
    /// An MLX `.weight` comes with its `.scales` and `.biases`.
    pub fn matrix(&self, name: &str, shape: &[usize]) -> Result<Matrix> {
        let (tensor, none) = (self.tensor(name)?, Extent::default());
        let (&columns, outer) = shape.split_last().unwrap_or((&1, &[]));
        let (encoding, planes) = match &tensor.element {
            Element::Encoded(encoding) => (*encoding, [tensor.extent, none, none]),
            Element::Mxfp4 { exponents } => {
                (Encoding::Mxfp4Planar, [tensor.extent, *exponents, none])
            }
            Element::Packed => self.packed(name, tensor, shape)?,
            Element::Integer(_) => return Err(self.unsupported(name, tensor, "plain integers")),
            Element::Unsupported(kind) => return Err(self.unsupported(name, tensor, kind)),
        };
        let fits = matches!(tensor.element, Element::Packed) || same_shape(&tensor.shape, shape);
        if !fits || !columns.is_multiple_of(encoding.block_weights()) {
            return Err(self.wrong_shape(name, tensor, shape));
        }
        Ok(Matrix { rows: outer.iter().product(), columns, encoding, planes, scale: None })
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

    /// Reads the tensor `name`, which must be a vector.
    pub fn floats(&self, name: &str) -> Result<Vec<f32>> {
        let count = self.tensor(name)?.shape.last().map_or(1, |&count| count.min(MAXIMUM_VALUES));
        let (matrix, mut floats) = (self.matrix(name, &[count])?, vec![0.0; count]);
        let read = |plane: Extent| if plane.bytes > 0 { self.read(plane) } else { Ok(Vec::new()) };
        let [quants, scales, biases] = matrix.planes.map(read);
        matrix.dequantize([&quants?, &scales?, &biases?], &mut floats);
        Ok(floats)
    }

    /// Whether `name` is the scales or biases of an MLX matrix, and if so that matrix's name.
    pub fn owner(&self, name: &str) -> Option<String> {
        let (stem, part @ ("scales" | "biases")) = name.rsplit_once('.')? else { return None };
        let (weight, scales) =
            (format!("{stem}.weight"), self.tensor(&format!("{stem}.scales")).ok()?);
        let is_packed = matches!(self.tensor(&weight).ok()?.element, Element::Packed);
        (is_packed && (part == "scales" || !scales.is_bytes())).then_some(weight)
    }

    /// The bits and the group size follow from the shapes, as they do in mlx-lm. The keys of the
    /// configuration's own list do not always match the tensors' names.
    fn packed(
        &self,
        name: &str,
        quants: &Tensor,
        shape: &[usize],
    ) -> Result<(Encoding, [Extent; 3])> {
        let Some(stem) = name.strip_suffix(".weight") else {
            return Err(self.unsupported(name, quants, "U32"));
        };
        let scales = self.tensor(&format!("{stem}.scales"))?;
        let sizes = || {
            let (&columns, outer) = shape.split_last()?;
            let row_length = |tensor: &Tensor| {
                let (&length, stored_outer) = tensor.shape.split_last()?;
                same_shape(stored_outer, outer).then_some(length)
            };
            let exact =
                |total: usize, parts| total.checked_div(parts).filter(|n| n * parts == total);
            let bits = exact(row_length(quants)?.checked_mul(32)?, columns)?;
            let group = exact(columns, row_length(scales)?)?;
            Some((bits, group))
        };
        let Some((bits @ 1..=8, group)) = sizes() else {
            return Err(self.wrong_shape(name, quants, shape));
        };
        let unsupported =
            || self.unsupported(name, quants, format!("MLX {bits}-bit in groups of {group}"));
        if scales.is_bytes() {
            let planes = [quants.extent, scales.extent, Extent::default()];
            let mxfp4 = (bits, group) == (4, 32);
            return mxfp4.then_some((Encoding::Mxfp4Planar, planes)).ok_or_else(unsupported);
        }
        let biases = self.tensor(&format!("{stem}.biases"))?;
        let float = match (&scales.element, &biases.element) {
            (Element::Encoded(Encoding::Float(float)), Element::Encoded(other))
                if *other == Encoding::Float(*float) =>
            {
                *float
            }
            _ => return Err(self.unsupported(name, quants, "MLX with scales of an unusual type")),
        };
        if scales.shape != biases.shape {
            return Err(self.wrong_shape(name, quants, shape));
        }
        let bits = AFFINE_BITS.into_iter().find(|&known| usize::from(known) == bits);
        let group = AFFINE_GROUPS.into_iter().find(|&known| usize::from(known) == group);
        let (bits, group) = bits.zip(group).ok_or_else(unsupported)?;
        Ok((Encoding::Affine { bits, group, float }, [quants.extent, scales.extent, biases.extent]))
    }

    fn read(&self, extent: Extent) -> Result<Vec<u8>> {
        let file = extent.file.0 as usize;
        read_extent(&self.files()[file], self.stamps()[file], extent)
    }

    fn tensor(&self, name: &str) -> Result<&Tensor> {
        let missing = || Error::unexpected(self.path(), format_args!("has no tensor `{name}`"));
        self.tensors.by_name.get(name).ok_or_else(missing)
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
                format!("Use {floats} weights, MXFP4, or MLX of {bits} bits in groups of {groups}")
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

/// Formats disagree on where dimensions of one go, and they do not change the bytes.
fn same_shape(left: &[usize], right: &[usize]) -> bool {
    left.iter().filter(|&&size| size != 1).eq(right.iter().filter(|&&size| size != 1))
}
