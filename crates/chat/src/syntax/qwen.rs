//! The calls of Qwen3.5 and later, which have no quoting, so only the schema says what is a string:
//! `<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>`.

use serde_json::{Map, Value};

use super::{Call, Calls, Several, Syntax, THINK};
use crate::Tool;
use crate::grammar::{Lark, quoted};
use crate::schema::{self, Shape};

const OPEN: &str = "<parameter=";
const CLOSE: &str = "</parameter>";

pub(super) static SYNTAX: Syntax = Syntax {
    reasoning: THINK,
    calls: Calls {
        open: "<tool_call>",
        spelled_open: None,
        before_name: "\n<function=",
        after_name: ">\n",
        after_arguments: "</function>\n",
        close: "</tool_call>",
        several: Several::Apart("\n"),
        lead: "<function=",
        quotes: [OPEN, CLOSE],
        parse,
        arguments,
        write: None,
    },
    channels: None,
};

fn parse(body: &str, tools: &[Tool]) -> Option<Vec<Call>> {
    let body = body.trim().strip_prefix("<function=")?.strip_suffix("</function>")?;
    let (name, mut rest) = body.split_once('>')?;
    let root = tools.iter().find(|tool| tool.name == name).map_or(&Value::Null, |t| &t.parameters);
    let (objects, mut arguments) = (schema::branches(root, root), Map::new());
    while !rest.trim_start().is_empty() {
        let (key, after) = rest.trim_start().strip_prefix(OPEN)?.split_once('>')?;
        // A value may itself contain the closing tag.
        let (end, _) = after.match_indices(CLOSE).find(|(at, _)| {
            let next = after[at + CLOSE.len()..].trim_start();
            next.is_empty() || next.starts_with(OPEN)
        })?;
        let text = after[..end].strip_prefix('\n').unwrap_or(&after[..end]);
        let text = text.strip_suffix('\n').unwrap_or(text);
        let declared = objects.iter().filter_map(|object| schema::property(object, key));
        let shapes: Vec<_> = declared.flat_map(|each| schema::shapes(root, each)).collect();
        arguments.insert(key.into(), typed(text, &shapes));
        rest = &after[end + CLOSE.len()..];
    }
    Some(vec![(name.into(), arguments)])
}

fn typed(text: &str, shapes: &[Shape]) -> Value {
    // Earlier templates showed the model Python's spelling of these three.
    let json = match text.trim() {
        "True" if !shapes.is_empty() => "true",
        "False" if !shapes.is_empty() => "false",
        "None" if !shapes.is_empty() => "null",
        other => other,
    };
    let string = Value::from(text);
    let fits = |value: &Value| shapes.iter().any(|shape| shape.fits(value));
    match serde_json::from_str::<Value>(json) {
        Ok(value) if !value.is_string() && (fits(&value) || !fits(&string)) => value,
        _ => string,
    }
}

fn arguments(lark: &mut Lark, root: &Value) -> String {
    let object = schema::object(root);
    let Some(properties) = object["properties"].as_object() else {
        return format!("({} /[^<>\\n]{{1,128}}>\\n/ {})*", quoted(OPEN), any_text(lark));
    };
    let parameters = properties.iter().map(|(key, schema)| {
        let optional = if schema::is_required(object, key) { "" } else { "?" };
        format!("({} {}){optional}", quoted(&format!("{OPEN}{key}>\n")), value(lark, root, schema))
    });
    parameters.collect::<Vec<_>>().join(" ")
}

fn value(lark: &mut Lark, root: &Value, schema: &Value) -> String {
    let (shapes, end) = (schema::shapes(root, schema), format!("\n{CLOSE}\n"));
    let constant = |shape: &Shape| match shape {
        Shape::Constant(Value::String(text)) => Some(quoted(&format!("{text}{end}"))),
        Shape::Constant(other) => Some(quoted(&format!("{other}{end}"))),
        Shape::Type("null", _) => Some(quoted(&format!("null{end}"))),
        _ => None,
    };
    let is_text = |shape: &Shape| match shape {
        Shape::Any | Shape::Type("string", _) => true,
        Shape::Constant(value) => value.is_string(),
        Shape::Type(..) => false,
    };
    match shapes.iter().map(constant).collect::<Option<Vec<_>>>() {
        Some(constants) => format!("({})", constants.join(" | ")),
        None if shapes.iter().any(is_text) => any_text(lark),
        None => format!("{} {}", lark.json(&schema::detached(root, schema)), quoted(&end)),
    }
}

fn any_text(lark: &mut Lark) -> String {
    format!("{} \"\\n\"", lark.text_until(CLOSE))
}
