//! A repository at one commit, and the way to its files.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::client::Client;
use crate::download::Download;
use crate::hollow::Vocabulary;
use crate::listing::{Listing, RemoteFile};
use crate::name::ModelName;
use crate::part::Part;

pub(crate) struct Remote<'a> {
    pub client: Client<'a>,
    /// The name that led here.
    pub name: ModelName,
    pub listing: Listing,
    pub vocabulary: Vocabulary,
}

impl Remote<'_> {
    pub fn download<'a>(&'a self, remote: &'a RemoteFile, part: &'a Part) -> Download<'a> {
        const ESCAPED: &AsciiSet =
            &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'/');
        let (endpoint, commit) = (self.client.endpoint, &self.listing.commit);
        let (repository, file) =
            (&self.name.repository, utf8_percent_encode(&remote.path, ESCAPED));
        let url = format!("{endpoint}/{repository}/resolve/{commit}/{file}");
        Download { client: &self.client, url, remote, part }
    }
}
