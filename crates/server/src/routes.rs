//! The routes, and the path that a request for an answer takes.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request as HttpRequest, State};
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use serde_json::{Value, json};

use crate::admission::{self, Wait, in_turn};
use crate::body::{self, Received};
use crate::failure::{Dialect, Failure, Kind, Result};
use crate::field::Field;
use crate::host::Host;
use crate::json::json_response;
use crate::pending::Pending;
use crate::relay::Relay;
use crate::reply::{EVENTS, Heading};
use crate::request::Request;
use crate::translation::{Translate, Translation};
use crate::{App, access, anthropic, foreign, metrics, models, ollama, openai, page};

pub fn router(app: Arc<App>) -> Router {
    let host = Host::new(app);
    let no_embeddings = || {
        post(refuse(
            Kind::Invalid,
            "embeddings are not supported. Use a server with an embedding model.",
        ))
    };
    let api = Router::new()
        .route("/v1/chat/completions", answering(openai::chat))
        .route("/v1/completions", answering(openai::completions))
        .route("/v1/responses", answering(openai::responses))
        .route("/v1/messages", answering(anthropic::messages))
        .route("/v1/messages/count_tokens", answering(anthropic::count_tokens))
        .route("/api/chat", answering(ollama::chat))
        .route("/api/generate", answering(ollama::generate))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*id}", get(models::one))
        .route("/api/tags", get(models::tags))
        .route("/api/ps", get(models::loaded))
        .route("/api/show", post(models::show))
        .route("/api/version", get(models::version))
        .route("/v1/embeddings", no_embeddings())
        .route("/api/embed", no_embeddings())
        .route("/api/embeddings", no_embeddings())
        .route("/status", get(metrics::status))
        .route("/metrics", get(metrics::prometheus))
        .route_layer(from_fn_with_state(host.clone(), access::check_key))
        .with_state(host.clone());
    api.route("/health", get(health).with_state(host.clone()))
        .merge(page::routes())
        .fallback(refuse(Kind::NotFound, "there is no such route. OpenAI's clients need a base URL that ends in /v1, and the others one that does not."))
        .method_not_allowed_fallback(refuse(Kind::WrongMethod, "this route does not take that method. See the Allow header."))
        .layer(from_fn_with_state(host, access::check_site))
}

fn refuse(
    kind: Kind,
    message: &'static str,
) -> impl Fn(Uri, HeaderMap) -> std::future::Ready<Response> + Clone {
    move |uri, headers| {
        std::future::ready(Failure::new(kind, message).response(Dialect::of(&uri, &headers)))
    }
}

fn answering(translate: Translate) -> MethodRouter<Host> {
    post(move |State(host): State<Host>, http: HttpRequest| async move {
        let dialect = Dialect::of(http.uri(), http.headers());
        answer(host, http, translate).await.unwrap_or_else(|failure| failure.response(dialect))
    })
}

enum Admitted {
    Streamed(Relay),
    Unstreamed(Relay),
    /// The events of [`crate::reply::Reply::refusal`].
    Refused(String),
    Done(Value),
}

async fn answer(host: Host, http: HttpRequest, translate: Translate) -> Result<Response> {
    let (app, headers) = (host.app(), http.headers().clone());
    let received = body::receive(&app, http).await?;
    match in_turn(app, move |_, wait| admit(&host, &headers, received, translate, wait)).await? {
        Admitted::Streamed(relay) => Ok(relay.streamed()),
        Admitted::Unstreamed(relay) => relay.unstreamed().await,
        Admitted::Refused(events) => Ok(([(header::CONTENT_TYPE, EVENTS)], events).into_response()),
        Admitted::Done(json) => Ok(json_response(json)),
    }
}

fn admit(
    host: &Host,
    headers: &HeaderMap,
    mut received: Received,
    translate: Translate,
    wait: &Wait,
) -> Result<Admitted> {
    let (tally, mut uploads) = (received.tally, received.uploads.take());
    let body = received.parse()?;
    let is_codex = openai::is_codex(headers, &body);
    let read = |app: &App, request: &mut Request| {
        let heading = Heading::new(app.service.model(), &app.settings.model_name);
        let translation = translate(&Field::root(&body), request, heading)?;
        request.complete();
        if let Translation::Ask(_) = translation {
            foreign::read_constraints(&Field::root(&body), request)?;
            request.finish()?;
        }
        Ok::<_, Failure>(translation)
    };
    // A change of model takes minutes, so a request first shows that it is sound on the loaded one.
    let app = &host.serving(body["model"].as_str(), wait, |loaded| {
        let mut trial = Request::new(loaded.service.model(), tally, uploads.take());
        trial.vision = Ok(());
        read(loaded, &mut trial)?;
        uploads = trial.uploads.take();
        admission::check(loaded, &trial)
    })?;
    let mut request =
        Request::new(app.service.model(), tally, uploads).with_defaults(&app.settings.defaults);
    let translation = read(app, &mut request)?;
    // The body and its tree are gone before the template makes its own copies.
    drop((body, request.uploads.take()));
    Ok(match translation {
        Translation::Done(json) => Admitted::Done(json),
        Translation::Count => {
            let tokens = admission::prompt(app, &request, usize::MAX, wait)?.tokens().len();
            Admitted::Done(json!({"input_tokens": tokens}))
        }
        Translation::Ask(mut reply) => {
            let admitted = if request.stream { Admitted::Streamed } else { Admitted::Unstreamed };
            match Pending::submit(app, request, wait) {
                Ok(pending) => {
                    admitted(Relay { pending, reply, keep_alive: app.settings.keep_alive })
                }
                Err(failure) if is_codex => {
                    Admitted::Refused(reply.refusal(&failure).ok_or(failure)?)
                }
                Err(failure) => return Err(failure),
            }
        }
    })
}

/// It needs no key, so it names no file.
async fn health(State(host): State<Host>) -> Response {
    if host.app().service.model().check_files().is_ok() {
        return json_response(json!({"status": "ok"}));
    }
    let message = "a file of the model has changed. Make sure that it is whole, then restart.";
    let body = json_response(json!({"status": "error", "message": message}));
    (StatusCode::SERVICE_UNAVAILABLE, body).into_response()
}
