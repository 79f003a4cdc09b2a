//! Splits user data at its `{{placeholders}}`.

pub enum Piece<'a> {
    Text(&'a str),
    /// What stands between the braces; `None` when they are not closed on their line.
    Braces(Option<&'a str>),
}

/// Each piece, with the line it begins on.
pub fn pieces(text: &str) -> impl Iterator<Item = (Piece<'_>, usize)> {
    let (mut rest, mut line) = (text, 1);
    std::iter::from_fn(move || {
        let begins = line;
        let (piece, after) = if let Some(after) = rest.strip_prefix("{{{{") {
            (Piece::Text("{{"), after)
        } else if let Some(after) = rest.strip_prefix('{').filter(|after| after.starts_with("{{")) {
            (Piece::Text("{"), after)
        } else if let Some(opened) = rest.strip_prefix("{{") {
            let (inside, end) =
                opened.split_at(opened.find(['{', '}', '\n']).unwrap_or(opened.len()));
            match end.strip_prefix("}}") {
                Some(after) => (Piece::Braces(Some(inside.trim())), after),
                None => (Piece::Braces(None), opened),
            }
        } else if rest.is_empty() {
            return None;
        } else {
            let (text, after) = rest.split_at(rest.find("{{").unwrap_or(rest.len()));
            line += text.matches('\n').count();
            (Piece::Text(text), after)
        };
        rest = after;
        Some((piece, begins))
    })
}

pub fn uses(text: &str, name: &str) -> bool {
    pieces(text).any(|(piece, _)| matches!(piece, Piece::Braces(Some(inside)) if inside == name))
}
