//! Which of a repository's quantizations run.

use crate::listing::total_bytes;
use crate::remote::Remote;
use crate::select::{Selection, select, select_all};
use crate::{Error, Preview, Progress, Quantization};

/// What a name leads to on the hub.
pub struct Repository<'a> {
    pub(crate) remote: Remote<'a>,
}

impl Repository<'_> {
    /// Fetches only what is needed to plan the named model, or refuses it. Nothing is kept.
    pub fn preview(&self, mut progress: impl FnMut(Progress)) -> Result<Preview, Error> {
        Ok(self.choose(&mut progress)?.1)
    }

    /// Whether the name leaves the choice among several quantizations open.
    pub fn has_choice(&self) -> bool {
        self.remote.name.quant.is_none()
            && select_all(&self.remote.listing.files, &self.remote.name).len() > 1
    }

    /// Each quantization, the smallest first, with its preview or the reason why it cannot run.
    pub fn previews(
        &self,
        mut progress: impl FnMut(Progress),
    ) -> impl Iterator<Item = Result<(Quantization, Result<Preview, String>), Error>> {
        let mut selections = select_all(&self.remote.listing.files, &self.remote.name);
        selections.sort_by_cached_key(|selection| self.describe(selection).size_bytes);
        selections.into_iter().map(move |mut selection| {
            Ok((
                self.describe(&selection),
                Preview::fetch(&self.remote, &mut selection, &mut progress)?,
            ))
        })
    }

    /// The named model's files, if their headers run. A name without a quant gets the most wanted
    /// one that does.
    pub(crate) fn choose(
        &self,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<(Selection<'_>, Preview), Error> {
        let accept = |selection, preview: Preview, progress: &mut dyn FnMut(Progress)| {
            preview.notes.iter().for_each(|note| progress(Progress::PassingOver { note }));
            Ok((selection, preview))
        };
        let (mut others, mut refused) =
            (select_all(&self.remote.listing.files, &self.remote.name), None);
        if let Some(mut named) = select(&self.remote.listing.files, &self.remote.name)? {
            match Preview::fetch(&self.remote, &mut named, progress)? {
                Ok(preview) => return accept(named, preview, progress),
                Err(cause) => refused = Some((self.describe(&named).name, cause)),
            }
            others.retain(|other| other.entry != named.entry);
        }
        let (stand_in, mut runnable) =
            (refused.as_ref().filter(|_| self.remote.name.quant.is_none()), Vec::new());
        for mut other in others {
            if stand_in.is_none() {
                other.draft_heads.clear();
            }
            let Ok(preview) = Preview::fetch(&self.remote, &mut other, progress)? else { continue };
            if let Some((model, cause)) = stand_in {
                let note = &format!(
                    "{} is taken, since {model} cannot run: {cause}",
                    self.describe(&other).name
                );
                progress(Progress::PassingOver { note });
                return accept(other, preview, progress);
            }
            runnable.push(self.describe(&other));
        }
        runnable.sort_by_key(|quantization| quantization.size_bytes);
        Err(match refused {
            Some((model, cause)) => Error::Refused { model, cause, runnable },
            None => Error::NoSuchQuant {
                model: self.remote.name.with_quant(None).to_string(),
                wanted: self
                    .remote
                    .name
                    .quant
                    .as_deref()
                    .unwrap_or("quantization that is chosen by default")
                    .into(),
                runnable,
            },
        })
    }

    fn describe(&self, selection: &Selection) -> Quantization {
        let weights = selection.files.iter().filter(|file| file.is_weights());
        Quantization {
            name: self.remote.name.with_quant(selection.quant.as_deref()).to_string(),
            size_bytes: total_bytes(weights),
        }
    }
}
