use serde_json::Value;

use crate::*;

const ASK: [&str; 5] = ["run", "images/qwen35/bf16.gguf", "What is it?", "--no-state", "--image"];

#[test]
fn an_image_gets_the_answer_of_transformers() {
    let cases = std::fs::read(fixtures().join("images/qwen35/cases.json")).unwrap();
    let case = &serde_json::from_slice::<Value>(&cases).unwrap()["conversations"][0];
    let flags = "images/files/wide.png --image-tokens 70 --temperature 0 --max-tokens 4 --json";
    let answer = json(&[&ASK[..], &Vec::from_iter(flags.split(' '))].concat(), "");
    assert_eq!(answer["tokens"], case["answer"]);
    assert_eq!(answer["stats"]["prompt_tokens"], case["tokens"].as_array().unwrap().len());
}

#[test]
fn a_photograph_of_108_megapixels_is_read_inside_the_budget() {
    let flags = "images/large/phone.jpg --image-tokens 64 --max-tokens 1 --backend cpu --memory 200MB --json";
    let answer = json(&[&ASK[..], &Vec::from_iter(flags.split(' '))].concat(), "");
    assert!(answer["stats"]["peak_memory_bytes"].as_u64().unwrap() <= 200_000_000, "{answer}");
}

#[test]
fn an_image_that_cannot_be_read_is_refused_with_its_cause() {
    for (flags, words) in [
        ("absent.png", "cannot read \"absent.png\""),
        ("README.md", "not a PNG, JPEG or WebP"),
        ("images/files/wide.png --no-vision", "--no-vision"),
        ("images/files/wide.png --mmproj images/gemma4/mmproj.gguf", "of another model"),
        ("images/large/blank.webp --backend cpu --threads 1 --memory 75MB", "images. Use --memory"),
    ] {
        let output = run(&[&ASK[..], &Vec::from_iter(flags.split(' '))].concat(), b"");
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && error.contains(words), "{flags}: {error}");
    }
}
