//! A model that picks at random is held to what was asked for.

use serde_json::{Value, json};
use spillway_chat::{ChatOptions, Effort, Error, Message, Template, Tool, ToolChoice};
use spillway_tokenizer::TokenId;

use crate::*;

/// An answer that starts with `script` as far as it is allowed to. After that the tokens are
/// random, with a liking for those that end something.
pub fn answer(
    template: &Template,
    options: &ChatOptions,
    script: &str,
    seed: u64,
) -> (Message, usize) {
    let (mut reply, mut random) = (reply(template, options), fastrand::Rng::with_seed(seed));
    let (mut script, mut parts) = (TAGGED.encode(script).into_iter(), Vec::new());
    let ends = TAGGED.encode("\"<|im_end|>}<|\"|>]<|im_end|>,");
    let close = TAGGED.encode(&match template.source() {
        source if source.contains("<arg_key>") => "</arg_value>".into(),
        source if source.contains("｜System｜") => dsml(DEEPSEEK, "</@parameter>"),
        source if source.contains("｜DSML｜") => dsml(OLDER_DEEPSEEK, "</@parameter>"),
        _ => String::from("\n</parameter>"),
    });
    let mut wanted = Vec::new();
    for _ in 0..6000 {
        let mut sample = |logits: &mut [f32]| {
            let is_allowed = |token: &TokenId| logits[*token as usize].is_finite();
            let allowed: Vec<_> = (0..logits.len() as TokenId).filter(is_allowed).collect();
            if wanted.is_empty() && allowed.len() > 400 && random.u8(..8) == 0 {
                wanted.extend(close.iter().rev());
            }
            let liked = script
                .next()
                .or(wanted.pop())
                .or(random.choice(&ends).copied().filter(|_| random.bool()));
            liked.filter(is_allowed).unwrap_or_else(|| *random.choice(&allowed).unwrap())
        };
        let token = reply.draw(&TAGGED, &mut vec![0.0; TAGGED.len()], &mut sample).unwrap();
        parts.extend(token.map(|token| reply.push(&TAGGED, token).unwrap()).into_iter().flatten());
        if token.is_none() || reply.is_done() {
            parts.extend(reply.finish(true));
            return (message(parts), reply.reasoning_tokens());
        }
    }
    panic!("it does not end: {:?}", message(parts));
}

fn schema() -> Value {
    json!({
        "type": "object",
        "properties": {
            "unit": {"enum": ["c", "cf"], "description": "Which"},
            "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 1_000_000_000},
            "note": {"type": ["string", "null"], "maxLength": 4_000_000_000_u64, "format": "odd", "x-odd": 1},
        },
        "required": ["unit", "days"],
        "$defs": {"day": {"anyOf": [{"type": "boolean"}, {"const": 7}]}},
    })
}

fn assert_valid(value: &Value) {
    let is_day = |day: &Value| day.is_boolean() || day == 7;
    let is_valid = (value["unit"] == "c" || value["unit"] == "cf")
        && value["days"].as_array().is_some_and(|days| days.iter().all(is_day))
        && (value["note"].is_string() || value["note"].is_null())
        && value.as_object().unwrap().len() <= 3;
    assert!(is_valid, "{value}");
}

fn options(choice: ToolChoice) -> ChatOptions {
    let mut options = with_tools([Tool::new("get", schema()), Tool::new("get_time", Value::Null)]);
    (options.tool_choice, options.reasoning_budget) = (choice, Some(5));
    options
}

fn assert_valid_calls(message: &Message) {
    assert!(!message.tool_calls.is_empty() && message.content.is_empty(), "{message:?}");
    for call in &message.tool_calls {
        match call.name.as_str() {
            "get" => assert_valid(&call.arguments),
            name => assert_eq!((name, &call.arguments), ("get_time", &json!({}))),
        }
    }
}

fn a_schema_holds_the_text_after_the_reasoning(origin: Origin) {
    for (name, template) in origin.templates(&SYNTAXES) {
        for (seed, reasons) in (0..6).zip([true, false].into_iter().cycle()) {
            let mut options = options(ToolChoice::None);
            (options.schema, options.reasoning) = (Some(schema()), Some(reasons));
            let (message, _) = answer(&template, &options, "Hm", seed);
            assert_valid(&serde_json::from_str(&message.content).expect(&message.content));
            assert_eq!(message.reasoning.is_some(), reasons && template.reasons(), "{name}");
        }
    }
}

fn a_forced_call_has_a_valid_name_and_arguments(origin: Origin) {
    for (name, template) in origin.templates(&[&SYNTAXES[..], &[OLDER_DEEPSEEK]].concat()) {
        let mut most_calls = 0;
        for seed in 0..12 {
            let (message, _) = answer(&template, &options(ToolChoice::Required), "", seed);
            assert_valid_calls(&message);
            most_calls = most_calls.max(message.tool_calls.len());
        }
        assert_eq!(most_calls > 1, name != HARMONY, "{name}");
        for seed in 0..4 {
            let (message, _) =
                answer(&template, &options(ToolChoice::Named("get".into())), "", seed);
            assert_valid_calls(&message);
            assert!(matches!(&message.tool_calls[..], [call] if call.name == "get"), "{name}");
        }
    }
}

fn a_schema_with_tools_allows_either(origin: Origin) {
    for (_, template) in origin.templates(&[CHATML, QWEN]) {
        let mut options = options(ToolChoice::Auto);
        (options.schema, options.reasoning) = (Some(json!({"type": "string"})), Some(false));
        assert_valid_calls(&answer(&template, &options, "<tool_call>", 0).0);
        let text = "\"<tool_call><function=get>{\"";
        assert_eq!(answer(&template, &options, text, 0).0.content, text);
    }
}

fn a_schema_with_tools_allows_either_after_a_header_or_a_blank_line(origin: Origin) {
    for (name, open, header) in [
        (INKLING, "get<|content_invoke_tool_json|>", "<|content_text|>"),
        (DEEPSEEK, &dsml(DEEPSEEK, "\n\n<@calls>\n"), ""),
        (GLM, "<tool_call>", ""),
    ] {
        let (template, mut options) = (origin.template(name), options(ToolChoice::Auto));
        (options.schema, options.reasoning) = (Some(json!({"type": "string"})), Some(false));
        assert_valid_calls(&answer(&template, &options, open, 0).0);
        let text = "\"<tool_call>get</tool_call>\"";
        assert_eq!(answer(&template, &options, &format!("{header}{text}"), 0).0.content, text);
    }
}

#[test]
fn a_forbidden_call_lacks_its_control_token() {
    let mut options = options(ToolChoice::None);
    options.reasoning = Some(false);
    for (name, token) in [(INKLING, "<|content_invoke_tool_json|>"), (DEEPSEEK, "｜DSML｜")] {
        let (mut reply, mut logits) = (reply(own(name), &options), vec![0.0; TAGGED.len()]);
        while logits.iter().all(|&logit| logit == 0.0) {
            let drawn = reply.draw(&TAGGED, &mut logits, &mut |_| 0).unwrap().unwrap();
            assert!(reply.push(&TAGGED, drawn).is_ok() && reply.offset() < 100, "{name}");
        }
        assert_eq!(logits[TAGGED.token(token).unwrap() as usize], f32::NEG_INFINITY, "{name}");
    }
}

#[test]
fn a_small_model_is_guided_once_it_opens_a_call_and_cannot_open_a_forbidden_one() {
    for (name, open) in
        [(CHATML, "<tool_call>"), (GRANITE, "<|tool_call|>"), (GRANITE, "<tool_call>")]
    {
        let template = Origin::Own.template(name);
        assert_valid_calls(&answer(&template, &options(ToolChoice::Auto), open, 0).0);
        let (message, _) = answer(&template, &options(ToolChoice::None), open, 0);
        assert!(message.tool_calls.is_empty() && !message.content.contains(open), "{message:?}");
        let [auto, none] = [ToolChoice::Auto, ToolChoice::None]
            .map(|choice| template.render(&[user("")], &options(choice)).unwrap());
        assert_eq!(auto, none);
    }
}

#[test]
fn a_strict_tool_holds_a_call_that_the_model_opens_by_itself() {
    let mut options = options(ToolChoice::Auto);
    (options.reasoning, options.reasoning_budget) = (Some(false), None);
    (options.single_call, options.tools[0].strict) = (true, true);
    for (name, open) in [
        (QWEN, "<tool_call>"),
        (HERMES, "<tool_call>"),
        (GEMMA, "<|tool_call>"),
        (HARMONY, "<|channel|>commentary to=functions.get json<|message|>"),
        (INKLING, "get<|content_invoke_tool_json|>"),
        (GLM, "<tool_call>"),
        (DEEPSEEK, &dsml(DEEPSEEK, "\n\n<@calls>\n")),
    ] {
        for seed in 0..4 {
            assert_valid_calls(&answer(&Origin::Own.template(name), &options, open, seed).0);
        }
    }
}

fn an_odd_tool_schema_never_fails_a_request(origin: Origin) {
    let wide = |count| -> serde_json::Map<_, _> {
        (0..count).map(|n| (format!("{n}"), json!({"type": "null"}))).collect()
    };
    let link = |n: usize| json!({"type": "array", "items": {"$ref": format!("#/$defs/{n}")}});
    let chain: serde_json::Map<_, _> = (0..120).map(|n| (n.to_string(), link(n + 1))).collect();
    for parameters in [
        json!(true),
        json!({"type": "object"}),
        json!({"$ref": "#"}),
        json!({"properties": {"a": true, "b": {"$ref": "#"}}, "required": ["a"]}),
        json!({"properties": {"a": {"$ref": "#/nowhere"}, "b": {"type": "string", "pattern": "(?=a)"}}}),
        json!({"properties": {"a": {"type": "integer", "minimum": 2, "maximum": 1}}, "required": ["a"]}),
        json!({"properties": wide(40)}),
        json!({"properties": {"a": link(0)}, "$defs": chain}),
        json!({"properties": wide(590)}),
        json!({"properties": wide(5000)}),
    ] {
        for (name, template) in origin.templates(&[QWEN, GEMMA, CHATML, GLM, DEEPSEEK]) {
            let mut options = options(ToolChoice::Named("f".into()));
            options.tools = vec![Tool::new("f", parameters.clone())];
            let (message, _) = answer(&template, &options, "", 1);
            assert_eq!(message.tool_calls.len(), 1, "{name} {message:?}");
        }
    }
}

#[test]
fn an_answers_schema_is_enforced_or_refused() {
    let template = &Origin::Own.template(CHATML);
    let mut options = ChatOptions::default();
    for schema in [json!(true), json!({"type": "object"}), json!({"type": "integer"})] {
        options.schema = Some(schema);
        let text = answer(template, &options, "", 2).0.content;
        assert!(serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok(), "{text}");
    }
    options.schema = Some(json!({"type": "array", "items": false}));
    assert!(
        answer(template, &options, &format!("[{}", "\t\n".repeat(200)), 0).0.content.len() < 80
    );
    for schema in [
        json!(false),
        json!({"$ref": "#"}),
        json!({"$ref": "other.json"}),
        json!({"type": "integer", "minimum": 2, "maximum": 1}),
    ] {
        options.schema = Some(schema.clone());
        let prompt = template.prompt(&TAGGED, &[user("")], &options, NO_LIMIT);
        let checked = prompt.and_then(|prompt| prompt.turn.check(&GRAMMARS, &TAGGED));
        assert!(matches!(checked, Err(Error::Schema(_))), "{schema}");
    }
}

fn a_budget_closes_the_reasoning_and_the_answer_goes_on(origin: Origin) {
    for (name, template) in
        origin.templates(&[QWEN, HERMES, GEMMA, HARMONY, INKLING, GLM, DEEPSEEK])
    {
        let mut options = ChatOptions::default();
        let open = match name {
            QWEN | GLM | DEEPSEEK => "",
            INKLING => "<|content_thinking|>",
            HERMES => "<think>\n",
            GEMMA => "<|channel>thought\n",
            _ => "<|channel|>analysis<|message|>",
        };
        let script = format!("{open}{}<|im_end|>", "\u{1f999}".repeat(400));
        for (budget, effort, tokens) in [(Some(10), None, 10), (None, Some(Effort::Low), 1024)] {
            (options.reasoning_budget, options.effort) = (budget, effort);
            let (message, reasoning_tokens) = answer(&template, &options, &script, 0);
            let has_own_switch = template.source().contains("reasoning_effort") && effort.is_some();
            assert_eq!((tokens..tokens + 6).contains(&reasoning_tokens), !has_own_switch, "{name}");
            assert_eq!(
                (message.reasoning.unwrap() + &message.content),
                "\u{1f999}".repeat(400),
                "{name}"
            );
        }
        options.reasoning = Some(false);
        let (message, _) = answer(&template, &options, &format!("{open}Yes<|im_end|>"), 0);
        assert_eq!((message.reasoning, message.content.as_str()), (None, "Yes"), "{name}");
    }
}

for_each_origin!(
    a_schema_holds_the_text_after_the_reasoning,
    a_forced_call_has_a_valid_name_and_arguments,
    a_schema_with_tools_allows_either,
    a_schema_with_tools_allows_either_after_a_header_or_a_blank_line,
    an_odd_tool_schema_never_fails_a_request,
    a_budget_closes_the_reasoning_and_the_answer_goes_on,
);
