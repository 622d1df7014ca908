//! A user of the command, with settings, servers and chats of their own.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Child;

use tempfile::TempDir;

use crate::*;

/// A prompt that differs anywhere gets other tokens.
pub const SAMPLED: &str = "--json --seed 1 --max-tokens 8 --temperature 2 --top-k 0";

pub struct User(TempDir);

impl User {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, text)).unwrap();
        path
    }

    pub fn configure(&self, text: impl AsRef<[u8]>) {
        self.write("config/spillway/config.toml", text);
    }

    /// What is in one of the private folders.
    pub fn files(&self, folder: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.path("private/spillway").join(folder));
        entries.into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
    }

    /// `line` is split as a shell would.
    pub fn command(&self, line: &str) -> Command {
        let mut command = spillway(&[]);
        command.args(shlex::split(line).unwrap()).stdin(Stdio::null());
        command
            .env("XDG_CONFIG_HOME", self.path("config"))
            .env("XDG_STATE_HOME", self.path("private"));
        for name in ["HOME", "USERPROFILE", "SPILLWAY_HOME", "OLLAMA_MODELS"] {
            command.env(name, self.0.path());
        }
        command.env_remove("SPILLWAY_STATE_DIR").env("SPILLWAY_THREADS", "1");
        command
    }

    pub fn json(&self, line: &str) -> Value {
        with_notes(&mut self.command(line)).0
    }

    pub fn error(&self, line: &str, status: i32) -> String {
        let output = self.command(line).output().unwrap();
        assert!(output.status.code() == Some(status) && output.stdout.is_empty(), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    }

    pub fn serve(&self, line: &str) -> Served {
        Served::start(&mut self.command(&format!("serve --port 0 {line}")))
    }
}

/// A JSON result, and standard error.
pub fn with_notes(command: &mut Command) -> (Value, String) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    (serde_json::from_slice(&output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
}

pub struct Served {
    pub child: Child,
    pub address: String,
}

impl Served {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
        let address = lines.find_map(|line| Some(line.split_once("http://")?.1.into())).unwrap();
        std::thread::spawn(|| lines.for_each(drop));
        Self { child, address }
    }

    pub fn request(&self, route: &str, body: &str) -> Value {
        let (mut stream, mut reply) = (TcpStream::connect(&self.address).unwrap(), String::new());
        let head = format!("Host: {}\r\nContent-Length: {}", self.address, body.len());
        write!(stream, "{route} HTTP/1.0\r\n{head}\r\n\r\n{body}").unwrap();
        stream.read_to_string(&mut reply).unwrap();
        reply.split_once("\r\n\r\n").unwrap().1.parse().unwrap()
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
