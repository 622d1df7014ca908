//! Whether a Qwen model stores each norm's weight less one, as transformers does.
//!
//! Some converters add the one and others do not, and nothing in their files says which. Training
//! keeps most gains near one, so the values tell.

use spillway_formats::{Error, Result, Source};
use spillway_ops::Transform;

use crate::blocks::{CONVOLUTION, KEY_NORM, MIXER_NORM};
use crate::loader::Loader;
use crate::settings::Name;

/// A typical norm's mean is under the first if it is stored less one, and between the others if it
/// is stored whole. Those that users have reported of the published models lie within 0.4 of 0 or 1.
const MOST_OFFSET: f32 = 0.4;
const LEAST_WHOLE: f32 = 0.6;
const MOST_WHOLE: f32 = 1.6;

/// Flash-Next's conversions are alike in everything but the values.
pub fn of_flash_next(loader: &mut Loader, layers: usize) -> Result<Transform> {
    const WITNESS: Name = Name("attn_hyper_connection.hc_norm.weight", "");
    const OTHERS: [Name; 3] = [
        Name("mlp_hyper_connection.hc_norm.weight", ""),
        Name("self_attn.indexer.q_layernorm.weight", ""),
        KEY_NORM,
    ];
    let Source::Folder(folder) = loader.catalog.source() else { return Ok(Transform::None) };
    let Some(mean) = median(&means(loader, WITNESS, layers)?) else {
        return Ok(Transform::PlusOne);
    };
    if (LEAST_WHOLE..MOST_WHOLE).contains(&mean) {
        // A converter that was written for Qwen3.6 does not know all the norms.
        for name in OTHERS {
            if let Some(mean) = median(&means(loader, name, layers)?).filter(|&it| it < MOST_OFFSET)
            {
                return Err(unclear(loader, name, mean));
            }
        }
        return Ok(Transform::None);
    }
    let is_converted = folder.mlx || loader.settings.is_set(Name("model_file", ""));
    match mean.abs() < MOST_OFFSET || !is_converted && mean < LEAST_WHOLE {
        true => Ok(Transform::PlusOne),
        false => Err(unclear(loader, WITNESS, mean)),
    }
}

/// mlx-lm adds the one as it turns the convolution to `[channel][tap][1]`, and tells its own files
/// by that. Some versions added it twice, or not at all, so the values have to agree.
pub fn of_qwen35(loader: &mut Loader, recurrent: &[bool]) -> Result<Transform> {
    let Source::Folder(folder) = loader.catalog.source() else { return Ok(Transform::None) };
    let is_whole = recurrent.iter().position(|&recurrent| recurrent).map_or(folder.mlx, |layer| {
        let convolution = loader.in_layer(layer, |loader| loader.full_name(CONVOLUTION));
        matches!(loader.catalog.shape(&convolution), Some([.., 1]))
    });
    // Gains grow with depth, so only the least says that all are too large.
    let means = means(loader, MIXER_NORM, recurrent.len())?;
    let most = if is_whole { MOST_WHOLE } else { LEAST_WHOLE };
    let too_large = means.first().copied().filter(|&least| least > most);
    match too_large.or(median(&means).filter(|&mean| is_whole && mean < MOST_OFFSET)) {
        Some(mean) => Err(unclear(loader, MIXER_NORM, mean)),
        None if is_whole => Ok(Transform::None),
        None => Ok(Transform::PlusOne),
    }
}

/// For the norms around the draft head's layer, and those in it. Where Ollama keeps the head under
/// transformers' names, it leaves the first as they are. Its converter adds the one to the others,
/// but its loader expects files in which that was not done.
pub fn of_qwen35_draft(loader: &Loader) -> Result<[Transform; 2]> {
    const WITNESS: &str = "mtp.layers.0.attn_norm.weight";
    if !loader.catalog.contains(WITNESS) {
        return Ok([loader.norm_transform; 2]);
    }
    let is_whole = mean(&loader.catalog.floats(WITNESS)?) > LEAST_WHOLE;
    Ok([Transform::PlusOne, if is_whole { Transform::None } else { Transform::PlusOne }])
}

/// The means of the norm `name` in the layers that have it, in ascending order. Norms of zeros are
/// left out: they are untrained, or the holes in a preview of a download.
fn means(loader: &mut Loader, name: Name, layers: usize) -> Result<Vec<f32>> {
    let mut means = Vec::new();
    for layer in 0..layers {
        let name = loader.in_layer(layer, |loader| loader.full_name(name));
        let values = loader.catalog.contains(&name).then(|| loader.catalog.floats(&name));
        let values = values.transpose()?.filter(|values| values.iter().any(|&value| value != 0.0));
        means.extend(values.map(|values| mean(&values)));
    }
    // Damage is reported for what it is, by the first pass.
    means.retain(|mean| mean.is_finite());
    means.sort_by(f32::total_cmp);
    Ok(means)
}

fn mean(values: &[f32]) -> f32 {
    values.iter().sum::<f32>() / values.len() as f32
}

fn median(sorted: &[f32]) -> Option<f32> {
    sorted.get(sorted.len() / 2).copied()
}

fn unclear(loader: &Loader, Name(name, _): Name, mean: f32) -> Error {
    let cause = format!(
        "its norms are not stored in a known way (`{name}` has a mean of {mean:.2}), so its converter added one to them twice, or left that out"
    );
    Error::unsupported(
        loader.catalog.path(),
        cause,
        "Use the original weights or another conversion",
    )
}
