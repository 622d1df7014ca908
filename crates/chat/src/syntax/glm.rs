//! The calls of GLM-4.7 and later, in which only the schema says what is a string:
//! `<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`.

use super::parameters::Tags;
use super::stages::names;
use super::{Calls, Marker, Notation, Several, Syntax, UNPADDED_THINK};
use crate::grammar::Lark;
use crate::{Tool, schema};

const TAGS: Tags = Tags {
    open: "<arg_key>",
    before_text: "</arg_key><arg_value>",
    before_json: "</arg_key><arg_value>",
    margin: "",
    close: "</arg_value>",
    after: "",
};

pub(super) static SYNTAX: Syntax = Syntax {
    reasoning: UNPADDED_THINK,
    calls: Calls {
        notation: Notation::Pairs,
        before: "",
        open: "<tool_call>",
        spelled_open: None,
        before_name: "",
        after_name: "",
        after_arguments: "",
        close: "</tool_call>",
        several: Several::Apart(""),
        closings: &["</tool_call>"],
        lead: "{",
        arguments: |lark, schema| TAGS.arguments(lark, schema),
        write: None,
    },
    channels: None,
    other_markers: &[
        ("<|assistant|>", Marker::Stray),
        ("<|user|>", Marker::Stray),
        ("<|system|>", Marker::Stray),
        ("<|observation|>", Marker::Stray),
        ("<|endoftext|>", Marker::Stray),
        ("<|begin_of_box|>", Marker::Stray),
        ("<|end_of_box|>", Marker::Stray),
    ],
};

/// One name may begin another, so a name is known only with the tag after it. That is the first
/// of the arguments' grammar, and has to be one that the tool allows.
pub(super) fn name(lark: &Lark, tools: &[Tool]) -> String {
    let (key, close) = (lark.literal(TAGS.open), lark.literal(SYNTAX.calls.close));
    let mut groups =
        [key.clone(), close.clone(), format!("{key} | {close}")].map(|tag| (tag, vec![]));
    for tool in tools {
        let objects = schema::objects(&tool.parameters, &tool.parameters);
        let lists = || objects.iter().map(Option::as_deref);
        let needs_keys =
            lists().all(|all| all.is_some_and(|all| all.iter().any(|it| it.is_required)));
        let has_no_keys = lists().all(|all| all.is_some_and(<[_]>::is_empty));
        groups[if needs_keys {
            0
        } else if has_no_keys {
            1
        } else {
            2
        }]
        .1
        .push(tool);
    }
    let groups = groups.into_iter().filter(|(_, tools)| !tools.is_empty());
    let groups = groups.map(|(tags, tools)| format!("({}) ({tags})", names(tools)));
    format!("({})", groups.collect::<Vec<_>>().join(" | "))
}
