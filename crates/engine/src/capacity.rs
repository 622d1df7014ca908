//! What a plan has room for, and the refusal of prompts that go beyond it.

use spillway_ops::SequenceId;

use crate::arena::{Arena, Demand};
use crate::vision::{Load, Vision};
use crate::{Bytes, Error, ErrorKind, Fix, Image, Prompt, Result, Setting, TokenId};

/// The kernel's page tables take 8 bytes for each 4 KiB, and containers count them.
pub const PAGE_TABLE_SHARE: u64 = 500;

/// Beside a card, images get one part in so many of the host memory that the plan has to spare.
pub const IMAGE_SHARE: u64 = 4;

/// The budget that leaves so many bytes to use.
pub fn with_page_tables(bytes: u64) -> u64 {
    bytes + bytes.div_ceil(PAGE_TABLE_SHARE - 1)
}

/// The budgets for the host, and for a discrete GPU.
#[derive(Clone, Copy, Default)]
pub struct Budgets {
    pub host_bytes: u64,
    pub card_bytes: Option<u64>,
}

#[derive(Clone)]
pub struct Capacity {
    pub budgets: Budgets,
    pub arena: Arena,
    /// Host memory for images, beside a card. Without a card, the arena lends it.
    pub image_host_bytes: u64,
    /// What a larger budget could spend on a longer context.
    pub growth_bytes: u64,
    /// [`crate::Options::constraints`].
    pub constraints: bool,
}

impl Capacity {
    /// How many experts the cache holds while decoding at the start of the context.
    pub fn expert_slots(&self) -> usize {
        self.arena.ceiling().slots.min(self.arena.experts)
    }

    /// The longest run of a new prompt that goes through the layers together.
    pub fn prefill_chunk_tokens(&self) -> usize {
        self.arena.chunk_tokens(Demand::alone(0, 0), SequenceId(0), self.arena.context, usize::MAX)
    }

    pub fn check_length(&self, tokens: usize) -> Result<()> {
        let (context, longest) = (self.arena.context, self.arena.model.maximum_context());
        if tokens == 0 {
            return Err(Error::new(
                ErrorKind::Request,
                "the prompt is empty. Give at least one token.",
            ));
        }
        if tokens <= context {
            return Ok(());
        }
        let fixes = if tokens <= longest {
            let enough = (tokens + 1).next_multiple_of(1024).min(longest);
            vec![Fix::set(Setting::Context, enough), Fix::other("shorten it")]
        } else {
            vec![Fix::other(format!("shorten it: this model takes at most {longest}"))]
        };
        let message = format!("the prompt has {tokens} tokens, but the context holds {context}.");
        Err(Error::new(ErrorKind::Context, message).fixed_by(fixes))
    }

    /// Refuses tokens that cannot be read.
    pub fn check(&self, tokens: &[TokenId]) -> Result<()> {
        self.check_length(tokens.len())?;
        self.check_vocabulary(tokens.iter())
    }

    /// The same for a prompt, which may have images.
    pub fn check_prompt(&self, prompt: &Prompt) -> Result<()> {
        self.check_length(prompt.tokens().len())?;
        self.check_vocabulary(prompt.text_tokens())?;
        self.check_images(prompt)
    }

    /// Refuses a prompt whose constraints would take memory that the plan does not have.
    pub fn check_constraints(&self, prompt: &Prompt) -> Result<()> {
        if self.constraints || !prompt.is_constrained() {
            return Ok(());
        }
        let message =
            "this session has no memory planned for schemas or tools. Set `Options::constraints`.";
        Err(Error::new(ErrorKind::Request, message))
    }

    fn check_vocabulary<'a>(&self, mut tokens: impl Iterator<Item = &'a TokenId>) -> Result<()> {
        let size = self.arena.model.vocabulary_size();
        let Some(token) = tokens.find(|&&token| token as usize >= size) else {
            return Ok(());
        };
        let message =
            format!("token {token} is not in this model's vocabulary. Use ids under {size}.");
        Err(Error::new(ErrorKind::Request, message))
    }

    /// Refuses images that this plan cannot read, and names one that can.
    pub fn check_images(&self, prompt: &Prompt) -> Result<()> {
        if prompt.images.is_empty() {
            return Ok(());
        }
        let Vision { placer, tower, .. } = self.arena.model.vision()?;
        if !prompt.images.iter().all(|shown| placer.placed(tower, shown, &prompt.tokens)) {
            let message =
                "the prompt's images were placed for another model. Make it with this one.";
            return Err(Error::new(ErrorKind::Request, message));
        }
        self.check_load(prompt.load)
    }

    /// Earlier images come first, so that a conversation that grows keeps the ones that it had.
    pub fn unreadable_images(&self, prompt: &Prompt) -> Vec<(Image, Error)> {
        let (mut readable, mut unreadable) = (Vec::new(), Vec::new());
        let Ok(vision) = self.arena.model.vision() else { return unreadable };
        // A prompt beyond the context is refused for that, and not for where its images end.
        let within = |load: Load| Load { end: load.end.min(self.arena.context), ..load };
        for shown in &prompt.images {
            readable.push(shown.clone());
            let sound = vision.damaged.check(&shown.image);
            if let Err(error) =
                sound.and_then(|()| self.check_load(within(Load::of(&vision.tower, &readable))))
            {
                unreadable.extend(readable.pop().map(|shown| (shown.image, error)));
            }
        }
        unreadable
    }

    fn check_load(&self, load: Load) -> Result<()> {
        let costs = self.arena.costs;
        let pass = self.arena.shares(Demand::alone(0, 0), load.tokens);
        if load.tokens > costs.maximum_tokens
            || load.scratch_floats.max(pass.scratch_floats) > costs.maximum_scratch_floats
        {
            let message =
                format!("an image of {} tokens is too much for this device.", load.tokens);
            return Err(
                Error::new(ErrorKind::Budget, message).fixed_by([Fix::Lower(Setting::ImageTokens)])
            );
        }
        let Self { image_host_bytes, budgets, growth_bytes, .. } = *self;
        let lacking = self.arena.image_bytes(load).saturating_sub(self.arena.conversation_bytes());
        let on_host = |lacking: u64| {
            (Setting::Memory, budgets.host_bytes, with_page_tables(lacking + growth_bytes))
        };
        let (setting, has, more) = match budgets.card_bytes {
            None if lacking > 0 => on_host(lacking),
            Some(card_bytes) if lacking > 0 => (Setting::GpuMemory, card_bytes, lacking),
            Some(_) if load.host_bytes() > image_host_bytes => {
                on_host(IMAGE_SHARE * (load.host_bytes() - image_host_bytes))
            }
            _ => return Ok(()),
        };
        let message = format!("{} is too small to read this prompt's images.", Bytes(has));
        let fixes =
            [Fix::set(setting, Bytes(has + more).rounded_up()), Fix::other("use smaller images")];
        Err(Error::about(setting, ErrorKind::Budget, message).fixed_by(fixes))
    }
}
