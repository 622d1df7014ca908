//! `pull`, `list` and `remove` against a mock hub.

use std::fs;
use std::io::{self, BufRead, BufReader};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc;

use crate::mock::{Fault, Mock};
use crate::*;

/// The command, with no folder and no server but the mock's.
pub fn against(mock: &Mock, arguments: &[&str]) -> Command {
    let mut command = spillway(arguments);
    command.env_clear().env("HF_ENDPOINT", &mock.hub.endpoint).env("HF_TOKEN", "secret");
    // Windows has no sockets without the first.
    command.envs(std::env::vars().filter(|(name, _)| {
        cfg!(windows) && ["SYSTEMROOT", "TEMP"].contains(&&*name.to_uppercase())
    }));
    for name in ["HOME", "USERPROFILE", "SPILLWAY_HOME", "OLLAMA_MODELS", "XDG_STATE_HOME"] {
        command.env(name, mock.home.path());
    }
    command
}

pub fn printed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn listed(mock: &Mock) -> Value {
    let list: Value = printed(&mut against(mock, &["list", "--json"])).parse().unwrap();
    list["models"][0].clone()
}

/// A hub whose model has so many bytes after its weights.
pub fn hub_with_padding(padding_bytes: usize) -> Mock {
    let (mock, mut bytes) = (Mock::new(&[]), fs::read(fixtures().join(MODEL)).unwrap());
    bytes.extend(vec![7; padding_bytes]);
    mock.state().files.push(("m-Q8_0.gguf".into(), bytes));
    mock
}

#[test]
fn a_pull_that_was_killed_resumes_and_its_model_runs_offline_until_it_is_removed() {
    let mock = hub_with_padding(6 << 20);
    mock.state().fault = Fault::StallsAt(5 << 20);
    let mut first = against(&mock, &["pull", "owner/name"]).spawn().unwrap();
    while listed(&mock)["size_bytes"].as_u64() < Some(4 << 20) {
        assert!(first.try_wait().unwrap().is_none());
    }
    first.kill().and_then(|()| first.wait()).unwrap();
    assert!(printed(&mut against(&mock, &["list"])).contains("unfinished"));

    mock.state().fault = Fault::None;
    let too_small = ["run", "owner/name", "Hi", "--backend", "cpu", "--memory", "1MB"];
    assert_eq!(against(&mock, &too_small).output().unwrap().status.code(), Some(1));
    assert!(printed(&mut against(&mock, &["list"])).contains("unfinished"));
    mock.downloads();
    let path = printed(&mut against(&mock, &["pull", "owner/name"]));
    assert!(fs::read(path.trim_end()).unwrap() == mock.state().files[0].1);
    let resumed = mock.downloads().remove(0);
    assert!(resumed.range.unwrap().start >= 4 << 20 && resumed.has_token);
    assert!(listed(&mock)["family"].as_str().unwrap().contains("Qwen"));

    let answer = ["run", "owner/name", "Hi", "--max-tokens", "1", "--backend", "cpu"];
    printed(against(&mock, &answer).env("HF_HUB_OFFLINE", "1"));
    printed(&mut against(&mock, &["remove", "owner/name"]));
    let refused = against(&mock, &answer).env("HF_HUB_OFFLINE", "1").output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("HF_HUB_OFFLINE"));
    assert!(listed(&mock).is_null() && mock.state().requests.is_empty());
}

#[test]
fn a_proxy_carries_every_request_unless_the_host_is_exempt() {
    let (mock, proxy) = (hub_with_padding(0), TcpListener::bind("127.0.0.1:0").unwrap());
    let url = format!("http://{}", proxy.local_addr().unwrap());
    let (hub, (sender, tunnels)) = (mock.hub.endpoint.replace("http://", ""), mpsc::channel());
    std::thread::spawn(move || {
        for mut client in proxy.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&client).lines().map(Result::unwrap);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            sender.send(head[0].starts_with(&format!("CONNECT {hub} "))).unwrap();
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            let mut server = TcpStream::connect(&hub).unwrap();
            let (mut from, mut to) = (client.try_clone().unwrap(), server.try_clone().unwrap());
            std::thread::spawn(move || io::copy(&mut from, &mut to));
            io::copy(&mut server, &mut client).unwrap();
        }
    });
    let mut pull = against(&mock, &["pull", "owner/name"]);
    printed(pull.env("HTTP_PROXY", url));
    assert_eq!(tunnels.try_iter().collect::<Vec<_>>(), vec![true; mock.state().requests.len()]);
    printed(pull.env("NO_PROXY", "127.0.0.1"));
    assert_eq!(tunnels.try_iter().count(), 0);
}

#[test]
fn the_token_is_taken_from_where_hugging_faces_tools_look_first() {
    let mock = Mock::new(&[]);
    for (path, token) in [(".cache/huggingface/token", "secret\n"), ("other/token", "wrong")] {
        let path = mock.home.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, token)).unwrap();
    }
    for (variables, is_sent) in [
        (&[][..], true),
        (&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")], false),
        (&[("XDG_CACHE_HOME", "~/other")], false),
        (&[("HF_HOME", "~/other")], false),
        (&[("HF_HOME", "~/other"), ("HF_TOKEN_PATH", "~/.cache/huggingface/token")], true),
        (&[("HUGGING_FACE_HUB_TOKEN", "wrong")], false),
        (&[("HUGGING_FACE_HUB_TOKEN", "wrong"), ("HF_TOKEN", "secret")], true),
    ] {
        let mut pull = against(&mock, &["pull", "owner/absent"]);
        let output = pull.env_remove("HF_TOKEN").envs(variables.iter().copied()).output().unwrap();
        assert_eq!(mock.state().requests.pop().unwrap().has_token, is_sent, "{variables:?}");
        assert!(!String::from_utf8(output.stderr).unwrap().contains("secret"));
    }
}

#[test]
fn a_pull_that_fails_says_what_is_left() {
    let mock = hub_with_padding(0);
    mock.state().files.push(("mmproj.gguf".into(), vec![1; 1 << 20]));
    let mut pull = against(&mock, &["pull", "owner/name"]);
    // The two headers come, and then the model but not its projector.
    mock.state().fault = Fault::RefusesWhole("mmproj.gguf");
    let notes = String::from_utf8(pull.output().unwrap().stderr).unwrap();
    assert!(notes.contains("owner/name is unfinished, and 3"), "{notes}");
}

#[test]
fn a_download_folder_of_the_release_opens_and_is_not_fetched_again() {
    let mock = hub_with_padding(0);
    let state = mock.folder().join(".spillway");
    fs::create_dir_all(&state).unwrap();
    fs::copy(fixtures().join("downloads/model.json"), state.join("model.json")).unwrap();
    fs::copy(fixtures().join(MODEL), mock.folder().join("m-Q8_0.gguf")).unwrap();
    assert!(listed(&mock)["family"].is_string());
    printed(&mut against(&mock, &["pull", "owner/name"]));
    assert!(mock.downloads().is_empty());
}

#[test]
fn list_shows_the_saved_state_and_remove_takes_a_models_own_along() {
    let mock = hub_with_padding(0);
    let state_bytes = || {
        let list: Value = printed(&mut against(&mock, &["list", "--json"])).parse().unwrap();
        list["state_bytes"].as_u64().unwrap()
    };
    let sizes = [MODEL, "owner/name"].map(|model| {
        let words = ["run", model, &"word ".repeat(20), "--max-tokens", "1", "--backend", "cpu"];
        printed(&mut against(&mock, &words));
        state_bytes()
    });
    assert!(0 < sizes[0] && sizes[0] < sizes[1]);
    printed(&mut against(&mock, &["remove", "owner/name"]));
    assert_eq!(state_bytes(), sizes[0]);
    printed(&mut against(&mock, &["clear", "state"]));
    assert_eq!(state_bytes(), 0);
}
