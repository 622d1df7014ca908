//! DeepSeek's calls, which share one block. `｜DSML｜` is a control token, and V4.1 puts a space after it:
//!
//! ```text
//! <｜DSML｜tool_calls>
//! <｜DSML｜invoke name="f">
//! <｜DSML｜parameter name="a" string="false">1</｜DSML｜parameter>
//! </｜DSML｜invoke>
//! </｜DSML｜tool_calls>
//! ```

use super::parameters::Tags;
use super::{Calls, Marker, Notation, Several, Syntax, UNPADDED_THINK};

/// The syntax whose tags start with `$space`, and whose block is called `$block`.
macro_rules! dsml {
    ($space:literal, $block:literal) => {
        Syntax {
            reasoning: UNPADDED_THINK,
            calls: Calls {
                notation: Notation::Dsml,
                before: "\n\n",
                // The line break is part of the tag's last token.
                open: concat!("<｜DSML｜", $space, $block, ">\n"),
                spelled_open: Some(concat!("<｜DSML｜", $space, $block, ">")),
                before_name: concat!("<｜DSML｜", $space, "invoke name=\""),
                after_name: "\">\n",
                after_arguments: concat!("</｜DSML｜", $space, "invoke>\n"),
                close: concat!("</｜DSML｜", $space, $block, ">"),
                several: Several::Listed {
                    end: "",
                    more: "<｜DSML｜",
                    before_name: concat!($space, "invoke name=\""),
                },
                closings: &[
                    "</｜DSML｜tool_calls>",
                    "</｜DSML｜ calls>",
                    "</｜DSML｜function_calls>",
                ],
                lead: "<｜DSML｜",
                arguments: |lark, schema| {
                    let tags = Tags {
                        open: concat!("<｜DSML｜", $space, "parameter name=\""),
                        before_text: "\" string=\"true\">",
                        before_json: "\" string=\"false\">",
                        margin: "",
                        close: concat!("</｜DSML｜", $space, "parameter>"),
                        after: "\n",
                    };
                    // Its encoder leaves a blank line where there are no parameters.
                    format!("{} \"\\n\"?", tags.arguments(lark, schema))
                },
                write: None,
            },
            channels: None,
            other_markers: &[
                ("<｜Assistant｜>", Marker::Stray),
                ("<｜User｜>", Marker::Stray),
                ("<｜System｜>", Marker::Stray),
                ("<｜begin▁of▁sentence｜>", Marker::Stray),
                ("<｜end▁of▁sentence｜>", Marker::Stray),
            ],
        }
    };
}

pub(super) static V4: Syntax = dsml!("", "tool_calls");
pub(super) static V4_1: Syntax = dsml!(" ", "calls");
