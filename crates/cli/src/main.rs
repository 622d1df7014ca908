//! The `spillway` command. Results go to standard output, and progress to standard error.

mod answer_flags;
mod answering;
mod arguments;
mod bench;
mod chat;
mod clear;
mod command;
mod doctor;
mod downloads;
mod folders;
mod images;
mod input;
mod interrupt;
mod launch;
mod load;
mod log;
mod manual;
mod message;
mod output;
mod plan;
#[allow(unsafe_code)]
mod platform;
mod quantizations;
mod question;
mod replay;
mod run;
mod saved_chats;
mod score;
mod serve;
mod servers;
mod settings;
mod usage;

use std::io;
use std::process::ExitCode;

use anyhow::Result;
use clap::CommandFactory;

use crate::command::{Arguments, Command};
use crate::settings::Invocation;

fn main() -> ExitCode {
    spillway_engine::sandbox!();
    Invocation::read(Arguments::command()).and_then(dispatch).unwrap_or_else(report)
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
    let is_usage = error.is::<usage::Usage>();
    ExitCode::from(if is_usage { 2 } else { 1 })
}

fn dispatch(invocation: Invocation) -> Result<ExitCode> {
    match invocation.command::<Arguments>()?.command {
        Command::Launch(arguments) => return launch::launch(arguments, &invocation),
        Command::Run(arguments) => run::run(&arguments, invocation),
        Command::Serve(arguments) => serve::serve(&arguments, &invocation),
        Command::Ps(arguments) => servers::ps(&arguments),
        Command::Stop(arguments) => servers::stop(&arguments),
        Command::Pull(arguments) => downloads::pull(&arguments),
        Command::List(arguments) => downloads::list(&arguments),
        Command::Remove(arguments) => downloads::remove(&arguments),
        Command::Clear(arguments) => clear::clear(&arguments),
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
