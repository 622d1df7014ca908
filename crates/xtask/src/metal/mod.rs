//! Runs the GPU back end's tests on the emulator in `crates/gpu/emulator`, which takes each shader as
//! Metal source. It stands in for the Vulkan driver, and calls [`compile`] for a shader that is new.

mod coverage;
mod translation;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf, absolute};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use crate::tools::{self, cargo, run};

const EMULATOR: &str = "crates/gpu/emulator";
const FIBERS: &str = "crates/cuda/emulator/block.cpp";
const OUT: &str = "target/metal";

/// Tests of what Apple silicon does not do. The whole conformance suite is also in `as_metal_…`.
const SKIPPED: [&str; 6] =
    ["cuda", "published", "conformance::", "in_integers_on", "without_matrices", "staged_in"];

#[derive(Args)]
pub struct Metal {
    /// How the shaders are compiled. Metal's own way is fast
    #[arg(long, value_name = "MODE,...", value_delimiter = ',', default_value = "fast,strict")]
    math: Vec<Math>,
    /// Another program of tests, such as engine
    #[arg(long, value_name = "NAME")]
    test: Option<String>,
    /// Only the tests whose names have one of these
    filters: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Math {
    Fast,
    Strict,
}

impl Math {
    fn name(self) -> &'static str {
        match self {
            Self::Fast => "fast",
            Self::Strict => "strict",
        }
    }

    /// clang, set for Metal source: `half` has arithmetic, and a literal is a `float`. A GPU's
    /// compiler makes no vectors of a loop.
    fn compiler(self) -> Command {
        let mut clang = Command::new("clang++");
        clang.args(["-std=c++17", "-O2", "-fPIC", "-w", "-march=x86-64-v3", "-fno-exceptions"]);
        clang.args(["-fno-vectorize", "-fno-slp-vectorize", "-fno-math-errno"]);
        clang.args(["-flax-vector-conversions=none", "-Xclang", "-cl-single-precision-constant"]);
        clang.args(["-Xclang", "-fnative-half-type"]);
        clang.args(["-Xclang", "-fallow-half-arguments-and-returns"]);
        clang.arg(match self {
            Self::Fast => "-ffast-math",
            Self::Strict => "-ffp-contract=off",
        });
        clang
    }
}

pub fn test(Metal { math, test, filters }: &Metal) -> Result<()> {
    tools::check_place()?;
    let folder = build_emulator()?;
    for &math in math {
        let shaders = folder.join(math.name());
        fs::create_dir_all(&shaders)?;
        coverage::files(&shaders, "ran")?.iter().try_for_each(fs::remove_file)?;
        run(cargo()
            .args(["test", "--workspace", "--test", test.as_deref().unwrap_or("gpu")])
            .args(["--", "--ignored"])
            .args(SKIPPED.map(|name| format!("--skip={name}")))
            .args(filters)
            .env("LD_LIBRARY_PATH", &folder)
            .env("WGPU_DEBUG", "1")
            .env("METAL_XTASK", folder.join("xtask"))
            .env("METAL_SHADERS", &shaders)
            .env("METAL_MATH", math.name()))?;
        let ran = coverage::files(&shaders, "ran")?;
        ensure!(!ran.is_empty(), "no test ran a shader on the emulator.");
        if test.is_none() && filters.is_empty() {
            coverage::check(&ran)?;
        }
        println!("{} shaders ran as Metal source, with {} math.", ran.len(), math.name());
    }
    Ok(())
}

/// Gives the folder of the emulator and its compiled shaders, which is kept while it is current.
fn build_emulator() -> Result<PathBuf> {
    let drivers = coverage::files(Path::new(EMULATOR), "cpp")?;
    let headers = coverage::files(Path::new(EMULATOR), "h")?;
    let others = [FIBERS, "crates/gpu/emulator/metal_stdlib", "Cargo.lock"].map(PathBuf::from);
    let mut hasher = DefaultHasher::new();
    [include_str!("mod.rs"), include_str!("translation.rs")].hash(&mut hasher);
    for path in drivers.iter().chain(&headers).chain(&others) {
        fs::read(path)?.hash(&mut hasher);
    }
    let folder = absolute(OUT)?.join(format!("{:016x}", hasher.finish()));
    let library = folder.join("libvulkan.so.1");
    if !library.exists() {
        _ = fs::remove_dir_all(OUT);
        fs::create_dir_all(&folder)?;
        // Cargo may replace this program while the tests run.
        fs::copy(env::current_exe()?, folder.join("xtask"))?;
        run(Command::new("g++")
            .args(["-std=c++20", "-O1", "-fPIC", "-fcf-protection=none", "-fno-strict-aliasing"])
            .args(["-shared", "-Wl,-z,nodelete,-soname,libvulkan.so.1", "-o"])
            .arg(&library)
            .args(drivers)
            .arg(FIBERS))?;
    }
    Ok(folder)
}

/// Makes a library of the WGSL at `path`, in a folder that [`test`] made, and leaves its Metal source.
pub fn compile(path: &Path, math: Math) -> Result<()> {
    let (source, draft) = (path.with_extension("metal"), path.with_extension("draft"));
    let wgsl = fs::read_to_string(path)?;
    let metal = translation::translate(&wgsl, coverage::entry_point(path));
    fs::write(&source, metal.with_context(|| format!("{path:?} does not translate"))?)?;
    let root = path.ancestors().nth(5).context("the shader is not in the emulator's folder")?;
    run(math
        .compiler()
        .arg("-I")
        .arg(root.join(EMULATOR))
        .args(["-shared", "-nostdlib"])
        .arg(path.with_file_name("../libvulkan.so.1"))
        .args(["-x", "c++"])
        .args([&source, Path::new("-o"), &draft]))?;
    Ok(fs::rename(draft, path.with_extension("so"))?)
}
