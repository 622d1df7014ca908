//! Receives a request's body, within the limits of size and time.

use axum::body::HttpBody;
use axum::extract::Request;
use axum::http::header;
use futures_util::StreamExt;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use crate::App;
use crate::failure::{Failure, Kind, Result};
use crate::limits::{self, Share};
use crate::scanner::{Scanner, Tally, mend_surrogates};

pub struct Received {
    bytes: Vec<u8>,
    pub tally: Tally,
    _share: Option<Share>,
}

pub async fn receive(app: &App, request: Request) -> Result<Received> {
    if request.headers().get(header::CONTENT_ENCODING).is_some_and(|name| name != "identity") {
        return Err(Failure::invalid("compressed bodies are not supported. Send plain JSON."));
    }
    let body = request.into_body();
    let stated_bytes = body.size_hint().exact().map(|bytes| bytes.try_into().unwrap_or(usize::MAX));
    if stated_bytes > Some(limits::SENT_BYTES) {
        return Err(too_large());
    }
    // All at once, because bodies that each took a part could wait for one another for ever.
    let room_bytes = stated_bytes.unwrap_or(usize::MAX).min(limits::BODY_BYTES);
    let share = match room_bytes {
        0..=limits::SMALL_BODY_BYTES => None,
        _ => Some(app.pools.bodies.take(room_bytes).await),
    };
    let (mut bytes, mut scanner) = (Vec::with_capacity(room_bytes), Scanner::default());
    let (mut chunks, mut sent_bytes) = (body.into_data_stream(), 0);
    let deadline = Instant::now() + limits::BODY_TIME;
    loop {
        let next = timeout_at(deadline.min(Instant::now() + limits::BODY_PAUSE), chunks.next());
        let Some(chunk) = next.await.map_err(|_| too_slow())? else {
            return Ok(Received { bytes, tally: scanner.tally, _share: share });
        };
        let chunk = chunk.map_err(|_| Failure::invalid("the body broke off. Send it again."))?;
        sent_bytes += chunk.len();
        if sent_bytes > limits::SENT_BYTES {
            return Err(too_large());
        }
        for &byte in &chunk {
            match scanner.keeps(byte)? {
                true if bytes.len() == room_bytes => return Err(too_large()),
                true => bytes.push(byte),
                false => {}
            }
        }
    }
}

impl Received {
    pub fn parse(mut self) -> Result<Value> {
        mend_surrogates(&mut self.bytes);
        match serde_json::from_slice(&self.bytes) {
            Ok(object @ Value::Object(_)) => Ok(object),
            Ok(_) => Err(Failure::invalid("the body must be a JSON object.")),
            Err(error) => Err(Failure::invalid(format!("the body is not JSON: {error}."))),
        }
    }
}

fn too_large() -> Failure {
    let (kept, sent) = (limits::BODY_BYTES >> 20, limits::SENT_BYTES >> 20);
    let message = format!(
        "the body is larger than {kept} MiB, or {sent} MiB with its images. Shorten the conversation."
    );
    Failure::new(Kind::TooLarge, message)
}

fn too_slow() -> Failure {
    let (whole, pause) = (limits::BODY_TIME.as_secs(), limits::BODY_PAUSE.as_secs());
    let message = format!("the body took over {whole} s, or paused for {pause} s. Send it again.");
    Failure::new(Kind::TooSlow, message)
}
