//! The tokenizer in a GGUF file's metadata.

use spillway_formats::Metadata;

use crate::added::AddedToken;
use crate::alphabet::Alphabet;
use crate::error::excerpt;
use crate::merges::MergeList;
use crate::split::{DIGIT, GPT2, Split};
use crate::tokenizer::{Roles, Rules};
use crate::vocabulary::Vocabulary;
use crate::{Error, TokenId, Tokenizer};

const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT4O: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// Numbers are cut out first, then runs of Chinese and Japanese, and then words.
const DEEPSEEK: [&str; 3] = [
    r"\p{N}{1,3}",
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
];
const GLM_NAMES: [&str; 2] = ["glm4", "glm5"];
const LLAMA3_NAMES: [&str; 6] = ["llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "lfm2"];

/// GGUF has room for three stop tokens and converters seldom fill it, so these count by spelling.
const TURN_ENDS: [&str; 14] = [
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<|content_model_end_sampling|>",
    "<｜end▁of▁sentence｜>",
];
/// GLM ends its turn by opening the next. Other vocabularies have these for the prompt only.
const GLM_TURN_ENDS: [&str; 2] = ["<|user|>", "<|observation|>"];

/// Control tokens of Gemma 4 that llama.cpp's converter retypes, to have them printed.
const RETYPED_CONTROLS: [&str; 7] = [
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    "<|\"|>",
];

// Values of `tokenizer.ggml.token_type`.
const UNKNOWN: i64 = 2;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;
const UNUSED: i64 = 5;

pub(crate) fn load(metadata: &Metadata) -> Result<Tokenizer, Error> {
    let pre = match typed(metadata, "pre", Metadata::string)?.unwrap_or("default") {
        // Ollama did not record it.
        "default" if metadata.string("general.architecture") == Some("gptoss") => "gpt-4o",
        pre => pre,
    };
    let (alphabet, mut rules) = match metadata.string("tokenizer.ggml.model") {
        None | Some("none" | "no_vocab") => return Err(Error::Missing),
        Some("gpt2") => (Alphabet::Bytes, rules(pre)?),
        Some("gemma4") => (Alphabet::Characters, Rules::default()),
        // Ollama's name for the same.
        Some("llama") if pre == "gemma4" => (Alphabet::Characters, Rules::default()),
        Some(other) => return Err(Error::Unsupported(format!("it is `{}`", excerpt(other)))),
    };
    refuse_rewriting(metadata)?;
    rules.nfc = typed(metadata, "normalizer.nfc", Metadata::boolean)? == Some(true);
    let absent = |key: &str| Error::Invalid(format!("tokenizer.ggml.{key} is missing"));
    let spellings = metadata.strings("tokenizer.ggml.tokens").filter(|all| !all.is_empty());
    let spellings = spellings.ok_or_else(|| absent("tokens"))?;
    let types = typed(metadata, "token_type", Metadata::integers)?;
    if types.as_ref().is_some_and(|types| types.len() != spellings.len()) {
        return Err(Error::Invalid("its tokens and their types differ in number".into()));
    }

    let mut vocabulary = Vocabulary::new(alphabet);
    let mut added = Vec::new();
    for (id, spelling) in (0..).zip(spellings.iter()) {
        let token_type = types.as_ref().map(|types| types[id as usize]);
        // llama.cpp and Ollama fill the vocabulary up, each with a type of its own.
        let number = spelling.strip_prefix("[PAD").and_then(|rest| rest.strip_suffix(']'));
        let is_padding = matches!(token_type, Some(UNUSED | USER_DEFINED))
            && number.is_some_and(|it| it.parse::<u32>().is_ok());
        let (is_added, special) = match token_type {
            _ if is_padding => (false, false),
            Some(UNKNOWN | CONTROL) => (true, true),
            Some(USER_DEFINED) => {
                (true, RETYPED_CONTROLS.contains(&spelling) || TURN_ENDS.contains(&spelling))
            }
            _ => (TURN_ENDS.contains(&spelling), true),
        };
        // Padding has a made-up spelling, and a byte-level added token is spelled as plain text.
        let is_plain = is_added && alphabet == Alphabet::Bytes && !spelling.is_ascii();
        vocabulary.insert(id, if is_plain || is_padding { "" } else { spelling })?;
        if is_added {
            // GGUF does not record this. Only a letter beyond ASCII has two spellings.
            let normalized = rules.nfc && !spelling.is_ascii();
            let token = AddedToken {
                id,
                content: spelling.into(),
                special,
                normalized,
                ..Default::default()
            }
            .with_implied_role();
            vocabulary.insert_added(&token)?;
            added.push(token);
        }
    }
    let mut merges = MergeList::default();
    for line in metadata.strings("tokenizer.ggml.merges").ok_or_else(|| absent("merges"))?.iter() {
        merges.push_line(&vocabulary, line)?;
    }

    let id = |role: &str| {
        let id = typed(metadata, &format!("{role}_token_id"), Metadata::float)?;
        Ok::<_, Error>(
            id.filter(|id| (0.0..spellings.len() as f64).contains(id)).map(|id| id as TokenId),
        )
    };
    let (bos, eos) = (id("bos")?, id("eos")?);
    // Early Gemma 4 conversions say that it takes no BOS, and it does not work without one.
    let adds_bos = alphabet == Alphabet::Characters
        || typed(metadata, "add_bos_token", Metadata::boolean)?
            .unwrap_or(LLAMA3_NAMES.contains(&pre));
    let adds_eos = typed(metadata, "add_eos_token", Metadata::boolean)? == Some(true);
    let turn_ends = added.iter().filter(|token| {
        let spelling = &token.content.as_str();
        TURN_ENDS.contains(spelling)
            || (GLM_NAMES.contains(&pre) && GLM_TURN_ENDS.contains(spelling))
    });
    let listed = typed(metadata, "eos_token_ids", Metadata::integers)?.into_iter().flatten();
    let listed =
        listed.filter(|id| (0..spellings.len() as i64).contains(id)).map(|id| id as TokenId);
    let named_stops = [eos, id("eot")?, id("eom")?].into_iter().flatten().chain(listed);
    let roles = Roles {
        bos,
        eos,
        prefix: bos.filter(|_| adds_bos).into_iter().collect(),
        suffix: eos.filter(|_| adds_eos).into_iter().collect(),
        stops: turn_ends.map(|token| token.id).chain(named_stops).collect(),
    };
    Tokenizer::assemble(vocabulary, merges, added, rules)?.with_roles(roles)
}

/// The value of `tokenizer.ggml.NAME`, which is absent or of the type that `get` reads.
fn typed<'a, T>(
    metadata: &'a Metadata,
    name: &str,
    get: fn(&'a Metadata, &str) -> Option<T>,
) -> Result<Option<T>, Error> {
    let key = format!("tokenizer.ggml.{name}");
    match get(metadata, &key) {
        None if metadata.contains(&key) => Err(Error::Invalid(format!("{key} has the wrong type"))),
        value => Ok(value),
    }
}

/// Refuses any step before merging but NFC, as is done for `tokenizer.json`.
fn refuse_rewriting(metadata: &Metadata) -> Result<(), Error> {
    let rewrites = |key: &&str| match key.strip_prefix("tokenizer.ggml.").unwrap_or_default() {
        "normalizer.nfc" => false,
        "metaspace.prepend_scheme" => metadata.string(key) != Some("never"),
        "precompiled_charsmap" => metadata.integers(key).is_none_or(|map| !map.is_empty()),
        "add_space_prefix" | "remove_extra_whitespaces" => metadata.boolean(key) != Some(false),
        name => name.starts_with("normalizer.") && metadata.boolean(key) != Some(false),
    };
    let key = metadata.keys().find(rewrites);
    key.map_or(Ok(()), |key| Err(Error::Unsupported(format!("it sets `{}`", excerpt(key)))))
}

/// GGUF names the word pattern and does not store it.
fn rules(pre: &str) -> Result<Rules, Error> {
    let (patterns, whole_words): (&[&str], bool) = match pre {
        "qwen2" | "deepseek-r1-qwen" | "megrez" | "stablelm2" | "hunyuan" => (&[QWEN2], false),
        "qwen35" => (&[QWEN35], false),
        "refact" | "starcoder" | "smollm" | "command-r" | "codeshell" | "exaone" => {
            (&[DIGIT, GPT2], false)
        }
        "gpt-2" | "phi-2" | "mpt" | "olmo" | "exaone4" | "granite-docling" => (&[GPT2], false),
        "dbrx" | "smaug-bpe" | "chatglm-bpe" => (&[LLAMA3], false),
        _ if LLAMA3_NAMES.contains(&pre) || GLM_NAMES.contains(&pre) => (&[LLAMA3], true),
        "gpt-4o" | "llama4" | "minimax-m2" => (&[GPT4O], false),
        "inkling2" => (&[GPT4O], true),
        "deepseek-v3" | "joyai-llm" => (&DEEPSEEK, false),
        "default" => (&[r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}"], false),
        _ => return Err(Error::Unsupported(format!("its pre-tokenizer is `{}`", excerpt(pre)))),
    };
    let splits = patterns.iter().map(|pattern| Split::new(pattern)).collect::<Result<_, _>>()?;
    Ok(Rules { nfc: false, splits, whole_words })
}
