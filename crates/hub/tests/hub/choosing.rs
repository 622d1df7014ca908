use std::fs;

use spillway_hub::Error;

use crate::mock::{Mock, content};

#[test]
fn a_path_is_never_looked_up_on_the_hub() {
    let mock = Mock::new(&[]);
    assert_eq!(mock.hub.resolve(mock.home.path(), |_| {}).unwrap(), mock.home.path());
    for typo in ["", "model", "model/", "./a", "../a", "/no/a", "a/b/c", "a/b.gguf", "~/a", "a/.."]
    {
        // Windows takes the last for the current folder, whether `a` is there or not.
        let exists = cfg!(windows) && typo == "a/..";
        assert_eq!(matches!(mock.resolve(typo), Err(Error::NoSuchPath(_))), !exists, "{typo}");
    }
    assert!(mock.state().requests.is_empty());
}

#[test]
fn an_unknown_model_is_named_and_leaves_nothing_behind() {
    let mock = Mock::new(&[]);
    assert!(matches!(mock.resolve("owner/typo"), Err(Error::Unavailable { status: 404, .. })));
    assert!(matches!(mock.resolve("owner/name"), Err(Error::NoWeights(_))));
    assert_eq!(fs::read_dir(&mock.home).unwrap().count(), 0);
}

#[test]
fn a_folder_gets_only_what_it_needs_and_then_needs_no_network() {
    let needed = ["config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors"];
    let others = ["README.md", "original/model.safetensors", "consolidated.safetensors", "m.bin"];
    let mock = Mock::new(&[others, needed].concat());
    let folder = mock.resolve("owner/name").unwrap();
    assert_eq!(folder, mock.home.path().join("models/v1/owner/name"));
    assert_eq!(mock.downloads().len(), needed.len());
    for name in needed {
        assert_eq!(fs::read(folder.join(name)).unwrap(), content(name));
    }
    assert_eq!(mock.resolve("owner/name").unwrap(), folder);
    assert!(mock.state().requests.is_empty());

    fs::remove_file(folder.join("tokenizer.json")).unwrap();
    mock.resolve("owner/name").unwrap();
    assert!(folder.join("tokenizer.json").exists());
    assert!(mock.downloads().iter().all(|request| !request.path.ends_with(".safetensors")));
}

#[test]
fn a_quant_picks_its_whole_set_and_one_projector() {
    let mock = Mock::new(&[
        "M-BF16.gguf",
        "M-IQ4_XS.gguf",
        "M-UD-Q4_K_M.gguf",
        "mmproj-BF16.gguf",
        "mmproj-F16.gguf",
        "other/mmproj-F16.gguf",
        "my model.F16.gguf",
        "Q8_0/M-Q8_0-00002-of-00002.gguf",
        "Q8_0/M-Q8_0-00001-of-00002.gguf",
        "M-Q6_K-00001-of-00002.gguf",
    ]);
    for (quant, entry, count) in [
        ("", "M-UD-Q4_K_M.gguf", 2),
        (":UD-Q4_K_M", "M-UD-Q4_K_M.gguf", 0),
        (":f16", "my model.F16.gguf", 1),
        (":Q8_0", "Q8_0/M-Q8_0-00001-of-00002.gguf", 2),
    ] {
        let path = mock.resolve(&format!("owner/name{quant}")).unwrap();
        assert_eq!(fs::read(path).unwrap(), content(entry));
        assert_eq!(mock.downloads().len(), count, "{quant}");
    }
    assert_eq!(
        fs::read(mock.folder().join("mmproj-F16.gguf")).unwrap(),
        content("mmproj-F16.gguf")
    );
    for (model, cause) in [("owner/name:Q4_K", "no Q4_K"), ("owner/name:Q6_K", "1 of the 2")] {
        let message = mock.resolve(model).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn the_default_is_the_nearest_to_four_bits_and_never_a_draft_model() {
    for (wanted, others) in [
        ("UD-Q4_K_XL/m-UD-Q4_K_XL.gguf", ["m-UD-IQ4_XS.gguf", "MTP/mtp-m-Q4_K_M.gguf"]),
        ("m-UD-Q3_K_XL.gguf", ["m-BF16.gguf", "m-IQ2_M.gguf"]),
        ("m-mxfp4.gguf", ["m-Q8_0.gguf", "eagle3-m-Q4_K_M.gguf"]),
    ] {
        let mock = Mock::new(&[wanted, others[0], others[1]]);
        assert!(mock.resolve("owner/name").unwrap().ends_with(wanted));
    }
}

#[test]
fn no_file_name_leads_out_of_the_folder() {
    let outside = tempfile::tempdir().unwrap();
    let absolute = format!("{}/m.gguf", outside.path().display());
    for name in ["../m.gguf", "a/../../m.gguf", &absolute, "..\\m.gguf", ".spillway/m.gguf"] {
        let mock = Mock::new(&[name]);
        assert!(matches!(mock.resolve("owner/name"), Err(Error::BadAnswer(_))), "{name}");
        let preview = mock.hub.repository("owner/name", |_| {}).unwrap().preview(|_| {});
        assert!(matches!(preview, Err(Error::BadAnswer(_))), "{name}");
        assert!(mock.downloads().is_empty());
    }
}

#[test]
fn a_short_name_stands_for_its_repository() {
    let mock = Mock::new(&[]);
    for (short, repository) in spillway_hub::SHORT_NAMES {
        let error = mock.resolve(&format!("{}:Q8_0", short.to_uppercase())).unwrap_err();
        assert!(matches!(error, Error::Unavailable { model, .. } if model == *repository));
    }
}

#[test]
fn a_pasted_address_leads_to_its_files_and_then_needs_no_network() {
    const PLAIN: &str = "m-Q4_0.gguf";
    const SHARDS: [&str; 2] = ["Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"];
    for (address, folder, file) in [
        ("hf.co/owner/name", "name", PLAIN),
        ("hf.co/owner/name:latest", "name", PLAIN),
        ("hf.co/owner/name:q8_0", "name", SHARDS[0]),
        ("https://huggingface.co/owner/name/?library=gguf#usage", "name", PLAIN),
        ("https://huggingface.co/owner/name/tree/main/Q8_0", "name", SHARDS[0]),
        ("https://huggingface.co/owner/name/blob/main/README.md", "name", PLAIN),
        ("https://hf.co/owner/name/blob/main/Q8_0/m-00002-of-00002.gguf", "name", SHARDS[0]),
        (
            "https://hf.co/owner/name/resolve/main/old/m-Q4_0.gguf?download=true",
            "name",
            "old/m-Q4_0.gguf",
        ),
        ("https://hf.co/owner/name?show_file_info=my%20m.gguf", "name", "my m.gguf"),
        ("hf://owner/name@v1/my m.gguf", "name@v1", "my m.gguf"),
        ("https://huggingface.co/owner/name/tree/v1", "name@v1", PLAIN),
        ("https://hf.co/owner/name/blob/refs%2Fpr%2F3/m-Q4_0.gguf", "name@refs%2Fpr%2F3", PLAIN),
        ("owner/name@refs/pr/3:Q8_0", "name@refs%2Fpr%2F3", SHARDS[0]),
        ("owner/name:Q8_0@main", "name", SHARDS[0]),
    ] {
        let mut mock = Mock::new(&[PLAIN, "old/m-Q4_0.gguf", "my m.gguf", SHARDS[0], SHARDS[1]]);
        let path = mock.resolve(address).unwrap();
        assert_eq!(path, mock.folder().with_file_name(folder).join(file), "{address}");
        mock.hub.is_offline = true;
        for name in [address, &mock.hub.list()[0].name] {
            assert_eq!(mock.resolve(name).unwrap(), path);
        }
        assert_eq!(
            mock.hub.find("owner/name:Q8_0").unwrap().is_some(),
            (folder, file) == ("name", SHARDS[0])
        );
        mock.hub.remove(address).unwrap();
        assert!(!path.exists() && mock.hub.list().is_empty());
    }
}

#[test]
fn an_address_of_something_else_is_refused() {
    let mock = Mock::new(&["m-Q4_0-v2.gguf"]);
    for other in [
        "https://hf.co.example/owner/name",
        "hf.co/datasets/owner/name",
        "owner/name@../x",
        "owner/name@",
    ] {
        assert!(matches!(mock.hub.pull(other, false, |_| {}), Err(Error::NotAName(_))), "{other}");
    }
    assert!(mock.state().requests.is_empty());
    let absent = format!("{}/owner/name/blob/main/m-Q4_0.gguf", mock.hub.endpoint);
    assert!(matches!(mock.resolve(&absent), Err(Error::NoSuchQuant { .. })));
    assert!(mock.resolve("owner/name@v2").unwrap_err().to_string().contains("Check the revision"));
}
