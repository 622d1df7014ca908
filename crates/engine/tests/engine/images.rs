//! Tiny models with vision towers, against transformers and against themselves.

use std::fs;
use std::ops::ControlFlow;
use std::path::PathBuf;

use serde_json::Value;
use spillway_engine::{
    Backend, ChatOptions, Drafts, ErrorKind, Event, FinishReason, Fix, Image, Message, Model,
    Options, Prompt, Role, Sampling, Session, Setting, Size, StateOptions, TokenId, VisionOptions,
};

use crate::context_drafts::LONGEST;
use crate::conversation::fingerprint;
use crate::drafts::{narrow, with_drafts};
use crate::fixtures::{bits, go_on, load};

const FAMILIES: [&str; 3] = ["qwen35", "qwen4", "gemma4"];
/// As for text, where 16-bit keys and values cost up to 0.004.
const LARGEST_ERROR: f32 = 0.01;

fn fixture(name: &str) -> PathBuf {
    crate::fixtures::path("../images").join(name)
}

fn image(name: &str) -> Image {
    Image::new(fs::read(fixture(name)).unwrap()).unwrap()
}

fn open_with(path: &str, mmproj: Option<&str>, image_tokens: usize) -> Model {
    let mut vision = VisionOptions::default();
    (vision.mmproj, vision.image_tokens) = (mmproj.map(fixture), Some(image_tokens));
    Model::open_with(fixture(path), &vision).unwrap()
}

fn open(family: &str) -> Model {
    open_with(&format!("{family}/hf"), None, 70)
}

fn options(backend: Backend) -> Options {
    let mut options = crate::fixtures::options(backend);
    options.context = Some(640);
    options
}

fn question(image: &Image, text: &str) -> Message {
    let mut message = Message::new(Role::User, "");
    message.push_image(image.clone());
    message.content.push_str(text);
    message
}

fn prompt(model: &Model, messages: &[Message]) -> Prompt {
    model.chat_prompt(messages, &ChatOptions::default()).unwrap()
}

/// A model that sees, and a question about an image.
#[cfg(feature = "gpu")]
pub fn example() -> (Model, Prompt) {
    let model = open("gemma4");
    let prompt = prompt(&model, &[question(&image("files/wide.png"), "Well?")]);
    (model, prompt)
}

fn messages(case: &Value) -> Vec<Message> {
    let message = |json: &Value| {
        let mut message = Message::new(serde_json::from_value(json["role"].clone()).unwrap(), "");
        for part in json["content"].as_array().unwrap() {
            match part["path"].as_str() {
                Some(path) => message.push_image(image(path)),
                None => message.content.push_str(part["text"].as_str().unwrap()),
            }
        }
        message
    };
    case["messages"].as_array().unwrap().iter().map(message).collect()
}

fn cases(family: &str) -> Value {
    serde_json::from_slice(&fs::read(fixture(&format!("{family}/cases.json"))).unwrap()).unwrap()
}

/// An answer of four times the same letter, with the log probability that the model gave each.
fn forced(model: &Model) -> Sampling {
    let mut sampling = model.sampling();
    sampling.logit_bias = vec![(*model.tokenize("x").unwrap().last().unwrap(), 100.0)];
    (sampling.max_tokens, sampling.logprobs, sampling.seed) = (Some(4), Some(0), Some(0));
    sampling
}

/// Those, and the tokens that were cached.
fn ask(session: &mut Session, messages: &[Message]) -> (Vec<f32>, usize) {
    let model = session.model().clone();
    let answer = session.generate(&prompt(&model, messages), &forced(&model), go_on).unwrap();
    (answer.logprobs.iter().map(|each| each.logprob).collect(), answer.stats.cached_tokens)
}

#[track_caller]
fn assert_near(found: &[f32], expected: &Value, name: &str) {
    let expected: Vec<f32> = serde_json::from_value(expected.clone()).unwrap();
    assert_eq!(found.len(), expected.len(), "{name}");
    let error = found.iter().zip(expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp);
    assert!(error.unwrap() < LARGEST_ERROR, "{name} is off by {error:?}");
}

fn assert_matches_transformers(model: &Model, family: &str, backend: Backend) {
    let mut session = load(model, &options(backend));
    for case in cases(family)["conversations"].as_array().unwrap() {
        let (messages, placeholder) = (messages(case), case["placeholder"].as_u64().unwrap());
        let prompt = prompt(model, &messages);
        let plain = |&token: &TokenId| if token >> 31 == 1 { placeholder } else { token.into() };
        assert_eq!(Value::from_iter(prompt.tokens().iter().map(plain)), case["tokens"]);
        assert_near(&ask(&mut session, &messages).0, &case["forced_logprobs"], family);
        assert_near(session.next_logits(&prompt).unwrap(), &case["logits"], family);
    }
}

pub fn images_give_the_logits_of_transformers(backend: Backend) {
    for family in FAMILIES {
        assert_matches_transformers(&open(family), family, backend);
    }
}

#[test]
fn a_tower_is_the_same_in_every_format() {
    for (family, path, tower) in [
        ("qwen35", "qwen35/hf", Some("qwen35/mlx-tower")),
        ("qwen35", "qwen35/bf16.gguf", None),
        ("gemma4", "gemma4/bf16.gguf", None),
        ("qwen4", "qwen4/mlx-vlm", None),
        ("qwen35", "../ollama/manifests/localhost/library/qwen35/images", None),
        // Ollama takes this tiny model's tokenizer for one of Gemma's kind, so only its tower is of use.
        ("gemma4", "gemma4/hf", Some("../ollama/manifests/localhost/library/gemma4/images")),
    ] {
        assert_matches_transformers(&open_with(path, tower, 70), family, Backend::Cpu);
    }
}

/// The smallest budget for the prompt, as the refusal of a smaller one names it.
fn tight(mut options: Options, model: &Model, prompt: &Prompt) -> Options {
    options.threads = Some(1);
    options.memory = Some(Size::Bytes(model.plan(&options).unwrap().minimum_memory_bytes()));
    let error = load(model, &options).next_logits(prompt).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Budget);
    let [Fix::Set(Setting::Memory, budget), ..] = error.fixes() else { panic!("{error}") };
    options.memory = Some(budget.parse().unwrap());
    options
}

#[test]
fn images_do_not_depend_on_the_budget_or_the_threads() {
    // Gemma's image has more tokens than a block, and than the window.
    for (family, tokens) in [("qwen35", 70), ("qwen4", 70), ("gemma4", 280)] {
        let model = open_with(&format!("{family}/hf"), None, tokens);
        let before = Message::new(Role::System, "Some words before it. ".repeat(4));
        let prompt = prompt(&model, &[before, question(&image("files/wide.png"), "And after.")]);
        let [tight, roomy] = [tight(options(Backend::Cpu), &model, &prompt), options(Backend::Cpu)]
            .map(|options| bits(load(&model, &options).next_logits(&prompt).unwrap()));
        assert_eq!(tight, roomy, "{family}");
    }
}

#[test]
fn an_image_is_read_once_for_follow_ups_edits_and_restarts() {
    let (wide, other) = (image("files/alpha.png"), image("files/grey.png"));
    for family in FAMILIES {
        let (model, folder) = (open(family), tempfile::tempdir().unwrap());
        let mut saving = options(Backend::Cpu);
        saving.state = Some(StateOptions::new(folder.path()));
        let first = [question(&wide, "What is it?")];
        let later = [Message::new(Role::Assistant, "A wave."), Message::new(Role::User, "Why?")];
        let image_end = prompt(&model, &first).tokens().iter().rposition(|t| t >> 31 == 1).unwrap();

        let mut session = load(&model, &saving);
        ask(&mut session, &first);
        let mut restarted = load(&model, &saving);
        for (is_restarted, messages, is_cached) in [
            (false, &[&first[..], &later].concat(), true),
            (false, &vec![question(&wide, "Describe it.")], true),
            (true, &vec![question(&wide, "Name it.")], true),
            (false, &vec![question(&other, "What is it?")], false),
        ] {
            let used = if is_restarted { &mut restarted } else { &mut session };
            let (found, cached) = ask(used, messages);
            let (fresh, _) = ask(&mut load(&model, &options(Backend::Cpu)), messages);
            assert_eq!((bits(&found), cached > image_end), (bits(&fresh), is_cached), "{family}");
        }
    }
}

#[test]
fn answers_about_different_images_share_a_batch_or_wait_for_room() {
    for model in FAMILIES.map(open) {
        let prompts = ["files/wide.png", "files/tall.png", "files/grey.jpg"]
            .map(|file| prompt(&model, &[question(&image(file), "Well?")]));
        let mut options = options(Backend::Cpu);
        options.parallel = Some(3);
        crate::service::check_together(
            &model,
            &tight(options.clone(), &model, &prompts[0]),
            &prompts[..2],
            5,
        );
        crate::service::check_together(&model, &options, &prompts, 5);
    }
}

#[test]
fn drafts_change_no_answer_about_an_image() {
    // The text model that has a draft head, with the tokenizer and the tower of the one that sees.
    let (folder, drafting) = (tempfile::tempdir().unwrap(), fixture("../models/qwen35/hf-drafts"));
    for file in fs::read_dir(&drafting).unwrap() {
        let name = file.unwrap().file_name();
        let is_model = name == "config.json" || name == "model.safetensors";
        let source = if is_model { drafting.clone() } else { fixture("qwen35/hf") };
        fs::copy(source.join(&name), folder.path().join(name)).unwrap();
    }
    let model = open_with(folder.path().to_str().unwrap(), Some("qwen35/mlx-tower"), 70);
    let answer = |file, drafts| {
        let mut session = load(&model, &with_drafts(Backend::Cpu, Drafts::Fixed(drafts)));
        let prompt = prompt(&model, &[question(&image(file), "Well?")]);
        session.generate(&prompt, &narrow(&model, 30), go_on).unwrap()
    };
    let [plain, drafted] = [0, 3].map(|drafts| answer("files/wide.png", drafts));
    assert_eq!(fingerprint(&drafted), fingerprint(&plain));
    assert!((1..drafted.stats.drafted_tokens).contains(&drafted.stats.accepted_drafts));
    assert_ne!(fingerprint(&drafted), fingerprint(&answer("files/tall.png", 3)));
}

#[test]
fn drafts_from_the_context_end_where_an_image_begins() {
    for model in FAMILIES.map(open) {
        let prompt = prompt(&model, &[question(&image("files/wide.png"), "Well?")]);
        // The answer keeps saying the token that opens the image, or the one before that.
        let is_text = |&token: &TokenId| (token as usize) < model.vocabulary_size();
        let start = prompt.tokens().iter().position(|token| !is_text(token)).unwrap();
        let mut sampling = narrow(&model, 20);
        sampling.logit_bias =
            Vec::from_iter([1, 2].map(|back| (prompt.tokens()[start - back], 30.0)));
        let [plain, drafted] = [Drafts::Fixed(0), LONGEST].map(|drafts| {
            let mut session = load(&model, &with_drafts(Backend::Cpu, drafts));
            session.generate(&prompt, &sampling, go_on).unwrap()
        });
        assert_eq!(fingerprint(&drafted), fingerprint(&plain));
        assert!(drafted.stats.accepted_drafts > 0, "{:?}", drafted.stats);
    }
}

#[test]
fn stopping_in_the_tower_leaves_no_trace() {
    let (model, messages) = (open("qwen35"), [question(&image("files/wide.png"), "Well?")]);
    let mut session = load(&model, &options(Backend::Cpu));
    let mut events = 0;
    let stop = |event: Event| {
        assert!(matches!(event, Event::Prefill { done_tokens: 0, .. }));
        events += 1;
        ControlFlow::Break(())
    };
    let answer = session.generate(&prompt(&model, &messages), &forced(&model), stop).unwrap();
    assert_eq!((answer.finish_reason, events), (FinishReason::Cancelled, 1));
    let fresh = ask(&mut load(&model, &options(Backend::Cpu)), &messages);
    assert_eq!(ask(&mut session, &messages), fresh);
}

#[test]
fn images_that_cannot_be_read_are_refused_with_the_fix() {
    let asked = [question(&image("files/tall.png"), "")];
    let refusal = |model: &Model, messages: &[Message]| {
        model.chat_prompt(messages, &ChatOptions::default()).unwrap_err().to_string()
    };
    assert!(refusal(&crate::fixtures::open("qwen3/hf"), &asked).contains("reads no images"));
    assert!(refusal(&crate::fixtures::open("qwen35/q8_0.gguf"), &asked).contains("::mmproj"));
    let (model, mut instruction) = (open("qwen35"), asked.clone());
    instruction[0].role = Role::System;
    assert!(refusal(&model, &instruction).contains("only a user or a tool"));

    let mut foreign = VisionOptions::default();
    foreign.mmproj = Some(fixture("gemma4/mmproj.gguf"));
    let error = Model::open_with(fixture("qwen35/bf16.gguf"), &foreign).err().unwrap();
    assert!(error.to_string().contains("of another model"), "{error}");

    // Ids alone are no image, and neither is one that another tower placed.
    let mut session = load(&model, &options(Backend::Cpu));
    let ids = Prompt::from_tokens(prompt(&model, &asked).tokens().into());
    for prompt in [ids, prompt(&open_with("qwen35/bf16.gguf", None, 70), &asked)] {
        assert_eq!(session.next_logits(&prompt).unwrap_err().kind(), ErrorKind::Request);
    }
}

#[test]
fn text_that_spells_a_placeholder_stays_text() {
    let (model, wide) = (open("qwen35"), image("files/wide.png"));
    let tokens = |text| prompt(&model, &[question(&wide, text)]).tokens().len();
    assert!((5..20).contains(&(tokens("<|image_pad|>") - tokens(""))));
}
