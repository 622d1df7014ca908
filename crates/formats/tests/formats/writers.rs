//! Writes model files whose data is a hole, so that they may have any size.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use serde_json::{Map, Value, json};
use spillway_formats::Encoding;

pub fn write_sparse(path: &Path, header: &[u8], data_bytes: u64) {
    let mut file = File::create(path).unwrap();
    file.write_all(header).unwrap();
    file.set_len(header.len() as u64 + data_bytes).unwrap();
}

#[allow(dead_code, reason = "not every crate that shares this file needs it")]
pub fn gguf_id(name: &str) -> u32 {
    Encoding::named(name).and_then(|encoding| encoding.format().gguf_id).expect(name)
}

pub fn gguf_string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

#[derive(Clone, Default)]
pub struct Gguf {
    keys: Vec<Vec<u8>>,
    tensors: Vec<Vec<u8>>,
    data_bytes: u64,
}

/// Takes one value of the type `kind` from the start of `rest`.
fn skip_value(rest: &mut &[u8], kind: u64) {
    let bytes = match kind {
        8 => take_number(rest, 8),
        9 => {
            let (kind, count) = (take_number(rest, 4), take_number(rest, 8));
            return (0..count).for_each(|_| skip_value(rest, kind));
        }
        0 | 1 | 7 => 1,
        2 | 3 => 2,
        4..=6 => 4,
        _ => 8,
    };
    *rest = &rest[bytes as usize..];
}

fn take_number(rest: &mut &[u8], bytes: usize) -> u64 {
    let digits = rest.split_off(..bytes).unwrap().iter().rev();
    digits.fold(0, |number, &byte| number << 8 | u64::from(byte))
}

#[allow(dead_code, reason = "the crates that share this file use different parts")]
impl Gguf {
    /// The keys of a file, without its tensors.
    pub fn keys_of(path: &Path) -> Self {
        let file = std::fs::read(path).unwrap();
        let mut rest = &file[16..];
        let keys = (0..take_number(&mut rest, 8)).map(|_| {
            let start = rest;
            skip_value(&mut rest, 8);
            let kind = take_number(&mut rest, 4);
            skip_value(&mut rest, kind);
            start[..start.len() - rest.len()].to_vec()
        });
        Self { keys: keys.collect(), ..Self::default() }
    }

    /// A file with these keys before its own, and one more that keeps its data aligned.
    pub fn added_to(self, path: &Path) -> Vec<u8> {
        let unpadded = self.clone().string("padding", "").keys.concat().len();
        let keys = self.string("padding", &" ".repeat(32 - unpadded % 32)).keys;
        let file = std::fs::read(path).unwrap();
        let count = take_number(&mut &file[16..], 8) + keys.len() as u64;
        [&file[..16], &count.to_le_bytes(), &keys.concat(), &file[24..]].concat()
    }

    pub fn without(mut self, key: &str) -> Self {
        self.keys.retain(|entry| !entry.starts_with(&gguf_string(key)));
        self
    }

    pub fn flag(self, key: &str, value: bool) -> Self {
        self.key(key, 7, &[value.into()])
    }

    pub fn key(mut self, key: &str, kind: u32, value: &[u8]) -> Self {
        self.keys.push([&gguf_string(key), &kind.to_le_bytes()[..], value].concat());
        self
    }

    pub fn integer(self, key: &str, value: u32) -> Self {
        self.key(key, 4, &value.to_le_bytes())
    }

    pub fn string(self, key: &str, value: &str) -> Self {
        self.key(key, 8, &gguf_string(value))
    }

    pub fn array(self, key: &str, kind: u32, count: u64, elements: &[u8]) -> Self {
        self.key(key, 9, &[&kind.to_le_bytes()[..], &count.to_le_bytes(), elements].concat())
    }

    /// `sizes` are in the file's order, the fastest first.
    pub fn tensor(mut self, name: &str, kind: u32, sizes: &[u64], bytes: u64) -> Self {
        let mut tensor = gguf_string(name);
        tensor.extend((sizes.len() as u32).to_le_bytes());
        tensor.extend(sizes.iter().flat_map(|size| size.to_le_bytes()));
        tensor.extend(kind.to_le_bytes());
        let offset = self.data_bytes.next_multiple_of(32);
        tensor.extend(offset.to_le_bytes());
        self.tensors.push(tensor);
        self.data_bytes = offset + bytes;
        self
    }

    pub fn write(&self, path: &Path) {
        let mut header = b"GGUF\x03\0\0\0".to_vec();
        header.extend((self.tensors.len() as u64).to_le_bytes());
        header.extend((self.keys.len() as u64).to_le_bytes());
        header.extend(self.keys.iter().chain(&self.tensors).flatten());
        header.resize(header.len().next_multiple_of(32), 0);
        write_sparse(path, &header, self.data_bytes);
    }
}

#[derive(Clone, Default)]
pub struct Safetensors {
    tensors: Map<String, Value>,
    data_bytes: u64,
}

impl Safetensors {
    pub fn tensor(mut self, name: &str, kind: &str, shape: &[u64], bytes: u64) -> Self {
        let offsets = [self.data_bytes, self.data_bytes + bytes];
        let entry = json!({"dtype": kind, "shape": shape, "data_offsets": offsets});
        self.tensors.insert(name.to_owned(), entry);
        self.data_bytes += bytes;
        self
    }

    pub fn write(&self, path: &Path) {
        write_safetensors(path, &serde_json::to_string(&self.tensors).unwrap(), self.data_bytes);
    }
}

/// The data starts at an odd offset.
pub fn write_safetensors(path: &Path, header: &str, data_bytes: u64) {
    let header = header.to_owned() + &" ".repeat(1 - header.len() % 2);
    write_sparse(
        path,
        &[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat(),
        data_bytes,
    );
}
