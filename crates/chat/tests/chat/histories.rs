//! Histories that a template would get wrong if it were given them as they are.

use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};
use spillway_chat::{ChatOptions, Error, Limits, Message, Role, Template, Tool, ToolCall};
use spillway_tokenizer::TokenId;

use crate::*;

fn all(origin: Origin) -> Vec<(&'static str, Template)> {
    origin.templates(&[&SYNTAXES[..], &[FLASH, OLDER_GEMMA]].concat())
}

fn options() -> ChatOptions {
    with_tools(["weather", "clock"].map(|name| Tool::new(name, json!({"type": "object"}))))
}

fn text(template: &Template, messages: &[Message]) -> String {
    template.render(&[&[user("Well?")], messages].concat(), &options()).unwrap()
}

fn said(text: &str) -> Message {
    Message::new(Role::Assistant, text)
}

/// Each call is an id, a tool and a city.
fn called(calls: &[[&str; 3]]) -> Message {
    let mut message = said("");
    let call = |&[id, name, city]: &[&str; 3]| ToolCall::new(id, name, json!({"city": city}));
    message.tool_calls = calls.iter().map(call).collect();
    message
}

fn result(id: &str, text: &str) -> Message {
    let mut message = Message::new(Role::Tool, text);
    message.tool_call_id = Some(id.into());
    message
}

const OSLO: [&str; 3] = ["c1", "weather", "Oslo"];
const CAIRO: [&str; 3] = ["c2", "weather", "Cairo"];

fn results_are_matched_by_id_wherever_they_come(origin: Origin) {
    let (cold, hot, aside) = (result("c1", "cold"), result("c2", "hot"), user("Hurry."));
    for (name, template) in all(origin) {
        let text = |messages: &[&Message]| {
            text(&template, &Vec::from_iter(messages.iter().copied().cloned()))
        };
        let (both, one, other) = (called(&[OSLO, CAIRO]), called(&[OSLO]), called(&[CAIRO]));
        assert_eq!(text(&[&both, &hot, &cold]), text(&[&both, &cold, &hot]), "{name}");
        assert_eq!(
            text(&[&both, &hot, &aside, &cold]),
            text(&[&both, &cold, &hot, &aside]),
            "{name}"
        );
        assert_eq!(
            text(&[&one, &other, &hot, &cold]),
            text(&[&one, &cold, &other, &hot]),
            "{name}"
        );

        let missing = result("c1", "[No result was sent for this call.]");
        assert_eq!(text(&[&both, &hot]), text(&[&both, &missing, &hot]), "{name}");
        let (more, joined) = (result("c1", "windy"), result("c1", "cold\n\nwindy"));
        assert_eq!(text(&[&both, &cold, &more, &hot]), text(&[&both, &joined, &hot]), "{name}");

        let (next, noon) = (called(&[["c3", "clock", "Rome"]]), result("c3", "noon"));
        let late = text(&[&both, &cold, &next, &hot, &noon]);
        let places =
            ["cold", "Rome", "noon", "call to weather, 2 of 2", "hot"].map(|word| late.find(word));
        assert!(places[0].is_some() && places.is_sorted(), "{late}");
    }
}

fn results_without_usable_ids_are_matched_by_name_and_then_by_order(origin: Origin) {
    for (name, template) in all(origin) {
        let calls =
            |ids: [&str; 2]| called(&[[ids[0], "weather", "Oslo"], [ids[1], "clock", "Rome"]]);
        let expected =
            text(&template, &[calls(["a", "b"]), result("a", "cold"), result("b", "noon")]);
        let mut named = result("", "noon");
        named.name = Some("clock".into());
        for messages in [
            [calls(["", ""]), named, result("", "cold")],
            [calls(["a", "a"]), result("a", "cold"), result("a", "noon")],
            [calls(["a", "b"]), result("x", "noon"), result("a", "cold")],
        ] {
            assert_eq!(text(&template, &messages), expected, "{name}");
        }
    }
}

fn only_a_leading_block_of_an_answer_is_reasoning(origin: Origin) {
    let mention = "Start. A tag like <think>x</think> or <|channel>y<channel|> is text. End.";
    for (name, template) in all(origin) {
        assert!(text(&template, &[said(mention), user("And?")]).contains(mention), "{name}");
        let mut apart = called(&[OSLO]);
        (apart.reasoning, apart.content) = (Some("Hm.".into()), "So.".into());
        let own = match name {
            GEMMA | OLDER_GEMMA => "<|channel>thought\nHm.\n<channel|>So.",
            HARMONY => {
                "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>So."
            }
            _ => "\n<think>Hm.</think>So.",
        };
        for content in ["<think>\nHm.\n</think>\n\nSo.", own] {
            let mut inline = called(&[OSLO]);
            inline.content = content.into();
            let [inline, apart] =
                [inline, apart.clone()].map(|each| text(&template, &[each, result("c1", "")]));
            assert!(
                if template.reasons() { inline == apart } else { inline.contains("Hm.") },
                "{inline}"
            );
            assert!(inline.contains("Hm."), "{inline}");
        }
    }
}

fn an_empty_block_that_is_continued_skips_the_reasoning(origin: Origin) {
    let mut options = ChatOptions::default();
    options.continue_last = true;
    for (_, template) in origin.templates(&[QWEN, FLASH]) {
        let text =
            template.render(&[user("Well?"), said("<think>\n\n</think>\n\n")], &options).unwrap();
        assert!(text.ends_with("assistant\n<think>\n\n</think>\n\n"), "{text}");
    }
}

fn text_before_a_call_stays_before_it(origin: Origin) {
    let mut caller = called(&[OSLO, CAIRO]);
    caller.content = "I will look.".into();
    let round = [caller, result("c1", "cold"), result("c2", "hot"), said("Mixed."), user("And?")];
    for (name, template) in all(origin) {
        for text in [text(&template, &round[..3]), text(&template, &round)] {
            assert_eq!(text.matches("I will look.").count(), 1, "{text}");
            assert!(text.find("I will look.") < text.find("Oslo"), "{text}");
            assert!(!text.contains('\u{fdd2}'), "{text}");
        }
        // The model's turn stays open for its answer.
        assert!(name != GEMMA || text(&template, &round[..3]).ends_with("<tool_response|>"));
    }
}

fn tags_stay_text_except_where_a_client_must_spell_them(origin: Origin) {
    let tags = |template: &Template, messages: &[Message], options: &ChatOptions| {
        let tag = TAGGED.token("</tool_call>").unwrap();
        let tokens = template.prompt(&TAGGED, messages, options, NO_LIMIT).unwrap().tokens;
        tokens.iter().filter(|&&token: &&TokenId| token == tag).count()
    };
    for (name, template) in origin.templates(&[QWEN, FLASH, HERMES, GLM]) {
        let (plain, none) = (ChatOptions::default(), [user("a"), said("a"), user("a")]);
        let with = |at: usize, role| {
            let mut messages = none.clone();
            messages[at] = Message::new(role, "a <tool_call>b</tool_call>");
            [&plain, &options()].map(|options| {
                tags(&template, &messages, options) - tags(&template, &none, options)
            })
        };
        assert_eq!([with(2, Role::User), with(2, Role::Tool)], [[0, 0]; 2], "{name}");
        assert_eq!(with(0, Role::System), [1, 1], "{name}");
        assert_eq!(with(1, Role::Assistant), [1, 0], "{name}");
    }
}

fn a_loose_schema_never_breaks_a_template(origin: Origin) {
    let odd = [json!(true), json!(null), json!(7), json!("x"), json!([1, {}]), json!({"a": 1})];
    let keywords = "type properties required items enum oneOf default description nullable";
    for (name, template) in all(origin) {
        let render = |parameters: &Value| {
            let tools = [Tool::new("odd", parameters.clone()), options().tools.remove(0)];
            let text = template.render(&[user("Well?")], &with_tools(tools));
            text.unwrap_or_else(|error| panic!("{name}, {parameters}: {error}"))
        };
        for (keyword, value) in
            keywords.split(' ').flat_map(|word| odd.iter().map(move |each| (word, each)))
        {
            for kind in ["object", "array", "string"] {
                let mut schema = json!({"type": kind, "properties": {"inner": {"type": "string"}}});
                schema[keyword] = value.clone();
                let nested = json!({"list": {"type": "array", "items": schema}, "outer": schema, "bare": value});
                let text = render(&json!({"type": "object", "properties": nested}));
                assert!(text.contains("outer") && text.contains("weather"), "{text}");
                render(&schema);
            }
        }
    }
}

#[test]
fn a_flag_that_requires_a_property_reaches_a_template_as_the_list_that_it_expects() {
    let source = "<tool_call>{% for tool in tools or [] %}{% set p = tool.function.parameters %}\
        {{ p.required | join }}{% for name in p.properties.box.required %}!{% endfor %}{% endfor %}";
    let schema = json!({"properties": {"box": {"type": "object", "required": true}}});
    let template = Template::from_source(source, &TAGGED).unwrap();
    let text = template.render(&[user("")], &with_tools([Tool::new("f", schema)]));
    assert_eq!(text.unwrap(), "<tool_call>box");
}

fn rounds(count: usize) -> Vec<Message> {
    let round = |_| [called(&[OSLO]), result("c1", "cold")];
    [user("Well?")].into_iter().chain((0..count).flat_map(round)).collect()
}

fn many_rounds_beyond_the_context_are_refused_before_they_are_rendered(origin: Origin) {
    let limits = Limits { tokens: 20_000, ..NO_LIMIT };
    for (name, template) in all(origin) {
        let tokens = |count| {
            template.prompt(&TAGGED, &rounds(count), &options(), NO_LIMIT).unwrap().tokens.len()
        };
        let expected = tokens(1) + 2999 * (tokens(2) - tokens(1));
        let refused = template.prompt(&TAGGED, &rounds(3000), &options(), limits);
        let Err(Error::TooManyTokens { tokens }) = refused else { panic!("{name}") };
        assert!(tokens.abs_diff(expected) < expected / 10, "{name}: {tokens} for {expected}");
    }
    let (template, messages) = (origin.template(QWEN), rounds(300));
    let tokens = template.prompt(&TAGGED, &messages, &options(), NO_LIMIT).unwrap().tokens;
    let just_fits = template.prompt(
        &TAGGED,
        &messages,
        &options(),
        Limits { tokens: tokens.len(), ..NO_LIMIT },
    );
    assert_eq!(just_fits.unwrap().tokens, tokens);
}

#[test]
fn a_search_that_idles_through_its_loop_is_cut_short() {
    // Without that, it would take more instructions than a template may run.
    let source = "{% for i in range(300) %}{% set n = namespace(found=false) %}\
        {% for j in range(i, 99999) %}{% if not n.found %}{{ j % 2 }}{% set n.found = true %}{% endif %}{% endfor %}\
        {% endfor %}";
    let text = Template::from_source(source, &TAGGED).unwrap().render(&[], &ChatOptions::default());
    assert_eq!(text.unwrap(), "01".repeat(150));
}

#[test]
fn a_look_ahead_gives_the_same_in_fewer_instructions() {
    // Asked anew for each item, it would take more instructions than a template may run.
    let source = "  {% set all = ('a' * 1000 ~ 'c' ~ 'b' * 1999) | list %}{% for i in all %}\
        {% set n = namespace(found=false) %}\n {%- for j in all[loop.index:] -%} \
        {%- if not j in 'ab' %}{% set n.found = true %}{% endif %}{% endfor %}\
        {{ 1 if n.found else 0 }}{% endfor %}";
    let template = Template::from_source(source, &TAGGED).unwrap();
    let text = template.render(&[], &ChatOptions::default()).unwrap();
    assert_eq!(text, "1".repeat(1000) + &"0".repeat(2000));
}

#[test]
fn a_prompt_that_is_cancelled_at_any_point_is_an_error_and_spoils_no_later_one() {
    let messages = [Message::new(Role::System, "Be brief."), user("Well?")];
    let prompt =
        |template: &Template, limits| template.prompt(&TAGGED, &messages, &options(), limits);
    let expected = prompt(&Origin::Own.template(GEMMA), NO_LIMIT).unwrap().tokens;
    let cancelled = (0..).take_while(|&patience| {
        let (template, looks) = (Origin::Own.template(GEMMA), AtomicUsize::new(0));
        let is_cancelled = &|| looks.fetch_add(1, Ordering::Relaxed) >= patience;
        let first =
            template.prompt(&TAGGED, &messages, &options(), Limits { is_cancelled, ..NO_LIMIT });
        assert_eq!(prompt(&template, NO_LIMIT).unwrap().tokens, expected);
        matches!(first, Err(Error::Cancelled))
    });
    assert!(cancelled.count() > 10);
}

for_each_origin!(
    results_are_matched_by_id_wherever_they_come,
    results_without_usable_ids_are_matched_by_name_and_then_by_order,
    only_a_leading_block_of_an_answer_is_reasoning,
    an_empty_block_that_is_continued_skips_the_reasoning,
    text_before_a_call_stays_before_it,
    tags_stay_text_except_where_a_client_must_spell_them,
    a_loose_schema_never_breaks_a_template,
    many_rounds_beyond_the_context_are_refused_before_they_are_rendered,
);
