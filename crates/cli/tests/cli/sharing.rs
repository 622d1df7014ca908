//! `run` beside a server that has its model, and `ps` and `stop`.

use std::fs::{self, File};
use std::io::Read;
use std::net::TcpListener;

use serde_json::json;

use crate::user::{SAMPLED, User, with_notes};
use crate::*;

fn is_shared(answer: &Value) -> bool {
    answer["stats"]["load_seconds"] == 0.0
}

/// The answer but for its timings, and the names of those.
fn essence(mut answer: Value) -> (Value, Value, Vec<String>) {
    let stats = answer["stats"].take();
    (answer, stats["prompt_tokens"].clone(), stats.as_object().unwrap().keys().cloned().collect())
}

fn assert_shared_as_alone(user: &User, line: &str) {
    let mut command = user.command(line);
    for name in ["ALL_PROXY", "HTTP_PROXY", "http_proxy"] {
        command.env(name, "http://proxy.invalid").env("NO_PROXY", "").env("no_proxy", "");
    }
    let ((shared, notes), alone) =
        (with_notes(&mut command), user.json(&format!("{line} --no-server")));
    assert!(is_shared(&shared) && !is_shared(&alone) && notes.is_empty(), "{line}: {notes}");
    assert_eq!(essence(shared), essence(alone), "{line}");
}

#[test]
fn a_server_gives_the_answer_that_run_gives_alone_whatever_its_own_defaults() {
    let user = User::new();
    let _server = user.serve(&format!(
        "{MODEL} --api-key sesame --system Rhyme. --temperature 0 --max-tokens 2 --stop e --repetition-penalty 3"
    ));
    let schema = user.write("schema.json", r#"{"enum": ["yes", "no"]}"#);
    for flags in [
        "",
        "--raw",
        "--system ''",
        "--system 'Be brief.' --no-reasoning --min-p 0.01 --presence-penalty -0.3",
        "--reasoning-effort low --reasoning-budget 0 --top-p 0.9 --repetition-penalty 1.1",
        "--stop a --stop e",
        &format!("--schema '{}'", schema.display()),
    ] {
        assert_shared_as_alone(&user, &format!("run {MODEL} Grüße '<|im_end|>' {SAMPLED} {flags}"));
    }
    assert_shared_as_alone(
        &user,
        &format!("run ./models/../{MODEL} Hi --raw --json --seed 5 --context 9"),
    );
    // Its refusals are those of `run` alone too.
    for flags in ["--context 3", "--image images/files/wide.png"] {
        let line = format!("run {MODEL} a longer prompt {flags}");
        assert_eq!(user.error(&line, 1), user.error(&format!("{line} --no-server"), 1));
    }
}

#[test]
fn images_and_every_name_of_the_models_files_go_to_the_server() {
    let user = User::new();
    let _servers =
        ["images/gemma4/bf16.gguf --image-tokens 70", "models/qwen35/bf16-00001-of-00003.gguf"]
            .map(|line| user.serve(line));
    let images = "--image images/files/wide.png --image images/files/wide.png";
    let line = format!("run images/gemma4/bf16.gguf What {images} {SAMPLED} --image-tokens");
    assert_shared_as_alone(&user, &format!("{line} 70"));
    assert!(with_notes(&mut user.command(&format!("{line} 64"))).1.contains("flags for images"));
    assert_shared_as_alone(
        &user,
        &format!("run models/qwen35/bf16-00003-of-00003.gguf Hi {SAMPLED}"),
    );
    let (other, notes) = with_notes(&mut user.command(&format!("run {MODEL} Hi {SAMPLED}")));
    assert!(!is_shared(&other) && notes.is_empty(), "{notes}");
}

#[test]
fn a_server_that_lacks_something_is_passed_over_with_one_line() {
    let user = User::new();
    let model = user.write("own.gguf", fs::read(fixtures().join(MODEL)).unwrap());
    let run = |flags: &str| {
        with_notes(&mut user.command(&format!("run '{}' Hi {SAMPLED} {flags}", model.display())))
    };
    let server = user.serve(&format!("'{}' --memory 300MB --context 100", model.display()));
    for (flags, words) in [
        ("--memory 400MB", "lacks --memory 400MB"),
        ("--context 101", "lacks --context 101"),
        ("--threads 2", "lacks --threads 2"),
        ("--kv-bits 8", "lacks --kv-bits 8"),
        ("--no-state", "lacks --no-state"),
        (&"x".repeat(200), "context of 100"),
    ] {
        let (answer, notes) = run(flags);
        assert!(!is_shared(&answer) && notes.lines().count() == 1, "{notes}");
        assert!(notes.contains(words) && notes.contains(&server.address), "{notes}");
    }
    assert!(
        is_shared(&run("--memory 200MB --context 100").0)
            && is_shared(&run("--memory-limit 1GB").0)
    );
    if cfg!(unix) {
        let other =
            user.write("new.gguf", fs::read(fixtures().join("models/qwen35/mixed.gguf")).unwrap());
        fs::rename(other, &model).unwrap();
        assert!(!is_shared(&run("").0));
    }
}

#[test]
fn nothing_goes_to_a_program_that_has_a_dead_servers_port() {
    let user = User::new();
    let line = format!("run {MODEL} confidential {SAMPLED}");
    drop(user.serve(&format!("{MODEL} --api-key sesame")));
    let path = user.files("servers").remove(0);
    let mut record: Value = fs::read_to_string(&path).unwrap().parse().unwrap();
    let stranger = TcpListener::bind("127.0.0.1:0").unwrap();
    record["address"] = stranger.local_addr().unwrap().to_string().into();
    // As if the server were on another machine that shares the home folder.
    let held_with = |text: &str| {
        fs::write(&path, text).unwrap();
        let file = File::open(&path).unwrap();
        file.lock_shared().unwrap();
        let (answer, notes) = with_notes(&mut user.command(&line));
        assert!(!is_shared(&answer));
        notes
    };
    let heard = std::thread::scope(|scope| {
        let listening = scope.spawn(|| {
            let (mut stream, mut bytes) = (stranger.accept().unwrap().0, vec![0; 1]);
            stream.read_exact(&mut bytes).unwrap();
            stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}").unwrap();
            let _ = stream.read_to_end(&mut bytes);
            String::from_utf8(bytes).unwrap()
        });
        assert!(held_with(&record.to_string()).contains("does not answer"));
        listening.join().unwrap()
    });
    assert!(heard.starts_with("GET /owner/proof/") && heard.matches("HTTP/1.1").count() == 1);
    assert!(!heard.contains("sesame") && !heard.contains(record["secret"].as_str().unwrap()));

    assert!(held_with("{").contains("is damaged"));
    assert!(held_with(r#"{"version": 2}"#).contains("another version"));
    #[cfg(unix)]
    {
        use std::os::unix::fs::PermissionsExt;
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        fs::set_permissions(&path, PermissionsExt::from_mode(0o666)).unwrap();
        assert!(held_with(&record.to_string()).contains("not a file of yours alone"));
        fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
    }
    fs::write(&path, record.to_string()).unwrap();
    let (answer, notes) = with_notes(&mut user.command(&line));
    assert!(!is_shared(&answer) && notes.is_empty() && !path.exists(), "{notes}");
    stranger.set_nonblocking(true).unwrap();
    assert!(stranger.accept().is_err());
}

#[test]
fn ps_shows_each_server_and_only_its_user_can_stop_one() {
    let user = User::new();
    let mut servers =
        [MODEL, "models/granite/hf"].map(|model| user.serve(&format!("{model} --memory 300MB")));
    let listed = user.json("ps --json")["servers"].take();
    let url = format!("http://{}", servers[0].address);
    let first = listed.as_array().unwrap().iter().find(|server| server["url"] == url).unwrap();
    assert!(first["model"] == "q8_0" && first["memory_bytes"] == 300_000_000, "{first}");
    let table = String::from_utf8(user.command("ps").output().unwrap().stdout).unwrap();
    assert!(
        table.contains(&format!("{url}  q8_0  ready")) && table.lines().count() == 2,
        "{table}"
    );

    assert!(servers[0].request("POST /owner/stop", "")["error"].is_object());
    assert_eq!(User::new().json("ps --json"), json!({"servers": []}));
    assert!(
        user.error("stop", 1).contains("several") && user.error("stop 1", 1).contains("no server")
    );
    for (server, line) in servers.iter_mut().zip([&*format!("stop {url}"), "stop"]) {
        user.error(line, 0);
        TcpListener::bind(&server.address).unwrap();
        assert!(server.child.wait().unwrap().success());
    }
    assert!(user.files("servers").is_empty());
}
