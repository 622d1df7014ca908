//! The models that a server has: its own, and with `--switch` those that a request may name.

use std::path::{Path, PathBuf};

use anyhow::Result;
use spillway_engine::{Model, Service};
use spillway_hub::{Hub, SHORT_NAMES};
use spillway_server::{Defaults, Description, Library, QUEUE_LIMIT};

use super::flags::Serve;
use crate::load;
use crate::output::explain;
use crate::settings::Invocation;

pub struct Entry {
    /// The first is the one that is listed.
    pub names: Vec<String>,
    pub path: PathBuf,
    pub flags: Serve,
    /// Whether it is named in the settings file, and so differs from other entries with its path.
    is_named: bool,
    /// Only `--switch` needs it, and a model that cannot be opened has none.
    description: Option<Description>,
}

impl Entry {
    fn new(name: &str, path: PathBuf, invocation: &Invocation) -> Result<Self> {
        let (flags, is_named) = (invocation.flags::<Serve>()?, invocation.model_name().is_some());
        let open = || Model::open_with(&path, &flags.load.vision.options()).ok();
        let description = flags.switch.then(open).flatten().map(|model| {
            Description::new(&model, &flags.defaults.defaults(&model), flags.options().context)
        });
        Ok(Self { names: vec![name.into()], path, flags, is_named, description })
    }
}

/// As `launch` tells it to an agent. A name may come from a file's, and opencode would expand a
/// `{file:...}` in it.
pub fn plain_name(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric() && !"._".contains(c), "-")
}

/// What was installed at the start. A request never opens a path of its own, or starts a download.
pub struct Installed {
    /// The first is the model on the command line.
    entries: Vec<Entry>,
}

impl Installed {
    /// Opens each model to describe it, so it comes before the first model takes the memory.
    pub fn find(invocation: &Invocation) -> Result<Self> {
        let (hub, flags) = (Hub::from_environment(), invocation.flags::<Serve>()?);
        let locate = |model: &Path| hub.find(model).ok().flatten();
        let path = locate(&flags.load.model).unwrap_or_else(|| flags.load.model.clone());
        let first = Entry::new(&flags.model_name(invocation), path, invocation)?;
        let mut library = Self { entries: vec![first] };
        if !flags.switch {
            return Ok(library);
        }
        for name in invocation.model_names().chain(SHORT_NAMES.iter().map(|(short, _)| *short)) {
            let invocation = invocation.for_model(name);
            if let Some(path) = locate(&invocation.flags::<Serve>()?.load.model) {
                library.add(name, path, &invocation)?;
            }
        }
        for model in hub.list().into_iter().filter(|model| model.is_whole) {
            library.add(&model.name, model.path, &invocation.for_model(&model.name))?;
        }
        Ok(library)
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    fn add(&mut self, name: &str, path: PathBuf, invocation: &Invocation) -> Result<()> {
        let is_same = |entry: &Entry| {
            !entry.is_named && entry.path.canonicalize().ok() == path.canonicalize().ok()
        };
        match self.entries.iter().position(is_same).filter(|_| invocation.model_name().is_none()) {
            _ if self.spellings().iter().any(|known| known.eq_ignore_ascii_case(name)) => {}
            Some(known) => self.entries[known].names.push(name.into()),
            None => {
                let entry = Entry::new(name, path, invocation)?;
                self.entries.extend(entry.description.is_some().then_some(entry));
            }
        }
        Ok(())
    }

    fn position(&self, name: &str) -> Option<usize> {
        // Ollama's clients add a tag to a name that has none.
        let name = name.trim_end_matches(":latest");
        let spelled = |spell: fn(&str) -> String| {
            let is_it = |known: &String| spell(known).eq_ignore_ascii_case(name);
            self.entries.iter().position(|entry| entry.names.iter().any(is_it))
        };
        spelled(str::to_owned).or_else(|| spelled(plain_name))
    }

    fn start(&self, position: usize) -> Result<Service> {
        let Entry { path, flags, .. } = &self.entries[position];
        let model = load::open_path(path, &flags.load.vision.options())?;
        let mut options = flags.options();
        options.context = options.context.map(|context| context.min(model.maximum_context()));
        Ok(Service::start(load::load(load::plan(&model, &options)?)?, QUEUE_LIMIT)?)
    }
}

impl Library for Installed {
    fn names(&self) -> Vec<&str> {
        self.entries.iter().map(|entry| &*entry.names[0]).collect()
    }

    fn listed_name(&self, name: &str) -> Option<&str> {
        self.position(name).map(|position| &*self.entries[position].names[0])
    }

    fn spellings(&self) -> Vec<&str> {
        self.entries.iter().flat_map(|entry| &entry.names).map(String::as_str).collect()
    }

    fn description(&self, name: &str) -> Option<&Description> {
        self.entries[self.position(name)?].description.as_ref()
    }

    fn load(&self, name: &str) -> Result<Service, String> {
        let position = self.position(name).ok_or("it is not installed.")?;
        self.start(position).map_err(|error| explain(&error))
    }

    fn defaults(&self, name: &str, model: &Model) -> Defaults {
        let entry = self.position(name).map(|position| &self.entries[position]);
        entry.map(|entry| entry.flags.defaults.defaults(model)).unwrap_or_default()
    }
}
