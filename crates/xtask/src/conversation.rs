//! A coding agent's ten turns, replayed to a server. The tokens are seeded and random, so both
//! engines get the same ones, and the history has the recorded answers in place of their own.

use std::net::TcpListener;
use std::process::Child;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;

/// What each turn after the first adds: the last answer, and a file, a test's output or a remark.
const ADDED_TOKENS: [usize; 9] = [700, 150, 400, 80, 250, 900, 120, 300, 100];
const ANSWER_TOKENS: usize = 48;
/// Ordinary tokens in every supported model.
const VOCABULARY: std::ops::Range<u32> = 1000..32_000;

pub fn context(first_tokens: usize) -> usize {
    (first_tokens + ADDED_TOKENS.iter().sum::<usize>() + ANSWER_TOKENS).next_multiple_of(1024)
}

pub fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

/// The time of each turn, from its request to the end of its answer.
pub fn replay(server: &mut Child, port: u16, first_tokens: usize) -> Result<Vec<f64>> {
    let client =
        ureq::Agent::config_builder().proxy(None).max_idle_connections(0).build().new_agent();
    let url = |route: &str| format!("http://127.0.0.1:{port}{route}");
    while client.get(url("/health")).call().is_err() {
        ensure!(!has_ended(server), "the server did not start");
        std::thread::sleep(Duration::from_millis(100));
    }
    let (mut random, mut prompt) = (fastrand::Rng::with_seed(0), Vec::new());
    let turn = |added_tokens| {
        prompt.extend((0..added_tokens).map(|_| random.u32(VOCABULARY)));
        // Hot sampling keeps the routing from falling into a loop.
        let body = json!({
            "prompt": prompt, "max_tokens": ANSWER_TOKENS, "seed": 1,
            "temperature": 2, "top_k": 1000, "top_p": 1, "min_p": 0,
        });
        let start = Instant::now();
        let request = client.post(url("/v1/completions")).content_type("application/json");
        request.send(body.to_string())?.body_mut().read_to_vec()?;
        Ok(start.elapsed().as_secs_f64())
    };
    [first_tokens].into_iter().chain(ADDED_TOKENS).map(turn).collect()
}

/// Without reaping it, which would free its id while it is being watched.
fn has_ended(server: &Child) -> bool {
    crate::watch::proc_bytes(&format!("/proc/{}/status", server.id()), "VmRSS").is_none()
}
