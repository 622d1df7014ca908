use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use jiff::Timestamp;
use spillway_engine::Service;

use crate::openai::Store;
use crate::{Library, Settings, limits};

/// What all requests to one model share.
pub struct App {
    pub service: Arc<Service>,
    pub settings: Settings,
    pub pools: limits::Pools,
    pub store: Store,
    pub started: Timestamp,
    /// Accepted requests whose clients are still there.
    pub open_requests: AtomicUsize,
    is_loaded: AtomicBool,
    /// The latest request asked for the model to be unloaded.
    is_expired: AtomicBool,
}

impl App {
    /// It takes over what outlives a model from the one `before` it.
    pub fn new(service: Arc<Service>, settings: Settings, before: Option<&Self>) -> Self {
        Self {
            service,
            settings,
            pools: before.map_or_else(limits::Pools::new, |app| app.pools.clone()),
            store: before.map(|app| app.store.clone()).unwrap_or_default(),
            started: before.map_or_else(Timestamp::now, |app| app.started),
            open_requests: AtomicUsize::new(0),
            is_loaded: AtomicBool::new(true),
            is_expired: AtomicBool::new(false),
        }
    }

    /// The library, if requests may choose from it.
    pub fn choices(&self) -> Option<&dyn Library> {
        self.settings.library.as_deref().filter(|_| self.settings.switches)
    }

    /// This model's name, and then those of the others.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let (own, names) = (&*self.settings.model_name, self.choices().map(Library::names));
        [own].into_iter().chain(names.into_iter().flatten().filter(move |name| *name != own))
    }

    pub fn is_loaded(&self) -> bool {
        self.is_loaded.load(Relaxed)
    }

    /// Without a library, the model could not be loaded again, and so it stays.
    pub fn set_expired(&self, is_expired: bool) {
        self.is_expired.store(is_expired && self.settings.library.is_some(), Relaxed);
    }

    /// Whether it is to be unloaded, and no answer is left to wait for.
    pub fn is_spent(&self) -> bool {
        self.is_expired.load(Relaxed) && self.open_requests.load(Relaxed) == 0
    }

    /// The caller has the turn to parse, so no request is accepted meanwhile.
    pub fn unload_if_spent(&self) {
        if self.is_spent() {
            self.unload();
        }
    }

    pub fn unload(&self) {
        if self.is_loaded.swap(false, Relaxed) {
            self.service.close();
            tracing::info!(model = self.settings.model_name, "unloaded");
        }
    }
}
