//! Finding the model in a folder.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::shards::{self, ShardName};
use crate::tensor::Tensors;
use crate::{
    Error, ErrorKind, Result, Source, gguf, index, is_draft_head, quantization, read_text,
    safetensors,
};

const CONFIG: &str = "config.json";
/// ModelOpt's settings, of which `config.json` may have no copy.
const MODELOPT_CONFIG: &str = "hf_quant_config.json";
const INDEX: &str = "model.safetensors.index.json";
const SINGLE_FILE: &str = "model.safetensors";
/// Configurations that list every tensor's quantization reach a few hundred kilobytes.
const MAXIMUM_CONFIG_BYTES: usize = 2 << 20;

/// A Hugging Face or MLX folder.
#[derive(Debug)]
pub struct Folder {
    pub path: PathBuf,
    /// The object in `config.json`.
    pub config: Value,
    /// Whether MLX wrote the weights, quantized or not.
    pub mlx: bool,
    /// The rows and columns of FP8's blocks that the configuration names.
    pub(crate) blocks: Vec<[usize; 2]>,
}

impl Folder {
    pub fn config_path(&self) -> PathBuf {
        self.path.join(CONFIG)
    }
}

/// Whether `path` names a file that only makes sense with the rest of its folder.
pub(crate) fn is_member(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name == CONFIG || name == INDEX || name.ends_with(".safetensors")
}

pub(crate) fn open(path: &Path) -> Result<(Tensors, Source)> {
    let names = list(path)?;
    let Some(shard_names) = safetensors_names(path, &names)? else {
        let (tensors, metadata) = gguf::open(&only_gguf(path, &names)?)?;
        return Ok((tensors, Source::Gguf(metadata)));
    };
    let config = read_config(&path.join(CONFIG))?;
    if names.contains(MODELOPT_CONFIG) {
        read_config(&path.join(MODELOPT_CONFIG))?;
    }
    refuse_additions(path, &names)?;
    let mut mlx = config["quantization"].is_object();
    let mut tensors = Tensors::default();
    for shard in shards::locate(path, &shard_names)? {
        mlx |= safetensors::add_file(&shard, &mut tensors)?;
    }
    tensors.join_mxfp4()?;
    tensors.rename_packed();
    // Otherwise one version's settings could be paired with the next one's weights.
    if read_config(&path.join(CONFIG))? != config {
        return Err(Error::changed(&path.join(CONFIG)));
    }
    let blocks = quantization::block_sizes(&config);
    Ok((tensors, Source::Folder(Folder { path: path.to_owned(), config, mlx, blocks })))
}

/// Refuses the files that tell other programs to change the weights, or what they multiply.
fn refuse_additions(path: &Path, names: &BTreeSet<String>) -> Result<()> {
    let has_adapter = names.contains("adapter_config.json")
        && names.iter().any(|name| name.starts_with("adapter_model."));
    let (cause, fix) = if names.contains("hadamard_packing.json") {
        ("has rotated weights (`hadamard_packing.json`)", "Use a version of the model without them")
    } else if has_adapter {
        let fix = "Merge the adapter into the weights, and take its files out of the folder";
        ("has an adapter (`adapter_config.json`)", fix)
    } else {
        return Ok(());
    };
    Err(Error::unsupported(path, format!("{cause}, which is not supported"), fix))
}

/// Leaves out hidden files, such as the `._` twins that macOS writes on other file systems.
pub(crate) fn list(path: &Path) -> Result<BTreeSet<String>> {
    let failed = |error| Error::io(path, &error);
    let mut names = BTreeSet::new();
    for entry in fs::read_dir(path).map_err(failed)? {
        let name = entry.map_err(failed)?.file_name().into_string().ok();
        names.extend(name.filter(|name| !name.starts_with('.')));
    }
    Ok(names)
}

fn safetensors_names(path: &Path, names: &BTreeSet<String>) -> Result<Option<Vec<String>>> {
    // The order is that of transformers; mlx-lm needs no index.
    if names.contains(SINGLE_FILE) {
        return Ok(Some(vec![SINGLE_FILE.to_owned()]));
    }
    if names.contains(INDEX) {
        return index::shard_names(&path.join(INDEX)).map(Some);
    }
    let mut shards = names.iter().filter(|name| name.ends_with(".safetensors"));
    Ok(shards.find_map(|name| ShardName::parse(name)).map(|shard| shard.all()))
}

/// A file of the folder's one GGUF set. Vision projectors and draft heads beside it do not count.
fn only_gguf(path: &Path, names: &BTreeSet<String>) -> Result<PathBuf> {
    let set_of = |name: &str| ShardName::parse(name).map_or(name.into(), |shard| shard.sibling(1));
    let is_companion = |name: &str| name.contains("mmproj") || is_draft_head(name);
    let mut files = names.iter().filter(|name| name.ends_with(".gguf") && !is_companion(name));
    let Some(first) = files.next() else { return Err(no_weights(path, names)) };
    match files.find(|name| set_of(name) != set_of(first)) {
        None => Ok(path.join(first)),
        Some(other) => {
            let cause = format!("holds more than one GGUF model (`{first}`, `{other}`)");
            Err(Error::unsupported(path, cause, "Give the path of the one to use"))
        }
    }
}

fn no_weights(path: &Path, names: &BTreeSet<String>) -> Error {
    let is_pickle = |name: &&String| {
        name.starts_with("pytorch_model") || [".pt", ".pth"].iter().any(|end| name.ends_with(end))
    };
    match names.iter().find(is_pickle) {
        Some(name) => {
            let cause = format!("has its weights only as a PyTorch pickle (`{name}`)");
            Error::unsupported(path, cause, "Download a safetensors or GGUF version of the model")
        }
        None => {
            let cause = format!("holds no {SINGLE_FILE}, safetensors shards or GGUF file");
            let fix = "Check the path, and that the download finished";
            Error::new(ErrorKind::Missing, path, cause, fix)
        }
    }
}

fn read_config(path: &Path) -> Result<Value> {
    let config: Value = serde_json::from_str(&read_text(path, MAXIMUM_CONFIG_BYTES)?)
        .map_err(|error| Error::damaged(path, format_args!("is not valid JSON: {error}")))?;
    if !config.is_object() {
        return Err(Error::damaged(path, "is not a JSON object"));
    }
    quantization::check(path, &config).map(|()| config)
}
