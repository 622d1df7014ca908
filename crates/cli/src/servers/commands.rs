//! `spillway ps` and `stop`.

use anyhow::{Result, anyhow, bail};
use clap::Args;
use serde_json::{Value, json};
use spillway_engine::Bytes;

use super::client::{Client, GLANCE};
use super::progress;
use super::record::Record;
use crate::output::{self, Wait, line, note, one_line};

const NONE: &str = "No server of yours is running.";

#[derive(Args)]
pub struct Ps {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct Stop {
    /// Its address, port or model, as `ps` shows them [default: the only one]
    server: Option<String>,
    /// End every server that `serve` started
    #[arg(long, conflicts_with = "server")]
    all: bool,
}

fn describe(record: &Record) -> Value {
    let (state, status) = match () {
        _ if record.is_loading() => ("loading", Value::Null),
        _ => match Client::new(record.clone()).status() {
            Ok(status) if status["closed"] == true => ("unloaded", status),
            Ok(status) => ("ready", status),
            Err(_) => ("unresponsive", Value::Null),
        },
    };
    let first = record.models.first().map(|offer| &*offer.name);
    json!({
        "url": record.url(), "pid": record.pid, "agent": record.agent, "state": state,
        "model": status["model"].as_str().or(first), "backend": status["backend"],
        "context": status["context"], "memory_bytes": status["memory_bytes"],
        "resident_bytes": status["resident_bytes"],
        "requests": status["requests"].as_array().cloned().unwrap_or_default(),
    })
}

pub fn ps(arguments: &Ps) -> Result<()> {
    let servers = Vec::from_iter(Record::all().iter().map(describe));
    if arguments.json {
        return output::json(&json!({ "servers": servers }));
    }
    if servers.is_empty() {
        note(NONE);
    }
    for server in &servers {
        let text = |field| server[field].as_str().map(one_line);
        let bytes = |field| server[field].as_u64().map(Bytes);
        let memory = bytes("resident_bytes").zip(bytes("memory_bytes"));
        let columns = [
            text("url"),
            text("model"),
            text("state"),
            memory.map(|(resident, budget)| format!("{resident} of {budget}")),
            server["context"].as_u64().map(|tokens| format!("{tokens} tokens of context")),
            text("agent").map(|agent| format!("for {agent}")),
        ];
        line(Vec::from_iter(columns.into_iter().flatten()).join("  "))?;
        for request in progress::requests(server) {
            line(format_args!("  request {}: {request}", request.id))?;
        }
    }
    Ok(())
}

pub fn stop(Stop { server, all }: &Stop) -> Result<()> {
    let mut records = Record::all();
    match server {
        Some(name) => records.retain(|record| is_named(record, name)),
        None if *all || records.len() > 1 => records.retain(|record| record.agent.is_none()),
        None => {}
    }
    match (&records[..], server) {
        ([], Some(name)) => bail!("no server of yours is {name:?}. `spillway ps` shows them."),
        ([], None) => note("No server that `serve` started is running."),
        ([_, _, ..], _) if !all => {
            let urls = Vec::from_iter(records.iter().map(Record::url)).join(", ");
            bail!("several servers are running: {urls}. Name one, or use --all.")
        }
        _ => {}
    }
    Vec::from_iter(records.into_iter().map(end)).into_iter().collect()
}

fn is_named(record: &Record, name: &str) -> bool {
    let address = name.trim_start_matches("http://").trim_end_matches('/');
    let port = address.trim_start_matches("localhost").trim_start_matches(':');
    address == record.address.to_string()
        || port == record.address.port().to_string()
        || describe(record)["model"].as_str().is_some_and(|own| own.eq_ignore_ascii_case(name))
}

/// It returns once the server has saved its conversations, and freed its memory and its port.
fn end(record: Record) -> Result<()> {
    let (url, pid) = (record.url(), record.pid);
    if let Some(agent) = &record.agent {
        bail!("the server at {url} was launched for {agent}, and ends with it. Leave {agent}.");
    }
    let (client, wait) = (Client::when_loaded(record), Wait::new());
    if let Err(cause) = client.tell("/owner/stop")
        && client.record.is_running()
    {
        return Err(anyhow!("the server at {url} cannot be stopped: {cause}. End process {pid}."));
    }
    while client.record.is_running() {
        wait.show("Saving its conversations");
        std::thread::sleep(GLANCE);
    }
    drop(wait);
    note(format_args!("Stopped the server at {url}."));
    Ok(())
}
