//! `spillway doctor`: what this machine can do, and how fast the known models would run on it.

mod forecast;
mod privacy;
mod report;
mod self_test;

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use clap::Args;
use spillway_engine::doctor::{self, Machine, Speeds, Supply, WEIGHT_BYTES};
use spillway_engine::{Backend, Bytes, Options};
use spillway_hub::Hub;
use spillway_store::pages;

use self::forecast::{Engine, FLOATS, QUANTIZED};
use crate::output::{explain, line, one_line, warn};

/// A SATA SSD reads about 0.5 GB a second, and an NVMe one several.
const SLOW_DISK_BYTES_PER_SECOND: f64 = 1e9;

/// In the order that `auto` tries them.
const BACKENDS: [(Backend, &str); 3] =
    [(Backend::Cuda, "cuda"), (Backend::Gpu, "gpu"), (Backend::Cpu, "cpu")];

#[derive(Args)]
pub struct Doctor {
    /// Compare the back ends with the reference kernels instead, in the checks whose names have FILTER
    #[arg(long, value_name = "FILTER", num_args = 0..=1, default_missing_value = "")]
    self_test: Option<String>,
    /// Print one block to paste into a bug: the machine, each back end's self-test and its speeds
    #[arg(long)]
    report: bool,
    /// Only this one: cpu, gpu or cuda
    #[arg(long, default_value = "auto")]
    backend: Backend,
    /// A folder on the disk to measure [default: where models are downloaded to]
    #[arg(long, value_name = "DIR", conflicts_with = "self_test")]
    disk: Option<PathBuf>,
}

pub fn doctor(arguments: &Doctor) -> Result<()> {
    let mut options = Options::default();
    options.backend = arguments.backend;
    let disk_folder = || arguments.disk.clone().map_or_else(download_folder, Ok);
    if arguments.report {
        let wanted =
            |(backend, _): &(Backend, &str)| [Backend::Auto, *backend].contains(&arguments.backend);
        let backends = Vec::from_iter(BACKENDS.into_iter().filter(wanted));
        let filter = arguments.self_test.as_deref().unwrap_or_default();
        return report::print(&backends, &options, filter, disk_folder());
    }
    let (system, machine) = ((std::env::consts::OS, std::env::consts::ARCH), Machine::detect());
    line(format_args!("Spillway {} on {} {}", env!("CARGO_PKG_VERSION"), system.0, system.1))?;
    line(format_args!(
        "memory  {}, of which {} is free",
        Bytes(machine.total_bytes),
        Bytes(machine.free_bytes)
    ))?;
    let mut found = Vec::new();
    for (backend, name) in BACKENDS {
        match (arguments.backend, || doctor::device(backend, &options)) {
            (Backend::Auto, find) => match find() {
                Ok(device) => found.push((backend, name, device.description())),
                Err(error) => line(format_args!("{name:8}none: {}", explain(&error.into())))?,
            },
            (chosen, find) if chosen == backend => {
                found.push((backend, name, find()?.description()))
            }
            _ => {}
        }
    }
    if let Some(filter) = &arguments.self_test {
        return self_test::run(&found, &options, filter);
    }
    let fresh_bytes_per_second = doctor::fresh_memory(&options, WEIGHT_BYTES)?;
    let mut engines = Vec::new();
    for (backend, name, description) in found {
        let measure =
            |encoding| Speeds::measure(doctor::device(backend, &options)?, encoding, WEIGHT_BYTES);
        line(format_args!("{name:8}{}", one_line(&description)))?;
        match measure(QUANTIZED).and_then(|quantized| Ok((quantized, measure(FLOATS)?))) {
            Ok((quantized, floats)) => {
                line(format_args!(
                    "        4-bit weights at {}/s, or {:.0} billion multiply-adds a second{}",
                    Bytes(quantized.weight_bytes_per_second as u64),
                    quantized.multiply_adds_per_second / 1e9,
                    quantized
                        .card_bytes
                        .map(|free| format!("; {} free", Bytes(free)))
                        .unwrap_or_default(),
                ))?;
                engines.push(Engine { name, quantized, floats });
            }
            Err(error) => warn(&format!("{name} does not work: {}", explain(&error.into()))),
        }
    }
    let folder = disk_folder()?;
    let disk = doctor::folder_disk(&folder)?;
    let free = pages::space(&folder).map(|space| format!(", {} free", Bytes(space.free_bytes)));
    line(format_args!(
        "disk    {}: {}/s{}",
        folder.display(),
        Bytes(disk as u64),
        free.unwrap_or_default()
    ))?;
    warn_of_disk(&folder, disk);
    let supply = Supply { disk_bytes_per_second: disk, fresh_bytes_per_second };
    forecast::show(machine, &engines, supply)
}

/// The folder that models go to, or as much of its path as exists.
pub fn download_folder() -> Result<PathBuf> {
    let home = Hub::from_environment().home.and_then(|home| std::path::absolute(home).ok());
    home.and_then(|home| home.ancestors().find(|folder| folder.is_dir()).map(PathBuf::from))
        .ok_or_else(|| anyhow!(spillway_hub::Error::NoHome))
}

pub fn warn_of_disk(path: &Path, bytes_per_second: f64) {
    let fault = match (pages::is_remote(path), bytes_per_second < SLOW_DISK_BYTES_PER_SECOND) {
        (true, _) => "a network disk or a FUSE file system",
        (false, true) => "a slow disk",
        (false, false) => return,
    };
    warn(&format!(
        "{path:?} is on {fault}. Keep models on a local NVMe SSD, or give them more memory."
    ));
}
