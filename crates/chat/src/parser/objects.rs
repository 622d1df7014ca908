//! Calls whose arguments are one object: in JSON, in Gemma's notation, or after a header.

use serde_json::{Map, Value};

use super::reader::{Read, Reader, Stop, whole_value};
use crate::syntax::Call;
use crate::{Tool, schema};

/// Namespaces that models were trained to put before a tool's name.
const NAMESPACES: [&str; 6] = ["functions", "function", "tools", "tool", "default_api", "call"];
const NAME_KEYS: [&str; 4] = ["name", "function", "tool", "tool_name"];
const ARGUMENT_KEYS: [&str; 5] = ["arguments", "parameters", "args", "params", "input"];
/// Longer than any tool's name with a namespace.
pub(super) const MAX_NAME_BYTES: usize = 300;

/// The offered tool that a model means by a name.
pub(super) fn find_tool<'a>(tools: &'a [Tool], name: &str) -> Option<&'a Tool> {
    let exact = |name: &str| tools.iter().find(|tool| tool.name == name);
    let name = name.trim();
    exact(name).or_else(|| {
        let (namespace, name) = name.split_once(['.', ':', '/'])?;
        exact(name).filter(|_| NAMESPACES.contains(&namespace))
    })
}

fn declares(tool: Option<&Tool>, key: &str) -> bool {
    tool.is_some_and(|tool| schema::parameter(&tool.parameters, key).is_some())
}

/// Whether JSON that no tag announces starts as a call to an offered tool does.
pub(super) fn starts_as_call(mut reader: Reader, tools: &[Tool]) -> Read<bool> {
    reader.skip("[")?;
    if !reader.skip("{")? || !reader.skip_any(&["\"name\"", "'name'"])? || !reader.skip(":")? {
        return Ok(false);
    }
    Ok(reader.string()?.is_some_and(|name| find_tool(tools, &name).is_some()))
}

/// Reads `{"name": "f", "arguments": {}}`, or a list of them. Without a tag to announce it, an
/// object with any other shape is data.
pub(super) fn json(reader: &mut Reader, tools: &[Tool], is_tagged: bool) -> Read<Vec<Call>> {
    let is_list = reader.skip("[")?;
    let mut calls = Vec::new();
    while reader.skip("{")? {
        let fields = reader.members("}", 1).inspect_err(|_| {
            // A name that comes last may be only the start of one.
            let names_first =
                |fields: &Map<_, _>| fields.keys().next().is_some_and(|key| key == "name");
            let fields =
                reader.partial_members().filter(|all| calls.is_empty() && names_first(all));
            reader.partial_call =
                fields.and_then(|fields| unwrap(fields, reader, tools, is_tagged));
        })?;
        calls.push(unwrap(fields, reader, tools, is_tagged).ok_or(Stop::Broken)?);
        let mut after = reader.clone();
        if !after.skip(",")? || !(is_list || after.sees("{")?) {
            break;
        }
        *reader = after;
    }
    reader.has_slipped |= is_list && !reader.skip("]")?;
    if calls.is_empty() { Err(Stop::Broken) } else { Ok(calls) }
}

fn unwrap(
    mut fields: Map<String, Value>,
    reader: &mut Reader,
    tools: &[Tool],
    is_tagged: bool,
) -> Option<Call> {
    // The shape of OpenAI's API.
    if let Some(Value::Object(function)) =
        fields.get_mut("function").filter(|f| f["name"].is_string())
    {
        let function = std::mem::take(function);
        fields.shift_remove("function");
        fields.extend(function);
    }
    let name_key =
        NAME_KEYS.into_iter().find(|&key| fields.get(key).is_some_and(Value::is_string))?;
    let name = fields.shift_remove(name_key)?.as_str()?.to_owned();
    let tool = find_tool(tools, &name);
    let is_wrapper = |key: &&str| {
        let is_usual = ["arguments", reader.arguments_key].contains(key);
        fields.contains_key(*key) && (is_usual || !declares(tool, key))
    };
    let arguments_key = ARGUMENT_KEYS.into_iter().find(is_wrapper);
    reader.has_slipped |= name_key != "name" || (arguments_key.is_none() && !fields.is_empty());
    let wrapped = arguments_key.and_then(|key| fields.shift_remove(key));
    fields.retain(|key, _| declares(tool, key) || !["type", "id", "index"].contains(&key.as_str()));
    if !is_tagged && (wrapped.is_none() || !fields.is_empty()) {
        return None;
    }
    let mut arguments = match wrapped {
        // The arguments stand beside the name.
        None => std::mem::take(&mut fields),
        Some(wrapped) => as_arguments(wrapped)?,
    };
    if reader.lacks_brace && ends_with_open_object(&arguments) {
        return None;
    }
    // A brace that came too early has left these outside.
    for (key, value) in fields.into_iter().filter(|(key, _)| declares(tool, key)) {
        arguments.entry(key).or_insert(value);
    }
    Some((name, arguments))
}

fn as_arguments(value: Value) -> Option<Map<String, Value>> {
    match value {
        Value::Object(arguments) => Some(arguments),
        Value::Null => Some(Map::new()),
        Value::String(text) if text.trim().is_empty() => Some(Map::new()),
        Value::String(text) => as_arguments(whole_value(&text).filter(Value::is_object)?),
        _ => None,
    }
}

/// Whether a missing brace could as well belong before the last members of a nested object.
fn ends_with_open_object(members: &Map<String, Value>) -> bool {
    let last = members.values().next_back().and_then(Value::as_object);
    last.is_some_and(|last| last.len() > 1 || ends_with_open_object(last))
}

/// Reads the arguments of a call whose name has been read, given as JSON.
pub(super) fn arguments(reader: &mut Reader, tools: &[Tool], name: &str) -> Read<Call> {
    let mut arguments = match reader.peek()? {
        None | Some('<') => Map::new(),
        Some(_) => {
            let value = reader.value(1).inspect_err(|_| {
                let members = reader.partial_members().filter(|all| !all.contains_key("arguments"));
                reader.partial_call = members.map(|members| (name.into(), members));
            });
            as_arguments(value?).ok_or(Stop::Broken)?
        }
    };
    if reader.lacks_brace && ends_with_open_object(&arguments) {
        return Err(Stop::Broken);
    }
    // The model may write a whole call here, or only the key of its arguments.
    let tool = find_tool(tools, name);
    let is_wrapping = |(key, value): (&String, &Value)| match key.as_str() {
        "arguments" => value.is_object() && !declares(tool, key),
        "name" => value.as_str().is_some_and(|name| find_tool(tools, name) == tool),
        _ => false,
    };
    if tool.is_some_and(|tool| schema::lists_parameters(&tool.parameters))
        && arguments.iter().all(is_wrapping)
        && let Some(Value::Object(inner)) = arguments.shift_remove("arguments")
    {
        arguments = inner;
    }
    Ok((name.into(), arguments))
}

/// Reads Gemma's `call:f{a:1}`, and its like: `f{"a": 1}` or `f(a=1)`.
pub(super) fn named(reader: &mut Reader, tools: &[Tool], is_tagged: bool) -> Read<Call> {
    let is_announced = reader.skip("call:")?;
    reader.peek()?;
    let start = reader.rest;
    let name = reader.until(|c| c.is_whitespace() || "{(<".contains(c));
    if start.len() - reader.rest.len() > MAX_NAME_BYTES {
        return Err(Stop::NoCall);
    }
    let name = name?.trim_matches(['"', '\'']).trim_end_matches(':');
    let tool = find_tool(tools, name);
    if name.is_empty() || (tool.is_none() && !(is_announced && is_tagged)) {
        return Err(Stop::NoCall);
    }
    reader.has_slipped |= !is_announced;
    let is_parenthesized = reader.skip("(")?;
    let end = match reader.skip("{")? {
        true => "}",
        false if is_parenthesized => ")",
        false if is_announced && reader.sees("<tool_call|>")? => {
            return Ok((name.into(), Map::new()));
        }
        false => return Err(Stop::NoCall),
    };
    // Gemma may double the braces.
    reader.has_slipped |= reader.skip("{")? || is_parenthesized;
    reader.unquoted = Some(Vec::new());
    let arguments = reader.members(end, 0).inspect_err(|_| {
        reader.partial_call = reader.partial_members().map(|members| (name.into(), members));
    })?;
    let unquoted = reader.unquoted.take().unwrap_or_default();
    // Only the schema can tell that text without quotes is text, and that it ends at a comma.
    let is_text = |key: &String| {
        let root = tool.map_or(&Value::Null, |tool| &tool.parameters);
        let shapes = schema::parameter(root, key).unwrap_or_default();
        shapes.iter().any(|shape| shape.fits(&arguments[key]))
    };
    let is_plain = unquoted.is_empty()
        || (unquoted.iter().all(is_text) && arguments.keys().all(|key| declares(tool, key)));
    if !is_plain || (reader.lacks_brace && ends_with_open_object(&arguments)) {
        return Err(Stop::Broken);
    }
    Ok((name.into(), arguments))
}
