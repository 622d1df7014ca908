//! The answers of `spillway run`: from a running server that has the model, or else from a copy of
//! it in this process.

mod remote;
mod request;
mod screen;

use anyhow::Result;
use serde_json::json;
use spillway_engine::{Event, Options, Prompt, Session};

use self::remote::Outcome;
pub use self::request::{Answer, Ending, Input, Request};
use self::screen::Screen;
use crate::arguments::Run;
use crate::load;
use crate::servers::{self, Found, Resources, Unused};

pub struct Answerer<'a> {
    arguments: &'a Run,
    options: Options,
    is_chat: bool,
    session: Option<Session>,
}

impl<'a> Answerer<'a> {
    pub fn new(arguments: &'a Run, image_file_bytes: u64, is_chat: bool) -> Self {
        let mut options = arguments.state.add_to(arguments.load.options());
        options.image_file_bytes = image_file_bytes;
        options.constraints = arguments.schema.is_some();
        Self { arguments, options, is_chat, session: None }
    }

    /// Loads the model, unless a server could answer such a request. It then gives that one's URL.
    pub fn prepare(&mut self, request: &Request) -> Result<Option<String>> {
        match self.find_server(request) {
            Ok(found) => Ok(Some(found.client.record.url())),
            Err(unused) => self.load(request, unused).map(|_| None),
        }
    }

    /// Calls `wait`. Meanwhile a model in this process fills its caches.
    pub fn rest_during<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        match &mut self.session {
            Some(session) => session.rest_during(wait),
            None => wait(),
        }
    }

    /// `keep` gets the answer before the user is shown that it is over.
    pub fn answer(&mut self, request: &Request, keep: &mut dyn FnMut(&Answer)) -> Result<Answer> {
        let mut loaded_for = None;
        if self.session.is_none() {
            let unused = match self.find_server(request) {
                Ok(found) => match self.ask(&found, request, keep) {
                    Ok(answer) => return answer,
                    Err(unused) => unused,
                },
                Err(unused) => unused,
            };
            loaded_for = Some(self.load(request, unused)?);
        }
        let mut screen = Screen::new(self.arguments.json, self.is_chat);
        let session = self.session.as_mut().expect("it has been loaded");
        let prompt = loaded_for.map_or_else(|| request.prompt(session.model()), Ok)?;
        let sampling = request.flags.over(session.model().sampling());
        let answer = session.generate(&prompt, &sampling, |event| {
            match event {
                Event::Prefill { done_tokens, total_tokens, .. } => {
                    screen.prefill(done_tokens, total_tokens)
                }
                Event::Reasoning(piece) => screen.reasoning(piece),
                Event::Text(piece) => screen.text(piece),
                _ => {}
            }
            screen.flow()
        });
        let answer = answer.map(|answer| Answer::new(json!(answer), request, None));
        screen.finish(answer.inspect(keep).map_err(Into::into))
    }

    fn find_server(&self, request: &Request) -> Result<Found, Unused> {
        let Run { load, no_server: false, .. } = self.arguments else {
            return Err(Unused::default());
        };
        let mut wanted = Resources::of(&self.options);
        if request.messages().iter().any(|message| !message.images.is_empty()) {
            wanted.add_images(&load.vision.options());
        }
        servers::find(&load.model, &wanted, |_| Ok(()))
    }

    fn ask(
        &self,
        Found { client, name, .. }: &Found,
        request: &Request,
        keep: &mut dyn FnMut(&Answer),
    ) -> Result<Result<Answer>, Unused> {
        let mut screen = Screen::new(self.arguments.json, self.is_chat);
        let mut body = request.json();
        body["model"] = name.as_str().into();
        body["context"] = self.options.context.into();
        body["is_chat"] = self.is_chat.into();
        let answer = match remote::ask(client, body, &mut screen) {
            Ok(Outcome::Refused(cause)) => return Err(Unused::because(&client.record, cause)),
            Ok(Outcome::Answered(json)) => {
                Ok(Answer::new(json, request, Some(client.record.url())))
            }
            Err(error) => Err(error),
        };
        Ok(screen.finish(answer.inspect(keep)))
    }

    /// A request that cannot be answered says so before the wait for loading.
    fn load(&mut self, request: &Request, unused: Unused) -> Result<Prompt> {
        let model = load::open_for(&self.arguments.load, self.options.clone())?;
        let prompt = request.prompt(&model)?;
        let plan = load::plan_for_prompt(&model, self.options.clone(), &prompt)?;
        unused.announce();
        self.session = Some(load::load(plan)?);
        Ok(prompt)
    }
}
