//! Saved chats, through `--continue` with a PROMPT. tests/test_terminal.py has the terminal's side.

use std::fs;

use crate::user::{SAMPLED, User};
use crate::*;

fn say(user: &User, words: &str) -> u64 {
    let answer = user.json(&format!("run {MODEL} {words} {SAMPLED} --no-state"));
    answer["stats"]["prompt_tokens"].as_u64().unwrap()
}

#[test]
fn a_chat_goes_on_with_its_system_message_and_only_for_its_model() {
    let (user, other) = (User::new(), User::new());
    let alone = say(&user, "Hi --system Rhyme.");
    assert!(user.files("chats").is_empty());
    assert_eq!(say(&user, "Hi --continue --system Rhyme."), alone);
    say(&other, "Hi --continue --system Rhyme.");
    let second = say(&user, "Hi --continue --no-history");
    assert!(second > alone && second == say(&other, "Hi --continue --system Rhyme."));
    user.json(&format!("run models/qwen35/mixed.gguf Hi --continue {SAMPLED}"));
    assert_eq!((say(&user, "Hi --continue"), user.files("chats").len()), (second, 2));

    assert!(user.json("list --json")["chats_bytes"].as_u64() > Some(0));
    user.error("clear chats", 0);
    assert_eq!(say(&user, "Hi --continue --system Rhyme."), alone);
}

#[test]
fn a_turn_that_a_kill_cut_off_is_left_out_and_other_damage_is_an_error() {
    let user = User::new();
    let second = [(); 2].map(|()| say(&user, "Hi --continue"))[1];
    let path = user.files("chats").remove(0);
    let text = fs::read_to_string(&path).unwrap();
    #[cfg(unix)]
    for (path, mode) in [(&*path, 0o600), (path.parent().unwrap(), 0o700)] {
        let permissions = fs::metadata(path).unwrap().permissions();
        assert_eq!(std::os::unix::fs::PermissionsExt::mode(&permissions) & 0o777, mode);
    }
    for (damaged, words) in [
        (text.replace("\"version\":1", "\"version\":2"), "a later version"),
        (text.replacen("question", "", 1), "line 2 is damaged"),
    ] {
        fs::write(&path, damaged).unwrap();
        assert!(user.error(&format!("run {MODEL} Hi --continue"), 1).contains(words));
    }
    fs::write(&path, &text.as_bytes()[..text.len() - 9]).unwrap();
    assert_eq!(say(&user, "Hi --continue"), second);
    assert!(say(&user, "Hi --continue") > second);
}

#[test]
fn the_oldest_chats_go_when_there_are_too_many() {
    let user = User::new();
    let paths = Vec::from_iter((0..200).map(|age| {
        let path = user.write(&format!("private/spillway/chats/{age}.jsonl"), "");
        let time = std::time::UNIX_EPOCH + std::time::Duration::from_secs(1_000_000_000 - 10 * age);
        fs::File::options().write(true).open(&path).unwrap().set_modified(time).unwrap();
        path
    }));
    say(&user, "Hi --continue");
    assert!(user.files("chats").len() == 200 && !paths[199].exists());
}
