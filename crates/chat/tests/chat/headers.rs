//! Inkling's messages, and the slips in their headers.

use spillway_chat::ToolChoice;

use crate::parsing::read;
use crate::slips::{expect, options, reads};
use crate::steering::answer;
use crate::*;

/// Spells out the control tokens.
fn spelled(text: &str) -> String {
    let names = [
        ("[model]", "message_model"),
        ("[user]", "message_user"),
        ("[thinking]", "content_thinking"),
        ("[text]", "content_text"),
        ("[call]", "content_invoke_tool_json"),
        ("[raw]", "content_invoke_tool_text"),
        ("[end]", "end_message"),
    ];
    let text = text.replace("JSON", r#"{"name":"read","args":{"path":"a.md"}}"#);
    names.iter().fold(text, |text, (short, name)| text.replace(short, &format!("<|{name}|>")))
}

#[test]
fn any_part_of_a_header_may_be_missing() {
    for (answer, reasoning, text, calls) in [
        ("[model][text]So.[end]", "", "So.", 0),
        ("[model][thinking]Hm.[end][model][text] So.\n[end]", "Hm.", " So.\n", 0),
        ("[thinking]Hm.[end][text]So.", "Hm.", "So.", 0),
        ("[model][thinking]Hm.[model][text]So.[end]", "Hm.", "So.", 0),
        ("[model][thinking]Hm.[text]So.[end]", "Hm.", "So.", 0),
        ("[model][thinking]Hm.[end]So it is.[end]", "Hm.", "So it is.", 0),
        ("[model]So.[end]", "", "So.", 0),
        ("So it is.", "", "So it is.", 0),
        ("[model][model][text]So.[end][end]", "", "So.", 0),
        ("[model][text]So[end][model][thinking]Hm.[end][model][text].[end]", "Hm.", "So.", 0),
        ("read[call]JSON[end]", "", "", 1),
        ("[model][call]JSON[end]", "", "", 1),
        ("[model]note[call]JSON", "", "", 1),
        ("[model]read[raw]JSON[end]", "", "", 1),
        ("[model][thinking]Hm.[model]read[call]JSON[end]", "Hm.", "", 1),
        ("[model]read[call]JSON[model]read[call]JSON[end]", "", "", 2),
        ("[model]read[call]JSON[end][model][text]Done.[end]", "", "Done.", 1),
        ("[model][text]```\nA[end][model]read[call]JSON[end]", "", "```\nA", 1),
        ("[model]read[call]{\"path\" a}[end][model]read[call]JSON[end]", "", "{\"path\" a}", 1),
    ] {
        expect(INKLING, &spelled(answer), reasoning, text, reads(calls));
    }
}

#[test]
fn a_calls_json_may_have_openais_shape_or_lack_a_brace() {
    for json in [
        r#"{"name":"read","arguments":"{\"path\":\"a.md\"}"}"#,
        r#"{"name":"read","args":{"path":"a.md"}"#,
        r#"{"args":{"path":"a.md"},"name":"read"}"#,
    ] {
        expect(INKLING, &spelled(&format!("[model]read[call]{json}[end]")), "", "", reads(1));
    }
}

#[test]
fn a_tool_may_have_a_parameter_called_args_and_a_string_may_spell_the_end() {
    let options =
        with_tools([Tool::new("run", json!({"properties": {"args": {"type": "array"}}}))]);
    let arguments = json!({"args": ["<|end_message|>"]});
    let call = spelled(&format!(r#"[model]run[call]{{"name":"run","args":{arguments}}}[end]"#));
    assert_eq!(
        read(own(INKLING), &options, &call, true).tool_calls,
        [ToolCall::new("", "run", arguments)]
    );
}

#[test]
fn the_answer_ends_where_the_model_speaks_for_someone_else() {
    let script = spelled("[text]So.[end][user][text]Thanks.[end]<|im_end|>");
    assert_eq!(answer(own(INKLING), &options(), &script, 0).0.content, "So.");
}

#[test]
fn a_number_under_a_schema_ends_where_the_model_would_end_its_message() {
    let mut options = options();
    (options.schema, options.reasoning) = (Some(json!({"type": "integer"})), Some(false));
    options.tool_choice = ToolChoice::None;
    let (mut reply, mut parts) = (reply(own(INKLING), &options), Vec::new());
    let mut highest = |logits: &mut [f32]| {
        (0..).zip(&*logits).max_by(|one, other| one.1.total_cmp(other.1)).unwrap().0
    };
    let mut logits = vec![0.0; TAGGED.len()];
    logits[TAGGED.token("7").unwrap() as usize] = 1.0;
    logits[TAGGED.token("<|end_message|>").unwrap() as usize] = 2.0;
    for _ in 0..10 {
        let Some(token) = reply.draw(&TAGGED, &mut logits.clone(), &mut highest).unwrap() else {
            break;
        };
        parts.extend(reply.push(&TAGGED, token).unwrap());
    }
    assert_eq!(message(parts).content, "7");
}
