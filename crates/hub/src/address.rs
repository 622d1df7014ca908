//! The addresses that people paste: of a repository, or of a folder or a file in one.

use percent_encoding::percent_decode_str;

use crate::listing::base_name;
use crate::name::{ModelName, as_quant};
use crate::select::set_stem;

const HOSTS: [&str; 3] = ["hf.co", "huggingface.co", "www.huggingface.co"];
/// The pages whose paths go on with a revision, and then perhaps with a path in the repository.
const VIEWS: [&str; 6] = ["tree", "blob", "resolve", "raw", "commit", "commits"];

/// The model at an address on Hugging Face or at `endpoint`. The address itself is never requested.
pub(crate) fn parse(address: &str, endpoint: &str) -> Option<ModelName> {
    let address = address.trim().split('#').next()?;
    let (address, query) = address.split_once('?').unwrap_or((address, ""));
    let mut hosts = HOSTS.into_iter().chain([without_scheme(endpoint).trim_end_matches('/')]);
    let path = hosts.find_map(|host| without_scheme(address).strip_prefix(host)?.strip_prefix('/'));
    let path = path.or(address.strip_prefix("hf://"))?.trim_end_matches('/');
    let parts: Vec<_> = path.split('/').collect();
    let ([owner, name], rest) = parts.split_first_chunk()?;
    let name = ModelName::of_repository(&format!("{owner}/{}", name.trim_end_matches(".git")))?;
    let (name, view, rest) = match rest {
        [view, rest @ ..] if VIEWS.contains(view) => {
            let length = if rest.first() == Some(&"refs") { 3 } else { 1 };
            let (revision, rest) = rest.split_at_checked(length)?;
            (name.at(&revision.join("/"))?, *view, rest)
        }
        [.., last] if !last.ends_with(".gguf") => return None,
        _ => (name, "", rest),
    };
    // The site's viewer of GGUF headers has its file in the query.
    let viewed = query.split('&').find_map(|pair| pair.strip_prefix("show_file_info="));
    let path = viewed.map_or_else(|| rest.join("/"), String::from);
    let path = percent_decode_str(&path).decode_utf8().ok()?;
    if path.ends_with(".gguf") {
        return Some(ModelName { quant: Some(as_quant(set_stem(&path))), is_file: true, ..name });
    }
    // Any other file stands for its folder, and a folder is named for its quant.
    let folder = match path.rsplit_once('/') {
        _ if view == "tree" && viewed.is_none() => &path,
        Some((folder, _)) => folder,
        None => "",
    };
    Some(if folder.is_empty() { name } else { name.with_quant(Some(&as_quant(base_name(folder)))) })
}

fn without_scheme(url: &str) -> &str {
    url.strip_prefix("https://").or(url.strip_prefix("http://")).unwrap_or(url)
}
