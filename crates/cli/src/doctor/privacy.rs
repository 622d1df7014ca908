//! Keeps a user's folders and names out of text that is meant to be published.

use std::env;
use std::path::{Path, PathBuf};

use spillway_engine::doctor::hardware;

/// What is private, each with what stands in for it. The longest come first.
pub struct Privacy(Vec<(String, &'static str)>);

impl Privacy {
    /// That of this user and machine, and one more folder.
    pub fn here(folder: Option<&Path>) -> Self {
        let home = env::home_dir();
        let home_name = home.as_deref().and_then(Path::file_name).map(|name| name.to_owned());
        let users = ["USER", "LOGNAME", "USERNAME"].map(env::var_os).into_iter().chain([home_name]);
        let users = users.flatten().map(|name| name.to_string_lossy().into_owned());
        let folders =
            [home, Some(env::temp_dir()), env::current_dir().ok(), folder.map(Into::into)];
        Self::of(folders.into_iter().flatten(), users, hardware::host_name())
    }

    fn of(
        folders: impl Iterator<Item = PathBuf>,
        users: impl Iterator<Item = String>,
        host: Option<String>,
    ) -> Self {
        let mut secrets = Vec::from_iter(users.map(|name| (name, "<user>")));
        for folder in folders.filter(|folder| folder.parent().is_some()) {
            let plain = folder.to_string_lossy().trim_end_matches(['/', '\\']).to_owned();
            // An error quotes a path, and so doubles its backslashes.
            let quoted = format!("{plain:?}").trim_matches('"').to_owned();
            secrets.extend([plain, quoted].map(|text| (text, "<folder>")));
        }
        let short_host = host.as_deref().and_then(|name| Some(name.split_once('.')?.0.to_owned()));
        secrets.extend([host, short_host].into_iter().flatten().map(|name| (name, "<host>")));
        secrets.retain(|secret| !secret.0.is_empty());
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.0.len()));
        Self(secrets)
    }

    /// Replaces whole words only, so a user called `al` leaves "Metal" alone.
    pub fn hide(&self, mut text: &str) -> String {
        let mut shown = String::new();
        while let Some(next) = text.chars().next() {
            let is_here = |(secret, _): &&(String, &str)| {
                text.strip_prefix(secret)
                    .is_some_and(|rest| !rest.starts_with(char::is_alphanumeric))
            };
            let in_a_word = next.is_alphanumeric() && shown.ends_with(char::is_alphanumeric);
            let (length, words) = match self.0.iter().find(is_here).filter(|_| !in_a_word) {
                Some((secret, stand_in)) => (secret.len(), *stand_in),
                None => (next.len_utf8(), &text[..next.len_utf8()]),
            };
            shown += words;
            text = &text[length..];
        }
        shown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folders_and_names_go_in_any_spelling_and_other_words_stay() {
        let folders = ["/home/al/", "/", r"C:\Users\ALBERT~1\Temp"].map(PathBuf::from);
        let users = ["al", "", "Zoë"].map(String::from);
        let privacy = Privacy::of(folders.into_iter(), users.into_iter(), Some("desk.lan".into()));
        for (text, shown) in [
            ("Metal is all of 6.1-desk on desk.lan", "Metal is all of 6.1-<host> on <host>"),
            ("/home/al/x, /mnt/al/y and Zoë's GPU", "<folder>/x, /mnt/<user>/y and <user>'s GPU"),
            (r#"in "C:\\Users\\ALBERT~1\\Temp\\a""#, r#"in "<folder>\\a""#),
        ] {
            assert_eq!(privacy.hide(text), shown);
        }
    }
}
