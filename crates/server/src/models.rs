//! How each dialect describes the models. The loaded one answers to any name but another's.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};

use crate::App;
use crate::json::json_response;

/// Clients turn features on by Ollama's version. This one has all that is served here.
const OLLAMA_VERSION: &str = "0.13.4";

/// OpenAI and Anthropic share the route, and their fields do not clash.
fn description(app: &App, name: &str) -> Value {
    let context = (name == app.settings.model_name).then(|| app.service.context());
    json!({
        "id": name, "object": "model", "created": app.started.as_second(), "owned_by": "spillway",
        "type": "model", "display_name": name, "created_at": app.started.to_string(),
        "lifecycle": "active", "max_input_tokens": context, "max_tokens": context,
        "context_length": context,
    })
}

pub async fn list(State(app): State<Arc<App>>) -> Response {
    let names: Vec<_> = [&*app.settings.model_name].into_iter().chain(app.other_names()).collect();
    let data: Vec<_> = names.iter().map(|name| description(&app, name)).collect();
    json_response(json!({
        "object": "list", "data": data,
        "has_more": false, "first_id": names.first(), "last_id": names.last(),
    }))
}

pub async fn one(State(app): State<Arc<App>>) -> Response {
    json_response(description(&app, &app.settings.model_name))
}

fn details(app: &App) -> Value {
    let family = app.service.model().family();
    json!({
        "parent_model": "", "format": "", "family": family, "families": [family],
        "parameter_size": "", "quantization_level": "",
    })
}

/// Ollama's command line cuts an id out of the digest, so it has to be long enough.
fn digest(name: &str) -> String {
    name.bytes().chain([0; 32]).take(32).map(|b| format!("{b:02x}")).collect()
}

fn tag(app: &App) -> Value {
    let (name, status) = (&app.settings.model_name, app.service.status());
    let bytes = status.dense_bytes + status.conversation_bytes + status.expert_cache_bytes;
    json!({
        "name": name, "model": name, "digest": digest(name), "details": details(app),
        "modified_at": app.started.to_string(), "expires_at": "2200-01-01T00:00:00Z",
        "size": bytes, "size_vram": if status.on_gpu { bytes } else { 0 },
        "context_length": status.context,
    })
}

pub async fn loaded(State(app): State<Arc<App>>) -> Response {
    json_response(json!({"models": [tag(&app)]}))
}

pub async fn tags(State(app): State<Arc<App>>) -> Response {
    let other = |name: &str| {
        json!({
            "name": name, "model": name, "digest": digest(name), "details": {},
            "modified_at": app.started.to_string(), "size": 0,
        })
    };
    let models: Vec<_> = [tag(&app)].into_iter().chain(app.other_names().map(other)).collect();
    json_response(json!({"models": models}))
}

pub async fn show(State(app): State<Arc<App>>) -> Response {
    let (model, context) = (app.service.model(), app.service.context());
    let abilities = [
        ("completion", true),
        ("tools", model.calls_tools()),
        ("thinking", model.reasons()),
        ("vision", model.check_vision().is_ok()),
    ];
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
