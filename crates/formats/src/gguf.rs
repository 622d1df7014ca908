//! GGUF files and split sets.
//!
//! A header is the magic, a version, two counts, the metadata and the tensors' descriptions.
//! The data follows at the next multiple of the alignment.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{BufReader, Read};
use std::ops::Range;
use std::path::Path;

use crate::encoding::OTHER_GGUF_TYPES;
use crate::input::Input;
use crate::metadata::{Scalar, Value};
use crate::shards::{self, ShardName};
use crate::tensor::{
    Element, MAXIMUM_DIMENSIONS, MAXIMUM_HEADER_BYTES, MAXIMUM_NAME_BYTES, MAXIMUM_TENSORS, Tensor,
    Tensors,
};
use crate::{Encoding, Error, Extent, Metadata, Reach, Result, Stamp, Strings};

/// Real files have under a hundred keys.
const MAXIMUM_KEYS: usize = 10_000;
/// The longest real arrays are merge lists of about 500,000.
const MAXIMUM_ARRAY_LENGTH: usize = 1 << 22;
/// The longest real string is a whole `tokenizer.json`.
const MAXIMUM_STRING_BYTES: usize = 1 << 26;
const DEFAULT_ALIGNMENT: u64 = 32;
const STRING_TYPE: u32 = 8;
const ARRAY_TYPE: u32 = 9;
const VOCABULARY_KEYS: [&str; 2] = ["tokenizer.ggml.tokens", "tokenizer.ggml.merges"];

/// Opens a file, or the split set that it belongs to.
pub(crate) fn open(path: &Path) -> Result<(Tensors, Metadata)> {
    let mut tensors = Tensors::default();
    let given = Header::read(path)?;
    let count = given.metadata.integer("split.count").unwrap_or(1);
    if count <= 1 {
        let metadata = given.add_to(&mut tensors)?;
        return Ok((tensors, metadata));
    }

    let name = path.file_name().and_then(|name| ShardName::parse(name.to_str()?));
    let Some(name) = name.filter(|name| name.count as u64 == count) else {
        let cause = format!("is one of {count} shards, but its name does not lead to the others");
        let fix = format!("Name the shards like model-00001-of-{count:05}.gguf");
        return Err(Error::unsupported(path, cause, &fix));
    };
    let paths = shards::locate(path.parent().unwrap_or(path), &name.all())?;
    let mut given = Some(given);
    let mut add_shard = |index: usize| {
        let header = given.take_if(|_| index + 1 == name.number);
        let header = header.map_or_else(|| Header::read(&paths[index]), Ok)?;
        let place = ["split.no", "split.count"].map(|key| header.metadata.integer(key));
        if place != [Some(index as u64), Some(count)] {
            let cause = format!("is not shard {} of {count}, as its name says", index + 1);
            return Err(Error::damaged(&paths[index], cause));
        }
        header.add_to(&mut tensors)
    };
    let metadata = add_shard(0)?;
    for index in 1..paths.len() {
        add_shard(index)?;
    }
    let found = tensors.by_name.len() as u64;
    match metadata.integer("split.tensors.count") {
        Some(expected) if expected != found => {
            let cause = format!("its shards should hold {expected} tensors, but hold {found}");
            Err(Error::damaged(&paths[0], cause))
        }
        _ => Ok((tensors, metadata)),
    }
}

pub(crate) fn reach(path: &Path) -> Result<Reach> {
    let mut reader = Reader::open(path)?;
    let _ = Header::parse(&mut reader);
    Ok(Reach { bytes: reader.position, vocabulary: reader.vocabulary })
}

pub(crate) struct Header {
    pub metadata: Metadata,
    pub tensors: Vec<(Box<str>, Tensor)>,
    data_start: u64,
    stamp: Stamp,
}

impl Header {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&mut Reader::open(path)?)
    }

    fn parse(reader: &mut Reader) -> Result<Self> {
        let (path, stamp) = (reader.path, reader.input.get_ref().stamp);
        let _magic = reader.u32()?;
        let version = reader.u32()?;
        if !(2..=3).contains(&version) {
            let cause = if (1..=3).contains(&version.swap_bytes()) {
                "is a big-endian GGUF".to_owned()
            } else {
                format!("has GGUF version {version}")
            };
            return Err(Error::unsupported(path, cause, "Use a little-endian version 2 or 3 file"));
        }
        let tensor_count = reader.count("tensors", MAXIMUM_TENSORS, 24)?;
        let key_count = reader.count("metadata keys", MAXIMUM_KEYS, 13)?;

        let mut metadata = Metadata { path: path.to_owned(), values: BTreeMap::new() };
        for _ in 0..key_count {
            let (start, key) = (reader.position, reader.name()?);
            if metadata.contains(&key) {
                return Err(reader.damaged(format_args!("key `{key}` appears twice")));
            }
            let value = reader.value(&key)?;
            if VOCABULARY_KEYS.contains(&&*key) {
                let first = reader.vocabulary.as_ref().map_or(start, |earlier| earlier.start);
                reader.vocabulary = Some(first..reader.position);
            }
            metadata.values.insert(key, value);
        }
        let alignment = match metadata.integer("general.alignment") {
            None if !metadata.contains("general.alignment") => DEFAULT_ALIGNMENT,
            Some(alignment) if alignment.is_power_of_two() => alignment,
            _ => return Err(reader.damaged("`general.alignment` is not a power of two")),
        };
        let tensors = (0..tensor_count).map(|_| reader.tensor(alignment)).collect::<Result<_>>()?;
        let data_start = reader.position.next_multiple_of(alignment);
        Ok(Self { metadata, tensors, data_start, stamp })
    }

    pub fn add_to(self, tensors: &mut Tensors) -> Result<Metadata> {
        tensors.add_file(&self.metadata.path, self.stamp, self.data_start, self.tensors)?;
        Ok(self.metadata)
    }
}

struct Reader<'a> {
    path: &'a Path,
    input: BufReader<Input>,
    position: u64,
    file_bytes: u64,
    vocabulary: Option<Range<u64>>,
}

impl<'a> Reader<'a> {
    fn open(path: &'a Path) -> Result<Self> {
        let (input, start) = Input::open_weights(path)?;
        if !start.starts_with(b"GGUF") {
            let fix = "Give a .gguf file, or a folder with config.json and safetensors files";
            return Err(Error::new(crate::ErrorKind::Damaged, path, "is not a GGUF file", fix));
        }
        let (file_bytes, input) = (input.stamp.bytes, BufReader::with_capacity(1 << 18, input));
        Ok(Self { path, input, position: 0, file_bytes, vocabulary: None })
    }

    fn damaged(&self, cause: impl Display) -> Error {
        Error::damaged(self.path, cause)
    }

    /// Checks that the header can have `bytes` more, before anything is allocated for them.
    fn expect(&self, bytes: u64) -> Result<()> {
        if self.position + bytes > self.file_bytes {
            let length = self.file_bytes;
            Err(self.damaged(format_args!("is truncated: it ends in its header, at byte {length}")))
        } else if self.position + bytes > MAXIMUM_HEADER_BYTES {
            Err(self.damaged(format_args!("has a header of over {MAXIMUM_HEADER_BYTES} bytes")))
        } else {
            Ok(())
        }
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.expect(bytes.len() as u64)?;
        self.position += bytes.len() as u64;
        self.input.read_exact(bytes).map_err(|error| Error::io(self.path, &error))
    }

    fn u32(&mut self) -> Result<u32> {
        let mut bytes = [0; 4];
        self.fill(&mut bytes).map(|()| u32::from_le_bytes(bytes))
    }

    fn u64(&mut self) -> Result<u64> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes).map(|()| u64::from_le_bytes(bytes))
    }

    /// A count of things that each take at least `least_bytes` of the header.
    fn count(&mut self, things: &str, limit: usize, least_bytes: usize) -> Result<usize> {
        let count = self.u64()?;
        if count > limit as u64 {
            return Err(self.damaged(format_args!("claims {count} {things}; the limit is {limit}")));
        }
        self.expect(count * least_bytes as u64)?;
        Ok(count as usize)
    }

    fn string<'b>(&mut self, limit_bytes: usize, buffer: &'b mut Vec<u8>) -> Result<&'b str> {
        buffer.resize(self.count("bytes in a string", limit_bytes, 1)?, 0);
        let start = self.position;
        self.fill(buffer)?;
        str::from_utf8(buffer)
            .map_err(|_| self.damaged(format_args!("the string at byte {start} is not UTF-8")))
    }

    fn name(&mut self) -> Result<String> {
        self.string(MAXIMUM_NAME_BYTES, &mut Vec::new()).map(str::to_owned)
    }

    fn value(&mut self, key: &str) -> Result<Value> {
        match self.u32()? {
            STRING_TYPE => {
                Ok(Value::String(self.string(MAXIMUM_STRING_BYTES, &mut Vec::new())?.to_owned()))
            }
            ARRAY_TYPE => self.array(key),
            code => {
                let (scalar, mut bytes) = (self.scalar(key, code)?, [0; 8]);
                self.fill(&mut bytes[..scalar.bytes()])?;
                Ok(Value::Scalar(scalar, bytes))
            }
        }
    }

    fn array(&mut self, key: &str) -> Result<Value> {
        match self.u32()? {
            STRING_TYPE => {
                let (mut strings, mut buffer) = (Strings::default(), Vec::new());
                for _ in 0..self.count("strings in an array", MAXIMUM_ARRAY_LENGTH, 8)? {
                    strings.push(self.string(MAXIMUM_STRING_BYTES, &mut buffer)?);
                }
                strings.shrink_to_fit();
                Ok(Value::Strings(strings))
            }
            // llama.cpp refuses these too, so no model has them.
            ARRAY_TYPE => {
                Err(Error::unexpected(self.path, format!("key `{key}` holds nested arrays")))
            }
            code => {
                let scalar = self.scalar(key, code)?;
                let count =
                    self.count("values in an array", MAXIMUM_ARRAY_LENGTH, scalar.bytes())?;
                let mut bytes = vec![0; count * scalar.bytes()];
                self.fill(&mut bytes)?;
                Ok(Value::Scalars(scalar, bytes))
            }
        }
    }

    fn scalar(&self, key: &str, code: u32) -> Result<Scalar> {
        Ok(match code {
            0 => Scalar::Unsigned(1),
            1 => Scalar::Signed(1),
            2 => Scalar::Unsigned(2),
            3 => Scalar::Signed(2),
            4 => Scalar::Unsigned(4),
            5 => Scalar::Signed(4),
            6 => Scalar::Float(4),
            7 => Scalar::Boolean,
            10 => Scalar::Unsigned(8),
            11 => Scalar::Signed(8),
            12 => Scalar::Float(8),
            _ => return Err(self.damaged(format_args!("key `{key}` has unknown type {code}"))),
        })
    }

    fn tensor(&mut self, alignment: u64) -> Result<(Box<str>, Tensor)> {
        let name = self.name()?;
        let path = self.path;
        let damaged = |fault: &str| Error::damaged(path, format_args!("tensor `{name}` {fault}"));
        let dimensions = self.u32()? as usize;
        if dimensions > MAXIMUM_DIMENSIONS {
            return Err(damaged(&format!("claims {dimensions} dimensions")));
        }
        let mut shape = vec![0; dimensions];
        for size in shape.iter_mut().rev() {
            *size = self.u64()?.try_into().unwrap_or(usize::MAX);
        }
        let element = element(self.u32()?);
        let extent = Extent { offset: self.u64()?, ..Extent::default() };
        if !extent.offset.is_multiple_of(alignment) {
            return Err(damaged("is not aligned"));
        }
        let mut tensor = Tensor { shape: shape.into(), element, extent };
        tensor.extent.bytes = tensor.shape_bytes().map_err(damaged)?.unwrap_or(0);
        Ok((name.into(), tensor))
    }
}

fn element(id: u32) -> Element {
    if let Some(encoding) = Encoding::all().find(|known| known.format().gguf_id == Some(id)) {
        return Element::Encoded(encoding);
    }
    match (id, OTHER_GGUF_TYPES.iter().find(|other| other.0 == id)) {
        (26, _) => Element::Integer(Scalar::Signed(4)),
        (27, _) => Element::Integer(Scalar::Signed(8)),
        (_, Some(&(_, name))) => Element::Unsupported(name.into()),
        (_, None) => Element::Unsupported(format!("GGML type {id}").into()),
    }
}
