//! The model that is loaded, and changing it for one that a request names.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use axum::extract::FromRef;

use crate::App;
use crate::admission::Wait;
use crate::failure::{Failure, Kind, Result};

/// Between two looks at whether the answers of the old model have ended.
const GLANCE: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub(crate) struct Host(Arc<Mutex<Arc<App>>>);

/// How much of the model that it names a request needs.
#[derive(Clone, Copy)]
pub enum Need {
    Nothing,
    Vocabulary,
    Weights,
}

impl FromRef<Host> for Arc<App> {
    fn from_ref(host: &Host) -> Self {
        host.app()
    }
}

impl Host {
    pub fn new(app: Arc<App>) -> Self {
        Self(Arc::new(Mutex::new(app)))
    }

    pub fn app(&self) -> Arc<App> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// The model with the listed name `wanted`, loaded if need be. The caller has the turn to parse,
    /// so later requests wait in order meanwhile. `check` may refuse the request before anything changes.
    pub fn serving(
        &self,
        wanted: &str,
        wait: &Wait,
        check: impl FnOnce(&App) -> Result<Need>,
    ) -> Result<Arc<App>> {
        let app = self.app();
        let is_current = wanted == app.settings.model_name;
        let library = app.settings.library.as_ref().filter(|_| !(is_current && app.is_loaded()));
        let Some(library) = library else { return Ok(app) };
        if let (Need::Nothing, _) | (Need::Vocabulary, true) = (check(&app)?, is_current) {
            return Ok(app);
        }
        while app.open_requests.load(Ordering::Relaxed) > 0 && !wait.is_given_up() {
            std::thread::sleep(GLANCE);
        }
        if wait.is_given_up() {
            return Err(Failure::invalid("the client has gone."));
        }
        app.unload();
        tracing::info!(model = wanted, "loading");
        // After a failure, the next request loads the model that it names, or else the old one.
        let service = library.load(wanted).map_err(|cause| {
            tracing::error!(model = wanted, error = cause, "cannot load");
            Failure::new(Kind::Invalid, format!("{wanted} cannot be loaded: {cause}"))
        })?;
        let mut settings = app.settings.clone();
        settings.model_name = wanted.into();
        settings.defaults = library.defaults(wanted, service.model());
        let next = Arc::new(App::new(service.into(), settings, Some(&app)));
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = next.clone();
        Ok(next)
    }
}
