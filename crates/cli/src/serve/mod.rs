//! `spillway serve`: the model behind an HTTP server.

mod address;
mod flags;
mod library;

use std::net::TcpListener;
use std::sync::Arc;

use anyhow::Result;
use spillway_engine::{Service, Session};
use spillway_server::{Fetcher, Owner, QUEUE_LIMIT, Server, Settings};

pub use self::address::bind;
pub use self::flags::Serve;
use self::library::Installed;
pub use self::library::plain_name;
use crate::interrupt::Shutdown;
use crate::load;
use crate::log::Log;
use crate::output::{note, warn};
use crate::servers::{Offer, Published, Record, random_key};
use crate::settings::Invocation;

pub fn serve(arguments: &Serve, invocation: &Invocation) -> Result<()> {
    let listener = bind(arguments)?;
    let path = load::resolve(&arguments.load, arguments.options())?;
    let starting = Starting::new(arguments, invocation, listener, None)?;
    let model = load::open_path(&path, &arguments.load.vision.options())?;
    let session = load::load(load::plan(&model, &arguments.options())?)?;
    // With --switch, another model will need its memory.
    drop(model);
    let (name, context) = (arguments.model_name(invocation), session.context());
    let (url, shutdown) =
        (starting.record.url(), Shutdown::listen(starting.owner.wants_stop.clone()));
    let _log = Log::start()?;
    let server = starting.start(session)?;
    note(format_args!("Serving {name} with {context} tokens of context at {url}"));
    shutdown.wait();
    drop(server);
    Ok(())
}

/// A server whose model has yet to load. The user's other commands wait for it.
pub struct Starting<'a> {
    arguments: &'a Serve,
    listener: TcpListener,
    settings: Settings,
    owner: Owner,
    pub record: Record,
    published: Option<Published>,
}

/// It serves in the background until it is dropped. Its record goes last, which `stop` waits for.
pub struct Running {
    _server: Server,
    _published: Option<Published>,
}

impl<'a> Starting<'a> {
    pub fn new(
        arguments: &'a Serve,
        invocation: &Invocation,
        listener: TcpListener,
        agent: Option<&str>,
    ) -> Result<Self> {
        arguments.defaults.check()?;
        let address = address::local_address(&listener)?;
        let mut settings = Settings::new(arguments.model_name(invocation));
        settings.api_key.clone_from(&arguments.api_key);
        settings.allowed_hosts =
            [&arguments.allow_host[..], std::slice::from_ref(&arguments.host)].concat();
        settings.allowed_origins.clone_from(&arguments.allow_origin);
        let hosts = arguments.allow_image_host.clone();
        settings.fetcher =
            (!hosts.is_empty()).then_some(Fetcher { hosts, get: spillway_hub::fetch });

        let library = Installed::find(invocation)?;
        let offers = library.entries().iter().map(|entry| {
            let mut resources = entry.flags.resources();
            resources.add_images(&entry.flags.load.vision.options());
            resources.add_flag(format!("--port {}", address.port()));
            Offer::new(&entry.names[0], &entry.path, resources)
        });
        let owner = Owner { secret: random_key()?, wants_stop: Arc::default() };
        let mut record = Record::new(address, owner.secret.clone(), offers.collect());
        (record.api_key, record.agent) = (arguments.api_key.clone(), agent.map(String::from));
        settings.library = Some(Arc::new(library));
        (settings.switches, settings.logs_text) = (arguments.switch, arguments.log_text);
        let published = record.publish().inspect_err(warn_unlisted).ok();
        Ok(Self { arguments, listener, settings, owner, record, published })
    }

    pub fn start(mut self, session: Session) -> Result<Running> {
        self.settings.defaults = self.arguments.defaults.defaults(session.model());
        self.settings.owner = Some(self.owner);
        let server =
            Server::start(self.listener, Service::start(session, QUEUE_LIMIT)?, self.settings)?;
        self.published
            .take_if(|published| published.set_ready().inspect_err(warn_unlisted).is_err());
        Ok(Running { _server: server, _published: self.published })
    }
}

fn warn_unlisted(cause: &std::io::Error) {
    warn(&format!("`run` and `ps` will not find this server: {cause}."));
}
