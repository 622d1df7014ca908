//! What the program that starts a server gives it.

use std::sync::Arc;
use std::time::Duration;

use spillway_engine::{Model, Service};

use crate::{Defaults, Description, Fetcher, Owner};

/// Who may use the server, and what it calls its model.
#[derive(Clone)]
#[non_exhaustive]
pub struct Settings {
    pub model_name: String,
    /// Those of that model.
    pub defaults: Defaults,
    /// Where models are loaded from. Without it, the model is never unloaded.
    pub library: Option<Arc<dyn Library>>,
    /// Whether a request may ask for another of the library's models.
    pub switches: bool,
    /// Asked of every route but `/health` and the chat page's files.
    pub api_key: Option<String>,
    /// Without it, there are no routes for the commands of the user who started the server.
    pub owner: Option<Owner>,
    /// Names that the server answers to, besides `localhost` and addresses. `*` is any.
    pub allowed_hosts: Vec<String>,
    /// Origins whose pages may call the server, besides its own. `*` is any.
    pub allowed_origins: Vec<String>,
    /// Without it, an image at a URL is refused.
    pub fetcher: Option<Fetcher>,
    /// The longest silence in a stream.
    pub keep_alive: Duration,
    /// Whether the log has questions, answers, and errors that may quote a request.
    pub logs_text: bool,
}

impl Settings {
    pub fn new(model_name: impl Into<String>) -> Self {
        Self {
            model_name: model_name.into(),
            defaults: Defaults::default(),
            library: None,
            switches: false,
            api_key: None,
            owner: None,
            allowed_hosts: Vec::new(),
            allowed_origins: Vec::new(),
            fetcher: None,
            keep_alive: Duration::from_secs(10),
            logs_text: false,
        }
    }
}

/// The models that a request may ask for. Only one is loaded at a time.
pub trait Library: Send + Sync {
    /// One for each model, among them [`Settings::model_name`].
    fn names(&self) -> Vec<&str>;

    /// The one of those that `name` stands for, if any.
    fn listed_name(&self, name: &str) -> Option<&str>;

    /// Every name that stands for one of those.
    fn spellings(&self) -> Vec<&str>;

    /// It must not open the model, for which there may be no memory.
    fn description(&self, name: &str) -> Option<&Description>;

    /// It is called only once the last model has freed its memory.
    fn load(&self, name: &str) -> Result<Service, String>;

    /// What requests get from `model`, which has been loaded as `name`.
    fn defaults(&self, _name: &str, _model: &Model) -> Defaults {
        Defaults::default()
    }
}
