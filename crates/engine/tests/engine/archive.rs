//! Checkpoints on the disk.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, channel};

use spillway_engine::{
    Backend, Message, Model, Prompt, Role, Session, StateOptions, clear_state, state_bytes,
};

use crate::conversation::*;
use crate::fixtures::*;

/// A new process, as it were, and its warnings.
pub fn start(model: &Model, state: &StateOptions) -> (Session, Receiver<String>) {
    let mut options = long_options(Backend::Cpu);
    options.state = Some(state.clone());
    let (mut session, (sender, warnings)) = (load(model, &options), channel());
    session.on_warning(move |warning| _ = sender.send(warning.to_owned()));
    (session, warnings)
}

pub fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(folder.join("checkpoints-v1")).unwrap().map(|file| file.unwrap().path());
    let mut files: Vec<_> =
        all.filter(|path| path.extension().is_some_and(|it| it == extension)).collect();
    files.sort();
    files
}

fn bytes(folder: &Path, extension: &str) -> u64 {
    files(folder, extension).iter().map(|path| path.metadata().unwrap().len()).sum()
}

#[test]
fn every_turn_after_a_restart_reads_only_what_is_new_and_writes_only_that() {
    for model in [HYBRID, PLAIN].map(open) {
        let folder = tempfile::tempdir().unwrap();
        let (state, mut main) = (StateOptions::new(folder.path()), Conversation::new(1, 300));
        let (mut length, mut bytes_per_token) = (0, None);
        for turn in 0..20 {
            let (mut session, warnings) = start(&model, &state);
            let (cached, all) = main.ask(turn, 20).checked(&mut session);
            assert!(cached + OPENING_TOKENS >= length, "turn {turn}: {cached} of {length}");
            assert_eq!(warnings.try_recv().ok(), None);
            length = all;
            let now = bytes(folder.path(), "kv") as f64 / all as f64;
            assert!(now < 1.1 * *bytes_per_token.get_or_insert(now));
        }
        assert_eq!(files(folder.path(), "snapshot").len(), 16);
        assert!(
            Conversation::new(1, 300).ask(99, 20).checked(&mut start(&model, &state).0).0 >= 300
        );
        #[cfg(unix)]
        {
            use std::os::unix::fs::PermissionsExt;
            let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
            assert_eq!(mode(&folder.path().join("checkpoints-v1")), 0o700);
            assert!(files(folder.path(), "kv").iter().all(|path| mode(path) == 0o600));
        }
    }
}

#[test]
fn the_first_difference_is_found_in_memory_and_on_the_disk() {
    for restarts in [false, true] {
        let (model, folder) = (open(HYBRID), tempfile::tempdir().unwrap());
        let state = StateOptions::new(folder.path());
        let mut session = start(&model, &state).0;
        let mut difference = |tokens: &[u32]| {
            if restarts {
                session = start(&model, &state).0;
            }
            let prompt = Prompt::from_tokens(tokens.into());
            session.generate(&prompt, &sampling(&model, 1), go_on).unwrap().stats.first_difference
        };
        let mut tokens = random_tokens(400);
        let same = [300, 300, 400, 280].map(|length| difference(&tokens[..length]));
        assert_eq!(same, [None; 4]);
        for position in [333, 256, 0] {
            tokens[position] ^= 1;
            assert_eq!(difference(&tokens), Some(position));
        }
    }
}

#[test]
fn clearing_takes_one_models_checkpoints_or_all_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let (state, mut main) = (StateOptions::new(folder.path()), Conversation::new(1, 100));
    let size =
        |model: Option<&str>| state_bytes(folder.path(), model.map(path).as_deref()).unwrap();
    assert_eq!(size(None), 0);
    let mut running = start(&open(HYBRID), &state).0;
    main.ask(0, 20).answer(&mut running);
    main.answer(&mut start(&open(PLAIN), &state).0);
    let (before, mut options) = (size(Some(HYBRID)), long_options(Backend::Cpu));
    (options.key_value_bits, options.state) = (spillway_engine::KeyValueBits::Eight, Some(state));
    main.answer(&mut load(&open(HYBRID), &options));
    let [hybrid, plain] = [HYBRID, PLAIN].map(|model| size(Some(model)));
    assert!(hybrid > before && plain > 0 && size(None) == hybrid + plain);

    let saved = folder.path().join("checkpoints-v1");
    fs::write(saved.join("notes.txt"), "mine").unwrap();
    assert_eq!(clear_state(folder.path(), Some(&path(HYBRID))).unwrap(), hybrid);
    assert_eq!([size(Some(HYBRID)), size(None)], [0, plain]);
    assert_eq!(clear_state(folder.path(), None).unwrap(), plain);
    assert!(saved.join("notes.txt").exists() && saved.join("written-today").exists());
    assert_eq!(fs::read_dir(saved).unwrap().count(), 2);
    main.ask(1, 20).checked(&mut running);
}

#[test]
fn a_restored_conversation_decodes_with_its_hot_experts() {
    let (model, folder) = (open(PLAIN), tempfile::tempdir().unwrap());
    let (state, mut main) = (StateOptions::new(folder.path()), Conversation::new(1, 300));
    main.ask(0, 20).answer(&mut start(&model, &state).0);
    let stats = main.answer(&mut start(&model, &state).0).stats;
    assert!(stats.cached_tokens + OPENING_TOKENS >= stats.prompt_tokens);
    assert!(stats.expert_hits > 0 && stats.expert_misses == 0, "{stats:?}");
}

#[test]
fn a_damaged_foreign_or_half_written_file_costs_a_warning_and_a_read() {
    type Damage = fn(&mut Vec<u8>, &[u8]);
    let damages: [Damage; 6] = [
        |bytes, _| bytes.clear(),
        |bytes, _| bytes.truncate(bytes.len() / 2),
        |bytes, _| bytes[8] = 2,
        |bytes, _| *bytes.iter_mut().nth_back(40).unwrap() ^= 1,
        // Every float becomes a NaN.
        |bytes, _| bytes[64..].fill(0xff),
        |bytes, foreign| *bytes = foreign.into(),
    ];
    let mut main = Conversation::new(1, 300);
    main.ask(0, 20);
    for (model, extension) in [(HYBRID, "kv"), (HYBRID, "snapshot"), (PLAIN, "kv")] {
        let (model, folder, other) =
            (open(model), tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let state = StateOptions::new(folder.path());
        main.answer(&mut start(&open("qwen35/hf"), &StateOptions::new(other.path())).0);
        let foreign = fs::read(&files(other.path(), extension)[0]).unwrap();
        let (_, length) = main.checked(&mut start(&model, &state).0);
        for damage in damages {
            for path in files(folder.path(), extension) {
                let mut bytes = fs::read(&path).unwrap();
                damage(&mut bytes, &foreign);
                fs::write(path, bytes).unwrap();
            }
            let (mut session, warnings) = start(&model, &state);
            assert_eq!(main.checked(&mut session).0, 0);
            assert!(warnings.try_recv().unwrap().contains("is unusable"));
        }
        let partial = folder.path().join("checkpoints-v1/partial-abc");
        fs::write(&partial, "SPILL").unwrap();
        let (mut session, warnings) = start(&model, &state);
        main.checked(&mut session);
        assert!(warnings.try_recv().unwrap().contains("half-written") && !partial.exists());
        // The folder has healed.
        let (mut session, warnings) = start(&model, &state);
        assert!(
            main.checked(&mut session).0 + OPENING_TOKENS >= length && warnings.try_recv().is_err()
        );
    }
}

/// The first release could save state that came from a damaged file, under the sound file's name.
#[test]
fn the_first_releases_checkpoints_are_not_read_and_give_way_to_the_quota() {
    let folder = tempfile::tempdir().unwrap();
    let (file, saved) = (folder.path().join("model.gguf"), folder.path().join("checkpoints-v1"));
    fs::copy(path("qwen3/f16.gguf"), &file).unwrap();
    let second = std::time::UNIX_EPOCH + std::time::Duration::from_secs(1);
    fs::File::open(&file).unwrap().set_modified(second).unwrap();
    fs::create_dir(&saved).unwrap();
    for old in fs::read_dir(path("../checkpoints")).unwrap().map(Result::unwrap) {
        fs::copy(old.path(), saved.join(old.file_name())).unwrap();
    }
    let held = || bytes(folder.path(), "kv") + bytes(folder.path(), "snapshot");
    let (old, mut state) = (files(folder.path(), "kv"), StateOptions::new(folder.path()));
    state.quota_bytes = held() * 5 / 4;

    let (mut session, warnings) = start(&Model::open(&file).unwrap(), &state);
    let question = Message::new(Role::User, "What did the release save?");
    assert_eq!(Conversation(vec![question]).checked(&mut session).0, 0);
    assert!(held() <= state.quota_bytes && warnings.try_recv().is_err());
    let now = files(folder.path(), "kv");
    assert!(old.len() == 1 && now.len() == 1 && old != now);
}

#[test]
fn the_quota_removes_the_oldest_checkpoints_and_nothing_else() {
    let (model, folder) = (open(HYBRID), tempfile::tempdir().unwrap());
    let mut state = StateOptions::new(folder.path());
    let cached = |state: &StateOptions, seed| {
        Conversation::new(seed, 200).ask(0, 20).checked(&mut start(&model, state).0).0
    };
    let held = || bytes(folder.path(), "kv") + bytes(folder.path(), "snapshot");
    cached(&state, 0);
    state.quota_bytes = held() * 5 / 2;
    let stranger = folder.path().join("checkpoints-v1/notes.txt");
    fs::write(&stranger, "mine").unwrap();
    for seed in 1..5 {
        cached(&state, seed);
        assert!(held() <= state.quota_bytes && cached(&state, 0) > 200);
    }
    assert!(cached(&state, 4) > 200 && cached(&state, 1) == 0 && stranger.exists());
}

#[test]
fn a_disk_that_refuses_is_reported_once_and_memory_takes_over() {
    let (model, folder) = (open(HYBRID), tempfile::tempdir().unwrap());
    let [mut quota, mut daily] = [0, 1].map(|_| StateOptions::new(folder.path()));
    (quota.quota_bytes, daily.daily_limit_bytes) = (1000, 1000);
    let no_folder = StateOptions::new(path(HYBRID));
    for (state, fix) in
        [(quota, "::quota_bytes"), (daily, "::daily_limit_bytes"), (no_folder, "::folder")]
    {
        let ((mut session, warnings), mut main) =
            (start(&model, &state), Conversation::new(1, 100));
        let (_, length) = main.ask(0, 20).checked(&mut session);
        assert!(main.ask(1, 20).checked(&mut session).0 + OPENING_TOKENS >= length);
        let warnings: Vec<_> = warnings.try_iter().collect();
        assert!(warnings.len() == 1 && warnings[0].contains(fix), "{warnings:?}");
    }
    assert_eq!(bytes(folder.path(), "kv"), 0);
}

#[test]
fn two_sessions_share_a_crowded_folder_without_harming_each_other() {
    let (model, folder) = (open(HYBRID), tempfile::tempdir().unwrap());
    let mut state = StateOptions::new(folder.path());
    state.quota_bytes = 600_000;
    let work = || {
        for round in 0..8 {
            let (mut session, warnings) = start(&model, &state);
            Conversation::new(round % 3, 200).ask(round % 2, 20).checked(&mut session);
            assert_eq!(warnings.try_recv().ok(), None);
        }
    };
    std::thread::scope(|scope| _ = [scope.spawn(work), scope.spawn(work)]);
}
