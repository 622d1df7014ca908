//! Finding the part of a clean schema that can be enforced, by compiling it without a vocabulary.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::{COMBINERS, Shape, pattern};
use crate::matcher::try_schema;
use crate::sandbox::{Request, Sandbox};
use crate::{Error, cost};

/// Each pair of them is checked for overlap.
const MAX_KEY_PATTERNS: usize = 16;
/// Each pattern is compiled by itself, at least once.
const MAX_PATTERN_BYTES: usize = 16 << 10;
/// So many different parts are compiled by themselves, to find those that fail. Any others count
/// as failed.
const MAX_TRIALS: usize = 64;
/// Keywords that may fail to compile together, from the first to be given up to the last.
const DETAILS: [&[&str]; 3] = [
    &["minLength", "maxLength", "format", "pattern"],
    &["multipleOf", "exclusiveMinimum", "exclusiveMaximum", "minimum", "maximum"],
    &["patternProperties"],
];

/// The schema without the keywords that cannot be compiled. One that is too large, or that no value
/// fits, is refused.
pub(super) fn enforceable(mut schema: Value) -> Result<Value, Error> {
    cost::check(&schema)?;
    translate_patterns(&mut schema)?;
    let text = Sandbox::start(&|| false)?.run(&Request::TrySchema(schema.to_string().into()))?;
    parse(&text)
}

fn parse(text: &str) -> Result<Value, Error> {
    serde_json::from_str(text).map_err(|_| Error::Schema("it is nested too deeply".into()))
}

/// The sandbox's side: drops keywords until the schema compiles.
pub(crate) fn mend(text: &str) -> Result<String, Error> {
    let mut schema = parse(text)?;
    let mut trials = HashMap::new();
    let repairs: [&mut dyn FnMut(&mut Value); 3] = [
        &mut |each| drop_failing_details(each, &mut trials),
        &mut drop_beside_reference,
        &mut drop_details,
    ];
    let mut repairs = repairs.into_iter();
    while let Err(cause) = try_schema(&schema) {
        let is_final =
            is_unsatisfiable(&cause) || cause.contains(" too big") || cause.contains(" too large");
        let repair = repairs.next().filter(|_| !is_final).ok_or(Error::Schema(cause))?;
        visit(&mut schema, repair);
    }
    Ok(schema.to_string())
}

/// A tool's schema, and then ever looser ones. A call is held to the first that works.
pub(crate) fn attempts(schema: &Value) -> impl Iterator<Item = Value> {
    let steps: [fn(&Value) -> Value; 3] = [Value::clone, without_details, outline];
    steps.into_iter().filter_map(|step| enforceable(step(schema)).ok())
}

fn is_unsatisfiable(cause: &str) -> bool {
    cause.contains("Unsatisfiable")
}

/// Calls `change` on a schema and on all those in it.
fn visit(schema: &mut Value, change: &mut dyn FnMut(&mut Value)) {
    if schema.is_object() {
        change(schema);
    }
    for (name, value) in schema.as_object_mut().into_iter().flatten() {
        match (name.as_str(), value) {
            ("properties" | "patternProperties" | "$defs", Value::Object(each)) => {
                each.values_mut().for_each(|schema| visit(schema, change));
            }
            ("anyOf" | "oneOf" | "allOf" | "prefixItems", Value::Array(each)) => {
                each.iter_mut().for_each(|schema| visit(schema, change));
            }
            ("items" | "additionalProperties", schema) => visit(schema, change),
            _ => {}
        }
    }
}

fn remove(schema: &mut Value, name: &str) {
    let Some(fields) = schema.as_object_mut() else { return };
    // The keys that the patterns stood for would otherwise count as additional.
    if fields.shift_remove(name).is_some() && name == "patternProperties" {
        fields.shift_remove("additionalProperties");
    }
}

fn translate_patterns(schema: &mut Value) -> Result<(), Error> {
    let (mut total_bytes, mut refusal) = (0, None);
    let mut translate = |pattern: &str| {
        total_bytes += pattern.len();
        let translated = pattern::translate(pattern).and_then(|translated| match total_bytes {
            ..=MAX_PATTERN_BYTES => Ok(translated),
            _ => Err(Error::Schema(format!("its patterns exceed {MAX_PATTERN_BYTES} bytes"))),
        });
        translated.map_err(|error| refusal = refusal.take().or(Some(error))).ok().flatten()
    };
    visit(schema, &mut |schema| {
        match schema["pattern"].as_str().map(&mut translate) {
            Some(Some(pattern)) => schema["pattern"] = pattern.into(),
            _ => remove(schema, "pattern"),
        }
        let members = schema["patternProperties"].as_object().into_iter().flatten();
        let members: Vec<_> =
            members.map(|(key, each)| Some((translate(key)?, each.clone()))).collect();
        match members.into_iter().collect::<Option<Map<_, _>>>() {
            Some(members) if members.is_empty() => {}
            Some(members) if members.len() <= MAX_KEY_PATTERNS => {
                schema["patternProperties"] = members.into()
            }
            _ => remove(schema, "patternProperties"),
        }
    });
    refusal.map_or(Ok(()), Err)
}

/// Gives up as few of a schema's own details as it takes for the others to compile.
fn drop_failing_details(schema: &mut Value, trials: &mut HashMap<Value, bool>) {
    for (names, type_name) in DETAILS.into_iter().zip(["string", "number", "object"]) {
        let present = |name: &&str| schema.get(name).is_some();
        let present: Vec<&str> = names.iter().copied().filter(present).collect();
        let mut compiles = |names: &[&str]| {
            let mut part = json!({ "type": if schema["type"] == "integer" && type_name == "number" { "integer" } else { type_name } });
            for &name in names {
                part[name] = match &schema[name] {
                    Value::Object(members) => {
                        members.keys().map(|key| (key.clone(), true)).collect()
                    }
                    other => other.clone(),
                };
            }
            let may_try = trials.len() < MAX_TRIALS;
            *trials.entry(part).or_insert_with_key(|part| {
                may_try && try_schema(part).err().is_none_or(|cause| is_unsatisfiable(&cause))
            })
        };
        if present.is_empty() || compiles(&present) {
            continue;
        }
        let mut kept: Vec<&str> =
            present.iter().copied().filter(|name| compiles(&[name])).collect();
        while kept.len() > 1 && !compiles(&kept) {
            kept.remove(0);
        }
        present.iter().filter(|name| !kept.contains(name)).for_each(|name| remove(schema, name));
    }
}

/// A reference that leads back to itself cannot be merged with other keywords.
fn drop_beside_reference(schema: &mut Value) {
    if let Some(first) = schema["allOf"]
        .as_array()
        .and_then(|all| all.iter().find(|each| each.get("$ref").is_some()))
    {
        schema["$ref"] = first["$ref"].clone();
    }
    let refers = |name: &&str| {
        schema[name].as_array().into_iter().flatten().any(|each| each.get("$ref").is_some())
    };
    let kept = if schema.get("$ref").is_some() {
        Some("$ref")
    } else {
        COMBINERS.into_iter().find(refers)
    };
    if let (Some(kept), Some(fields)) = (kept, schema.as_object_mut()) {
        fields.retain(|name, _| name == kept || name == "$defs");
    }
}

fn drop_details(schema: &mut Value) {
    let counts = ["minItems", "maxItems", "minProperties", "maxProperties"];
    DETAILS.into_iter().flatten().chain(&counts).for_each(|name| remove(schema, name));
}

/// What to fall back on in mid-call, if a token's mask takes too much work. Each allows all that
/// the one before does.
pub(crate) fn fallbacks(schema: &Value) -> [Value; 2] {
    let mut lighter = schema.clone();
    visit(&mut lighter, &mut |each| {
        if each.get("pattern").or(each.get("format")).is_some() {
            ["minLength", "maxLength"].into_iter().for_each(|name| remove(each, name));
        }
    });
    [lighter, without_details(schema)]
}

fn without_details(schema: &Value) -> Value {
    let mut schema = schema.clone();
    visit(&mut schema, &mut drop_details);
    schema
}

/// A tool's parameters with their types, and nothing more.
fn outline(root: &Value) -> Value {
    let mut outline = json!({ "type": "object" });
    let Some(members) = super::objects(root, root).into_iter().next().flatten() else {
        return outline;
    };
    for member in &members {
        let name = |shape: &Shape| match shape {
            Shape::Any => None,
            Shape::Type(name, _) => super::TYPES.into_iter().find(|known| known == name),
            Shape::Constant(value) => {
                super::TYPES.into_iter().find(|name| Shape::Type(name, value).fits(value))
            }
        };
        let names = super::shapes(root, member.schema).iter().map(name).collect::<Option<Vec<_>>>();
        let names = names.map(|names| {
            super::TYPES.into_iter().filter(|name| names.contains(name)).collect::<Value>()
        });
        outline["properties"][member.key] =
            names.map_or(json!({}), |names| json!({ "type": names }));
    }
    outline["required"] =
        members.iter().filter(|member| member.is_required).map(|member| member.key).collect();
    outline["additionalProperties"] = false.into();
    outline
}
