//! Tools of the kinds that only this route has.

use std::collections::HashMap;

/// The one parameter of the function that stands for a tool with free text as its input.
pub const CUSTOM_INPUT: &str = "input";

/// How the client knows a tool that the model knows as a plain function.
pub struct Disguise {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

pub type Disguises = HashMap<String, Disguise>;
