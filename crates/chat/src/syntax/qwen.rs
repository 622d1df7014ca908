//! The calls of Qwen3-Coder, Qwen3.5 and later, in which only the schema says what is a string:
//! `<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>`.

use super::parameters::Tags;
use super::{CHATML, Calls, Notation, Several, Syntax, THINK};

const TAGS: Tags = Tags {
    open: "<parameter=",
    before_text: ">\n",
    before_json: ">\n",
    margin: "\n",
    close: "</parameter>",
    after: "\n",
};

pub(super) static SYNTAX: Syntax = Syntax {
    reasoning: THINK,
    calls: Calls {
        notation: Notation::Common,
        before: "",
        open: "<tool_call>",
        spelled_open: None,
        before_name: "\n<function=",
        after_name: ">\n",
        after_arguments: "</function>\n",
        close: "</tool_call>",
        several: Several::Apart("\n"),
        closings: &["</tool_call>"],
        lead: "<function=",
        arguments: |lark, schema| TAGS.arguments(lark, schema),
        write: None,
    },
    channels: None,
    other_markers: CHATML,
};
