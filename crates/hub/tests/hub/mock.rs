//! A hub on the loopback interface, with one repository.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Barrier, Mutex, MutexGuard};
use std::time::Duration;

use serde_json::json;
use sha1::Sha1;
use sha2::{Digest, Sha256};
use spillway_hub::{Error, Hub, Pace};

#[derive(Clone, Debug, Default)]
pub enum Fault {
    #[default]
    None,
    IgnoresRange,
    RefusesRange,
    WrongRange,
    /// Closes the connection at this offset of the file.
    StopsAt(usize),
    /// Falls silent there, until the client goes.
    #[allow(dead_code, reason = "it is for the tests of the command, which can be killed")]
    StallsAt(usize),
    /// Closes each connection after this many bytes.
    DropsAfter(usize),
    /// Answers only when enough requests are open at once.
    Gathers(Arc<Barrier>),
    /// Gives only ranges of the file with this name.
    #[allow(dead_code, reason = "it is for the tests of the command, which reads headers first")]
    RefusesWhole(&'static str),
    Corrupts,
    ErrorPage,
    RedirectsTo(String),
    ClaimsSize(u64),
}

#[derive(Clone, Debug)]
pub struct Request {
    pub path: String,
    pub range: Option<Range<usize>>,
    pub has_token: bool,
}

#[derive(Default)]
pub struct State {
    pub files: Vec<(String, Vec<u8>)>,
    pub fault: Fault,
    /// The next requests whose paths start so get this status and header instead.
    pub refusals: Vec<(&'static str, u16, &'static str)>,
    pub refuses_token: bool,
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

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Mock {
    pub fn new(names: &[&str]) -> Self {
        let files = names.iter().map(|&name| (name.into(), content(name))).collect();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let served = state.clone();
        std::thread::spawn(move || {
            for (stream, state) in listener.incoming().zip(std::iter::repeat(served)) {
                std::thread::spawn(move || serve(stream.unwrap(), &state));
            }
        });
        let home = tempfile::tempdir().unwrap();
        let hub = Hub {
            home: Some(home.path().into()),
            elsewhere: Vec::new(),
            endpoint,
            token: Some("secret".into()),
            is_offline: false,
            checks_headers: false,
            pace: Pace { first_pause: Duration::from_micros(100), ..Pace::default() },
        };
        Self { hub, home, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn folder(&self) -> PathBuf {
        self.home.path().join("models/v1/owner/name")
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
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else { return };
    let header = |start| head.iter().find_map(|line| line.strip_prefix(start));
    let range = header("range: bytes=").and_then(|range| range.split_once('-'));
    let request = Request {
        path: path.replace("%20", " "),
        range: range
            .map(|(first, last)| first.parse().unwrap()..last.parse::<usize>().unwrap() + 1),
        has_token: header("authorization: Bearer ") == Some("secret"),
    };
    let ((status, headers, mut body), fault) = {
        let mut state = state.lock().unwrap();
        state.requests.push(request.clone());
        let fault = if path.starts_with("/api") { Fault::None } else { state.fault.clone() };
        (answer(&mut state, &request), fault)
    };
    let (size, start) = (body.len(), request.range.map_or(0, |range| range.start));
    match &fault {
        Fault::StopsAt(end) | Fault::StallsAt(end) => body.truncate(end.saturating_sub(start)),
        Fault::DropsAfter(count) => body.truncate(*count),
        Fault::Gathers(barrier) => _ = barrier.wait(),
        Fault::Corrupts => body[0] ^= 1,
        _ => {}
    }
    let head = format!(
        "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {size}\r\n{headers}\r\n"
    );
    let _ = stream.write_all(&[head.into_bytes(), body].concat());
    if let Fault::StallsAt(_) = fault {
        let _ = stream.read(&mut [0]);
    }
}

fn answer(state: &mut State, request: &Request) -> (u16, String, Vec<u8>) {
    let path = request.path.as_str();
    if let Some(at) = state.refusals.iter().position(|(start, ..)| path.starts_with(start)) {
        let (_, status, header) = state.refusals.remove(at);
        return (status, format!("{header}\r\n"), Vec::new());
    }
    if state.refuses_token && request.has_token {
        return (401, String::new(), Vec::new());
    }
    // A test makes a new version of a file by changing its first byte.
    let firsts: Vec<u8> = state.files.iter().map(|(_, bytes)| bytes[0]).collect();
    let commit = hex(&Sha1::digest(firsts));
    match path.strip_prefix("/api/models/owner/name/revision/") {
        Some("main" | "v1" | "refs%2Fpr%2F3") => {
            return (200, String::new(), json!({ "sha": commit }).to_string().into());
        }
        Some(_) => return (404, "x-error-code: RevisionNotFound\r\n".into(), Vec::new()),
        None => {}
    }
    let tree = format!("/api/models/owner/name/tree/{commit}?");
    if let Some(query) = path.strip_prefix(&tree) {
        let page = query.strip_prefix("page=").map_or(0, |page| page.parse().unwrap());
        return listing(state, &tree, page);
    }
    let name = path.strip_prefix(&format!("/owner/name/resolve/{commit}/"));
    let Some((_, bytes)) = state.files.iter().find(|(each, _)| Some(each.as_str()) == name) else {
        return (404, String::new(), Vec::new());
    };
    let part = |range: Range<usize>| {
        let (first, last, size) = (range.start, range.end - 1, bytes.len());
        (206, format!("content-range: bytes {first}-{last}/{size}\r\n"), bytes[range].to_vec())
    };
    match (&state.fault, request.range.clone()) {
        (Fault::RedirectsTo(other), _) => (302, format!("location: {other}{path}\r\n"), Vec::new()),
        (Fault::RefusesWhole(file), None) if path.ends_with(file) => {
            (403, String::new(), Vec::new())
        }
        (Fault::ErrorPage, _) => (200, String::new(), b"<html>".into()),
        (Fault::IgnoresRange, _) | (_, None) => (200, String::new(), bytes.clone()),
        (Fault::RefusesRange, _) => (416, String::new(), Vec::new()),
        (Fault::WrongRange, _) => part(1..bytes.len()),
        (_, Some(range)) => part(range),
    }
}

/// Three files a page.
fn listing(state: &State, tree: &str, page: usize) -> (u16, String, Vec<u8>) {
    let entry = |(name, bytes): &(String, Vec<u8>)| {
        let size =
            if let Fault::ClaimsSize(size) = state.fault { size } else { bytes.len() as u64 };
        let mut entry = json!({ "type": "file", "path": name, "size": size });
        if name.ends_with(".json") {
            let git = Sha1::new_with_prefix(format!("blob {size}\0")).chain_update(bytes);
            entry["oid"] = hex(&git.finalize()).into();
        } else {
            entry["lfs"] = json!({ "oid": hex(&Sha256::digest(bytes)) });
        }
        entry
    };
    let entries: Vec<_> = state.files.iter().skip(3 * page).take(3).map(entry).collect();
    let next = format!("link: <{tree}page={}>; rel=\"next\"\r\n", page + 1);
    let headers = if entries.len() == 3 { next } else { String::new() };
    (200, headers, json!(entries).to_string().into())
}
