//! The format of storage.cfg and of HA's files: a header, and then indented `key value` lines.

/// Each header line with its settings. A key that stands alone has an empty value.
pub fn parse(text: &str) -> Vec<(&str, Vec<(String, String)>)> {
    let mut sections: Vec<(&str, Vec<_>)> = Vec::new();
    for line in text.lines().filter(|it| !it.trim().is_empty() && !it.trim().starts_with('#')) {
        if !line.starts_with(char::is_whitespace) {
            sections.push((line, Vec::new()));
        } else if let Some((_, settings)) = sections.last_mut() {
            let (key, value) =
                line.trim().split_once(char::is_whitespace).unwrap_or((line.trim(), ""));
            settings.push((key.to_owned(), value.trim().to_owned()));
        }
    }
    sections
}
