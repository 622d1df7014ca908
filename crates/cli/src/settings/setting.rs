//! One flag and its value, wherever they were written.

use std::error::Error;
use std::ffi::{OsStr, OsString};

use clap::{Arg, ArgAction, Command};

/// Both set the budget, so the one that is given overrules the other. Unlike flags that conflict,
/// they may be given together.
const BUDGETS: [&str; 2] = ["memory", "memory-limit"];

#[derive(Clone)]
pub struct Setting {
    /// The flag's name, without the dashes.
    pub key: String,
    /// As on a command line. With none, it only overrules what is set elsewhere.
    pub words: Vec<OsString>,
}

impl Setting {
    pub fn unset(key: &str) -> Self {
        Self { key: key.into(), words: Vec::new() }
    }

    /// A switch has the value `true` or `false`.
    pub fn new(flag: &Arg, values: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        let key = key(flag);
        let word = |value: &OsStr| match is_switch(flag) {
            true => (value == "true").then(|| format!("--{key}").into()),
            false => Some([format!("--{key}=").as_ref(), value].into_iter().collect()),
        };
        let words = values.into_iter().filter_map(|value| word(value.as_ref())).collect();
        Self { key: key.into(), words }
    }

    /// The same for values that clap has not seen. The error is a sentence about what is wrong.
    pub fn checked(flag: &Arg, values: &[OsString]) -> Result<Self, String> {
        if values.len() > 1 && !matches!(flag.get_action(), ArgAction::Append) {
            return Err(format!("`{}` takes one value. Give no list.", key(flag)));
        }
        for value in values {
            let operand = Arg::new("value").value_parser(flag.get_value_parser().clone());
            let words = [OsStr::new(""), OsStr::new("--"), value];
            if let Err(error) = Command::new("").arg(operand).try_get_matches_from(words) {
                let cause = error.source().map_or_else(|| choices(flag), ToString::to_string);
                let cause = cause.trim_end_matches('.');
                return Err(format!("`{}` cannot be {value:?}: {cause}.", key(flag)));
            }
        }
        Ok(Self::new(flag, values))
    }

    /// Whether `other`, which ranks lower, has to give way.
    pub fn overrules(&self, other: &Self, command: &Command) -> bool {
        let are_budgets = BUDGETS.contains(&&*self.key) && BUDGETS.contains(&&*other.key);
        self.key == other.key || are_budgets && self.is_set() || self.conflicts(other, command)
    }

    pub fn conflicts(&self, other: &Self, command: &Command) -> bool {
        let (Some(own), Some(others)) = (find(command, &self.key), find(command, &other.key))
        else {
            return false;
        };
        let excludes = |one, another| command.get_arg_conflicts_with(one).contains(&another);
        self.is_set() && other.is_set() && (excludes(own, others) || excludes(others, own))
    }

    fn is_set(&self) -> bool {
        !self.words.is_empty()
    }
}

fn choices(flag: &Arg) -> String {
    let values = flag.get_value_parser().possible_values().into_iter().flatten();
    match Vec::from_iter(values.map(|value| value.get_name().to_owned())) {
        names if names.is_empty() => "give a value".into(),
        names => format!("use {}", names.join(" or ")),
    }
}

pub fn key(flag: &Arg) -> &str {
    flag.get_long().unwrap_or_default()
}

pub fn is_switch(flag: &Arg) -> bool {
    matches!(flag.get_action(), ArgAction::SetTrue)
}

pub fn flags(command: &Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().filter(|flag| flag.get_long().is_some())
}

pub fn find<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    flags(command).find(|flag| key(flag) == name)
}

/// The one of `names` that was most likely meant.
pub fn nearest<'a>(typed: &str, names: impl Iterator<Item = &'a str>) -> &'a str {
    let typed = typed.trim_start_matches('-').to_lowercase().replace('_', "-");
    let likeness = |name| strsim::jaro_winkler(&typed, name);
    names.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default()
}
