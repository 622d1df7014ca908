//! Choosing the files that a model needs.

use std::collections::BTreeMap;

use spillway_formats::is_draft_head;

use crate::Error;
use crate::error::excerpt;
use crate::listing::{RemoteFile, base_name, is_companion, is_projector};
use crate::name::{ModelName, as_quant};

const FOLDER_FILES: &[&str] = &[
    "config.json",
    "hf_quant_config.json",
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

/// The order in which the usual quantizations are tried: fewer bytes stream faster, but under four
/// bits the answers suffer. Whether one runs is for the loader to say.
const PREFERRED: &[&str] = &[
    "Q4_K_M",
    "Q4_K_S",
    "Q4_K_XL",
    "MXFP4",
    "MXFP4_MOE",
    "Q4_0",
    "IQ4_XS",
    "IQ4_NL",
    "Q4_1",
    "Q5_K_M",
    "Q5_K_S",
    "Q5_0",
    "Q5_1",
    "Q6_K",
    "Q8_0",
];
const FLOATS: &[&str] = &["BF16", "F16", "F32"];
/// The most of a repository's quantizations, and of its draft heads, whose headers are read.
const MAX_SETS: usize = 64;
const MAX_DRAFT_HEADS: usize = 8;

/// The encodings of a vision projector, the most wanted first.
const PROJECTORS: [&str; 4] = ["F16", "BF16", "F32", "Q8_0"];

#[derive(Default)]
pub(crate) struct Selection<'a> {
    /// The shortest quant that leads to it, or None for the folder.
    pub quant: Option<String>,
    pub files: Vec<&'a RemoteFile>,
    /// The file to open, or None for the folder.
    pub entry: Option<String>,
    /// The published ones, the smallest first. One joins `files` once it is known to fit.
    pub draft_heads: Vec<&'a RemoteFile>,
}

type Set<'a> = (&'a str, Vec<&'a RemoteFile>);

/// What `name` means, or None if no quantization has that name.
pub(crate) fn select<'a>(
    all: &'a [RemoteFile],
    name: &ModelName,
) -> Result<Option<Selection<'a>>, Error> {
    let sets = Vec::from_iter(gguf_sets(all));
    match (&name.quant, folder_files(all), sets.is_empty()) {
        (None, Some(files), _) => Ok(Some(Selection { files, ..Selection::default() })),
        (_, _, false) => pick(&sets, name).map(|set| select_set(all, &sets, set, name)).transpose(),
        (Some(_), Some(_), true) => Err(Error::NoQuants(name.with_quant(None).to_string())),
        (_, None, true) => Err(Error::NoWeights(name.with_quant(None).to_string())),
    }
}

/// Every whole model in the repository of `name`, the most wanted first.
pub(crate) fn select_all<'a>(all: &'a [RemoteFile], name: &ModelName) -> Vec<Selection<'a>> {
    let sets = Vec::from_iter(gguf_sets(all));
    let mut ordered = Vec::from_iter(&sets);
    ordered.sort_by_cached_key(|(stem, _)| (rank(stem).is_none(), rank(stem)));
    let ggufs =
        ordered.into_iter().take(MAX_SETS).flat_map(|set| select_set(all, &sets, set, name));
    let folder = folder_files(all).map(|files| Selection { files, ..Selection::default() });
    folder.into_iter().chain(ggufs).collect()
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
        let is_other = is_companion(&file.path)
            || name.ends_with("imatrix")
            || ["imatrix", "eagle3-", "dflash-", "dspark-"]
                .iter()
                .any(|start| name.starts_with(start));
        if !is_other {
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
    let starts: Vec<_> = name.match_indices(['-', '.']).map(|(at, _)| at + 1).collect();
    let start = starts.iter().find(|&&start| bits(&name[start..]).is_some()).or(starts.last());
    &name[start.copied().unwrap_or(0)..]
}

/// The number in a quant such as `UD-IQ2_M`.
fn bits(quant: &str) -> Option<usize> {
    let quant = quant.to_ascii_uppercase();
    let quant = quant.trim_start_matches("UD-");
    let after = ["Q", "IQ", "TQ", "F", "BF", "MXFP", "NVFP"].map(|start| quant.strip_prefix(start));
    after
        .into_iter()
        .flatten()
        .find_map(|rest| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok())
}

/// The least is the default: the usual quants, then the others by their distance from four bits,
/// then floats. The shortest name is the plain form, where there are variants such as `UD-Q4_K_M`.
fn rank(stem: &str) -> Option<[usize; 3]> {
    let place = |quants: &[&str]| quants.iter().position(|quant| has_quant(stem, quant));
    let (group, place) = match (place(PREFERRED), place(FLOATS)) {
        (Some(place), _) => (0, place),
        (None, None) => (1, bits(label(stem))?.abs_diff(4)),
        (None, Some(place)) => (2, place),
    };
    Some([group, place, base_name(stem).len()])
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

/// The set that has the name's quant in its own, or else the default one.
pub(crate) fn pick<'a, 'b, T>(
    sets: &'a [(&'b str, T)],
    name: &ModelName,
) -> Option<&'a (&'b str, T)> {
    let Some(quant) = name.quant.as_deref().map(set_stem) else {
        let ranked = sets.iter().filter(|(stem, _)| sets.len() == 1 || rank(stem).is_some());
        return ranked.min_by_key(|(stem, _)| rank(stem));
    };
    let exact = sets.iter().find(|(stem, _)| as_quant(stem).eq_ignore_ascii_case(quant));
    let partial = sets.iter().filter(|(stem, _)| !name.is_file && has_quant(stem, quant));
    exact.or_else(|| partial.min_by_key(|(stem, _)| base_name(stem).len()))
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

fn select_set<'a>(
    all: &'a [RemoteFile],
    sets: &[Set<'a>],
    (stem, files): &Set<'a>,
    name: &ModelName,
) -> Result<Selection<'a>, Error> {
    let leads_here = |quant: &String| {
        pick(sets, &name.with_quant(Some(quant))).is_some_and(|set| set.0 == *stem)
    };
    let quant = [label(stem), base_name(stem)].map(as_quant).into_iter().find(leads_here);
    let mut files = whole_set(stem, files)?;
    let entry = files.first().map(|file| file.path.clone());
    files.extend(projector(all, stem));
    let mut draft_heads =
        Vec::from_iter(all.iter().filter(|file| is_draft_head(base_name(&file.path))));
    draft_heads.sort_by_key(|file| file.size_bytes);
    draft_heads.truncate(MAX_DRAFT_HEADS);
    Ok(Selection { quant: quant.or_else(|| Some(as_quant(stem))), files, entry, draft_heads })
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
