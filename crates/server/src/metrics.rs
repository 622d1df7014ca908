//! The engine's status, as JSON and in Prometheus's text format.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use spillway_engine::Status;

use crate::App;
use crate::json::json_response;

pub async fn status(State(app): State<Arc<App>>) -> Response {
    #[derive(Serialize)]
    struct Named<'a> {
        model: &'a str,
        /// All that a request may name.
        models: Vec<&'a str>,
        reads_images: bool,
        #[serde(flatten)]
        status: Status,
    }
    let reads_images = app.service.model().check_vision().is_ok();
    let named = Named {
        model: &app.settings.model_name,
        models: app.names().collect(),
        reads_images,
        status: app.service.status(),
    };
    json_response(serde_json::to_string(&named).expect("every key is a string"))
}

pub async fn prometheus(State(app): State<Arc<App>>) -> Response {
    let (now, open) = (app.service.status(), app.open_requests.load(Ordering::Relaxed));
    let metrics = [
        ("requests_open", open as f64, "Accepted requests whose clients are waiting"),
        ("requests_queued", now.queued as f64, "Requests that wait for the engine"),
        ("requests_running", now.running as f64, "Requests that are being answered"),
        ("conversations", now.conversations as f64, "Conversations in memory"),
        ("context_tokens", now.context as f64, "The most tokens in a prompt and its answer"),
        ("memory_budget_bytes", now.memory_bytes as f64, "The memory budget"),
        ("resident_bytes", now.resident_bytes as f64, "Resident memory"),
        ("peak_memory_bytes", now.peak_memory_bytes as f64, "The most resident memory so far"),
        ("conversation_bytes", now.conversation_bytes as f64, "Memory that conversations hold"),
        ("expert_cache_bytes", now.expert_cache_bytes as f64, "Room for cached experts"),
        ("cached_experts", now.cached_experts as f64, "Experts in the cache"),
        ("state_bytes", now.state_bytes as f64, "Saved conversations on disk"),
        ("state_written_today_bytes", now.state_written_today_bytes as f64, "State saved today"),
        ("prompt_tokens_total", now.prompt_tokens as f64, "Prompt tokens, cached or not"),
        ("cached_tokens_total", now.cached_tokens as f64, "Prompt tokens that were reused"),
        ("generated_tokens_total", now.generated_tokens as f64, "Tokens of answers"),
        ("prefill_seconds_total", now.prefill_seconds, "Time spent reading prompts"),
        ("decode_seconds_total", now.decode_seconds, "Time spent answering"),
        ("expert_hits_total", now.expert_hits as f64, "Experts found in the cache"),
        ("expert_misses_total", now.expert_misses as f64, "Experts that had to be read"),
        ("disk_read_bytes_total", now.disk_bytes_read as f64, "Bytes read from the model's files"),
    ];
    let mut text = String::new();
    for (name, value, help) in metrics {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let name = format!("spillway_{name}");
        let _ = writeln!(text, "# HELP {name} {help}.\n# TYPE {name} {kind}\n{name} {value}");
    }
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text).into_response()
}
