//! `model.safetensors.index.json`, which names the shard of each tensor.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Component, Path};

use serde::Deserialize;
use serde::de::{self, Deserializer, IgnoredAny, MapAccess, Visitor};

use crate::tensor::MAXIMUM_FILES;
use crate::{Error, Result, read_text};

/// The largest published indexes have about 15 MB.
const MAXIMUM_INDEX_BYTES: usize = 64 << 20;

/// The shards that an index names, in order. Their own headers say what is in them.
pub(crate) fn shard_names(path: &Path) -> Result<Vec<String>> {
    let index: Index = serde_json::from_str(&read_text(path, MAXIMUM_INDEX_BYTES)?)
        .map_err(|error| Error::damaged(path, format_args!("is not a valid index: {error}")))?;
    let names = index.weight_map.0;
    if names.is_empty() {
        return Err(Error::unexpected(path, "names no shards"));
    }
    // Only the name is judged: a shard may be a link to elsewhere, as in the Hugging Face cache.
    let stays_inside = |name: &str| {
        let mut parts = Path::new(name).components();
        !name.is_empty() && parts.all(|part| matches!(part, Component::Normal(_)))
    };
    match names.iter().find(|name| !stays_inside(name)) {
        Some(name) => {
            Err(Error::unexpected(path, format_args!("names a shard outside its folder, `{name}`")))
        }
        None => Ok(names.into_iter().collect()),
    }
}

#[derive(Deserialize)]
struct Index {
    weight_map: Shards,
}

/// The distinct values of the weight map.
struct Shards(BTreeSet<String>);

impl<'de> Deserialize<'de> for Shards {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(BTreeSet::new()))
    }
}

impl<'de> Visitor<'de> for Shards {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("file names by tensor")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((IgnoredAny, name)) = map.next_entry()? {
            self.0.insert(name);
            if self.0.len() > MAXIMUM_FILES {
                return Err(de::Error::custom(format!("over {MAXIMUM_FILES} shards")));
            }
        }
        Ok(self)
    }
}
