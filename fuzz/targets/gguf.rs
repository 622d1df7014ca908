//! A GGUF's header, and the tokenizer in it.

#![no_main]

use spillway_formats::Catalog;
use spillway_fuzz::{check, write};
use spillway_tokenizer::Tokenizer;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // The zeros give tensors room to lie in.
    let Some(catalog) = check(Catalog::open(&write("model.gguf", bytes, 1 << 19))) else { return };
    if let Ok(tokenizer) = Tokenizer::new(&catalog) {
        for id in tokenizer.encode("The <|im_end|> 12345 hello,\n\n \u{4f60}\u{597d}") {
            assert!((id as usize) < tokenizer.len());
        }
    }
});
