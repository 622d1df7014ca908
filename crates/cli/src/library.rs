//! `spillway serve --switch`: the models that a request may ask for by name.

use std::path::{Path, PathBuf};

use spillway_engine::{Model, Options, Service, VisionOptions};
use spillway_hub::{Hub, SHORT_NAMES};
use spillway_server::{Library, QUEUE_LIMIT};

use crate::load;
use crate::output::{explain, note, one_line};

struct Entry {
    /// The first is the one that is listed.
    names: Vec<String>,
    path: PathBuf,
}

/// What was installed at the start. A request never opens a path of its own, or starts a download.
pub struct Installed {
    /// The first is the model on the command line.
    entries: Vec<Entry>,
    options: Options,
    vision: VisionOptions,
}

impl Installed {
    /// Reads each model's header, so it comes before the first model takes the memory.
    pub fn find(first: &Path, first_name: String, options: Options, vision: VisionOptions) -> Self {
        let hub = Hub::from_environment();
        let locate = |model: &Path| hub.find(model).ok().flatten();
        let path = locate(first).unwrap_or_else(|| first.into());
        let mut library =
            Self { entries: vec![Entry { names: vec![first_name], path }], options, vision };
        for (short, _) in SHORT_NAMES {
            locate(Path::new(short)).into_iter().for_each(|path| library.add(short, path));
        }
        for model in hub.list().into_iter().filter(|model| model.is_whole) {
            library.add(&model.name, model.path);
        }
        library
    }

    fn add(&mut self, name: &str, path: PathBuf) {
        let is_same = |entry: &Entry| entry.path.canonicalize().ok() == path.canonicalize().ok();
        match self.entries.iter().position(is_same) {
            Some(known) => self.entries[known].names.push(name.into()),
            None if Model::family_at(&path).is_ok() => {
                self.entries.push(Entry { names: vec![name.into()], path });
            }
            None => {}
        }
    }

    fn position(&self, name: &str) -> Option<usize> {
        // Ollama's clients add a tag to a name that has none.
        let is_it = |known: &String| known.eq_ignore_ascii_case(name.trim_end_matches(":latest"));
        self.entries.iter().position(|entry| entry.names.iter().any(is_it))
    }

    fn start(&self, position: usize) -> anyhow::Result<Service> {
        let (entry, mut options) = (&self.entries[position], self.options.clone());
        note(format_args!("Loading {}.", one_line(&entry.names[0])));
        let mut vision = self.vision.clone();
        vision.mmproj.take_if(|_| position > 0);
        let model = load::open_path(&entry.path, &vision)?;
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

    fn load(&self, name: &str) -> Result<Service, String> {
        let position = self.position(name).ok_or("it is not installed.")?;
        self.start(position).map_err(|error| explain(&error))
    }
}
