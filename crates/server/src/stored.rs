//! `/v1/responses/ID`: reading and deleting a stored response.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::response::Response;
use serde_json::json;

use crate::App;
use crate::failure::Dialect;
use crate::json::{json_response, long_json_response};

pub async fn read(State(app): State<Arc<App>>, Path(id): Path<String>) -> Response {
    let response = app.store.response(&id).and_then(|json| long_json_response(&app.pools, json));
    response.unwrap_or_else(|failure| failure.response(Dialect::OpenAi))
}

pub async fn delete(State(app): State<Arc<App>>, Path(id): Path<String>) -> Response {
    match app.store.delete(&id) {
        Ok(()) => json_response(json!({"id": id, "object": "response", "deleted": true})),
        Err(failure) => failure.response(Dialect::OpenAi),
    }
}
