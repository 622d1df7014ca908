//! Spillway's benchmark, and the manual's figures that come from it. See docs/contributing/speed.md.
//! Also trials of the Metal shaders and the Windows build on Linux. See docs/contributing/testing.md.

#![forbid(unsafe_code)]

mod arguments;
mod ballast;
mod card;
mod case;
mod charts;
mod docs;
mod figures;
mod launch;
mod limits;
mod measure;
mod metal;
mod results;
mod rounds;
mod server;
mod tables;
mod tools;
mod watch;
mod windows;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;

use crate::arguments::{Bench, cores};
use crate::limits::Probe;
use crate::results::Results;

#[derive(Parser)]
enum Command {
    /// Time Spillway and its peers in turns, and write the results as JSON, tables and charts
    Bench(Box<Bench>),
    /// Print the tables of a results file
    Report { results: PathBuf },
    /// Put results into a machine's file in docs/results, and generate the manual's figures again
    Record {
        /// The kind of machine, such as h100
        machine: String,
        #[arg(required = true)]
        results: Vec<PathBuf>,
    },
    /// Generate the manual's tables and charts from docs/results
    Docs {
        /// Change nothing, and fail if any is out of date
        #[arg(long)]
        check: bool,
    },
    /// Measure this machine's memory, arithmetic and disk
    Limits { file: PathBuf },
    /// Run the GPU tests on the shaders' Metal source, compiled for this processor
    Metal(metal::Metal),
    /// What the emulator of `metal` calls for each new shader
    #[command(hide = true)]
    MetalShader { math: metal::Math, file: PathBuf },
    /// Run the tests of the Windows build under Wine
    Windows(windows::Windows),
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Bench(bench) => rounds::run(&bench),
        Command::Report { results } => {
            print!("{}", tables::all(&Results::read(&results)?));
            Ok(())
        }
        Command::Record { machine, results } => docs::record(&machine, &results),
        Command::Docs { check: true } => docs::check(),
        Command::Docs { check: false } => docs::write(),
        Command::Limits { file } => Probe::new(&file, cores())?.describe(),
        Command::Metal(arguments) => metal::test(&arguments),
        Command::MetalShader { math, file } => metal::compile(&file, math),
        Command::Windows(arguments) => windows::test(&arguments),
    }
}
