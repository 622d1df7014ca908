//! A client of either engine's server. Its prompts are seeded and random, so both get the same ones.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::Child;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ureq::{Agent, Body};

use crate::watch::proc_bytes;

pub const HOST: &str = "127.0.0.1";

pub fn free_port() -> Result<u16> {
    Ok(TcpListener::bind((HOST, 0))?.local_addr()?.port())
}

pub struct Server {
    client: Agent,
    port: u16,
    process: u32,
    vocabulary: u32,
}

impl Server {
    /// Waits until it takes requests.
    pub fn new(child: &Child, port: u16, vocabulary: u32) -> Result<Self> {
        let client =
            Agent::config_builder().proxy(None).max_idle_connections(0).build().new_agent();
        let server = Self { client, port, process: child.id(), vocabulary };
        while server.client.get(server.url("/health")).call().is_err() {
            // Waiting for the child would free its id while it is being watched.
            ensure!(server.resident_bytes().is_some(), "the server did not start");
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(server)
    }

    pub fn resident_bytes(&self) -> Option<u64> {
        proc_bytes(&format!("/proc/{}/status", self.process), "VmRSS")
    }

    /// A longer prompt of the same seed starts with the shorter one.
    pub fn prompt(&self, seed: u64, tokens: usize) -> Vec<u32> {
        let mut random = fastrand::Rng::with_seed(seed);
        (0..tokens).map(|_| random.u32(..self.vocabulary)).collect()
    }

    /// Some fields of Spillway's `/status`.
    pub fn status<const N: usize>(&self, names: [&str; N]) -> Result<[f64; N]> {
        let body = self.client.get(self.url("/status")).call()?.into_body();
        let status: Value = serde_json::from_reader(body.into_reader())?;
        ensure!(
            names.iter().all(|name| status[name].is_number()),
            "/status lacks one of {names:?}"
        );
        Ok(names.map(|name| status[name].as_f64().unwrap_or_default()))
    }

    pub fn answer(&self, prompt: &[u32], tokens: usize) -> Result<String> {
        let answer: Value =
            serde_json::from_reader(self.ask(prompt, tokens, false)?.into_reader())?;
        Ok(answer["choices"][0]["text"].as_str().context("an answer has no text")?.into())
    }

    /// The seconds from an answer's first text to its end, as a client sees them.
    pub fn decoding_seconds(&self, prompt: &[u32], tokens: usize) -> Result<f64> {
        let mut start = None;
        for line in BufReader::new(self.ask(prompt, tokens, true)?.into_reader()).lines() {
            let line = line?;
            let Some(data) = line.strip_prefix("data: ") else { continue };
            let event: Value = serde_json::from_str(data)?;
            ensure!(event["error"].is_null(), "the server failed: {}", event["error"]);
            let choice = &event["choices"][0];
            if choice["finish_reason"].is_string() {
                return Ok(start.map_or(0.0, |start: Instant| start.elapsed().as_secs_f64()));
            }
            // A keep-alive has no text.
            if choice["text"] != "" {
                start.get_or_insert_with(Instant::now);
            }
        }
        anyhow::bail!("an answer broke off")
    }

    fn ask(&self, prompt: &[u32], tokens: usize, stream: bool) -> Result<Body> {
        // Any of the likeliest tokens that the answer has not used yet. A stand-in then routes as
        // it does for random tokens, and a draw costs what it does by default.
        let body = json!({
            "prompt": prompt, "max_tokens": tokens, "stream": stream, "seed": 1,
            "temperature": 100, "presence_penalty": 100, "top_k": 40, "top_p": 1, "min_p": 0,
        });
        let request =
            self.client.post(self.url("/v1/completions")).content_type("application/json");
        Ok(request.send(body.to_string())?.into_body())
    }

    fn url(&self, route: &str) -> String {
        format!("http://{HOST}:{}{route}", self.port)
    }
}
