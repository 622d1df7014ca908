//! A response that is one JSON value.

use axum::http::header;
use axum::response::{IntoResponse, Response};

pub const JSON: &str = "application/json";

pub fn json_response(json: impl ToString) -> Response {
    ([(header::CONTENT_TYPE, JSON)], json.to_string()).into_response()
}
