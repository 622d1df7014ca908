use std::ops::ControlFlow;

use spillway_engine::{Answer, Backend, ErrorKind, Event, FinishReason, Prompt, Sampling};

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
