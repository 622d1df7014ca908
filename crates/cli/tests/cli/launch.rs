//! `launch`, with a shell script in the agent's place.

use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::process::Child;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tempfile::TempDir;

use crate::user::Served;
use crate::*;

const AGENTS: [&str; 3] = ["claude", "codex", "opencode"];

/// A folder that is the home, the whole PATH and the model, with the given longest context. The
/// second is for the servers' files.
struct Stage(TempDir, TempDir);

impl Stage {
    fn new(context: usize) -> Self {
        let stage = Self(tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (from, to) = (fixtures().join("models/qwen35/hf"), stage.model());
        fs::create_dir(&to).unwrap();
        for entry in fs::read_dir(&from).unwrap() {
            let name = entry.unwrap().file_name();
            fs::copy(from.join(&name), to.join(&name)).unwrap();
        }
        let config = fs::read_to_string(to.join("config.json")).unwrap();
        let limit = |tokens| format!("\"max_position_embeddings\": {tokens}");
        fs::write(to.join("config.json"), config.replace(&limit(2048), &limit(context))).unwrap();
        for agent in AGENTS {
            let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/agent.sh");
            symlink(script, stage.0.path().join(agent)).unwrap();
        }
        stage
    }

    fn model(&self) -> std::path::PathBuf {
        self.0.path().join("a \"{model}\"")
    }

    fn launch(&self, agent: &str, flags: &[&str]) -> Command {
        let mut command = spillway(&["launch", agent]);
        command.arg(self.model()).args(["--backend", "cpu", "--threads", "1"]).args(flags);
        command.env_clear().env("PATH", self.0.path()).env("HOME", self.0.path());
        command.env("SPILLWAY_STATE_DIR", self.0.path().join("state")).process_group(0);
        command.env("XDG_STATE_HOME", self.1.path());
        command
    }
}

/// An agent that has told what it was given, and waits for the status to end with.
struct Launched {
    child: Child,
    environment: HashMap<String, String>,
    arguments: Vec<String>,
}

impl Launched {
    fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let lines = BufReader::new(child.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        let (mut environment, mut arguments) = (HashMap::new(), Vec::new());
        for line in lines.take_while(|line| line != "ready") {
            match line.split_once('=').unwrap() {
                ("argument", value) => arguments.push(value.to_owned()),
                (name, value) => drop(environment.insert(name.to_owned(), value.to_owned())),
            }
        }
        assert!(!environment.is_empty(), "{:?}", child.wait_with_output());
        Self { child, environment, arguments }
    }

    /// The base URL, the key and the context, from where that agent looks for them.
    fn target(&self, agent: &str) -> (String, &str, u64) {
        let variable = |name: &str| self.environment[name].as_str();
        let setting = |name: &str| -> Value {
            let value = self.arguments.iter().find_map(|word| word.strip_prefix(name));
            value.unwrap().parse().unwrap()
        };
        let (url, key, context) = match agent {
            "claude" => (
                format!("{}/v1", variable("ANTHROPIC_BASE_URL")).into(),
                "ANTHROPIC_AUTH_TOKEN".into(),
                variable("CLAUDE_CODE_MAX_CONTEXT_TOKENS").parse().unwrap(),
            ),
            "codex" => (
                setting("model_providers.spillway.base_url="),
                setting("model_providers.spillway.env_key="),
                setting("model_context_window="),
            ),
            _ => {
                let settings: Value = variable("OPENCODE_CONFIG_CONTENT").parse().unwrap();
                let (name, model) = settings["model"].as_str().unwrap().split_once('/').unwrap();
                assert!(
                    !model.contains(['{', '"']) && settings["small_model"] == settings["model"]
                );
                let provider = &settings["provider"][name];
                let context = provider["models"][model]["limit"]["context"].clone();
                (provider["options"]["baseURL"].clone(), provider["env"][0].clone(), context)
            }
        };
        let url = url.as_str().unwrap().strip_suffix("/v1").unwrap().to_owned();
        (url, variable(key.as_str().unwrap()), context.as_u64().unwrap())
    }

    fn request(&self, agent: &str, route: &str, body: &str) -> Value {
        let (url, key, _) = self.target(agent);
        let host = url.strip_prefix("http://").unwrap();
        let mut stream = TcpStream::connect(host).unwrap();
        let headers = format!("Host: {host}\r\nAuthorization: Bearer {key}\r\n");
        let content = format!("Content-Type: application/json\r\nContent-Length: {}", body.len());
        write!(stream, "{route} HTTP/1.0\r\n{headers}{content}\r\n\r\n{body}").unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        assert!(response.contains(" 200 OK\r\n"), "{response}");
        response.split_once("\r\n\r\n").unwrap().1.parse().unwrap()
    }

    fn end(mut self, status: u8) -> Output {
        writeln!(self.child.stdin.take().unwrap(), "{status}").unwrap();
        self.child.wait_with_output().unwrap()
    }
}

fn failure(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(1), &[][..]));
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn each_agent_is_told_the_server_and_its_context_and_none_of_the_users_keys() {
    let stage = Stage::new(131_072);
    for agent in AGENTS {
        let mut command = stage.launch(agent, &["--", "--port", "two words", "$HOME"]);
        for name in ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENAI_API_KEY"] {
            command.env(name, "the user's secret");
        }
        let launched = Launched::start(command.env("no_proxy", "example.test"));
        let (url, _, context) = launched.target(agent);
        assert!(url.starts_with("http://127.0.0.1:") && !url.ends_with(":8484"), "{url}");
        assert_eq!(launched.request(agent, "GET /status", "")["context"], context);
        assert!(launched.arguments.ends_with(&["--port", "two words", "$HOME"].map(String::from)));
        assert!(!launched.environment.values().any(|value| value.contains("secret")));
        assert_eq!(launched.environment["NO_PROXY"], "example.test,127.0.0.1");
        assert_eq!(launched.end(42).status.code(), Some(42));
    }
    // Nothing was written beside the agents and the model.
    assert_eq!(fs::read_dir(stage.0.path()).unwrap().count(), AGENTS.len() + 1);
}

#[test]
fn a_given_port_key_and_short_context_are_obeyed() {
    let stage = Stage::new(2048);
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    let flags = ["--port", &port, "--api-key", "sesame", "--context", "1000"];
    let launched = Launched::start(&mut stage.launch("codex", &flags));
    assert_eq!(launched.target("codex"), (format!("http://127.0.0.1:{port}"), "sesame", 1000));
    assert_eq!(launched.request("codex", "GET /status", "")["context"], 1000);
    assert!(!launched.arguments.concat().contains("sesame"));
    assert!(launched.end(0).status.success());
}

#[test]
fn a_given_key_is_required_even_with_no_api_key() {
    let stage = Stage::new(2048);
    let flags = ["--api-key", "sesame", "--no-api-key", "--context", "1000"];
    let launched = Launched::start(&mut stage.launch("codex", &flags));
    let mut stream = TcpStream::connect(&launched.target("codex").0["http://".len()..]).unwrap();
    write!(stream, "GET /status HTTP/1.0\r\nHost: localhost\r\n\r\n").unwrap();
    let response = std::io::read_to_string(stream).unwrap();
    assert!(response.contains(" 401 "), "{response}");
    launched.end(0);
}

#[test]
fn claude_asks_for_permission_unless_the_user_chose_a_mode() {
    const CHOICE: &str = r#"{"permissions": {"defaultMode": "acceptEdits"}}"#;
    const USER: &str = ".claude/settings.json";
    let stage = Stage::new(2048);
    let (home, project) = (stage.0.path(), stage.0.path().join("repository/project"));
    fs::create_dir_all(home.join("repository/.git")).and(fs::create_dir(&project)).unwrap();
    let asks = |arguments: &[&str], file: &str, settings: &str, folder: &str| {
        let file = home.join(file);
        fs::create_dir_all(file.parent().unwrap()).and(fs::write(&file, settings)).unwrap();
        let mut command = stage.launch("claude", &["--context", "1000", "--"]);
        command.args(arguments).current_dir(&project).env("CLAUDE_CONFIG_DIR", folder);
        let launched = Launched::start(&mut command);
        let (added, own) = launched.arguments.split_at(launched.arguments.len() - arguments.len());
        let asks = added.windows(2).any(|pair| pair == ["--permission-mode", "default"]);
        assert_eq!(own, arguments);
        // It would be lost, or replace the user's.
        let has_settings =
            |words: &[String]| words.iter().any(|word| word.starts_with("--settings"));
        assert!(!(has_settings(added) && has_settings(own)));
        launched.end(0);
        assert_eq!(fs::read_to_string(&file).unwrap(), settings);
        fs::remove_file(file).unwrap();
        asks
    };
    for (arguments, expected) in [
        (&[][..], true),
        (&["Explain --permission-mode plan"], true),
        (&["--", "--permission-mode", "plan"], true),
        (&["--allow-dangerously-skip-permissions"], true),
        (&["--settings", r#"{"permissions": {"allow": []}}"#], true),
        (&["--permission-mode", "plan"], false),
        (&["--continue", "--permission-mode=auto"], false),
        (&["--dangerously-skip-permissions"], false),
        (&["--settings", CHOICE], false),
        (&["--settings=../../own.json"], false),
        (&["logs", "abc"], false),
    ] {
        assert_eq!(asks(arguments, "own.json", CHOICE, ""), expected, "{arguments:?}");
    }
    for file in [
        USER,
        "repository/project/.claude/settings.json",
        "repository/project/.claude/settings.local.json",
        "repository/.claude/settings.local.json",
    ] {
        assert!(!asks(&[], file, CHOICE, ""), "{file}");
        assert!(asks(&["--setting-sources", ""], file, CHOICE, ""), "{file}");
    }
    assert!(!asks(&[], USER, &format!("\u{feff}{CHOICE}"), ""));
    for no_choice in ["", "{", r#"{"permissions": {"defaultMode": "ask"}}"#] {
        assert!(asks(&[], USER, no_choice, ""), "{no_choice}");
    }
    let elsewhere = home.join("elsewhere").display().to_string();
    assert!(asks(&[], USER, CHOICE, &elsewhere));
    assert!(!asks(&[], "elsewhere/settings.json", CHOICE, &elsewhere));
}

#[test]
fn the_users_own_inline_settings_for_opencode_are_kept() {
    let stage = Stage::new(131_072);
    let mut command = stage.launch("opencode", &[]);
    command.env("OPENCODE_CONFIG_CONTENT", r#"{"permission": "ask", "model": "other/model"}"#);
    let launched = Launched::start(&mut command);
    assert!(launched.environment["OPENCODE_CONFIG_CONTENT"].contains(r#""permission":"ask""#));
    launched.request("opencode", "GET /status", "");
    launched.end(0);
}

#[test]
fn a_missing_agent_is_reported_before_the_model_is_opened() {
    let empty = tempfile::tempdir().unwrap();
    let error = failure(spillway(&["launch", "codex", "./absent.gguf"]).env("PATH", empty.path()));
    assert!(error.contains("npm install --global @openai/codex"), "{error}");
}

#[test]
fn an_automatic_context_holds_the_agents_prompt_or_the_error_says_what_would() {
    let error = failure(&mut Stage::new(2048).launch("claude", &[]));
    assert!(error.contains("65536") && error.contains("--context 2048"), "{error}");

    let stage = Stage::new(131_072);
    let error = failure(&mut stage.launch("claude", &["--memory", "1MB"]));
    assert!(error.contains("65536") && !error.contains("--context 4096"), "{error}");
    let budget = error.split_once("Use --memory ").unwrap().1.split_inclusive('B').next().unwrap();
    let launched = Launched::start(&mut stage.launch("claude", &["--memory", budget]));
    assert_eq!(launched.target("claude").2, 65_536);
    launched.end(0);
}

#[test]
fn ctrl_c_reaches_the_agent_and_leaves_the_server_running() {
    let stage = Stage::new(131_072);
    let mut launched = Launched::start(&mut stage.launch("claude", &[]));
    kill_process_group(Pid::from_child(&launched.child), Signal::INT).unwrap();
    let mut said = [0; 12];
    launched.child.stdout.as_mut().unwrap().read_exact(&mut said).unwrap();
    assert_eq!(&said, b"interrupted\n");
    launched.request("claude", "GET /status", "");
    assert_eq!(launched.end(7).status.code(), Some(7));
}

#[test]
fn a_request_to_end_is_passed_on_to_the_agent() {
    let stage = Stage::new(131_072);
    let mut launched = Launched::start(&mut stage.launch("claude", &[]));
    let _keeps_it_waiting = launched.child.stdin.take();
    kill_process(Pid::from_child(&launched.child), Signal::TERM).unwrap();
    assert_eq!(launched.child.wait().unwrap().code(), Some(128 + 15));
}

#[test]
fn the_servers_warnings_wait_until_the_agent_has_left_the_screen() {
    let stage = Stage::new(131_072);
    let launched = Launched::start(&mut stage.launch("claude", &[]));
    let state = stage.0.path().join("state");
    fs::write(&state, "not a folder").unwrap();
    let messages = serde_json::json!([{"role": "user", "content": "word ".repeat(300)}]);
    let body = serde_json::json!({"messages": messages, "max_tokens": 1}).to_string();
    launched.request("claude", "POST /v1/messages", &body);
    let notes = String::from_utf8(launched.end(0).stderr).unwrap();
    let (_, after_start) = notes.split_once("agent starts\n").unwrap();
    assert!(after_start.starts_with("agent ends\nwarning: "), "{notes}");
}

#[test]
fn an_agent_gets_the_running_server_unless_that_lacks_something() {
    let stage = Stage::new(131_072);
    let mut command =
        spillway(&["serve", "--port", "0", "--context", "40000", "--api-key", "sesame"]);
    let server = Served::start(command.arg(stage.model()).env("XDG_STATE_HOME", stage.1.path()));
    let url = format!("http://{}", server.address);
    let launched = Launched::start(&mut stage.launch("codex", &[]));
    assert_eq!(launched.target("codex"), (url.clone(), "sesame", 40_000));
    assert_eq!(launched.end(3).status.code(), Some(3));
    for (agent, flags, words) in [
        ("claude", &[][..], "lacks --context 65536"),
        ("codex", &["--parallel", "2"], "lacks --parallel 2"),
        ("codex", &["--temperature", "0"], "flags for answers"),
        ("codex", &["--no-server"], "Starting"),
    ] {
        let launched = Launched::start(&mut stage.launch(agent, flags));
        assert_ne!(launched.target(agent).0, url);
        let notes = String::from_utf8(launched.end(0).stderr).unwrap();
        assert!(notes.contains(words), "{notes}");
    }
    drop(server);
    // One agent's server would end under another.
    let [first, second] = [(); 2].map(|()| Launched::start(&mut stage.launch("codex", &[])));
    assert_ne!(first.target("codex").0, second.target("codex").0);
    first.end(0);
    assert!(String::from_utf8(second.end(0).stderr).unwrap().contains("would end with its codex"));
}
