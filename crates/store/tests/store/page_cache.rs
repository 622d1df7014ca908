//! Reads leave nothing in the page cache, even where the file system uses it unasked.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use rustix::fs::{Advice, fadvise};
use spillway_formats::{Extent, FileId};
use spillway_store::{Access, ExpertId, Files, Layout, Store};

use crate::disk::{Disk, EXPERTS, LAYERS};
use crate::streaming::check_layer;

fn output(command: &mut Command) -> String {
    let output =
        command.output().unwrap_or_else(|cause| panic!("this test needs {command:?}: {cause}"));
    assert!(output.status.success(), "this test needs {command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn cached_bytes(paths: &[PathBuf]) -> u64 {
    let sizes = output(Command::new("fincore").args(["-bno", "RES"]).args(paths));
    sizes.split_whitespace().map(|bytes| bytes.parse::<u64>().unwrap()).sum()
}

fn evict(paths: &[PathBuf]) {
    for file in paths.iter().map(|path| File::open(path).unwrap()) {
        file.sync_all().unwrap();
        fadvise(&file, 0, None, Advice::DontNeed).unwrap();
    }
    assert_eq!(cached_bytes(paths), 0, "this test needs a disk's file system");
}

#[test]
#[ignore = "needs fincore, and a build folder on a disk"]
fn reads_leave_no_page_cache() {
    let disk = Disk::new();
    for access in [Access::Direct, Access::Mixed, Access::Buffered] {
        evict(&disk.paths());
        let mut store = disk.store(access, 1);
        // As a file system would that buffers these reads.
        if access == Access::Mixed {
            disk.paths().iter().for_each(|path| _ = fs::read(path).unwrap());
            assert_ne!(cached_bytes(&disk.paths()), 0);
        }
        let all = Vec::from_iter(0..EXPERTS as ExpertId);
        for layer in 0..LAYERS {
            check_layer(&disk, &mut store, layer, &all).unwrap();
        }
        assert_eq!(cached_bytes(&disk.paths()), 0, "{access:?}");
    }
}

struct Mounted<'a>(&'a Path);

impl Drop for Mounted<'_> {
    fn drop(&mut self) {
        _ = Command::new("umount").arg("--lazy").arg(self.0).status();
    }
}

#[test]
#[ignore = "needs root, fincore, mkfs.btrfs and a kernel with btrfs"]
fn reads_of_compressed_extents_on_btrfs_leave_no_page_cache() {
    const EXPERT_BYTES: usize = 300_001;
    const STRIDE_BYTES: usize = 1_000_003;
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let [image, root] = ["image", "root"].map(|name| folder.path().join(name));
    File::create(&image).unwrap().set_len(256 << 20).unwrap();
    fs::create_dir(&root).unwrap();
    output(Command::new("mkfs.btrfs").arg(&image));
    output(Command::new("mount").args(["-o", "loop,compress-force=zlib"]).args([&image, &root]));
    let (_mounted, paths) = (Mounted(&root), [root.join("model")]);
    let bytes = Vec::from_iter((0..=250).cycle().take(24 * STRIDE_BYTES));
    fs::write(&paths[0], &bytes).unwrap();
    evict(&paths);

    let extent = |number: usize| Extent {
        file: FileId(0),
        offset: (number * STRIDE_BYTES) as u64,
        bytes: EXPERT_BYTES,
    };
    let parts = |number| {
        std::array::from_fn(|part| if part == 0 { extent(number) } else { Extent::default() })
    };
    let files = Arc::new(Files::open(&paths).unwrap());
    files.read(extent(23), &mut vec![0; EXPERT_BYTES]).unwrap();
    let layout = Layout::new([(0..23).map(parts)]);
    let mut store = Store::new(&files, layout, 1, 23).unwrap();
    store.resize(23).unwrap();
    store.request(0, &Vec::from_iter(0..23), 23);
    for _ in 0..23 {
        let lease = store.wait().unwrap().unwrap();
        let start = usize::from(lease.expert()) * STRIDE_BYTES;
        assert!(lease.parts()[0] == &bytes[start..][..EXPERT_BYTES]);
    }
    // The last pages of an extent can still be locked when a read returns. Undropped, 9 MB stay.
    assert!(cached_bytes(&paths) < 1 << 20, "{}", cached_bytes(&paths));
}
