//! Spillway's benchmark, and the manual's figures that come from it. See docs/benchmarks.md.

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
mod results;
mod rounds;
mod server;
mod tables;
mod watch;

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
    }
}
