use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use jiff::Timestamp;
use spillway_engine::Service;

use crate::{Settings, limits};

/// What all requests share.
pub struct App {
    pub service: Arc<Service>,
    pub settings: Settings,
    pub pools: limits::Pools,
    pub started: Timestamp,
    /// Accepted requests whose clients are still there.
    pub open_requests: AtomicUsize,
}

impl App {
    /// The models that are not loaded.
    pub fn other_names(&self) -> impl Iterator<Item = &str> {
        let names = self.settings.library.iter().flat_map(|library| library.names());
        names.filter(|name| *name != self.settings.model_name)
    }
}
