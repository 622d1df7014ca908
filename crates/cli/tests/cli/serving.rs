//! A server that is left running: it changes models, and gives its cache back.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::net::TcpStream;
use std::process::Child;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::downloads::against;
use crate::mock::Mock;
use crate::*;

struct Server {
    child: Child,
    address: String,
}

impl Server {
    fn start(mock: &Mock, flags: &[&str]) -> Self {
        let mut command = against(mock, &["serve", MODEL, "--port", "0", "--backend", "cpu"]);
        let mut child = command.args(flags).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
        let address = lines.find_map(|line| Some(line.split_once("http://")?.1.into())).unwrap();
        Self { child, address }
    }

    fn request(&self, route: &str, body: &str) -> Value {
        let (mut stream, mut reply) = (TcpStream::connect(&self.address).unwrap(), String::new());
        let head = format!("Host: {}\r\nContent-Length: {}", self.address, body.len());
        write!(stream, "{route} HTTP/1.0\r\n{head}\r\n\r\n{body}").unwrap();
        stream.read_to_string(&mut reply).unwrap();
        reply.split_once("\r\n\r\n").unwrap().1.parse().unwrap()
    }

    /// The model that answered and its text, or the error.
    fn ask(&self, model: &str) -> (Value, Value) {
        let body = json!({"model": model, "prompt": "Hello", "seed": 1, "max_tokens": 20});
        let reply = self.request("POST /v1/completions", &body.to_string());
        let text = reply.pointer("/choices/0/text").unwrap_or(&reply["error"]["message"]);
        (reply["model"].clone(), text.clone())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[test]
fn a_request_gets_the_installed_model_that_it_names_and_any_other_name_the_loaded_one() {
    let (mock, other) = (Mock::new(&[]), "owner/name:Q4_0");
    let bytes = fs::read(fixtures().join("models/qwen35/mixed.gguf")).unwrap();
    mock.state().files.push(("m-Q4_0.gguf".into(), bytes));
    let path = mock.resolve(other).unwrap();
    mock.downloads();
    let server = &Server::start(&mock, &["--switch", "--memory", "300MB"]);
    assert_eq!(server.request("GET /v1/models", "")["data"][1]["id"], other);

    let [own, unloaded] = [0, 1].map(|at| server.request("GET /api/tags", "")["models"][at].take());
    assert_eq!(unloaded["size"], fs::metadata(&path).unwrap().len());
    assert_eq!(own["details"]["quantization_level"], "Q8_0");
    assert_ne!(unloaded["details"]["quantization_level"], "Q8_0");
    let show = |model: &str| server.request("POST /api/show", &json!({"model": model}).to_string());
    let shown = show(other);
    assert!(shown["details"] == unloaded["details"] && server.ask("").0 == "q8_0");

    let (first, second) = (server.ask("q8_0"), server.ask(other));
    assert!(first.0 == "q8_0" && second.0 == other && first.1 != second.1);
    assert_eq!(show(other)["model_info"], shown["model_info"]);
    for unknown in ["gpt-4", "models/granite/hf"] {
        assert_eq!(server.ask(unknown), second);
    }
    for error in [server.ask("owner/name:F16").1, show("name")["error"].take()] {
        assert!(error.as_str().unwrap().contains(&format!("Did you mean '{other}'?")), "{error}");
    }
    std::thread::scope(|scope| {
        for expected in [&first, &second, &first, &first, &second] {
            scope.spawn(move || assert_eq!(server.ask(expected.0.as_str().unwrap()), *expected));
        }
    });
    assert_eq!(server.request("GET /status", "")["memory_bytes"], 300_000_000);

    assert_eq!(server.ask("q8_0"), first);
    let hello = json!([{"role": "user", "content": "Hello"}]);
    for mut unsound in [
        json!({"messages": 7}),
        json!({"messages": []}),
        json!({"messages": hello, "temperature": -1}),
        json!({"messages": hello, "tool_choice": "required"}),
        json!({"messages": hello, "json_schema": {"$ref": "#/nowhere", "enum": vec!["a"; 30_000]}}),
        json!({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "?"}]}]}),
    ] {
        unsound["model"] = other.into();
        let reply = server.request("POST /v1/chat/completions", &unsound.to_string());
        assert!(reply["error"].is_object(), "{reply}");
        assert_eq!(server.ask("gpt-4"), first, "{reply}");
    }
    fs::write(path, "").unwrap();
    assert!(server.ask(other).1.as_str().unwrap().contains("is empty"));
    let status = server.request("GET /status", "");
    assert!(status["closed"] == true && status["dense_bytes"] == 0, "{status}");
    assert!(server.ask("gpt-4") == first && mock.state().requests.is_empty());
}

#[test]
fn an_idle_server_gives_its_cache_back_unless_its_budget_is_fixed() {
    let mock = Mock::new(&[]);
    let [fixed, governed] = ["--memory", "--memory-limit"]
        .map(|flag| Server::start(&mock, &[flag, "300MB", "--idle-release", "1"]));
    let slots =
        |server: &Server| server.request("GET /status", "")["expert_slots"].as_u64().unwrap();
    let (answer, all, start) = (fixed.ask(""), slots(&fixed), Instant::now());
    assert!(governed.ask("") == answer);
    while slots(&governed) == all {
        assert!(start.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(20));
    }
    assert!(governed.request("GET /status", "")["cached_experts"] == 3 && slots(&fixed) == all);
    assert!(governed.ask("") == answer && slots(&governed) == all);
}
