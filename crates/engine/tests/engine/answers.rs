use std::ops::ControlFlow;

use serde_json::json;
use spillway_engine::{
    Answer, Backend, ChatOptions, ErrorKind, Event, FinishReason, Message, Prompt, Role, Sampling,
    Tool, ToolChoice,
};

use crate::fixtures::*;

fn answer(
    prompt_tokens: usize,
    set: impl FnOnce(&mut Sampling),
    on_event: impl FnMut(Event) -> ControlFlow<()>,
) -> Answer {
    let model = open(HYBRID);
    let mut sampling = model.sampling();
    sampling.seed = Some(1);
    set(&mut sampling);
    let prompt = Prompt::from_tokens(random_tokens(prompt_tokens));
    load(&model, &options(Backend::Cpu)).generate(&prompt, &sampling, on_event).unwrap()
}

#[test]
fn the_seed_decides_the_answer_and_the_events_spell_it() {
    let (mut tokens, mut text) = (Vec::new(), String::new());
    let first = answer(
        10,
        |sampling| sampling.max_tokens = Some(20),
        |event| {
            match event {
                Event::Token(token) => tokens.push(token),
                Event::Text(piece) => text.push_str(piece),
                _ => {}
            }
            ControlFlow::Continue(())
        },
    );
    assert_eq!((&first.tokens, &first.text), (&tokens, &text));
    let again = |seed| {
        answer(10, |sampling| (sampling.max_tokens, sampling.seed) = (Some(20), Some(seed)), go_on)
    };
    assert_eq!(again(1).tokens, first.tokens);
    assert_ne!(again(2).tokens, first.tokens);
}

#[test]
fn an_answer_ends_at_a_stop_token_the_limit_the_context_or_a_break() {
    let ending = |answer: Answer| (answer.finish_reason, answer.tokens.len());
    assert_eq!(
        ending(answer(5, |sampling| sampling.max_tokens = Some(2), go_on)),
        (FinishReason::Length, 2)
    );
    assert_eq!(
        ending(answer(397, |sampling| sampling.max_tokens = Some(99), go_on)),
        (FinishReason::Length, 3)
    );
    let stop = |event: Event| {
        if matches!(event, Event::Token(_)) { ControlFlow::Break(()) } else { go_on(event) }
    };
    assert_eq!(ending(answer(5, |_| {}, stop)), (FinishReason::Cancelled, 1));
    // With every used token ruled out, a stop token must come within the vocabulary's 304.
    let exhaust = |sampling: &mut Sampling| sampling.presence_penalty = 100.0;
    assert_eq!(answer(5, exhaust, go_on).finish_reason, FinishReason::Stop);
}

#[test]
fn a_limit_of_no_tokens_or_one_is_kept() {
    for limit in [0, 1] {
        let answer = answer(5, |sampling| sampling.max_tokens = Some(limit), go_on);
        assert_eq!((answer.finish_reason, answer.tokens.len()), (FinishReason::Length, limit));
    }
}

/// Makes the answer a random series of these letters, one a token.
fn letters(sampling: &mut Sampling) {
    let model = open(HYBRID);
    let bias = |letter| (model.tokenize(letter).unwrap()[0], 100.0);
    (sampling.logit_bias, sampling.temperature) = (["a", "b", "c"].map(bias).into(), 5.0);
    (sampling.max_tokens, sampling.logprobs) = (Some(40), Some(2));
}

#[test]
fn no_part_of_a_stop_string_is_sent() {
    let whole = answer(5, letters, go_on).text;
    assert!(whole.len() == 40 && whole.chars().all(|letter| "abc".contains(letter)), "{whole}");
    for stop in [&whole[..1], &whole[20..26], &format!("{}!", &whole[37..])] {
        let (mut sent, mut logprobs) = (String::new(), Vec::new());
        let set = |sampling: &mut Sampling| {
            letters(sampling);
            sampling.stop = vec![String::new(), "ab!".into(), stop.into()];
        };
        let answer = answer(5, set, |event| {
            match event {
                Event::Text(piece) => sent.push_str(piece),
                Event::Logprobs(each) => logprobs.push(each.clone()),
                _ => {}
            }
            go_on(event)
        });
        let (found, expected) = (whole.contains(stop), whole.split(stop).next().unwrap());
        assert_eq!((sent.as_str(), answer.text.as_str()), (expected, expected));
        assert_eq!((logprobs.len(), &logprobs), (expected.len(), &answer.logprobs));
        assert_eq!(answer.stop_string.as_deref(), found.then_some(stop));
        assert_eq!(answer.finish_reason == FinishReason::Stop, found);
    }
}

#[test]
fn logprobs_are_those_of_the_models_own_logits() {
    let answer = answer(5, letters, go_on);
    let tokens = [random_tokens(5), answer.tokens].concat();
    let logits = all_logits(&mut load(&open(HYBRID), &options(Backend::Cpu)), &tokens);
    assert_eq!(answer.logprobs.len(), 40);
    for (found, row) in answer.logprobs.iter().zip(logits.chunks(304).skip(4)) {
        let total = row.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        let mut sorted = row.to_vec();
        sorted.sort_by(|a, b| b.total_cmp(a));
        let likeliest: Vec<_> =
            found.alternatives.iter().map(|(token, _)| row[*token as usize]).collect();
        assert_eq!(likeliest, sorted[..2]);
        for (token, logprob) in [(found.token, found.logprob), found.alternatives[1]] {
            assert!((logprob - (row[token as usize] - total)).abs() < 1e-4);
        }
    }
}

#[test]
fn a_forced_call_is_reported_whole_with_an_id_that_the_seed_and_the_prompt_decide() {
    let (model, mut options, mut chat) =
        (open(HYBRID), options(Backend::Cpu), ChatOptions::default());
    (options.context, options.constraints) = (Some(1000), true);
    chat.tools =
        vec![Tool::new("f", json!({"properties": {"a": {"const": "é"}}, "required": ["a"]}))];
    chat.tool_choice = ToolChoice::Named("f".into());
    let mut session = load(&model, &options);
    let mut ask = |messages: &[Message], max_tokens| {
        let (mut sampling, mut calls) = (model.sampling(), Vec::new());
        (sampling.seed, sampling.max_tokens) = (Some(1), max_tokens);
        let answer =
            session.generate(&model.chat_prompt(messages, &chat).unwrap(), &sampling, |event| {
                if let Event::ToolCall(call) = event {
                    calls.push(call.clone());
                }
                go_on(event)
            });
        answer
            .inspect(|answer| assert_eq!((&answer.tool_calls, &*answer.text), (&calls, "")))
            .unwrap()
    };
    let question = [Message::new(Role::User, "Well?")];
    let first = ask(&question, None);
    assert_eq!(first.finish_reason, FinishReason::ToolCalls);
    assert_eq!(first.tool_calls[0].arguments, json!({"a": "é"}));
    assert_eq!(ask(&question, Some(first.tokens.len())).tool_calls, first.tool_calls);
    let cut = ask(&question, Some(first.tokens.len() - 1));
    assert_eq!((cut.finish_reason, cut.tool_calls.len()), (FinishReason::Length, 0));
    let next = ask(&[question[0].clone(), first.message(), Message::new(Role::Tool, "1")], None);
    assert_ne!(next.tool_calls[0].id, first.tool_calls[0].id);
}

#[test]
fn settings_and_texts_beyond_their_limits_are_refused() {
    let model = open(PLAIN);
    let mut session = load(&model, &options(Backend::Cpu));
    let changes: [fn(&mut Sampling); 6] = [
        |sampling| sampling.stop = vec!["a".into(); 65],
        |sampling| sampling.stop = vec!["a".repeat(1025)],
        |sampling| sampling.logprobs = Some(21),
        |sampling| sampling.logit_bias = vec![(1, 1.0); 1025],
        |sampling| sampling.logit_bias = vec![(1, f32::NAN)],
        |sampling| sampling.logit_bias = vec![(304, 1.0)],
    ];
    for change in changes {
        let mut sampling = model.sampling();
        change(&mut sampling);
        let refused = session.generate(&Prompt::from_tokens(vec![1]), &sampling, go_on);
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::Request);
    }
    let text = "a".repeat(2 << 20);
    let chat = model.chat_prompt(&[Message::new(Role::User, &text)], &ChatOptions::default());
    for refused in [chat, model.raw_prompt(&text)] {
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::Context);
    }
}

#[test]
fn sampling_defaults_come_from_the_models_files() {
    let config = std::fs::read(path("qwen35/hf/generation_config.json")).unwrap();
    let config: serde_json::Value = serde_json::from_slice(&config).unwrap();
    for sampling in ["qwen35/hf", HYBRID].map(|name| open(name).sampling()) {
        assert_eq!(sampling.temperature, config["temperature"].as_f64().unwrap() as f32);
        assert_eq!(sampling.top_p, config["top_p"].as_f64().unwrap() as f32);
        assert_eq!(sampling.top_k, config["top_k"]);
    }
}

#[test]
fn a_prompt_that_cannot_be_read_is_refused() {
    let mut session = load(&open(PLAIN), &options(Backend::Cpu));
    for (tokens, kind) in [
        (vec![], ErrorKind::Request),
        (vec![304], ErrorKind::Request),
        (vec![1; 401], ErrorKind::Context),
    ] {
        assert_eq!(session.next_logits(&Prompt::from_tokens(tokens)).unwrap_err().kind(), kind);
    }
}

#[test]
fn decoding_does_not_call_the_allocator() {
    for model in [HYBRID, PLAIN].map(open) {
        let (mut session, tokens) =
            (load(&model, &tight_options(&model, Backend::Cpu)), random_tokens(300));
        let prompts: Vec<_> =
            (100..300).map(|length| Prompt::from_tokens(tokens[..length].into())).collect();
        session.next_logits(&prompts[0]).unwrap();
        let counted = allocation_counter::measure(|| {
            prompts[1..].iter().for_each(|prompt| _ = session.next_logits(prompt).unwrap());
        });
        assert_eq!(counted.count_total, 0);
    }
}
