//! A model's configuration, from `config.json` or GGUF metadata.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use serde_json::Value;
use spillway_formats::{Catalog, Error, Metadata, Result, Source};

/// What a setting or a tensor is called in a Hugging Face or MLX folder, and then in a GGUF.
/// It is empty where a format does not have it.
#[derive(Clone, Copy, Debug)]
pub struct Name(pub &'static str, pub &'static str);

/// Parts of tensors' names, each with what other converters write in its place.
pub type Synonyms = &'static [(&'static str, &'static str)];

/// `name`, unless the files have the tensor only under one of the `synonyms`.
pub fn spelling(catalog: &Catalog, name: String, synonyms: Synonyms) -> String {
    if catalog.contains(&name) {
        return name;
    }
    let mut others = synonyms.iter().map(|(usual, other)| name.replacen(usual, other, 1));
    others.find(|other| catalog.contains(other)).unwrap_or(name)
}

/// The most floats in one token's activations; real models stay under 20,000.
pub const MAXIMUM_WIDTH: usize = 1 << 17;

/// The models whose towers are passed over.
const WITH_UNUSED_TOWERS: &[&str] = &["deepseek_v41", "glm5_next", "inkling2_loop"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Setting<'a> {
    /// Missing, which stands for the default.
    Absent,
    /// Null, or an empty list or object. Few settings take that, and it is never their default.
    Null,
    Flag(bool),
    Number(f64),
    Text(&'a str),
    Other,
}

#[derive(Clone, Copy)]
pub struct Settings<'a> {
    source: &'a Source,
    /// The `model_type`, or the GGUF's architecture.
    pub architecture: &'a str,
    /// Whether a GGUF's count of layers includes the draft layers that it names.
    pub counts_draft_layers: bool,
    asked: Option<&'a Asked>,
}

/// The keys of a GGUF that have been looked at.
pub type Asked = RefCell<HashSet<String>>;

impl<'a> Settings<'a> {
    pub fn new(source: &'a Source) -> Result<Self> {
        let (key, architecture) = match source {
            Source::Folder(folder) => ("model_type", folder.config["model_type"].as_str()),
            Source::Gguf(gguf) => ("general.architecture", gguf.string("general.architecture")),
        };
        let settings = Self {
            source,
            architecture: architecture.unwrap_or_default(),
            counts_draft_layers: true,
            asked: None,
        };
        match architecture {
            Some(_) => Ok(settings),
            None => Err(Error::unexpected(&settings.path(), format!("has no `{key}`"))),
        }
    }

    /// The same settings, which note in `asked` what is read from them.
    pub fn noting(self, asked: &'a Asked) -> Self {
        Self { asked: Some(asked), ..self }
    }

    pub fn path(&self) -> PathBuf {
        match self.source {
            Source::Folder(folder) => folder.config_path(),
            Source::Gguf(gguf) => gguf.path().to_owned(),
        }
    }

    pub fn gguf(&self) -> Option<&'a Metadata> {
        match self.source {
            Source::Folder(_) => None,
            Source::Gguf(gguf) => Some(gguf),
        }
    }

    /// The key as the file spells it.
    pub fn key(&self, name: Name) -> String {
        match self.source {
            Source::Folder(_) => name.0.to_owned(),
            Source::Gguf(_) => {
                let key = format!("{}.{}", self.architecture, name.1);
                self.asked.inspect(|asked| _ = asked.borrow_mut().insert(key.clone()));
                key
            }
        }
    }

    /// The object of `config.json` that a dotted path starts in. As in transformers, a model with a
    /// tower has its decoder's settings in `text_config`, and takes none from around that.
    fn section(&self, path: &str) -> &'a Value {
        let Source::Folder(folder) = self.source else { return &Value::Null };
        let (outer, inner) = (&folder.config, &folder.config["text_config"]);
        let is_outer = path.starts_with("vision_config.")
            || path == "tie_word_embeddings" && outer.get(path).is_some();
        let has_tower = crate::vision::is_possible(self.architecture)
            || WITH_UNUSED_TOWERS.contains(&self.architecture);
        let has_inner = inner.is_object() && has_tower;
        if has_inner && !is_outer { inner } else { outer }
    }

    /// The value at a dotted path of `config.json`; null if there is none.
    pub fn json(&self, path: &str) -> &'a Value {
        path.split('.').fold(self.section(path), |value, key| &value[key])
    }

    fn get_json(&self, path: &str) -> Setting<'a> {
        let mut value = self.section(path);
        for key in path.split('.') {
            value = match value.get(key) {
                Some(inner) => inner,
                None if value.is_object() || value.is_null() => return Setting::Absent,
                None => return Setting::Other,
            };
        }
        match value {
            Value::Null => Setting::Null,
            Value::Array(list) if list.is_empty() => Setting::Null,
            Value::Object(entries) if entries.is_empty() => Setting::Null,
            Value::Bool(flag) => Setting::Flag(*flag),
            Value::String(text) => Setting::Text(text),
            value => value.as_f64().map_or(Setting::Other, Setting::Number),
        }
    }

    pub fn get(&self, name: Name) -> Setting<'a> {
        let Some(gguf) = self.gguf() else { return self.get_json(name.0) };
        let key = self.key(name);
        (gguf.float(&key).map(Setting::Number))
            .or(gguf.boolean(&key).map(Setting::Flag))
            .or(gguf.string(&key).map(Setting::Text))
            .unwrap_or(if gguf.contains(&key) { Setting::Other } else { Setting::Absent })
    }

    /// Whether the setting has a value, which null is not.
    pub fn is_set(&self, name: Name) -> bool {
        !matches!(self.get(name), Setting::Absent | Setting::Null)
    }

    /// Refuses files that lack a setting whose default would be a guess, or is not supported.
    pub fn require(&self, name: Name) -> Result<()> {
        let is_of_format = !(if self.gguf().is_some() { name.1 } else { name.0 }).is_empty();
        if is_of_format && !self.is_set(name) {
            return Err(Error::unexpected(&self.path(), format!("has no `{}`", self.key(name))));
        }
        Ok(())
    }

    /// The first of several spellings that is present, or else the first of all.
    pub fn first_of(&self, names: &[Name]) -> Name {
        *names.iter().find(|&&name| self.get(name) != Setting::Absent).unwrap_or(&names[0])
    }

    pub fn count(&self, name: Name, range: RangeInclusive<usize>) -> Result<usize> {
        self.require(name)?;
        self.optional_count(name, range)?.ok_or_else(|| self.invalid(name, "given"))
    }

    pub fn optional_count(
        &self,
        name: Name,
        range: RangeInclusive<usize>,
    ) -> Result<Option<usize>> {
        let (least, most) = range.into_inner();
        match self.get(name) {
            Setting::Absent => Ok(None),
            Setting::Number(number)
                if number.fract() == 0.0 && (least as f64..=most as f64).contains(&number) =>
            {
                Ok(Some(number as usize))
            }
            _ => Err(self.invalid(name, format_args!("a whole number from {least} to {most}"))),
        }
    }

    /// A list of whole numbers or flags, if that is what the setting is.
    pub fn integers(&self, name: Name) -> Option<Vec<i64>> {
        match self.gguf() {
            Some(gguf) => gguf.integers(&self.key(name)),
            None => self.json(name.0).as_array()?.iter().map(Value::as_i64).collect(),
        }
    }

    /// The same for a setting that can only be such a list.
    pub fn list(&self, name: Name) -> Result<Option<Vec<i64>>> {
        match self.integers(name) {
            None if self.get(name) != Setting::Absent => {
                Err(self.invalid(name, "a list of whole numbers"))
            }
            list => Ok(list),
        }
    }

    /// A multiplier above zero. In a GGUF, zero stands for the default.
    pub fn scale(&self, name: Name, default: f32) -> Result<f32> {
        let is_unset = self.gguf().is_some() && self.get(name) == Setting::Number(0.0);
        if is_unset { Ok(default) } else { self.positive(name, default) }
    }

    /// A number above zero.
    pub fn positive(&self, name: Name, default: f32) -> Result<f32> {
        match self.get(name) {
            Setting::Absent => Ok(default),
            Setting::Number(number) if number > 0.0 && (number as f32).is_normal() => {
                Ok(number as f32)
            }
            _ => Err(self.invalid(name, "a number above zero")),
        }
    }

    /// The same, where no default is taken.
    pub fn required_positive(&self, name: Name) -> Result<f32> {
        self.require(name).and_then(|()| self.positive(name, 1.0))
    }

    pub fn flag(&self, name: Name, default: bool) -> Result<bool> {
        match self.get(name) {
            Setting::Absent => Ok(default),
            Setting::Flag(flag) => Ok(flag),
            _ => Err(self.invalid(name, "true or false")),
        }
    }

    /// Refuses a `feature` that is not implemented, unless the setting is absent or `harmless`.
    pub fn refuse(&self, feature: &str, name: Name, harmless: &[Setting]) -> Result<()> {
        let setting = self.get(name);
        if setting == Setting::Absent || harmless.contains(&setting) {
            return Ok(());
        }
        let cause = format!("{} asks for {feature}, which is not supported", self.quote(name));
        Err(Error::unsupported(&self.path(), cause, "Use a version of the model without it"))
    }

    pub fn invalid(&self, name: Name, expected: impl Display) -> Error {
        self.beyond_limits(format_args!("{} must be {expected}", self.quote(name)))
    }

    pub fn beyond_limits(&self, cause: impl Display) -> Error {
        Error::unexpected(&self.path(), cause)
    }

    fn quote(&self, name: Name) -> String {
        let key = self.key(name);
        match self.get(name) {
            Setting::Flag(flag) => format!("`{key}` ({flag})"),
            Setting::Number(number) if number.abs() < 1e20 => format!("`{key}` ({number})"),
            Setting::Number(number) => format!("`{key}` ({number:e})"),
            Setting::Text(text) => format!("`{key}` ({text})"),
            Setting::Null => format!("`{key}` ({})", self.json(name.0)),
            Setting::Absent | Setting::Other => format!("`{key}`"),
        }
    }
}
