//! Draft heads that were converted by themselves, into GGUF files of their own.

use std::path::{Path, PathBuf};

use crate::gguf::Header;
use crate::tensor::Tensors;
use crate::{Error, Metadata, Result, folder};

/// Whether a file has the name that llama.cpp's converter gives to a draft head.
pub fn is_draft_head(file_name: &str) -> bool {
    file_name.to_ascii_lowercase().starts_with("mtp-") && file_name.ends_with(".gguf")
}

/// The heads in the model's folder and its `MTP`. A quantization that is split, or whose folder is
/// named for it, shares those of the folder above.
pub(crate) fn near(model: &Path) -> Vec<PathBuf> {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let model = std::path::absolute(model).unwrap_or_default();
    let own = name(&model);
    let shares = own.contains("-of-") || model.parent().is_some_and(|it| own.contains(&name(it)));
    let folders = model.ancestors().skip(1).take(if shares { 2 } else { 1 });
    let within = |folder: PathBuf| {
        let names = folder::list(&folder).unwrap_or_default().into_iter();
        names.filter(|name| is_draft_head(name)).map(move |name| folder.join(name))
    };
    folders.flat_map(|folder| [folder.to_owned(), folder.join("MTP")]).flat_map(within).collect()
}

/// A head's file describes the model with one more layer. Only that layer's tensors are taken.
pub(crate) fn add(path: &Path, model: &Metadata, tensors: &mut Tensors) -> Result<()> {
    let architecture = model.string("general.architecture").unwrap_or_default();
    let shape = |metadata: &Metadata| {
        let [width, experts, layers, heads] =
            ["embedding_length", "expert_count", "block_count", "nextn_predict_layers"]
                .map(|key| metadata.integer(&format!("{architecture}.{key}")).unwrap_or(0));
        (width, experts, layers.saturating_sub(heads))
    };
    let (mut head, own @ (.., layers)) = (Header::read(path)?, shape(model));
    if shape(&head.metadata) != own {
        return Err(Error::unexpected(path, "was made for a model of another shape"));
    }
    head.tensors.retain(|(name, _)| name.starts_with(&format!("blk.{layers}.")));
    if !head.tensors.iter().any(|(name, _)| name.ends_with(".nextn.enorm.weight")) {
        return Err(Error::unexpected(path, "does not name its tensors as llama.cpp does"));
    }
    head.add_to(tensors).map(drop)
}
