//! One safetensors file: a length, a JSON header of that length, then the data.

use std::fmt;
use std::io::{BufReader, Read};
use std::path::Path;

use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};

use crate::input::Input;
use crate::metadata::Scalar;
use crate::tensor::{
    Element, MAXIMUM_DIMENSIONS, MAXIMUM_HEADER_BYTES, MAXIMUM_NAME_BYTES, MAXIMUM_TENSORS, Tensor,
    Tensors,
};
use crate::{Encoding, Error, Extent, Reach, Result};

const LENGTH_BYTES: u64 = 8;

pub(crate) fn reach(path: &Path) -> Result<Reach> {
    let (_, start) = Input::open_weights(path)?;
    let length = start.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
    let length = length.filter(|&length| length <= MAXIMUM_HEADER_BYTES).unwrap_or(0);
    Ok(Reach { bytes: LENGTH_BYTES + length, vocabulary: None })
}

/// Adds a file to `tensors`, and says whether MLX wrote it.
pub(crate) fn add_file(path: &Path, tensors: &mut Tensors) -> Result<bool> {
    let (mut input, start) = Input::open_weights(path)?;
    let (stamp, file_bytes) = (input.stamp, input.stamp.bytes);
    if start.get(LENGTH_BYTES as usize) != Some(&b'{') {
        return Err(Error::damaged(path, "is not a safetensors file"));
    }
    let mut length = [0; LENGTH_BYTES as usize];
    input.read_exact(&mut length).map_err(|error| Error::io(path, &error))?;
    let length = u64::from_le_bytes(length);
    if length > MAXIMUM_HEADER_BYTES {
        let cause =
            format!("claims a header of {length} bytes; the limit is {MAXIMUM_HEADER_BYTES}");
        return Err(Error::damaged(path, cause));
    }
    if LENGTH_BYTES + length > file_bytes {
        let cause = format!("is truncated: it ends in its header, at byte {file_bytes}");
        return Err(Error::damaged(path, cause));
    }
    let reader = BufReader::with_capacity(1 << 18, input.take(length));
    let header: Header = serde_json::from_reader(reader).map_err(|error| {
        if error.is_io() {
            Error::io(path, &error.into())
        } else {
            Error::damaged(path, format_args!("has a corrupt header: {error}"))
        }
    })?;
    tensors.add_file(path, stamp, LENGTH_BYTES + length, header.tensors)?;
    Ok(header.mlx)
}

/// Read entry by entry, since a JSON tree would take many times the memory and hide duplicates.
#[derive(Default)]
struct Header {
    tensors: Vec<(Box<str>, Tensor)>,
    mlx: bool,
}

impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("tensors by name")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<Box<str>>()? {
            if &*name == "__metadata__" {
                let notes: Option<Notes> = map.next_value()?;
                self.mlx = notes.and_then(|notes| notes.format).is_some_and(|name| name == "mlx");
            } else if name.len() > MAXIMUM_NAME_BYTES {
                return Err(de::Error::custom(format!(
                    "a name of over {MAXIMUM_NAME_BYTES} bytes"
                )));
            } else if self.tensors.len() == MAXIMUM_TENSORS {
                return Err(de::Error::custom(format!("over {MAXIMUM_TENSORS} tensors")));
            } else {
                let tensor = map.next_value::<Entry>()?.tensor();
                let tensor = tensor
                    .map_err(|fault| de::Error::custom(format!("tensor `{name}` {fault}")))?;
                self.tensors.push((name, tensor));
            }
        }
        Ok(self)
    }
}

#[derive(Deserialize)]
struct Notes {
    format: Option<String>,
}

#[derive(Deserialize)]
struct Entry {
    dtype: Box<str>,
    shape: Shape,
    data_offsets: (usize, usize),
}

impl Entry {
    fn tensor(self) -> Result<Tensor, &'static str> {
        let element = match &*self.dtype {
            "U32" => Element::Packed,
            "U8" | "F8_E8M0" => Element::Integer(Scalar::Unsigned(1)),
            "I8" => Element::Integer(Scalar::Signed(1)),
            "I32" => Element::Integer(Scalar::Signed(4)),
            "I64" => Element::Integer(Scalar::Signed(8)),
            name => match Encoding::named(name) {
                Some(float) if float.is_float() => Element::Encoded(float),
                _ => Element::Unsupported(self.dtype),
            },
        };
        let (start, end) = self.data_offsets;
        let bytes = end.checked_sub(start).ok_or("ends before it starts")?;
        let extent = Extent { offset: start as u64, bytes, ..Extent::default() };
        let tensor = Tensor { shape: self.shape.0.into(), element, extent };
        match tensor.shape_bytes()? {
            Some(expected) if expected != bytes => Err("has a size that does not fit its shape"),
            _ => Ok(tensor),
        }
    }
}

struct Shape(Vec<usize>);

impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Shape {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a shape")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut sizes: A) -> Result<Self, A::Error> {
        while let Some(size) = sizes.next_element()? {
            if self.0.len() == MAXIMUM_DIMENSIONS {
                return Err(de::Error::custom(format!("over {MAXIMUM_DIMENSIONS} dimensions")));
            }
            self.0.push(size);
        }
        Ok(self)
    }
}
