//! One run of a case, in a fresh process.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::arguments::Bench;
use crate::case::{Case, Engine, Program, Workload};
use crate::figures::Figure::{self, *};
use crate::figures::{self, Figures, known};
use crate::server::{self, Server};
use crate::{ballast, card, launch, watch};

/// What each turn after the first adds: the last answer, and a file, a test's output or a remark.
pub const ADDED_TOKENS: [usize; 9] = [700, 150, 400, 80, 250, 900, 120, 300, 100];
const TURN_ANSWER_TOKENS: usize = 48;
/// A prompt that picks nearly every expert, and so fills a cache.
const FILLING_TOKENS: usize = 1000;
/// A prompt that is read so soon that answers which start together stay together.
const SHORT_TOKENS: usize = 4;
/// Several times what Spillway takes to notice a shortage, and to trust its end.
const PRESSURE_TIME: Duration = Duration::from_secs(4);
const REGROW_TIME: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Measured {
    pub figures: Figures,
    /// What `spillway bench` printed.
    pub output: Value,
}

pub struct Meter<'a> {
    pub bench: &'a Bench,
    pub model_files: Vec<PathBuf>,
    pub vocabulary: u32,
}

impl Meter<'_> {
    pub fn run(&self, Case { workload, engine, .. }: &Case) -> Result<Measured> {
        let held_bytes = engine.memory_bytes.filter(|_| engine.program == Program::Llama);
        let _ballast = held_bytes.map(ballast::leave_only).transpose()?;
        let work = || match *workload {
            Workload::Prompt(tokens) if engine.program == Program::Ik => {
                self.ik_prompt(engine, tokens)
            }
            Workload::Prompt(tokens) => self.prompt(engine, tokens),
            Workload::Served(tokens) => self.served(engine, tokens),
            Workload::Conversation(tokens) => self.conversation(engine, tokens),
            Workload::Streams(count) => self.streams(engine, count),
            Workload::Drafts(count) => self.drafts(engine, count),
            Workload::Pressure(bytes) => self.pressure(engine, bytes),
        };
        if engine.card_bytes.is_none() {
            return work();
        }
        let (mut measured, peak_bytes) = card::watched(work)?;
        measured.figures.extend(peak_bytes.map(|bytes| (CardPeakBytes, bytes as f64)));
        Ok(measured)
    }

    fn prompt(&self, engine: &Engine, tokens: usize) -> Result<Measured> {
        let mut command = launch::timing(self.bench, engine, tokens);
        self.watched(command.stdout(Stdio::piped()), engine, |child| {
            let printed = BufReader::new(child.stdout.take().expect("it is piped")).lines();
            let results = printed.map_while(Result::ok).flat_map(|line| line.parse::<Value>());
            let output = results.last().context("it ended without a result")?;
            if engine.program != Program::Llama {
                // The last moments of a process can fall between two looks from outside.
                let figures =
                    known([(FootprintBytes, output["stats"]["peak_memory_bytes"].as_f64())]);
                return Ok(Measured { figures, output });
            }
            let speeds =
                [(Prefill, output["speed_pp"].as_f64()), (Decode, output["speed_tg"].as_f64())];
            Ok(Measured { figures: known(speeds), ..Measured::default() })
        })
    }

    fn ik_prompt(&self, engine: &Engine, tokens: usize) -> Result<Measured> {
        let program = self.bench.ik.as_ref().context("--ik is missing")?;
        let mut command = launch::ik_timing(program, self.bench, engine, tokens);
        self.watched(command.stdout(Stdio::null()).stderr(Stdio::piped()), engine, |child| {
            let mut figures = Figures::new();
            for line in BufReader::new(child.stderr.take().expect("it is piped")).split(b'\n') {
                figures.extend(ik_speed(&String::from_utf8_lossy(&line?)));
            }
            ensure!(figures.len() == 2, "it ended without a result");
            Ok(Measured { figures, ..Measured::default() })
        })
    }

    fn served(&self, engine: &Engine, tokens: usize) -> Result<Measured> {
        let decoded = self.bench.decode_tokens;
        self.serving(engine, tokens + decoded, 1, |server| {
            if engine.is_warm {
                server.answer(&server.prompt(1, tokens), decoded)?;
            }
            let totals = || server.status(["generated_tokens", "expert_misses"]);
            let before = totals()?;
            let seconds = server.decoding_seconds(&server.prompt(0, tokens), decoded)?;
            let after = totals()?;
            // An answer's first token comes with its prompt.
            let (decoded, misses) = (after[0] - before[0] - 1.0, after[1] - before[1]);
            ensure!(decoded > 0.0, "the answer ended with its first token");
            Ok(known([(Decode, Some(decoded / seconds)), (Misses, Some(misses / decoded))]))
        })
    }

    /// A coding agent's turns. The history has random tokens in place of the engine's own answers.
    fn conversation(&self, engine: &Engine, first_tokens: usize) -> Result<Measured> {
        let total_tokens = first_tokens + ADDED_TOKENS.iter().sum::<usize>() + TURN_ANSWER_TOKENS;
        self.serving(engine, total_tokens, 1, |server| {
            let (mut tokens, mut seconds) = (0, Vec::new());
            for added_tokens in [first_tokens].into_iter().chain(ADDED_TOKENS) {
                tokens += added_tokens;
                let (prompt, start) = (server.prompt(0, tokens), Instant::now());
                server.answer(&prompt, TURN_ANSWER_TOKENS)?;
                seconds.push(start.elapsed().as_secs_f64());
            }
            Ok(figures::of_turns(&seconds))
        })
    }

    fn streams(&self, engine: &Engine, count: usize) -> Result<Measured> {
        let decoded = self.bench.decode_tokens;
        self.serving(engine, FILLING_TOKENS + count * decoded, count, |server| {
            server.answer(&server.prompt(0, FILLING_TOKENS), 1)?;
            let speed = |seeds: Vec<u64>| -> Result<f64> {
                let totals = || server.status(["generated_tokens", "decode_seconds"]);
                let before = totals()?;
                thread::scope(|scope| {
                    let answer = |seed| server.answer(&server.prompt(seed, SHORT_TOKENS), decoded);
                    let start = |&seed| scope.spawn(move || answer(seed).map(drop));
                    let answers: Vec<_> = seeds.iter().map(start).collect();
                    answers.into_iter().try_for_each(|one| one.join().expect("it does not panic"))
                })?;
                let after = totals()?;
                Ok((after[0] - before[0] - seeds.len() as f64) / (after[1] - before[1]))
            };
            let (alone, together) = (speed(vec![1])?, speed((2..).take(count).collect())?);
            Ok(known([(StreamsGain, Some(together / alone))]))
        })
    }

    fn drafts(&self, engine: &Engine, count: usize) -> Result<Measured> {
        let with = |drafts: &str| {
            let flags = [engine.flags.clone(), vec![format!("--drafts={drafts}")]].concat();
            self.prompt(&Engine { flags, is_warm: true, ..engine.clone() }, FILLING_TOKENS)
        };
        let (drafted, plain) = (with(&count.to_string())?, with("off")?);
        let figures = figures::of_drafts(&plain.output, &drafted.output, count);
        Ok(Measured { figures: figures.context("it timed no drafts")?, ..Measured::default() })
    }

    fn pressure(&self, engine: &Engine, free_bytes: u64) -> Result<Measured> {
        // Under --memory, the cache never gives way.
        let limit = engine.memory_bytes.map(|bytes| launch::size("memory-limit", bytes));
        let flags = engine.flags.iter().cloned().chain(limit).collect();
        let engine = &Engine { flags, memory_bytes: None, ..engine.clone() };
        self.serving(engine, FILLING_TOKENS + self.bench.decode_tokens, 1, |server| {
            let answer =
                || server.answer(&server.prompt(0, FILLING_TOKENS), self.bench.decode_tokens);
            let resident = || server.resident_bytes().map(|bytes| bytes as f64);
            let (first, before) = (answer()?, resident());
            let (second, ballast) = thread::scope(|scope| {
                let (second, ballast) = (scope.spawn(answer), ballast::leave_only(free_bytes));
                (second.join().expect("it does not panic"), ballast)
            });
            let (second, ballast) = (second?, ballast?);
            thread::sleep(PRESSURE_TIME);
            let pressed = resident();
            drop(ballast);
            let freed = Instant::now();
            while server.status(["withheld_bytes"])? != [0.0] {
                ensure!(freed.elapsed() < REGROW_TIME, "the cache did not get its room back");
                thread::sleep(Duration::from_millis(100));
            }
            let regrow_seconds = freed.elapsed().as_secs_f64();
            ensure!(first == second && first == answer()?, "the pressure changed an answer");
            // That prompt was reused, so only another fills the cache again.
            server.answer(&server.prompt(1, FILLING_TOKENS), 1)?;
            Ok(known([
                (BeforeBytes, before),
                (PressedBytes, pressed),
                (AfterBytes, resident()),
                (RegrowSeconds, Some(regrow_seconds)),
            ]))
        })
    }

    fn serving(
        &self,
        engine: &Engine,
        tokens: usize,
        streams: usize,
        drive: impl FnOnce(&Server) -> Result<Figures>,
    ) -> Result<Measured> {
        let mut command = launch::serving(self.bench, engine, tokens, streams);
        let port = server::free_port()?;
        command.args(["--port", &port.to_string()]).stdout(Stdio::null());
        self.watched(&mut command, engine, |child| {
            let figures = drive(&Server::new(child, port, self.vocabulary)?)?;
            Ok(Measured { figures, ..Measured::default() })
        })
    }

    fn watched(
        &self,
        command: &mut Command,
        engine: &Engine,
        drive: impl FnOnce(&mut Child) -> Result<Measured>,
    ) -> Result<Measured> {
        // A resident engine does not need the page cache that its load leaves behind, and for a
        // card the file may lie in memory.
        let counts_cache = engine.memory_bytes.is_some() && engine.card_bytes.is_none();
        let files = if counts_cache { &self.model_files[..] } else { &[] };
        let timeout = Duration::from_secs(self.bench.timeout_seconds);
        let (mut measured, seen_bytes) = watch::watched(command, files, timeout, drive)?;
        let footprint = measured.figures.entry(FootprintBytes).or_default();
        *footprint = footprint.max(seen_bytes as f64);
        Ok(measured)
    }
}

/// From a line such as `llama_print_timings: prompt eval time = ..., 57.10 tokens per second)`.
fn ik_speed(line: &str) -> Option<(Figure, f64)> {
    let (name, rest) = line.strip_prefix("llama_print_timings:")?.split_once('=')?;
    let figure = match name.trim() {
        "prompt eval time" => Prefill,
        "eval time" => Decode,
        _ => return None,
    };
    let (_, speed) = rest.strip_suffix("tokens per second)")?.rsplit_once(',')?;
    Some((figure, speed.trim().parse().ok()?))
}
