//! Which of the user's servers a command can use in place of a copy of the model.

use std::path::Path;

use anyhow::{Result, bail};
use serde_json::{Value, json};
use spillway_hub::Hub;

use super::client::{Client, accepted};
use super::files::fingerprint;
use super::offer::{Offer, Resources};
use super::record::Record;
use crate::output::{Wait, note, one_line};

/// A server that has the model loaded.
pub struct Found {
    pub client: Client,
    /// Its name for the model.
    pub name: String,
    pub status: Value,
}

/// Why a server that has the model is not used, if there is one.
#[derive(Default)]
pub struct Unused(Option<String>);

impl Unused {
    pub fn because(record: &Record, cause: anyhow::Error) -> Self {
        let url = record.url();
        Self(Some(format!("Loading a second copy, beside the server at {url}: {cause}.")))
    }

    /// For just before the model loads. Until then the command may fail for a reason of its own.
    pub fn announce(self) {
        self.0.into_iter().for_each(|words| note(one_line(&words)));
    }
}

/// `accept` may give a reason of the caller's own not to use a server.
pub fn find(
    model: &Path,
    wanted: &Resources,
    accept: fn(&Record) -> Result<()>,
) -> Result<Found, Unused> {
    let (records, mut unused) = (Record::all(), Unused::default());
    let path = records.first().and_then(|_| Hub::from_environment().find(model).ok()?);
    let Some(files) = path.as_deref().and_then(fingerprint) else { return Err(unused) };
    let mut candidates = Vec::new();
    for record in &records {
        let offers = Vec::from_iter(record.models.iter().filter(|offer| offer.is_of(&files)));
        if offers.is_empty() {
            continue;
        }
        let client = Client::when_loaded(record.clone());
        match accept(record).and_then(|()| client.status()) {
            Ok(status) => candidates.extend(offers.into_iter().map(|offer| {
                (
                    offer,
                    Found {
                        client: client.clone(),
                        name: offer.name.clone(),
                        status: status.clone(),
                    },
                )
            })),
            Err(cause) if record.is_running() => unused = Unused::because(record, cause),
            Err(_) => {}
        }
    }
    // A server that has to load the model is the last resort.
    candidates.sort_by_key(|(_, found)| !found.is_loaded());
    for (offer, mut found) in candidates {
        match found.suit(offer, wanted) {
            Ok(()) => return Ok(found),
            Err(cause) => unused = Unused::because(&found.client.record, cause),
        }
    }
    Err(unused)
}

impl Found {
    pub fn count(&self, field: &str) -> u64 {
        self.status[field].as_u64().unwrap_or_default()
    }

    fn is_loaded(&self) -> bool {
        self.status["model"] == self.name && self.status["closed"] != true
    }

    /// Fails if the server lacks something. What it chose for itself shows only once it has loaded.
    fn suit(&mut self, offer: &Offer, wanted: &Resources) -> Result<()> {
        let mut own = offer.resources.clone();
        if !self.is_loaded() {
            check(&own, wanted)?;
            let wait = Wait::new();
            wait.show(&format!(
                "The server at {} is loading {}",
                self.client.record.url(),
                self.name
            ));
            let body = json!({"model": self.name}).to_string();
            accepted(self.client.post("/api/generate", body.as_bytes())?)?;
            self.status = self.client.status()?;
        }
        own.add_flag(format!("--backend {}", self.status["backend"].as_str().unwrap_or_default()));
        own.add_amount("--memory", self.count("memory_bytes"));
        own.add_amount("--context", self.count("context"));
        own.add_amount("--parallel", self.count("parallel"));
        check(&own, wanted)
    }
}

fn check(own: &Resources, wanted: &Resources) -> Result<()> {
    own.lacking(wanted).map_or(Ok(()), |words| bail!("it lacks {words}"))
}
