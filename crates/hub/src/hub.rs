use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::cache::Cache;
use crate::client::Client;
use crate::elsewhere::{self, Wanted};
use crate::installed::{choose, several};
use crate::listing::Listing;
use crate::name::ModelName;
use crate::pull::Pull;
use crate::remote::Remote;
use crate::select::{Selection, select};
use crate::{
    Error, Installed, Pace, Preview, Progress, Removed, Repository, Source, address, folders,
    preview, token,
};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";

/// Where models come from and where they are kept.
pub struct Hub {
    /// Our own folder. It is needed only for a model that is not given as a path.
    pub home: Option<PathBuf>,
    /// Other tools' folders, in which models are found and never changed.
    pub elsewhere: Vec<(Source, PathBuf)>,
    pub endpoint: String,
    /// Sent to the endpoint, and to no host that it redirects to.
    pub token: Option<String>,
    /// Forbids every request.
    pub is_offline: bool,
    /// Whether a model's headers must run before its weights are fetched. Tests of transfers turn it off.
    pub checks_headers: bool,
    pub pace: Pace,
}

impl Hub {
    /// Reads the variables that `docs/downloads.md` lists.
    pub fn from_environment() -> Self {
        let text = |name| {
            env::var(name).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
        };
        let is_on = |text: String| ["1", "on", "yes", "true"].contains(&&*text.to_lowercase());
        Self {
            home: folders::home(),
            elsewhere: folders::of_other_tools(),
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into()),
            token: token::find(!text("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_on)),
            is_offline: text("HF_HUB_OFFLINE").is_some_and(is_on),
            checks_headers: true,
            pace: Pace::default(),
        }
    }

    /// The path of `model`, with no network: itself if it exists, or else that of the model which
    /// it names. None if that has to be downloaded.
    pub fn find(&self, model: impl AsRef<Path>) -> Result<Option<PathBuf>, Error> {
        let path = model.as_ref();
        let Err(cause) = fs::metadata(path) else { return Ok(Some(path.into())) };
        let Ok(name) = self.parse(&path.to_string_lossy()) else {
            return Err(match cause.kind() {
                ErrorKind::NotFound => Error::NoSuchPath(path.into()),
                _ => Error::Unreadable { path: path.into(), cause },
            });
        };
        Ok(self.own(&name).or_else(|| self.others(&name)).map(|model| model.path))
    }

    /// The path of `model`, which is downloaded if it cannot be [found](Self::find).
    pub fn resolve(
        &self,
        model: impl AsRef<Path>,
        progress: impl FnMut(Progress),
    ) -> Result<PathBuf, Error> {
        let pull = || Ok(self.pull(&model.as_ref().to_string_lossy(), false, progress)?.path);
        self.find(&model)?.map_or_else(pull, Ok)
    }

    /// The same, but a download starts or resumes only once `approve` has accepted its headers.
    pub fn resolve_if<E: From<Error>>(
        &self,
        model: impl AsRef<Path>,
        progress: impl FnMut(Progress),
        approve: impl FnOnce(&Preview) -> Result<(), E>,
    ) -> Result<PathBuf, E> {
        let name = model.as_ref().to_string_lossy();
        let pull = || Ok(self.pull_if(&name, false, progress, Some(approve))?.path);
        self.find(&model)?.map_or_else(pull, Ok)
    }

    /// Makes sure that the hub's newest version is here. With `verifies`, every file is read.
    pub fn pull(
        &self,
        model: &str,
        verifies: bool,
        progress: impl FnMut(Progress),
    ) -> Result<Installed, Error> {
        self.pull_if(model, verifies, progress, None::<fn(&Preview) -> _>)
    }

    fn pull_if<E: From<Error>>(
        &self,
        model: &str,
        verifies: bool,
        mut progress: impl FnMut(Progress),
        approve: Option<impl FnOnce(&Preview) -> Result<(), E>>,
    ) -> Result<Installed, E> {
        let repository @ Repository { remote } = &self.repository(model, &mut progress)?;
        let (name, listing) = (&remote.name, &remote.listing);
        let named = select(&listing.files, name)?;
        if let (Some(selection), None, Some(copy)) = (&named, self.own(name), self.others(name))
            && self.runs(&copy)
            && (Pull { remote, selection, verifies }).is_met_by(&copy, &mut progress)?
        {
            return Ok(copy);
        }
        let cache = &self.cache(name)?;
        let is_settled = |selection: &Selection| {
            let is_here = |file: &&_| cache.has_recorded(file, &listing.commit);
            selection.draft_heads.is_empty()
                && selection.files.iter().all(is_here)
                && self.own(name).is_some_and(|own| self.runs(&own))
        };
        let named = named.filter(|selection| !self.checks_headers || is_settled(selection));
        // An earlier pull has shown that the headers run, but not that `approve` accepts them.
        let checked = || cache.checked(name, listing).filter(|_| approve.is_none());
        let selection = &match named.or_else(checked) {
            Some(selection) => selection,
            None => {
                let (selection, preview) = repository.choose(&mut progress)?;
                approve.map_or(Ok(()), |approve| approve(&preview)).map(|()| selection)?
            }
        };
        Ok(Pull { remote, selection, verifies }.fill(cache, &mut progress)?)
    }

    /// Asks the hub what the repository of `model` holds.
    pub fn repository(
        &self,
        model: &str,
        mut progress: impl FnMut(Progress),
    ) -> Result<Repository<'_>, Error> {
        let name = self.parse(model)?;
        if self.is_offline {
            return Err(Error::Offline(name.to_string()));
        }
        let client = Client::new(&self.endpoint, self.token.as_deref(), self.pace);
        let listing = Listing::fetch(&client, &name, &mut progress)?;
        Ok(Repository { remote: Remote { client, name, listing, vocabulary: Default::default() } })
    }

    /// What a pull that failed has left of `model`, whole or not.
    pub fn remains(&self, model: &str) -> Option<Installed> {
        let name = self.parse(model).ok()?;
        choose(&self.cache(&name).ok()?.models(), &name).cloned()
    }

    /// Our own downloads, finished or not, and then what other tools have.
    pub fn list(&self) -> Vec<Installed> {
        let caches = self.home.iter().flat_map(|home| Cache::all(home));
        let mut models: Vec<_> = caches.flat_map(|cache| cache.models()).collect();
        models.extend(self.in_other_folders(&|_| true));
        let mut seen = std::collections::HashSet::new();
        models.retain(|model| seen.insert(model.path.clone()));
        models
    }

    /// Deletes one of our own downloads, finished or not, and says what it was.
    pub fn remove(&self, model: &str) -> Result<Removed, Error> {
        self.cache(&self.parse(model)?)?.remove(&self.removable(model)?)
    }

    /// What [`Self::remove`] would delete.
    pub fn removable(&self, model: &str) -> Result<Installed, Error> {
        let name = self.parse(model)?;
        let models = self.cache(&name)?.models();
        let Some(chosen) = choose(&models, &name) else {
            return Err(match self.others(&name) {
                _ if name.quant.is_none() && !models.is_empty() => several(&models),
                Some(copy) => Error::NotOurs { tool: copy.source, path: copy.path },
                None => Error::NotInstalled(name.to_string()),
            });
        };
        // The default among several is good enough to run, but not to delete.
        let is_guess = name.quant.is_none() && chosen.name.contains(':');
        if is_guess && models.iter().any(|other| other.path != chosen.path) {
            return Err(several(&models));
        }
        Ok(chosen.clone())
    }

    fn cache(&self, name: &ModelName) -> Result<Cache, Error> {
        Ok(Cache::new(
            self.home.as_deref().ok_or(Error::NoHome)?,
            &name.with_quant(None).to_string(),
        ))
    }

    fn own(&self, name: &ModelName) -> Option<Installed> {
        let mut models = self.cache(name).ok()?.models();
        models.retain(|model| model.is_whole);
        choose(&models, name).cloned()
    }

    fn others(&self, name: &ModelName) -> Option<Installed> {
        let models = match &name.revision {
            None => self.in_other_folders(&|other| other.eq_ignore_ascii_case(&name.repository)),
            Some(revision) => {
                Vec::from_iter(self.elsewhere.iter().flat_map(|(source, root)| {
                    elsewhere::of_revision(*source, root, name, revision)
                }))
            }
        };
        choose(&models, name).cloned()
    }

    fn in_other_folders(&self, wanted: Wanted) -> Vec<Installed> {
        let models = |(source, root): &(Source, PathBuf)| elsewhere::models(*source, root, wanted);
        self.elsewhere.iter().flat_map(models).collect()
    }

    fn runs(&self, model: &Installed) -> bool {
        !self.checks_headers || preview::open(&model.path).is_ok()
    }

    fn parse(&self, model: &str) -> Result<ModelName, Error> {
        let name = address::parse(model, &self.endpoint).or_else(|| ModelName::parse(model));
        name.ok_or_else(|| Error::NotAName(model.into()))
    }
}
