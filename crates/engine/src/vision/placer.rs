//! Giving images their positions in a prompt.
//!
//! Each of an image's positions holds an id beyond any vocabulary, drawn from a hash of its file. So
//! whatever compares or saves tokens tells two images apart, and finds the same one again.

use blake3::{Hash, Hasher};
use spillway_images::{Image, Size};
use spillway_models::{Grid, Tower};
use spillway_store::FileSet;
use spillway_tokenizer::Tokenizer;

use super::Shown;
use crate::{Error, ErrorKind, Result, TokenId};

/// The least id of an image's position.
const FIRST_IMAGE_TOKEN: TokenId = 1 << 31;

/// Far beyond any context. A longer prompt is refused before it is built.
const MOST_PROMPT_TOKENS: usize = 1 << 20;

pub struct Placer {
    /// What the chat template writes for an image, and what the decoder's tables see of one.
    placeholder: TokenId,
    around: Option<[TokenId; 2]>,
    /// Of the tower's files, which need not be the decoder's, and of the settings that it is run with.
    identity: Hash,
    image_tokens: Option<usize>,
}

impl Placer {
    pub fn new(
        tower: &Tower,
        files: &FileSet,
        tokenizer: &Tokenizer,
        image_tokens: Option<usize>,
    ) -> Result<Self> {
        let token = |spelling: &str| {
            // One that is not a control token could be spelled in a message.
            tokenizer.token(spelling).filter(|&token| tokenizer.is_control(token)).ok_or_else(
                || {
                    let cause = format!("the model's tokenizer has no control token {spelling}");
                    Error::new(
                        ErrorKind::Model,
                        format!("{cause}, so it reads no images. Send text."),
                    )
                },
            )
        };
        let around = match tower.markers().around {
            Some([before, after]) => Some([token(before)?, token(after)?]),
            None => None,
        };
        let mut identity = Hasher::new_derive_key("spillway vision identity 2");
        identity.update(files.version().as_bytes()).update(format!("{tower:?}").as_bytes());
        let placeholder = token(tower.markers().placeholder)?;
        Ok(Self { placeholder, around, identity: identity.finalize(), image_tokens })
    }

    /// Gives each of `images` its tokens, in the place of the one that the template wrote for it.
    /// `marks` are positions in `tokens`, and move with them.
    pub fn place(
        &self,
        tower: &Tower,
        images: &[Image],
        tokens: &mut Vec<TokenId>,
        mut marks: [&mut usize; 2],
    ) -> Result<Vec<Shown>> {
        let written = std::mem::take(tokens);
        if written.iter().filter(|&&token| token == self.placeholder).count() != images.len() {
            let message = "the model's chat template does not show each of these images. Put them in a user's message, or use another publisher's files.";
            return Err(Error::new(ErrorKind::Request, message));
        }
        let mut shown = Vec::new();
        for token in written {
            if token != self.placeholder {
                tokens.push(token);
                continue;
            }
            let (image, before) = (&images[shown.len()], tokens.len());
            if before > MOST_PROMPT_TOKENS {
                let message = "the images are far beyond the model's context. Send fewer.";
                return Err(Error::new(ErrorKind::Context, message));
            }
            let (grid, side) = (self.grid(tower, image), tower.token_pixels());
            tokens.extend(self.around.map(|[open, _]| open));
            let positions = tokens.len()..tokens.len() + grid.tokens();
            tokens.extend(self.tokens(image, grid));
            tokens.extend(self.around.map(|[_, close]| close));
            let size = Size { width: grid.columns * side, height: grid.rows * side };
            shown.push(Shown { image: image.clone(), grid, size, positions });
            for mark in marks.iter_mut().filter(|mark| ***mark > before) {
                **mark += tokens.len() - before - 1;
            }
        }
        Ok(shown)
    }

    /// Whether an image of `tokens` was placed for this tower, with these options.
    pub fn placed(
        &self,
        tower: &Tower,
        Shown { image, positions, .. }: &Shown,
        tokens: &[TokenId],
    ) -> bool {
        self.tokens(image, self.grid(tower, image)).next() == Some(tokens[positions.start])
    }

    pub fn table_token(&self, token: TokenId) -> TokenId {
        if token < FIRST_IMAGE_TOKEN { token } else { self.placeholder }
    }

    fn grid(&self, tower: &Tower, image: &Image) -> Grid {
        tower.grid(image.size().width, image.size().height, self.image_tokens)
    }

    fn tokens(&self, image: &Image, grid: Grid) -> impl Iterator<Item = TokenId> + use<> {
        let mut hasher = Hasher::new_keyed(self.identity.as_bytes());
        let sides = [grid.rows, grid.columns].map(|side| (side as u64).to_le_bytes());
        let mut stream = hasher.update(image.digest()).update(sides.as_flattened()).finalize_xof();
        (0..grid.tokens()).map(move |_| {
            let mut bytes = [0; 4];
            stream.fill(&mut bytes);
            FIRST_IMAGE_TOKEN | TokenId::from_le_bytes(bytes)
        })
    }
}
