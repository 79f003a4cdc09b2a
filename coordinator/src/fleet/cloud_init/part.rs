//! One piece of user data, and the forms that it can take.

use crate::fleet::read::values::{ValueError, invalid, made_of};

pub const CONFIG: &str = "text/cloud-config";
pub const SCRIPT: &str = "text/x-shellscript";
pub const JINJA: &str = "text/jinja2";
pub const ARCHIVE: &str = "text/cloud-config-archive";
pub const PATCH: &str = "text/cloud-config-jsonp";
pub const BOOTHOOK: &str = "text/cloud-boothook";
pub const HANDLER: &str = "text/part-handler";
pub const INCLUDE: &str = "text/x-include-url";
pub const INCLUDE_ONCE: &str = "text/x-include-once-url";
pub const PLAIN: &str = "text/plain";

/// How each form begins. A beginning comes before any shorter one that it has in it.
const BEGINNINGS: &[(&str, &str)] = &[
    ("#cloud-config-archive", ARCHIVE),
    ("#cloud-config-jsonp", PATCH),
    ("#cloud-config", CONFIG),
    ("#cloud-boothook", BOOTHOOK),
    ("#include-once", INCLUDE_ONCE),
    ("#include", INCLUDE),
    ("#part-handler", HANDLER),
    ("#!", SCRIPT),
];

/// The content type that the beginning of `text` stands for.
pub fn type_of(text: &str) -> Option<&'static str> {
    let line = first_line(text);
    let engine = line.strip_prefix("##").and_then(|it| it.trim_start().strip_prefix("template:"));
    if engine.is_some_and(|engine| engine.trim() == "jinja") {
        return Some(JINJA);
    }
    let known = BEGINNINGS.iter().find(|(beginning, _)| line.starts_with(beginning));
    known.map(|(_, kind)| *kind).or_else(|| WindowsScript::of(text).map(|_| SCRIPT))
}

fn first_line(text: &str) -> String {
    text.trim_start().lines().next().unwrap_or_default().to_ascii_lowercase()
}

/// A script that only Cloudbase-Init runs.
#[derive(Clone, Copy)]
pub enum WindowsScript {
    PowerShell,
    PowerShell32,
    Batch,
    /// Between `<powershell>` or `<script>` tags.
    Tagged,
}

impl WindowsScript {
    fn of(text: &str) -> Option<Self> {
        let (line, text) = (first_line(text), text.trim_start());
        let is_tagged = || ["</powershell>", "</script>"].iter().any(|tag| text.contains(tag));
        match line.split_whitespace().take(2).collect::<Vec<_>>()[..] {
            ["#ps1" | "#ps1_sysnative", ..] => Some(Self::PowerShell),
            ["#ps1_x86", ..] if text.starts_with("#ps1_x86") => Some(Self::PowerShell32),
            ["rem", "cmd"] => Some(Self::Batch),
            _ => (text.starts_with('<') && is_tagged()).then_some(Self::Tagged),
        }
    }
}

#[derive(Clone)]
pub struct Part {
    pub content_type: String,
    pub filename: Option<String>,
    /// Those that say how to use it, such as `Merge-Type`.
    pub headers: Vec<(String, String)>,
    pub body: Body,
}

#[derive(Clone)]
pub enum Body {
    Text(String),
    /// For a handler of the user's own.
    Binary(Vec<u8>),
}

impl Part {
    pub fn new(content_type: &str, text: impl Into<String>) -> Self {
        let (content_type, body) = (content_type.to_owned(), Body::Text(text.into()));
        Self { content_type, filename: None, headers: Vec::new(), body }
    }

    /// Keeps of `name` what a file name in a header may safely hold.
    pub fn named(self, name: Option<&str>) -> Self {
        let safe = |c: char| if c.is_ascii_alphanumeric() || "._-".contains(c) { c } else { '_' };
        let name = name.filter(|name| !name.trim_matches('.').is_empty());
        Self { filename: name.map(|name| name.chars().map(safe).collect()), ..self }
    }

    /// Skips the headers that only say how the part was packed.
    pub fn add_header(&mut self, name: &str, value: &str) {
        let lower = name.to_ascii_lowercase();
        if made_of(name, "-_") && !lower.starts_with("content-") && lower != "mime-version" {
            self.headers.push((name.to_owned(), value.replace(char::is_control, " ")));
        }
    }

    pub fn text(&self) -> Option<&str> {
        match &self.body {
            Body::Text(text) => Some(text),
            Body::Binary(_) => None,
        }
    }

    pub fn bytes(&self) -> &[u8] {
        match &self.body {
            Body::Text(text) => text.as_bytes(),
            Body::Binary(bytes) => bytes,
        }
    }

    pub fn windows_script(&self) -> Option<WindowsScript> {
        self.text().filter(|_| self.content_type == SCRIPT).and_then(WindowsScript::of)
    }

    /// Of a script that runs at its own times, the folder that cloud-init keeps such scripts in.
    pub fn script_folder(&self) -> Option<&str> {
        let folder = self.content_type.strip_prefix("text/x-shellscript-")?;
        ["per-boot", "per-instance", "per-once"].contains(&folder).then_some(folder)
    }

    /// Whether cloud-init has a handler of its own for it.
    pub fn is_known(&self) -> bool {
        let kind = self.content_type.as_str();
        kind == JINJA
            || BEGINNINGS.iter().any(|(_, known)| *known == kind)
            || self.script_folder().is_some()
    }
}

/// Makes an error of the part at `index` one of the whole data.
pub fn in_part(index: usize, error: ValueError) -> ValueError {
    invalid(format!("has a part {} that {}", index + 1, error.why), error.hint)
}
