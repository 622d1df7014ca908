//! Every limit, and the memory that they add up to. docs/serve.md states them.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The server's share of `--memory`: the pools below, stored responses, the connections' buffers,
/// and the one request that is being parsed and rendered.
pub const RESERVED_BYTES: u64 = 72_000_000;

/// For the files of all requests' images. A model that reads images needs this much more.
pub const IMAGE_BYTES: usize = 32 * MIB;
/// In one request.
pub const IMAGES: usize = 256;
/// An image at a URL.
pub const FETCHED_BYTES: usize = 16 * MIB;

/// For the outputs of stored responses, and as much again for their conversations.
pub const SHELF_BYTES: usize = 4 * MIB;
/// The part of [`IMAGE_BYTES`] that those conversations may hold.
pub const STORED_IMAGE_BYTES: usize = IMAGE_BYTES / 2;

/// Requests that may wait for the engine.
pub const QUEUE_LIMIT: usize = 64;

/// Further connections wait in the kernel's backlog.
pub const CONNECTIONS: usize = 128;
/// Also the size of a connection's read and write buffers.
pub const HEADER_BYTES: usize = 32 * KIB;

/// A body as it is sent, with its images.
pub const SENT_BYTES: usize = 64 * MIB;
/// A body as it is kept, without them.
pub const BODY_BYTES: usize = 4 * MIB;
/// A body this small takes nothing from the pool, so slow uploads cannot hold it up.
pub const SMALL_BODY_BYTES: usize = 16 * KIB;
pub const NESTING: usize = 64;
/// A thousand rounds of tool calls have 22,000 values, of which 7,000 are lists and objects. Parsed,
/// a value takes about 150 bytes and a list or an object 400.
pub const VALUES: usize = 60_000;
pub const CONTAINERS: usize = 20_000;
/// Eight bytes for each token of a context of 262,144.
pub const TEXT_BYTES: usize = 2 * MIB;
/// The tokenizer needs some 60 bytes for each byte of the word that it is merging.
pub const WORD_BYTES: usize = 128 * KIB;
/// Chosen and alternative tokens in one answer. Each is about 80 bytes of JSON.
pub const LOGPROBS: usize = 32_768;
/// Tokens that `/tokenize` gives with their texts. Each is about 30 bytes of JSON.
pub const PIECES: usize = 262_144;
/// How far a reader may fall behind the engine.
pub const UNREAD_BYTES: usize = MIB;

/// For a request's headers, which is also how long an idle connection stays open.
pub const HEADER_TIME: Duration = Duration::from_secs(30);
pub const BODY_TIME: Duration = Duration::from_secs(60);
pub const BODY_PAUSE: Duration = Duration::from_secs(10);
/// How long a client may stall a body before it gives way to others that lack memory.
pub const BODY_GRACE: Duration = Duration::from_millis(250);
/// For a client to take any of the bytes that are waiting for it.
pub const WRITE_PAUSE: Duration = Duration::from_secs(60);

/// Schemas recurse. Only the pages that they touch are resident.
pub const RENDERING_STACK_BYTES: usize = 8 * MIB;

#[derive(Clone)]
pub struct Pools {
    /// Bodies that are arriving, or waiting to be parsed.
    pub bodies: Pool,
    /// Room for one more of the largest size.
    pub lane: Pool,
    /// Counts the times that a body has found no room.
    pub shortages: Arc<AtomicUsize>,
    /// The turn to parse and render.
    pub rendering: Pool,
    /// The prompts of accepted requests, and long responses that need no answer.
    pub prompts: Pool,
    /// Conversations that are kept to be read ahead once they are answered.
    pub histories: Pool,
    /// The files of images, from their arrival until the last prompt that has them is done.
    pub images: Pool,
}

impl Pools {
    pub fn new() -> Self {
        Self {
            bodies: Pool::new(BODY_BYTES),
            lane: Pool::new(1),
            shortages: Arc::default(),
            rendering: Pool::new(1),
            prompts: Pool::new(8 * MIB),
            histories: Pool::new(4 * MIB),
            images: Pool::new(IMAGE_BYTES),
        }
    }
}

/// An amount that requests share.
#[derive(Clone)]
pub struct Pool {
    free: Arc<Semaphore>,
    size: usize,
}

/// A part of a pool, which goes back when this is dropped.
pub type Share = OwnedSemaphorePermit;

impl Pool {
    pub fn new(size: usize) -> Self {
        Self { free: Arc::new(Semaphore::new(size)), size }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Waits in line.
    pub async fn take(&self, amount: usize) -> Share {
        let share = self.free.clone().acquire_many_owned(self.clamp(amount));
        share.await.expect("a pool is never closed")
    }

    pub fn try_take(&self, amount: usize) -> Option<Share> {
        self.free.clone().try_acquire_many_owned(self.clamp(amount)).ok()
    }

    /// One request alone always fits.
    fn clamp(&self, amount: usize) -> u32 {
        amount.min(self.size) as u32
    }
}
