//! `spillway serve`: the model behind an HTTP server.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Args;
use spillway_engine::{Options, Service, Session};
use spillway_server::{
    Fetcher, IMAGE_BYTES, Library, QUEUE_LIMIT, RESERVED_BYTES, Server, Settings,
};

use crate::arguments::{Load, State, Usage, count};
use crate::interrupt::Shutdown;
use crate::library::Installed;
use crate::load;
use crate::log::Log;
use crate::output::note;

const PORT: u16 = 8484;

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    pub load: Load,
    /// The address to listen on. Any but loopback needs --api-key or --no-api-key
    #[arg(long, env = "SPILLWAY_HOST", default_value = "127.0.0.1")]
    pub host: String,
    /// 0 takes a free one [default: 8484, and a free one for launch]
    #[arg(long, env = "SPILLWAY_PORT")]
    pub port: Option<u16>,
    /// The key that clients must send
    #[arg(long, value_name = "KEY", env = "SPILLWAY_API_KEY", hide_env_values = true)]
    pub api_key: Option<String>,
    /// Let anyone who can reach the address use the model, if no key is given
    #[arg(long)]
    pub no_api_key: bool,
    /// A name to answer to, besides localhost and addresses; * for any. Repeatable
    #[arg(long, value_name = "NAME", value_parser = host_name)]
    pub allow_host: Vec<String>,
    /// A site whose pages may call the server, as in https://example.com; * for any. Repeatable
    #[arg(long, value_name = "ORIGIN", value_parser = origin)]
    pub allow_origin: Vec<String>,
    /// A host whose image URLs are fetched; * for any. Repeatable
    #[arg(long, value_name = "HOST", value_parser = host_name, help_heading = "Images")]
    pub allow_image_host: Vec<String>,
    /// Conversations that decode in one batch
    #[arg(long, value_name = "N", value_parser = count(1, 16))]
    pub parallel: Option<usize>,
    /// Load another installed model when a request names it, in place of this one
    #[arg(long)]
    pub switch: bool,
    /// Without --memory, give the expert cache back after so long without a request; 0 is never
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    pub idle_release: u64,
    /// Also log the start of each question and answer, and errors that may quote a request
    #[arg(long)]
    pub log_text: bool,
    #[command(flatten)]
    pub state: State,
}

fn host_name(text: &str) -> Result<String, &'static str> {
    let is_bare = !text.is_empty() && !text.contains([':', '/']);
    is_bare.then(|| text.into()).ok_or("give only the name, as in desktop.local")
}

fn origin(text: &str) -> Result<String, &'static str> {
    let text = text.trim_end_matches('/');
    let is_origin = text.split_once("://").is_some_and(|(_, site)| !site.contains(['/', '*']));
    (is_origin || text == "*")
        .then(|| text.into())
        .ok_or("give a scheme and a host without a path, as in http://localhost:3000")
}

impl Serve {
    /// The engine's options, with room for the server.
    pub fn options(&self) -> Options {
        let mut options = self.state.add_to(self.load.options());
        options.parallel = self.parallel;
        options.constraints = true;
        options.reserved_bytes = RESERVED_BYTES;
        options.image_file_bytes = IMAGE_BYTES as u64;
        options.idle_release =
            (self.idle_release > 0).then(|| Duration::from_secs(self.idle_release));
        options
    }

    pub fn library(&self) -> Arc<dyn Library> {
        let (model, vision) = (&self.load.model, self.load.vision.options());
        let library = Installed::only(model, model_name(model), self.options(), vision);
        Arc::new(if self.switch { library.with_others() } else { library })
    }
}

pub fn serve(arguments: &Serve) -> Result<()> {
    let listener = bind(arguments)?;
    let address = local_address(&listener)?;
    let model = load::open_for(&arguments.load, arguments.options())?;
    let plan = load::plan(&model, &arguments.options())?;
    let library = arguments.library();
    let session = load::load(plan)?;
    let context = session.context();
    let shutdown = Shutdown::listen();
    let _log = Log::start()?;
    let server = start(arguments, listener, session, library)?;
    let name = model_name(&arguments.load.model);
    note(format_args!("Serving {name} with {context} tokens of context at http://{address}"));
    shutdown.wait();
    drop(server);
    Ok(())
}

/// Takes the address. This comes before the model loads, so that a mistake shows at once.
pub fn bind(arguments: &Serve) -> Result<TcpListener> {
    let (Serve { host, api_key, .. }, port) = (arguments, arguments.port.unwrap_or(PORT));
    let is_sendable = |key: &String| !key.is_empty() && key.bytes().all(|b| b.is_ascii_graphic());
    if !api_key.as_ref().is_none_or(is_sendable) {
        let message = "--api-key and SPILLWAY_API_KEY take printable ASCII without spaces, and cannot be empty.";
        return Err(Usage(message.into()).into());
    }
    let addresses = (host.trim_matches(['[', ']']), port).to_socket_addrs();
    let addresses: Vec<_> = addresses
        .map_err(|error| Usage(format!("--host {host} is no address of this machine: {error}.")))?
        .collect();
    let is_private = addresses.iter().all(|address| address.ip().to_canonical().is_loopback());
    if !is_private && api_key.is_none() && !arguments.no_api_key {
        return Err(Usage(format!(
            "--host {host} lets other machines in. Add --api-key KEY, or --no-api-key to serve anyone."
        ))
        .into());
    }
    TcpListener::bind(&*addresses).map_err(|error| {
        anyhow!("cannot listen on {host}, port {port}: {error}. Use another --port or --host.")
    })
}

/// Serves in the background, until the result is dropped.
pub fn start(
    arguments: &Serve,
    listener: TcpListener,
    session: Session,
    library: Arc<dyn Library>,
) -> Result<Server> {
    let mut settings = Settings::new(model_name(&arguments.load.model));
    settings.library = Some(library);
    (settings.switches, settings.logs_text) = (arguments.switch, arguments.log_text);
    settings.api_key.clone_from(&arguments.api_key);
    settings.allowed_hosts =
        [&arguments.allow_host[..], std::slice::from_ref(&arguments.host)].concat();
    settings.allowed_origins.clone_from(&arguments.allow_origin);
    let hosts = arguments.allow_image_host.clone();
    settings.fetcher = (!hosts.is_empty()).then_some(Fetcher { hosts, get: spillway_hub::fetch });
    Ok(Server::start(listener, Service::start(session, QUEUE_LIMIT)?, settings)?)
}

/// Where a client on this machine finds the server.
pub fn local_address(listener: &TcpListener) -> Result<SocketAddr> {
    let mut address = listener.local_addr()?;
    match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    Ok(address)
}

/// A name on Hugging Face as it was given, or the last part of a path.
pub fn model_name(model: &Path) -> String {
    let path =
        model.file_name().map_or_else(|| model.canonicalize().unwrap_or_default(), Into::into);
    match path.file_name().filter(|_| model.exists()) {
        Some(name) => name.to_string_lossy().trim_end_matches(".gguf").into(),
        None => model.to_string_lossy().into(),
    }
}
