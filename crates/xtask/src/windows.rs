//! Builds tests for Windows, and runs them under Wine.
//!
//! The target is the release's own. Microsoft's libraries are not needed: the linker takes Wine's in
//! their place, and `wine/start.c` is the rest of the C runtime.

use std::path::{Path, PathBuf, absolute};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::tools::{self, cargo, run};

const TARGET: &str = "x86_64-pc-windows-msvc";
const OUT: &str = "target/wine";

/// Where Debian puts Wine.
const WINE: &str = "/usr/lib/wine/wine64";
const WINE_SERVER: &str = "/usr/lib/wine/wineserver64";
const WINE_LIBRARIES: &str = "/usr/lib/x86_64-linux-gnu/wine/x86_64-windows";

/// What `wine/random.c` becomes.
const RANDOM_LIBRARY: &str = "bcryptprimitives.dll";

/// The crates that have code for Windows, and their programs of tests that reach it. The command's
/// tests run `run`, `serve` and `pull` on fixtures.
const PACKAGES: [&str; 4] = ["spillway-store", "spillway-engine", "spillway-hub", "spillway-cli"];
const TESTS: [&str; 3] = ["store", "hub", "cli"];

/// Optimising these would take longer than it saves on the fixtures.
const UNOPTIMISED: [&str; 6] =
    ["spillway-cpu", "spillway-reference", "spillway-images", "llguidance", "derivre", "minijinja"];
/// Every speed that this test compares is then printed as zero.
const NEEDS_SPEED: &str = "the_doctor_forecasts";

#[derive(Args)]
pub struct Windows {
    /// Only build them
    #[arg(long)]
    no_run: bool,
    /// Only the tests whose names have one of these
    filters: Vec<String>,
}

pub fn test(Windows { no_run, filters }: &Windows) -> Result<()> {
    tools::check_place()?;
    ensure!(fs::exists(WINE)?, "{WINE} is missing. Install Debian's wine64.");
    let out = absolute(OUT)?;
    let libraries = out.join("libraries");
    build_libraries(&libraries)?;

    run(cargo_test(&libraries).arg("--no-run"))?;
    if *no_run {
        return Ok(());
    }
    let wine = Wine::start(out.join("prefix"), &libraries)?;
    // The tests of downloads mostly wait.
    let mut tests = cargo_test(&libraries);
    tests.args(["--no-fail-fast", "--", "--test-threads=4", "--skip", NEEDS_SPEED]).args(filters);
    run(wine.enter(&mut tests))
}

fn cargo_test(libraries: &Path) -> Command {
    let mut tests = cargo();
    tests.args(["test", "--target", TARGET, "--lib"]);
    // wgpu would double the time.
    tests.args(["--no-default-features", "--features", "spillway-cli/cuda"]);
    tests.args(PACKAGES.map(|package| format!("--package={package}")));
    tests.args(TESTS.map(|test| format!("--test={test}")));
    tests.args(UNOPTIMISED.map(|it| format!("--config=profile.dev.package.{it}.opt-level=0")));
    let search = format!("-Lnative={}", libraries.display());
    let flags = ["-Dwarnings", "-Clinker=rust-lld", "-Clink-args=-lldmingw -debug:none", &search];
    tests.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    tests.env("CARGO_TARGET_X86_64_PC_WINDOWS_MSVC_RUNNER", WINE);
    tests
}

fn build_libraries(folder: &Path) -> Result<()> {
    let rustc = env::var_os("RUSTC").unwrap_or("rustc".into());
    let sysroot = Command::new(rustc).args(["--print", "sysroot"]).output()?.stdout;
    let targets = Path::new(str::from_utf8(&sysroot)?.trim()).join("lib/rustlib");
    ensure!(
        targets.join(TARGET).exists(),
        "Rust lacks a target. Run `rustup target add {TARGET}`."
    );

    _ = fs::remove_dir_all(folder);
    fs::create_dir_all(folder)?;
    for path in fs::read_dir(WINE_LIBRARIES)?.flatten().map(|entry| entry.path()) {
        let name = Path::new(path.file_name().context("a library has no name")?);
        if name.extension().is_some_and(|it| it == "dll") && name != "msvcrt.dll" {
            std::os::unix::fs::symlink(&path, folder.join(name.with_extension("lib")))?;
        }
    }
    // Rust's tests name this one, and take nothing from it.
    fs::write(folder.join("legacy_stdio_definitions.lib"), "!<arch>\n")?;
    for (source, object) in [("start.c", "msvcrt.lib"), ("random.c", "random.obj")] {
        run(Command::new("clang")
            .args(["-target", TARGET, "-c", &format!("crates/xtask/wine/{source}"), "-o"])
            .arg(folder.join(object)))?;
    }
    run(Command::new(targets.join("x86_64-unknown-linux-gnu/bin/rust-lld"))
        .args(["-flavor", "link", "-lldmingw", "-dll", "-noentry"])
        .arg(format!("-libpath:{}", folder.display()))
        .arg(format!("-out:{}", folder.join(RANDOM_LIBRARY).display()))
        .arg(folder.join("random.obj")))
}

/// A Windows of our own, whose processes end with this.
struct Wine {
    prefix: PathBuf,
}

impl Wine {
    fn start(prefix: PathBuf, libraries: &Path) -> Result<Self> {
        fs::create_dir_all(&prefix)?;
        let wine = Self { prefix };
        // A run that was killed leaves its server.
        wine.stop();
        // Otherwise each test would start Wine's services, and they would keep its pipes open.
        for words in [&[WINE_SERVER, "--persistent"][..], &[WINE, "wineboot"]] {
            let mut command = Command::new(words[0]);
            command.args(&words[1..]).stdout(Stdio::null()).stderr(Stdio::null());
            run(wine.enter(&mut command))?;
        }
        let system = wine.prefix.join("drive_c/windows/system32");
        fs::copy(libraries.join(RANDOM_LIBRARY), system.join(RANDOM_LIBRARY))?;
        Ok(wine)
    }

    fn stop(&self) {
        for flag in ["--kill", "--wait"] {
            _ = run(self.enter(Command::new(WINE_SERVER).arg(flag)));
        }
    }

    fn enter<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("WINEPREFIX", &self.prefix);
        // No messages, and no offer to download a browser or .NET.
        command.env("WINEDEBUG", "-all").env("WINEDLLOVERRIDES", "mshtml,mscoree=")
    }
}

impl Drop for Wine {
    fn drop(&mut self) {
        self.stop();
    }
}
