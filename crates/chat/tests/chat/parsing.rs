//! Answers as the models write them, read back in pieces.

use serde_json::{Value, json};
use spillway_chat::{ChatOptions, Message, Part, Role, Template, Tool, ToolCall};

use crate::*;

fn options() -> ChatOptions {
    let mut options = with_tools([Tool::new(
        "f",
        json!({
            "properties": {
                "s": {"$ref": "#/$defs/text"},
                "n": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
                "t": {"type": ["string", "boolean"]},
                "loop": {"$ref": "#/properties/loop"},
            },
            "$defs": {"text": {"type": "string"}},
        }),
    )]);
    options.reasoning = Some(true);
    options
}

/// The answer's parts, which are the same token by token and byte by byte.
pub fn read(template: &Template, options: &ChatOptions, answer: &str, is_whole: bool) -> Message {
    let byte = |byte| (0..).find(|&token| TAGGED.bytes(token) == [byte]).unwrap();
    let [by_token, by_byte] =
        [TAGGED.encode(answer), answer.bytes().map(byte).collect()].map(|tokens| {
            let mut reply = reply(template, options);
            let mut parts: Vec<_> =
                tokens.iter().flat_map(|&token| reply.push(&TAGGED, token).unwrap()).collect();
            parts.extend(reply.finish(is_whole));
            for part in &parts {
                if let Part::Text { offset, text } = part {
                    assert!(answer[*offset..].starts_with(text), "{part:?} in {answer:?}");
                }
            }
            message(parts)
        });
    assert_eq!(by_token, by_byte);
    by_token
}

fn expect(name: &'static str, answer: &str, reasoning: &str, text: &str, arguments: &[Value]) {
    let mut expected = Message::new(Role::Assistant, text);
    expected.reasoning = Some(reasoning.to_owned()).filter(|text| !text.is_empty());
    expected.tool_calls =
        arguments.iter().map(|each| ToolCall::new("", "f", each.clone())).collect();
    assert_eq!(read(&Origin::Own.template(name), &options(), answer, true), expected, "{answer:?}");
}

fn xml(parameters: &[(&str, &str)]) -> String {
    let each =
        parameters.iter().map(|(key, text)| format!("<parameter={key}>\n{text}\n</parameter>\n"));
    format!("<tool_call>\n<function=f>\n{}</function>\n</tool_call>", each.collect::<String>())
}

#[test]
fn reasoning_is_told_from_text() {
    expect(QWEN, "é\n\nb\n</think>\n\n  c\n", "é\n\nb", "  c\n", &[]);
    expect(QWEN, "cut short </thi", "cut short </thi", "", &[]);
    expect(CHATML, "\n<think>\na</th</think>b</think>", "a</th", "b</think>", &[]);
    expect(CHATML, "<think>\n\n</think>\n\nb", "", "b", &[]);
    expect(CHATML, " <b> says <think>", "", " <b> says <think>", &[]);
    expect(CHATML, "<thi", "", "<thi", &[]);
    expect(GEMMA, "<|channel>thought\na\n<channel|>b", "a", "b", &[]);
    let channels =
        "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b ";
    expect(HARMONY, channels, "a", "b ", &[]);
}

#[test]
fn xml_parameters_are_typed_by_the_schema() {
    let code = "  if a:\n\n    b(\"</parameter>\")\n";
    for (key, text, value) in [
        ("s", "007", json!("007")),
        ("s", "12", json!("12")),
        ("s", "null", json!("null")),
        ("s", "</tool_call>", json!("</tool_call>")),
        ("s", code, json!(code)),
        ("s", "", json!("")),
        ("n", "12", json!(12)),
        ("n", "None", json!(null)),
        ("n", "many", json!("many")),
        ("t", "true", json!(true)),
        ("t", "12", json!("12")),
        ("loop", "[1]", json!([1])),
        ("unlisted", "{\"a\": 1}", json!({"a": 1})),
        ("unlisted", "True", json!("True")),
    ] {
        expect(QWEN, &format!("</think>{}", xml(&[(key, text)])), "", "", &[json!({ key: value })]);
    }
}

#[test]
fn a_call_inside_unclosed_reasoning_is_a_call_and_a_mention_is_not() {
    expect(QWEN, &format!("Hm.\n{}", xml(&[])), "Hm.", "", &[json!({})]);
    expect(
        GEMMA,
        "<|channel>thought\nHm.<|tool_call>call:f{}<tool_call|>",
        "Hm.",
        "",
        &[json!({})],
    );
    expect(
        QWEN,
        "No <tool_call> here</think>or <tool_call>.",
        "No <tool_call> here",
        "or <tool_call>.",
        &[],
    );
}

#[test]
fn a_malformed_call_is_text_and_spares_the_next() {
    let answer = "a <tool_call>{\"name\": 1}</tool_call>\n<tool_call>{\"name\": \"f\"}";
    expect(CHATML, answer, "", "a {\"name\": 1}", &[json!({})]);
    let deep = format!("call:f{{a:{}}}", "[".repeat(2000));
    expect(GEMMA, &format!("<|tool_call>{deep}<tool_call|>"), "", &deep, &[]);
    for text in ["[{\"name\"", "[]"] {
        expect(GRANITE, &format!("<|tool_call|>{text}"), "", text, &[]);
    }
}

/// An answer of each syntax as its template would write it, with the arguments that it holds.
fn answers() -> Vec<(&'static str, String, Vec<Value>)> {
    let text = "é {a:1,b} \\ \"</tool_call>\"";
    let arguments = json!({"n": 1, "s": text, "z": {"k": [true, null]}});
    let quoted = Value::from(text);
    let object = format!(r#"{{"n": 1, "s": {quoted}, "z": {{"k": [true, null]}}}}"#);
    let [one, other] =
        [&object, "{}"].map(|each| format!(r#"{{"name": "f", "arguments": {each}}}"#));
    let hermes =
        format!("So.\n<tool_call>\n{one}\n</tool_call>\n<tool_call>\n{other}\n</tool_call>");
    let first = xml(&[("n", "1"), ("s", text), ("z", r#"{"k": [true, null]}"#)]);
    let gemma =
        format!("<|tool_call>call:f{{n:1,s:<|\"|>{text}<|\"|>,z:{{k:[true,null]}}}}<tool_call|>");
    let both = vec![arguments.clone(), json!({})];
    let analysis = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
    let pairs =
        [("n", "false", "1"), ("s", "true", text), ("z", "false", r#"{"k": [true, null]}"#)];
    let glm = pairs
        .map(|(key, _, text)| format!("<arg_key>{key}</arg_key><arg_value>{text}</arg_value>"));
    let deepseek = pairs.map(|(key, is_text, text)| {
        format!("<@parameter name=\"{key}\" string=\"{is_text}\">{text}</@parameter>\n")
    });
    let deepseek = format!(
        "Hm.</think>So.\n\n<@calls>\n<@invoke name=\"f\">\n{}</@invoke>\n<@invoke name=\"f\">\n\n</@invoke>\n</@calls>",
        deepseek.concat()
    );
    let inkling = [
        "<|content_thinking|>Hm.".into(),
        "<|content_text|>So.".into(),
        format!(r#"f<|content_invoke_tool_json|>{{"name":"f","args":{arguments}}}"#),
        r#"f<|content_invoke_tool_json|>{"name":"f","args":{}}"#.into(),
    ];
    let inkling = inkling.map(|each: String| format!("<|message_model|>{each}<|end_message|>"));
    vec![
        (INKLING, inkling.concat(), both.clone()),
        (
            GLM,
            format!(
                "Hm.</think>So.<tool_call>f{}</tool_call><tool_call>f</tool_call>",
                glm.concat()
            ),
            both.clone(),
        ),
        (DEEPSEEK, dsml(DEEPSEEK, &deepseek), both.clone()),
        (OLDER_DEEPSEEK, dsml(OLDER_DEEPSEEK, &deepseek), both.clone()),
        (CODER, format!("So.\n\n{first}\n{}", xml(&[])), both.clone()),
        (QWEN, format!("Hm.\n</think>\n\nSo.\n\n{first}\n{}", xml(&[])), both.clone()),
        (HERMES, format!("<think>\nHm.\n</think>\n\n{hermes}"), both.clone()),
        (CHATML, hermes, both.clone()),
        (GRANITE, format!("<|tool_call|>[{one}, {other}]"), both.clone()),
        (
            GEMMA,
            format!("<|channel>thought\nHm.\n<channel|>{gemma}<|tool_call>call:f{{}}<tool_call|>"),
            both,
        ),
        (
            HARMONY,
            format!("{analysis} to=functions.f<|channel|>commentary json<|message|>{object}"),
            vec![arguments],
        ),
    ]
}

fn calls_are_read_and_come_back_as_the_text_that_made_them(origin: Origin) {
    for (name, answer, arguments) in answers() {
        let template = origin.template(name);
        let message = read(&template, &options(), &answer, true);
        let found: Vec<_> = message.tool_calls.iter().map(|call| call.arguments.clone()).collect();
        assert_eq!(found, arguments, "{name}");
        let messages = [user("Well?"), message, Message::new(Role::Tool, "Done.")];
        let [before, after] =
            [1, 3].map(|count| template.render(&messages[..count], &options()).unwrap());
        assert!(after.starts_with(&(before + &answer)), "{after}");

        let mut single = options();
        single.single_call = true;
        assert_eq!(read(&template, &single, &answer, true).tool_calls.len(), 1, "{name}");
    }
}

fn half_a_call_is_neither_a_call_nor_text(origin: Origin) {
    for (name, answer, arguments) in answers() {
        let template = origin.template(name);
        for end in [answer.find('é').unwrap(), answer.len() - 1] {
            let message = read(&template, &options(), &answer[..end], false);
            assert!(message.tool_calls.len() < arguments.len(), "{message:?}");
            assert!(["", "So."].contains(&message.content.as_str()), "{message:?}");
        }
    }
}

#[test]
fn text_is_not_held_longer_than_a_tag_needs() {
    let mut reply = reply(&Origin::Own.template(CHATML), &ChatOptions::default());
    let parts =
        TAGGED.encode("a <tool").into_iter().flat_map(|token| reply.push(&TAGGED, token).unwrap());
    assert_eq!(message(parts.collect()).content, "a <tool");
}

for_each_origin!(
    calls_are_read_and_come_back_as_the_text_that_made_them,
    half_a_call_is_neither_a_call_nor_text,
);
