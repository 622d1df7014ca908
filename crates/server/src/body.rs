//! Receives a request's body, within the limits of size and time.

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::body::{BodyDataStream, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::header;
use futures_util::StreamExt;
use serde_json::Value;
use tokio::time::{Instant, timeout};

use crate::App;
use crate::attachments::{Sifter, too_large};
use crate::failure::{Failure, Kind, Result};
use crate::limits::{self, Pools, Share};
use crate::openai::Store;
use crate::scanner::{Tally, mend_surrogates};
use crate::uploads::Uploads;

/// Between two looks at whether another body wants room, or has left some.
const GLANCE: Duration = Duration::from_millis(25);
/// A client that sends a megabyte a second is not slow.
const FAIR_BYTE_TIME: Duration = Duration::from_micros(1);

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
    if body.size_hint().lower() > limits::SENT_BYTES as u64 {
        return Err(too_large());
    }
    if body.size_hint().lower() > (limits::IMAGE_BYTES - limits::STORED_IMAGE_BYTES) as u64 {
        app.store.drop_images();
    }
    // The body may yet name another model.
    let reads_images = app.service.model().check_vision().is_ok() || app.settings.switches;
    let mut sifter = Sifter::new(reads_images.then(|| Uploads::new(app.pools.images.clone())));
    let mut arrival = Arrival::new(app, body.into_data_stream());
    while let Some(chunk) = arrival.next_chunk().await? {
        sifter.lift_known().map_err(|failure| arrival.noted(failure))?;
        arrival.make_room(&mut sifter.bytes, chunk.len()).await;
        let sifted = chunk.iter().try_for_each(|&byte| sifter.push(byte));
        sifted.map_err(|failure| arrival.noted(failure))?;
    }
    let (tally, mut uploads) = (sifter.tally(), sifter.uploads);
    if let Some(fetcher) = &app.settings.fetcher
        && let Some(uploaded) = uploads.take()
    {
        uploads = Some(fetcher.fetch_all(sifter.urls.into_iter(), uploaded).await?);
    }
    Ok(Received { bytes: sifter.bytes, tally, uploads, _share: arrival.share })
}

/// A body on its way in. It takes memory only for what has come, and gives that up if its client
/// dawdles while another needs it.
struct Arrival<'a> {
    pools: &'a Pools,
    store: &'a Store,
    chunks: BodyDataStream,
    sent_bytes: usize,
    /// The time that the client has taken, and the part of it in which it was slow.
    waited: Duration,
    dawdled: Duration,
    room_bytes: usize,
    share: Option<Share>,
}

impl<'a> Arrival<'a> {
    fn new(App { pools, store, .. }: &'a App, chunks: BodyDataStream) -> Self {
        let (waited, room_bytes) = (Duration::ZERO, limits::SMALL_BODY_BYTES);
        Self {
            pools,
            store,
            chunks,
            sent_bytes: 0,
            waited,
            dawdled: waited,
            room_bytes,
            share: None,
        }
    }

    async fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        let (start, shortages) = (Instant::now(), self.pools.shortages.load(Relaxed));
        let chunk = loop {
            let next = timeout(GLANCE, self.chunks.next()).await;
            let (pause, waited) = (start.elapsed(), self.waited + start.elapsed());
            let bytes = if let Ok(Some(Ok(chunk))) = &next { chunk.len() } else { 0 };
            let dawdled = self.dawdled + pause.saturating_sub(FAIR_BYTE_TIME * bytes as u32);
            let is_in_the_way = self.sent_bytes > limits::SMALL_BODY_BYTES
                && self.pools.shortages.load(Relaxed) != shortages;
            if dawdled > limits::BODY_GRACE && is_in_the_way {
                let message = "the body came slowly while others needed its memory. Send it again.";
                return Err(Failure::new(Kind::Busy, message));
            } else if waited > limits::BODY_TIME || pause > limits::BODY_PAUSE {
                return Err(too_slow());
            } else if let Ok(chunk) = next {
                (self.waited, self.dawdled) = (waited, dawdled);
                break chunk.transpose();
            }
        };
        let chunk = chunk.map_err(|_| Failure::invalid("the body broke off. Send it again."))?;
        self.sent_bytes += chunk.as_ref().map_or(0, Bytes::len);
        if self.sent_bytes > limits::SENT_BYTES { Err(too_large()) } else { Ok(chunk) }
    }

    /// Bodies that each hold a part of the pool could wait for one another for ever. So while it
    /// lacks room, a body also stands in line for the lane, in which the largest fits.
    async fn make_room(&mut self, bytes: &mut Vec<u8>, more_bytes: usize) {
        let needed_bytes = (bytes.len() + more_bytes).next_power_of_two().min(limits::BODY_BYTES);
        let mut lane = pin!(self.pools.lane.take(1));
        while self.room_bytes < needed_bytes {
            if let Some(mut share) = self.pools.bodies.try_take(needed_bytes - self.room_bytes) {
                self.share.take().into_iter().for_each(|earlier| share.merge(earlier));
                (self.share, self.room_bytes) = (Some(share), needed_bytes);
            } else if let Ok(lane) = timeout(GLANCE, &mut lane).await {
                (self.share, self.room_bytes) = (Some(lane), limits::BODY_BYTES);
            } else {
                self.pools.shortages.fetch_add(1, Relaxed);
            }
        }
        bytes.reserve_exact(needed_bytes.saturating_sub(bytes.len()));
    }

    /// If there was no room for an image, slow bodies and the store make some for the next try.
    fn noted(&self, failure: Failure) -> Failure {
        if failure.kind == Kind::Busy {
            self.pools.shortages.fetch_add(1, Relaxed);
            self.store.drop_images();
        }
        failure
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

fn too_slow() -> Failure {
    let (whole, pause) = (limits::BODY_TIME.as_secs(), limits::BODY_PAUSE.as_secs());
    let message = format!("the body took over {whole} s, or paused for {pause} s. Send it again.");
    Failure::new(Kind::TooSlow, message)
}
