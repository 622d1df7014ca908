//! Sets of files named like `model-00002-of-00005.gguf`.

use std::path::{Path, PathBuf};

use crate::tensor::MAXIMUM_FILES;
use crate::{Error, ErrorKind, Result};

/// The parts of one shard's file name.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ShardName<'a> {
    stem: &'a str,
    extension: &'a str,
    /// Counted from one.
    pub number: usize,
    pub count: usize,
}

impl<'a> ShardName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (rest, extension) = name.rsplit_once('.')?;
        let (rest, count) = rest.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let shard =
            Self { stem, extension, number: number.parse().ok()?, count: count.parse().ok()? };
        let in_range = (1..=shard.count).contains(&shard.number) && shard.count <= MAXIMUM_FILES;
        (in_range && shard.sibling(shard.number) == name).then_some(shard)
    }

    pub fn sibling(&self, number: usize) -> String {
        format!("{}-{number:05}-of-{:05}.{}", self.stem, self.count, self.extension)
    }

    pub fn all(&self) -> Vec<String> {
        (1..=self.count).map(|number| self.sibling(number)).collect()
    }
}

/// The paths of a set's files, all of which exist.
pub(crate) fn locate(folder: &Path, names: &[String]) -> Result<Vec<PathBuf>> {
    let paths: Vec<_> = names.iter().map(|name| folder.join(name)).collect();
    let mut missing = paths.iter().filter(|path| matches!(path.try_exists(), Ok(false)));
    match missing.next() {
        None => Ok(paths),
        Some(path) => {
            let found = paths.len() - 1 - missing.count();
            let cause = format!("this shard is missing ({found} of {} are there)", paths.len());
            let fix = "Download every shard into the same folder";
            Err(Error::new(ErrorKind::Missing, path, cause, fix))
        }
    }
}
