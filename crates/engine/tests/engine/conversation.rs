//! Conversations with the tiny models, in which a character is about a token.

use spillway_engine::{
    Answer, Backend, ChatOptions, Message, Model, Options, Prompt, Role, Sampling, Session,
};

use crate::fixtures::*;

pub const ANSWER_TOKENS: usize = 8;

/// The opening of an assistant's turn, which a checkpoint may leave out.
pub const OPENING_TOKENS: usize = 12;

pub fn long_options(backend: Backend) -> Options {
    let mut options = options(backend);
    options.context = Some(2048);
    options
}

pub fn words(seed: u64, characters: usize) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..characters).map(|_| random.alphanumeric()).collect()
}

/// Every stop token is ruled out, so that answers have a known length.
pub fn sampling(model: &Model, tokens: usize) -> Sampling {
    let mut sampling = model.sampling();
    (sampling.seed, sampling.max_tokens, sampling.logprobs) = (Some(4), Some(tokens), Some(0));
    sampling.logit_bias =
        (256..model.vocabulary_size() as u32).map(|token| (token, -100.0)).collect();
    sampling
}

/// An answer's tokens, and the very bits of their probabilities.
pub fn fingerprint(answer: &Answer) -> (Vec<u32>, Vec<u32>) {
    (answer.tokens.clone(), answer.logprobs.iter().map(|drawn| drawn.logprob.to_bits()).collect())
}

#[derive(Clone)]
pub struct Conversation(pub Vec<Message>);

impl Conversation {
    pub fn new(system_seed: u64, system_characters: usize) -> Self {
        Self(vec![Message::new(Role::System, words(system_seed, system_characters))])
    }

    /// Adds a question, after an answer that is not the one which was generated.
    pub fn ask(&mut self, seed: u64, characters: usize) -> &mut Self {
        if self.0.len() > 1 {
            self.0.push(Message::new(Role::Assistant, "So it is."));
        }
        self.0.push(Message::new(Role::User, words(seed, characters)));
        self
    }

    pub fn prompt(&self, model: &Model) -> Prompt {
        model.chat_prompt(&self.0, &ChatOptions::default()).unwrap()
    }

    pub fn answer(&self, session: &mut Session) -> Answer {
        let model = session.model().clone();
        session.generate(&self.prompt(&model), &sampling(&model, ANSWER_TOKENS), go_on).unwrap()
    }

    /// Checks the answer against a fresh read, and gives the tokens that were cached and all.
    pub fn checked(&self, session: &mut Session) -> (usize, usize) {
        let answer = self.answer(session);
        let fresh = self.answer(&mut load(session.model(), &long_options(Backend::Cpu)));
        assert_eq!((fresh.stats.cached_tokens, fresh.tokens.len()), (0, ANSWER_TOKENS));
        assert_eq!(fingerprint(&answer), fingerprint(&fresh));
        (answer.stats.cached_tokens, answer.stats.prompt_tokens)
    }
}
