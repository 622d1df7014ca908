//! How each dialect describes the model. There is only one, and it answers to any name.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};

use crate::App;
use crate::reply::json_response;

/// Clients turn features on by Ollama's version. This one has all that is served here.
const OLLAMA_VERSION: &str = "0.13.4";

/// OpenAI and Anthropic share the route, and their fields do not clash.
fn description(app: &App) -> Value {
    let (name, context) = (&app.settings.model_name, app.service.context());
    json!({
        "id": name, "object": "model", "created": app.started.as_second(), "owned_by": "spillway",
        "type": "model", "display_name": name, "created_at": app.started.to_string(),
        "lifecycle": "active", "max_input_tokens": context, "max_tokens": context,
        "context_length": context,
    })
}

pub async fn list(State(app): State<Arc<App>>) -> Response {
    let name = &app.settings.model_name;
    json_response(json!({
        "object": "list", "data": [description(&app)],
        "has_more": false, "first_id": name, "last_id": name,
    }))
}

pub async fn one(State(app): State<Arc<App>>) -> Response {
    json_response(description(&app))
}

fn details(app: &App) -> Value {
    let family = app.service.model().family();
    json!({
        "parent_model": "", "format": "", "family": family, "families": [family],
        "parameter_size": "", "quantization_level": "",
    })
}

/// Both what Ollama has and what it has loaded.
pub async fn tags(State(app): State<Arc<App>>) -> Response {
    let (name, status) = (&app.settings.model_name, app.service.status());
    let bytes = status.dense_bytes + status.conversation_bytes + status.expert_cache_bytes;
    // Ollama's command line cuts an id out of the digest, so it has to be long enough.
    let digest: String = name.bytes().chain([0; 32]).take(32).map(|b| format!("{b:02x}")).collect();
    json_response(json!({"models": [{
        "name": name, "model": name, "digest": digest, "details": details(&app),
        "modified_at": app.started.to_string(), "expires_at": "2200-01-01T00:00:00Z",
        "size": bytes, "size_vram": if status.on_gpu { bytes } else { 0 },
        "context_length": status.context,
    }]}))
}

pub async fn show(State(app): State<Arc<App>>) -> Response {
    let (model, context) = (app.service.model(), app.service.context());
    let abilities =
        [("completion", true), ("tools", model.calls_tools()), ("thinking", model.reasons())];
    let capabilities: Vec<_> =
        abilities.iter().filter(|(_, has)| *has).map(|(name, _)| name).collect();
    json_response(json!({
        "modelfile": "", "parameters": format!("num_ctx {context}"),
        "template": model.template_source().unwrap_or_default(),
        "details": details(&app), "capabilities": capabilities,
        "modified_at": app.started.to_string(),
        "model_info": {
            "general.architecture": model.family(),
            "general.basename": app.settings.model_name,
            format!("{}.context_length", model.family()): context,
        },
    }))
}

pub async fn version() -> Response {
    json_response(json!({"version": OLLAMA_VERSION, "spillway": env!("CARGO_PKG_VERSION")}))
}
