//! An answer from one of the user's servers.

use std::io::{BufRead, BufReader};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use serde_json::Value;
use spillway_server::Update;
use ureq::http::StatusCode;

use super::screen::Screen;
use crate::interrupt::Interrupted;
use crate::output::Wait;
use crate::servers::{Client, GLANCE, accepted, random_key};

/// A stream has a keep-alive every ten seconds. Glances are counted, and not the time, since this
/// process may be the one that was suspended.
const SILENT_GLANCES: u128 = Duration::from_secs(60).as_millis() / GLANCE.as_millis();
/// Before a server whose queue was full is asked again.
const PAUSE: Duration = Duration::from_millis(500);
/// A shorter wait in the queue is not shown.
const NOTED_GLANCES: u128 = 10;

pub enum Outcome {
    Answered(Value),
    /// Nothing has been shown, so the model can still be asked alone.
    Refused(anyhow::Error),
}

enum Heard {
    QueueFull,
    Refused(anyhow::Error),
    Update(Update),
}

/// `body` is that of `/owner/answer`.
pub fn ask(client: &Client, mut body: Value, screen: &mut Screen) -> Result<Outcome> {
    let (id, url) = (random_key()?, client.record.url());
    body["id"] = id.as_str().into();
    let (sender, heard) = mpsc::channel();
    let listener = client.clone();
    std::thread::spawn(move || listen(&listener, body, &sender));

    let lost = |how| anyhow!("the server at {url} {how} before the answer was whole. Ask again.");
    let (mut wait, mut glances) = (Some(Wait::new()), 0);
    let (mut is_accepted, mut is_cancelled) = (false, false);
    loop {
        match heard.recv_timeout(GLANCE) {
            Ok(Heard::QueueFull) => {}
            Ok(Heard::Refused(cause)) => return Ok(Outcome::Refused(cause)),
            Ok(Heard::Update(update)) => {
                (is_accepted, glances) = (true, 0);
                wait.take_if(|_| !matches!(update, Update::Alive));
                match update {
                    Update::Alive | Update::Started => {}
                    Update::Prefill { done_tokens, total_tokens } => {
                        screen.prefill(done_tokens, total_tokens)
                    }
                    Update::Reasoning(piece) => screen.reasoning(&piece),
                    Update::Text(piece) => screen.text(&piece),
                    Update::Answer(answer) => return Ok(Outcome::Answered(answer)),
                    Update::Error(message) => bail!(message),
                }
            }
            Err(RecvTimeoutError::Timeout) => glances += 1,
            Err(RecvTimeoutError::Disconnected) => return Err(lost("stopped")),
        }
        if is_accepted && glances > SILENT_GLANCES {
            return Err(lost("fell silent"));
        }
        if let Some(wait) = wait.as_ref().filter(|_| glances > NOTED_GLANCES) {
            wait.show(&format!("Waiting for the server at {url}"));
        }
        if screen.flow().is_break() && !std::mem::replace(&mut is_cancelled, true) {
            // An answer that has started ends with what it has so far.
            if client.tell(&format!("/owner/cancel/{id}")).is_err() || wait.is_some() {
                return Err(Interrupted.into());
            }
        }
    }
}

/// It has a thread of its own, so that Ctrl-C is noticed during a read.
fn listen(client: &Client, body: Value, sender: &Sender<Heard>) -> Option<()> {
    let body = serde_json::to_vec(&{ body }).ok()?;
    let response = loop {
        match client.post("/owner/answer", &body) {
            Ok(response) if response.status() == StatusCode::SERVICE_UNAVAILABLE => {
                std::thread::sleep(PAUSE);
                sender.send(Heard::QueueFull).ok()?;
            }
            response => break response.and_then(accepted),
        }
    };
    match response {
        Err(cause) => sender.send(Heard::Refused(cause)).ok(),
        Ok(response) => {
            BufReader::new(response.into_body().into_reader()).lines().try_for_each(|line| {
                sender.send(Heard::Update(serde_json::from_str(&line.ok()?).ok()?)).ok()
            })
        }
    }
}
