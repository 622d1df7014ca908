//! Who is let in: the Host and Origin checks, CORS, and the API key.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{self, HeaderMap, HeaderValue};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use crate::failure::{Dialect, Failure, Kind};
use crate::{App, Settings};

/// Schemes of the views in desktop applications. No browser gives a page or an extension one of these.
const DESKTOP_SCHEMES: [&str; 5] = ["app", "tauri", "vscode-file", "vscode-webview", "wails"];

/// Keeps web pages out. A page elsewhere gives itself away by its Origin. One that has pointed its
/// own name at this machine looks like the server's own, but gives itself away by its Host.
pub async fn check_site(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    if let Err(failure) = site(&app.settings, headers) {
        return failure.response(Dialect::of(request.uri(), headers));
    }
    let origin = headers.get(header::ORIGIN).cloned();
    let mut response = if request.method() == Method::OPTIONS && origin.is_some() {
        preflight(headers)
    } else {
        next.run(request).await
    };
    let headers = response.headers_mut();
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.append(header::VARY, HeaderValue::from_static("origin"));
    if let Some(origin) = origin {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, header::RETRY_AFTER.into());
    }
    response
}

fn site(settings: &Settings, headers: &HeaderMap) -> Result<(), Failure> {
    let texts = |name| {
        headers.get_all(name).into_iter().map(|value| String::from_utf8_lossy(value.as_bytes()))
    };
    for host in texts(header::HOST) {
        let name = without_port(&host).to_ascii_lowercase();
        if !is_beyond_dns(&name) && !is_listed(&settings.allowed_hosts, &name) {
            let message =
                format!("the host {name} is not allowed. Start the server with --allow-host NAME.");
            return Err(Failure::new(Kind::Forbidden, message));
        }
    }
    for origin in texts(header::ORIGIN) {
        let authority = origin.strip_prefix("http://").or_else(|| origin.strip_prefix("https://"));
        let is_own = authority.zip(texts(header::HOST).next()).is_some_and(|(a, b)| a == b);
        let scheme = origin.split_once("://").map(|(scheme, _)| scheme);
        let is_desktop = scheme.is_some_and(|scheme| DESKTOP_SCHEMES.contains(&scheme));
        if !is_own && !is_desktop && !is_listed(&settings.allowed_origins, &origin) {
            let message = format!(
                "pages from {origin} are not allowed. Start the server with --allow-origin ORIGIN."
            );
            return Err(Failure::new(Kind::Forbidden, message));
        }
    }
    Ok(())
}

fn without_port(host: &str) -> &str {
    host.rsplit_once(':')
        .filter(|(_, port)| port.bytes().all(|byte| byte.is_ascii_digit()))
        .map_or(host, |(name, _)| name)
}

/// Whether no stranger's name server has a say in where `name` leads.
fn is_beyond_dns(name: &str) -> bool {
    let bracketed = name.strip_prefix('[').and_then(|name| name.strip_suffix(']'));
    name == "localhost"
        || name.parse::<Ipv4Addr>().is_ok()
        || bracketed.is_some_and(|address| address.parse::<Ipv6Addr>().is_ok())
}

fn is_listed(list: &[String], name: &str) -> bool {
    list.iter().any(|entry| entry == "*" || entry.eq_ignore_ascii_case(name))
}

fn preflight(asked: &HeaderMap) -> Response {
    let allowed = [
        ("access-control-allow-methods", "GET, POST, DELETE"),
        ("access-control-allow-private-network", "true"),
        ("access-control-max-age", "600"),
    ];
    let mut response = (StatusCode::NO_CONTENT, allowed).into_response();
    if let Some(names) = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    response
}

pub async fn check_key(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    if app.settings.api_key.as_ref().is_none_or(|key| has_key(headers, key)) {
        return next.run(request).await;
    }
    let message = "the API key is missing or wrong. Send it as `Authorization: Bearer KEY` or as `x-api-key`.";
    Failure::new(Kind::Unauthorized, message).response(Dialect::of(request.uri(), headers))
}

fn has_key(headers: &HeaderMap, key: &str) -> bool {
    let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, token) = value.as_bytes().split_at_checked("bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"bearer ").then_some(token.trim_ascii())
    });
    let plain = headers.get("x-api-key").map(HeaderValue::as_bytes);
    bearer.into_iter().chain(plain).any(|given| given.ct_eq(key.as_bytes()).into())
}
