//! The chat page, whose files are compiled in.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// Only the page's own files and requests. Trusted types make the browser refuse to parse any
/// string as HTML, so a mistake in the page still could not turn an answer into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../page/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = files![
    "answer.js",
    "api.js",
    "charts.js",
    "chat.js",
    "composer.js",
    "conversation.js",
    "dom.js",
    "drafts.js",
    "figures.js",
    "format.js",
    "history.js",
    "icon.svg",
    "index.html",
    "input.js",
    "key.js",
    "main.js",
    "markdown/blocks.js",
    "markdown/emphasis.js",
    "markdown/formulas.js",
    "markdown/highlight.js",
    "markdown/inline.js",
    "markdown/tree.js",
    "markdown/view.js",
    "messages.js",
    "monitor.js",
    "notice.js",
    "panels.js",
    "picker.js",
    "pictures.js",
    "settings.js",
    "storage.js",
    "store.js",
    "style/base.css",
    "style/chat.css",
    "style/engine.css",
    "style/layout.css",
    "style/markdown.css",
    "transcript.js",
    "trash.js",
];

/// These need no API key: a browser cannot send one until the page has asked for it.
pub fn routes() -> Router {
    FILES.iter().fold(Router::new(), |router, &(name, text)| {
        let path = if name == "index.html" { "/".into() } else { format!("/page/{name}") };
        let headers = [
            (header::CONTENT_TYPE, content_type(name)),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::X_FRAME_OPTIONS, "DENY"),
            // Looking up a link's host would tell a stranger what the model put in its name.
            (header::X_DNS_PREFETCH_CONTROL, "off"),
            (header::REFERRER_POLICY, "same-origin"),
            // After an upgrade, old files must not mix with new ones.
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(&path, get((headers, text)))
    })
}

fn content_type(name: &str) -> &'static str {
    match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/plain; charset=utf-8",
    }
}
