//! The settings file, and what outranks it.

use std::fs;

use serde_json::json;

use crate::user::{SAMPLED, Served, User, with_notes};
use crate::*;

fn model_line() -> String {
    // Under Wine, the fixtures' path has no drive, and would get that of the settings file.
    format!("model = '{}'", std::path::absolute(fixtures().join(MODEL)).unwrap().display())
}

#[test]
fn flags_beat_the_environment_which_beats_a_models_table_and_then_the_defaults() {
    let user = User::new();
    user.configure(format!(
        "backend = 'CPU'\nmemory = '500MB'\ncontext = 100\n[models.Small]\n{}\nmemory-limit = '400MB'\n",
        model_line()
    ));
    for (line, variable, megabytes) in [
        (MODEL, None, 500),
        ("small", None, 400),
        ("small", Some("SPILLWAY_MEMORY"), 350),
        (MODEL, Some("SPILLWAY_MEMORY_LIMIT"), 350),
        ("small --memory-limit 300MB", Some("SPILLWAY_MEMORY"), 300),
    ] {
        let mut command = user.command(&format!("serve --port 0 {line}"));
        let server = Served::start(command.envs(variable.map(|name| (name, "350MB"))));
        let status = server.request("GET /status", "");
        assert_eq!(status["memory_bytes"], megabytes * 1_000_000, "{line} {variable:?}");
        assert_eq!(status["context"], 100);
    }
    assert!(user.error("bench small --prompt-tokens 101", 1).contains("context holds 100"));
}

#[test]
fn a_named_model_answers_as_its_flags_would_and_a_flag_overrules_what_conflicts_with_it() {
    let user = User::new();
    let flags = "--system 'Be\nbrief.' --stop zzz --stop=-x";
    let tokens = |line: &str| user.json(&format!("run {line} Hi"))["tokens"].clone();
    let [with_system, plain, raw] =
        [flags, "", "--raw"].map(|flags| tokens(&format!("{MODEL} {SAMPLED} {flags}")));
    assert!(with_system != plain && plain != raw);
    fs::copy(fixtures().join(MODEL), user.write("config/spillway/own.gguf", "")).unwrap();
    let table =
        "system = '''\nBe\nbrief.'''\nstop = ['zzz', '-x']\nmax-tokens = 8\ntemperature = 2";
    let text = format!(
        "version = 1\njson = true\nseed = 0x1\ntop-k = '0'\nno-state = true\nstate-dir = '~/kept'\n\
         [models.near]\nmodel = 'own.gguf'\n{table}\n\
         [models.\"at.home\"]\nmodel = '~/config/spillway/own.gguf'\n{table}\nno-state = false\n"
    );
    user.configure(format!("\u{feff}{}", text.replace('\n', "\r\n")));
    assert_eq!((tokens("near"), tokens("near --raw")), (with_system.clone(), raw));
    assert!(!user.path("kept").exists());
    assert_eq!(tokens("at.home"), with_system);
    fs::remove_dir_all(user.path("kept")).unwrap();
    assert_eq!(tokens("near --no-state=false"), with_system);
    assert!(user.path("kept").exists());
    let text = user.command("run near Hi --json=false").output().unwrap().stdout;
    assert!(!text.is_empty() && serde_json::from_slice::<Value>(&text).is_err());
}

#[test]
fn a_wrong_key_or_value_is_an_error_with_its_line() {
    let user = User::new();
    for (text, words) in [
        ("max_tokens = 1", "The nearest is `max-tokens`"),
        ("temprature = 1", "The nearest is `temperature`"),
        ("[model.coder]", "Write [models.NAME]"),
        ("memory = 8", "has no unit"),
        ("threads = 0", "1..=256"),
        ("temperature = -1", "out of range"),
        ("kv-bits = 4", "use 16 or 8"),
        ("switch = 'yes'", "use true or false"),
        ("system = true", "takes no boolean"),
        ("context = [1, 2]", "takes one value"),
        ("reasoning-budget = 5", "conflicts with `no-reasoning`"),
        ("no-reasoning = false", "not valid TOML"),
        ("memory\u{a0}= '8GB'", "no-break space"),
        ("memory = 8GB", "not valid TOML"),
        ("[models.qwen3.6]", "[models.\"qwen3.6\"]"),
        ("models.unused.modle = 'a'", "The nearest is `model`"),
        ("version = 2", "Upgrade"),
    ] {
        user.configure(format!("# Mine.\nno-reasoning = true\n{text}\n"));
        let error = user.error(&format!("run {MODEL} Hi"), 2);
        assert!(error.contains("config.toml, line 3: ") && error.contains(words), "{error}");
    }
    assert_eq!(user.json("ps --json"), json!({"servers": []}));
}

#[test]
fn each_named_model_of_a_server_has_its_own_budget_and_defaults() {
    let user = User::new();
    let model = model_line();
    user.configure(format!(
        "switch = true\nseed = 1\ntemperature = 2\ntop-k = 0\nmax-tokens = 8\nmemory = '300MB'\n\
         [models.terse]\n{model}\nsystem = 'Be brief.'\nmemory = '250MB'\n\
         [models.plain]\n{model}\nmax-tokens = 5\n"
    ));
    let server = user.serve("terse");
    for (name, megabytes) in [("terse", 250), ("plain", 300), ("terse", 250)] {
        let alone = user.json(&format!("run {name} Hi --json --no-server"));
        let body = json!({"model": name, "messages": [{"role": "user", "content": "Hi"}]});
        let reply = server.request("POST /v1/chat/completions", &body.to_string());
        assert_eq!(reply["choices"][0]["message"]["content"], alone["text"]);
        assert_eq!(reply["usage"]["prompt_tokens"], alone["stats"]["prompt_tokens"]);
        let status = server.request("GET /status", "");
        assert_eq!(
            (&status["model"], &status["memory_bytes"]),
            (&json!(name), &json!(megabytes * 1_000_000))
        );
    }
    // The loaded one lacks that budget, so the server changes to the one that has it.
    let (shared, notes) = with_notes(&mut user.command("run plain Hi --json"));
    assert!(shared["stats"]["load_seconds"] == 0.0 && notes.is_empty(), "{notes}");
    assert_eq!(user.json("ps --json")["servers"][0]["model"], "plain");
}
