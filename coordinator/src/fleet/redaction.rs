//! Keeps a secret param out of the errors about other keys that it also feeds.

use std::collections::HashMap;
use std::fmt;

use drover_proto::pb;

use super::text::excerpt;

/// By the path of a key, the texts that problems about it must not quote.
#[derive(Default)]
pub struct Redactions(HashMap<String, Vec<String>>);

impl Redactions {
    pub(super) fn add(&mut self, path: &str, text: &str) {
        let forms = [excerpt(text), text.trim().to_owned()];
        self.0
            .entry(path.to_owned())
            .or_default()
            .extend(forms.into_iter().filter(|it| !it.is_empty()));
    }

    pub fn apply<'a>(&self, problems: impl IntoIterator<Item = &'a mut pb::Problem>) {
        for pb::Problem { path, message, hint, notes, .. } in problems {
            let Some(secrets) = self.0.get(path) else { continue };
            for text in [message, hint].into_iter().chain(notes) {
                secrets.iter().for_each(|secret| *text = without_word(text, secret));
            }
        }
    }
}

impl fmt::Debug for Redactions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

/// Only whole words go, or a short value would take letters out of all the others.
fn without_word(text: &str, word: &str) -> String {
    let (mut kept, mut taken) = (String::new(), 0);
    for (start, _) in text.match_indices(word) {
        let end = start + word.len();
        if !text[..start].ends_with(char::is_alphanumeric)
            && !text[end..].starts_with(char::is_alphanumeric)
        {
            kept.extend([&text[taken..start], "…"]);
            taken = end;
        }
    }
    kept + &text[taken..]
}
