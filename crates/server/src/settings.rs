//! What the program that starts a server gives it.

use std::sync::Arc;
use std::time::Duration;

use spillway_engine::{Model, Service};

use crate::{Defaults, Fetcher};

/// Who may use the server, and what it calls its model.
#[derive(Clone)]
#[non_exhaustive]
pub struct Settings {
    pub model_name: String,
    /// Those of that model.
    pub defaults: Defaults,
    /// Where a request that names another model gets it from.
    pub library: Option<Arc<dyn Library>>,
    /// Asked of every route but `/health` and the chat page's files.
    pub api_key: Option<String>,
    /// Names that the server answers to, besides `localhost` and addresses. `*` is any.
    pub allowed_hosts: Vec<String>,
    /// Origins whose pages may call the server, besides its own. `*` is any.
    pub allowed_origins: Vec<String>,
    /// Without it, an image at a URL is refused.
    pub fetcher: Option<Fetcher>,
    /// The longest silence in a stream.
    pub keep_alive: Duration,
}

impl Settings {
    pub fn new(model_name: impl Into<String>) -> Self {
        Self {
            model_name: model_name.into(),
            defaults: Defaults::default(),
            library: None,
            api_key: None,
            allowed_hosts: Vec::new(),
            allowed_origins: Vec::new(),
            fetcher: None,
            keep_alive: Duration::from_secs(10),
        }
    }
}

/// The models that a request may ask for. Only one is loaded at a time.
pub trait Library: Send + Sync {
    /// One for each model, among them [`Settings::model_name`].
    fn names(&self) -> Vec<&str>;

    /// The one of those that `name` stands for, if any.
    fn listed_name(&self, name: &str) -> Option<&str>;

    /// It is called only once the last model has freed its memory.
    fn load(&self, name: &str) -> Result<Service, String>;

    /// What requests get from `model`, which has been loaded as `name`.
    fn defaults(&self, _name: &str, _model: &Model) -> Defaults {
        Defaults::default()
    }
}
