//! The routes, and the path that a request for an answer takes.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request as HttpRequest, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use serde_json::json;

use crate::admission::{self, Wait, in_turn};
use crate::body::{self, Received};
use crate::failure::{Dialect, Failure, Result};
use crate::field::Field;
use crate::host::Host;
use crate::json::{json_response, long_json_response};
use crate::log::{self, Entry};
use crate::pending::Pending;
use crate::relay::Relay;
use crate::reply::{EVENTS, Heading};
use crate::request::Request;
use crate::translation::{Translate, Translation};
use crate::{
    App, absent, access, anthropic, foreign, infill, metrics, models, names, ollama, openai, owner,
    page, stored, tokenize,
};

pub fn router(app: Arc<App>) -> Router {
    let host = Host::new(app);
    let api = Router::new()
        .route("/v1/chat/completions", answering(openai::chat))
        .route("/v1/completions", answering(openai::completions))
        .route("/v1/responses", answering(openai::responses))
        .route("/v1/messages", answering(anthropic::messages))
        .route("/v1/messages/count_tokens", answering(anthropic::count_tokens))
        .route("/api/chat", answering(ollama::chat))
        .route("/api/generate", answering(ollama::generate))
        .route("/infill", answering(infill::infill))
        .route("/tokenize", answering(tokenize::tokenize))
        .route("/detokenize", answering(tokenize::detokenize))
        .route("/v1/responses/{id}", get(stored::read).delete(stored::delete).post(absent::route))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*id}", get(models::one))
        .route("/api/tags", get(models::tags))
        .route("/api/ps", get(models::loaded))
        .route("/api/show", post(models::show))
        .route("/api/version", get(models::version))
        .route("/status", get(metrics::status))
        .route("/metrics", get(metrics::prometheus))
        .route_layer(from_fn_with_state(host.clone(), access::check_key))
        .with_state(host.clone());
    api.route("/health", get(health).with_state(host.clone()))
        .merge(owner::routes(&host))
        .merge(page::routes())
        .fallback(absent::route)
        .method_not_allowed_fallback(absent::method)
        .layer(from_fn_with_state(host.clone(), access::check_site))
        .layer(from_fn_with_state(host, log::record))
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
    Done(Response),
}

async fn answer(host: Host, http: HttpRequest, translate: Translate) -> Result<Response> {
    let (app, headers) = (host.app(), http.headers().clone());
    let log = http.extensions().get().cloned().unwrap_or_default();
    let received = body::receive(&app, http).await?;
    match in_turn(app, move |_, wait| admit(&host, &headers, received, translate, log, wait))
        .await?
    {
        Admitted::Streamed(relay) => Ok(relay.streamed()),
        Admitted::Unstreamed(relay) => relay.unstreamed().await,
        Admitted::Refused(events) => Ok(([(header::CONTENT_TYPE, EVENTS)], events).into_response()),
        Admitted::Done(response) => Ok(response),
    }
}

fn admit(
    host: &Host,
    headers: &HeaderMap,
    mut received: Received,
    translate: Translate,
    log: Entry,
    wait: &Wait,
) -> Result<Admitted> {
    let (tally, mut uploads) = (received.tally, received.uploads.take());
    let body = received.parse()?;
    let is_codex = openai::is_codex(headers, &body);
    let read = |app: &App, request: &mut Request| {
        request.store = app.store.clone();
        let heading = Heading::new(app.service.model(), &app.settings.model_name);
        let translation = translate(&Field::root(&body), request, heading)?;
        request.complete();
        if let Translation::Ask(_) = translation {
            foreign::read_constraints(&Field::root(&body), request)?;
            request.finish()?;
        }
        Ok::<_, Failure>(translation)
    };
    let wanted = names::meant(&host.app(), body["model"].as_str())?.to_owned();
    // A change of model takes minutes, so a request first shows that it is sound on the loaded one.
    let app = &host.serving(&wanted, wait, |loaded| {
        let mut trial = Request::new(loaded.service.model(), tally, uploads.take());
        trial.vision = Ok(());
        let need = read(loaded, &mut trial)?.need();
        uploads = trial.uploads.take();
        admission::check(loaded, &trial).map(|()| need)
    })?;
    let mut request =
        Request::new(app.service.model(), tally, uploads).with_defaults(&app.settings.defaults);
    request.log = log.clone();
    let translation = read(app, &mut request)?;
    // The body and its tree are gone before the template makes its own copies.
    drop((body, request.uploads.take()));
    Ok(match translation {
        Translation::Done(json) => {
            app.set_expired(false);
            Admitted::Done(json_response(json))
        }
        Translation::Unload(json) => {
            if wanted == app.settings.model_name {
                app.set_expired(true);
                app.unload_if_spent();
            }
            Admitted::Done(json_response(json))
        }
        Translation::Tokens(json) => {
            let prompt = admission::prompt(app, &request, usize::MAX, wait)?;
            Admitted::Done(long_json_response(&app.pools, json(&app.service, prompt.tokens())?)?)
        }
        Translation::Ask(mut reply) => {
            let admitted = if request.stream { Admitted::Streamed } else { Admitted::Unstreamed };
            match Pending::submit(app, request, wait) {
                Ok(pending) => admitted(Relay::new(pending, reply, app.settings.keep_alive)),
                Err(failure) if is_codex => {
                    log.end(Err(&failure));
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
