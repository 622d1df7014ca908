//! A response that is one JSON value.

use axum::body::Bytes;
use axum::http::header;
use axum::response::{IntoResponse, Response};

use crate::failure::{Failure, Kind, Result};
use crate::limits::{Pools, Share};

pub const JSON: &str = "application/json";

pub fn json_response(json: impl ToString) -> Response {
    ([(header::CONTENT_TYPE, JSON)], json.to_string()).into_response()
}

/// For JSON that is long and quick to make. Its memory is counted until the client has read it.
pub fn long_json_response(pools: &Pools, json: String) -> Result<Response> {
    struct Counted {
        json: String,
        _share: Share,
    }
    impl AsRef<[u8]> for Counted {
        fn as_ref(&self) -> &[u8] {
            self.json.as_bytes()
        }
    }
    let full = || Failure::new(Kind::Busy, "long requests have the memory. Try again shortly.");
    let counted = Counted { _share: pools.prompts.try_take(json.len()).ok_or_else(full)?, json };
    Ok(([(header::CONTENT_TYPE, JSON)], Bytes::from_owner(counted)).into_response())
}
