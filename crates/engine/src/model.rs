//! A model's files, opened but not loaded.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use spillway_chat::Template;
use spillway_formats::Catalog;
use spillway_tokenizer::Tokenizer;

use crate::{Error, ErrorKind, Message, Options, Plan, Result, Sampling, TokenId, defaults};

/// A model's structure, tokenizer and chat template. It holds no weights, and is cheap to clone.
#[derive(Clone)]
pub struct Model(Arc<Parts>);

struct Parts {
    network: spillway_models::Model,
    files: Vec<PathBuf>,
    // A model can still score tokens without a tokenizer, and continue text without a template.
    tokenizer: Result<Tokenizer>,
    template: Result<Template>,
    sampling: Sampling,
}

/// How a conversation is put to the model.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ChatOptions {
    /// Whether a model that can reason before it answers should. By default, its template decides.
    pub reasoning: Option<bool>,
}

/// The tokens that an answer follows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prompt {
    pub(crate) tokens: Vec<TokenId>,
    pub(crate) turn: Option<Turn>,
}

/// What a chat prompt knows of the answer's turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Turn {
    /// The tokens before it, which the next prompt of the conversation will repeat.
    pub history_tokens: usize,
    pub in_reasoning: bool,
}

impl Prompt {
    /// Tokens to be continued as they are.
    pub fn from_tokens(tokens: Vec<TokenId>) -> Self {
        Self { tokens, turn: None }
    }

    /// All the prompt's tokens.
    pub fn tokens(&self) -> &[TokenId] {
        &self.tokens
    }
}

impl Model {
    /// Opens a GGUF file (or one of a split set), or a Hugging Face or MLX folder. It reads and
    /// checks the headers only.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let catalog = Catalog::open(path.as_ref())?;
        let network = spillway_models::Model::new(&catalog)?;
        let tokenizer = Tokenizer::new(&catalog).map_err(Error::from);
        let template = tokenizer.as_ref().map_err(Error::clone).and_then(|tokenizer| {
            Template::new(&catalog, tokenizer).map_err(|cause| Error::new(ErrorKind::Model, cause))
        });
        let (files, sampling) = (catalog.files().into(), defaults::recommended(catalog.source())?);
        Ok(Self(Arc::new(Parts { network, files, tokenizer, template, sampling })))
    }

    /// The family's name, for people.
    pub fn family(&self) -> &str {
        self.0.network.family()
    }

    /// The number of logits for each position.
    pub fn vocabulary_size(&self) -> usize {
        self.0.network.vocabulary_size()
    }

    /// The longest context that the model was made for.
    pub fn maximum_context(&self) -> usize {
        self.0.network.maximum_context()
    }

    /// The sampling that the model's files recommend.
    pub fn sampling(&self) -> Sampling {
        self.0.sampling.clone()
    }

    /// The tokens of `text`, with none added. A control token that the text spells is recognised.
    pub fn tokenize(&self, text: &str) -> Result<Vec<TokenId>> {
        Ok(self.tokenizer()?.encode(text))
    }

    /// Text to be continued as it is, after the start token if the model has one.
    pub fn raw_prompt(&self, text: &str) -> Result<Prompt> {
        Ok(Prompt::from_tokens([self.tokenizer()?.prefix(), &self.tokenize(text)?].concat()))
    }

    /// A conversation, through the model's own template. A control token that a message spells
    /// stays text.
    pub fn chat_prompt(&self, messages: &[Message], options: &ChatOptions) -> Result<Prompt> {
        let mut variables = spillway_chat::Options::default();
        if let Some(reasoning) = options.reasoning {
            variables = variables.with("enable_thinking", reasoning);
        }
        let template = self.0.template.as_ref().map_err(Error::clone)?;
        let spillway_chat::Prompt { tokens, history_tokens, in_reasoning } = template
            .encode(self.tokenizer()?, messages, &variables)
            .map_err(|cause| Error::new(ErrorKind::Request, cause))?;
        Ok(Prompt { tokens, turn: Some(Turn { history_tokens, in_reasoning }) })
    }

    /// Decides where every byte goes. A budget that cannot work is refused here, with the smallest
    /// one that can.
    pub fn plan(&self, options: &Options) -> Result<Plan> {
        Plan::new(self, options)
    }

    pub(crate) fn network(&self) -> &spillway_models::Model {
        &self.0.network
    }

    pub(crate) fn files(&self) -> &[PathBuf] {
        &self.0.files
    }

    pub(crate) fn tokenizer(&self) -> Result<&Tokenizer> {
        self.0.tokenizer.as_ref().map_err(Error::clone)
    }
}
