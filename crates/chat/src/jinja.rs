//! Jinja as transformers sets it up, with limits: a template comes from an untrusted file.

use std::error::Error as _;
use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, ErrorKind, Value};

use crate::Error;
use crate::error::excerpt;
use crate::searches::quickened;

/// Several times the text of a million tokens.
pub(crate) const MAX_OUTPUT_BYTES: usize = 32 << 20;
const NAME: &str = "chat_template";

/// What `raise_exception` throws.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

pub(crate) struct Program(Environment<'static>);

impl Program {
    pub fn new(source: &str) -> Result<Self, Error> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(translate)?);
        environment.set_debug(false);
        environment.set_unknown_method_callback(|state, value, method, arguments| {
            match (value.as_str(), method, arguments) {
                (Some(text), "strip", []) => Ok(text.trim_matches(is_space).into()),
                (Some(text), "lstrip", []) => Ok(text.trim_start_matches(is_space).into()),
                (Some(text), "rstrip", []) => Ok(text.trim_end_matches(is_space).into()),
                _ => minijinja_contrib::pycompat::unknown_method_callback(
                    state, value, method, arguments,
                ),
            }
        });
        environment.add_filter("tojson", crate::json::tojson);
        environment.add_filter("string", crate::json::string);
        environment.add_filter("trim", |value: &Value, set: Option<&str>| {
            let is_trimmed = |c| set.map_or(is_space(c), |set| set.contains(c));
            value.to_string().trim_matches(is_trimmed).to_owned()
        });
        // In Python, strings and dictionaries are sequences, and None is not iterable.
        for name in ["sequence", "iterable"] {
            environment.add_test(name, |value: &Value| {
                use ValueKind::{Iterable, Map, Seq, String, Undefined};
                matches!(value.kind(), Iterable | Map | Seq | String | Undefined)
            });
        }
        environment.add_function("raise_exception", |message: &Value| -> Result<Value, _> {
            Err(invalid("raised").with_source(Raised(excerpt(message))))
        });
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now())
                .map_err(|error| invalid(&error.to_string()))
        });
        let source = quickened(&without_generation_tags(&source.replace("\r\n", "\n")));
        environment.add_template_owned(NAME, source).map_err(translate)?;
        Ok(Self(environment))
    }

    /// One unit of `fuel` pays for an instruction, or for making 64 bytes.
    pub fn run(&self, variables: Value, fuel: u64, limit_bytes: usize) -> Result<String, Error> {
        let mut environment = self.0.clone();
        environment.set_fuel(Some(fuel));
        let template = environment.get_template(NAME).map_err(translate)?;
        let limit_bytes = limit_bytes.min(MAX_OUTPUT_BYTES);
        let mut output = Output { bytes: Vec::new(), limit_bytes };
        template.render_captured_to(variables, &mut output).map_err(|error| {
            match error.kind() {
                ErrorKind::WriteFailure => Error::TooLong { limit_bytes },
                _ => translate(error),
            }
        })?;
        String::from_utf8(output.bytes).map_err(|error| Error::Unusable(excerpt(error)))
    }
}

/// Python's white space: Unicode's, and the four ASCII separators.
pub(crate) fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

pub(crate) fn invalid(cause: &str) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, cause.to_owned())
}

/// `{% generation %}` marks the assistant's text for training, and otherwise just shows its body.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |piece: &str| {
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation") => piece.replacen("generation", "if true", 1),
            Some("endgeneration") => piece.replacen("endgeneration", "endif", 1),
            _ => piece.to_owned(),
        }
    };
    source.split_inclusive("{%").map(rewrite).collect()
}

fn translate(error: minijinja::Error) -> Error {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    if let Some(Raised(message)) = causes.find_map(|cause| cause.downcast_ref()) {
        return Error::Refused(message.clone());
    }
    match error.kind() {
        ErrorKind::OutOfFuel => Error::Unusable("it takes too much time or memory".into()),
        ErrorKind::SyntaxError => Error::Unusable(excerpt(error)),
        _ => Error::Failed(excerpt(error)),
    }
}

struct Output {
    bytes: Vec<u8>,
    limit_bytes: usize,
}

impl io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.limit_bytes {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
