//! Images in a prompt.
//!
//! Each of an image's positions holds an id beyond any vocabulary, drawn from a hash of its file. So
//! whatever compares or saves tokens tells two images apart, and finds the same one again.

use std::ops::Range;

use blake3::Hasher;
use spillway_images::{Image, Size};
use spillway_models::Grid;

use super::{Load, Vision};
use crate::{Error, ErrorKind, Prompt, Result, TokenId};

/// The least id of an image's position.
const FIRST_IMAGE_TOKEN: TokenId = 1 << 31;

/// A chunk ends before its images pass so many tokens, since their rows wait on the host.
pub(super) const CHUNK_TOKENS: usize = 2048;
/// Far beyond any context. A longer prompt is refused before it is built.
const MOST_PROMPT_TOKENS: usize = 1 << 20;

#[derive(Clone, Debug)]
pub struct Shown {
    pub image: Image,
    pub grid: Grid,
    pub positions: Range<usize>,
}

impl Vision {
    /// Gives each of `images` its tokens, in the place of the one that the template wrote for it.
    pub fn expand<'a>(
        &self,
        prompt: &mut Prompt,
        images: impl Iterator<Item = &'a Image> + Clone,
    ) -> Result<()> {
        let written = std::mem::take(&mut prompt.tokens);
        let (places, wanted) =
            (written.iter().filter(|&&token| token == self.placeholder), images.clone().count());
        if places.count() != wanted {
            let message = "the model's chat template does not show each of these images. Put them in a user's message, or download the model again.";
            return Err(Error::new(ErrorKind::Request, message));
        }
        let (mut images, marks) = (images, [prompt.system_tokens, prompt.stable_tokens]);
        for (index, &token) in written.iter().enumerate() {
            let Some(image) = (token == self.placeholder).then(|| images.next()).flatten() else {
                prompt.tokens.push(token);
                continue;
            };
            let (before, grid) = (prompt.tokens.len(), self.grid(image));
            if before > MOST_PROMPT_TOKENS {
                let message = "the images are far beyond the model's context. Send fewer.";
                return Err(Error::new(ErrorKind::Context, message));
            }
            prompt.tokens.extend(self.around.map(|[open, _]| open));
            let positions = prompt.tokens.len()..prompt.tokens.len() + grid.tokens();
            prompt.tokens.extend(self.tokens(image));
            prompt.tokens.extend(self.around.map(|[_, close]| close));
            prompt.images.push(Shown { image: image.clone(), grid, positions });
            let added = prompt.tokens.len() - before - 1;
            let moved = [&mut prompt.system_tokens, &mut prompt.stable_tokens];
            moved
                .into_iter()
                .zip(marks)
                .filter(|(_, mark)| index < *mark)
                .for_each(|(at, _)| *at += added);
        }
        prompt.load = Load::of(self, &prompt.images);
        Ok(())
    }

    /// Whether the prompt's images were placed by a model with this tower and these options.
    pub fn made(&self, prompt: &Prompt) -> bool {
        let first = |shown: &Shown| Some(prompt.tokens[shown.positions.start]);
        prompt.images.iter().all(|shown| self.tokens(&shown.image).next() == first(shown))
    }

    pub fn table_token(&self, token: TokenId) -> TokenId {
        if token < FIRST_IMAGE_TOKEN { token } else { self.placeholder }
    }

    /// What the image is resized to.
    pub(super) fn size(&self, grid: Grid) -> Size {
        let side = self.tower.token_pixels();
        Size { width: grid.columns * side, height: grid.rows * side }
    }

    fn grid(&self, image: &Image) -> Grid {
        self.tower.grid(image.size().width, image.size().height, self.image_tokens)
    }

    fn tokens(&self, image: &Image) -> impl Iterator<Item = TokenId> + use<> {
        let (grid, mut hasher) = (self.grid(image), Hasher::new_keyed(self.identity.as_bytes()));
        let sides = [grid.rows, grid.columns].map(|side| (side as u64).to_le_bytes());
        let mut stream = hasher.update(image.digest()).update(sides.as_flattened()).finalize_xof();
        (0..grid.tokens()).map(move |_| {
            let mut bytes = [0; 4];
            stream.fill(&mut bytes);
            FIRST_IMAGE_TOKEN | TokenId::from_le_bytes(bytes)
        })
    }
}

/// The end of a chunk that is about at `positions`, and has each of its images whole. `unread` are
/// those from its start on.
pub fn whole_images(unread: &[Shown], positions: Range<usize>) -> usize {
    let mut tokens = 0;
    for Shown { positions: image, .. } in unread {
        tokens += image.len();
        if image.end > positions.end || tokens > CHUNK_TOKENS {
            let is_first = image.start == positions.start;
            return if is_first { image.end } else { image.start.min(positions.end) };
        }
    }
    positions.end
}
