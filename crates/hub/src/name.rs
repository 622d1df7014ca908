//! `owner/name[:quant]`.

/// The hub's own limit on each half of a name.
const MAX_PART_BYTES: usize = 96;

pub(crate) struct ModelName<'a> {
    /// `owner/name`, safe as a relative path and within a URL.
    pub repository: &'a str,
    pub quant: Option<&'a str>,
}

impl<'a> ModelName<'a> {
    /// None for anything that was more likely meant as a path.
    pub fn parse(text: &'a str) -> Option<Self> {
        let (repository, quant) = match text.split_once(':') {
            Some((repository, quant)) => (repository, Some(quant)),
            None => (text, None),
        };
        let (owner, name) = repository.split_once('/')?;
        let is_file = quant.is_none()
            && [".gguf", ".safetensors", ".json", ".bin"].iter().any(|end| name.ends_with(end));
        let is_valid = [owner, name].into_iter().chain(quant).all(is_valid_part);
        (is_valid && !is_file).then_some(Self { repository, quant })
    }
}

fn is_valid_part(part: &str) -> bool {
    (1..=MAX_PART_BYTES).contains(&part.len())
        && !part.starts_with(['.', '-'])
        && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}
