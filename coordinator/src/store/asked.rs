//! How a URL stands among what a file asked of a VM. Those values are shown in plans, so they hold
//! no credential: a digest of the whole URL, under a key that is never shown, tells when one changes.

use std::collections::BTreeMap;

use drover_proto::WebUrl;
use serde::{Deserialize, Deserializer};
use sha2::{Digest, Sha256};

type Asked = BTreeMap<String, String>;

/// A key whose value may end in a URL.
#[derive(Clone, Copy)]
pub struct UrlKey {
    pub key: &'static str,
    /// Absent for a URL that is shown whole.
    pub digest_key: &'static str,
    prefix: &'static str,
}

impl UrlKey {
    pub const IMAGE: Self = Self { key: "image", digest_key: "image credentials", prefix: "" };
    pub const PROBE: Self = Self { key: "ready", digest_key: "ready credentials", prefix: "http " };

    pub fn put(self, asked: &mut Asked, url: &WebUrl) {
        asked.insert(self.key.to_owned(), format!("{}{url}", self.prefix));
        if url.has_hidden_parts() {
            asked.insert(self.digest_key.to_owned(), hex::encode(Sha256::digest(url.expose())));
        }
    }
}

/// Releases up to 0.2 stored URLs whole.
pub(super) fn read<'de, D: Deserializer<'de>>(from: D) -> Result<Asked, D::Error> {
    let mut asked = Asked::deserialize(from)?;
    for place in [UrlKey::IMAGE, UrlKey::PROBE] {
        let value = asked.get(place.key).and_then(|value| value.strip_prefix(place.prefix));
        if let Some(url) = value.filter(|value| value.contains("://")).map(WebUrl::from) {
            place.put(&mut asked, &url);
        }
    }
    Ok(asked)
}
