//! Requests to one of the user's servers.

use std::io::Read;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::Value;
use spillway_server::Owner;
use ureq::http::{Method, Request, Response};
use ureq::{Agent, Body};

use super::record::Record;
use crate::output::Wait;

pub const GLANCE: Duration = Duration::from_millis(50);
/// A server answers these from a thread that does nothing slow.
const QUICK: Duration = Duration::from_secs(5);
/// Longer than a proof, and than any error.
const SHORT_BYTES: u64 = 4096;

#[derive(Clone)]
pub struct Client {
    pub record: Record,
    agent: Agent,
}

impl Client {
    pub fn new(record: Record) -> Self {
        let config = Agent::config_builder().proxy(None).max_redirects(0);
        Self { record, agent: config.http_status_as_error(false).build().into() }
    }

    /// Waits for a server that has just been started.
    pub fn when_loaded(record: Record) -> Self {
        let wait = Wait::new();
        while record.is_loading() {
            wait.show(&format!("The server at {} is loading its model", record.url()));
            std::thread::sleep(GLANCE);
        }
        Self::new(record)
    }

    /// What `/status` says.
    pub fn status(&self) -> Result<Value> {
        let response = accepted(self.send(Method::GET, "/status", &[], Some(QUICK))?)?;
        Ok(serde_json::from_slice(&response.into_body().read_to_vec()?)?)
    }

    /// For a route that answers at once, with nothing.
    pub fn tell(&self, route: &str) -> Result<()> {
        accepted(self.send(Method::POST, route, &[], Some(QUICK))?).map(drop)
    }

    /// It waits for as long as the server takes, and any status is a result.
    pub fn post(&self, route: &str, body: &[u8]) -> Result<Response<Body>> {
        self.send(Method::POST, route, body, None)
    }

    /// Another program may have the port by now, so the server first proves itself on the connection
    /// that the keys will take.
    fn send(
        &self,
        method: Method,
        route: &str,
        body: &[u8],
        patience: Option<Duration>,
    ) -> Result<Response<Body>> {
        let Record { secret, api_key, .. } = &self.record;
        self.check_proof().map_err(|_| anyhow!("it does not answer"))?;
        let mut request = Request::builder().method(method).uri(self.record.url() + route);
        request = request.header(Owner::HEADER, secret);
        if let Some(key) = api_key {
            request = request.header("x-api-key", key);
        }
        let request = self.agent.configure_request(request.body(body)?);
        let request = request.timeout_global(patience).build();
        self.agent.run(request).map_err(|_| anyhow!("it does not answer"))
    }

    fn check_proof(&self) -> Result<()> {
        let challenge = random_key()?;
        let request = self.agent.get(format!("{}/owner/proof/{challenge}", self.record.url()));
        let mut response = request.config().timeout_global(Some(QUICK)).build().call()?;
        let proof = response.body_mut().with_config().limit(SHORT_BYTES).read_to_string()?;
        ensure!(proof == Owner::proof(&self.record.secret, &challenge));
        Ok(())
    }
}

/// The response, or else the server's error.
pub fn accepted(response: Response<Body>) -> Result<Response<Body>> {
    if response.status().is_success() {
        return Ok(response);
    }
    let (status, body) = (response.status(), response.into_body().into_reader());
    let json: Value = serde_json::from_reader(body.take(SHORT_BYTES)).unwrap_or_default();
    let message = json["error"].as_str().or(json["error"]["message"].as_str());
    bail!("{}", message.unwrap_or(status.as_str()).trim_end_matches('.'))
}

/// It keeps the machine's other users out.
pub fn random_key() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| anyhow!("cannot draw a random key: {error}."))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}
