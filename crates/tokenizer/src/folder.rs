//! The tokenizer of a Hugging Face or MLX folder.
//!
//! The vocabulary and the merges go from the file's text straight into flat tables.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::path::Path;

use serde::de::{self, DeserializeOwned, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use spillway_formats::read_text;

use crate::added::AddedToken;
use crate::error::excerpt;
use crate::merges::MergeList;
use crate::pipeline::Pipeline;
use crate::tokenizer::Roles;
use crate::vocabulary::Vocabulary;
use crate::{Error, TokenId, Tokenizer};

/// Gemma's file, the largest in use, has 32 MB.
const MAX_TOKENIZER_BYTES: usize = 128 << 20;
const MAX_CONFIG_BYTES: usize = 16 << 20;
/// Gemma's list takes 1.2 MB.
const MAX_ADDED_TOKENS_BYTES: usize = 8 << 20;

#[derive(Deserialize)]
struct File<'a> {
    #[serde(borrow)]
    added_tokens: Option<&'a RawValue>,
    normalizer: Option<&'a RawValue>,
    pre_tokenizer: Option<&'a RawValue>,
    post_processor: Option<&'a RawValue>,
    model: Model<'a>,
}

#[derive(Deserialize)]
struct Model<'a> {
    #[serde(rename = "type")]
    kind: Option<String>,
    dropout: Option<f64>,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    #[serde(default)]
    byte_fallback: bool,
    #[serde(default)]
    ignore_merges: bool,
    #[serde(borrow)]
    vocab: &'a RawValue,
    merges: Option<&'a RawValue>,
}

/// The fields that `config.json` and `generation_config.json` share.
#[derive(Default, Deserialize)]
struct ModelConfig {
    eos_token_id: Option<Ids>,
    text_config: Option<Box<ModelConfig>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "eos_token_id is not a token id or a list of them")]
enum Ids {
    One(i64),
    Many(Vec<i64>),
}

#[derive(Default, Deserialize)]
struct TokenizerConfig {
    add_bos_token: Option<bool>,
    add_prefix_space: Option<bool>,
    added_tokens_decoder: Option<BTreeMap<TokenId, AddedToken>>,
    bos_token: Option<Spelling>,
    eos_token: Option<Spelling>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a special token is neither text nor an object with content")]
enum Spelling {
    Text(String),
    Object { content: String },
}

pub(crate) fn load(folder: &Path) -> Result<Tokenizer, Error> {
    let path = folder.join("tokenizer.json");
    if path.symlink_metadata().is_err() {
        let mut older = ["tokenizer.model", "vocab.json"].into_iter();
        return Err(match older.find(|name| folder.join(name).exists()) {
            Some(name) => Error::Unsupported(format!("it has {name} but no tokenizer.json")),
            None => Error::Missing,
        });
    }
    let config: TokenizerConfig = read_config(folder, "tokenizer_config.json")?;
    if config.add_prefix_space == Some(true) {
        return Err(Error::Unsupported("it adds a space before the text".into()));
    }
    let listed = config.added_tokens_decoder.unwrap_or_default();
    let (tokenizer, [mut prefix, suffix]) = parse(&read_text(&path, MAX_TOKENIZER_BYTES)?, listed)?;
    let older: TokenizerConfig = read_config(folder, "special_tokens_map.json")?;
    let id = |spelling: Option<Spelling>| {
        let (Spelling::Text(content) | Spelling::Object { content }) = spelling?;
        tokenizer.token(&content)
    };
    let bos = id(config.bos_token.or(older.bos_token));
    let eos = id(config.eos_token.or(older.eos_token));
    if prefix.is_empty() && config.add_bos_token == Some(true) {
        prefix.extend(bos);
    }
    let mut stops = Vec::from_iter(eos);
    for name in ["generation_config.json", "config.json"] {
        let outer: ModelConfig = read_config(folder, name)?;
        for ids in [outer.eos_token_id, outer.text_config.and_then(|inner| inner.eos_token_id)] {
            let ids = match ids {
                None => Vec::new(),
                Some(Ids::One(id)) => vec![id],
                Some(Ids::Many(ids)) => ids,
            };
            stops.extend(ids.into_iter().filter_map(|id| TokenId::try_from(id).ok()));
        }
    }
    tokenizer.with_roles(Roles { bos, eos, prefix, suffix, stops })
}

fn read_config<T: DeserializeOwned + Default>(folder: &Path, name: &str) -> Result<T, Error> {
    let path = folder.join(name);
    if path.symlink_metadata().is_err() {
        return Ok(T::default());
    }
    serde_json::from_str(&read_text(&path, MAX_CONFIG_BYTES)?).map_err(|error| of_json(name, error))
}

fn of_json(name: &str, error: serde_json::Error) -> Error {
    let cause = format!("{name}: {}", excerpt(&error.to_string()));
    if error.is_data() { Error::Invalid(cause) } else { Error::Damaged(cause) }
}

/// `listed` are the configuration's added tokens, of which transformers adds those that the file
/// lacks. Gives what goes before and after raw text too.
fn parse(
    text: &str,
    listed: BTreeMap<TokenId, AddedToken>,
) -> Result<(Tokenizer, [Vec<TokenId>; 2]), Error> {
    let file: File =
        serde_json::from_str(text).map_err(|error| of_json("tokenizer.json", error))?;
    let model = file.model;
    let kind = model.kind.as_deref().unwrap_or("BPE");
    let (Some(merge_section), "BPE") = (model.merges, kind) else {
        return Err(Error::Unsupported(format!("it is `{}` without merges", excerpt(kind))));
    };
    let affixes = [&model.continuing_subword_prefix, &model.end_of_word_suffix];
    if model.dropout.is_some_and(|rate| rate > 0.0)
        || affixes.into_iter().flatten().any(|affix| !affix.is_empty())
    {
        return Err(Error::Unsupported("it uses dropout or word affixes".into()));
    }
    let mut pipeline = Pipeline::new(file.normalizer, file.pre_tokenizer, file.post_processor)?;
    pipeline.rules.whole_words = model.ignore_merges;

    let mut vocabulary = Vocabulary::new(pipeline.alphabet(model.byte_fallback)?);
    stream("vocab", model.vocab, Entries(&mut vocabulary))?;
    if vocabulary.len() == 0 {
        return Err(Error::Invalid("its vocabulary is empty".into()));
    }
    if (model.unk_token.is_some() || model.byte_fallback) && !vocabulary.covers_all_text() {
        return Err(Error::Unsupported("some bytes have no token".into()));
    }
    let added = file.added_tokens.map_or("[]", RawValue::get);
    if added.len() > MAX_ADDED_TOKENS_BYTES {
        return Err(Error::Invalid(format!("added_tokens exceeds {MAX_ADDED_TOKENS_BYTES} bytes")));
    }
    let mut added: Vec<AddedToken> =
        serde_json::from_str(added).map_err(|error| of_json("added_tokens", error))?;
    let ids: HashSet<_> = added.iter().map(|token| token.id).collect();
    let is_new = |(id, token): &(TokenId, AddedToken)| {
        let bytes = vocabulary.bytes(*id);
        !ids.contains(id) && (bytes.is_empty() || bytes == token.content.as_bytes())
    };
    added.extend(listed.into_iter().filter(is_new).map(|(id, token)| AddedToken { id, ..token }));
    let added: Vec<_> = added.into_iter().map(AddedToken::with_implied_role).collect();
    added.iter().try_for_each(|token| vocabulary.insert_added(token))?;
    let merges = stream("merges", merge_section, Pairs(&vocabulary))?;
    Ok((
        Tokenizer::assemble(vocabulary, merges, added, pipeline.rules)?,
        [pipeline.prefix, pipeline.suffix],
    ))
}

fn stream<'a, V: Visitor<'a>>(
    name: &str,
    section: &'a RawValue,
    visitor: V,
) -> Result<V::Value, Error> {
    section.deserialize_any(visitor).map_err(|error| of_json(name, error))
}

/// Carries our error through serde's, without the advice that `stream` adds again.
fn cause<E: de::Error>(error: Error) -> E {
    match error {
        Error::Invalid(cause) => E::custom(cause),
        other => E::custom(other),
    }
}

/// Borrowed unless it holds an escape.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

struct Entries<'a>(&'a mut Vocabulary);

impl<'de> Visitor<'de> for Entries<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a map from spellings to ids")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while let Some((Text(spelling), id)) = entries.next_entry()? {
            self.0.insert(id, &spelling).map_err(cause)?;
        }
        Ok(())
    }
}

struct Pairs<'a>(&'a Vocabulary);

impl<'de> Visitor<'de> for Pairs<'_> {
    type Value = MergeList;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list of merges")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut entries: A) -> Result<MergeList, A::Error> {
        let mut merges = MergeList::default();
        while let Some(entry) = entries.next_element::<&RawValue>()? {
            // Older files write "left right", newer ones ["left", "right"].
            let pushed = if entry.get().starts_with('"') {
                Text::deserialize(entry).map(|line| merges.push_line(self.0, &line.0))
            } else {
                <[Text; 2]>::deserialize(entry)
                    .map(|[left, right]| merges.push(self.0, &left.0, &right.0))
            };
            pushed.map_err(de::Error::custom)?.map_err(cause)?;
        }
        Ok(merges)
    }
}
