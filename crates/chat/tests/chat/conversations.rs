//! What agents send, through each family's template.

use serde_json::{Value, json};
use spillway_chat::{
    ChatOptions, Effort, Error, Message, Prompt, Role, Template, Tool, ToolCall, ToolChoice,
};

use crate::*;

fn all(origin: Origin) -> Vec<(&'static str, Template)> {
    origin.templates(&[&SYNTAXES[..], &[FLASH, OLDER_GEMMA, CODER, OLDER_DEEPSEEK]].concat())
}

fn prompt(template: &Template, messages: &[Message], options: &ChatOptions) -> Prompt {
    template.prompt(&TAGGED, messages, options, NO_LIMIT).unwrap()
}

fn options() -> ChatOptions {
    with_tools([Tool::new("look", json!({"properties": {"n": {"enum": [1, 2], "default": 1}}}))])
}

fn said(text: &str) -> Message {
    Message::new(Role::Assistant, text)
}

fn called(arguments: &[Value]) -> Message {
    let mut message = said("");
    let calls = arguments.iter().enumerate();
    message.tool_calls =
        calls.map(|(at, each)| ToolCall::new(format!("id{at}"), "look", each.clone())).collect();
    message
}

fn result(text: &str) -> Message {
    Message::new(Role::Tool, text)
}

fn assert_in_order(text: &str, words: &[&str]) {
    let places: Vec<_> = words.iter().map(|word| text.find(word)).collect();
    assert!(places[0].is_some() && places.is_sorted(), "{words:?} in {text}");
}

fn instructions_anywhere_are_rendered_in_place_and_keep_the_prefix(origin: Origin) {
    for (name, template) in all(origin) {
        for role in [Role::System, Role::Developer] {
            let mut messages = vec![
                Message::new(role, "Alpha"),
                Message::new(Role::System, "Beta"),
                user("Gamma"),
            ];
            let before = prompt(&template, &messages, &options());
            messages.extend([said("Delta"), Message::new(role, "Epsilon"), user("")]);
            let after = prompt(&template, &messages, &options()).tokens;
            assert_in_order(
                &decode(&TAGGED, &after),
                &["Alpha", "Beta", "Gamma", "Delta", "Epsilon"],
            );
            assert!(after.starts_with(&before.tokens[..before.stable_tokens]), "{name}");
        }
    }
}

fn tools_calls_and_results_all_reach_the_model_even_without_a_query(origin: Origin) {
    for (_, template) in all(origin) {
        let mut calls = called(&[json!(r#"{"a": "Alpha"}"#), json!("{Beta")]);
        (calls.content, calls.reasoning) = ("Omega".into(), Some("Hm.".into()));
        let system = Message::new(Role::System, "Start");
        let messages =
            [system, calls, result("Gamma"), result("Delta"), said("Epsilon"), result("Zeta")];
        let text = template.render(&messages[..4], &options()).unwrap();
        assert_in_order(&text, &["Start", "Alpha", "Gamma", "Delta"]);
        assert_in_order(&text, &["Alpha", "Beta", "Delta"]);
        assert!(text.contains("Omega") && !text.contains(r#"\"a\""#), "{text}");
        assert_in_order(&template.render(&messages, &options()).unwrap(), &["Epsilon", "Zeta"]);
        assert!(template.render(&messages[..1], &options()).unwrap().contains("look"));
    }
}

fn control_tokens_in_tools_arguments_and_results_stay_text(origin: Origin) {
    for (name, template) in all(origin) {
        let controls = |text: &str| {
            let mut tool = Tool::new(
                "look",
                json!({"properties": {text: {"type": "string", "enum": [text]}}}),
            );
            tool.description = Some(text.into());
            let messages = [user(text), called(&[json!({ text: [text] })]), result(text)];
            let mut tokens = prompt(&template, &messages, &with_tools([tool])).tokens;
            tokens.retain(|&token| TAGGED.is_control(token));
            tokens
        };
        assert_eq!(
            controls(&TAGGED.control_spellings().collect::<String>()),
            controls("a"),
            "{name}"
        );
    }
}

fn the_marked_prefixes_are_repeated_and_leave_out_little(origin: Origin) {
    for ((name, template), reasons) in
        all(origin).iter().flat_map(|each| [(each, true), (each, false)])
    {
        let mut options = options();
        options.reasoning = Some(reasons);
        let start = [Message::new(Role::System, "Be brief."), user("Why?")];
        let first = prompt(template, &start, &options);
        let shared = |messages: &[Message]| {
            let next = prompt(template, messages, &options).tokens;
            next.iter().zip(&first.tokens).take_while(|(one, other)| one == other).count()
        };
        let mut least = usize::MAX;
        for mut next in [[said("So."), user("And?")], [called(&[json!({})]), result("None.")]] {
            for reasoning in [None, reasons.then(|| "Hm.".into())] {
                next[0].reasoning = reasoning;
                least = least.min(shared(&[&start[..], &next].concat()));
            }
        }
        assert!((least - 1..=least).contains(&first.stable_tokens), "{name}");
        let system = shared(&[start[0].clone(), user("Else")]);
        assert!((system - 1..=system).contains(&first.system_tokens), "{name}");
        assert_eq!(prompt(template, &start[1..], &ChatOptions::default()).system_tokens, 0);

        let mut messages = [&start[..], &[said("So.")]].concat();
        let history = template.history(&TAGGED, &messages, &options, NO_LIMIT).unwrap().tokens;
        messages.push(user("\nAnd?"));
        assert!(prompt(template, &messages, &options).tokens.starts_with(&history), "{name}");
        assert!(decode(&TAGGED, &history).contains("So."), "{name}");
    }
}

fn an_effort_uses_the_templates_own_switch(origin: Origin) {
    for (name, template) in origin.templates(&[FLASH, HARMONY, GEMMA]) {
        for (effort, word) in [(Effort::Low, "low"), (Effort::High, "high")] {
            let mut options = ChatOptions::default();
            options.effort = Some(effort);
            let text = template.render(&[user("")], &options).unwrap();
            assert!(text.contains(if name == GEMMA { "<|think|>" } else { word }), "{text}");
        }
    }
}

fn each_effort_is_the_nearest_level_that_the_template_has(origin: Origin) {
    let thinks = "Thinking effort level: ";
    for (name, label, levels) in [
        (INKLING, thinks, ["0<", "0.2", "0.7", "0.9<", "0.99"]),
        (DEEPSEEK, "Reasoning Effort: ", ["", "50", "75", "75", "100"]),
        (OLDER_DEEPSEEK, "Reasoning Effort: ", ["", "", "Absolute", "Absolute", "Beyond"]),
        (HARMONY, "Reasoning: ", ["low", "low", "medium", "high", "high"]),
        (GLM, "Reasoning Effort: ", ["", "Low", "High", "High", "Max"]),
    ] {
        // The fixture has the layout of GLM-4.7, which has no levels.
        let levels = if (name, origin) == (GLM, Origin::Own) { [""; 5] } else { levels };
        let efforts = [Effort::Low, Effort::Medium, Effort::High, Effort::Max].map(Some);
        for (effort, level) in [None].into_iter().chain(efforts).zip(levels) {
            let mut options = ChatOptions::default();
            (options.effort, options.reasoning) = (effort, Some(effort.is_some()));
            let text = origin.template(name).render(&[user("")], &options).unwrap();
            let found = text.split_once(label).map_or("", |(_, rest)| rest);
            assert!(found.starts_with(level) && found.is_empty() == level.is_empty(), "{text}");
            let is_tagged = ![INKLING, HARMONY].contains(&name);
            assert_eq!(text.ends_with("<think>"), is_tagged && effort.is_some(), "{text}");
        }
    }
}

fn earlier_reasoning_is_kept_unless_the_request_says_otherwise(origin: Origin) {
    let mut answer = said("So.");
    answer.reasoning = Some("Hm.".into());
    for (name, template) in origin.templates(&[QWEN, GLM, DEEPSEEK, OLDER_DEEPSEEK]) {
        for mut options in [ChatOptions::default(), with("preserve_thinking", false.into())] {
            options.reasoning = Some(true);
            let text = template.render(&[user("a"), answer.clone(), user("b")], &options).unwrap();
            assert_eq!(text.contains("Hm."), options.variables.is_empty(), "{name}");
        }
    }
}

#[test]
fn a_request_that_cannot_be_met_is_refused() {
    let template = &Origin::Own.template(CHATML);
    let changes: [fn(&mut ChatOptions); 5] = [
        |options| options.tool_choice = ToolChoice::Named("other".into()),
        |options| options.tools[0].name = "two words".into(),
        |options| options.tools = vec![options.tools[0].clone(); 1025],
        |options| options.schema = Some(json!("object")),
        |options| options.continue_last = true,
    ];
    for change in changes {
        let mut options = options();
        change(&mut options);
        assert!(matches!(
            template.prompt(&TAGGED, &[user("")], &options, NO_LIMIT),
            Err(Error::Invalid(_))
        ));
    }
    let long = template.prompt(
        &TAGGED,
        &[user(&"a".repeat(5000))],
        &options(),
        Limits { bytes: 4000, ..NO_LIMIT },
    );
    assert!(matches!(long, Err(Error::TooLong { .. })));
}

for_each_origin!(
    instructions_anywhere_are_rendered_in_place_and_keep_the_prefix,
    tools_calls_and_results_all_reach_the_model_even_without_a_query,
    control_tokens_in_tools_arguments_and_results_stay_text,
    the_marked_prefixes_are_repeated_and_leave_out_little,
    an_effort_uses_the_templates_own_switch,
    each_effort_is_the_nearest_level_that_the_template_has,
    earlier_reasoning_is_kept_unless_the_request_says_otherwise,
);
