//! A Markdown page, reduced to the parts that the tests check.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use drover_e2e::repository;
use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

#[derive(Default)]
pub struct Page {
    pub path: PathBuf,
    pub blocks: Vec<Snippet>,
    /// Code inside a sentence or table.
    pub spans: Vec<Snippet>,
    /// The destinations of links and images.
    pub links: Vec<Snippet>,
    pub anchors: Vec<String>,
}

pub struct Snippet {
    /// `FILE:LINE`, for messages.
    pub place: String,
    /// Empty unless this is a fenced block.
    pub language: String,
    pub text: String,
}

impl Page {
    /// The README, CONTRIBUTING.md and every page in docs/.
    pub fn all() -> Result<Vec<Self>> {
        let mut paths = vec![PathBuf::from("README.md"), PathBuf::from("CONTRIBUTING.md")];
        for entry in fs::read_dir(repository().join("docs"))? {
            paths.push(Path::new("docs").join(entry?.file_name()));
        }
        paths.iter().filter(|path| is_markdown(path)).map(Self::read).collect()
    }

    /// A relative `path` begins at the repository's root.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let name = path.as_ref().display();
        let mut page = Self { path: repository().join(&path), ..Self::default() };
        let source = fs::read_to_string(&page.path).with_context(|| format!("reading {name}"))?;
        // The text since the latest heading or code block began.
        let mut text = String::new();
        let mut language = String::new();
        for (event, range) in Parser::new_ext(&source, Options::ENABLE_TABLES).into_offset_iter() {
            let snippet = |language: &str, text: &str| Snippet {
                place: format!("{name}:{}", source[..range.start].matches('\n').count() + 1),
                language: language.into(),
                text: text.into(),
            };
            match event {
                Event::Start(Tag::Heading { .. }) => text.clear(),
                Event::End(TagEnd::Heading(_)) => page.anchors.push(anchor(&text)),
                Event::Start(Tag::CodeBlock(kind)) => {
                    text.clear();
                    language = match kind {
                        CodeBlockKind::Fenced(info) => info.into_string(),
                        CodeBlockKind::Indented => String::new(),
                    };
                }
                Event::End(TagEnd::CodeBlock) => page.blocks.push(snippet(&language, &text)),
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(snippet("", &dest_url));
                }
                Event::Code(code) => {
                    text.push_str(&code);
                    page.spans.push(snippet("", &code));
                }
                Event::Text(more) => text.push_str(&more),
                _ => {}
            }
        }
        Ok(page)
    }
}

pub fn is_markdown(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "md")
}

/// The anchor that GitHub gives a heading.
fn anchor(heading: &str) -> String {
    let is_kept = |it: &char| it.is_alphanumeric() || matches!(it, '-' | '_');
    heading.to_lowercase().replace(' ', "-").chars().filter(is_kept).collect()
}
