//! The slips that real models make, and the text that only looks like a call.

use std::time::{Duration, Instant};

use crate::parsing::read;
use crate::*;

pub fn options() -> ChatOptions {
    let string = json!({"type": "string"});
    let note = json!({
        "title": string,
        "tags": {"type": "array", "items": string},
        "size": {"type": "integer"},
        "more": {"type": "object"},
    });
    let mut options = with_tools([
        Tool::new("read", json!({"properties": {"path": string}})),
        Tool::new("note", json!({ "properties": note })),
        Tool::new("now", Value::Null),
    ]);
    options.reasoning = Some(true);
    options
}

/// An answer's reasoning, its text, and its calls as a list of names and arguments.
fn parts(name: &str, answer: &str) -> (String, String, Value) {
    // Some prompts have opened the reasoning.
    let answer = match name {
        _ if answer.starts_with("Hm.") => answer.into(),
        QWEN => format!("</think>\n\n{answer}"),
        GLM | DEEPSEEK | OLDER_DEEPSEEK => format!("</think>{answer}"),
        _ => answer.into(),
    };
    let message = read(own(name), &options(), &answer, true);
    let calls = message.tool_calls.iter().map(|call| json!([call.name, call.arguments]));
    (message.reasoning.unwrap_or_default(), message.content, calls.collect())
}

#[track_caller]
pub fn expect(name: &str, answer: &str, reasoning: &str, text: &str, calls: Value) {
    assert_eq!(parts(name, answer), (reasoning.into(), text.into(), calls), "{name}: {answer:?}");
}

#[track_caller]
pub fn expect_note(name: &str, answer: &str, arguments: &Value) {
    expect(name, answer, "", "", json!([["note", arguments]]));
}

pub fn reads(count: usize) -> Value {
    vec![json!(["read", {"path": "a.md"}]); count].into()
}

const XML: &str = "<function=read>\n<parameter=path>\na.md\n</parameter>\n</function>";
const JSON: &str = r#"{"name": "read", "arguments": {"path": "a.md"}}"#;
const ADDRESS: &str = "<|channel|>commentary to=functions.note <|constrain|>json<|message|>";

/// Each family with tags around its calls: the opening, a call to `read`, and the closing.
const FAMILIES: [(&str, &str, &str, &str); 4] = [
    (QWEN, "<tool_call>\n", XML, "\n</tool_call>"),
    (HERMES, "<tool_call>\n", JSON, "\n</tool_call>"),
    (GEMMA, "<|tool_call>", "call:read{path:<|\"|>a.md<|\"|>}", "<tool_call|>"),
    (GRANITE, "<|tool_call|>", r#"[{"name": "read", "arguments": {"path": "a.md"}}]"#, ""),
];

#[test]
fn the_tags_around_a_call_may_be_missing_or_doubled() {
    for (name, open, call, close) in FAMILIES {
        for answer in [
            format!("{call}{close}"),
            format!("{open}{call}"),
            call.into(),
            format!("{open}{open}{call}{close}"),
            format!("{open}{call}{close}{close}"),
            format!("{open}{call}\n{}", open.trim()),
            format!("{open}```json\n{call}\n```{close}"),
            format!("```xml\n{open}{call}{close}\n```"),
            format!("```\n{call}\n```\n"),
            format!("{open}{}{close}", call.replace("read", "functions.read")),
        ] {
            expect(name, &answer, "", "", reads(1));
        }
        for answer in [
            format!("{open}{call}\n{open}{call}{close}"),
            format!("{call}{close}\n{open}{call}{close}"),
            format!("{open}{call}{close}\n{call}{close}"),
            format!("{open}{call}\n{call}{close}"),
            format!("{call}\n{call}"),
        ] {
            expect(name, &answer, "", "", reads(2));
        }
        expect(name, &format!("I will look.\n\n{call}{close}"), "", "I will look.", reads(1));
        expect(name, &format!("{open}{call}{close}\nDone."), "", "Done.", reads(1));
        expect(name, &format!("{open}{call}\nDone."), "", "Done.", reads(1));
        // Backticks that never close are no code.
        for text in ["A ` tick", "```python\nopen()"] {
            expect(name, &format!("{text}\n{open}{call}{close}"), "", text, reads(1));
        }
        if !close.is_empty() {
            expect(name, &format!("I will look. {call}{close}"), "", "I will look.", reads(1));
            expect(name, &format!("So.\n{call}{close}\nDone."), "", "So.\nDone.", reads(1));
        }
    }
    expect(QWEN, &format!("Hm.\n{XML}\n</tool_call>"), "Hm.", "", reads(1));
    expect(
        GEMMA,
        &format!("<|channel>thought\nHm.\n<channel|>{}", FAMILIES[2].2),
        "Hm.",
        "",
        reads(1),
    );
    expect(GRANITE, &format!("<tool_call>\n{JSON}\n</tool_call>"), "", "", reads(1));
}

#[test]
fn qwen3_coders_misspelled_closing_tags_are_read() {
    for closing in ["</parameter/>", "</parameter1>", "</parameter"] {
        let call = XML.replace("</parameter>", closing);
        expect(
            CODER,
            &format!("I will look.\n\n{call}\n</tool_call>"),
            "",
            "I will look.",
            reads(1),
        );
    }
}

#[test]
fn one_familys_notation_is_read_in_anothers_tags() {
    for (name, open, _, close) in FAMILIES {
        for call in FAMILIES.map(|family| family.2).into_iter().chain([r#"read(path="a.md")"#]) {
            expect(name, &format!("{open}{call}{close}"), "", "", reads(1));
        }
    }
}

#[test]
fn prose_and_examples_stay_text() {
    for (name, open, call, close) in FAMILIES {
        let other = call.replace("read", "other");
        for text in [
            format!("Like this:\n```\n{open}{call}{close}\n```"),
            format!("Like this:\n```xml\n{open}{call}{close}\n```\nThat is all."),
            format!("```\n{open}{call}{close}\n```\nThat is how."),
            format!("Like this:\n```\n{call}\n```"),
            format!("Write `{}` to read.", format!("{open}{call}{close}").replace('\n', "")),
            format!("It opens with `{}`.", open.trim()),
        ] {
            expect(name, &text, "", &text, json!([]));
        }
        for text in [format!("So:\n{call}\nreads it."), format!("It is {call}"), other] {
            expect(name, &text, "", &text.replace("<|\"|>", ""), json!([]));
        }
        for text in [
            r#"{"name": "read", "age": 3}"#,
            r#"{"name": "read", "description": "Reads", "parameters": {}}"#,
            "[1, {2}] call: me <function=read> is a tag, and so are <tool_call> and </tool_call>",
            "Thoughts go in <think>x</think>, or:\n```\n<think>\nx\n</think>\n```",
            &format!("A call would be:\n{JSON}"),
        ] {
            expect(name, text, "", text, json!([]));
        }
    }
    let draft = format!("Hm.\n{XML}\nNo, and `</think>` ends this.");
    expect(QWEN, &format!("{draft}\n</think>\n\nYes."), &draft, "Yes.", json!([]));
    let example = format!("See:\n```\n<|start|>assistant{ADDRESS}{{}}<|end|>\n```");
    expect(HARMONY, &format!("<|channel|>final<|message|>{example}"), "", &example, json!([]));
}

#[test]
fn only_a_well_formed_call_may_name_an_unknown_tool() {
    for (name, open, call, close) in FAMILIES {
        let call = call.replace("read", "other");
        expect(name, &format!("{open}{call}{close}"), "", "", json!([["other", {"path": "a.md"}]]));
        assert_eq!(parts(name, &format!("{call}{close}")).2, json!([]), "{name}");
    }
    let loose = "{'name': 'other', 'arguments': {}}";
    expect(HERMES, &format!("<tool_call>{loose}</tool_call>"), "", loose, json!([]));
}

/// A call to `note` with this object, in each family that can write one.
fn with_object(object: &str) -> [(&'static str, String); 5] {
    let call = format!(r#"{{"name": "note", "arguments": {object}}}"#);
    [
        (HERMES, format!("<tool_call>\n{call}\n</tool_call>")),
        (GRANITE, format!("<|tool_call|>[{call}]")),
        (HARMONY, format!("{ADDRESS}{object}")),
        (GEMMA, format!("<|tool_call>call:note{object}<tool_call|>")),
        (QWEN, format!("<tool_call>\n<function=note>\n{object}\n</function>\n</tool_call>")),
    ]
}

#[test]
fn loose_json_is_read_where_it_has_one_meaning() {
    for (object, arguments) in [
        (r#"{"title": "a, b", "tags": ["c",],}"#, json!({"title": "a, b", "tags": ["c"]})),
        (
            r#"{'title': 'it\'s "a"', 'more': {'a': True, 'b': None}}"#,
            json!({"title": "it's \"a\"", "more": {"a": true, "b": null}}),
        ),
        (r#"{title: "a: {b}", size: -1}"#, json!({"title": "a: {b}", "size": -1})),
        ("{\"title\": \"a\n\tb\"}", json!({"title": "a\n\tb"})),
        ("{\"title\": \"a\"\n\"size\": 1}", json!({"title": "a", "size": 1})),
        (r#"{"title": "\d+\.\u00e9\ud83e\udd99"}"#, json!({"title": "\\d+\\.é\u{1f999}"})),
        (r#"{"title":<|"|>a<|"|>}"#, json!({"title": "a"})),
        (r#"{"title": "a"}}"#, json!({"title": "a"})),
    ] {
        for (name, answer) in with_object(object) {
            expect_note(name, &answer, &arguments);
        }
    }
}

#[test]
fn arguments_with_two_readings_are_text_without_markers() {
    for object in [
        r#"{"title": "say "hi" now"}"#,
        r#"{"title": "C:\dir\new"}"#,
        r#"{"title": "a"}} b", "size": 1}"#,
        r#"{"title": "a" "size": 1}"#,
        r#"{"size": 1+2}"#,
        r#"{"tags": ["a", "b"}"#,
        r#"{"title": "cut sho"#,
    ] {
        for (name, answer) in with_object(object) {
            let (_, text, calls) = parts(name, &answer);
            assert_eq!(calls, json!([]), "{answer}");
            assert!(
                text.contains(object) && !text.contains("tool_call") && !text.contains("<|"),
                "{text}"
            );
        }
    }
    let nested = r#"{"name": "note", "arguments": {"more": {"a": 1, "size": 2}}"#;
    expect(HERMES, &format!("<tool_call>{nested}</tool_call>"), "", nested, json!([]));
    for body in [
        r#"{title:<|"|>a,size:1}"#,
        r#"{title:Dear Al, re: x}"#,
        r#"{tags:[<|"|>a<|"|> <|"|>b<|"|>]}"#,
    ] {
        let text = format!("call:note{body}").replace("<|\"|>", "");
        expect(GEMMA, &format!("<|tool_call>call:note{body}<tool_call|>"), "", &text, json!([]));
    }
    for body in [
        "<function=note>\n<parameter=title>\ncut sho",
        "<function=note>\n<parameter=title>\nIt ends with </function> and",
        "<function=note>\n<parameter=size>\n1\n</parameter>\n<parameter=size>\n2\n</parameter>\n</function>",
        &format!("<function=note>\n<parameter=title>\na\n<tool_call>\n{XML}"),
    ] {
        expect(QWEN, &format!("<tool_call>\n{body}"), "", body, json!([]));
    }
}

#[test]
fn a_json_call_may_have_another_shape() {
    for call in [
        r#"{"name": "read", "parameters": {"path": "a.md"}}"#,
        r#"{"arguments": {"path": "a.md"}, "name": "read"}"#,
        r#"{"name": "read", "arguments": "{\"path\": \"a.md\"}"}"#,
        r#"{"name": "read", "path": "a.md"}"#,
        r#"{"name": "read", "arguments": {}, "path": "a.md"}"#,
        r#"{"name": "read", "arguments": {"path": "a.md"}"#,
        r#"{"type": "function", "function": {"name": "read", "arguments": {"path": "a.md"}}}"#,
    ] {
        expect(HERMES, &format!("<tool_call>\n{call}\n</tool_call>"), "", "", reads(1));
        expect(GRANITE, &format!("<|tool_call|>[{call}"), "", "", reads(1));
    }
    expect(HERMES, &format!("<tool_call>{JSON}, {JSON}</tool_call>"), "", "", reads(2));
    expect(GRANITE, &format!("<|tool_call|>[{JSON}, {JSON},]"), "", "", reads(2));
}

#[test]
fn qwens_parameters_survive_missing_and_misspelled_tags() {
    let arguments = json!({"title": "Trip", "tags": ["a"]});
    for body in [
        "<parameter=title>\nTrip\n<parameter=tags>\n[\"a\"]\n</parameter>\n</function>\n</tool_call>",
        "<parameter=title>\nTrip\n<parameter=tags>[\"a\"]</parameter></function></tool_call>",
        "<parameter=title>\nTrip\n<parameter=tags>\n[\"a\"]\n</function>\n</tool_call>",
        "<parameter=title>\nTrip\n<parameter=tags>\n[\"a\"]\n</tool_call>",
        "<parameter=title>\nTrip\n<parameter=tags>\n[\"a\"]\n</parameter>\n<parameter=tags>\n[\"a\"]\n</parameter>\n</function>",
        "<parameter=title>Trip<parameter=tags>[\"a\"]</parameter></function>",
        "<parameter=title>\nTrip\n</parameter>\n<parameter=tags>\n[\"a\"]\n</parameter>\n</tool_call>",
        "<parameter=title>\nTrip\n</parameter>\n<parameter=tags>\n['a',]\n</parameter>\n",
        "<parameter=title>\nTrip\n</parameter>\n</parameter>\n<parameter=tags>\n[\"a\"]\n</parameter>\n</parameter>\n</function>\n</function>",
        "<parameter=\"title\">\r\nTrip\r\n</parameter>\r\n<parameter=tags\n[\"a\"]\n</parameter></function>",
        "  <parameter name=\"title\">\nTrip\n  </parameter>\n  <parameter name=\"tags\">[\"a\"]</parameter></function>",
    ] {
        expect_note(QWEN, &format!("<tool_call>\n<function=note>\n{body}"), &arguments);
    }
    let unclosed = "<tool_call>\n<function=read>\n<parameter=path>\na.md\n</parameter>\n";
    expect(QWEN, &unclosed.repeat(2), "", "", reads(2));
    expect(QWEN, "<tool_call><function=\"now\"></tool_call>", "", "", json!([["now", {}]]));
}

#[test]
fn gemmas_strings_survive_missing_and_mismatched_quotes() {
    for body in [
        r#"{<|"|>title<|"|>: <|"|>a b<|"|>, size: 1}"#,
        r#"{title:a b,size:1}"#,
        r#"{title:'a b'<|"|>,size:1}"#,
        r#"{title:"a b<|"|>,size:1}"#,
        r#"{title:a b<|"|>,size:1}"#,
        r#"{size:1,title:<|"|>a b}"#,
        r#"{size:1,title:<|"|>a b"}"#,
        r#"{size:1,title:<|"|>a b<|"|>"#,
        r#"{{size:1,title:<|"|>a b<|"|>}}"#,
        r#"(title="a b", size=1)"#,
    ] {
        let answer = format!("<|tool_call>call:note{body}<tool_call|>");
        expect_note(GEMMA, &answer, &json!({"title": "a b", "size": 1}));
    }
    expect(GEMMA, "<|tool_call>call:now<tool_call|><|tool_response>", "", "", json!([["now", {}]]));
}

#[test]
fn a_value_that_holds_tags_survives() {
    let mut texts: Vec<_> = FAMILIES
        .iter()
        .flat_map(|(_, open, call, close)| {
            let call = format!("{open}{call}{close}");
            [format!("See:\n```\n{call}\n```\nDone."), format!("{call}\n{call}"), call]
        })
        .collect();
    texts.extend(
        [
            "Open with <parameter=size> and close with </parameter>",
            "Open with <parameter=size>.",
            "<parameter=size>\n1\n</parameter>",
            "a\n<parameter=other>\nb",
            "a\n<parameter=tags>\nb",
            "<parameter name=\"a\">\n1\n</parameter>\n<parameter name=\"b\">\n2\n</parameter>",
            "a\n</parameter>\n</function>\n</tool_call>\nb",
            "</function>\n</tool_call>",
            "<tool_call>\n<function=other>\n<parameter=other>",
            "<think>\na\n</think>\n<|channel>thought\n<channel|><|end|><|start|>",
            "The <|\"|> token",
        ]
        .map(String::from),
    );
    for text in texts {
        let arguments = json!({"title": text, "tags": []});
        let parameters =
            format!("<parameter=title>\n{text}\n</parameter>\n<parameter=tags>\n[]\n</parameter>");
        let last =
            format!("<parameter=tags>\n[]\n</parameter>\n<parameter=title>\n{text}\n</parameter>");
        let xml =
            |body: &str| format!("<tool_call>\n<function=note>\n{body}\n</function>\n</tool_call>");
        let gemma =
            format!("<|tool_call>call:note{{title:<|\"|>{text}<|\"|>,tags:[]}}<tool_call|>");
        let [hermes, granite, harmony, ..] = with_object(&arguments.to_string());
        expect_note(harmony.0, &harmony.1, &arguments);
        for (name, call) in
            [(QWEN, xml(&parameters)), (QWEN, xml(&last)), (GEMMA, gemma), hermes, granite]
        {
            expect_note(name, &call, &arguments);
            let both = json!([["note", arguments], ["note", arguments]]);
            expect(name, &format!("{call}\n{call}"), "", "", both);
        }
    }
}

#[test]
fn stray_and_repeated_markers_of_reasoning_are_not_shown() {
    for (name, answer, reasoning, text) in [
        (GEMMA, "Yes.<|channel>thought\n<channel|>", "", "Yes."),
        (GEMMA, "Yes. <|channel>thought\nHm.\n<channel|>No.", "Hm.", "Yes. No."),
        (
            GEMMA,
            "<|channel><|channel>thought\nHm.<channel|><channel|>Yes.<tool_call|>",
            "Hm.",
            "Yes.",
        ),
        (GEMMA, "<|channel>Hm.<channel|>Yes.<|channel>", "Hm.", "Yes."),
        (GEMMA, "<channel|><|turn>model\nYes.", "", "Yes."),
        (QWEN, "Hm.\n<think>\n</think>\n\n</think>\n\nYes.\n</think>", "Hm.", "Yes.\n"),
        (QWEN, "<think>\n\n</think>\n\nYes.", "", "Yes."),
        (HERMES, "<think>\n<think>\nHm.\n</think>\n\nYes.<think>\n\n</think>", "Hm.", "Yes."),
        (HERMES, "</think>\n\nYes.\n</tool_call>", "", "Yes.\n"),
        (HERMES, "<|im_start|>assistant\nYes.", "", "Yes."),
        (GRANITE, "Yes.<|tool_call|>", "", "Yes."),
    ] {
        expect(name, answer, reasoning, text, json!([]));
    }
}

#[test]
fn harmonys_headers_may_be_stray_repeated_or_incomplete() {
    let (next, last) = ("<|end|><|start|>assistant", "<|channel|>final<|message|>Yes.");
    for answer in [
        format!("<|channel|>commentary to=assistant<|channel|>analysis<|message|>Hm.{next}{last}"),
        format!("<|channel|>commentary?commentary?<|channel|>analysis<|message|>Hm.{next}{last}"),
        format!("<|start|>assistant<|channel|>analysis<|message|>Hm.{last}{next}"),
        format!("<|channel|>analysis<|message|>Hm.<|start|>assistant<|channel|>commentary{last}"),
        format!("<|channel|>analysis Hm.{next}<|channel|>final Yes."),
        format!(
            "<|channel|>analysis<|message|>Hm.{next}<|channel|>final <|constrain|>json<|message|>Yes."
        ),
        format!("<|channel|>analysis<|message|>Hm.{next} to=user<|message|><|message|>Yes.<|end|>"),
        "<|channel|>analysis<|message|>Hm.<|end|>Yes.".into(),
    ] {
        expect(HARMONY, &answer, "Hm.", "Yes.", json!([]));
    }
    expect(HARMONY, "final answer: yes", "", "final answer: yes", json!([]));
    for header in [
        " to=functions.read<|channel|>commentary json<|message|>",
        "<|channel|>analysis to=functions.read code<|message|>",
        "<|channel|>commentary to=read<|message|>",
        "<|channel|>commentary to=functions.read<|channel|>commentary<|message|>",
        "<|channel|>commentary to=assistant<|channel|>commentary to=functions.read<|message|>",
        "<|channel|>commentary to=functions.readjson<|message|>",
        "<|channel|>commentary <|constrain|>functions.read<|message|>",
        "<|channel|>commentary to=functions.read <|constrain|>json",
    ] {
        for body in [
            r#"{"path": "a.md"}"#,
            r#""{\"path\": \"a.md\"}"<|end|>"#,
            JSON,
            "```json\n{\"path\": \"a.md\"}\n```",
        ] {
            expect(HARMONY, &format!("{header}{body}"), "", "", reads(1));
        }
    }
    let preamble = format!("<|channel|>commentary<|message|>So:\n```{next}{ADDRESS}");
    expect(HARMONY, &preamble, "", "So:\n```", json!([["note", {}]]));
}

#[test]
fn a_limit_drops_half_a_call_without_its_tag_and_keeps_text() {
    for (name, _, call, _) in FAMILIES {
        let start = if name == QWEN { "</think>" } else { "" };
        let cut = |text: &str| read(own(name), &options(), &format!("{start}{text}"), false);
        assert_eq!(
            cut(&format!("So.\n{}", &call[..call.find(".md").unwrap()])),
            Message::new(Role::Assistant, "So.")
        );
        for text in ["So:\n{\"name\": \"Al", "So, c", "So:\n```\n<|tool_call>call:read{"] {
            assert_eq!(cut(text), Message::new(Role::Assistant, text), "{name}");
        }
    }
}

/// Pieces of calls and markers, from which answers are put together at random.
fn scraps(name: &str) -> Vec<&'static str> {
    let own = match name {
        INKLING => {
            "<|message_model|>~<|end_message|>~<|content_text|>~<|content_thinking|>~read~\
            <|content_invoke_tool_json|>~{\"name\":\"read\",\"args\":{}}~{~\"~\n~ ~é~<"
        }
        GLM => {
            "<tool_call>~</tool_call>~<tool_call>read~<arg_key>~</arg_key>~<arg_value>~</arg_value>~\
            <arg_key>path</arg_key><arg_value>~<think>~</think>~<|user|>~{~\n~ ~é~<"
        }
        DEEPSEEK => {
            "<｜DSML｜ calls>~</｜DSML｜ calls>~<｜DSML｜ invoke name=\"read\">~</｜DSML｜ invoke>~｜DSML｜~\
            <｜DSML｜ parameter name=\"path\" string=\"true\">~</｜DSML｜ parameter>~</think>~{~\n~ ~é~<"
        }
        _ => "",
    };
    if !own.is_empty() {
        return own.split('~').collect();
    }
    let scraps = "<tool_call>~</tool_call>~<function=read>~</function>~<parameter=path>~</parameter>~<think>~\
        </think>~<|tool_call>~<tool_call|>~<|tool_call|>~call:read{~path:~<|\"|>~<|channel>~thought~<channel|>~\
        <|channel|>~analysis~final~ to=functions.read~<|message|>~<|end|>~<|start|>~{\"name\": \"read\", ~\
        \"arguments\": ~{~}~[~]~\"~'~\\~\\u00e9~,~\n~\n~ ~é~<";
    scraps.split('~').chain(FAMILIES.map(|family| family.2)).collect()
}

#[test]
fn any_answer_is_read_alike_at_any_split_and_loses_no_word() {
    let (mut random, options) = (fastrand::Rng::with_seed(1), options());
    for name in SYNTAXES.into_iter().filter(|&name| name != CHATML) {
        let (template, scraps) = (own(name), scraps(name));
        let turn = template.prompt(&TAGGED, &[user("")], &options, NO_LIMIT).unwrap().turn;
        let mut with_calls = 0;
        for _ in 0..1000 {
            // Too long to be taken for a slip in a header.
            let word = |n| format!("Wordwordwordwordwordword{n}.");
            let (mut answer, mut words, has_code) = (String::new(), 0, random.bool());
            for _ in 0..random.usize(..16) {
                match random.usize(..10) {
                    0 => answer += &word(words),
                    1 if has_code => answer += random.choice(["`", "\n```\n"]).unwrap(),
                    _ => answer += random.choice(&scraps).unwrap(),
                }
                words += usize::from(answer.ends_with(&word(words)));
            }
            let is_whole = random.u8(..4) > 0;
            let mut cuts: Vec<_> = (0..answer.len())
                .filter(|&at| answer.is_char_boundary(at) && random.u8(..4) == 0)
                .collect();
            cuts.push(answer.len());
            let pieces =
                cuts.iter().scan(0, |done, &at| Some(&answer[std::mem::replace(done, at)..at]));
            let [whole, split] =
                [TAGGED.encode(&answer), pieces.flat_map(|piece| TAGGED.encode(piece)).collect()]
                    .map(|tokens| {
                        let mut reply = Reply::new(Some(&turn), &GRAMMARS, &TAGGED).unwrap();
                        let mut parts: Vec<_> = tokens
                            .iter()
                            .flat_map(|&token| reply.push(&TAGGED, token).unwrap())
                            .collect();
                        parts.extend(reply.finish(is_whole));
                        message(parts)
                    });
            assert_eq!(whole, split, "{name}: {answer:?}");
            with_calls += usize::from(!whole.tool_calls.is_empty());
            // A word in a header may be the name of a tool.
            let is_named = answer.contains("to=functions") || answer.contains("invoke_tool");
            let shown = format!("{whole:?}");
            assert!(
                !is_whole || is_named || (0..words).all(|n| shown.contains(&word(n))),
                "{name}: {answer:?} {shown}"
            );
            let controls = match name {
                GEMMA => {
                    &["<|tool_call>", "<tool_call|>", "<|\"|>", "<|channel>", "<channel|>"][..]
                }
                HARMONY => &["<|channel|>", "<|message|>", "<|end|>", "<|start|>"],
                GRANITE => &["<|tool_call|>"],
                INKLING => &["<|message_model|>", "<|end_message|>", "<|content_"],
                _ => &[],
            };
            assert!(
                has_code || !controls.iter().any(|each| whole.content.contains(each)),
                "{answer:?} {shown}"
            );
        }
        assert!(with_calls > 5, "{name}: {with_calls}");
    }
}

#[test]
fn reading_takes_time_in_proportion_to_the_answer() {
    const BYTES: usize = 150_000;
    for (name, start, repeated, has_call) in [
        (QWEN, "</think><tool_call><function=note><parameter=title>\n", "<a></tool_call> ", true),
        (QWEN, "</think>", "x <function=read><parameter=path>", false),
        (QWEN, "</think><tool_call><function=other>", "<parameter=a>\n", false),
        (HERMES, "", "{\"name\": \"read\", 'a': \"", false),
        (HERMES, "```\n", "<tool_call> ", false),
        (GEMMA, "", "call:read{path:<|\"|>a", false),
        (HARMONY, "", "<|channel|>commentary ", false),
        (HARMONY, "", " ", false),
        (INKLING, "", "<|message_model|>", false),
        (GLM, "</think><tool_call>other", "<arg_key>a</arg_key><arg_value>", false),
        (DEEPSEEK, "</think><｜DSML｜ calls>", "<｜DSML｜ invoke name=\"now\">...", false),
    ] {
        let end = if has_call { "</parameter></function></tool_call>" } else { "" };
        let text = format!("{start}{}{end}", repeated.repeat(BYTES / repeated.len()));
        let characters: Vec<_> = text.chars().collect();
        let chunks = characters.chunks(1000).map(String::from_iter);
        let tokens: Vec<_> = chunks.flat_map(|chunk| TAGGED.encode(&chunk)).collect();
        let (mut reply, begun) = (reply(own(name), &options()), Instant::now());
        let mut parts: Vec<_> =
            tokens.iter().flat_map(|&token| reply.push(&TAGGED, token).unwrap()).collect();
        parts.extend(reply.finish(true));
        assert_eq!(message(parts).tool_calls.len(), usize::from(has_call), "{repeated}");
        // Reading the answer again for each repeat would take minutes.
        assert!(begun.elapsed() < Duration::from_secs(20), "{repeated}");
    }
}

#[test]
fn an_integer_beyond_64_bits_keeps_its_digits() {
    let digits = "123456789012345678901234567890";
    for (name, answer) in [
        (
            QWEN,
            "<tool_call><function=note><parameter=size>\nN\n</parameter></function></tool_call>",
        ),
        (HERMES, r#"<tool_call>{"name": "note", "arguments": {"size": N}}</tool_call>"#),
        (GEMMA, "<|tool_call>call:note{size:N}<tool_call|>"),
    ] {
        expect_note(name, &answer.replace('N', digits), &json!({ "size": digits }));
    }
}
