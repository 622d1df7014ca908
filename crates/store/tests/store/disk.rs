//! Two files of random bytes, with experts laid awkwardly across them.

use std::path::PathBuf;
use std::sync::Arc;

use spillway_formats::{Extent, FileId};
use spillway_store::{Access, ExpertId, FileSet, Files, Layout, PARTS, Store};
use tempfile::TempDir;

pub const LAYERS: usize = 3;
pub const EXPERTS: usize = 12;

pub struct Disk {
    pub folder: TempDir,
    pub contents: [Vec<u8>; 2],
    experts: Vec<Vec<[Extent; PARTS]>>,
}

impl Disk {
    /// Parts have odd sizes that differ by layer; some touch, some are empty, and the last of each
    /// file ends in its last partial block.
    pub fn new() -> Self {
        let mut random = fastrand::Rng::with_seed(5);
        let mut contents = [Vec::new(), Vec::new()];
        let mut part = |layer: usize, number: usize| {
            let file = random.usize(..2);
            let gap = if random.bool() { 0 } else { random.usize(..9000) };
            let bytes = if number % 4 == 3 { 0 } else { 1 + 2500 * layer + 77 * number };
            let offset = (contents[file].len() + gap) as u64;
            contents[file].extend((0..gap + bytes).map(|_| random.u8(..)));
            Extent { file: FileId(file as u32), offset, bytes }
        };
        let experts = (0..LAYERS)
            .map(|layer| {
                (0..EXPERTS).map(|_| std::array::from_fn(|number| part(layer, number))).collect()
            })
            .collect();
        // Beside the build, since the system's own folder is often in memory.
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let disk = Self { folder, contents, experts };
        disk.write();
        disk
    }

    pub fn paths(&self) -> [PathBuf; 2] {
        ["first", "second é"].map(|name| self.folder.path().join(name))
    }

    pub fn write(&self) {
        self.paths()
            .iter()
            .zip(&self.contents)
            .for_each(|(path, bytes)| std::fs::write(path, bytes).unwrap());
    }

    pub fn open(&self, access: Access) -> Arc<FileSet> {
        FileSet::open(&self.paths(), access).unwrap()
    }

    pub fn store(&self, access: Access, slots: usize) -> Store {
        self.store_on(Files::new(self.open(access)).unwrap(), slots)
    }

    pub fn store_on(&self, files: Files, slots: usize) -> Store {
        let layout = Layout::new(self.experts.clone());
        let mut store = Store::new(&Arc::new(files), layout, 3, LAYERS * EXPERTS).unwrap();
        store.resize(slots).unwrap();
        store
    }

    pub fn bytes(&self, layer: usize, expert: ExpertId) -> Vec<u8> {
        let parts = self.experts[layer][usize::from(expert)].iter();
        parts
            .flat_map(|part| {
                &self.contents[part.file.0 as usize][part.offset as usize..][..part.bytes]
            })
            .copied()
            .collect()
    }
}

/// `count` different experts.
pub fn picks(random: &mut fastrand::Rng, count: usize) -> Vec<ExpertId> {
    random.choose_multiple(0..EXPERTS as ExpertId, count)
}
