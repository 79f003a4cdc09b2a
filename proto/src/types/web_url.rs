//! URLs whose user, password, query or fragment may be a credential.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};

use crate::pb;

/// Displays, in `Debug` too, only its scheme, host and path. It is stored and compared whole.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct WebUrl(String);

impl WebUrl {
    /// For the request itself, or a digest.
    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Whether there is more to it than is shown.
    pub fn has_hidden_parts(&self) -> bool {
        self.to_string() != self.0
    }
}

impl<T: Into<String>> From<T> for WebUrl {
    fn from(text: T) -> Self {
        Self(text.into())
    }
}

/// Cuts the text where a URL parser would, but needs none: a probe's `{ip}` is no host yet, and a URL
/// with nothing to hide must read as it was written.
impl fmt::Display for WebUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SLASHES: [char; 2] = ['/', '\\'];
        let text = self.0.split(['?', '#']).next().unwrap_or_default();
        let after_scheme = text.split_once(':').map_or(text, |(_, rest)| rest);
        let rest = after_scheme.trim_start_matches(SLASHES);
        let start = text.strip_suffix(rest).unwrap_or_default();
        let authority = rest.split(SLASHES).next().unwrap_or_default();
        let path = rest.strip_prefix(authority).unwrap_or_default();
        let host = authority.rsplit('@').next().unwrap_or_default();
        write!(f, "{start}{host}{path}")
    }
}

impl fmt::Debug for WebUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.to_string(), f)
    }
}

/// Prose with each URL in it as [`WebUrl`] shows it. This is for what was worded elsewhere: by a
/// library, by Proxmox, or by a release that showed URLs whole.
pub fn without_credentials(text: &str) -> Cow<'_, str> {
    if !text.contains("://") {
        return text.into();
    }
    let shown = |spaced: &str| {
        let word = spaced.trim_end();
        let Some((before, rest)) = word.split_once("://") else { return spaced.to_owned() };
        let space = spaced.strip_prefix(word).unwrap_or_default();
        format!("{before}{}{space}", WebUrl(format!("://{rest}")))
    };
    text.split_inclusive(char::is_whitespace).map(shown).collect()
}

/// For `deserialize_with`, on stored prose.
pub fn read_without_credentials<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    String::deserialize(from).map(|mut text| {
        hide_credentials(&mut text);
        text
    })
}

pub fn hide_credentials(text: &mut String) {
    if let Cow::Owned(shown) = without_credentials(text) {
        *text = shown;
    }
}

impl pb::Report {
    /// An agent of release 0.2 names its probe's URL whole.
    #[must_use]
    pub fn without_credentials(mut self) -> Self {
        let message = self.failure.as_mut().map(|failure| &mut failure.message);
        message.into_iter().chain([&mut self.detail]).for_each(hide_credentials);
        self
    }
}

impl fmt::Debug for pb::Readiness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Readiness")
            .field("kind", &self.kind())
            .field("port", &self.port)
            .field("url", &WebUrl::from(&self.url))
            .field("timeout_seconds", &self.timeout_seconds)
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_scheme_host_and_path_are_shown() {
        for (whole, shown) in [
            ("https://Host:443/a@1/b.img", "https://Host:443/a@1/b.img"),
            ("http://me:hush@host/a?sig=hush#hush", "http://host/a"),
            ("http://hush@host", "http://host"),
            ("http://me:hu@sh:hush@[::1]:80/", "http://[::1]:80/"),
            ("http://me:hush@{ip}:8080?hush", "http://{ip}:8080"),
            ("http://host/a#hush?hush", "http://host/a"),
            ("http://host/a?next=http://me:hush@other/", "http://host/a"),
            ("http:///\\me:hush@host\\a", "http:///\\host\\a"),
            ("http:me:hush@host/?://", "http:host/"),
            ("", ""),
        ] {
            let url = WebUrl::from(whole);
            assert_eq!([url.to_string(), format!("{url:?}")], [shown.into(), format!("{shown:?}")]);
            assert_eq!((url.expose(), url.has_hidden_parts()), (whole, whole != shown));
        }
    }

    #[test]
    fn prose_loses_the_credentials_of_each_url_and_nothing_else() {
        let text = "why? me@home:\n(http://me:hush@a/b?hush  -> ftp://hush@c#hush\tand http://d/é.";
        let shown = "why? me@home:\n(http://a/b  -> ftp://c\tand http://d/é.";
        assert_eq!(without_credentials(text), shown);
    }

    #[test]
    fn a_probe_is_debugged_without_its_password() {
        let ready = pb::Readiness { url: "http://me:hush@a/b".into(), ..Default::default() };
        assert!(format!("{ready:?}").contains("\"http://a/b\""));
    }
}
