//! Whether the tests have run every kernel and every block decoder.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

const KERNELS: &str = "crates/gpu/src/kernels";

/// Kernels that only the time of a read launches, so that no test is sure to.
const TIMED: [&str; 1] = ["pulse"];

pub fn files(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let mut paths =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|it| it == extension));
    paths.sort();
    Ok(paths)
}

/// A shader's files are named for its entry point and a hash.
pub fn entry_point(path: &Path) -> &str {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    name.split_once('-').map_or(name, |(entry_point, _)| entry_point)
}

/// `ran` are the emulator's marks, each beside the source of a shader that it ran.
pub fn check(ran: &[PathBuf]) -> Result<()> {
    let entry_points: BTreeSet<_> = ran.iter().map(|path| entry_point(path)).chain(TIMED).collect();
    let sources = ran.iter().map(|path| fs::read_to_string(path.with_extension("wgsl")));
    let sources = sources.collect::<Result<Vec<_>, _>>()?;
    let mut missed = BTreeSet::new();
    for path in files(Path::new(KERNELS), "wgsl")? {
        let source = fs::read_to_string(path)?;
        let names = source.split("@compute").skip(1).filter_map(|rest| {
            rest.split_once("fn ")?.1.split_once('(').map(|(name, _)| name.to_owned())
        });
        missed.extend(names.filter(|name| !entry_points.contains(&**name)));
    }
    for path in files(&Path::new(KERNELS).join("blocks"), "wgsl")? {
        let decoder = fs::read_to_string(&path)?;
        if !sources.iter().any(|source| source.contains(&decoder)) {
            missed.insert(path.display().to_string());
        }
    }
    ensure!(missed.is_empty(), "no test ran these on the emulator: {missed:?}");
    Ok(())
}
