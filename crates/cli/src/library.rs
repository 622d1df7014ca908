//! The models that a server may load: its own, and with `--switch` those that a request names.

use std::path::{Path, PathBuf};

use spillway_engine::{Model, Options, Service, VisionOptions};
use spillway_hub::{Hub, SHORT_NAMES};
use spillway_server::{Description, Library, QUEUE_LIMIT};

use crate::load;
use crate::output::explain;

struct Entry {
    /// The first is the one that is listed.
    names: Vec<String>,
    path: PathBuf,
    description: Option<Description>,
}

/// What was installed at the start. A request never opens a path of its own, or starts a download.
pub struct Installed {
    /// The first is the model on the command line.
    entries: Vec<Entry>,
    options: Options,
    vision: VisionOptions,
}

impl Installed {
    /// The model on the command line, which may have to be loaded again.
    pub fn only(model: &Path, name: String, options: Options, vision: VisionOptions) -> Self {
        let path =
            Hub::from_environment().find(model).ok().flatten().unwrap_or_else(|| model.into());
        Self {
            entries: vec![Entry { names: vec![name], path, description: None }],
            options,
            vision,
        }
    }

    /// Opens each model to describe it, so it comes before the first model takes the memory.
    pub fn with_others(mut self) -> Self {
        let hub = Hub::from_environment();
        self.entries[0].description = self.describe(0);
        for (short, _) in SHORT_NAMES {
            hub.find(Path::new(short)).into_iter().flatten().for_each(|path| self.add(short, path));
        }
        for model in hub.list().into_iter().filter(|model| model.is_whole) {
            self.add(&model.name, model.path);
        }
        self
    }

    fn add(&mut self, name: &str, path: PathBuf) {
        let is_same = |entry: &Entry| entry.path.canonicalize().ok() == path.canonicalize().ok();
        if let Some(known) = self.entries.iter().position(is_same) {
            return self.entries[known].names.push(name.into());
        }
        let position = self.entries.len();
        self.entries.push(Entry { names: vec![name.into()], path, description: None });
        self.entries[position].description = self.describe(position);
        self.entries.pop_if(|entry| entry.description.is_none());
    }

    fn describe(&self, position: usize) -> Option<Description> {
        let entry = &self.entries[position];
        let model = Model::open_with(&entry.path, &self.vision(position)).ok()?;
        let defaults = self.defaults(&entry.names[0], &model);
        Some(Description::new(&model, &defaults, self.options.context))
    }

    fn vision(&self, position: usize) -> VisionOptions {
        let mut vision = self.vision.clone();
        vision.mmproj.take_if(|_| position > 0);
        vision
    }

    fn position(&self, name: &str) -> Option<usize> {
        // Ollama's clients add a tag to a name that has none.
        let is_it = |known: &String| known.eq_ignore_ascii_case(name.trim_end_matches(":latest"));
        self.entries.iter().position(|entry| entry.names.iter().any(is_it))
    }

    fn start(&self, position: usize) -> anyhow::Result<Service> {
        let (entry, mut options) = (&self.entries[position], self.options.clone());
        let model = load::open_path(&entry.path, &self.vision(position))?;
        options.context = options.context.map(|context| context.min(model.maximum_context()));
        options.copies.retain(|_| position == 0);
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
}
