//! Serves a model over HTTP, in the dialects of OpenAI, Anthropic and Ollama.
//!
//! A request passes `access` and `body`. Its dialect translates it to one `Request`, which
//! `admission` renders and queues. The engine's events collect in an `inbox`, and `relay` passes
//! them through the dialect's `Reply` to the client.

#![forbid(unsafe_code)]

mod absent;
mod access;
mod admission;
mod anthropic;
mod app;
mod attachments;
mod body;
mod connection;
mod content;
mod defaults;
mod description;
mod failure;
mod fetch;
#[cfg(test)]
mod fidelity;
mod field;
mod flags;
mod foreign;
mod host;
mod inbox;
mod infill;
mod json;
mod limits;
mod log;
mod logprobs;
mod metrics;
mod models;
mod names;
mod ollama;
mod open_call;
mod openai;
mod owner;
mod page;
mod pending;
mod relay;
mod reply;
mod request;
mod routes;
mod scanner;
mod settings;
mod stored;
#[cfg(test)]
mod testing;
mod tokenize;
mod translation;
mod uploads;
mod weight;

use std::io;
use std::net::TcpListener;
use std::pin::pin;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use futures_util::future::select;
use spillway_engine::Service;
use tokio::sync::oneshot;

use crate::app::App;
pub use crate::defaults::Defaults;
pub use crate::description::Description;
pub use crate::fetch::Fetcher;
pub use crate::flags::with_flags;
pub use crate::limits::{IMAGE_BYTES, QUEUE_LIMIT, RESERVED_BYTES};
pub use crate::owner::{Owner, Update};
pub use crate::settings::{Library, Settings};

/// A server that runs in the background. Dropping it closes every connection and drops the service.
pub struct Server {
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    /// The service's plan should have set [`RESERVED_BYTES`] aside, and [`IMAGE_BYTES`] for images.
    pub fn start(
        listener: TcpListener,
        service: impl Into<Arc<Service>>,
        settings: Settings,
    ) -> io::Result<Self> {
        // One thread moves bytes, and one that never retires parses and renders. More would take
        // cores from the engine, and each would have an allocator's arena of its own.
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(1)
            .thread_keep_alive(Duration::from_secs(u32::MAX.into()))
            .thread_stack_size(limits::RENDERING_STACK_BYTES)
            .thread_name("render")
            .build()?;
        listener.set_nonblocking(true)?;
        let listener = {
            let _inside = runtime.enter();
            tokio::net::TcpListener::from_std(listener)?
        };
        let router = routes::router(Arc::new(App::new(service.into(), settings, None)));
        let (stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new().name("http".into()).spawn(move || {
            runtime.block_on(select(stopped, pin!(connection::accept(listener, router))));
        })?;
        Ok(Self { stop: Some(stop), thread: Some(thread) })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.stop.take());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
