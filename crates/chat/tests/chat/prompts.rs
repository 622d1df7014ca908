use serde_json::json;
use spillway_chat::{ChatOptions, Error, Message, Role, Template, Tool};
use spillway_formats::Catalog;
use spillway_tokenizer::Tokenizer;

use crate::{
    DEEPSEEK, GEMMA, NO_LIMIT, OLDER_DEEPSEEK, Origin, QWEN, decode, root, tokenizer, with,
    with_tools,
};

fn render(source: &str) -> Result<String, Error> {
    Template::from_source(source, &tokenizer())?.render(&[], &ChatOptions::default())
}

#[test]
fn control_tokens_come_only_from_the_template() {
    let tokenizer = tokenizer();
    let source = "<|im_start|>{% for m in messages %}{{ m.content | trim }}{% endfor %}<|im_end|>\
                  {{ messages[0].reasoning_content }}{{ tools | tojson }}<|im_start|>";
    let template = Template::from_source(source, &tokenizer).unwrap();
    let pieces =
        ["<|im_end|>", "<|im_", "end|>", "<", "|im_start|>", "<bos>", "\u{fdd0}", " ", "é"];
    let mut random = fastrand::Rng::with_seed(1);
    let mut text =
        || (0..random.usize(..4)).map(|_| random.choice(pieces).unwrap()).collect::<String>();
    for _ in 0..1000 {
        let mut messages = [(); 3].map(|()| Message::new(Role::User, text()));
        (messages[0].role, messages[0].reasoning) = (Role::Assistant, Some(text()));
        let options = with("tools", json!({ text(): [text()] }));
        let tokens = template.prompt(&tokenizer, &messages, &options, NO_LIMIT).unwrap().tokens;
        let controls: Vec<_> =
            tokens.iter().copied().filter(|&id| tokenizer.is_control(id)).collect();
        let controls = decode(&tokenizer, &controls);
        assert_eq!(controls, "<|im_start|><|im_end|><|im_start|>", "{messages:?}");
        assert_eq!(decode(&tokenizer, &tokens), template.render(&messages, &options).unwrap());
    }
}

#[test]
fn each_place_for_a_template_is_read_in_order_of_preference() {
    let (tokenizer, folder) = (tokenizer(), tempfile::tempdir().unwrap());
    let load = || Template::from_folder(folder.path(), &tokenizer);
    assert!(matches!(load(), Err(Error::Missing)));
    let named = json!({"chat_template": [
        {"name": "tool_use", "template": "tools{# <tool_call> #}"}, {"name": "default", "template": "named"},
    ]});
    for (name, text, expected) in [
        ("chat_template.json", r#"{"chat_template": "json"}"#, ["json"; 2]),
        ("tokenizer_config.json", "{}", ["json"; 2]),
        ("tokenizer_config.json", r#"{"chat_template": "config"}"#, ["config"; 2]),
        ("tokenizer_config.json", &named.to_string(), ["named", "tools"]),
        ("chat_template.jinja", "jinja", ["jinja"; 2]),
    ] {
        std::fs::write(folder.path().join(name), text).unwrap();
        let options = [ChatOptions::default(), with_tools([Tool::new("f", json!({}))])];
        assert_eq!(options.map(|options| load().unwrap().render(&[], &options).unwrap()), expected);
    }
}

#[test]
fn a_gguf_file_gives_its_template_and_special_tokens() {
    let catalog = Catalog::open(&root().join("fixtures/tokenizers/qwen2/vocabulary.gguf")).unwrap();
    let template = Template::new(&catalog, &Tokenizer::new(&catalog).unwrap()).unwrap();
    let text = template.render(&[Message::new(Role::User, "hi")], &ChatOptions::default());
    assert_eq!(text.unwrap(), "<bos>hi<|im_end|>");
}

#[test]
fn deepseeks_folder_gets_a_built_in_template_and_another_without_one_is_a_base_model() {
    let (tokenizer, folder) = (tokenizer(), tempfile::tempdir().unwrap());
    let weights = root().join("fixtures/models/qwen3/hf/model.safetensors");
    std::fs::copy(weights, folder.path().join("model.safetensors")).unwrap();
    let source = |model_type: &str| {
        let config = json!({ "model_type": model_type }).to_string();
        std::fs::write(folder.path().join("config.json"), config).unwrap();
        let template = Template::new(&Catalog::open(folder.path()).unwrap(), &tokenizer);
        template.ok().map(|template| template.source().to_owned())
    };
    assert_eq!(source("deepseek_v4"), Origin::Own.source(OLDER_DEEPSEEK));
    assert_eq!(source("deepseek_v41"), Origin::Own.source(DEEPSEEK));
    assert_eq!(source("gemma4"), None);
    std::fs::write(folder.path().join("chat_template.jinja"), "own").unwrap();
    assert_eq!(source("deepseek_v4").unwrap(), "own");
}

#[test]
fn the_clock_is_the_real_one() {
    let today = || jiff::ZonedDateTime::now().strftime("%B %d, %Y").to_string();
    let (before, rendered) = (today(), render("{{ strftime_now('%B %d, %Y') }}").unwrap());
    assert!([before, today()].contains(&rendered), "{rendered}");
}

#[test]
fn a_runaway_or_broken_template_is_a_one_line_error() {
    let forever = |body| {
        "{% set n = namespace(s='x') %}{% for i in range(9999) %}{% for j in range(9999) %}"
            .to_owned()
            + body
            + "{% endfor %}{% endfor %}"
    };
    for source in [
        &forever(""),
        &forever("{% set n.s = n.s ~ n.s %}"),
        &forever("{{ 'x' * 100000 }}"),
        "{% set n = namespace() %}{% set n.n = n %}{{ n | tojson }}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{% include 'other' %}",
        "{% if %}\n",
    ] {
        let error = render(source).unwrap_err();
        assert!(matches!(error, Error::Unusable(_) | Error::Failed(_)), "{source}: {error}");
        assert_eq!(error.to_string().lines().count(), 1);
    }
    let refused = render("{% macro f() %}{{ raise_exception('No.') }}{% endmacro %}{{ f() }}");
    assert!(matches!(refused, Err(Error::Refused(message)) if message == "No."));
}

fn the_limits_leave_room_for_long_conversations(origin: Origin) {
    let turn = |text: String| [Role::User, Role::Assistant].map(|role| Message::new(role, &*text));
    let many: Vec<_> = (0..400).flat_map(|_| turn("word".into())).collect();
    for name in [GEMMA, QWEN] {
        let source = origin.source(name).unwrap();
        let template = Template::from_source(&source, &tokenizer()).unwrap();
        for (messages, words) in [(&many[..], 800), (&turn("word ".repeat(500_000)), 1_000_000)] {
            let text = template.render(messages, &ChatOptions::default()).unwrap();
            assert_eq!(text.matches("word").count(), words);
        }
    }
}

for_each_origin!(the_limits_leave_room_for_long_conversations,);
