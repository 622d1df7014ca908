//! HTTP requests to the hub.

use std::ops::Range;
use std::time::Duration;

use ureq::http::Response;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::Error;
use crate::error::excerpt;

const MAX_REDIRECTS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a server may stay silent. A mirror can take a while to start on a large file.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);

/// Failures in a row that brought a download no further.
const MAX_FAILURES: u32 = 8;
/// The hub counts requests over five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

/// How hard the hub is pressed.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    pub connections: usize,
    /// What one request asks for.
    pub piece_bytes: u64,
    /// The wait after a failure. It doubles with each one in a row.
    pub first_pause: Duration,
}

impl Default for Pace {
    /// 100 GB takes 1,500 requests, and the network may be gone for half a minute.
    fn default() -> Self {
        Self { connections: 8, piece_bytes: 64 << 20, first_pause: Duration::from_millis(250) }
    }
}

impl Pace {
    /// How long to wait after so many failures in a row and why, or the error to give up with.
    pub(crate) fn pause(&self, error: Error, failures: u32) -> Result<(Duration, String), Error> {
        match error {
            Error::Network { cause, wait, .. }
                if failures < MAX_FAILURES && wait <= Some(LONGEST_WAIT) =>
            {
                Ok((
                    (self.first_pause * (1 << (failures - 1))).max(wait.unwrap_or_default()),
                    cause,
                ))
            }
            error => Err(error),
        }
    }
}

pub(crate) struct Client<'a> {
    agent: Agent,
    pub pace: Pace,
    pub endpoint: &'a str,
    token: Option<&'a str>,
}

impl<'a> Client<'a> {
    pub fn new(endpoint: &'a str, token: Option<&'a str>, pace: Pace) -> Self {
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_connections(2 * pace.connections)
            .max_idle_connections_per_host(pace.connections)
            .user_agent(concat!("spillway/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(SILENCE_TIMEOUT))
            .timeout_per_write(Some(SILENCE_TIMEOUT))
            .tls_config(tls())
            .build();
        Self { agent: config.new_agent(), pace, endpoint: endpoint.trim_end_matches('/'), token }
    }

    /// Requests `url`, or a range of it; `what` names it in errors. Redirects are followed
    /// here, so that the token goes only to the endpoint's own scheme, host and port.
    pub fn get(
        &self,
        url: &str,
        range: Option<Range<u64>>,
        what: &str,
    ) -> Result<Response<Body>, Error> {
        let response = self.get_with(self.token, url, range.clone(), what)?;
        // A token that has expired must not keep the user from what needs none.
        if response.status() == 401 && self.token.is_some() {
            let anonymous = self.get_with(None, url, range, what)?;
            return Ok(if anonymous.status().is_success() { anonymous } else { response });
        }
        Ok(response)
    }

    /// The error for an answer that is no success.
    pub fn refusal(&self, response: &Response<Body>, what: &str) -> Error {
        let status = response.status().as_u16();
        let advice = match (status, header(response, "x-error-code"), self.token) {
            (404, Some("RevisionNotFound"), _) => {
                "Check the revision: it has no such branch, tag or commit"
            }
            (401 | 403, Some("GatedRepo"), None) => {
                "It is gated: accept its terms on its page, then run `hf auth login` or set HF_TOKEN"
            }
            (403, _, Some(_)) => {
                "Accept its terms on its page, and check that your token may read it"
            }
            (401, _, Some(_)) => {
                "Check the spelling; for a private or gated model, renew your token with `hf auth login` or in HF_TOKEN"
            }
            (404, _, Some(_)) => {
                "Check the spelling; for a private model, check that your token may read it"
            }
            (401 | 403 | 404, _, None) => {
                "Check the spelling; for a private or gated model, run `hf auth login` or set HF_TOKEN"
            }
            _ => return Error::BadAnswer(format!("it has status {status}")),
        };
        Error::Unavailable { model: excerpt(what), status, advice }
    }

    fn get_with(
        &self,
        token: Option<&str>,
        url: &str,
        range: Option<Range<u64>>,
        what: &str,
    ) -> Result<Response<Body>, Error> {
        let mut url = url.to_owned();
        for _ in 0..MAX_REDIRECTS {
            let mut request = self.agent.get(&url).header("Accept-Encoding", "identity");
            let is_hub = origin(&url) == origin(self.endpoint);
            if let Some(token) = token.filter(|_| is_hub) {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            if let Some(Range { start, end }) = range {
                request = request.header("Range", format!("bytes={start}-{}", end - 1));
            }
            let response = request.call().map_err(|error| Error::network(what, error))?;
            match header(&response, "location") {
                Some(location) if response.status().is_redirection() => {
                    url = follow(&url, location)?;
                }
                _ => return unless_passing(response, is_hub, what),
            }
        }
        Err(Error::BadAnswer(format!("it redirects more than {MAX_REDIRECTS} times")))
    }
}

/// Makes a network error of a refusal that another try may not meet.
fn unless_passing(
    response: Response<Body>,
    is_hub: bool,
    what: &str,
) -> Result<Response<Body>, Error> {
    match response.status().as_u16() {
        status @ (408 | 429 | 500..) => {
            // The hub's own header reads `"api";r=0;t=SECONDS`.
            let reset = || header(&response, "ratelimit")?.split_once(";t=").map(|(_, rest)| rest);
            let seconds = header(&response, "retry-after").or_else(reset);
            let seconds = seconds.and_then(|text| text.trim().parse().ok()).unwrap_or(0);
            let cause = match status {
                429 => "the server has had too many requests (status 429)".into(),
                _ => format!("the server answered with status {status}"),
            };
            let wait = Some(Duration::from_secs(seconds));
            Err(Error::Network { what: excerpt(what), cause, wait })
        }
        // A link to the storage expires, and the hub gives a new one each time.
        status @ (400..=415) if !is_hub => {
            Err(Error::network(what, format!("the hub's link to it was refused (status {status})")))
        }
        _ => Ok(response),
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

#[cfg(any(target_os = "macos", windows))]
pub(crate) fn tls() -> TlsConfig {
    let is_overridden = std::env::var_os("SSL_CERT_FILE").is_some();
    let roots = if is_overridden { root_certificates() } else { RootCerts::PlatformVerifier };
    TlsConfig::builder().provider(ureq::tls::TlsProvider::NativeTls).root_certs(roots).build()
}

#[cfg(not(any(target_os = "macos", windows)))]
#[allow(deprecated, reason = "the successor to ring, aws-lc, takes minutes to build")]
pub(crate) fn tls() -> TlsConfig {
    TlsConfig::builder()
        .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into())
        .root_certs(root_certificates())
        .build()
}
