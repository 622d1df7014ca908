//! A model's files, opened but not loaded, and the prompts that are made with them.

use std::path::Path;
use std::sync::Arc;

use spillway_chat::{Grammars, History, Limits, Template};
use spillway_formats::{Catalog, Source};
use spillway_store::FileSet;
use spillway_tokenizer::Tokenizer;

use crate::options::MOST_HEAD_DRAFTS;
use crate::vision::{Load, Vision, VisionOptions};
use crate::{
    ChatOptions, Drafts, Error, ErrorKind, Fix, Infill, Message, Prompt, Result, Sampling, Setting,
    TokenId, Weights, defaults, draft_head, infill,
};

/// What is longer cannot fit and is not worth encoding.
const MAX_BYTES_PER_TOKEN: usize = 16;
/// Up to here any text is encoded, so that the refusal can count its tokens.
const MIN_LIMIT_BYTES: usize = 1 << 20;

/// A model's structure, tokenizer and chat template. It holds no weights, and is cheap to clone.
#[derive(Clone)]
pub struct Model(Arc<Parts>, Arc<spillway_models::Model>);

struct Parts {
    files: Arc<FileSet>,
    /// The settings that are not in those files.
    configuration: String,
    weights: Weights,
    // A model can still score tokens without a tokenizer, and continue text without a template.
    tokenizer: Result<Tokenizer>,
    template: Result<Template>,
    vision: Result<Vision>,
    unused_draft_head: Option<Error>,
    sampling: Sampling,
    suppressed: Vec<TokenId>,
    grammars: Arc<Grammars>,
}

impl Model {
    /// Opens a GGUF file (or one of a split set), or a Hugging Face or MLX folder. It reads and
    /// checks the headers only, and keeps the files open. Once one of them is written to, the model
    /// and its sessions give only errors.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, &VisionOptions::default())
    }

    /// The same, with a say in how it reads images.
    pub fn open_with(path: impl AsRef<Path>, vision: &VisionOptions) -> Result<Self> {
        let mut catalog = Catalog::open(path.as_ref())?;
        let unused_draft_head = draft_head::take_up(&mut catalog)?;
        let tokenizer = Tokenizer::new(&catalog).map_err(Error::from);
        let template = tokenizer.as_ref().map_err(Error::clone).and_then(|tokenizer| {
            Template::new(&catalog, tokenizer)
                .map_err(|cause| Error::from(cause).of_kind(ErrorKind::Model))
        });
        let (sampling, suppressed) = defaults::recommended(&catalog)?;
        // After the small files, so that a folder which was replaced meanwhile is noticed.
        let files = FileSet::of(&catalog)?;
        let vision = Vision::open((&catalog, &files), &tokenizer, vision)?;
        let image_tokens = vision.as_ref().map_or(0, |vision| vision.most.tokens);
        let network = spillway_models::Model::for_images(&catalog, image_tokens)?;
        let configuration = match catalog.source() {
            Source::Folder(folder) => folder.config.to_string(),
            Source::Gguf(_) => String::new(),
        };
        let parts = Parts {
            files,
            configuration,
            weights: Weights::of(&catalog, &network),
            tokenizer,
            template,
            vision,
            unused_draft_head,
            sampling,
            suppressed,
            grammars: Arc::default(),
        };
        Ok(Self(Arc::new(parts), Arc::new(network)))
    }

    /// The family of the model at `path`, or why it cannot run. This is quicker than opening it.
    pub fn family_at(path: impl AsRef<Path>) -> Result<&'static str> {
        Ok(spillway_models::Model::new(&Catalog::open(path.as_ref())?)?.family())
    }

    /// The family's name, for people.
    pub fn family(&self) -> &str {
        self.network().family()
    }

    /// What its files hold.
    pub fn weights(&self) -> &Weights {
        &self.0.weights
    }

    /// The number of logits for each position.
    pub fn vocabulary_size(&self) -> usize {
        self.network().vocabulary_size()
    }

    /// The longest context that the model was made for.
    pub fn maximum_context(&self) -> usize {
        self.network().maximum_context()
    }

    /// The sampling that the model's files recommend.
    pub fn sampling(&self) -> Sampling {
        self.0.sampling.clone()
    }

    /// The tokens of `text`, with none added. A control token that the text spells is recognised.
    pub fn tokenize(&self, text: &str) -> Result<Vec<TokenId>> {
        Ok(self.tokenizer()?.encode(text))
    }

    /// The same, but a control token or a tag that the text spells stays text.
    pub fn tokenize_plain(&self, text: &str) -> Result<Vec<TokenId>> {
        Ok(self.tokenizer()?.encode_guarded(text, |_| true))
    }

    /// A token's text, which may be part of a character. It is empty beyond the vocabulary.
    pub fn token_bytes(&self, token: TokenId) -> &[u8] {
        self.0.tokenizer.as_ref().map_or(&[], |tokenizer| tokenizer.bytes(token))
    }

    /// Text to be continued as it is, after the start token if the model has one.
    pub fn raw_prompt(&self, text: &str) -> Result<Prompt> {
        self.check_length(text.len())?;
        let (tokenizer, tokens) = (self.tokenizer()?, self.tokenize(text)?);
        Ok(Prompt::from_tokens([tokenizer.prefix(), &tokens, tokenizer.suffix()].concat()))
    }

    /// A gap in a text, for the answer to fill. A control token or a tag that the text spells stays text.
    pub fn infill_prompt(&self, infill: &Infill) -> Result<Prompt> {
        self.check_length(infill.texts().map(String::len).sum())?;
        infill.prompt(self.tokenizer()?)
    }

    /// Whether the vocabulary has the tokens for [`Self::infill_prompt`].
    pub fn fills_in(&self) -> bool {
        self.tokenizer().and_then(infill::markers).is_ok()
    }

    /// A conversation, through the model's own template. A control token or a tag that a message
    /// spells stays text. A schema that cannot be enforced is refused here.
    pub fn chat_prompt(&self, messages: &[Message], options: &ChatOptions) -> Result<Prompt> {
        self.chat_prompt_within(messages, options, usize::MAX, &|| false)
    }

    /// The same, but it gives up once `is_cancelled` holds, and may refuse a prompt of more than
    /// `most_tokens` without making it.
    pub fn chat_prompt_within(
        &self,
        messages: &[Message],
        options: &ChatOptions,
        most_tokens: usize,
        is_cancelled: &(dyn Fn() -> bool + Sync),
    ) -> Result<Prompt> {
        let (template, tokenizer) = (self.template()?, self.tokenizer()?);
        // A template for text would fail on an image, and less clearly.
        if messages.iter().any(|message| !message.images.is_empty()) {
            self.check_vision()?;
        }
        let limits = Limits { bytes: self.limit_bytes(), tokens: most_tokens, is_cancelled };
        let spillway_chat::Prompt { tokens, system_tokens, stable_tokens, turn, images } =
            template.prompt(tokenizer, messages, options, limits)?;
        turn.check(self.grammars(), tokenizer)?;
        let prompt = Prompt {
            system_tokens,
            stable_tokens,
            turn: Some(turn),
            ..Prompt::from_tokens(tokens)
        };
        prompt.with_images(&images, self.0.vision.as_ref())
    }

    /// Refuses a conversation that [`Self::chat_prompt`] would refuse for any model.
    pub fn check_chat(&self, messages: &[Message], options: &ChatOptions) -> Result<()> {
        let (Ok(template), Ok(tokenizer)) = (self.template(), self.tokenizer()) else {
            return Ok(());
        };
        let turn = template.check(tokenizer, messages, options)?;
        Ok(turn.check(self.grammars(), tokenizer)?)
    }

    /// What the next prompt will start with if a user's message follows `messages`, which end
    /// with the answer.
    pub fn history_prompt(&self, messages: &[Message], options: &ChatOptions) -> Result<Prompt> {
        let limits = Limits { bytes: self.limit_bytes(), ..Limits::NONE };
        let history = self.template()?.history(self.tokenizer()?, messages, options, limits);
        let History { tokens, system_tokens, images } = history?;
        let prompt = Prompt { system_tokens, ..Prompt::from_tokens(tokens) };
        prompt.with_images(&images, self.0.vision.as_ref())
    }

    /// A longer text cannot fit the model's longest context, and is refused without being encoded.
    pub fn limit_bytes(&self) -> usize {
        self.maximum_context().saturating_mul(MAX_BYTES_PER_TOKEN).max(MIN_LIMIT_BYTES)
    }

    /// Whether the model can reason before it answers.
    pub fn reasons(&self) -> bool {
        self.0.template.as_ref().is_ok_and(Template::reasons)
    }

    /// Whether the model's own template has a syntax for calls. Any other model is taught one.
    pub fn calls_tools(&self) -> bool {
        self.0.template.as_ref().is_ok_and(Template::calls_tools)
    }

    /// Whether the model reads images, or else why it does not.
    pub fn check_vision(&self) -> Result<()> {
        self.vision().map(drop)
    }

    /// Fails if a file of the decoder's weights has changed since the model was opened.
    pub fn check_files(&self) -> Result<()> {
        Ok(self.files().check()?)
    }

    /// The text of the model's chat template.
    pub fn template_source(&self) -> Option<&str> {
        self.0.template.as_ref().ok().map(Template::source)
    }

    /// Whether the files have a draft head.
    pub fn has_drafts(&self) -> bool {
        self.network().has_drafts()
    }

    /// Why a draft head that lies near the model is passed over, if no other was taken up.
    pub fn unused_draft_head(&self) -> Option<&Error> {
        self.0.unused_draft_head.as_ref()
    }

    pub(crate) fn with_drafts(&self, drafts: Drafts) -> Result<Self> {
        match drafts {
            Drafts::Fixed(0) => Ok(self
                .network()
                .without_drafts()
                .map_or_else(|| self.clone(), |network| Self(self.0.clone(), Arc::new(network)))),
            Drafts::Fixed(_) if !self.has_drafts() => {
                let other = "use files that have one, such as a GGUF with MTP in its name";
                let error =
                    Error::new(ErrorKind::Request, "this model's files have no draft head.");
                Err(error.fixed_by([Fix::Unset(Setting::Drafts), Fix::other(other)]))
            }
            Drafts::Fixed(drafts) if drafts > MOST_HEAD_DRAFTS => {
                let message = format!("{drafts} is out of range. Use at most {MOST_HEAD_DRAFTS}.");
                Err(Error::about(Setting::Drafts, ErrorKind::Request, message))
            }
            _ => Ok(self.clone()),
        }
    }

    pub(crate) fn network(&self) -> &spillway_models::Model {
        &self.1
    }

    /// Rules out the tokens that the model's files say are never to be drawn.
    pub(crate) fn suppress(&self, logits: &mut [f32]) {
        for &token in &self.0.suppressed {
            // Finite, so that a schema which leaves no other token can still be met.
            logits.get_mut(token as usize).into_iter().for_each(|logit| *logit = -1e30);
        }
    }

    pub(crate) fn suppressed_tokens(&self) -> usize {
        self.0.suppressed.len()
    }

    pub(crate) fn configuration(&self) -> &str {
        &self.0.configuration
    }

    pub(crate) fn files(&self) -> &Arc<FileSet> {
        &self.0.files
    }

    /// The most memory that constraints take, with so many answers running.
    pub(crate) fn constraint_bytes(&self, answers: usize) -> u64 {
        self.0.tokenizer.as_ref().map_or(0, |tokenizer| Grammars::bytes(tokenizer, answers) as u64)
    }

    pub(crate) fn grammars(&self) -> &Arc<Grammars> {
        &self.0.grammars
    }

    pub(crate) fn vision(&self) -> Result<&Vision> {
        self.0.vision.as_ref().map_err(Error::clone)
    }

    pub(crate) fn most_image_load(&self) -> Load {
        self.0.vision.as_ref().map_or_else(|_| Load::default(), |vision| vision.most)
    }

    /// What the decoder's tables see at a position of a prompt.
    pub(crate) fn table_token(&self, token: TokenId) -> TokenId {
        self.0.vision.as_ref().map_or(token, |vision| vision.placer.table_token(token))
    }

    fn check_length(&self, bytes: usize) -> Result<()> {
        let limit_bytes = self.limit_bytes();
        if bytes > limit_bytes {
            return Err(spillway_chat::Error::TooLong { limit_bytes }.into());
        }
        Ok(())
    }

    fn template(&self) -> Result<&Template> {
        self.0.template.as_ref().map_err(Error::clone)
    }

    pub(crate) fn tokenizer(&self) -> Result<&Tokenizer> {
        self.0.tokenizer.as_ref().map_err(Error::clone)
    }
}
