//! The model that is loaded, and changing it for one that a request names.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use axum::extract::FromRef;

use crate::App;
use crate::admission::Wait;
use crate::failure::{Failure, Kind, Result};

/// Between two looks at whether the answers of the old model have ended.
const GLANCE: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub(crate) struct Host {
    app: Arc<Mutex<Arc<App>>>,
    /// False once a service has been closed, until another has started.
    is_loaded: Arc<AtomicBool>,
}

impl FromRef<Host> for Arc<App> {
    fn from_ref(host: &Host) -> Self {
        host.app()
    }
}

impl Host {
    pub fn new(app: Arc<App>) -> Self {
        Self { app: Arc::new(Mutex::new(app)), is_loaded: Arc::new(true.into()) }
    }

    pub fn app(&self) -> Arc<App> {
        self.app.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// The model for a request that names `wanted`: the loaded one, unless the library has that.
    /// The caller has the turn to parse, so later requests wait in order while this one loads.
    /// `check` may refuse the request before anything changes.
    pub fn serving(
        &self,
        wanted: Option<&str>,
        wait: &Wait,
        check: impl FnOnce(&App) -> Result<()>,
    ) -> Result<Arc<App>> {
        let app = self.app();
        let (Some(library), loaded) = (&app.settings.library, &*app.settings.model_name) else {
            return Ok(app);
        };
        let wanted = wanted.and_then(|name| library.listed_name(name)).unwrap_or(loaded);
        if wanted == loaded && self.is_loaded.load(Ordering::Relaxed) {
            return Ok(app);
        }
        check(&app)?;
        while app.open_requests.load(Ordering::Relaxed) > 0 && !wait.is_given_up() {
            std::thread::sleep(GLANCE);
        }
        if wait.is_given_up() {
            return Err(Failure::invalid("the client has gone."));
        }
        self.is_loaded.store(false, Ordering::Relaxed);
        app.service.close();
        // After a failure, the next request loads the model that it names, or else the old one.
        let service = library.load(wanted).map_err(|cause| {
            Failure::new(Kind::Invalid, format!("{wanted} cannot be loaded: {cause}"))
        })?;
        let mut settings = app.settings.clone();
        settings.model_name = wanted.into();
        settings.defaults = library.defaults(wanted, service.model());
        let next = Arc::new(App {
            service: service.into(),
            settings,
            pools: app.pools.clone(),
            started: app.started,
            open_requests: AtomicUsize::new(0),
        });
        *self.app.lock().unwrap_or_else(PoisonError::into_inner) = next.clone();
        self.is_loaded.store(true, Ordering::Relaxed);
        Ok(next)
    }
}
