//! What went wrong, and how each dialect says so.

use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, header};
use axum::response::Response;
use serde_json::{Value, json};
use spillway_engine::ErrorKind;

use crate::flags::with_flags;
use crate::json::json_response;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// A message may quote the request, which may be long.
const MESSAGE_BYTES: usize = 1000;
const RETRY_AFTER_SECONDS: u16 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    OpenAi,
    Anthropic,
    Ollama,
}

impl Dialect {
    pub fn of(uri: &Uri, headers: &HeaderMap) -> Self {
        if uri.path().starts_with("/api/") {
            Self::Ollama
        } else if uri.path().starts_with("/v1/messages")
            || headers.contains_key("anthropic-version")
        {
            Self::Anthropic
        } else {
            Self::OpenAi
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Invalid,
    /// The prompt leaves no room in the context.
    TooLong {
        tokens: usize,
        context: usize,
    },
    /// The same, without figures: the prompt was not counted, or it is the answer that has no room.
    ContextFull,
    Unauthorized,
    Forbidden,
    NotFound,
    /// The response that a request goes on from is not stored.
    NoPrevious,
    WrongMethod,
    TooSlow,
    TooLarge,
    Busy,
    Internal,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub kind: Kind,
    pub message: String,
}

impl Failure {
    pub fn new(kind: Kind, message: impl ToString) -> Self {
        let mut message = message.to_string();
        message.truncate(message.floor_char_boundary(MESSAGE_BYTES));
        Self { kind, message }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(Kind::Invalid, message)
    }

    /// Whether a shorter conversation would be served.
    pub fn is_overflow(&self) -> bool {
        matches!(self.kind, Kind::TooLong { .. } | Kind::ContextFull)
    }

    /// Whether the message may hold some of the request's body.
    pub fn may_quote(&self) -> bool {
        matches!(self.kind, Kind::Invalid | Kind::NotFound | Kind::NoPrevious)
    }

    /// The status, OpenAI's code and Anthropic's type.
    fn names(&self) -> (StatusCode, Option<&'static str>, &'static str) {
        const INVALID: &str = "invalid_request_error";
        match self.kind {
            Kind::Invalid => (StatusCode::BAD_REQUEST, None, INVALID),
            Kind::TooLong { .. } | Kind::ContextFull => {
                (StatusCode::BAD_REQUEST, Some("context_length_exceeded"), INVALID)
            }
            Kind::Unauthorized => {
                (StatusCode::UNAUTHORIZED, Some("invalid_api_key"), "authentication_error")
            }
            Kind::Forbidden => (StatusCode::FORBIDDEN, None, "permission_error"),
            Kind::NotFound => (StatusCode::NOT_FOUND, None, "not_found_error"),
            Kind::NoPrevious => {
                (StatusCode::BAD_REQUEST, Some("previous_response_not_found"), INVALID)
            }
            Kind::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, None, INVALID),
            Kind::TooSlow => (StatusCode::REQUEST_TIMEOUT, None, "timeout_error"),
            Kind::TooLarge => {
                (StatusCode::PAYLOAD_TOO_LARGE, Some("request_too_large"), "request_too_large")
            }
            // Not 429, which Codex takes for a spent quota and does not retry.
            Kind::Busy => (StatusCode::SERVICE_UNAVAILABLE, Some("queue_full"), "overloaded_error"),
            Kind::Internal => {
                (StatusCode::INTERNAL_SERVER_ERROR, Some("server_error"), "api_error")
            }
        }
    }

    /// Agents match the words for a long prompt, to know that they should compact.
    pub fn wording(&self, dialect: Dialect) -> String {
        let opening = match (self.kind, dialect) {
            (Kind::TooLong { tokens, context }, Dialect::OpenAi) => format!(
                "This model's maximum context length is {context} tokens. However, your messages resulted in {tokens} tokens"
            ),
            (Kind::TooLong { tokens, context }, Dialect::Anthropic) => {
                format!("prompt is too long: {tokens} tokens > {} maximum", context - 1)
            }
            (Kind::TooLong { tokens, context }, Dialect::Ollama) => format!(
                "the input length exceeds the context length: {tokens} tokens, in a context of {context}"
            ),
            (Kind::ContextFull, _) => {
                let opening = match dialect {
                    Dialect::OpenAi => "Your input exceeds the context window of this model",
                    Dialect::Anthropic => "prompt is too long",
                    Dialect::Ollama => "the input length exceeds the context length",
                };
                return format!("{opening}: {}", self.message);
            }
            _ => return self.message.clone(),
        };
        format!("{opening}. {}", self.message)
    }

    pub fn json(&self, dialect: Dialect) -> Value {
        let ((status, code, anthropic_type), message) = (self.names(), self.wording(dialect));
        match dialect {
            Dialect::OpenAi => {
                let kind =
                    if status.is_server_error() { "server_error" } else { "invalid_request_error" };
                json!({"error": {"message": message, "type": kind, "param": null, "code": code}})
            }
            Dialect::Anthropic => {
                json!({"type": "error", "error": {"type": anthropic_type, "message": message}})
            }
            Dialect::Ollama => json!({"error": message}),
        }
    }

    pub fn response(&self, dialect: Dialect) -> Response {
        let mut response = json_response(self.json(dialect));
        *response.status_mut() = match (self.kind, dialect) {
            (Kind::Busy, Dialect::Anthropic) => StatusCode::from_u16(529).expect("it is in range"),
            _ => self.names().0,
        };
        // For the log.
        response.extensions_mut().insert(self.clone());
        let headers = response.headers_mut();
        match self.kind {
            Kind::Busy => headers.insert(header::RETRY_AFTER, RETRY_AFTER_SECONDS.into()),
            Kind::Unauthorized => {
                headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))
            }
            _ => None,
        };
        response
    }
}

impl From<spillway_engine::Error> for Failure {
    fn from(error: spillway_engine::Error) -> Self {
        let kind = match error.kind() {
            // A model without a template is no better on a retry.
            ErrorKind::Request | ErrorKind::Model => Kind::Invalid,
            // Nor is an image that the budget has no room for.
            ErrorKind::Budget => Kind::Invalid,
            ErrorKind::Context => Kind::ContextFull,
            ErrorKind::Busy => Kind::Busy,
            _ => Kind::Internal,
        };
        Self::new(kind, with_flags(&error))
    }
}
