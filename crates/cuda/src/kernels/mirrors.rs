//! The numbers that the kernels and their launches must agree on, with the tests that compare them.

use spillway_formats::Float;

/// Defines the kernels' enums under the same names.
macro_rules! enums {
    ($($name:ident { $($variant:ident),* })*) => {
        $(
            #[derive(Clone, Copy)]
            pub enum $name { $($variant),* }
        )*

        #[cfg(test)]
        const ENUMS: &[(&str, &[&str])] = &[$((stringify!($name), &[$(stringify!($variant)),*])),*];
    };
}

enums! {
    Activation { Sigmoid, Silu, Gelu }
    Change { AddScaled, Swiglu, AddGated }
    Element { F32, F16, Bf16 }
    Gating { GatedBySilu, GatedByGelu, Clamped }
    Kind {
        Fill, Scale, Add, Multiply, Repeat, Activate, Copy, MergeStreams, AddToStreams, Softmax,
        Normalize, MatchStreams
    }
    Score { Softmax, Sigmoid, SqrtSoftplus }
}

impl From<spillway_ops::Activation> for Activation {
    fn from(activation: spillway_ops::Activation) -> Self {
        match activation {
            spillway_ops::Activation::Sigmoid => Self::Sigmoid,
            spillway_ops::Activation::Silu => Self::Silu,
            spillway_ops::Activation::Gelu => Self::Gelu,
        }
    }
}

impl From<spillway_ops::Score> for Score {
    fn from(score: spillway_ops::Score) -> Self {
        match score {
            spillway_ops::Score::Softmax => Self::Softmax,
            spillway_ops::Score::Sigmoid => Self::Sigmoid,
            spillway_ops::Score::SqrtSoftplus => Self::SqrtSoftplus,
        }
    }
}

impl From<Float> for Element {
    fn from(float: Float) -> Self {
        match float {
            Float::F32 => Self::F32,
            Float::F16 => Self::F16,
            Float::Bf16 => Self::Bf16,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::super::{
        FEW_TOKENS, THREADS, WARPS, attention, delta, product, scratch_product, selection,
    };
    use super::*;

    /// What follows `start` on the lines of the kernels that open with it.
    fn declarations(start: &str) -> Vec<String> {
        let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/kernels"));
        let paths = folder.unwrap().map(|entry| entry.unwrap().path());
        let headers = paths.filter(|path| path.extension().is_some_and(|end| end == "cuh"));
        let text: String = headers.map(|path| std::fs::read_to_string(path).unwrap()).collect();
        text.lines().filter_map(|line| Some(line.strip_prefix(start)?.to_owned())).collect()
    }

    #[test]
    fn the_kernels_have_the_same_enums() {
        let spelled = |(name, variants): &(&str, &[&str])| {
            format!("{name} : u32 {{ {} }};", variants.join(", ")).to_uppercase()
        };
        let plain = |line: &String| line.replace("class ", "").replace('_', "").to_uppercase();
        let mut theirs = Vec::from_iter(declarations("enum ").iter().map(plain));
        theirs.sort();
        assert_eq!(theirs, Vec::from_iter(ENUMS.iter().map(spelled)));
    }

    /// The value of numbers and names that are joined by `*` or by one `/`.
    fn evaluate(text: &str, constants: &BTreeMap<&str, &str>) -> usize {
        if let Some((left, right)) = text.split_once(" * ") {
            evaluate(left, constants) * evaluate(right, constants)
        } else if let Some((left, right)) = text.split_once(" / ") {
            evaluate(left, constants) / evaluate(right, constants)
        } else {
            text.parse().unwrap_or_else(|_| evaluate(constants[text], constants))
        }
    }

    #[test]
    fn the_kernels_have_the_same_constants() {
        let lines = declarations("constexpr int ");
        let definitions = lines.iter().flat_map(|line| line.trim_end_matches(';').split(", "));
        let theirs = definitions.map(|text| text.split_once(" = ").unwrap()).collect();
        for (name, ours) in [
            ("THREADS", THREADS),
            ("WARPS", WARPS),
            ("MOST_EXPERTS", spillway_ops::MOST_EXPERTS),
            ("MOST_GROUPS", spillway_ops::MOST_GROUPS),
            ("FEW_PICKS", FEW_TOKENS * spillway_ops::MOST_PICKS),
            ("SPAN", attention::SPAN),
            ("QUERY_ROWS", attention::QUERY_ROWS),
            ("BLOCK_WIDTH", attention::BLOCK_WIDTH),
            ("STRIP", delta::STRIP),
            ("CONVOLVED_TOKENS", delta::CONVOLVED_TOKENS),
            ("OWN_TOKENS", delta::OWN_TOKENS),
            ("RUN", product::RUN),
            ("SEGMENT", product::SEGMENT),
            ("TILE", product::TILE_ROWS),
            ("MANY_TOKENS", product::MATMUL_TOKENS),
            ("PRODUCT_TOKENS", scratch_product::BLOCK_TOKENS),
            ("PRODUCT_OUTPUTS", scratch_product::BLOCK_OUTPUTS),
            ("SCORED_HEADS", selection::SCORED_HEADS),
        ] {
            assert_eq!(evaluate(name, &theirs), ours, "{name}");
        }
        let epsilon = format!("{:e}f;", spillway_ops::Router::EPSILON);
        assert_eq!(declarations("constexpr float ROUTER_EPSILON = "), [epsilon]);
    }
}
