//! What a download consists of, as it is stored beside the files.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::listing::{Listing, RemoteFile, is_companion};
use crate::select::Selection;

#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    commit: String,
    pub entry: Option<String>,
    /// Each file's name and size in bytes.
    pub files: Vec<(String, u64)>,
    #[serde(default)]
    checksums: BTreeMap<String, String>,
    /// Whether its headers were known to run before it began.
    #[serde(default)]
    is_checked: bool,
}

impl Record {
    pub fn new(commit: &str, chosen: &Selection) -> Self {
        let checksum = |file: &&RemoteFile| Some((file.path.clone(), file.checksum()?.into()));
        Self {
            commit: commit.into(),
            entry: chosen.entry.clone(),
            files: chosen.files.iter().map(|file| (file.path.clone(), file.size_bytes)).collect(),
            checksums: chosen.files.iter().filter_map(checksum).collect(),
            is_checked: true,
        }
    }

    /// It replaces the last one in a single step.
    pub fn save(&self, path: &Path) -> Result<(), Error> {
        let draft = path.with_added_extension("draft");
        let text = serde_json::to_vec_pretty(self).map_err(io::Error::from);
        text.and_then(|text| fs::write(&draft, text))
            .and_then(|()| fs::rename(&draft, path))
            .map_err(Error::at(path))
    }

    /// Whether it names this very content.
    pub fn has(&self, file: &RemoteFile, commit: &str) -> bool {
        let recorded = self.checksums.get(&file.path);
        let is_same = recorded.is_some_and(|recorded| Some(&**recorded) == file.checksum());
        self.files.iter().any(|(name, _)| *name == file.path) && (is_same || self.commit == commit)
    }

    /// Its files, if they were checked at the commit of `listing`.
    pub fn checked(self, listing: &Listing) -> Option<Selection<'_>> {
        let listed =
            |(name, _): &(String, u64)| listing.files.iter().find(|file| file.path == *name);
        let files = self.files.iter().map(listed).collect::<Option<_>>()?;
        let selection = Selection { files, entry: self.entry, ..Selection::default() };
        (self.is_checked && self.commit == listing.commit).then_some(selection)
    }

    /// Takes over the projector or the draft head that `newer` has replaced, so that this
    /// quantization stays whole. It says whether there was one.
    pub fn adopt_companions(&mut self, newer: &Self) -> bool {
        let mut has_changed = false;
        for (name, size_bytes) in self.files.iter_mut().filter(|(name, _)| is_companion(name)) {
            let Some((_, new_bytes)) = newer.files.iter().find(|(other, _)| other == name) else {
                continue;
            };
            if (&*size_bytes, self.checksums.get(name)) != (new_bytes, newer.checksums.get(name)) {
                (*size_bytes, has_changed) = (*new_bytes, true);
                self.checksums.remove(name);
                // Its files are no longer all of one commit.
                self.commit.clear();
            }
        }
        has_changed
    }
}
