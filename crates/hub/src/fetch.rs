//! Small files from anywhere, such as the images that a request names.

use std::io::Read;
use std::time::Duration;

use ureq::Agent;

use crate::client::tls;

const TIMEOUT: Duration = Duration::from_secs(20);

/// The body at an `http` or `https` URL, or why it cannot be had. No token is sent, and no redirect
/// is followed, so that only the URL's own host is asked.
pub fn fetch(url: &str, limit_bytes: usize) -> Result<Vec<u8>, String> {
    let config = Agent::config_builder()
        .http_status_as_error(false)
        .max_redirects(0)
        .user_agent(concat!("spillway/", env!("CARGO_PKG_VERSION")))
        .timeout_global(Some(TIMEOUT))
        .tls_config(tls());
    let response = config.build().new_agent().get(url).call().map_err(|error| error.to_string())?;
    if !response.status().is_success() {
        return Err(format!("status {}", response.status().as_u16()));
    }
    let mut body = Vec::new();
    let mut reader = response.into_body().into_reader().take(limit_bytes as u64 + 1);
    reader.read_to_end(&mut body).map_err(|error| error.to_string())?;
    if body.len() > limit_bytes {
        return Err(format!("it has more than the {limit_bytes} bytes that there is room for"));
    }
    Ok(body)
}
