//! Gemma 4's thought channel, and its calls, whose strings have a delimiter and no escapes:
//! `<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>`.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::{Calls, Marker, Notation, Reasoning, Several, Syntax};
use crate::grammar::Lark;
use crate::parser::is_plain_key;
use crate::schema::{self, ANY, Member, Shape};

pub(crate) const QUOTE: &str = "<|\"|>";

pub(super) static SYNTAX: Syntax = Syntax {
    reasoning: Reasoning {
        open: "<|channel>thought",
        padding: "\n",
        close: "<channel|>",
        bridge: "",
        by_default: false,
    },
    calls: Calls {
        notation: Notation::Common,
        before: "",
        open: "<|tool_call>",
        spelled_open: None,
        before_name: "call:",
        after_name: "{",
        after_arguments: "}",
        close: "<tool_call|>",
        several: Several::Apart(""),
        closings: &["<tool_call|>"],
        lead: "call:",
        arguments,
        write: None,
    },
    channels: None,
    other_markers: &[
        ("<|channel>", Marker::Reasoning),
        ("<|channel> thought", Marker::Reasoning),
        ("<|channel>\nthought", Marker::Reasoning),
        (QUOTE, Marker::Stray),
        ("<|tool_response>", Marker::Stray),
        ("<tool_response|>", Marker::Stray),
        ("<|turn>model", Marker::Stray),
        ("<|turn>", Marker::Stray),
        ("<turn|>", Marker::Stray),
        ("<|think|>", Marker::Stray),
    ],
};

fn arguments(lark: &mut Lark, root: &Value) -> String {
    let string = format!("{} {}", lark.literal(QUOTE), lark.text_until(QUOTE));
    let string = lark.rule(&string);
    let mut writer = Writer { lark, root, string, named: HashMap::new(), pending: Vec::new() };
    let members = writer.objects(root);
    while let Some((name, schema)) = writer.pending.pop().filter(|_| !writer.lark.is_too_large()) {
        let mut shapes = schema::shapes(root, schema);
        // The objects are written together.
        let mut has_object = false;
        shapes.retain(|shape| {
            !matches!(shape, Shape::Type("object", _)) || !std::mem::replace(&mut has_object, true)
        });
        let shapes: Vec<_> = shapes.into_iter().map(|shape| writer.shape(shape, schema)).collect();
        writer.lark.define(&name, &shapes.join(" | "));
    }
    members
}

/// A value as Gemma writes it.
fn written(value: &Value) -> String {
    match value {
        Value::String(text) => format!("{QUOTE}{text}{QUOTE}"),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(written).collect::<Vec<_>>().join(","))
        }
        Value::Object(fields) => {
            let members = fields.iter().map(|(key, value)| label(key) + &written(value));
            format!("{{{}}}", members.collect::<Vec<_>>().join(","))
        }
        other => other.to_string(),
    }
}

fn label(key: &str) -> String {
    if is_plain_key(key) { format!("{key}:") } else { format!("{QUOTE}{key}{QUOTE}:") }
}

/// Gives equal schemas one rule, so that references cost nothing and may be circular.
struct Writer<'a, 'b> {
    lark: &'a mut Lark<'b>,
    root: &'a Value,
    string: String,
    named: HashMap<&'a Value, String>,
    pending: Vec<(String, &'a Value)>,
}

impl<'a> Writer<'a, '_> {
    fn value(&mut self, schema: &'a Value) -> String {
        let name = self.named.entry(schema).or_insert_with(|| {
            let name = self.lark.name();
            self.pending.push((name.clone(), schema));
            name
        });
        name.clone()
    }

    /// `whole` is the schema that has this shape.
    fn shape(&mut self, shape: Shape<'a>, whole: &'a Value) -> String {
        match shape {
            Shape::Constant(value) => self.lark.literal(&written(value)),
            Shape::Type("string", schema) => match self.lark.text_under(schema, QUOTE) {
                Some(text) => format!("{} {text}", self.lark.literal(QUOTE)),
                None => self.string.clone(),
            },
            Shape::Type("object", _) => format!("\"{{\" {} \"}}\"", self.objects(whole)),
            Shape::Type("array", schema) => format!("\"[\" {} \"]\"", self.items(schema)),
            Shape::Type(name @ ("integer" | "number"), schema) => self.number(name, schema),
            Shape::Type("boolean", _) => "\"true\" | \"false\"".into(),
            Shape::Type(..) => "\"null\"".into(),
            Shape::Any => {
                schema::TYPES.map(|name| self.shape(Shape::Type(name, &ANY), &ANY)).join(" | ")
            }
        }
    }

    fn number(&mut self, name: &str, schema: &Value) -> String {
        let names = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
        let bounds = names.into_iter().filter_map(|name| Some((name, schema.get(name)?.clone())));
        match bounds.chain([("type", json!(name))]).collect::<Value>() {
            bounded if bounded != json!({ "type": name }) => self.lark.json(&bounded),
            _ if name == "integer" => "/-?(0|[1-9][0-9]{0,17})/".into(),
            _ => r"/-?(0|[1-9][0-9]{0,17})(\.[0-9]{1,18})?(e[-+]?[0-9]{1,2})?/".into(),
        }
    }

    fn items(&mut self, array: &'a Value) -> String {
        let first = array["prefixItems"].as_array().map_or(&[][..], Vec::as_slice);
        let [least, most] =
            ["minItems", "maxItems"].map(|name| array[name].as_u64().map(|count| count as usize));
        let most = if array["items"] == false {
            Some(first.len().min(most.unwrap_or(usize::MAX)))
        } else {
            most
        };
        let (least, others) = (least.unwrap_or(0), array.get("items").unwrap_or(&ANY));
        // The first item has no comma, so it is written out as those of a tuple are.
        let written = first.len().max(1).min(most.unwrap_or(usize::MAX));
        let mut rest = String::from("\"\"");
        if most != Some(written) {
            let most = most.map(|most| (most - written).to_string()).unwrap_or_default();
            rest = format!(
                "(\",\" {}){{{},{most}}}",
                self.value(others),
                least.saturating_sub(written)
            );
        }
        for index in (0..written).rev() {
            let (comma, optional) =
                (if index > 0 { "\",\"" } else { "" }, if index < least { "" } else { "?" });
            let item = self.value(first.get(index).unwrap_or(others));
            rest = format!("({comma} {item} {rest}){optional}");
            rest = if index > 0 { self.lark.rule(&rest) } else { rest };
        }
        rest
    }

    fn objects(&mut self, schema: &'a Value) -> String {
        let objects = schema::objects(self.root, schema).into_iter().map(|members| match members {
            Some(members) => self.members(members),
            None => {
                let shapes = schema::shapes(self.root, schema);
                let others = shapes.iter().find_map(|shape| match shape {
                    Shape::Type("object", object) => object.get("additionalProperties"),
                    _ => None,
                });
                let member = format!(
                    "/[^:=,\"'<\\n{{}}()\\[\\] ][^:=,\"'<\\n{{}}()\\[\\]]{{0,127}}:/ {}",
                    self.value(others.unwrap_or(&ANY))
                );
                format!("({member} (\",\" {member})*)?")
            }
        });
        format!("({})", objects.collect::<Vec<_>>().join(" | "))
    }

    fn members(&mut self, mut members: Vec<Member<'a>>) -> String {
        // The template sorts them, so this is the order that the model knows.
        members.sort_by_cached_key(|member| member.key.to_lowercase());
        // The ways to begin from here on, and the members from here on if one has been written.
        let (mut first, mut later) = (vec![String::from("\"\"")], String::from("\"\""));
        for Member { key, schema, is_required } in members.into_iter().rev() {
            let member = format!("{} {}", self.lark.literal(&label(key)), self.value(schema));
            if is_required {
                first.clear();
            }
            first.push(format!("{member} {later}"));
            later = self
                .lark
                .rule(&format!("(\",\" {member}){} {later}", if is_required { "" } else { "?" }));
        }
        first.join(" | ")
    }
}
