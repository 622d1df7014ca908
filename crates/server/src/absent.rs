//! Routes that other servers have, and what to do instead.

use axum::http::{HeaderMap, Uri};
use axum::response::Response;

use crate::failure::{Dialect, Failure, Kind};

/// The routes, with all that is under them.
const INSTEAD: &[(&[&str], Kind, &str)] = &[
    (
        &["/v1/embeddings", "/api/embed", "/api/embeddings", "/embedding", "/embeddings"],
        Kind::Invalid,
        "embeddings are not supported. Use a server with an embedding model.",
    ),
    (
        &["/v1/rerank", "/rerank", "/v1/audio", "/v1/images", "/v1/moderations", "/v1/realtime"],
        Kind::NotFound,
        "the model only writes text. Use a server with a model for that.",
    ),
    (
        &["/api/pull"],
        Kind::NotFound,
        "a request starts no download. Run `spillway pull MODEL`, and restart the server with that model or with --switch.",
    ),
    (
        &["/api/create", "/api/copy", "/api/blobs"],
        Kind::NotFound,
        "a request makes no model. Name one under `[models.NAME]` in spillway/config.toml, and restart the server with that name or with --switch.",
    ),
    (&["/api/delete"], Kind::NotFound, "a request removes no model. Run `spillway remove MODEL`."),
    (
        &["/api/push"],
        Kind::NotFound,
        "the server uploads no model. Use `hf upload` or `ollama push`.",
    ),
    (
        &["/completion"],
        Kind::NotFound,
        "llama.cpp's own completions are not supported. Use /v1/completions, or /infill.",
    ),
    (
        &["/v1/files", "/v1/vector_stores"],
        Kind::NotFound,
        "the server keeps no files. Put a file's text in a message.",
    ),
    (
        &["/v1/batches", "/v1/messages/batches"],
        Kind::NotFound,
        "batches are not supported. Send each request by itself; with --parallel, several run at once.",
    ),
    (
        &["/v1/conversations", "/v1/assistants", "/v1/threads", "/v1/responses"],
        Kind::NotFound,
        "only responses are stored, and they can only be read or deleted. Send /v1/responses a `previous_response_id`, or the whole conversation.",
    ),
];
const UNKNOWN: &str = "there is no such route. OpenAI's clients need a base URL that ends in /v1, and the others one that does not.";

pub async fn route(uri: Uri, headers: HeaderMap) -> Response {
    let is_under = |route: &&str| {
        uri.path().strip_prefix(route).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    };
    let known = INSTEAD.iter().find(|(routes, ..)| routes.iter().any(is_under));
    let (kind, message) = known.map_or((Kind::NotFound, UNKNOWN), |&(_, kind, text)| (kind, text));
    Failure::new(kind, message).response(Dialect::of(&uri, &headers))
}

pub async fn method(uri: Uri, headers: HeaderMap) -> Response {
    let message = "this route does not take that method. See the Allow header.";
    Failure::new(Kind::WrongMethod, message).response(Dialect::of(&uri, &headers))
}
