//! The routes under `/owner`, by which the commands of the user who started the server reach it.
//! They may change with any release.

mod answer;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::Router;
use axum::extract::{Path, Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::{get, post};
use subtle::ConstantTimeEq;
use tokio::sync::broadcast;

pub use self::answer::Update;
use crate::failure::{Dialect, Failure, Kind};
use crate::host::Host;
use crate::limits;

/// The user who started the server.
#[derive(Clone)]
pub struct Owner {
    /// Only that user's programs can read it.
    pub secret: String,
    /// Set by `/owner/stop`.
    pub wants_stop: Arc<AtomicBool>,
}

impl Owner {
    /// It carries the secret, on every route but the one that gives the proof.
    pub const HEADER: &str = "x-spillway-secret";

    /// What only a server that knows the secret can answer.
    pub fn proof(secret: &str, challenge: &str) -> String {
        let key = blake3::derive_key("spillway proof of a server 1", secret.as_bytes());
        blake3::keyed_hash(&key, challenge.as_bytes()).to_string()
    }
}

pub fn routes(host: &Host) -> Router {
    let Some(owner) = host.app().settings.owner.clone() else { return Router::new() };
    let Owner { secret, wants_stop } = owner.clone();
    // The ids of the answers that are to end.
    let cancellations = broadcast::Sender::<String>::new(limits::CONNECTIONS);
    let answering = (host.clone(), cancellations.clone());
    Router::new()
        .route("/owner/answer", post(answer::answer).with_state(answering))
        .route("/owner/cancel/{id}", post(|Path(id)| async move { drop(cancellations.send(id)) }))
        .route("/owner/stop", post(|| async move { wants_stop.store(true, Ordering::Relaxed) }))
        .route_layer(from_fn_with_state(owner, check_secret))
        .route(
            "/owner/proof/{challenge}",
            get(|Path(challenge): Path<String>| async move { Owner::proof(&secret, &challenge) }),
        )
}

async fn check_secret(State(owner): State<Owner>, request: Request, next: Next) -> Response {
    let given = request.headers().get(Owner::HEADER);
    if given.is_some_and(|given| given.as_bytes().ct_eq(owner.secret.as_bytes()).into()) {
        return next.run(request).await;
    }
    let message = "this route is for the commands of the user who started the server.";
    Failure::new(Kind::Forbidden, message).response(Dialect::OpenAi)
}
