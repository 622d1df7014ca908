//! A compact byte-pair tokenizer.
