//! The slips that GLM and DeepSeek make in their tags, and the values that hold such tags.

use crate::parsing::read;
use crate::slips::{expect, expect_note, options, reads};
use crate::*;

const GLM_NOTE: &str = "<tool_call>note<arg_key>title</arg_key><arg_value>A b</arg_value>\
    <arg_key>size</arg_key><arg_value>7</arg_value></tool_call>";
const DSML_NOTE: &str = "<@calls>\n<@invoke name=\"note\">\n\
    <@parameter name=\"title\" string=\"true\">A b</@parameter>\n\
    <@parameter name=\"size\" string=\"false\">7</@parameter>\n</@invoke>\n</@calls>";

/// Each family's call to `note`, which has `A b` as its title.
fn notes() -> [(&'static str, String); 3] {
    let deepseek = |name| (name, dsml(name, DSML_NOTE));
    [(GLM, GLM_NOTE.into()), deepseek(DEEPSEEK), deepseek(OLDER_DEEPSEEK)]
}

fn note(title: &str) -> Value {
    json!({"title": title, "size": 7})
}

#[test]
fn glms_tags_may_be_missing_doubled_or_spaced() {
    for (from, to) in [
        ("<arg_value>A", "A"),
        ("<arg_value>7", "7"),
        ("note<arg_key>", "note"),
        ("note<arg_key>", "note "),
        ("note<arg_key>", "note<tool_call>"),
        ("<arg_key>size", "size"),
        ("title</arg_key>", "title"),
        ("b</arg_value>", "b"),
        ("7</arg_value>", "7"),
        ("</tool_call>", ""),
        ("</arg_key>", "</arg_key></arg_key>"),
        ("<arg_key>", "<arg_key><arg_key>"),
        ("</arg_value>", "</arg_value></arg_value>"),
        ("<tool_call>", "<tool_call><tool_call>"),
        ("</tool_call>", "</tool_call></tool_call>"),
        ("note", "functions.note"),
        ("note", "\nnote\n"),
        ("><arg_", ">\n<arg_"),
    ] {
        let call = GLM_NOTE.replace(from, to);
        expect_note(GLM, &call, &note("A b"));
        let both = json!([["note", note("A b")], ["now", {}]]);
        expect(GLM, &format!("So.{call}<tool_call>now</tool_call>"), "", "So.", both);
    }
    for call in [r#"read{"path": "a.md"}"#, r#"{"name": "read", "arguments": {"path": "a.md"}}"#] {
        expect(GLM, &format!("<tool_call>{call}</tool_call>"), "", "", reads(1));
    }
}

#[test]
fn deepseeks_tags_may_be_missing_or_misspelled() {
    for name in [DEEPSEEK, OLDER_DEEPSEEK] {
        for (from, to) in [
            ("<@calls>\n", ""),
            ("\n</@calls>", ""),
            ("</@invoke>\n", ""),
            ("\n</@invoke>\n</@calls>", ""),
            ("<@calls>", "<｜DSML｜toolcalls>"),
            ("@calls", "｜DSML｜function_calls"),
            ("<@calls>\n", "<@calls>\n<@calls>\n"),
            ("</@calls>", "</@calls>\n</@calls>"),
            ("b</@parameter>", "b"),
            ("7</@parameter>", "7"),
            ("b</@parameter>", "b</@parameter"),
            ("b</@parameter>", "b</@param>"),
            ("b</@parameter>", "b</@parameter></@parameter>"),
            (" string=\"true\"", ""),
            ("string=\"true\"", "string=\"false\""),
            ("string=\"false\"", "string=\"true\""),
            ("\"note\"", "'functions.note'"),
            ("\n", ""),
            ("@", "｜DSML｜ "),
            ("@", "｜｜DSML｜｜"),
            ("@", "|DSML|"),
        ] {
            let call = dsml(name, &DSML_NOTE.replace(from, to));
            expect_note(name, &call, &note("A b"));
            expect(name, &format!("So.\n\n{call}"), "", "So.", json!([["note", note("A b")]]));
        }
    }
    for inside in [
        r#"{"path": "a.md"}"#,
        r#"<@parameter name="arguments" string="false">{"path": "a.md"}</@parameter>"#,
        r#"<@parameter name="input" string="true">{"path": "a.md"}</@parameter>"#,
    ] {
        let call = format!("<@calls>\n<@invoke name=\"read\">\n{inside}\n</@invoke>\n</@calls>");
        expect(DEEPSEEK, &dsml(DEEPSEEK, &call), "", "", reads(1));
    }
    let empty = dsml(DEEPSEEK, "<@calls>\n<@invoke name=\"now\"/>\n</@calls>");
    expect(DEEPSEEK, &empty, "", "", json!([["now", {}]]));
}

#[test]
fn a_call_may_stand_in_unclosed_reasoning_or_have_text_after_it() {
    for (name, call) in notes() {
        let once = json!([["note", note("A b")]]);
        expect(name, &format!("Hm.\n\n{call}"), "Hm.", "", once.clone());
        expect(name, &format!("{call}Done."), "", "Done.", once);
        let twice = json!([["note", note("A b")], ["note", note("A b")]]);
        expect(name, &format!("{call}And.{call}"), "", "And.", twice);
    }
}

#[test]
fn a_string_is_kept_as_written_whatever_it_holds() {
    for (name, call) in notes() {
        let close = if name == GLM { "</arg_value>".into() } else { dsml(name, "</@parameter>") };
        let end = &call[call.rfind(&close).unwrap()..];
        for title in [
            "",
            "007",
            "null",
            "\"quoted\"",
            "\n  indented\n\n",
            "<b>&amp;</b></parameter></think>",
            &format!("use {close} here"),
            &format!("it ends in {end} like this"),
            &format!("Call:\n{call}\nand again:\n{call}"),
            &call,
        ] {
            expect_note(name, &call.replace("A b", title), &note(title));
        }
    }
}

#[test]
fn a_mention_or_an_example_is_text() {
    for (name, call) in notes() {
        let open = &call[..=call.find('>').unwrap()];
        for text in [
            format!("Like this:\n```\n{call}\n```"),
            format!("Write `{}` to note.", call.replace('\n', "")),
            format!("It opens with {open} and a name."),
        ] {
            expect(name, &text, "", &text, json!([]));
        }
        let mut options = ChatOptions::default();
        options.reasoning = Some(false);
        assert_eq!(read(own(name), &options, &call, true).content, call, "{name}");
    }
    let text = dsml(DEEPSEEK, "A call has <@invoke name=\"now\"> in it.");
    expect(DEEPSEEK, &text, "", &text, json!([]));
}

#[test]
fn a_call_with_two_readings_is_not_run() {
    for (name, call) in notes() {
        let (start, _) = call.split_once("A b").unwrap();
        for answer in [
            format!("{start}A value that the answer ends in"),
            format!("{start}An example:\n{call}"),
            call.replace("size", "title"),
        ] {
            let message = read(own(name), &options(), &format!("</think>{answer}"), true);
            assert!(
                message.tool_calls.is_empty() && message.content.contains("title"),
                "{message:?}"
            );
        }
    }
}

#[test]
fn only_a_well_formed_call_may_name_an_unknown_tool() {
    for (name, call) in notes() {
        let call = call.replace("note", "other");
        expect(name, &call, "", "", json!([["other", note("A b")]]));
        let unclosed =
            call.replace("b</arg_value>", "b").replace(&dsml(name, "b</@parameter>"), "b");
        let message = read(own(name), &options(), &format!("</think>{unclosed}"), true);
        assert_eq!(message.tool_calls, [], "{name}");
    }
}
