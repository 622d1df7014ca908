//! The `spillway` command. Results go to standard output, and progress to standard error.

mod answer;
mod arguments;
mod bench;
mod chat;
mod command;
mod doctor;
mod downloads;
mod images;
mod input;
mod interrupt;
mod launch;
mod library;
mod load;
mod log;
mod manual;
mod output;
mod plan;
#[allow(unsafe_code)]
mod platform;
mod quantizations;
mod question;
mod replay;
mod run;
mod score;
mod serve;

use std::io;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::command::{Arguments, Command};

fn main() -> ExitCode {
    spillway_engine::sandbox!();
    dispatch(Arguments::parse().command).unwrap_or_else(report)
}

fn report(error: anyhow::Error) -> ExitCode {
    // A reader that has seen enough, such as `head`, is no failure.
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    if error.is::<interrupt::Interrupted>() {
        return ExitCode::from(interrupt::Interrupted::STATUS);
    }
    output::note(format_args!("error: {}", output::explain(&error)));
    let is_usage = error.is::<arguments::Usage>();
    ExitCode::from(if is_usage { 2 } else { 1 })
}

fn dispatch(command: Command) -> Result<ExitCode> {
    match command {
        Command::Launch(arguments) => return launch::launch(arguments),
        Command::Run(arguments) => run::run(&arguments),
        Command::Serve(arguments) => serve::serve(&arguments),
        Command::Pull(arguments) => downloads::pull(&arguments),
        Command::List(arguments) => downloads::list(&arguments),
        Command::Remove(arguments) => downloads::remove(&arguments),
        Command::Plan(arguments) => plan::plan(&arguments),
        Command::Doctor(arguments) => doctor::doctor(&arguments),
        Command::Completions { shell } => manual::completions(shell),
        Command::Manual => manual::manual(),
        Command::Bench(arguments) => bench::bench(&arguments),
        Command::Score(arguments) => score::score(&arguments),
        Command::Replay(arguments) => replay::replay(&arguments),
        Command::Tokenize { model } => {
            let model = load::open_unloaded(&model)?;
            output::json_list(&model.tokenize(&input::standard_input()?)?)
        }
    }?;
    Ok(ExitCode::SUCCESS)
}
