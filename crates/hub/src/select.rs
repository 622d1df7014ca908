//! Choosing the files that a model needs.

use std::collections::BTreeMap;

use crate::Error;
use crate::error::excerpt;
use crate::listing::RemoteFile;
use crate::name::ModelName;

const FOLDER_FILES: [&str; 9] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "model.safetensors.index.json",
];

/// The quantizations that the engine reads, about four bits first: fewer bytes stream faster.
const DEFAULT_QUANTS: [&str; 12] = [
    "Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q5_K_S", "Q5_0", "Q5_1", "Q6_K", "Q8_0", "BF16", "F16",
    "F32",
];

pub(crate) struct Selection<'a> {
    pub files: Vec<&'a RemoteFile>,
    /// The file to open, or None for the folder.
    pub entry: Option<String>,
}

pub(crate) fn select<'a>(all: &'a [RemoteFile], name: &ModelName) -> Result<Selection<'a>, Error> {
    let has_folder =
        all.iter().any(|file| file.path == "config.json") && all.iter().any(is_safetensors);
    let sets = gguf_sets(all);
    match (name.quant, has_folder, sets.is_empty()) {
        (None, true, _) => {
            let is_needed =
                |file: &&RemoteFile| FOLDER_FILES.contains(&&*file.path) || is_safetensors(file);
            Ok(Selection { files: all.iter().filter(is_needed).collect(), entry: None })
        }
        (_, _, false) => select_gguf(sets, name),
        (Some(_), true, true) => Err(Error::NoQuants(name.repository.into())),
        (_, false, true) => Err(Error::NoWeights(name.repository.into())),
    }
}

/// Subfolders and `consolidated` files hold the same weights again, in other layouts.
fn is_safetensors(file: &RemoteFile) -> bool {
    file.path.ends_with(".safetensors")
        && !file.path.contains('/')
        && !["consolidated", "adapter"].iter().any(|start| file.path.starts_with(start))
}

/// Each set's files, under their path without the shard number and the extension.
fn gguf_sets(all: &[RemoteFile]) -> BTreeMap<&str, Vec<&RemoteFile>> {
    let mut sets: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for file in all {
        let Some(stem) = file.path.strip_suffix(".gguf") else { continue };
        let name = base_name(stem).to_ascii_lowercase();
        let is_companion = name.contains("mmproj")
            || name.ends_with("imatrix")
            || ["imatrix", "mtp-"].iter().any(|start| name.starts_with(start));
        if !is_companion {
            sets.entry(shard(stem).map_or(stem, |(set, _)| set)).or_default().push(file);
        }
    }
    sets
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// `NAME-00001-of-00003` gives the name and the count.
fn shard(stem: &str) -> Option<(&str, usize)> {
    let (rest, count) = stem.rsplit_once("-of-")?;
    let (set, number) = rest.rsplit_once('-')?;
    number.parse::<usize>().ok()?;
    Some((set, count.parse().ok()?))
}

/// Whether `quant` is a whole word of `stem`: `F16` is not in `BF16`, nor `Q4_K` in `Q4_K_M`.
fn has_quant(stem: &str, quant: &str) -> bool {
    let (stem, quant) = (stem.to_ascii_uppercase(), quant.to_ascii_uppercase());
    stem.match_indices(&quant).any(|(start, _)| {
        let (before, after) = (&stem[..start], &stem[start + quant.len()..]);
        (before.is_empty() || before.ends_with(['-', '.', '_', '/']))
            && (after.is_empty() || after.starts_with(['-', '.', '/']))
    })
}

fn select_gguf<'a>(
    sets: BTreeMap<&str, Vec<&'a RemoteFile>>,
    name: &ModelName,
) -> Result<Selection<'a>, Error> {
    // The shortest name is the plain form, where there are variants such as `UD-Q4_K_M`.
    let matching = |quant: &str| {
        let found = sets.iter().filter(|(stem, _)| has_quant(stem, quant));
        found.min_by_key(|(stem, _)| base_name(stem).len())
    };
    let found = match name.quant {
        Some(quant) => matching(quant.trim_end_matches(".gguf")),
        None if sets.len() == 1 => sets.iter().next(),
        None => DEFAULT_QUANTS.into_iter().find_map(matching),
    };
    let Some((stem, files)) = found else {
        let labels = sets.keys().filter_map(|stem| stem.rsplit(['-', '.', '/']).next());
        return Err(Error::NoSuchQuant {
            model: name.repository.into(),
            wanted: name.quant.unwrap_or("quantization that is chosen by default").into(),
            offered: excerpt(labels.collect::<Vec<_>>().join(", ")),
        });
    };
    let shard_count = |file: &RemoteFile| {
        shard(file.path.trim_end_matches(".gguf")).map_or(1, |(_, count)| count)
    };
    // A repository may hold the same model both whole and split.
    let count = files.iter().map(|file| shard_count(file)).min().unwrap_or(1);
    let mut files: Vec<_> = files.iter().copied().filter(|f| shard_count(f) == count).collect();
    files.sort_by_key(|file| &file.path);
    if files.len() != count {
        let (stem, found) = (excerpt(stem), files.len());
        return Err(Error::BadAnswer(format!("it lists {found} of the {count} parts of {stem}")));
    }
    Ok(Selection { entry: files.first().map(|file| file.path.clone()), files })
}
