//! Images that a request gives as URLs. None is fetched unless the server was told to allow its host.

use std::collections::BTreeSet;
use std::time::Instant;

use axum::http::Uri;
use tokio::sync::oneshot;

use crate::failure::{Failure, Kind, Result};
use crate::limits;
use crate::uploads::Uploads;

/// Where images may come from, and how they are fetched.
#[derive(Clone)]
pub struct Fetcher {
    /// Names or addresses, with any port. `*` is any.
    pub hosts: Vec<String>,
    /// Gives the body at a URL, of at most so many bytes. It must not follow redirects.
    pub get: fn(&str, usize) -> Result<Vec<u8>, String>,
}

impl Fetcher {
    fn allows(&self, url: &str) -> bool {
        let Ok(uri) = url.parse::<Uri>() else { return false };
        let is_host = |name: &String| {
            name == "*" || uri.host().is_some_and(|host| host.eq_ignore_ascii_case(name))
        };
        matches!(uri.scheme_str(), Some("http" | "https")) && self.hosts.iter().any(is_host)
    }

    /// Adds those of a body's strings that are allowed URLs to its uploads.
    pub(crate) async fn fetch_all(
        &self,
        strings: impl Iterator<Item = String>,
        mut uploads: Uploads,
    ) -> Result<Uploads> {
        let urls: BTreeSet<_> = strings.filter(|text| self.allows(text)).collect();
        if urls.is_empty() {
            return Ok(uploads);
        }
        let (get, start, (sender, receiver)) = (self.get, Instant::now(), oneshot::channel());
        let work = move || {
            let wanted = urls.into_iter().take_while(|_| !sender.is_closed());
            let fetched = wanted.enumerate().try_for_each(|(number, url)| {
                uploads.fetch(url, |url, most_bytes| {
                    let file = match number < limits::IMAGES && start.elapsed() < limits::BODY_TIME
                    {
                        true => get(url, most_bytes),
                        false => Err("there are too many, or they take too long".into()),
                    };
                    file.map_err(|cause| {
                        format!("the image could not be fetched: {cause}. Send it as a data: URL.")
                    })
                })
            });
            _ = sender.send(fetched.map(|()| uploads));
        };
        // A slow site must hold up neither the connections nor the thread that renders.
        let internal = |cause: &dyn ToString| Failure::new(Kind::Internal, cause.to_string());
        std::thread::Builder::new().name("fetch".into()).spawn(work).map_err(|e| internal(&e))?;
        receiver.await.map_err(|error| internal(&error))?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_named_host_is_allowed() {
        let fetcher = Fetcher { hosts: vec!["a.example".into()], get: |_, _| Ok(Vec::new()) };
        for url in ["http://a.example/x.png", "https://A.example:8443/x?y=z"] {
            assert!(fetcher.allows(url), "{url}");
        }
        for url in [
            "http://b.example/a.example",
            "http://a.example.b.example/",
            "http://a.example@b.example/",
            "ftp://a.example/x.png",
            "a.example",
        ] {
            assert!(!fetcher.allows(url), "{url}");
        }
    }
}
