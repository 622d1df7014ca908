//! How each dialect describes the models.

use std::borrow::Cow;
use std::sync::Arc;

use axum::body::to_bytes;
use axum::extract::{Path, Request, State};
use axum::response::Response;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::failure::{Dialect, Failure};
use crate::json::json_response;
use crate::{App, Description, limits, names};

/// Clients turn features on by Ollama's version. This one has all that is served here.
const OLLAMA_VERSION: &str = "0.13.4";

struct Listed<'a> {
    name: &'a str,
    about: Cow<'a, Description>,
    modified: Timestamp,
}

/// The current model is the first.
fn listed(app: &App) -> impl Iterator<Item = Listed<'_>> {
    app.names().filter_map(|name| {
        let about = if name == app.settings.model_name {
            let (model, context) = (app.service.model(), app.service.context());
            Cow::Owned(Description::new(model, &app.settings.defaults, Some(context)))
        } else {
            Cow::Borrowed(app.choices()?.description(name)?)
        };
        let modified = about.weights.modified.and_then(|time| time.try_into().ok());
        Some(Listed { name, about, modified: modified.unwrap_or(app.started) })
    })
}

/// Describes the model that a request with this name would get.
fn named(app: &App, name: Option<&str>, dialect: Dialect, json: fn(&Listed) -> Value) -> Response {
    let found = names::meant(app, name).and_then(|name| {
        let model = listed(app).find(|model| model.name == name);
        model.ok_or_else(|| Failure::invalid(format!("{name} could not be opened at the start.")))
    });
    found.map_or_else(|failure| failure.response(dialect), |model| json_response(json(&model)))
}

/// OpenAI and Anthropic share the route, and their fields do not clash.
fn object(Listed { name, about, modified }: &Listed) -> Value {
    json!({
        "id": name, "object": "model", "created": modified.as_second(), "owned_by": "spillway",
        "type": "model", "display_name": name, "created_at": modified.to_string(),
        "lifecycle": "active", "max_input_tokens": about.context, "max_tokens": about.context,
        "context_length": about.context,
    })
}

pub async fn list(State(app): State<Arc<App>>) -> Response {
    let data: Vec<_> = listed(&app).map(|model| object(&model)).collect();
    json_response(json!({
        "object": "list", "data": data, "has_more": false,
        "first_id": data[0]["id"], "last_id": data[data.len() - 1]["id"],
    }))
}

pub async fn one(State(app): State<Arc<App>>, Path(id): Path<String>, http: Request) -> Response {
    named(&app, Some(&id), Dialect::of(http.uri(), http.headers()), object)
}

fn details(Description { family, weights, .. }: &Description) -> Value {
    let units = [(1e12, "T"), (1e9, "B"), (1e6, "M")];
    let count = weights.parameters as f64;
    let (scale, unit) = units.into_iter().find(|(scale, _)| count >= *scale).unwrap_or((1e3, "K"));
    json!({
        "parent_model": "", "format": weights.format, "family": family, "families": [family],
        "parameter_size": format!("{:.1}{unit}", count / scale),
        "quantization_level": weights.encoding,
    })
}

fn tag(Listed { name, about, modified }: &Listed) -> Value {
    // Clients tell models and their versions apart by it. Hashing the weights would take minutes.
    let digest = blake3::hash(format!("{name} {} {modified}", about.weights.file_bytes).as_bytes());
    json!({
        "name": name, "model": name, "digest": digest.to_string(), "details": details(about),
        "modified_at": modified.to_string(), "size": about.weights.file_bytes,
        "context_length": about.context, "capabilities": about.capabilities,
    })
}

pub async fn tags(State(app): State<Arc<App>>) -> Response {
    json_response(json!({"models": listed(&app).map(|model| tag(&model)).collect::<Value>()}))
}

/// Here the size is that in memory.
pub async fn loaded(State(app): State<Arc<App>>) -> Response {
    let running = |model| {
        let (mut tag, status) = (tag(&model), app.service.status());
        let bytes = status.dense_bytes + status.conversation_bytes + status.expert_cache_bytes;
        tag["size"] = bytes.into();
        tag["size_vram"] = if status.on_gpu { bytes } else { 0 }.into();
        tag["expires_at"] = "2200-01-01T00:00:00Z".into();
        tag
    };
    let models: Value = listed(&app).take(app.is_loaded().into()).map(running).collect();
    json_response(json!({"models": models}))
}

/// Its body is small, and is read here so that it need not wait for a change of model.
pub async fn show(State(app): State<Arc<App>>, http: Request) -> Response {
    let read = timeout(limits::BODY_PAUSE, to_bytes(http.into_body(), limits::SMALL_BODY_BYTES));
    let body = read.await.ok().and_then(Result::ok).and_then(|bytes| match bytes.is_empty() {
        true => Some(Value::Null),
        false => serde_json::from_slice(&bytes).ok(),
    });
    let Some(body) = body else {
        return Failure::invalid("the body must be a short JSON object that names a model.")
            .response(Dialect::Ollama);
    };
    named(&app, body["model"].as_str().or(body["name"].as_str()), Dialect::Ollama, shown)
}

fn shown(Listed { name, about, modified }: &Listed) -> Value {
    let (Description { family, context, .. }, sampling) = (&**about, &about.sampling);
    let mut parameters = format!(
        "num_ctx {context}\ntemperature {}\ntop_k {}\ntop_p {}\nmin_p {}\nrepeat_penalty {}",
        sampling.temperature,
        sampling.top_k,
        sampling.top_p,
        sampling.min_p,
        sampling.repetition_penalty,
    );
    parameters.extend(sampling.max_tokens.map(|tokens| format!("\nnum_predict {tokens}")));
    parameters.extend(sampling.stop.iter().map(|text| format!("\nstop {}", json!(text))));
    json!({
        "modelfile": "", "parameters": parameters, "template": about.template,
        "system": about.system.as_deref().unwrap_or_default(),
        "details": details(about), "capabilities": about.capabilities,
        "modified_at": modified.to_string(),
        "model_info": {
            "general.architecture": family,
            "general.basename": name,
            "general.parameter_count": about.weights.parameters,
            format!("{family}.context_length"): context,
        },
    })
}

pub async fn version() -> Response {
    json_response(json!({"version": OLLAMA_VERSION, "spillway": env!("CARGO_PKG_VERSION")}))
}
