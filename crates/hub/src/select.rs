//! Choosing the files that a model needs.

use std::collections::BTreeMap;

use crate::Error;
use crate::error::excerpt;
use crate::listing::{RemoteFile, base_name, is_projector};
use crate::name::ModelName;

const FOLDER_FILES: &[&str] = &[
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "model.safetensors.index.json",
];

/// The quantizations that the engine reads, about four bits first: fewer bytes stream faster.
const DEFAULT_QUANTS: &[&str] = &[
    "Q4_K_M", "Q4_K_S", "Q4_K_XL", "MXFP4", "Q4_0", "IQ4_XS", "IQ4_NL", "Q4_1", "Q5_K_M", "Q5_K_S",
    "Q5_0", "Q5_1", "Q6_K", "Q8_0", "BF16", "F16", "F32",
];

/// The encodings of a vision projector, the most wanted first.
const PROJECTORS: [&str; 4] = ["F16", "BF16", "F32", "Q8_0"];

pub(crate) struct Selection<'a> {
    pub files: Vec<&'a RemoteFile>,
    /// The file to open, or None for the folder.
    pub entry: Option<String>,
}

pub(crate) fn select<'a>(all: &'a [RemoteFile], name: &ModelName) -> Result<Selection<'a>, Error> {
    let sets = gguf_sets(all);
    match (name.quant, folder_files(all), sets.is_empty()) {
        (None, Some(files), _) => Ok(Selection { files, entry: None }),
        (_, _, false) => select_gguf(all, sets, name),
        (Some(_), Some(_), true) => Err(Error::NoQuants(name.repository.into())),
        (_, None, true) => Err(Error::NoWeights(name.repository.into())),
    }
}

/// What a Hugging Face or MLX folder needs, if `all` is one.
pub(crate) fn folder_files(all: &[RemoteFile]) -> Option<Vec<&RemoteFile>> {
    let is_folder =
        all.iter().any(|file| file.path == "config.json") && all.iter().any(is_safetensors);
    let is_needed =
        |file: &&RemoteFile| FOLDER_FILES.contains(&&*file.path) || is_safetensors(file);
    is_folder.then(|| all.iter().filter(is_needed).collect())
}

/// Subfolders and `consolidated` files hold the same weights again, in other layouts.
fn is_safetensors(file: &RemoteFile) -> bool {
    file.path.ends_with(".safetensors")
        && !file.path.contains('/')
        && !["consolidated", "adapter"].iter().any(|start| file.path.starts_with(start))
}

/// Each set's files, under their path without the shard number and the extension.
pub(crate) fn gguf_sets(all: &[RemoteFile]) -> BTreeMap<&str, Vec<&RemoteFile>> {
    let mut sets: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for file in all {
        let Some(stem) = file.path.strip_suffix(".gguf") else { continue };
        let name = base_name(stem).to_ascii_lowercase();
        let is_companion = is_projector(&file.path)
            || name.ends_with("imatrix")
            || ["imatrix", "mtp-", "eagle3-", "dflash-", "dspark-"]
                .iter()
                .any(|start| name.starts_with(start));
        if !is_companion {
            sets.entry(set_stem(&file.path)).or_default().push(file);
        }
    }
    sets
}

pub(crate) fn set_stem(path: &str) -> &str {
    let stem = path.trim_end_matches(".gguf");
    shard(stem).map_or(stem, |(set, _)| set)
}

/// The quant in a set's name: from the first word that has a digit after a known start.
pub(crate) fn label(stem: &str) -> &str {
    let name = base_name(stem);
    let is_quant = |start: &usize| {
        let rest = name[*start..].to_ascii_uppercase();
        let rest = rest.trim_start_matches("UD-");
        let after = ["Q", "IQ", "TQ", "F", "BF", "MXFP"].map(|start| rest.strip_prefix(start));
        after.into_iter().flatten().any(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
    };
    let starts: Vec<_> = name.match_indices(['-', '.']).map(|(at, _)| at + 1).collect();
    let start = starts.iter().copied().find(is_quant).or(starts.last().copied());
    &name[start.unwrap_or(0)..]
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

/// The set that has `quant` in its name, or else the default one.
pub(crate) fn pick<'a, 'b, T>(
    sets: &'a [(&'b str, T)],
    quant: Option<&str>,
) -> Option<&'a (&'b str, T)> {
    // The shortest name is the plain form, where there are variants such as `UD-Q4_K_M`.
    let matching = |quant: &str| {
        let found = sets.iter().filter(|(stem, _)| has_quant(stem, quant));
        found.min_by_key(|(stem, _)| base_name(stem).len())
    };
    match quant {
        Some(quant) => matching(quant.trim_end_matches(".gguf")),
        None if sets.len() == 1 => sets.first(),
        None => DEFAULT_QUANTS.iter().copied().find_map(matching),
    }
}

/// A set's files in order, if none is missing.
pub(crate) fn whole_set<'a>(
    stem: &str,
    files: &[&'a RemoteFile],
) -> Result<Vec<&'a RemoteFile>, Error> {
    let shard_count = |file: &RemoteFile| {
        file.path.rsplit_once('.').and_then(|(stem, _)| shard(stem)).map_or(1, |(_, count)| count)
    };
    // A repository may hold the same model both whole and split.
    let count = files.iter().map(|file| shard_count(file)).min().unwrap_or(1);
    let mut files: Vec<_> = files.iter().copied().filter(|f| shard_count(f) == count).collect();
    files.sort_by_key(|file| &file.path);
    if files.len() != count {
        let (stem, found) = (excerpt(stem), files.len());
        return Err(Error::BadAnswer(format!("it lists {found} of the {count} parts of {stem}")));
    }
    Ok(files)
}

fn select_gguf<'a>(
    all: &'a [RemoteFile],
    sets: BTreeMap<&str, Vec<&'a RemoteFile>>,
    name: &ModelName,
) -> Result<Selection<'a>, Error> {
    let sets: Vec<_> = sets.into_iter().collect();
    let Some((stem, files)) = pick(&sets, name.quant) else {
        return Err(Error::NoSuchQuant {
            model: name.repository.into(),
            wanted: name.quant.unwrap_or("quantization that is chosen by default").into(),
            offered: excerpt(
                sets.iter().map(|(stem, _)| label(stem)).collect::<Vec<_>>().join(", "),
            ),
        });
    };
    let mut files = whole_set(stem, files)?;
    let entry = files.first().map(|file| file.path.clone());
    files.extend(projector(all, stem));
    Ok(Selection { entry, files })
}

/// The vision projector in the set's folder, or else in the nearest one above it.
fn projector<'a>(all: &'a [RemoteFile], stem: &str) -> Option<&'a RemoteFile> {
    let folder_bytes = |file: &RemoteFile| file.path.len() - base_name(&file.path).len();
    let rank = |file: &&RemoteFile| {
        let encoding = PROJECTORS.iter().position(|quant| has_quant(&file.path, quant));
        (std::cmp::Reverse(folder_bytes(file)), encoding.unwrap_or(PROJECTORS.len()))
    };
    let is_near = |file: &&RemoteFile| stem.starts_with(&file.path[..folder_bytes(file)]);
    all.iter().filter(|file| is_projector(&file.path)).filter(is_near).min_by_key(rank)
}
