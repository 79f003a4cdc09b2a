//! Relative links lead to a file and heading that exist, and the index reaches every page.

use anyhow::{Context, Result, ensure};

use crate::assert_none;
use crate::page::{Page, is_markdown};

fn follow(page: &Page, link: &str) -> Result<()> {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() {
        page.path.clone()
    } else {
        page.path.parent().context("the page has no folder")?.join(file)
    };
    ensure!(target.exists(), "no such file");
    if !anchor.is_empty() && is_markdown(&target) {
        ensure!(Page::read(target)?.anchors.iter().any(|it| it == anchor), "no such heading");
    }
    Ok(())
}

#[test]
fn every_relative_link_resolves() -> Result<()> {
    let mut problems = Vec::new();
    for page in Page::all()? {
        for link in page.links.iter().filter(|link| !link.text.contains("://")) {
            if let Err(error) = follow(&page, &link.text) {
                problems.push(format!("{}: {}: {error}", link.place, link.text));
            }
        }
    }
    assert_none(&problems);
    Ok(())
}

#[test]
fn the_index_links_to_every_page() -> Result<()> {
    let index = Page::read("docs/README.md")?;
    let is_listed = |page: &Page| {
        let mut files = index.links.iter().filter_map(|link| link.text.split('#').next());
        files.any(|file| !file.is_empty() && page.path.ends_with(file))
    };
    let unlisted = (Page::all()?.into_iter())
        .filter(|page| page.path.parent() == index.path.parent() && page.path != index.path)
        .filter(|page| !is_listed(page))
        .map(|page| format!("docs/README.md has no link to {}", page.path.display()));
    assert_none(&Vec::from_iter(unlisted));
    Ok(())
}
