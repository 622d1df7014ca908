//! What a command is told, by flags, the environment and the settings file, in that order of rank.
//!
//! Each source gives settings. Those that none of a higher rank overrules become one command line,
//! which clap parses. So a new flag is a new key, and is checked alike wherever it is written.

mod file;
mod setting;

use std::ffi::OsString;

use anyhow::{Result, anyhow};
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};

use self::file::{File, NamedModel};
use self::setting::Setting;
pub use self::setting::nearest;
use crate::arguments::Load;

/// The commands whose flags are the file's keys.
const KEYED: [&str; 2] = ["run", "serve"];
/// Where `serve` listens. `launch` has a server of its own, which would be in its way.
const ADDRESS: [&str; 2] = ["host", "port"];
/// They name files that suit only one model.
const MODELS_OWN: [&str; 2] = ["mmproj", "copy"];

#[derive(Clone)]
pub struct Invocation {
    program: Command,
    command: Command,
    /// Each operand's id, and its words.
    operands: Vec<(String, Vec<OsString>)>,
    /// The settings that outrank the file's, the highest first.
    ranks: Vec<Vec<Setting>>,
    file: File,
}

impl Invocation {
    /// Ends the program if clap refuses the command line, or it asks for help.
    pub fn read(program: Command) -> Result<Self> {
        let mut words = Vec::from_iter(std::env::args_os());
        let mut given = take_switches_off(&program, &mut words);
        let matches = program.clone().get_matches_from(words);
        let (name, matches) = matches.subcommand().expect("clap requires a command");
        let subcommand = |name| program.find_subcommand(name).expect("it is one of the commands");
        let command = subcommand(name).clone().mut_args(|flag| flag.env(None));
        given.extend(settings_from(ValueSource::CommandLine, &command, matches));
        let ranks = vec![given, settings_from(ValueSource::EnvVariable, &command, matches)];
        let operands = command.get_positionals().map(|operand| {
            let id = operand.get_id().as_str();
            (id.to_owned(), matches.get_raw(id).into_iter().flatten().map(Into::into).collect())
        });
        let operands = operands.collect();
        let uses_file = command
            .get_arguments()
            .any(|flag| ["model", "state_dir"].contains(&flag.get_id().as_str()));
        let file = if uses_file { File::read(&KEYED.map(subcommand))? } else { File::default() };
        let program = program.clone().mut_subcommand(name, |_| command.clone());
        Ok(Self { program, command, operands, ranks, file })
    }

    /// The command, with its flags.
    pub fn command<T: FromArgMatches>(&self) -> Result<T> {
        Ok(T::from_arg_matches(&self.matches()?)?)
    }

    /// Some of the command's flags.
    pub fn flags<T: FromArgMatches>(&self) -> Result<T> {
        Ok(T::from_arg_matches(self.matches()?.subcommand().expect("it was given one").1)?)
    }

    /// MODEL, if it is a name from the file.
    pub fn model_name(&self) -> Option<&str> {
        self.named_model().map(|model| &*model.name)
    }

    pub fn model_names(&self) -> impl Iterator<Item = &str> {
        self.file.models.iter().map(|model| &*model.name)
    }

    /// The same command for another MODEL.
    pub fn for_model(&self, model: impl Into<OsString>) -> Self {
        let mut other = self.clone();
        if let Some((_, words)) = other.operands.iter_mut().find(|(id, _)| id == "model") {
            *words = vec![model.into()];
        }
        for rank in other.ranks.iter_mut().chain([&mut other.file.defaults]) {
            rank.retain(|setting| !MODELS_OWN.contains(&&*setting.key));
        }
        other
    }

    /// Whether it is set by anything but the file.
    pub fn is_given(&self, key: &str) -> bool {
        self.ranks.iter().flatten().any(|setting| setting.key == key)
    }

    /// As a user would type it.
    pub fn value(&self, key: &str) -> Option<String> {
        let setting = self.settings().into_iter().find(|setting| setting.key == key)?;
        let value = |word: &OsString| {
            word.to_string_lossy().split_once('=').map_or("true", |(_, value)| value).to_owned()
        };
        setting.words.iter().map(value).reduce(|earlier, value| format!("{earlier}, {value}"))
    }

    /// Overrules all else. An empty value turns a switch on.
    pub fn set(&mut self, key: &str, value: Option<&str>) -> Result<()> {
        let flag = setting::find(&self.command, key).expect("the command has that flag");
        let value = value
            .map(|text| if text.is_empty() && setting::is_switch(flag) { "true" } else { text });
        let setting = Setting::checked(flag, value.map(OsString::from).as_slice());
        self.ranks.insert(0, vec![setting.map_err(|message| anyhow!(message))?]);
        Ok(())
    }

    fn named_model(&self) -> Option<&NamedModel> {
        let model = self.operands.iter().find(|(id, _)| id == "model")?.1.first()?;
        self.file.models.iter().find(|named| model.eq_ignore_ascii_case(&named.name))
    }

    /// Those that are in force.
    fn settings(&self) -> Vec<&Setting> {
        let resources = Load::augment_args(Command::new(""));
        let applies = |Setting { key, .. }: &Setting| {
            setting::find(&self.command, key).is_some()
                && match self.command.get_name() {
                    name if KEYED.contains(&name) => true,
                    "launch" => !ADDRESS.contains(&&**key),
                    // The rest of their flags mean something else, as `bench --seed` does.
                    _ => setting::find(&resources, key).is_some(),
                }
        };
        let saved = self.named_model().map(|model| &model.settings).into_iter();
        let saved = saved.chain([&self.file.defaults]);
        let saved = saved.map(|rank| Vec::from_iter(rank.iter().filter(|each| applies(each))));
        let mut kept = Vec::<&Setting>::new();
        for mut rank in self.ranks.iter().map(Vec::from_iter).chain(saved) {
            rank.retain(|lower| !kept.iter().any(|higher| higher.overrules(lower, &self.command)));
            kept.extend(rank);
        }
        kept
    }

    fn matches(&self) -> Result<ArgMatches> {
        let mut words = vec![self.program.get_name().into(), self.command.get_name().into()];
        words.extend(self.settings().into_iter().flat_map(|setting| setting.words.clone()));
        let last = self.command.get_positionals().position(clap::Arg::is_last_set);
        for (index, (id, given)) in self.operands.iter().enumerate() {
            words.extend((index == last.unwrap_or(0)).then(|| OsString::from("--")));
            match self.named_model().filter(|_| id == "model") {
                Some(named) => words.push(named.model.clone()),
                None => words.extend(given.clone()),
            }
        }
        Ok(self.program.clone().try_get_matches_from(words)?)
    }
}

fn settings_from(source: ValueSource, command: &Command, matches: &ArgMatches) -> Vec<Setting> {
    let read = |flag: &clap::Arg| {
        let id = flag.get_id().as_str();
        let values = matches.get_raw(id).filter(|_| matches.value_source(id) == Some(source))?;
        Some(Setting::new(flag, values))
    };
    setting::flags(command).filter_map(read).collect()
}

/// Takes out each `--switch=false`, which turns off what the file turns on. Clap would count the
/// switch as given, and so as in conflict with other flags.
fn take_switches_off(program: &Command, words: &mut Vec<OsString>) -> Vec<Setting> {
    let command = words.get(1).and_then(|name| program.find_subcommand(name));
    let switches =
        command.into_iter().flat_map(setting::flags).filter(|flag| setting::is_switch(flag));
    let mut off = Vec::new();
    for key in switches.map(setting::key) {
        let end = words.iter().position(|word| word == "--").unwrap_or(words.len());
        let taken = words.extract_if(..end, |word| *word == *format!("--{key}=false"));
        off.extend(taken.map(|_| Setting::unset(key)));
    }
    off
}
