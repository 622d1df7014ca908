//! The arguments of long calls, as they come out while the model writes them.

use fastrand::Rng;

use crate::slips::options;
use crate::*;

/// A spelling, and what the model writes in its place.
type Slip = (&'static str, &'static str);

/// For each family, a call with a long `TEXT`, and slips that are mended.
const CALLS: [(&str, &str, &[Slip]); 8] = [
    (
        QWEN,
        "</think>\n\n<tool_call>\n<function=note>\n<parameter=size>\n7\n</parameter>\n<parameter=title>\nTEXT\n</parameter>\n<parameter=tags>\n[\"a\"]\n</parameter>\n</function>\n</tool_call>",
        &[
            ("<tool_call>\n", "I will write.\n"),
            ("\n</tool_call>", ""),
            ("\n</function>", ""),
            ("</parameter>\n<parameter=tags>", "<parameter=tags>"),
            ("</parameter>\n<parameter=tags>", "</parameter>\n</parameter>\n<parameter=tags>"),
            ("=note", "=functions.note"),
            ("=title", "=\"title\""),
            ("[\"a\"]", "['a',]"),
        ],
    ),
    (
        HERMES,
        "<tool_call>\n{\"name\": \"note\", \"arguments\": {\"size\": 7, \"tags\": [\"a\", \"TEXT\"], \"more\": {}}}\n</tool_call>",
        &[
            ("\n</tool_call>", ""),
            ("\"arguments\"", "\"parameters\""),
            ("\"arguments\": {", ""),
            ("\"size\"", "size"),
            ("{}}}", "{},}"),
            ("], ", "]}, "),
            ("\\n", "\n"),
        ],
    ),
    (
        GRANITE,
        "<|tool_call|>[{\"name\": \"note\", \"arguments\": {\"title\": \"TEXT\", \"size\": 7}}]",
        &[("}}]", "}}"), ("7", "True,"), ("<|tool_call|>", "<tool_call>")],
    ),
    (
        GEMMA,
        "<|tool_call>call:note{size:7,title:<|\"|>TEXT<|\"|>}<tool_call|>",
        &[
            ("<|tool_call>", ""),
            ("<tool_call|>", ""),
            ("title", "\"title\""),
            ("}<tool_call|>", "<tool_call|>"),
        ],
    ),
    (
        HARMONY,
        "<|channel|>commentary to=functions.note <|constrain|>json<|message|>{\"title\":\"TEXT\",\"size\":7}",
        &[("<|message|>", ""), ("7}", "7"), ("7}", "7,}"), ("\\n", "\n")],
    ),
    (
        INKLING,
        "<|message_model|>note<|content_invoke_tool_json|>{\"name\":\"note\",\"args\":{\"size\":7,\"title\":\"TEXT\"}}<|end_message|>",
        &[("<|message_model|>note", ""), ("}}<", "}<"), ("\"args\"", "\"arguments\"")],
    ),
    (
        GLM,
        "</think><tool_call>note<arg_key>size</arg_key><arg_value>7</arg_value><arg_key>title</arg_key><arg_value>TEXT</arg_value><arg_key>tags</arg_key><arg_value>[\"a\"]</arg_value></tool_call>",
        &[
            ("note<arg_key>", "note"),
            ("title</arg_key><arg_value>", "title</arg_key>"),
            ("</arg_value><arg_key>tags", "<arg_key>tags"),
        ],
    ),
    (
        DEEPSEEK,
        "</think>\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name=\"note\">\n<｜DSML｜ parameter name=\"title\" string=\"true\">TEXT</｜DSML｜ parameter>\n<｜DSML｜ parameter name=\"size\" string=\"false\">7</｜DSML｜ parameter>\n</｜DSML｜ invoke>\n</｜DSML｜ calls>",
        &[("<｜DSML｜ calls>\n", ""), ("</｜DSML｜ parameter>", ""), ("\n</｜DSML｜ calls>", "")],
    ),
];

/// The pieces that came before the first call, and the calls.
fn write(name: &str, answer: &str, is_whole: bool) -> (Vec<String>, Vec<ToolCall>) {
    let (mut reply, mut parts, mut pieces) = (reply(own(name), &options()), Vec::new(), Vec::new());
    for token in TAGGED.encode(answer) {
        parts.extend(reply.push(&TAGGED, token).unwrap());
        let has_called = parts.iter().any(|part| matches!(part, Part::Call { .. }));
        if let Some((tool, piece)) = reply.call_piece().filter(|_| !has_called) {
            assert_eq!(tool, "note");
            pieces.push(piece.to_owned());
        }
    }
    parts.extend(reply.finish(is_whole));
    assert!(serde_json::from_str::<Value>(&pieces.concat()).is_err(), "{answer:?}");
    (pieces, message(parts).tool_calls)
}

fn spelled(name: &str, call: &str, text: &str) -> String {
    let json = json!(text).to_string();
    call.replace(
        "TEXT",
        if [QWEN, GEMMA, GLM, DEEPSEEK].contains(&name) { text } else { &json[1..json.len() - 1] },
    )
}

fn code() -> String {
    "if a < b {\n\tsay(\"é\\\\\", [x]);\n}\n<p>ok</p>\n".repeat(12)
}

#[test]
fn most_of_a_long_call_comes_before_its_end_whatever_slip_is_mended() {
    for (name, call, slips) in CALLS {
        for (from, to) in [("", "")].iter().chain(slips) {
            let answer = spelled(name, call, &code()).replacen(from, to, 1);
            let (pieces, calls) = write(name, &answer, true);
            let (whole, shown) = (calls[0].arguments.to_string(), pieces.concat());
            assert!(whole.starts_with(&shown), "{answer:?}\n{shown}");
            assert!(pieces.len() > 20 && shown.len() + 64 > whole.len(), "{answer:?}\n{shown}");
        }
    }
}

#[test]
fn whatever_a_value_holds_a_call_starts_with_its_pieces() {
    let oddities = "<parameter=tags> </parameter> </function> <function=note> <tool_call> </tool_call> \
        <arg_key> </arg_value> </｜DSML｜> <|\"|> <tool_call|> <| < \" \\ \\u00 } ] , : \n \r\n \t \u{1} 😀 12 true";
    let (oddities, mut random): (Vec<_>, _) = (oddities.split(' ').collect(), Rng::with_seed(1));
    let mut compared = 0;
    for (name, call, slips) in CALLS.into_iter().cycle().take(200) {
        let mut odd = || -> String {
            (0..random.usize(..4)).map(|_| *random.choice(&oddities).unwrap()).collect()
        };
        let text = [odd(), "some words ".repeat(14), odd(), " and more ".into(), odd()].concat();
        let (from, to) = slips.get(random.usize(..2 * slips.len())).unwrap_or(&("", ""));
        let answer = spelled(name, call, &text).replacen(from, to, 1);
        let (pieces, calls) = write(name, &answer, true);
        if let Some(call) = calls.first().filter(|_| !pieces.is_empty()) {
            assert!(call.arguments.to_string().starts_with(&pieces.concat()), "{answer:?}");
            compared += 1;
        }
    }
    assert!(compared > 150, "{compared}");
}

#[test]
fn a_short_call_waits_and_a_long_one_that_is_cut_short_never_ends() {
    for (name, call, _) in CALLS {
        let (pieces, calls) = write(name, &spelled(name, call, "Hello"), true);
        assert!(pieces.is_empty() && calls.len() == 1, "{name}");
        let (start, _) = call.split_once("TEXT").unwrap();
        let (pieces, calls) = write(name, &spelled(name, &format!("{start}TEXT"), &code()), false);
        assert!(!pieces.is_empty() && calls.is_empty(), "{name}");
    }
}

#[test]
fn what_may_be_text_is_not_shown_as_a_call() {
    let [xml, json] = [0, 1].map(|at| spelled(CALLS[at].0, CALLS[at].1, &code()));
    for (name, answer) in [
        (QWEN, xml.replace("<tool_call>", "Like this:\n```\n<tool_call>") + "\n```\nSee?"),
        (QWEN, xml.replace("=note", "=other")),
        (HERMES, json.replace("<tool_call>", "Like this:").replace("</tool_call>", "See?")),
    ] {
        assert_eq!(write(name, &answer, true).0, [""; 0], "{answer:?}");
    }
}
