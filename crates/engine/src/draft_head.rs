//! Taking up a draft head that is in a file of its own.

use spillway_formats::Catalog;
use spillway_models::Model;

use crate::{Error, Result};

/// Adds the first head near the model that the loader accepts, unless the model has its own. If
/// there are heads and none fits, it gives what is wrong with the first.
pub fn take_up(catalog: &mut Catalog) -> Result<Option<Error>> {
    let (paths, mut passed_over) = (catalog.draft_heads(), None);
    if paths.is_empty() || Model::new(catalog)?.has_drafts() {
        return Ok(None);
    }
    for path in paths {
        let check = |catalog: &Catalog| -> Result<()> {
            let cause = "is for a family whose drafts are not supported";
            let unused = || spillway_formats::Error::unexpected(&path, cause).into();
            Model::new(catalog)?.has_drafts().then_some(()).ok_or_else(unused)
        };
        let Err(error) = catalog.add_draft_head(&path, check) else { return Ok(None) };
        let name = path.file_name().unwrap_or_default();
        passed_over
            .get_or_insert(error.causing(&format!("the draft head {name:?} is passed over")));
    }
    Ok(passed_over)
}
