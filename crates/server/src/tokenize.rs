//! `/tokenize` and `/detokenize`. The fields of llama.cpp and vLLM do not clash, so both are served.

use serde_json::{Value, json};
use spillway_engine::{Service, TokenId};

use crate::failure::{Failure, Kind, Result};
use crate::field::Field;
use crate::reply::{Heading, with_field};
use crate::request::{Raw, Request};
use crate::translation::Translation;
use crate::{limits, openai};

pub fn tokenize(body: &Field, request: &mut Request, heading: Heading) -> Result<Translation> {
    let (content, prompt) = (body.get("content"), body.get("prompt"));
    if body.get("messages").is_set() || !prompt.value.is_null() {
        content.unsupported("Give one of `content`, `prompt` and `messages`.")?;
    }
    if body.get("messages").is_set() {
        openai::chat(body, request, heading)?;
    } else {
        // Only vLLM, which calls the text a prompt, adds the start token by default.
        let adds = body.get("add_special").or(body.get("add_special_tokens")).flag()?;
        request.raw = Some(Raw::Sample {
            has_start: adds.unwrap_or(!prompt.value.is_null()),
            has_controls: body.get("parse_special").flag()? != Some(false),
            text: content.or(prompt).required()?.text_or_empty()?.into(),
        });
    }
    Ok(Translation::Tokens(match () {
        _ if body.get("with_pieces").flag()? == Some(true) => with_pieces,
        _ if body.get("return_token_strs").flag()? == Some(true) => with_strings,
        _ => |service, tokens| Ok(ids(service, tokens)),
    }))
}

fn head(service: &Service, tokens: &[TokenId]) -> Value {
    json!({"count": tokens.len(), "max_model_len": service.context()})
}

fn ids(service: &Service, tokens: &[TokenId]) -> String {
    let ids = serde_json::to_string(tokens).expect("they are numbers");
    with_field(&head(service, tokens), "tokens", ids)
}

/// A piece that is only a part of a character is a list of its bytes.
fn with_pieces(service: &Service, tokens: &[TokenId]) -> Result<String> {
    let pieces = list(tokens, |id| {
        let bytes = service.model().token_bytes(id);
        json!({"id": id, "piece": str::from_utf8(bytes).map_or_else(|_| json!(bytes), Value::from)})
    });
    Ok(with_field(&head(service, tokens), "tokens", pieces?))
}

fn with_strings(service: &Service, tokens: &[TokenId]) -> Result<String> {
    let strings =
        list(tokens, |id| String::from_utf8_lossy(service.model().token_bytes(id)).into())?;
    Ok(with_field(&ids(service, tokens), "token_strs", strings))
}

/// It is kept as text, because a tree of it would be many times larger.
fn list(tokens: &[TokenId], item: impl Fn(TokenId) -> Value) -> Result<String> {
    if tokens.len() > limits::PIECES {
        let message =
            format!("at most {} tokens come with their texts. Send less.", limits::PIECES);
        return Err(Failure::new(Kind::TooLarge, message));
    }
    let items: String = tokens.iter().map(|&id| format!("{},", item(id))).collect();
    Ok(format!("[{}]", items.trim_end_matches(',')))
}

pub fn detokenize(body: &Field, request: &mut Request, _: Heading) -> Result<Translation> {
    let id = |id: Field| {
        id.count()?.and_then(|id| id.try_into().ok()).ok_or_else(|| id.must_be("a token's id"))
    };
    let ids = body.get("tokens").required()?.items()?.map(id).collect::<Result<_>>()?;
    request.raw = Some(Raw::Tokens(ids));
    Ok(Translation::Tokens(|service, tokens| {
        let (model, size) = (service.model(), service.model().vocabulary_size());
        if let Some(id) = tokens.iter().find(|&&id| id as usize >= size) {
            let message = format!("token {id} is not in the vocabulary. Use ids below {size}.");
            return Err(Failure::invalid(message));
        }
        let bytes: Vec<_> = tokens.iter().flat_map(|&id| model.token_bytes(id)).copied().collect();
        let text = String::from_utf8_lossy(&bytes);
        Ok(json!({"content": text, "prompt": text}).to_string())
    }))
}
