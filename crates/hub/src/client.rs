//! HTTP requests to the hub.

use std::time::Duration;

use ureq::http::Response;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::Error;

const MAX_REDIRECTS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a server may stay silent. A mirror can take a while to start on a large file.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) struct Client<'a> {
    agent: Agent,
    pub endpoint: &'a str,
    token: Option<&'a str>,
}

impl<'a> Client<'a> {
    pub fn new(endpoint: &'a str, token: Option<&'a str>) -> Self {
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent(concat!("spillway/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(SILENCE_TIMEOUT))
            .timeout_per_write(Some(SILENCE_TIMEOUT))
            .tls_config(tls())
            .build();
        Self { agent: config.new_agent(), endpoint: endpoint.trim_end_matches('/'), token }
    }

    /// Requests `url` from byte `offset` on; `what` names it in errors. Redirects are followed
    /// here, so that the token goes only to the endpoint's own scheme, host and port.
    pub fn get(&self, url: &str, offset: u64, what: &str) -> Result<Response<Body>, Error> {
        let mut url = url.to_owned();
        for _ in 0..MAX_REDIRECTS {
            let mut request = self.agent.get(&url).header("Accept-Encoding", "identity");
            if let Some(token) = self.token.filter(|_| origin(&url) == origin(self.endpoint)) {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            if offset > 0 {
                request = request.header("Range", format!("bytes={offset}-"));
            }
            let response = request.call().map_err(|error| Error::network(what, error))?;
            match header(&response, "location") {
                Some(location) if response.status().is_redirection() => {
                    url = follow(&url, location)?;
                }
                _ => return Ok(response),
            }
        }
        Err(Error::BadAnswer(format!("it redirects more than {MAX_REDIRECTS} times")))
    }
}

pub(crate) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The URL that `location` means in an answer to `url`.
pub(crate) fn follow(url: &str, location: &str) -> Result<String, Error> {
    let scheme = url.split(':').next().unwrap_or_default();
    if location.starts_with("http://") && scheme != "http" {
        Err(Error::BadAnswer("it redirects from HTTPS to HTTP".into()))
    } else if location.starts_with("http://") || location.starts_with("https://") {
        Ok(location.into())
    } else if location.starts_with("//") {
        Ok(format!("{scheme}:{location}"))
    } else if location.starts_with('/') {
        Ok(format!("{}{location}", origin(url)))
    } else {
        let path = url[origin(url).len()..].split('?').next().unwrap_or_default();
        let folder = path.rsplit_once('/').map_or("", |(folder, _)| folder);
        Ok(format!("{}{folder}/{location}", origin(url)))
    }
}

/// Everything before the path.
fn origin(url: &str) -> &str {
    url.match_indices('/').nth(2).map_or(url, |(path_start, _)| &url[..path_start])
}

/// The system's certificates, or those that `SSL_CERT_FILE` and `SSL_CERT_DIR` name. A bare
/// container has none, and gets Mozilla's.
fn root_certificates() -> RootCerts {
    let found = rustls_native_certs::load_native_certs().certs;
    if found.is_empty() {
        return RootCerts::WebPki;
    }
    found.iter().map(|der| Certificate::from_der(der).to_owned()).into()
}

#[cfg(target_os = "macos")]
fn tls() -> TlsConfig {
    let is_overridden = std::env::var_os("SSL_CERT_FILE").is_some();
    let roots = if is_overridden { root_certificates() } else { RootCerts::PlatformVerifier };
    TlsConfig::builder().provider(ureq::tls::TlsProvider::NativeTls).root_certs(roots).build()
}

#[cfg(not(target_os = "macos"))]
#[allow(deprecated, reason = "the successor to ring, aws-lc, takes minutes to build")]
fn tls() -> TlsConfig {
    TlsConfig::builder()
        .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into())
        .root_certs(root_certificates())
        .build()
}
