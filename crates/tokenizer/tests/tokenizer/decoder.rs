use spillway_tokenizer::TextDecoder;

#[test]
fn a_character_is_held_until_its_last_byte() {
    let mut decoder = TextDecoder::default();
    let pieces = "a🦙".bytes().map(|byte| decoder.push(&[byte]).to_owned());
    assert_eq!(pieces.collect::<Vec<_>>(), ["a", "", "", "", "🦙"]);
    assert_eq!(decoder.finish(), "");
}

#[test]
fn any_cutting_of_any_bytes_decodes_as_the_whole_would() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut decoder = TextDecoder::default();
    for _ in 0..2000 {
        let pool = b"a\xc3\xa9\xe4\xbd\xf0\x9f\xed\xff\x80";
        let bytes: Vec<u8> = (0..12).map(|_| random.choice(*pool).unwrap()).collect();
        let mut text = String::new();
        for piece in bytes.chunks(random.usize(1..5)) {
            text += decoder.push(piece);
        }
        assert_eq!(text + decoder.finish(), String::from_utf8_lossy(&bytes));
    }
}
