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
use crate::scanner::{Scanner, Sight, Tally, mend_surrogates};
use crate::uploads::Uploads;

pub struct Received {
    bytes: Vec<u8>,
    pub tally: Tally,
    /// Absent if the model reads no images.
    pub uploads: Option<Uploads>,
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
    // The body may yet name another model.
    let reads_images = app.service.model().check_vision().is_ok() || app.settings.library.is_some();
    let mut uploads = reads_images.then(|| Uploads::new(app.pools.images.clone()));
    // Where the string began that may be an attachment, and whether it has turned out to be one.
    let (mut start, mut is_upload, mut urls) = (None, false, Vec::new());
    let deadline = Instant::now() + limits::BODY_TIME;
    loop {
        let next = timeout_at(deadline.min(Instant::now() + limits::BODY_PAUSE), chunks.next());
        let Some(chunk) = next.await.map_err(|_| too_slow())? else { break };
        let chunk = chunk.map_err(|_| Failure::invalid("the body broke off. Send it again."))?;
        sent_bytes += chunk.len();
        if sent_bytes > limits::SENT_BYTES {
            return Err(too_large());
        }
        for &byte in &chunk {
            match (scanner.see(byte)?, &mut uploads) {
                (Sight::Attachment, None) => continue,
                (Sight::Attachment, Some(uploads)) => {
                    if let Some(quote) = start.take() {
                        let reference = uploads.begin(&bytes.split_off(quote + 1))?;
                        bytes.extend(reference.bytes());
                    }
                    is_upload = true;
                    uploads.push(byte)?;
                    continue;
                }
                (Sight::Opening, Some(_)) => start = Some(bytes.len()),
                (Sight::Closing, Some(uploads)) if std::mem::take(&mut is_upload) => {
                    uploads.end()?
                }
                (Sight::Closing, _) => urls.extend(start.take().map(|quote| quote..=bytes.len())),
                _ => {}
            }
            if bytes.len() == room_bytes {
                return Err(too_large());
            }
            bytes.push(byte);
        }
    }
    if let Some(fetcher) = &app.settings.fetcher
        && let Some(uploaded) = uploads.take()
    {
        let urls = urls.into_iter().filter_map(|json| serde_json::from_slice(&bytes[json]).ok());
        uploads = Some(fetcher.fetch_all(urls, uploaded).await?);
    }
    Ok(Received { bytes, tally: scanner.tally, uploads, _share: share })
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
