//! `/v1/responses`: the request.

mod call;
mod codex;
mod disguise;
mod reply;
mod sealed;
mod store;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use spillway_engine::{Message, Role, ToolCall};

use self::codex::Purpose;
pub use self::codex::is_codex;
use self::disguise::{CUSTOM_INPUT, Disguise, Disguises};
use self::reply::Response;
use self::sealed::unseal;
pub use self::store::Store;
use super::{read_chat_options, read_common};
use crate::content::{add_reasoning, append, trace};
use crate::failure::{Failure, Kind, Result};
use crate::field::Field;
use crate::reply::Heading;
use crate::request::{Request, role};
use crate::translation::Translation;
use crate::{foreign, limits};

pub fn responses(body: &Field, request: &mut Request, heading: Heading) -> Result<Translation> {
    body.get("conversation").unsupported("Use `previous_response_id`.")?;
    body.get("prompt").unsupported("Send the prompt in `instructions` and `input`.")?;
    body.get("background").unsupported("Use `stream`, and keep the connection open.")?;
    foreign::refuse_texts(body, &["input", "instructions", "system", "tools"])?;
    foreign::read_system(body, request)?;
    read_common(body, request)?;
    let mut disguises = Disguises::new();
    read_tools(&body.get("tools"), None, request, &mut disguises)?;
    if body.get("instructions").is_set() {
        let instructions = request.content(&body.get("instructions"))?;
        request.messages.push(Message::new(Role::System, instructions));
    }
    let first_input = request.messages.len();
    match body.get("input") {
        Field { value: Value::String(text), .. } => {
            request.messages.push(Message::new(Role::User, text))
        }
        input => read_items(&input, request, &mut disguises)?,
    }
    let previous = body.get("previous_response_id").text()?.filter(|id| !id.is_empty());
    let mut record = request.store.follow(previous)?;
    let stores = body.get("store").flag()? != Some(false);
    if stores {
        record.input = request.messages[first_input..].to_vec();
    }
    request.insert(first_input, record.earlier());
    read_chat_options(body, request)?;

    let include = body.get("include");
    let includes = |name: &str| Ok::<_, Failure>(include.items()?.any(|item| item.value == name));
    let alternatives = body.get("top_logprobs").count()?.unwrap_or(0);
    let wants_logprobs = alternatives > 0 || includes("message.output_text.logprobs")?;
    request.sampling.logprobs = wants_logprobs.then_some(alternatives);
    let seals = includes("reasoning.encrypted_content")?;
    let purpose = Purpose::of(body);
    request.is_summary = purpose.as_ref().is_some_and(Purpose::is_compaction);
    let record = stores.then_some(record);
    let reply = Response::new(heading, request, disguises, seals, purpose, record, previous);
    Ok(Translation::Ask(Box::new(reply)))
}

fn joined(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or(name.into(), |space| format!("{}__{name}", space.trim_end_matches('_')))
}

/// The model's name for the tool that a call or a choice names.
pub fn full_name(tool: &Field) -> Result<String> {
    Ok(joined(tool.get("namespace").text()?, tool.get("name").name()?))
}

fn read_tools(
    tools: &Field,
    namespace: Option<&str>,
    request: &mut Request,
    disguises: &mut Disguises,
) -> Result<()> {
    /// As OpenAI's own. Each tool of a namespace gets a copy of its name.
    const NAMESPACE_BYTES: usize = 128;
    for tool in tools.items()? {
        let is_custom = match tool.kind()? {
            "function" => false,
            "custom" => true,
            "namespace" => {
                let name = tool.get("name").name()?;
                if name.len() > NAMESPACE_BYTES {
                    return Err(tool
                        .get("name")
                        .must_be(&format!("at most {NAMESPACE_BYTES} bytes")));
                }
                let first = request.options.tools.len();
                read_tools(&tool.get("tools"), Some(name), request, disguises)?;
                // Templates know no namespaces, so its first tool says what it is for.
                if let Some(first) = request.options.tools.get_mut(first)
                    && let Some(about) = tool.get("description").text()?
                {
                    append(first.description.get_or_insert_default(), about);
                }
                continue;
            }
            // It would run on the provider's machines.
            _ => continue,
        };
        let offered = request.offer(&tool, &tool.get("parameters"))?;
        if is_custom {
            let mut input = json!({"type": "string"});
            if let Some(grammar) = tool.get("format").get("definition").text()? {
                input["description"] = format!("Plain text in this grammar:\n{grammar}").into();
            }
            offered.parameters = json!({"type": "object", "properties": {CUSTOM_INPUT: input}, "required": [CUSTOM_INPUT]});
        }
        if is_custom || namespace.is_some() {
            let full_name = joined(namespace, &offered.name);
            let name = std::mem::replace(&mut offered.name, full_name.clone());
            disguises.insert(
                full_name,
                Disguise { name, namespace: namespace.map(String::from), is_custom },
            );
        }
    }
    Ok(())
}

/// A reference stands for a stored item. One may be named many times, so their size has a limit.
fn read_items(input: &Field, request: &mut Request, disguises: &mut Disguises) -> Result<()> {
    let mut referred_bytes = 0;
    for item in input.items()? {
        let is_only_id = item.get("id").is_set() && !item.get("role").is_set();
        if !(item.kind()? == "item_reference" || item.kind()?.is_empty() && is_only_id) {
            read_item(&item, request, disguises)?;
            continue;
        }
        let json = request.store.item(item.get("id").name()?)?;
        referred_bytes += json.len();
        if referred_bytes > limits::BODY_BYTES {
            let message = "the items that it refers to are too many. Shorten the conversation.";
            return Err(Failure::new(Kind::ContextFull, message));
        }
        read_item(&Field::root(&without_logprobs(&json)?), request, disguises)?;
    }
    Ok(())
}

/// A stored item. Parsed, its logprobs would take many times the memory of a body.
fn without_logprobs(item: &str) -> Result<Value> {
    #[derive(Deserialize, Serialize)]
    struct Part {
        text: String,
    }
    #[derive(Deserialize, Serialize)]
    struct Item {
        #[serde(default)]
        content: Vec<Part>,
        #[serde(flatten)]
        others: Map<String, Value>,
    }
    let item = serde_json::from_str::<Item>(item);
    item.and_then(serde_json::to_value).map_err(|error| Failure::new(Kind::Internal, error))
}

fn read_item(item: &Field, request: &mut Request, disguises: &mut Disguises) -> Result<()> {
    let call_id = item.get("call_id");
    match item.kind()? {
        "" | "message" if item.get("role").is_set() || !item.get("id").is_set() => {
            item.get("tool_calls")
                .unsupported("On this route, a call is a `function_call` item.")?;
            let mut message = request.message(role(item)?, &item.get("content"))?;
            message.tool_call_id = item.get("tool_call_id").text()?.map(String::from);
            match message.role {
                Role::Assistant => {
                    append(&mut answer(request).content, &message.content);
                    add_reasoning(answer(request), &message.reasoning.unwrap_or_default());
                }
                _ => request.messages.push(message),
            }
        }
        "reasoning" => {
            let mut text = request.content(&item.get("content"))?;
            if text.is_empty() {
                let sealed = unseal(item.get("encrypted_content").text_or_empty()?);
                text = sealed.map_or_else(|| request.content(&item.get("summary")), Ok)?;
            }
            if !text.is_empty() {
                add_reasoning(answer(request), &text);
            }
        }
        "function_call" => {
            let call = request.call(&call_id, &full_name(item)?, &item.get("arguments"))?;
            answer(request).tool_calls.push(call);
        }
        "custom_tool_call" => {
            let arguments = json!({CUSTOM_INPUT: item.get("input").text_or_empty()?});
            let call = ToolCall::new(call_id.text_or_empty()?, full_name(item)?, arguments);
            answer(request).tool_calls.push(call);
        }
        "local_shell_call" => {
            let call = request.call(&call_id, "local_shell", &item.get("action"))?;
            answer(request).tool_calls.push(call);
        }
        "function_call_output" | "custom_tool_call_output" | "local_shell_call_output" => {
            let output = request.message(Role::Tool, &item.get("output"))?;
            request.push_result(&call_id, output)?;
        }
        "additional_tools" => read_tools(&item.get("tools"), None, request, disguises)?,
        "compaction" | "compaction_summary" => {
            let message = "a `compaction` item can be read only by the server that wrote it. Start a new conversation.";
            return Err(Failure::invalid(message));
        }
        // Its result is an image, which no answer can hold.
        "image_generation_call" => append(&mut answer(request).content, "[An image was made.]"),
        kind if kind.ends_with("_call") => append(&mut answer(request).content, &trace(item.value)),
        _ => request.messages.push(Message::new(Role::User, trace(item.value))),
    }
    Ok(())
}

/// The assistant's items that follow one another are one message.
fn answer(request: &mut Request) -> &mut Message {
    if request.messages.last().is_none_or(|last| last.role != Role::Assistant) {
        request.messages.push(Message::new(Role::Assistant, ""));
    }
    request.messages.last_mut().expect("there is one now")
}
