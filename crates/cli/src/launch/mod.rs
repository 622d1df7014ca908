//! `spillway launch`: a server, and a coding agent that is pointed at it.

mod agent;
mod claude_flags;
mod title;

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::sync::mpsc;

use anyhow::{Result, anyhow, bail};
use clap::Args;
use spillway_engine::{Model, Options, Plan};

use self::agent::{Agent, Target};
use self::title::Watcher;
use crate::output::{note, warn};
use crate::serve::{self, Serve, Starting};
use crate::servers::{self, Client, Found, Record, Unused, random_key};
use crate::settings::Invocation;
use crate::{load, platform};

/// So many warnings are kept until the agent has left the screen.
const HELD_WARNINGS: usize = 100;

#[derive(Args)]
pub struct Launch {
    agent: Agent,
    /// Load the model here, even if a server of yours has it
    #[arg(long)]
    no_server: bool,
    #[command(flatten)]
    serve: Serve,
    /// Passed to the agent as they are
    #[arg(last = true, value_name = "AGENT_ARGUMENTS")]
    agent_arguments: Vec<OsString>,
}

pub fn launch(mut arguments: Launch, invocation: &Invocation) -> Result<ExitCode> {
    let (name, package) = (arguments.agent.program(), arguments.agent.npm_package());
    let program = platform::find_program(name).ok_or_else(|| {
        anyhow!("{name} is not on the PATH. Install it with `npm install --global {package}`.")
    })?;
    match arguments.find_server() {
        Ok(found) => arguments.share_server(&program, found),
        Err(unused) => arguments.start_server(&program, invocation, unused),
    }
}

impl Launch {
    fn find_server(&self) -> Result<Found, Unused> {
        if self.no_server {
            return Err(Unused::default());
        }
        let (serve, mut wanted) = (&self.serve, self.serve.resources());
        if serve.options().context.is_none() {
            wanted.add_amount("--context", self.agent.least_context() as u64);
        }
        if let Some(port @ 1..) = serve.port {
            wanted.add_flag(format!("--port {port}"));
        }
        let vision = serve.load.vision.options();
        if vision.mmproj.is_some() || vision.image_tokens.is_some() {
            wanted.add_images(&vision);
        }
        servers::find(&serve.load.model, &wanted, |record| match &record.agent {
            Some(agent) => {
                bail!("it would end with its {agent}. Agents can share one from `serve`")
            }
            None => Ok(()),
        })
    }

    fn share_server(&self, program: &Path, found: Found) -> Result<ExitCode> {
        let record = &found.client.record;
        let target = Target {
            url: record.url(),
            key: record.api_key.clone().map_or_else(random_key, Ok)?,
            model_name: found.name.clone(),
            context: self.serve.options().context.unwrap_or(found.count("context") as usize),
            reads_images: found.status["reads_images"] == true && !self.serve.load.vision.no_vision,
        };
        note(format_args!("Using the server at {}.", target.url));
        self.run_agent(program, &target, record)
    }

    fn start_server(
        &mut self,
        program: &Path,
        invocation: &Invocation,
        unused: Unused,
    ) -> Result<ExitCode> {
        self.serve.port.get_or_insert(0);
        let key = self.serve.api_key.clone().map_or_else(random_key, Ok)?;
        if !self.serve.no_api_key {
            self.serve.api_key = Some(key.clone());
        }
        let (serve, listener) = (&self.serve, serve::bind(&self.serve)?);
        let path = load::resolve(&serve.load, serve.options())?;
        let starting = Starting::new(serve, invocation, listener, Some(self.agent.program()))?;
        let model = load::open_path(&path, &serve.load.vision.options())?;
        let (plan, reads_images) =
            (plan(self.agent, &model, serve.options())?, model.check_vision().is_ok());
        // With --switch, another model will need its memory.
        drop(model);
        let (record, model_name) = (starting.record.clone(), serve.model_name(invocation));
        let mut target =
            Target { url: record.url(), key, model_name, context: plan.context(), reads_images };
        // A mistake shows before the model loads.
        self.command(program, &target, &record)?;

        unused.announce();
        let mut session = load::load(plan)?;
        target.context = session.context();
        let (held, warnings) = mpsc::sync_channel(HELD_WARNINGS);
        session.on_warning(move |warning| drop(held.try_send(warning.to_owned())));
        let server = starting.start(session)?;
        let status = self.run_agent(program, &target, &record);
        drop(server);
        warnings.try_iter().for_each(|warning| warn(&warning));
        status
    }

    fn command(&self, program: &Path, target: &Target, record: &Record) -> Result<Command> {
        let mut command = Command::new(program);
        bypass_proxy(&mut command, &record.address.ip().to_string());
        self.agent.point(&mut command, target, &self.agent_arguments).map(|()| command)
    }

    fn run_agent(&self, program: &Path, target: &Target, record: &Record) -> Result<ExitCode> {
        let (name, mut command) = (self.agent.program(), self.command(program, target, record)?);
        note(format_args!("Starting {name} with {} tokens of context.", target.context));
        let _watcher = Watcher::start(Client::new(record.clone()));
        platform::run_in_foreground(&mut command)
    }
}

/// Keeps the requests for `host` away from any proxy that the environment names.
fn bypass_proxy(command: &mut Command, host: &str) {
    let own = |name| std::env::var(name).ok().filter(|hosts| !hosts.is_empty());
    for (name, other) in [("NO_PROXY", "no_proxy"), ("no_proxy", "NO_PROXY")] {
        let hosts = match own(name).or_else(|| own(other)) {
            // Many clients know this wildcard only when it stands alone.
            Some(hosts) if hosts == "*" => hosts,
            Some(hosts) => format!("{hosts},{host}"),
            None => host.to_owned(),
        };
        command.env(name, hosts);
    }
}

/// An automatic context is at least what the agent needs.
fn plan(agent: Agent, model: &Model, mut options: Options) -> Result<Plan> {
    let (least, longest) = (agent.least_context(), model.maximum_context());
    if options.context.is_none() && longest < least {
        bail!(
            "{} needs {least} tokens of context, and this model has {longest}. Use another model, or try --context {longest}.",
            agent.program()
        );
    }
    options.least_context = least;
    load::plan(model, &options)
}
