//! A hub on the loopback interface, with one repository.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::json;
use sha2::{Digest, Sha256};
use spillway_hub::{Error, Hub};

#[derive(Clone, Debug, Default)]
pub enum Fault {
    #[default]
    None,
    IgnoresRange,
    RefusesRange,
    WrongRange,
    /// Closes the connection at this offset of the file.
    StopsAt(usize),
    /// Closes each connection after this many bytes.
    DropsAfter(usize),
    Corrupts,
    ErrorPage,
    RedirectsTo(String),
    ClaimsSize(u64),
}

#[derive(Clone, Debug)]
pub struct Request {
    pub path: String,
    pub offset: Option<usize>,
    pub has_token: bool,
}

#[derive(Default)]
pub struct State {
    pub files: Vec<(String, Vec<u8>)>,
    pub fault: Fault,
    pub requests: Vec<Request>,
}

pub struct Mock {
    pub hub: Hub,
    pub home: tempfile::TempDir,
    state: Arc<Mutex<State>>,
}

pub fn content(name: &str) -> Vec<u8> {
    (0..1000).flat_map(|line| format!("{name} {line}\n").into_bytes()).collect()
}

impl Mock {
    pub fn new(names: &[&str]) -> Self {
        let files = names.iter().map(|&name| (name.into(), content(name))).collect();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let served = state.clone();
        std::thread::spawn(move || {
            listener.incoming().for_each(|stream| serve(stream.unwrap(), &served));
        });
        let home = tempfile::tempdir().unwrap();
        let hub = Hub { home: Some(home.path().into()), endpoint, token: Some("secret".into()) };
        Self { hub, home, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn resolve(&self, model: &str) -> Result<PathBuf, Error> {
        self.hub.resolve(model, |_| {})
    }

    /// The requests for files since the last call.
    pub fn downloads(&self) -> Vec<Request> {
        self.state().requests.drain(..).filter(|each| !each.path.starts_with("/api")).collect()
    }
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) {
    let lines = BufReader::new(&stream).lines().map(Result::unwrap);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |start| head.iter().find_map(|line| line.strip_prefix(start));
    let request = Request {
        path: head[0].split(' ').nth(1).unwrap().replace("%20", " "),
        offset: header("range: bytes=").map(|range| range.trim_end_matches('-').parse().unwrap()),
        has_token: header("authorization: Bearer ") == Some("secret"),
    };
    let mut state = state.lock().unwrap();
    state.requests.push(request.clone());
    let (status, headers, mut body) = answer(&state, &request);
    let size = body.len();
    match state.fault {
        _ if request.path.starts_with("/api") => {}
        Fault::StopsAt(end) => body.truncate(end - request.offset.unwrap_or(0)),
        Fault::DropsAfter(count) => body.truncate(count),
        Fault::Corrupts => body[0] ^= 1,
        _ => {}
    }
    let head = format!(
        "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {size}\r\n{headers}\r\n"
    );
    let _ = stream.write_all(&[head.into_bytes(), body].concat());
}

fn answer(state: &State, request: &Request) -> (u16, String, Vec<u8>) {
    let path = request.path.as_str();
    if path == "/api/models/owner/name/revision/main" {
        return (200, String::new(), br#"{"sha": "abc1"}"#.into());
    }
    if let Some(query) = path.strip_prefix("/api/models/owner/name/tree/abc1?") {
        return listing(state, query.strip_prefix("page=").map_or(0, |page| page.parse().unwrap()));
    }
    let name = path.strip_prefix("/owner/name/resolve/abc1/");
    let Some((_, bytes)) = state.files.iter().find(|(each, _)| Some(each.as_str()) == name) else {
        return (404, String::new(), Vec::new());
    };
    let from = |start: usize| {
        let range = format!("content-range: bytes {start}-{}/{}\r\n", bytes.len() - 1, bytes.len());
        (206, range, bytes[start..].to_vec())
    };
    match (&state.fault, request.offset) {
        (Fault::RedirectsTo(other), _) => (302, format!("location: {other}{path}\r\n"), Vec::new()),
        (Fault::ErrorPage, _) => (200, String::new(), b"<html>".into()),
        (Fault::IgnoresRange, _) | (_, None) => (200, String::new(), bytes.clone()),
        (Fault::RefusesRange, _) => (416, String::new(), Vec::new()),
        (Fault::WrongRange, _) => from(1),
        (_, Some(offset)) => from(offset),
    }
}

/// Three files a page.
fn listing(state: &State, page: usize) -> (u16, String, Vec<u8>) {
    let entry = |(name, bytes): &(String, Vec<u8>)| {
        let oid: String = Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect();
        let size =
            if let Fault::ClaimsSize(size) = state.fault { size } else { bytes.len() as u64 };
        let lfs = (!name.ends_with(".json")).then(|| json!({ "oid": oid }));
        json!({ "type": "file", "path": name, "size": size, "oid": oid[..40], "lfs": lfs })
    };
    let entries: Vec<_> = state.files.iter().skip(3 * page).take(3).map(entry).collect();
    let next =
        format!("link: </api/models/owner/name/tree/abc1?page={}>; rel=\"next\"\r\n", page + 1);
    let headers = if entries.len() == 3 { next } else { String::new() };
    (200, headers, json!(entries).to_string().into())
}
