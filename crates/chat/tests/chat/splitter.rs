use spillway_chat::{Part, Splitter};

#[test]
fn answers_split_the_same_however_they_are_cut() {
    for (in_reasoning, answer, expected) in [
        (true, "é\n\nb\n</think>\n\n  c\n", ["é\n\nb", "  c\n"]),
        (false, "\n<think>\na</th</think>b</think>", ["a</th", "b</think>"]),
        (false, "<think>\n\n</think>\n\nb", ["", "b"]),
        (false, " <b> says <think>", ["", " <b> says <think>"]),
        (false, "<thi", ["", "<thi"]),
        (true, "cut short </thi", ["cut short </thi", ""]),
    ] {
        let characters: Vec<char> = answer.chars().collect();
        for size in 1..=characters.len() {
            let mut splitter = Splitter::new(in_reasoning);
            let pieces = characters.chunks(size).map(String::from_iter);
            let mut parts: Vec<_> = pieces.flat_map(|piece| splitter.push(&piece)).collect();
            parts.extend(splitter.finish());
            let mut found = [String::new(), String::new()];
            for part in parts {
                match part {
                    Part::Reasoning(text) => found[0] += &text,
                    Part::Text(text) => found[1] += &text,
                }
            }
            assert_eq!(found, expected, "{answer:?} in pieces of {size}");
        }
    }
}

#[test]
fn text_is_not_held_longer_than_a_tag_needs() {
    assert_eq!(Splitter::new(true).push("a\n</"), [Part::Reasoning("a".into())]);
    assert_eq!(Splitter::new(false).push("a<"), [Part::Text("a<".into())]);
}
