//! The settings file. All of it is checked, also what the present command does not use.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::{Arg, Command, value_parser};
use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};

use super::setting::{self, Setting};
use crate::usage::Usage;
use crate::{folders, input};

const VERSION: &str = "1";
/// What text that was copied from a page has, and a reader cannot see.
const TYPOGRAPHY: [char; 5] = ['\u{a0}', '‘', '’', '“', '”'];

type Key<'a> = Spanned<DeString<'a>>;
type Value<'a> = Spanned<DeValue<'a>>;

#[derive(Clone, Default)]
pub struct File {
    pub defaults: Vec<Setting>,
    pub models: Vec<NamedModel>,
}

#[derive(Clone)]
pub struct NamedModel {
    pub name: String,
    /// What MODEL would be.
    pub model: OsString,
    pub settings: Vec<Setting>,
}

impl File {
    /// Its keys are the flags of `commands`.
    pub fn read(commands: &[&Command]) -> Result<Self, Usage> {
        let Some(path) = folders::settings_file().filter(|path| path.symlink_metadata().is_ok())
        else {
            return Ok(Self::default());
        };
        let text = input::file(&path).map_err(|error| Usage(error.to_string()))?;
        let text = &input::with_plain_line_ends(input::without_mark(&text).into());
        Reader { path: &path, text, commands }.file()
    }
}

struct Reader<'a> {
    path: &'a Path,
    text: &'a str,
    commands: &'a [&'a Command],
}

impl Reader<'_> {
    fn file(&self) -> Result<File, Usage> {
        let table = DeTable::parse(self.text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let line = self.text.lines().nth(self.line_index(offset)).unwrap_or_default();
            let cause = match line.contains(TYPOGRAPHY) {
                true => "it has a no-break space or a curly quote. Type a plain one",
                false => error.message(),
            };
            self.fault(offset, format!("this is not valid TOML: {cause}."))
        })?;
        let table = table.get_ref();
        if let Some(version) = table.get("version")
            && self.text_of("version", version)? != VERSION
        {
            let message = format!("this program reads version {VERSION} of the file. Upgrade it.");
            return Err(self.fault(version.span().start, message));
        }
        let mut models = Vec::<NamedModel>::new();
        let named = table.get("models").map(|models| self.table(models)).transpose()?;
        for (name, value) in named.into_iter().flat_map(in_order) {
            if models.iter().any(|model| model.name.eq_ignore_ascii_case(name.get_ref())) {
                let message = "two models' names differ only in their letter case. Rename one.";
                return Err(self.fault(name.span().start, message));
            }
            models.push(self.model(name.get_ref(), self.table(value)?)?);
        }
        Ok(File { defaults: self.settings(table, &["models", "version"])?, models })
    }

    fn table<'a>(&self, value: &'a Value) -> Result<&'a DeTable<'a>, Usage> {
        let message = "each model needs a table of its own. Write [models.NAME] above its keys.";
        value.get_ref().as_table().ok_or_else(|| self.fault(value.span().start, message))
    }

    fn model(&self, name: &str, table: &DeTable) -> Result<NamedModel, Usage> {
        if let Some((key, _)) = table.iter().find(|(_, value)| value.get_ref().is_table()) {
            let whole = format!("{name}.{}", key.get_ref());
            let message = format!("a name with a dot needs quotes. Write [models.{whole:?}].");
            return Err(self.fault(key.span().start, message));
        }
        let model = table.get("model").map(|model| self.text_of("model", model)).transpose()?;
        let model = model.map_or(name.into(), |text| {
            let path = self.resolved(&text);
            let is_path = text.starts_with(['~', '.']) || path.exists();
            let is_file = text.ends_with(".gguf") && !text.contains(':');
            if is_path || is_file { path.into() } else { text.into() }
        });
        Ok(NamedModel { name: name.into(), model, settings: self.settings(table, &["model"])? })
    }

    /// The table's `own` keys are no flags.
    fn settings(&self, table: &DeTable, own: &[&str]) -> Result<Vec<Setting>, Usage> {
        let mut settings = Vec::<Setting>::new();
        for (key, value) in in_order(table).filter(|(key, _)| !own.contains(&&**key.get_ref())) {
            let fault = |message| self.fault(key.span().start, message);
            let flag = self.flag(key.get_ref(), own).map_err(fault)?;
            let setting = Setting::checked(flag, &self.values(flag, value)?).map_err(fault)?;
            let conflicts = |other: &&Setting| {
                self.commands.iter().any(|command| setting.conflicts(other, command))
            };
            if let Some(other) = settings.iter().find(conflicts) {
                let (this, other) = (&setting.key, &other.key);
                return Err(fault(format!("`{this}` conflicts with `{other}`. Leave one out.")));
            }
            settings.push(setting);
        }
        Ok(settings)
    }

    fn flag<'a>(&'a self, key: &str, own: &[&'a str]) -> Result<&'a Arg, String> {
        let flags = || self.commands.iter().flat_map(|command| setting::flags(command));
        flags().find(|flag| setting::key(flag) == key).ok_or_else(|| match key {
            "model" => "`model` belongs to a named model. Write [models.NAME] above it.".into(),
            "version" => "`version` belongs to the whole file. Move it to the top.".into(),
            _ => {
                let nearest = setting::nearest(key, flags().map(setting::key).chain(own.to_vec()));
                format!("there is no key {key:?}. The nearest is `{nearest}`.")
            }
        })
    }

    fn values(&self, flag: &Arg, value: &Value) -> Result<Vec<OsString>, Usage> {
        let is_path = flag.get_value_parser().type_id() == value_parser!(PathBuf).type_id();
        let read = |value: &Value| match value.get_ref() {
            DeValue::Boolean(is_on) if setting::is_switch(flag) => Ok(is_on.to_string().into()),
            _ => self.text_of(setting::key(flag), value).map(|text| {
                if is_path && !text.is_empty() { self.resolved(&text).into() } else { text.into() }
            }),
        };
        let items = value.get_ref().as_array().map_or(std::slice::from_ref(value), |items| items);
        items.iter().map(read).collect()
    }

    /// A text or a number, as it would be typed after its flag.
    fn text_of(&self, key: &str, value: &Value) -> Result<String, Usage> {
        match value.get_ref() {
            DeValue::String(text) => Ok(text.to_string()),
            DeValue::Integer(number) => Ok(i128::from_str_radix(number.as_str(), number.radix())
                .map_or_else(|_| number.to_string(), |number| number.to_string())),
            DeValue::Float(number) => Ok(number.to_string()),
            other => {
                let message =
                    format!("`{key}` takes no {}. Give a text or a number.", other.type_str());
                Err(self.fault(value.span().start, message))
            }
        }
    }

    /// A relative path starts from the file's folder, wherever the command is run.
    fn resolved(&self, path: &str) -> PathBuf {
        self.path.with_file_name("").join(folders::with_home(Path::new(path)))
    }

    fn line_index(&self, offset: usize) -> usize {
        self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }

    fn fault(&self, offset: usize, message: impl AsRef<str>) -> Usage {
        let line = 1 + self.line_index(offset);
        Usage(format!("{}, line {line}: {}", self.path.display(), message.as_ref()))
    }
}

/// So that the first fault in the file is the one that is reported.
fn in_order<'a>(table: &'a DeTable) -> impl Iterator<Item = (&'a Key<'a>, &'a Value<'a>)> {
    let mut entries = Vec::from_iter(table);
    entries.sort_by_key(|(key, _)| key.span().start);
    entries.into_iter()
}
