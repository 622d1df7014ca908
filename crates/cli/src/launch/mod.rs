//! `spillway launch`: a server, and a coding agent that is pointed at it.

mod agent;
mod claude_flags;

use std::ffi::OsString;
use std::process::{Command, ExitCode};
use std::sync::mpsc;

use anyhow::{Result, anyhow, bail};
use clap::Args;
use spillway_engine::{Model, Options, Plan};

use self::agent::{Agent, Target};
use crate::output::{note, warn};
use crate::serve::{self, Serve};
use crate::{load, platform};

/// So many warnings are kept until the agent has left the screen.
const HELD_WARNINGS: usize = 100;

#[derive(Args)]
pub struct Launch {
    agent: Agent,
    #[command(flatten)]
    serve: Serve,
    /// Passed to the agent as they are
    #[arg(last = true, value_name = "AGENT_ARGUMENTS")]
    agent_arguments: Vec<OsString>,
}

pub fn launch(Launch { agent, mut serve, agent_arguments }: Launch) -> Result<ExitCode> {
    let (name, package) = (agent.program(), agent.npm_package());
    let program = platform::find_program(name).ok_or_else(|| {
        anyhow!("{name} is not on the PATH. Install it with `npm install --global {package}`.")
    })?;
    serve.port.get_or_insert(0);
    let key = serve.api_key.clone().map_or_else(random_key, Ok)?;
    if !serve.no_api_key {
        serve.api_key = Some(key.clone());
    }
    let listener = serve::bind(&serve)?;
    let address = serve::local_address(&listener)?;

    let model = load::open_for(&serve.load, serve.options())?;
    let (plan, reads_images) =
        (plan(agent, &model, serve.options())?, model.check_vision().is_ok());
    // With --switch, another model will need its memory.
    drop(model);
    let (url, model_name) = (format!("http://{address}"), serve::model_name(&serve.load.model));
    let mut target = Target { url, key, model_name, context: plan.context(), reads_images };
    let command_for = |target: &Target| {
        let mut command = Command::new(&program);
        bypass_proxy(&mut command, &address.ip().to_string());
        agent.point(&mut command, target, &agent_arguments).map(|()| command)
    };
    // A mistake shows before the model loads.
    command_for(&target)?;

    let library = serve.library();
    let mut session = load::load(plan)?;
    target.context = session.context();
    let mut command = command_for(&target)?;
    let (held, warnings) = mpsc::sync_channel(HELD_WARNINGS);
    session.on_warning(move |warning| drop(held.try_send(warning.to_owned())));
    let server = serve::start(&serve, listener, session, library)?;
    note(format_args!("Starting {name} with {} tokens of context.", target.context));
    let status = platform::run_in_foreground(&mut command);
    drop(server);
    warnings.try_iter().for_each(|warning| warn(&warning));
    status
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

/// It keeps the machine's other users out.
fn random_key() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)
        .map_err(|error| anyhow!("cannot draw a key: {error}. Give one with --api-key."))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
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
