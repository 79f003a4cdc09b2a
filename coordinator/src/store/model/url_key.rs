//! How a URL is stored in a VM's applied config. Plans show those values, so they hold no credential:
//! a digest of the whole URL, under a key that is never shown, tells when a credential changes.

use std::collections::BTreeMap;

use drover_proto::WebUrl;
use serde::{Deserialize, Deserializer};
use sha2::{Digest, Sha256};

type AppliedConfig = BTreeMap<String, String>;

/// A key whose value may end in a URL.
#[derive(Clone, Copy)]
pub struct UrlKey {
    pub key: &'static str,
    /// The applied config has this key only if the URL has hidden parts.
    pub digest_key: &'static str,
    prefix: &'static str,
}

impl UrlKey {
    pub const IMAGE: Self = Self { key: "image", digest_key: "image credentials", prefix: "" };
    pub const PROBE: Self = Self { key: "ready", digest_key: "ready credentials", prefix: "http " };

    pub fn put(self, config: &mut AppliedConfig, url: &WebUrl) {
        config.insert(self.key.to_owned(), format!("{}{url}", self.prefix));
        if url.has_hidden_parts() {
            config.insert(self.digest_key.to_owned(), hex::encode(Sha256::digest(url.expose())));
        }
    }
}

/// Releases up to 0.2 stored URLs whole.
pub(super) fn read_applied_config<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<AppliedConfig, D::Error> {
    let mut config = AppliedConfig::deserialize(from)?;
    for url_key in [UrlKey::IMAGE, UrlKey::PROBE] {
        let value = config.get(url_key.key).and_then(|value| value.strip_prefix(url_key.prefix));
        if let Some(url) = value.filter(|value| value.contains("://")).map(WebUrl::from) {
            url_key.put(&mut config, &url);
        }
    }
    Ok(config)
}
