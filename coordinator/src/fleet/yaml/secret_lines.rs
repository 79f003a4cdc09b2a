//! Lines of the fleet file that errors must not quote, because they hold a secret or are very long.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::tree::{Node, Position};
use crate::fleet::text::{
    has_credentials, has_password, has_private_key, is_user_data_path, may_hold_secret, nearest,
};
use crate::fleet::{Span, known_keys, limits};

/// A problem on such a line gets no byte range, so it is not quoted.
#[derive(Default)]
pub struct SecretLines(BTreeSet<u32>);

impl SecretLines {
    pub fn of(text: &str, documents: &[Rc<Node>]) -> Self {
        let mut marks = BTreeSet::new();
        let mut hide = |node: &Node| {
            node.walk(&mut |part| {
                // A block of text ends on the line after its last.
                let ends_early = part.text().is_some_and(|text| text.ends_with('\n'));
                let last = part.position.last_line.saturating_sub(ends_early.into());
                marks.insert((part.position.line, last.max(part.position.line)));
            });
        };
        for root in documents {
            root.walk(&mut |node| {
                let tests = [has_private_key, has_credentials, has_password];
                if node.text().is_some_and(|text| tests.iter().any(|has| has(text))) {
                    hide(node);
                }
                let secrets = node.entries().iter().filter(|(key, value)| is_secret(key, value));
                secrets.for_each(|(_, value)| hide(value));
            });
            let vars = root.get("vars").map_or(&[][..], Node::entries);
            vars.iter()
                .filter(|(_, value)| !is_reference(value))
                .for_each(|(_, value)| hide(value));
            // Any param may feed a secret, if only in a file that is not given this time.
            root.get("params").into_iter().for_each(&mut hide);
        }
        let long = text.lines().zip(1..).filter(|(line, _)| line.len() > limits::QUOTED_LINE_BYTES);
        marks.extend(long.map(|(_, number)| (number, number)));
        Self(marks.into_iter().flat_map(|(first, last)| first..=last).collect())
    }

    pub fn contains(&self, line: u32) -> bool {
        self.0.contains(&line)
    }

    pub fn span(&self, path: &str, position: Position) -> Span {
        let hidden =
            self.0.range(position.line..=position.last_line.max(position.line)).next().is_some();
        let (start, end) = if hidden { (0, 0) } else { (position.start, position.end) };
        Span { path: path.to_owned(), input: position.input, line: position.line, start, end }
    }
}

pub fn is_reference(node: &Node) -> bool {
    matches!(node.entries(), [(key, _)] if key.text().is_some_and(|key| known_keys::has(known_keys::REFERENCE, key)))
}

/// A misspelt key hides its value too, since that is the very line an error will point at.
fn is_secret(key: &Node, value: &Node) -> bool {
    let key = key.text().unwrap_or_default();
    match nearest(key, ["password", "user_data"]) {
        _ if is_reference(value) => false,
        Some("user_data") => !value.text().is_some_and(is_user_data_path),
        Some(_) => true,
        None => value.text().is_some() && may_hold_secret(key),
    }
}
