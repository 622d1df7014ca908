//! Schemas as clients write them: what is enforced, what is left out, and what is refused.

use std::time::{Duration, Instant};

use serde_json::Map;
use spillway_chat::{Error, ToolChoice};

use crate::*;

const FAMILIES: [&str; 6] = [QWEN, HERMES, GEMMA, HARMONY, GRANITE, DEEPSEEK];
const EMAIL: &str = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$";
const DECIMAL: &str = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$";

/// The answer, if the model is allowed to write all of `script` and to end there.
fn written(template: &Template, options: &ChatOptions, script: &str) -> Option<Message> {
    let (mut reply, mut parts) = (reply(template, options), Vec::new());
    // A longer token might span two grammars, so all but control tokens are written byte by byte.
    let byte = |&byte: &u8| (0..).find(|&token| TAGGED.bytes(token) == [byte]).unwrap();
    let spelled = |token| match TAGGED.is_control(token) {
        true => vec![token],
        false => TAGGED.bytes(token).iter().map(byte).collect(),
    };
    let (mut script, stop) =
        (TAGGED.encode(script).into_iter().flat_map(spelled), TAGGED.stop_tokens()[0]);
    let mut is_allowed = true;
    while is_allowed && !reply.is_done() {
        let mut sample = |logits: &mut [f32]| {
            let token = script.next().unwrap_or(stop);
            is_allowed = logits[token as usize].is_finite();
            if is_allowed { token } else { stop }
        };
        let token = reply.draw(&TAGGED, &mut vec![0.0; TAGGED.len()], &mut sample).unwrap();
        let Some(token) = token else { break };
        parts.extend(reply.push(&TAGGED, token).unwrap());
    }
    parts.extend(reply.finish(true));
    (is_allowed && script.next().is_none()).then(|| message(parts))
}

fn spaced(value: &Value) -> String {
    static TOJSON: LazyLock<Template> =
        LazyLock::new(|| Template::from_source("{{ value | tojson }}", &TAGGED).unwrap());
    TOJSON.render(&[], &with("value", value.clone())).unwrap()
}

fn gemma(value: &Value) -> String {
    let list = |each: Vec<String>| each.join(",");
    match value {
        Value::String(text) => format!("<|\"|>{text}<|\"|>"),
        Value::Array(items) => format!("[{}]", list(items.iter().map(gemma).collect())),
        Value::Object(fields) => format!(
            "{{{}}}",
            list(fields.iter().map(|(key, each)| format!("{key}:{}", gemma(each))).collect())
        ),
        other => other.to_string(),
    }
}

/// Whether a forced call may have these arguments. If so, they are read back unchanged.
fn may_call(name: &str, parameters: &Value, arguments: &Value) -> bool {
    let mut options = with_tools([Tool::new("f", parameters.clone())]);
    (options.tool_choice, options.reasoning) = (ToolChoice::Named("f".into()), Some(false));
    let parameter = |(key, value): (&String, &Value)| {
        let (text, is_text) =
            (value.as_str().map_or_else(|| spaced(value), String::from), value.is_string());
        match name {
            GLM => format!("<arg_key>{key}</arg_key><arg_value>{text}</arg_value>"),
            DEEPSEEK => format!(
                "<｜DSML｜ parameter name=\"{key}\" string=\"{is_text}\">{text}</｜DSML｜ parameter>\n"
            ),
            _ => format!("<parameter={key}>\n{text}\n</parameter>\n"),
        }
    };
    let (object, members) = (spaced(arguments), arguments.as_object().unwrap());
    let tagged: String = members.iter().map(parameter).collect();
    let script = match name {
        QWEN => format!("\n<function=f>\n{tagged}</function>\n</tool_call>"),
        GLM => format!("f{tagged}</tool_call>"),
        DEEPSEEK => {
            dsml(name, "<@invoke name=\"f\">\n") + &tagged + &dsml(name, "</@invoke>\n</@calls>")
        }
        INKLING => {
            let mut sorted = arguments.clone();
            sorted.sort_all_objects();
            format!(r#"f<|content_invoke_tool_json|>{{"name":"f","args":{sorted}}}<|end_message|>"#)
        }
        HERMES => format!("\n{{\"name\": \"f\", \"arguments\": {object}}}\n</tool_call>"),
        GRANITE => format!("[{{\"name\": \"f\", \"arguments\": {object}}}]"),
        GEMMA => format!("call:f{}<tool_call|>", gemma(arguments)),
        _ => format!(".f <|constrain|>json<|message|>{object}"),
    };
    let Some(message) = written(own(name), &options, &script) else {
        return false;
    };
    assert_eq!(
        message.tool_calls,
        [ToolCall::new("", "f", arguments.clone())],
        "{name} {parameters}"
    );
    true
}

fn may_answer(schema: &Value, value: &Value) -> bool {
    let mut options = ChatOptions::default();
    options.schema = Some(schema.clone());
    let message = written(own(CHATML), &options, &value.to_string());
    message.inspect(|message| assert_eq!(message.content, value.to_string())).is_some()
}

/// The schema allows the first object and no other, as an answer's and in every family's calls.
#[track_caller]
fn assert_held(schema: Value, good: Value, bad: &[Value]) {
    for (value, fits) in [(&good, true)].into_iter().chain(bad.iter().map(|bad| (bad, false))) {
        assert_eq!(may_answer(&schema, value), fits, "{value} under {schema}");
        for name in FAMILIES {
            assert_eq!(may_call(name, &schema, value), fits, "{name}: {value} under {schema}");
        }
    }
}

/// The same for one property, beside another that has to stay enforced.
#[track_caller]
fn assert_property(schema: Value, good: Value, bad: &[Value]) {
    let object = json!({"properties": {"a": schema, "z": {"enum": [1]}}, "required": ["a", "z"]});
    let with = |value: &Value| json!({"a": value, "z": 1});
    let bad: Vec<_> = bad.iter().map(with).chain([json!({"a": good, "z": 2})]).collect();
    assert_held(object, with(&good), &bad);
}

#[test]
fn every_local_reference_is_followed() {
    let small = |more: Value| {
        let mut schema = json!({"type": "integer", "maximum": 5});
        schema.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        schema
    };
    for reference in [
        "#/properties/a",
        "#/$defs/a~1b%20c",
        "#/definitions/list/anyOf/0",
        "#/components/schemas/link",
        "#named",
        "#old",
        "other.json",
        "https://example.com/root.json#/properties/a",
    ] {
        let schema = json!({
            "$id": "https://example.com/root.json",
            "properties": {"a": small(json!({})), "b": {"$ref": reference}, "c": {"type": "array", "items": {"$ref": reference}}},
            "$defs": {"a/b c": small(json!({"$anchor": "named"})), "d": small(json!({"$id": "other.json"}))},
            "definitions": {"list": {"anyOf": [small(json!({"id": "#old"}))]}},
            "components": {"schemas": {"link": {"$ref": "#/properties/a"}}},
        });
        assert_held(schema, json!({"b": 5, "c": [5]}), &[json!({"b": 6}), json!({"c": [true]})]);
    }
    let tree = json!({"type": "object", "properties": {"n": {"type": "integer"}, "t": {"$ref": "#", "type": "object"}}});
    assert_held(tree, json!({"t": {"t": {"n": 1}}}), &[json!({"t": {"t": {"n": true}}})]);
    let named = json!({"$ref": "#/definitions/a", "definitions": {"a": {"type": "object", "properties": {"n": {"type": "string"}}}}});
    assert_held(named, json!({"n": "007"}), &[json!({"m": "007"})]);
    assert_property(json!({"$ref": "https://example.com/else.json"}), json!([1]), &[]);
}

#[test]
fn bounds_and_patterns_hold_in_every_family() {
    for (schema, good, bad) in [
        (
            json!({"type": "string", "minLength": 2, "maxLength": 3}),
            json!("a\né"),
            json!(["a", "abcd"]),
        ),
        (json!({"type": "string", "maxLength": 1}), json!(""), json!(["ab"])),
        (json!({"type": "string", "pattern": "^\\d+/$"}), json!("007/"), json!(["a0/", "0/a"])),
        (json!({"type": "string", "pattern": "b"}), json!("abc"), json!(["ac"])),
        (json!({"type": ["string", "null"], "pattern": "^a$"}), json!(null), json!(["b"])),
        (json!({"anyOf": [{"enum": ["all"]}, {"type": "integer"}]}), json!(3), json!(["some"])),
        (json!({"type": "string", "allOf": [{"enum": ["x"]}]}), json!("x"), json!(["y"])),
        (
            json!({"type": "number", "minimum": 0, "exclusiveMinimum": true, "multipleOf": 0.5}),
            json!(1.5),
            json!([0, 1.2]),
        ),
        (
            json!({"type": "array", "minItems": 2, "maxItems": 3}),
            json!([1, 2]),
            json!([[1], [1, 2, 3, 4]]),
        ),
        (
            json!({"type": "array", "items": [{"type": "null"}, {"type": "string"}], "additionalItems": false}),
            json!([null, "a"]),
            json!([["a"], [null, "a", 1]]),
        ),
        (json!({"const": {"k": ["v"]}}), json!({"k": ["v"]}), json!([{"k": []}])),
        (
            json!({"type": "object", "additionalProperties": {"type": "null"}}),
            json!({"é b": null}),
            json!([{"k": 1}]),
        ),
    ] {
        assert_property(schema, good, bad.as_array().unwrap());
    }
    for (format, good, bad) in [
        ("date-time", "2024-12-31T23:59:00.5+01:00", "2024-11-31T23:59:00Z"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ("ipv4", "192.0.2.255", "192.0.2.256"),
        ("email", "a.b@example.com", "a b@example.com"),
    ] {
        assert_property(json!({"type": "string", "format": format}), json!(good), &[json!(bad)]);
    }
    let part = |key: &str| json!({"type": "object", "properties": {key: {"type": "integer"}}, "required": [key]});
    assert_held(
        json!({"allOf": [part("a"), part("b")]}),
        json!({"a": 1, "b": 2}),
        &[json!({"a": 1})],
    );
    assert_held(
        json!({"oneOf": [part("a"), part("b")]}),
        json!({"b": 2}),
        &[json!({}), json!({"b": true})],
    );
}

#[test]
fn only_what_cannot_be_compiled_is_left_unenforced() {
    let string = |pattern: &str| json!({"type": "string", "pattern": pattern, "maxLength": 9});
    for (schema, good, bad) in [
        (
            json!({"type": "string", "format": "email", "pattern": EMAIL}),
            json!("a@b.org"),
            json!(["a"]),
        ),
        (
            json!({"anyOf": [{"type": "number"}, {"type": "string", "pattern": DECIMAL}]}),
            json!("1.50"),
            json!(["one"]),
        ),
        (string(r"(?<!x)\b[[a]&?\b(?=$)"), json!("["), json!(["b"])),
        (string(r"^(a)\1$"), json!("aa"), json!(["aaaaaaaaaa"])),
        (string(r"a^b|c"), json!("c"), json!(["cccccccccc"])),
        (string(r"(?i)^\p{L}+$"), json!("é"), json!(["aaaaaaaaaa"])),
        (string("("), json!("("), json!(["aaaaaaaaaa"])),
        (
            json!({"type": "integer", "minimum": i64::MIN, "maximum": 5, "multipleOf": 1e-300}),
            json!(-7),
            json!([6]),
        ),
        (
            json!({"type": "number", "minimum": 1, "maximum": f64::MAX, "multipleOf": 0.07}),
            json!(1.4),
            json!([0]),
        ),
        (
            json!({"type": "integer", "enum": [u64::MAX]}),
            json!(9_007_199_254_740_993_u64),
            json!([true]),
        ),
        (
            json!({"type": "array", "uniqueItems": true, "not": {"const": []}, "if": {}}),
            json!([1]),
            json!([1]),
        ),
        (
            json!({"type": "object", "patternProperties": {"a": {}, "b": {}}, "additionalProperties": false}),
            json!({"ab": 1}),
            json!([1]),
        ),
    ] {
        assert_property(schema, good, bad.as_array().unwrap());
    }
}

#[test]
fn loose_schemas_are_read_as_they_were_meant() {
    for (schema, good, bad) in [
        (
            json!({"type": "object", "required": true, "properties": {"k": {"type": "int", "required": true}}}),
            json!({"k": 1}),
            json!([{}, {"k": true}]),
        ),
        (
            json!({"type": "INTEGER", "nullable": true, "minimum": "1", "enum": null}),
            json!(null),
            json!([true]),
        ),
        (json!({"type": "integer", "enum": ["x"]}), json!("x"), json!([1])),
        (
            json!({"type": "array", "items": "boolean", "maxItems": 1.0, "anyOf": []}),
            json!([true]),
            json!([[1]]),
        ),
        (
            json!({"type": "object", "properties": [], "required": null, "additionalProperties": "yes"}),
            json!({"k": 1}),
            json!([1]),
        ),
        (
            json!({"type": "object", "properties": {"k": {}}, "required": ["gone"], "additionalProperties": false}),
            json!({}),
            json!([{"j": 1}]),
        ),
        (
            json!({"type": "file", "enum": [], "x-guidance": {"item_separator": "!"}}),
            json!([1, 2]),
            json!([]),
        ),
        (json!("boolean"), json!(true), json!([1])),
    ] {
        assert_property(schema, good, bad.as_array().unwrap());
    }
}

#[test]
fn a_call_is_held_in_glms_tags_and_in_inklings_sorted_json() {
    let (text, count) = (json!({"type": "string", "maxLength": 3}), json!({"type": "integer"}));
    let schema = json!({"properties": {"z": text, "a": count}, "required": ["z"]});
    for name in [GLM, INKLING] {
        for (schema, arguments, fits) in [
            (&schema, json!({"z": "abc", "a": 1}), true),
            (&schema, json!({"z": "abcd"}), false),
            (&schema, json!({"z": "", "a": 0.5}), false),
            (&schema, json!({}), false),
            (&json!({"properties": {"a": count}}), json!({}), true),
            (&Value::Null, json!({}), true),
            (&Value::Null, json!({"a": 1}), false),
            (&json!({"type": "object"}), json!({"any": [1]}), true),
        ] {
            assert_eq!(may_call(name, schema, &arguments), fits, "{name} {arguments}");
        }
    }
}

fn fields(count: usize, schema: impl Fn(usize) -> Value) -> Map<String, Value> {
    (0..count).map(|n| (format!("p{n:03}"), schema(n))).collect()
}

#[test]
fn the_tools_of_real_agents_and_wide_ones_are_enforced() {
    let mut schemas = vec![
        json!({"properties": fields(100, |_| json!({"type": "string"}))}),
        json!({"properties": fields(100, |_| json!({"type": "object", "properties": fields(20, |_| json!({}))}))}),
        json!({"properties": {"a": {"type": "integer", "minimum": 2, "maximum": 1}}, "required": ["a"]}),
    ];
    for agent in ["claude", "codex", "opencode"] {
        let recorded: Value =
            serde_json::from_str(&read_file(&root().join(format!("fixtures/agents/{agent}.json"))))
                .unwrap();
        let requests = recorded["requests"].as_array().unwrap();
        let tools = requests
            .iter()
            .filter_map(|each| each["body"]["tools"].as_array())
            .max_by_key(|tools| tools.len());
        let schema = |tool: &Value| {
            [&tool["input_schema"], &tool["parameters"], &tool["function"]["parameters"]]
                .into_iter()
                .find(|each| each["properties"].is_object())
                .cloned()
        };
        schemas.extend(tools.unwrap().iter().filter_map(schema));
    }
    assert!(schemas.len() > 20);
    for (name, schema) in
        schemas.iter().flat_map(|schema| [QWEN, GEMMA, HERMES].map(|name| (name, schema)))
    {
        let is_closed = schema["additionalProperties"]
            .as_bool()
            .map_or(schema.get("additionalProperties").is_none(), |is_open| !is_open);
        assert!(!may_call(name, schema, &json!({"unlisted": 1})) || !is_closed, "{name} {schema}");
    }
}

/// Schemas that would take long to compile, and whether each has to be refused.
fn hostile() -> Vec<(Value, bool)> {
    let string = |pattern: String| json!({"type": "string", "pattern": pattern});
    let folded = |count| format!("(?i)^{}", r"[\x00-\x{10FFFF}]".repeat(count));
    let object = |members| json!({"type": "object", "properties": members});
    let next = |n: usize| json!({"$ref": format!("#/$defs/p{:03}", n + 1)});
    let lengths: Vec<_> = (0..40).map(|n| json!({"minLength": n})).collect();
    let deep = (0..60)
        .fold(json!({}), |inner, _| json!({"type": "array", "items": inner, "minItems": 200}));
    let keys = |count, pattern: &dyn Fn(usize) -> String| json!({"type": "object", "patternProperties": (0..count).map(|n| (pattern(n), json!({}))).collect::<Map<_, _>>()});
    vec![
        (string(folded(1500)), true),
        (string(folded(200)), true),
        (string(format!("(?i:{})", r"[\W]\pL".repeat(60))), true),
        (keys(1, &|_| folded(1500)), true),
        (object(fields(500, |_| string(folded(5)))), true),
        (object(fields(50, |_| string(folded(5)))), false),
        (object(fields(500, |n| string(format!(r"[\p{{L}}{n}]")))), true),
        (object(fields(20, |n| string(format!(r"[\p{{L}}\x{{{:x}}}]", 0x2190 + n)))), false),
        (
            object(fields(
                140,
                |n| json!({"type": "string", "pattern": format!("a[ab]{{{n}}}^b|a.{{99}}$"), "maxLength": 200}),
            )),
            false,
        ),
        (
            object(fields(
                55,
                |n| json!({"type": "string", "pattern": format!("a.{{{}}}$", n + 99), "maxLength": 400, "format": "uri"}),
            )),
            false,
        ),
        (object(fields(85, |_| json!({"type": "string", "format": "uri"}))), false),
        (string("((a{1000}){1000}){1000}".into()), true),
        (string(format!("{}a{}", "(".repeat(1000), ")*".repeat(1000))), false),
        (string(format!("^{}$", "(a?b?)*a?".repeat(450))), false),
        (string(format!("^{}$", r"[^\s]?".repeat(680))), false),
        (keys(500, &|n| format!("^a.{{{n}}}$")), false),
        (
            object(fields(10, |m| {
                keys(16, &|n| format!("^.*a.{{9}}{m}{}$", char::from(b'a' + n as u8)))
            })),
            false,
        ),
        (json!({"enum": (0..20_000).map(|n| format!("v{n}")).collect::<Vec<_>>()}), true),
        (json!({"allOf": vec![json!({"anyOf": lengths}); 8]}), true),
        (json!({"anyOf": lengths, "type": "string", "format": "uri", "pattern": "a.{20}$"}), false),
        (
            json!({"$ref": "#/$defs/p000", "$defs": fields(40, |n| json!({"allOf": [next(n), next(n)]}))}),
            true,
        ),
        (
            json!({"$ref": "#/$defs/p000", "$defs": fields(2000, |n| json!({"items": next(n)}))}),
            true,
        ),
        (
            json!({"$ref": "#/$defs/p000", "$defs": fields(290, |n| json!({"type": "array", "items": next(n)}))}),
            false,
        ),
        (
            json!({"$ref": "#/$defs/p000", "$defs": fields(94, |n| json!({"type": "object", "properties": {"a": next(n)}, "required": ["a"]}))}),
            false,
        ),
        (
            json!({"$ref": "#/$defs/p000", "$defs": fields(94, |n| json!({"anyOf": [next(n), {"type": "null"}], "minimum": 1}))}),
            false,
        ),
        (
            json!({"type": "object", "properties": fields(590, |_| json!({"type": "string", "format": "uri"}))}),
            true,
        ),
        (deep, false),
        (
            object(fields(
                80,
                |n| json!({"type": "number", "minimum": -1.234_567_890_123e15, "maximum": 0.123_456_789_012_3 + n as f64}),
            )),
            false,
        ),
        (
            json!({"type": "number", "minimum": -1e308, "maximum": 1e-308, "multipleOf": 4_294_967_291_u32}),
            false,
        ),
        (
            json!({"type": "integer", "minimum": 1, "maximum": 1e15, "allOf": [{"multipleOf": 3593}, {"multipleOf": 3583}, {"multipleOf": 3581}]}),
            false,
        ),
    ]
}

#[test]
fn a_hostile_schema_is_refused_or_served_at_once() {
    let template = own(CHATML);
    for (index, (schema, is_refused)) in hostile().into_iter().enumerate() {
        let (mut options, begun) = (ChatOptions::default(), Instant::now());
        options.schema = Some(schema.clone());
        let prompt = template.prompt(&TAGGED, &[user("")], &options, NO_LIMIT);
        let checked = prompt.and_then(|prompt| prompt.turn.check(&GRAMMARS, &TAGGED));
        assert!(
            matches!(checked, Err(Error::Schema(_))) || (!is_refused && checked.is_ok()),
            "{index}: {checked:?}"
        );
        // A tool is served all the same.
        let name = [QWEN, HERMES, GEMMA][index % 3];
        assert!(may_call(name, &json!({"properties": {"a": schema}}), &json!({})), "{index}");
        // The first of them once took minutes. This build is not optimised.
        assert!(begun.elapsed() < Duration::from_secs(30), "{index}");
    }
}

#[test]
fn a_pattern_that_makes_each_mask_costly_ends_an_answer_and_loosens_a_call() {
    // The lexer needs a state for each way that the last characters can be.
    let ways: Vec<_> = ('!'..='~')
        .filter(char::is_ascii_alphanumeric)
        .map(|each| format!("{each}.{{20}}{each}"))
        .collect();
    let schema = json!({"type": "string", "pattern": format!("({})$", ways.join("|"))});
    let text = "the quick brown fox jumps over the lazy dog and ".repeat(20) + &"a".repeat(22);
    let template = own(CHATML);
    let mut options = ChatOptions::default();
    options.schema = Some(schema.clone());
    assert!(!may_answer(&schema, &json!("a")));
    let (mut reply, mut tokens) =
        (reply(template, &options), TAGGED.encode(&json!(text).to_string()).into_iter());
    let error = tokens
        .find_map(|token| reply.draw(&TAGGED, &mut vec![0.0; TAGGED.len()], &mut |_| token).err());
    assert!(matches!(error, Some(Error::Schema(_))), "{error:?}");
    let parameters = json!({"properties": {"a": schema}});
    assert!(may_call(HERMES, &parameters, &json!({ "a": text })));
}

#[test]
#[ignore = "needs the published files in ../shared"]
fn bounded_strings_stay_enforced_on_a_published_vocabulary() {
    let text = "Die Größe of a \"bounded\" string, 字 after 字, stays within reach.\n".repeat(4);
    let length = text.chars().count();
    let string = json!({"type": "string", "pattern": "\\S", "minLength": 1, "maxLength": length});
    let mut options = with_tools([Tool::new("f", json!({"properties": {"a": string}}))]);
    (options.tool_choice, options.reasoning) = (ToolChoice::Named("f".into()), Some(false));
    let quoted = json!(text).to_string();
    for (name, vocabulary, script) in [
        (QWEN, "qwen35", format!("\n<function=f>\n<parameter=a>\n{text}")),
        (
            HERMES,
            "qwen35",
            format!(
                "\n{{\"name\": \"f\", \"arguments\": {{\"a\": {}",
                quoted.trim_end_matches('"')
            ),
        ),
        (GEMMA, "gemma-4", format!("call:f{{a:<|\"|>{text}")),
    ] {
        let path = root().join(format!("../shared/vocab/ggml-vocab-{vocabulary}.gguf"));
        let tokenizer = Tokenizer::new(&spillway_formats::Catalog::open(&path).unwrap()).unwrap();
        let template =
            Template::from_source(&Origin::Own.source(name).unwrap(), &tokenizer).unwrap();
        let turn = template.prompt(&tokenizer, &[user("")], &options, NO_LIMIT).unwrap().turn;
        let mut reply = Reply::new(Some(&turn), &Arc::default(), &tokenizer).unwrap();
        // The string is full, so only the last of these is ruled out.
        let tokens = [tokenizer.encode(&script), tokenizer.encode("x")].concat();
        let mut allowed = Vec::new();
        while allowed.len() < tokens.len() {
            let mut sample = |logits: &mut [f32]| {
                let token = tokens[allowed.len()];
                allowed.push(logits[token as usize].is_finite());
                if allowed.len() < tokens.len() { token } else { tokenizer.stop_tokens()[0] }
            };
            let token =
                reply.draw(&tokenizer, &mut vec![0.0; tokenizer.len()], &mut sample).unwrap();
            if let Some(token) = token {
                reply.push(&tokenizer, token).unwrap();
            }
        }
        assert_eq!(
            allowed.iter().position(|is_allowed| !is_allowed),
            Some(tokens.len() - 1),
            "{name}"
        );
    }
}
