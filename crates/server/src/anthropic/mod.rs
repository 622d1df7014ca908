//! `/v1/messages`: the request.

mod reply;

use serde_json::{Value, json};
use spillway_engine::{Message, Role, ToolChoice};

use self::reply::Blocks;
use crate::failure::Result;
use crate::field::Field;
use crate::foreign;
use crate::reply::Heading;
use crate::request::{Request, role};
use crate::translation::Translation;

/// Claude Code opens its system prompt with a line that changes, which would cost the whole prefix.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

pub fn messages(body: &Field, request: &mut Request, heading: Heading) -> Result<Translation> {
    read_prompt(body, request)?;
    request.read_sampling(body)?;
    request.sampling.max_tokens = body.get("max_tokens").count()?.or(request.sampling.max_tokens);
    request.stream = body.get("stream").flag()?.unwrap_or(false);
    Ok(Translation::Ask(Box::new(Blocks::new(&heading, request))))
}

pub fn count_tokens(body: &Field, request: &mut Request, _: Heading) -> Result<Translation> {
    read_prompt(body, request)?;
    Ok(Translation::Tokens(|_, tokens| Ok(json!({"input_tokens": tokens.len()}).to_string())))
}

fn read_prompt(body: &Field, request: &mut Request) -> Result<()> {
    foreign::refuse_texts(body, &["messages", "system", "tools"])?;
    let system = request.content(&body.get("system"))?;
    let system = match system.starts_with(BILLING_LINE) {
        true => system.split_once('\n').map_or("", |(_, rest)| rest.trim_start_matches('\n')),
        false => &system,
    };
    if !system.is_empty() {
        request.messages.push(Message::new(Role::System, system));
    }
    body.get("messages").items()?.try_for_each(|message| read_message(&message, request))?;
    request.continue_if_prefilled();
    read_tools(body, request)?;

    let (output, thinking) = (body.section("output_config")?, body.section("thinking")?);
    let format = output.section("format")?.or(body.section("output_format")?);
    request.options.schema = format.get("schema").schema()?;
    // In this dialect, there is no reasoning unless it is asked for.
    let asked = thinking.get("type").text()?.map(|kind| kind != "disabled");
    request.options.reasoning = asked.or(request.defaults.reasons()).or(Some(false));
    if request.options.reasoning == Some(true) {
        request.read_effort(&output.get("effort"))?;
        request.options.reasoning_budget = thinking.get("budget_tokens").count()?;
    }
    Ok(())
}

fn read_message(fields: &Field, request: &mut Request) -> Result<()> {
    fields.kind()?;
    fields.get("tool_calls").unsupported("On this route, a call is a `tool_use` block.")?;
    let (mut message, content) = (Message::new(role(fields)?, ""), fields.get("content"));
    message.tool_call_id = fields.get("tool_call_id").text()?.map(String::from);
    let Value::Array(_) = content.value else {
        request.add_content(&mut message, &content)?;
        request.messages.push(message);
        return Ok(());
    };
    // Results come first, as messages of their own, and what the user adds follows them.
    let is_result = |block: &Field| block.value["type"] == "tool_result";
    let earlier_messages = request.messages.len();
    for block in content.items()?.filter(is_result) {
        let mut result = request.message(Role::Tool, &block.get("content"))?;
        if block.get("is_error").flag()? == Some(true) {
            result.prepend("Error: ");
        }
        request.push_result(&block.get("tool_use_id"), result)?;
    }
    for block in content.items()?.filter(|block| !is_result(block)) {
        match block.value["type"].as_str() {
            Some("tool_use") => {
                let name = block.get("name").name()?;
                message.tool_calls.push(request.call(
                    &block.get("id"),
                    name,
                    &block.get("input"),
                )?);
            }
            _ => request.add_part(&mut message, &block)?,
        }
    }
    if request.messages.len() == earlier_messages || message != Message::new(message.role, "") {
        request.messages.push(message);
    }
    Ok(())
}

fn read_tools(body: &Field, request: &mut Request) -> Result<()> {
    for tool in body.get("tools").items()? {
        // The other types have schemas that only Anthropic's models know.
        if let "" | "custom" = tool.kind()? {
            request.offer(&tool, &tool.get("input_schema"))?;
        }
    }
    let choice = body.section("tool_choice")?;
    request.options.single_call = choice.get("disable_parallel_tool_use").flag()? == Some(true);
    request.options.tool_choice = match choice.get("type").text_or_empty()? {
        "" | "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "any" => ToolChoice::Required,
        "tool" => ToolChoice::Named(choice.get("name").name()?.into()),
        _ => return Err(choice.get("type").must_be("auto, none, any or tool")),
    };
    Ok(())
}
